"""The model and the data of the row on typed training. gpud and the plain loop both run this."""

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

BATCH = 32


def build() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, 2, 1), nn.BatchNorm2d(outputs), nn.ReLU()]

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10)
    return nn.Sequential(*block(3, 32), *block(32, 64), *block(64, 128), *head)


class Noise(Dataset[tuple[torch.Tensor, int]]):
    """Images of 48 KiB that are made when they are asked for, as if from files."""

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.rand(3, 64, 64), index % 10


def data(steps: int) -> DataLoader[tuple[torch.Tensor, int]]:
    return DataLoader(Noise(steps * BATCH), BATCH, shuffle=True)
