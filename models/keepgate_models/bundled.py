"""The models and images that ship in the wheel. Each model has a card beside it."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from keepgate_models.protocol import ModelError

ASSETS = Path(__file__).parent / "assets"
SAMPLE_FILE = "fashion-test-sample.npz"

FASHION_LABELS = (
    "t-shirt",
    "trouser",
    "pullover",
    "dress",
    "coat",
    "sandal",
    "shirt",
    "sneaker",
    "bag",
    "ankle-boot",
)


def model_path(name: str) -> Path:
    """The ONNX file of a bundled model, such as `fashion-relu`."""
    models = {path.stem: path for path in ASSETS.glob("*.onnx")}
    if name not in models:
        raise ModelError(f"no bundled model is called {name!r}; choose from {sorted(models)}")
    return models[name]


def fashion_test_sample() -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """The first 5,000 Fashion-MNIST test images, (n, 28, 28) from 0 to 255, and their class ids."""
    with np.load(ASSETS / SAMPLE_FILE) as sample:
        return sample["images"], sample["labels"]


def fashion_input(image: NDArray[np.uint8]) -> list[float]:
    """Pixels from 0 to 1. Six decimals halve the JSON and move no pixel by more than 5e-7."""
    pixels: list[float] = np.round(image.ravel() / 255, 6).tolist()
    return pixels
