"""Reads the examples that a request names, and makes batches of them as tensors."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from gpud._system.errors import InvalidRequest
from gpud._training import conversion, formats
from gpud._training.formats import Array
from gpud._wire.job import File

#: A pass over a whole column takes this many bytes at a time.
_PIECE_BYTES = 4 << 20
_MOST_REMEMBERED = 256
#: What passes over handles have found. A handle never changes, so each pass is made once.
_found: dict[tuple[object, ...], bytes] = {}


@dataclass
class Column:
    """One array, as it was saved. Only batches are converted, so no second copy is ever made."""

    #: The column's name in error messages.
    title: str
    array: Array
    #: The handle's id and the array's name, if it came from a handle.
    origin: tuple[str, str] | None = None

    def __len__(self) -> int:
        return len(self.array)

    @property
    def dtype(self) -> torch.dtype:
        return conversion.from_array(self.array[:0]).dtype

    def take(self, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A copy in C order, which a model may change in place."""
        return conversion.from_array(self.array[rows.numpy()]).to(dtype)

    def check_conversion(self, dtype: torch.dtype) -> None:
        """Raises if a value would not survive as this type."""

        def check() -> bytes:
            for piece in self._pieces():
                conversion.convert(conversion.from_array(piece), dtype, self.title)
            return b""

        if not conversion.holds(dtype, self.dtype):
            self._once(dtype, check)

    def digest(self) -> bytes:
        def compute() -> bytes:
            digest = hashlib.sha256(self.array.dtype.str.encode())
            for piece in self._pieces():
                digest.update(np.ascontiguousarray(piece).data)
            return digest.digest()

        return self._once("digest", compute)

    def _pieces(self) -> Iterator[Array]:
        rows = max(1, _PIECE_BYTES * len(self) // self.array.nbytes)
        return (self.array[at : at + rows] for at in range(0, len(self), rows))

    def _once(self, question: object, answer: Callable[[], bytes]) -> bytes:
        if self.origin is None:
            return answer()
        if (key := (*self.origin, question)) not in _found:
            if len(_found) >= _MOST_REMEMBERED:
                _found.clear()
            _found[key] = answer()
        return _found[key]

    def refuse_where(self, is_bad: Array, what: str, hint: str) -> None:
        """Raises for the first bad value, if there is one."""
        if is_bad.any():
            place = np.unravel_index(is_bad.argmax(), is_bad.shape)
            raise InvalidRequest(
                f"{self.title} has {self.array[place]} in row {place[0]}, {what}", hint
            )


def read_inputs(data: dict[str, Any], files: Mapping[str, File]) -> Column:
    return _column(files, data["handle"], data["inputs"] or "x", True)


def read_examples(data: dict[str, Any], files: Mapping[str, File]) -> tuple[Column, Column]:
    inputs, own_file = read_inputs(data, files), data["targets_handle"]
    targets = _column(files, own_file or data["handle"], data["targets"] or "y", bool(own_file))
    if len(inputs) != len(targets):
        raise InvalidRequest(
            f"{inputs.title} has {len(inputs)} rows, but {targets.title} has {len(targets)}",
            "give one target for each input, along the first axis",
        )
    return inputs, targets


def _column(files: Mapping[str, File], handle: str, name: str, is_only_array: bool) -> Column:
    array = formats.read_array(files[handle], name, is_only_array)
    column = Column(f'"{name}" in {files[handle].name}', array, (handle, name))
    if column.array.ndim == 0 or column.array.size == 0:
        raise InvalidRequest(
            f"{column.title} has the shape {column.array.shape}, so it holds no examples",
            "save an array with one example for each index along its first axis",
        )
    return column
