"""Finds the classes and the splits in a folder of images."""

import hashlib
import re
import sys
from pathlib import Path

from PIL import Image
from torch import Tensor

from fusednorm.progress import with_progress

from .images import brightest, is_image, pixels_of
from .settings import UsageError

MOST_OF_12_BITS = 4095
TRAINING = ("train", "training")
HELD_OUT = ("val", "valid", "validation", "dev", "eval", "test", "testing")  # the first that has classes is used
# Operating systems and file servers keep previews and deleted files under these names.
LITTER = {
    "__macosx", "thumbs.db", "desktop.ini", "$recycle.bin", "system volume information", "lost+found",
    "@eadir", "@tmp", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "@__thumb",
}  # fmt: skip


def _entries(folder: Path) -> list[Path]:
    return sorted(
        path for path in folder.iterdir() if not path.name.startswith(".") and path.name.lower() not in LITTER
    )


def _holds_only_runs(folder: Path) -> bool:
    """Whether Hydra made this folder, for a run, for a sweep, or to hold those."""
    if (folder / ".hydra").is_dir() or (folder / "multirun.yaml").is_file():
        return True
    entries = _entries(folder)
    return bool(entries) and all(entry.is_dir() and _holds_only_runs(entry) for entry in entries)


def _folders_in(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if path.is_dir() and not _holds_only_runs(path)]


def _folder_names(folder: Path) -> list[str]:
    return [path.name for path in _folders_in(folder)]


def _files_in(folder: Path) -> list[Path]:
    return [path for path in _entries(folder) if not path.is_dir()]


def _files_under(folder: Path) -> list[Path]:
    files = _files_in(folder)
    for inner in _folders_in(folder):
        files += _files_under(inner)
    # The order decides which images are held out, so a resumed run depends on it.
    return sorted(files, key=lambda path: (str(path.parent), path.name))


def _named(root: Path, words: tuple[str, ...]) -> list[Path]:
    """Returns the folders whose names have one of these words, in the order of the words."""
    folders = [(re.findall("[a-z]+", path.name.lower()), path) for path in _folders_in(root)]
    return [path for word in words for parts, path in folders if word in parts or f"{word}set" in parts]


def _validation_split(root: Path, training: Path) -> Path | None:
    classes = set(_folder_names(training))
    for folder in _named(root, HELD_OUT):
        names = _folder_names(folder)
        if len(names) > 1 or classes.intersection(names):
            return folder
        print(f"left out {folder}, since its images are not sorted into the classes of {training}", file=sys.stderr)
    print(f"{root} has no split to validate on, so a fifth of {training} is held out", file=sys.stderr)
    return None


def _check_that_all_are_classes(root: Path) -> None:
    names = _folder_names(root)
    inner = {tuple(_folder_names(root / name)) for name in names}
    if len(inner) == 1 and len(shared := inner.pop()) > 1:
        raise UsageError(
            f"each of {', '.join(names[:5])} in {root} holds the folders {shared[0]} and {shared[1]}, "
            "so the classes are unclear. Use CLASS/, or train/CLASS/ and val/CLASS/"
        )
    are_all_splits = all(name.lower() in TRAINING + HELD_OUT for name in names)
    for folder in _named(root, HELD_OUT):
        is_named_as_a_split = are_all_splits or folder.name.lower() in ("val", "validation")
        if is_named_as_a_split or set(names).intersection(_folder_names(folder)):
            raise UsageError(
                f"{folder} looks like a split, but there is no train/ with 2 or more class folders beside it. "
                "Use train/CLASS/ and val/CLASS/, or rename it if it is a class"
            )


def splits_of(root: Path) -> tuple[Path, Path | None]:
    """Returns the folder that holds the classes to train on, and any that holds those to validate on."""
    # A folder called train that holds images is a class, as among vehicles.
    training = [folder for folder in _named(root, TRAINING) if len(_folders_in(folder)) > 1]
    if len(training) > 1:
        raise UsageError(f"both {training[0]} and {training[1]} look like the training split; give one as data.path")
    if training:
        return training[0], _validation_split(root, training[0])
    _check_that_all_are_classes(root)
    return root, None


def check_depths(*splits: "ClassFolders") -> None:
    """One image may be dark. If all of a kind are, they have fewer bits than their files, and nothing says how many."""
    by_kind = {kind: (value, path) for kind, value, path in sorted(i for split in splits for i in split.deep_images)}
    for value, path in by_kind.values():
        if value <= MOST_OF_12_BITS:
            raise UsageError(
                f"{path} and the images like it would be nearly black: their values reach only {value}, and white is "
                "65535. Save them with 8 bits, or scale them to 16"
            )


class ClassFolders:
    """A folder of images for each class. Given the training split's `classes`, it may lack some of them."""

    def __init__(self, root: Path, size: int, classes: list[str] | None = None) -> None:
        self.root, self.size, names = root, size, _folder_names(root)
        self.classes = classes or names
        if len(self.classes) < 2:
            state = "too small" if self.classes else "empty"
            raise UsageError(f"{root} is {state}: it needs a folder of images for each of at least 2 classes")
        self.samples: list[tuple[Path, int]] = []
        others = _files_in(root)
        for name in names:
            if name not in self.classes:
                raise UsageError(f"{root / name} is not one of the class folders of the training split")
            files, label = _files_under(root / name), self.classes.index(name)
            if not any(map(is_image, files)):
                raise UsageError(f"the class folder {root / name} is empty: it holds no images that Pillow reads")
            self.samples += [(path, label) for path in files if is_image(path)]
            others += [path for path in files if not is_image(path)]
        if lacking := sorted(set(self.classes) - set(names)):
            print(f"{root} lacks {len(lacking)} of the classes, such as {lacking[0]}", file=sys.stderr)
        if others:
            endings = ", ".join(sorted({path.suffix or "no ending" for path in others}))
            what = f"{len(others)} files that are no image in a class folder ({endings})"
            print(f"left out {what}, such as {min(others)}", file=sys.stderr)
        self.deep_images: list[tuple[str, int, Path]] = []  # each one's kind, and its largest value
        self.digest = self._decode_all()

    def _decode_all(self) -> str:
        """Returns a digest of the images and their labels."""
        digest = hashlib.sha256()
        for path, label in with_progress(self.samples, f"checking the images in {self.root}"):
            try:
                digest.update(b"%d:" % label + path.read_bytes())
                with Image.open(path) as image:
                    image.draft(None, (1, 1))  # only decoding shows that a file was cut short, and this is the quickest
                    pixels_of(image, 1)
                    if value := brightest(image):
                        self.deep_images.append((f"{image.format} {image.mode}", value, path))
            except Exception as error:  # each of Pillow's formats has errors of its own
                raise UsageError(f"cannot read the image {path}: {error}") from None
        return digest.hexdigest()

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        with Image.open(path) as image:
            return pixels_of(image, self.size), label
