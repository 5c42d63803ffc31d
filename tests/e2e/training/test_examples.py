"""The manual's examples, with real pretrained models, which are downloaded from Hugging Face."""

# ruff: noqa: F401  (fixtures are imported by name)

import re

import numpy as np
import real_examples
import torch
from training import daemon, module_daemon


def test_the_examples_give_the_weights_of_plain_loops(tmp_path):
    output = real_examples.run_commands("images", tmp_path, "cpu")
    assert re.search(r"epoch 1: .* accuracy [\d.]+%, the best so far", output), output
    assert np.loadtxt("images/digits.csv", delimiter=",", skiprows=1).shape == (60, 10)
    assert torch.load("images/best.pt", weights_only=True)["fc.bias"].shape == (10,)
    output = real_examples.run_commands("text", tmp_path, "cpu")
    assert re.search(r"epoch 2: .* accuracy [\d.]+%, f1 [\d.]+", output), output
    assert np.load("text/reviews.npy").shape == (50, 2)
