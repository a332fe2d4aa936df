"""Synthetic photos."""

import base64
import io

import numpy as np
from PIL import Image

STORED_AS = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: np.rot90,
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: lambda pixels: np.rot90(pixels, -1),
}


def ramps(width, height):
    """Red grows to the right and green downward, so a turn or a shift shows."""
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[..., 0] = np.linspace(0, 255, width)
    pixels[..., 1] = np.linspace(0, 255, height)[:, None]
    return pixels


def saved(pixels, kind="JPEG", orientation=1, **options):
    """A file that shows these pixels once it is turned upright."""
    (exif := Image.Exif())[0x0112] = orientation
    image = Image.fromarray(np.ascontiguousarray(STORED_AS[orientation](pixels)))
    image.save(file := io.BytesIO(), kind, exif=exif, **options)
    return file.getvalue()


def as_text(file):
    return base64.b64encode(file).decode()


def from_text(text):
    return Image.open(io.BytesIO(base64.b64decode(text.rpartition(",")[2])))
