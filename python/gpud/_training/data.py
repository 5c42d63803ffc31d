"""Reads the examples that a request names, and makes batches of them as tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpud._system.errors import InvalidRequest
from gpud._training import formats
from gpud._training.formats import Array
from gpud._wire.job import File


@dataclass
class Column:
    """One array, as it was saved. Only batches are converted, so no second copy is ever made."""

    #: The column's name in error messages.
    title: str
    array: Array

    def __len__(self) -> int:
        return len(self.array)

    def take(self, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A copy in C order, which a model may change in place."""
        through = {torch.int64: np.int64, torch.float64: np.float64}.get(dtype, np.float32)
        with np.errstate(over="ignore"):
            batch = np.ascontiguousarray(self.array[rows.numpy()], through)
        return torch.from_numpy(batch).to(dtype)

    def refuse_where(self, is_bad: Array, what: str, hint: str) -> None:
        """Raises for the first bad value, if there is one."""
        if is_bad.any():
            place = np.unravel_index(is_bad.argmax(), is_bad.shape)
            raise InvalidRequest(
                f"{self.title} has {self.array[place]} in row {place[0]}, {what}", hint
            )


def read_inputs(data: dict[str, Any], files: Mapping[str, File]) -> Column:
    return _column(files[data["handle"]], data["inputs"] or "x", True)


def read_examples(data: dict[str, Any], files: Mapping[str, File]) -> tuple[Column, Column]:
    inputs, own_file = read_inputs(data, files), data["targets_handle"]
    targets = _column(files[own_file or data["handle"]], data["targets"] or "y", bool(own_file))
    if len(inputs) != len(targets):
        raise InvalidRequest(
            f"{inputs.title} has {len(inputs)} rows, but {targets.title} has {len(targets)}",
            "give one target for each input, along the first axis",
        )
    return inputs, targets


def _column(file: File, name: str, is_only_array: bool) -> Column:
    column = Column(f'"{name}" in {file.name}', formats.read_array(file, name, is_only_array))
    if column.array.ndim == 0 or column.array.size == 0:
        raise InvalidRequest(
            f"{column.title} has the shape {column.array.shape}, so it holds no examples",
            "save an array with one example for each index along its first axis",
        )
    return column
