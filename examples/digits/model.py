"""A classifier of 8 x 8 digits, for `gpud create net --model model.py:build`."""

from torch import nn


def build():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
