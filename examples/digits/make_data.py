"""Writes scikit-learn's digits into a directory: train.npz, test.npz, and three folds."""

import sys
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold, train_test_split


def main(directory):
    directory.mkdir(parents=True, exist_ok=True)
    x, y = load_digits(return_X_y=True)
    x /= 16
    train, test = train_test_split(np.arange(len(x)), test_size=0.2, random_state=0, stratify=y)
    np.savez(directory / "train.npz", x=x[train], y=y[train])
    np.savez(directory / "test.npz", x=x[test], y=y[test])
    folds = StratifiedKFold(3, shuffle=True, random_state=0).split(x, y)
    for number, (train, valid) in enumerate(folds):
        arrays = {"x": x[train], "y": y[train], "x_valid": x[valid], "y_valid": y[valid]}
        np.savez(directory / f"fold{number}.npz", **arrays)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
