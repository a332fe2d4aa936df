"""Train and export the bundled Fashion-MNIST models.

    cd models && python -m training.fashion relu yat cnn sample

Weights are fitted on the first 55,000 training images. The test set is only ever reported on.
"""

import argparse
import json
import math
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import torch
from torch import nn

from keepgate_models.bundled import ASSETS, FASHION_LABELS, SAMPLE_FILE
from keepgate_models.fashion import DEBIAN_FOLDER, FashionSplit, load_fashion
from training.fashion_nets import PIXELS, UNITS, Cnn, ReluNet, YatNet

SAMPLE_SIZE = 5_000


def train_relu(train: FashionSplit, seed: int, anneal: bool = False) -> nn.Module:
    """The published recipe; with `anneal`, the learning rate also falls to zero along a cosine."""
    torch.manual_seed(seed)
    return _fit(ReluNet(), train, anneal=anneal)


def train_yat(train: FashionSplit, seed: int) -> nn.Module:
    """The published recipe: every unit starts as a training image."""
    torch.manual_seed(seed)
    chosen = torch.randperm(len(train.labels))[:UNITS]
    return _fit(YatNet(torch.from_numpy(train.pixels)[chosen]), train, anneal=False)


def train_cnn(train: FashionSplit, seed: int) -> nn.Module:
    torch.manual_seed(seed)
    net = Cnn().to(memory_format=torch.channels_last)
    return _fit(net, train, anneal=True, epochs=10, batch=128)


def _fit(
    net: nn.Module, train: FashionSplit, anneal: bool, epochs: int = 12, batch: int = 256
) -> nn.Module:
    pixels, labels = torch.from_numpy(train.pixels), torch.from_numpy(train.labels)
    optimiser = torch.optim.Adam(net.parameters(), lr=4e-3)
    steps = epochs * math.ceil(len(labels) / batch)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps) if anneal else None
    for _ in range(epochs):
        for rows in torch.randperm(len(labels)).split(batch):
            optimiser.zero_grad()
            nn.functional.cross_entropy(net(pixels[rows])[0], labels[rows]).backward()
            optimiser.step()
            if schedule:
                schedule.step()
    return net.eval()


def accuracy(net: nn.Module, split: FashionSplit) -> float:
    with torch.no_grad():
        logits = torch.cat([net(part)[0] for part in torch.from_numpy(split.pixels).split(500)])
    return float(np.mean(logits.argmax(1).numpy() == split.labels))


def export(net: nn.Module, path: Path) -> None:
    """Write ONNX with a free batch size, the class names, and named outputs."""
    outputs = ["logits", "kernel_match"] if isinstance(net, YatNet) else ["logits"]
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(
            net,
            (torch.zeros(2, PIXELS),),
            str(path),
            input_names=["pixels"],
            output_names=outputs,
            dynamic_axes={name: {0: "batch"} for name in ["pixels", *outputs]},
            opset_version=17,
            dynamo=False,
        )
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {"labels": json.dumps(FASHION_LABELS)})
    onnx.save(model, path)


BUNDLED: dict[str, Callable[[FashionSplit, int], nn.Module]] = {
    "relu": lambda train, seed: train_relu(train, seed, anneal=True),
    "yat": train_yat,
    "cnn": train_cnn,
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Rebuild the bundled Fashion-MNIST files.")
    parser.add_argument("parts", nargs="+", choices=[*BUNDLED, "sample"])
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER, help="the four IDX files")
    parser.add_argument("--out", type=Path, default=ASSETS)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    # Sums depend on the number of threads, and so would the weights.
    torch.set_num_threads(1)
    data = load_fashion(args.data)
    args.out.mkdir(parents=True, exist_ok=True)
    for part in args.parts:
        if part == "sample":
            images, labels = data.test.images[:SAMPLE_SIZE], data.test.labels[:SAMPLE_SIZE]
            np.savez_compressed(args.out / SAMPLE_FILE, images=images, labels=labels)
            continue
        net = BUNDLED[part](data.train, args.seed)
        export(net, args.out / f"fashion-{part}.onnx")
        held_out, test = accuracy(net, data.held_out), accuracy(net, data.test)
        print(f"fashion-{part}: held-out {held_out:.2%}, test {test:.2%}", flush=True)


if __name__ == "__main__":
    main()
