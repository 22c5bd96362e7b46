"""Reads an image file as a viewer would show it."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageChops, ImageOps, TiffImagePlugin
from torch import Tensor

# Pillow knows these formats by their ending, but cannot decode them by itself.
_UNDECODED = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
SUFFIXES = {suffix for suffix, kind in Image.registered_extensions().items() if kind in Image.OPEN.keys() - _UNDECODED}


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def _on_a_ground(image: Image.Image) -> Image.Image:
    """The ground is white, or black if the ink is white too."""
    ink = image.convert("RGBA")
    light, dark = (Image.alpha_composite(Image.new("RGBA", ink.size, ground), ink) for ground in ("white", "black"))
    return (light if ImageChops.invert(light.convert("RGB")).getbbox() else dark).convert("RGB")


def _white(image: Image.Image) -> int:
    """A TIFF may say that it has 12 bits. Any other integer image is taken to have 16."""
    if image.mode == "F":
        return 1
    return 4095 if getattr(image, "tag_v2", {}).get(TiffImagePlugin.BITSPERSAMPLE) == (12,) else 65535


def brightest(image: Image.Image) -> int | None:
    """Returns the largest value of an integer image whose depth is only assumed."""
    return int(np.asarray(image).max()) if image.mode[0] == "I" and _white(image) == 65535 else None


def _levels(image: Image.Image, white: int) -> Image.Image:
    """Pillow would clip these deeper modes to 8 bits."""
    levels = np.asarray(image, np.float32)
    if not 0 <= levels.min() <= levels.max() <= white:
        raise ValueError(f"its values run from {levels.min():g} to {levels.max():g}; scale them to 0 to {white}")
    return Image.fromarray(levels / white)


def pixels_of(image: Image.Image, size: int) -> Tensor:
    """Three channels, from 0 to 1."""
    image.load()
    white = _white(image)
    with suppress(SyntaxError, TypeError, ValueError):  # a viewer also shows the picture in spite of damaged EXIF
        image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":
        grey = torch.from_numpy(np.array(ImageOps.fit(_levels(image, white), (size, size))))
        return grey.clamp(0, 1).repeat(3, 1, 1)
    colours = _on_a_ground(image) if image.has_transparency_data else image.convert("RGB")
    return torch.from_numpy(np.array(ImageOps.fit(colours, (size, size)))).permute(2, 0, 1).contiguous() / 255
