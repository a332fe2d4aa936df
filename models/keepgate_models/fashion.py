"""Read the full Fashion-MNIST set (Zalando Research, MIT licence) from its four IDX files."""

import gzip
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
HELD_OUT = 5_000


@dataclass(frozen=True, slots=True)
class FashionSplit:
    images: NDArray[np.uint8]
    """(n, 28, 28) grey levels, 0 to 255."""
    labels: NDArray[np.int64]
    """(n,) class ids."""

    @property
    def pixels(self) -> NDArray[np.float32]:
        return to_pixels(self.images)


@dataclass(frozen=True, slots=True)
class Fashion:
    train: FashionSplit
    held_out: FashionSplit
    """The last 5,000 training images. No bundled model's weights were fitted on them."""
    test: FashionSplit


def to_pixels(images: NDArray[np.uint8]) -> NDArray[np.float32]:
    """(n, 784) values from 0 to 1, as the bundled models take them."""
    return images.reshape(-1, 784).astype(np.float32) / np.float32(255)


def load_fashion(folder: Path | str = DEBIAN_FOLDER) -> Fashion:
    full = _read_split(Path(folder), "train")
    return Fashion(
        train=FashionSplit(full.images[:-HELD_OUT], full.labels[:-HELD_OUT]),
        held_out=FashionSplit(full.images[-HELD_OUT:], full.labels[-HELD_OUT:]),
        test=_read_split(Path(folder), "t10k"),
    )


def _read_split(folder: Path, prefix: str) -> FashionSplit:
    images = _read_idx(folder / f"{prefix}-images-idx3-ubyte.gz")
    labels = _read_idx(folder / f"{prefix}-labels-idx1-ubyte.gz")
    return FashionSplit(images, labels.astype(np.int64))


def _read_idx(path: Path) -> NDArray[np.uint8]:
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} is missing; install Debian's dataset-fashion-mnist, or name a folder that "
            "holds the four .gz files of github.com/zalandoresearch/fashion-mnist"
        )
    data = gzip.decompress(path.read_bytes())
    rank = data[3]
    shape = np.frombuffer(data, ">u4", count=rank, offset=4)
    return np.frombuffer(data, np.uint8, offset=4 + 4 * rank).reshape(shape).copy()
