"""A change in place shows in a value's fingerprint, or else in its digest."""

import collections

import numpy as np
import pytest
import torch
from gpud._mirror.fingerprints import digest, fingerprint


def local_classes():
    class Slotted:
        __slots__ = ("rate", "unset")

        def __init__(self):
            self.rate = 1

    class History(list):
        pass

    return Slotted, History


Slotted, History = local_classes()


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (Slotted, lambda value: setattr(value, "rate", 2)),
        (lambda: History([1]), lambda value: value.append(2)),
        (lambda: History([1]), lambda value: setattr(value, "note", 2)),
        (lambda: collections.deque([1]), lambda value: value.append(2)),
        (lambda: torch.nn.BatchNorm1d(2), lambda value: value.running_mean.add_(1)),
    ],
)
def test_a_quick_look_shows(make, change):
    before = fingerprint(value := make())
    assert fingerprint(value) == before
    change(value)
    assert fingerprint(value) != before


@pytest.mark.parametrize(
    ("make", "change"),
    [
        (lambda: torch.zeros(5000), lambda value: value.data[77].add_(1)),
        (lambda: torch.zeros(5000), lambda value: value.numpy().put(77, 1)),
        (lambda: torch.nn.Linear(2, 2), lambda value: value.weight.data.zero_()),
        (lambda: torch.zeros(999, 999).t(), lambda value: value.data.add_(1)),
        (lambda: torch.zeros((), dtype=torch.bfloat16), lambda value: value.data.add_(1)),
        (torch.nn.Dropout, lambda value: setattr(value, "p", 0.1)),
        (lambda: np.zeros(100_000), lambda value: value.put(77, 1)),
        (lambda: collections.OrderedDict(a=1, b=2), lambda value: value.move_to_end("a")),
    ],
)
def test_what_a_quick_look_can_miss_is_called_inexact_and_shows_in_the_digest(make, change):
    before = digest(value := make())
    assert not fingerprint([value]).is_exact
    assert digest(value) == before is not None
    change(value)
    assert digest(value) != before
