import hashlib
import json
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


@pytest.mark.parametrize("splits", ["train val", "Train Test", "seg_train seg_test", "TRAINING Validation"])
def test_train_and_val_folders_are_splits_and_not_classes(tmp_path, splits):
    from fusednorm.train.data import ImageFolder

    write_images(tmp_path / splits.split()[0], "abc")
    write_images(tmp_path / splits.split()[1], "abc", 2)
    data = ImageFolder(str(tmp_path), 8).load()
    assert (data.classes, len(data.train), len(data.validation)) == (3, 24, 6)


def test_a_class_called_train_and_folders_that_could_be_either(tmp_path):
    from fusednorm.train.data import ImageFolder, UsageError

    write_images(tmp_path / "vehicles", ("bus", "test", "train"))
    assert ImageFolder(str(tmp_path / "vehicles"), 8).load().classes == 3
    for year in "2024", "2025":
        write_images(tmp_path / "years" / year)
    with pytest.raises(UsageError, match=r"2024, 2025 .* classes are unclear"):
        ImageFolder(str(tmp_path / "years"), 8).load()


LEVELS = np.linspace(0, 1, 64, dtype=np.float32).reshape(8, 8)


def ink(level):
    return np.dstack([np.full((8, 8, 3), level), LEVELS * 255]).round().astype(np.uint8)


@pytest.mark.parametrize(
    ("name", "values", "options", "levels"),
    [
        ("deep.png", (LEVELS * 65535).astype(np.uint16), {}, LEVELS),
        ("deep.pgm", (LEVELS * 65535).astype(np.uint16), {}, LEVELS),
        ("float.tiff", LEVELS, {}, LEVELS),
        ("black ink.png", ink(0), {}, 1 - LEVELS),
        ("white ink.png", ink(255), {}, LEVELS),
        ("edited.png", (LEVELS * 255).astype(np.uint8), {"exif": b"Exif\0\0not a header"}, LEVELS),
        ("saved.jfif", (LEVELS * 255).astype(np.uint8), {"quality": 100}, LEVELS),
    ],
)
def test_a_file_as_people_save_it_gives_its_pixels(tmp_path, name, values, options, levels):
    from PIL import Image

    from fusednorm.train.folders import ClassFolders

    write_images(tmp_path, count=1)
    Image.fromarray(values).save(tmp_path / "dog" / name, **options)
    assert (ClassFolders(tmp_path, 8)[2][0] - torch.tensor(levels)).abs().max() < 0.01


def test_files_that_are_left_out_or_ambiguous_are_named(tmp_path, capsys):
    from PIL import Image

    from fusednorm.train.folders import ClassFolders, UsageError

    write_images(tmp_path, count=1)
    (tmp_path / "dog" / "phone.heic").write_bytes(b"...")
    assert len(ClassFolders(tmp_path, 8)) == 2 and "phone.heic" in capsys.readouterr().err
    Image.fromarray(LEVELS * 900).save(tmp_path / "dog" / "heights.tif")
    with pytest.raises(UsageError, match=r"heights\.tif: its values run from 0 to 900"):
        ClassFolders(tmp_path, 8)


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
    from fusednorm.train.folders import ClassFolders

    torchvision = pytest.importorskip("torchvision")
    write_images(tmp_path, ("b", "a", "a/nested", "a b"), 11)
    ours, theirs = ClassFolders(tmp_path, 12), torchvision.datasets.ImageFolder(tmp_path)
    assert [(str(path), label) for path, label in ours.samples] == theirs.samples
    square = next(index for index, (image, _) in enumerate(theirs) if image.size == (12, 12))
    assert torch.equal(ours[square][0], torchvision.transforms.functional.to_tensor(theirs[square][0]))


def test_cifar10_downloads_from_a_local_stand_in(tmp_path, monkeypatch):
    from fusednorm.train import cifar as images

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


def labels_in(items):
    return sorted({items[index][1] for index in range(len(items))})


def test_a_validation_split_that_lacks_a_class_keeps_the_labels_of_training(tmp_path, capsys):
    from fusednorm.train.data import ImageFolder

    write_images(tmp_path / "train")
    write_images(tmp_path / "val", ["dog"], 3)
    data = ImageFolder(str(tmp_path), 8).load()
    assert (len(data.train), len(data.validation), labels_in(data.validation)) == (16, 3, [1])
    assert f"{tmp_path / 'val'} lacks 1 of the classes, such as cat" in capsys.readouterr().err


