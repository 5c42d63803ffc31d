"""Models and data for `gpud create` and `gpud train`. The tests' plain loops use them too."""

import collections
import itertools
import random
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info, random_split

X = torch.randn(22, 6, generator=torch.Generator().manual_seed(0))
Y = torch.arange(22) % 3
Output = collections.namedtuple("Output", ["loss", "logits"])


def build(width: int = 8, dropout=0.2, frozen=False):
    first = nn.Linear(6, width).requires_grad_(not frozen)
    return nn.Sequential(first, nn.BatchNorm1d(width), nn.Dropout(dropout), nn.Linear(width, 3))


def smoothed(logits, labels):
    return functional.cross_entropy(logits, labels, label_smoothing=0.3)


def worst(logits, labels):
    return functional.cross_entropy(logits, labels, reduction="none").max()


class Masked(nn.Linear):
    """As a model of transformers is."""

    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x=None, mask=None, labels=None):
        logits = super().forward(x if mask is None else x * mask)
        return Output(None if labels is None else smoothed(logits, labels), logits)


class ForClassification(Masked):
    config = SimpleNamespace(num_labels=2)


class Pair(Masked):
    """As nanoGPT is."""

    def forward(self, x, targets=None):
        return super().forward(x, None, targets)[::-1]


class LossAlone(Masked):
    def forward(self, x, answer):
        return super().forward(x, None, answer).loss


class LogitsAlone(Masked):
    def forward(self, x):
        return SimpleNamespace(logits=super().forward(x).logits)


class WholeDict(Masked):
    def forward(self, batch):
        return super().forward(batch["x"], batch["mask"]).logits


class InPlace(Masked):
    def forward(self, x):
        return super().forward(x.mul_(2)).logits


class Kinked(Masked):
    """Its loss is finite, and its gradients are not."""

    def forward(self, x):
        return super().forward(x).logits + (self.bias * 0).sqrt()


class Heads(nn.Module):
    def forward(self, x):
        return {"=1+1": x[:, 0], "pair": x[:, :2].bfloat16(), "größe": x[:, 1] > 0}


class Wide(nn.Module):
    def forward(self, x):
        return x[:, :1].repeat(1, 1 << 20)


def pairs():
    return list(zip(X, Y, strict=True))


def doubles():
    return list(zip(X.double().numpy(), Y.tolist(), strict=True))


def triples():
    return [(x, x > 0, y) for x, y in pairs()]


def dicts():
    return [{"x": x, "mask": x > 0, "label": y, "name": "a file"} for x, y in pairs()]


def images():
    return [{"image": x, "label": y} for x, y in pairs()]


class Augmented(Dataset):
    """It draws from every kind of generator."""

    def __init__(self):
        self.own = np.random.default_rng(1), random.Random(2), np.random.RandomState(3)

    def __len__(self):
        return len(X)

    def __getitem__(self, row):
        noise = sum(each.random() for each in (random, np.random, *self.own))
        return X[row] + torch.randn(6) / 10 + noise / 10, Y[row]


def split(part=0):
    return random_split(Augmented(), [18, 4])[part]


def loader(persistent=False, augmented=True):
    options = {"num_workers": 1, "persistent_workers": True} if persistent else {}
    generator = None if persistent else torch.Generator().manual_seed(5)
    return DataLoader(
        Augmented() if augmented else pairs(), 4, True, generator=generator, **options
    )


class Stream(IterableDataset):
    def __init__(self, shares=True):
        self.shares = shares

    def __iter__(self):
        worker = get_worker_info() if self.shares else None
        rows = list(range(len(X))[worker.id :: worker.num_workers] if worker else range(len(X)))
        random.shuffle(rows)
        return ((X[row] + torch.randn(6) / 10, Y[row]) for row in rows)


class InOrder(IterableDataset):
    def __iter__(self):
        return iter(pairs())


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.cycle(pairs())


class Counting(IterableDataset):
    epochs = 0

    def __iter__(self):
        self.epochs += 1
        return iter([(x * self.epochs, y) for x, y in pairs()])


class Unseeded(Augmented):
    def __getitem__(self, row):
        return X[row] + np.random.default_rng().random(), Y[row]


class Faulty(Augmented):
    """Its row 13 is bad while there is a file of this name."""

    def __init__(self, fault):
        self.fault = fault

    def __getitem__(self, row):
        if row != 13 or not Path(self.fault).exists():
            return X[row], Y[row]
        if self.fault == "raise":
            raise KeyError(f"no row {row}")
        return (X[row] / 0, Y[row]) if self.fault == "inf" else (X[row], Y[row] + 7)


def shuffled():
    return DataLoader(pairs(), 4, shuffle=True, drop_last=True)


def sampled():
    return DataLoader(pairs(), batch_sampler=[[3, 2], [1, 0]])


def generator():
    yield from pairs()
