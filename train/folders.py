"""Finds the classes and splits in a folder of images, and reads each file as a viewer would show it."""

import hashlib
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageChops, ImageOps
from torch import Tensor

from fusednorm.progress import with_progress

from .settings import UsageError

SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN}
TRAINING = ("train", "training")
HELD_OUT = ("val", "valid", "validation", "dev", "eval", "test", "testing")  # the first that is there is used


def _is_visible(name: str) -> bool:
    """Not what file managers and notebooks leave in a folder."""
    return not name.startswith((".", "__MACOSX")) and name.lower() not in ("thumbs.db", "desktop.ini")


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _folders_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir() and _is_visible(path.name))


def _files_under(folder: Path) -> Iterator[Path]:
    for parent, _, names in sorted(os.walk(folder, followlinks=True)):
        for path in (Path(parent, name) for name in sorted(names)):
            if all(map(_is_visible, path.relative_to(folder).parts)):
                yield path


def _holds_classes(folder: Path) -> bool:
    return len(_folders_in(folder)) > 1


def _named(root: Path, words: tuple[str, ...]) -> list[Path]:
    """A folder called train that holds images is a class, as among vehicles."""
    folders = [(re.findall("[a-z]+", path.name.lower()), path) for path in _folders_in(root) if _holds_classes(path)]
    return [path for word in words for parts, path in folders if word in parts or f"{word}set" in parts]


def splits_of(root: Path) -> tuple[Path, Path | None]:
    """The folder that holds the classes to train on, and any that holds those to validate on."""
    if len(training := _named(root, TRAINING)) > 1:
        raise UsageError(f"both {training[0]} and {training[1]} look like the training split; give one as data.path")
    if training:
        return training[0], next(iter(_named(root, HELD_OUT)), None)
    inner = {tuple(path.name for path in _folders_in(folder)) for folder in _folders_in(root)}
    if len(inner) == 1 and len(names := inner.pop()) > 1:
        raise UsageError(
            f"each of {', '.join(folder.name for folder in _folders_in(root)[:5])} in {root} holds the folders "
            f"{names[0]} and {names[1]}, so the classes are unclear. Use CLASS/, or train/CLASS/ and val/CLASS/"
        )
    return root, None


def _on_a_ground(image: Image.Image) -> Image.Image:
    """The ground is white, or black if the ink is white too."""
    ink = image.convert("RGBA")
    light, dark = (Image.alpha_composite(Image.new("RGBA", ink.size, ground), ink) for ground in ("white", "black"))
    return (light if ImageChops.invert(light.convert("RGB")).getbbox() else dark).convert("RGB")


def _levels(image: Image.Image) -> Image.Image:
    """Pillow would clip these deeper modes to 8 bits."""
    white, levels = 1 if image.mode == "F" else 65535, np.asarray(image, np.float32)
    if not 0 <= levels.min() <= levels.max() <= white:
        raise ValueError(f"its values run from {levels.min():g} to {levels.max():g}; scale them to 0 to {white}")
    return Image.fromarray(levels / white)


def pixels_of(image: Image.Image, size: int) -> Tensor:
    """Three channels, from 0 to 1."""
    image.load()
    with suppress(SyntaxError, TypeError, ValueError):  # a viewer also shows the picture in spite of damaged EXIF
        image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":
        grey = torch.from_numpy(np.array(ImageOps.fit(_levels(image), (size, size))))
        return grey.clamp(0, 1).repeat(3, 1, 1)
    colours = _on_a_ground(image) if image.has_transparency_data else image.convert("RGB")
    return torch.from_numpy(np.array(ImageOps.fit(colours, (size, size)))).permute(2, 0, 1).contiguous() / 255


class ClassFolders:
    """A folder of images for each class."""

    def __init__(self, root: Path, size: int) -> None:
        self.root, self.size, digest = root, size, hashlib.sha256()
        self.classes = sorted(path.name for path in _folders_in(root))
        if len(self.classes) < 2:
            state = "too small" if self.classes else "empty"
            raise UsageError(f"{root} is {state}: it needs a folder of images for each of at least 2 classes")
        self.samples: list[tuple[Path, int]] = []
        for label, name in enumerate(self.classes):
            if not (paths := list(filter(_is_image, _files_under(root / name)))):
                raise UsageError(f"the class folder {root / name} is empty: it holds no images that Pillow reads")
            self.samples += [(path, label) for path in paths]
        if others := sorted(set(_files_under(root)) - {path for path, _ in self.samples}):
            endings = ", ".join(sorted({path.suffix or "no ending" for path in others}))
            message = (
                f"left out {len(others)} files that are no image in a class folder ({endings}), such as {others[0]}"
            )
            print(message, file=sys.stderr)
        for path, label in with_progress(self.samples, f"checking the images in {root}"):
            try:
                digest.update(b"%d:" % label + path.read_bytes())
                with Image.open(path) as image:
                    image.draft(None, (1, 1))  # only decoding shows that a file was cut short, and this is the quickest
                    pixels_of(image, 1)
            except Exception as error:  # each of Pillow's formats has errors of its own
                raise UsageError(f"cannot read the image {path}: {error}") from None
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.samples[index]
        with Image.open(path) as image:
            return pixels_of(image, self.size), label
