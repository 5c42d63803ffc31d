"""Makes and trains learners of typed_model.py through a `cli` function."""

import json
import shutil
from pathlib import Path

import numpy as np

LOSSES = ("cross-entropy", "mse", "bce", "absolute")


def write_files(folder):
    """`cli` must run there. The targets suit every loss."""
    shutil.copy(Path(__file__).with_name("typed_model.py"), folder / "model.py")
    x = np.arange(80).reshape(20, 4) % 7 / 8
    np.savez(folder / "data.npz", x=x, y=np.eye(2)[np.arange(20) % 2])


def create(cli, name, loss="mse", *flags):
    cli("create", name, "--model", "model.py", "--loss", loss, "--lr", 0.05, "--seed", 1, *flags)


def train(cli, name):
    """Three more steps, of five in an epoch. Returns the last one's number, epoch and loss."""
    done = cli("train", name, "--data", "data.npz", "--batch-size", 4, "--steps", 3, "--json")
    last = json.loads(done.stdout.splitlines()[-1])
    return last["step"], last["epoch"], last["loss"]
