"""The cheap checks before and after a call miss nothing that a full comparison would see."""

import random

import gpud
import numpy as np
import pytest
import torch
from workloads import Box


@pytest.mark.parametrize(
    ("seed", "normal"),
    [
        (lambda: random.seed(0), lambda: random.gauss(0, 1)),
        (lambda: np.random.seed(0), lambda: np.random.randn()),
        (lambda: torch.manual_seed(0), lambda: torch.randn(1).item()),
        (lambda: torch.manual_seed(0), lambda: torch.randn(1, dtype=torch.float64).item()),
    ],
    ids=["random", "numpy", "torch", "torch-double"],
)
def test_the_second_of_a_pair_of_normal_numbers_is_drawn_once(seed, normal):
    learn = gpud.learner(Box)
    seed()
    expected = [normal() for _ in range(6)]
    seed()
    there = learn.run
    assert [normal(), there(normal), normal(), there(normal), there(normal), normal()] == expected