@pytest.mark.parametrize("unsorted", ["val", "val/images"])
def test_an_unsorted_split_is_named_and_the_next_is_used(tmp_path, capsys, unsorted):
    from fusednorm.train.data import ImageFolder

    write_images(tmp_path / "train")
    write_images(tmp_path, [unsorted])
    assert len(ImageFolder(str(tmp_path), 8).load().train) == 13
    assert f"left out {tmp_path / 'val'}" in capsys.readouterr().err
    write_images(tmp_path / "test", count=2)
    assert len(ImageFolder(str(tmp_path), 8).load().validation) == 4


@pytest.mark.parametrize(
    ("folders", "named"),
    [
        (["cat", "dog", "val"], "val"),
        (["cat", "dog", "test/cat"], "test"),
        (["train", "test"], "test"),
        (["train/cat", "valid/cat"], "valid"),
        (["train/cat", "train/dog", "val/cat", "val/fox"], "val/fox"),
    ],
)
def test_a_split_never_becomes_a_class(tmp_path, folders, named):
    from fusednorm.train.data import ImageFolder
    from fusednorm.train.settings import UsageError

    write_images(tmp_path, folders)
    with pytest.raises(UsageError) as refusal:
        ImageFolder(str(tmp_path), 8).load()
    assert str(tmp_path / named) in str(refusal.value)


def test_previews_deleted_files_and_undecodable_formats_are_no_samples(tmp_path, capsys):
    from fusednorm.train.data import ImageFolder

    write_images(tmp_path)
    clean = ImageFolder(str(tmp_path), 8).load()
    write_images(tmp_path, ["cat/@eaDir/0.JPG", "@eaDir", "#recycle", "$RECYCLE.BIN"])
    for name in "features.h5", "clip.mpg", "figure.eps":
        (tmp_path / "dog" / name).write_bytes(b"not pixels")
    assert ImageFolder(str(tmp_path), 8).load().digest == clean.digest
    assert "(.eps, .h5, .mpg)" in capsys.readouterr().err


def test_runs_inside_the_image_folder_are_no_class(tmp_path, monkeypatch):
    write_images(tmp_path)
    monkeypatch.chdir(tmp_path)
    for folder in "outputs/day/first", "runs", "cat/second":
        run("train", tmp_path / folder, *SHORT, "data=image_folder", "data.path=.", "data.size=8")
    records = [json.loads(path.read_text()) for path in tmp_path.rglob("settings.json")]
    assert len(records) == 3 and len({record["run"]["digests"]["data"] for record in records}) == 1


@pytest.mark.parametrize("name", ["données", "archive (1)", "epoch=3-step=9", "[2024]", "a,b", "it's", "1.10"])
def test_a_path_is_taken_as_typed(name):
    from hydra.core.override_parser.overrides_parser import OverridesParser

    from fusednorm.train.quoting import with_paths_quoted

    arguments = with_paths_quoted([f"data.path={name}", f"+init_from={name}", "resume=null", "seeds=[0,1]"])
    parsed = OverridesParser.create().parse_overrides(arguments)
    assert [override.value() for override in parsed] == [name, name, None, [0, 1]]


def test_a_run_reads_and_writes_paths_that_hydra_would_refuse(tmp_path):
    write_images(photos := tmp_path / "données (1)")
    data = ["data=image_folder", f"data.path={photos}", "data.size=8"]
    run("train", first := tmp_path / "lr=0.1 [é]", *SHORT, *data)
    checkpoint = first / "fused" / "seed0" / "last.ckpt"
    results = run("train", tmp_path / "second", *SHORT, *data, f"init_from={checkpoint}")
    assert results["settings"]["init_from"] == str(checkpoint)


@pytest.mark.parametrize(("name", "dtype", "most"), [("scan.tiff", np.int32, 255), ("scan.png", np.uint16, 4095)])
def test_deep_images_that_would_all_be_nearly_black_are_refused_by_name(tmp_path, name, dtype, most):
    from PIL import Image

    from fusednorm.train.data import ImageFolder
    from fusednorm.train.settings import UsageError

    write_images(tmp_path)
    Image.fromarray((LEVELS * most).astype(dtype)).save(tmp_path / "cat" / name)
    with pytest.raises(UsageError, match=rf"{name} .* nearly black"):
        ImageFolder(str(tmp_path), 8).load()
    Image.fromarray((LEVELS * 65535).astype(dtype)).save(tmp_path / "dog" / name)
    assert ImageFolder(str(tmp_path), 8).load().classes == 2
