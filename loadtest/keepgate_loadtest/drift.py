"""Ways to make image traffic drift. Images are (n, height, width) uint8, light on black."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Images = NDArray[np.uint8]

FOREIGN_LABEL = "none of these"
"""The true label of a generated image, for which every class is wrong."""


def _as_images(pixels: NDArray[np.floating]) -> Images:
    return np.asarray(np.clip(np.rint(pixels), 0, 255), dtype=np.uint8)


def move(images: Images, pixels: int) -> Images:
    """Move right by `pixels`, or left if negative, filling with black."""
    margin = abs(pixels)
    padded = np.pad(images, ((0, 0), (0, 0), (margin, margin)))
    start = margin - pixels
    return padded[:, :, start : start + images.shape[2]].copy()


def rotate(images: Images, degrees: float) -> Images:
    """Turn anticlockwise about the centre, with bilinear interpolation."""
    _, height, width = images.shape
    sin, cos = np.sin(np.radians(degrees)), np.cos(np.radians(degrees))
    middle_y, middle_x = (height - 1) / 2, (width - 1) / 2
    y, x = np.meshgrid(np.arange(height) - middle_y, np.arange(width) - middle_x, indexing="ij")
    # Where each pixel comes from, in an image with a black border.
    from_y = np.clip(cos * y + sin * x + middle_y + 1, 0, height + 1)
    from_x = np.clip(cos * x - sin * y + middle_x + 1, 0, width + 1)
    padded = np.pad(images, ((0, 0), (1, 2), (1, 2)))
    top, left = from_y.astype(int), from_x.astype(int)
    down, right = (from_y - top).astype(np.float32), (from_x - left).astype(np.float32)
    upper = padded[:, top, left] * (1 - right) + padded[:, top, left + 1] * right
    lower = padded[:, top + 1, left] * (1 - right) + padded[:, top + 1, left + 1] * right
    return _as_images(upper * (1 - down) + lower * down)


def blur(images: Images, sigma: float = 1.0) -> Images:
    """Gaussian blur; `sigma` is in pixels."""

    def smoothing(size: int) -> NDArray[np.float32]:
        steps = np.arange(size)
        kernel = np.exp(-0.5 * ((steps[:, None] - steps) / sigma) ** 2)
        return np.asarray(kernel / kernel[size // 2].sum(), dtype=np.float32)

    return _as_images(smoothing(images.shape[1]) @ images @ smoothing(images.shape[2]))


def scribbles(count: int, rng: np.random.Generator, height: int = 28, width: int = 28) -> Images:
    """Synthetic foreign images: one random pen stroke each, belonging to no class."""
    along = np.linspace(0, 1, 64)[:, None]
    bezier = np.array([1, 4, 6, 4, 1]) * along ** np.arange(5) * (1 - along) ** np.arange(5)[::-1]
    strokes = bezier @ rng.uniform(0, 1, (count, 5, 2)) * (height - 1, width - 1)
    ink = np.zeros((count, height, width), dtype=np.uint8)
    rows, columns = np.rint(strokes).astype(int).transpose(2, 0, 1)
    ink[np.arange(count)[:, None], rows, columns] = 255
    return _as_images(blur(ink, 0.8) * 2.5)


@dataclass(frozen=True, slots=True)
class Scenario:
    """One kind of traffic."""

    description: str
    apply: Callable[[Images, np.random.Generator], Images]
    synthetic: bool = False
    """The images are generated, so the originals' labels do not apply: no class is right."""


SCENARIOS = {
    "clean": Scenario("real images, unchanged", lambda images, _: images),
    "nudged": Scenario("moved 1 pixel", lambda images, _: move(images, 1)),
    "shifted": Scenario("moved 2 pixels", lambda images, _: move(images, 2)),
    "rotated": Scenario("rotated 10°", lambda images, _: rotate(images, 10)),
    "blurred": Scenario("blurred", lambda images, _: blur(images)),
    "foreign": Scenario(
        "generated pen strokes (synthetic)",
        lambda images, rng: scribbles(len(images), rng, *images.shape[1:]),
        synthetic=True,
    ),
}
