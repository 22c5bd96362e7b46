import hashlib
import pickle
import shutil

import numpy as np
import pytest
import torch

from commands import call, needs_extra, run

pytestmark = needs_extra
SHORT = ["trainer.max_steps=2", "model.width=8", "batch_size=4", "norm=fused", "trainer.accelerator=cpu"]
TEXT = "Écrire, c'est déjà choisir.\nA second line.\n" * 40


def write_images(root, classes=("cat", "dog"), count=8):
    from PIL import Image

    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for index in range(count):
            mode, suffix = [("RGB", "JPG"), ("L", "png"), ("RGBA", "png")][index % 3]
            Image.new("RGB", (9 + index, 12), (200 * label, 9 * index, 0)).convert(mode).save(
                root / name / f"{index}.{suffix}"
            )


def test_a_text_file_whose_name_looks_like_markup(tmp_path, capsys):
    path = tmp_path / "[red]$a_b_c$.txt"
    path.write_text(TEXT, encoding="utf-8")
    results = run("train", tmp_path / "run", *SHORT, "experiment=gpt", "data=text", f"data.path='{path}'")
    assert results["throughput_unit"] == "tokens/s" and f"gpt on {path.name}" in capsys.readouterr().out


def test_windows_line_ends_and_a_byte_order_mark_change_nothing(tmp_path):
    from fusednorm.train.data import Text

    (tmp_path / "clean").write_bytes(TEXT.encode())
    (tmp_path / "notepad").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    clean, notepad = (Text(str(tmp_path / name), 8).load() for name in ("clean", "notepad"))
    assert torch.equal(clean.train.windows, notepad.train.windows)
    assert [bytes(part.tolist()) for part in clean.train[2]] == [b"crire, c", b"rire, c'"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "is missing"),
        (b" \n", "is empty"),
        (b"short", "too small"),
        (TEXT.encode("utf-16"), "not UTF-8"),
        (("ascii " * 99).encode("utf-16-le"), "not UTF-8"),
    ],
    ids=["missing", "empty", "small", "utf-16", "utf-16 unmarked"],
)
def test_an_unusable_text_is_named_before_training(tmp_path, content, message):
    if content is not None:
        (tmp_path / "book").write_bytes(content)
    assert message in call(
        "train", "experiment=gpt", "data=text", f"data.path={tmp_path}/book", f"hydra.run.dir={tmp_path}"
    )
    assert not (tmp_path / "fused").exists()


def test_an_image_folder_with_the_usual_litter(tmp_path):
    from fusednorm.train.data import ImageFolder

    write_images(photos := tmp_path / "photos")
    (photos / ".ipynb_checkpoints").mkdir()
    (photos / "cat" / "._0.jpg").write_bytes(b"resource fork")
    (photos / "dog" / "Thumbs.db").write_bytes(b"cache")
    data = ImageFolder(str(photos), 8).load()
    assert (data.classes, len(data.train), len(data.validation), data.train[0][0].shape) == (2, 13, 3, (3, 8, 8))
    results = run("train", tmp_path / "run", *SHORT, "data=image_folder", f"data.path={photos}", "trainer.workers=1")
    assert results["verdict"]["passed"]


def test_train_and_val_folders_are_splits_and_not_classes(tmp_path):
    from fusednorm.train.data import ImageFolder

    write_images(tmp_path / "train", "abc")
    write_images(tmp_path / "val", "abc", 2)
    data = ImageFolder(str(tmp_path), 8).load()
    assert (data.classes, len(data.train), len(data.validation)) == (3, 24, 6)


@pytest.mark.parametrize("fault", ["is missing", "is empty", "too small", "holds no images", "cannot read the image"])
def test_an_unusable_image_folder_is_named_before_training(tmp_path, fault):
    photos = tmp_path / "photos"
    if fault == "is empty":
        photos.mkdir()
    elif fault != "is missing":
        write_images(photos, count={"too small": 2, "holds no images": 0}.get(fault, 8))
    if fault == "cannot read the image":
        whole = (photos / "cat" / "0.JPG").read_bytes()
        (photos / "cat" / "cut short.jpg").write_bytes(whole[:-8])
    assert fault in call("train", *SHORT, "data=image_folder", f"data.path={photos}", f"hydra.run.dir={tmp_path}")


def test_images_are_read_as_torchvision_reads_them(tmp_path):
    from fusednorm.train.images import ClassFolders

    torchvision = pytest.importorskip("torchvision")
    write_images(tmp_path, ("b", "a", "a/nested", "a b"), 11)
    ours, theirs = ClassFolders(tmp_path, 12), torchvision.datasets.ImageFolder(tmp_path)
    assert [(str(path), label) for path, label in ours.samples] == theirs.samples
    square = next(index for index, (image, _) in enumerate(theirs) if image.size == (12, 12))
    assert torch.equal(ours[square][0], torchvision.transforms.functional.to_tensor(theirs[square][0]))


def test_cifar10_downloads_from_a_local_stand_in(tmp_path, monkeypatch):
    from fusednorm.train import images

    folder = tmp_path / "source" / images.CIFAR_FOLDER
    folder.mkdir(parents=True)
    batch = {"data": np.random.default_rng(0).integers(0, 256, (10, 3072), dtype=np.uint8), "labels": list(range(10))}
    for name in "data_batch_1", "test_batch":
        (folder / name).write_bytes(pickle.dumps(batch))
    md5 = hashlib.md5(pickle.dumps(batch)).hexdigest()
    monkeypatch.setattr(images, "CIFAR_MD5", {"data_batch_1": md5, "test_batch": md5})
    monkeypatch.setattr(images, "CIFAR_URL", (tmp_path / "cifar.tar.gz").as_uri())
    arguments = [*SHORT, "data=cifar10", f"data.path={tmp_path}/data"]
    assert "download failed" in call("train", *arguments, f"hydra.run.dir={tmp_path}/run")
    shutil.make_archive(tmp_path / "cifar", "gztar", folder.parent, folder.name)
    assert run("train", tmp_path / "run", *arguments)["verdict"]["passed"]
    images.CIFAR_MD5["test_batch"] = "another"
    assert "is damaged" in call("train", *arguments, f"hydra.run.dir={tmp_path}/run")


@pytest.mark.parametrize(
    "arguments",
    [
        ["data=synthetic_images", "data.size=8"],
        ["model=gpt", "data=synthetic_tokens", "data.context=4", "data.vocabulary=9"],
    ],
)
def test_synthetic_data(tmp_path, arguments):
    assert run("train", tmp_path, *SHORT, *arguments)["fused"]["throughput"] > 0
