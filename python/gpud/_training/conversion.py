"""Converts data to another type, and refuses where that would turn one number into another."""

from __future__ import annotations

from typing import Any

import torch

from gpud._system.errors import InvalidRequest

#: Beyond this, float32 does not count in ones.
_LAST_WHOLE_FLOAT32 = 1 << 24


def holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    """Whether every value of the second type is a value of the first."""
    if narrow in (wide, torch.bool):
        return True
    if narrow.is_floating_point:
        return wide.is_floating_point and wide.itemsize > narrow.itemsize
    if wide.is_floating_point:
        return torch.iinfo(narrow).max <= 2 / torch.finfo(wide).eps
    return torch.iinfo(narrow).max <= torch.iinfo(wide).max


def from_array(array: Any) -> torch.Tensor:
    """A copy in C order, of the array's own type. torch has no float wider than float64."""
    is_wide = array.dtype.kind == "f" and array.dtype.itemsize > 8
    return torch.from_numpy(array.astype("f8" if is_wide else array.dtype.newbyteorder("="), "C"))


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def convert(values: torch.Tensor, dtype: torch.dtype, title: str) -> torch.Tensor:
    """Fractions may be rounded. Integers, and floats as large as ids and times are, may not."""
    converted = values.to(dtype)
    if holds(dtype, values.dtype):
        return converted
    if values.is_floating_point():
        is_large = (values.double().abs() > _LAST_WHOLE_FLOAT32) | converted.isinf()
        is_bad = is_large & (converted.to(values.dtype) != values)
    elif dtype.is_floating_point:
        is_bad = converted.long() != values.long()
    else:
        is_bad = converted < 0
    if is_bad.any():
        at = int(is_bad.flatten().byte().argmax())
        raise InvalidRequest(
            f"{title} has {values.flatten()[at].item()}, which would become "
            f"{converted.flatten()[at].item()} as {name_of(dtype)}, "
            f"and the code refuses {name_of(values.dtype)}",
            "convert it in your code once it is small enough, as in (x - start).float(); "
            'or, if the rounding does no harm, in the data: x.astype("float32")',
        )
    return converted
