"""The three Fashion-MNIST networks. Each takes (n, 784) pixels from 0 to 1."""

import math

import torch
from torch import Tensor, nn

PIXELS = 784
UNITS = 50
CLASSES = 10


def _readout() -> nn.Linear:
    """LeCun-normal with zero bias, as published; PyTorch's default start gives other figures."""
    layer = nn.Linear(UNITS, CLASSES)
    nn.init.normal_(layer.weight, std=UNITS**-0.5)
    nn.init.zeros_(layer.bias)
    return layer


class ReluNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.hidden = nn.Linear(PIXELS, UNITS)
        self.readout = _readout()

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        return (self.readout(torch.relu(self.hidden(pixels))),)


class YatNet(nn.Module):
    """Units of (x·w + b)² / (‖x − w‖² + ε). The second output is the strongest unit's value."""

    def __init__(self, prototypes: Tensor) -> None:
        super().__init__()
        softplus_gives_one = math.log(math.e - 1)
        self.prototypes = nn.Parameter(prototypes.clone())
        self.raw_bias = nn.Parameter(torch.tensor(softplus_gives_one))
        self.raw_epsilon = nn.Parameter(torch.tensor(softplus_gives_one))
        self.readout = _readout()

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        bias = nn.functional.softplus(self.raw_bias)
        epsilon = nn.functional.softplus(self.raw_epsilon)
        dot = pixels @ self.prototypes.T
        distance = pixels.square().sum(1, keepdim=True) + self.prototypes.square().sum(1) - 2 * dot
        # Rounding can take the expanded distance a little below zero.
        matches = (dot + bias).square() / (distance.clamp(min=0) + epsilon)
        return self.readout(matches), matches.amax(1)


def _convolution(channels_in: int, channels_out: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(channels_in, channels_out, 3, padding=1, bias=False),
        nn.BatchNorm2d(channels_out),
        nn.ReLU(inplace=True),
    )


class Cnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            _convolution(1, 16),
            nn.MaxPool2d(2),
            _convolution(16, 48),
            _convolution(48, 48),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(0.25),
            nn.Linear(48 * 7 * 7, 96),
            nn.BatchNorm1d(96),
            nn.ReLU(),
            nn.Linear(96, CLASSES),
        )

    def forward(self, pixels: Tensor) -> tuple[Tensor]:
        return (self.layers(pixels.reshape(-1, 1, 28, 28)),)
