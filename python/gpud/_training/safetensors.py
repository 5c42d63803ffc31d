"""Reads and writes safetensors: a length, a JSON header of that length, and the tensors' bytes."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator, Mapping

import torch

from gpud._system.errors import InvalidRequest

_ATTRIBUTES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
    "C64": "complex64",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U64": "uint64",
    "U32": "uint32",
    "U16": "uint16",
    "U8": "uint8",
    "BOOL": "bool",
}
_TYPES = {name: getattr(torch, own) for name, own in _ATTRIBUTES.items() if hasattr(torch, own)}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}
#: Two values in a byte, which torch can store but not convert. None in an older torch.
PACKED = _TYPES.get("F4")
_MOST_HEADER_BYTES = 100_000_000


class Unsupported(ValueError):
    """A tensor of a sound file has a type that cannot be read here."""


def recognises(data: memoryview) -> bool:
    return bytes(data[8:9]) == b"{" and int.from_bytes(data[:8], "little") <= _MOST_HEADER_BYTES


def read(
    data: memoryview, is_wanted: Callable[[str], bool] = lambda name: True
) -> tuple[dict[str, torch.Tensor], dict[str, str]]:
    """Views of the tensors, and the metadata. Raises ValueError if the file is damaged.

    A tensor of an unknown type is left out, unless it is wanted.
    """
    start = 8 + int.from_bytes(data[:8], "little")
    if start > len(data):
        raise ValueError("it ends inside its header")
    header = json.loads(bytes(data[8:start]))
    metadata = header.pop("__metadata__", None) or {}
    try:
        tensors = {
            name: _view(name, data[start:], **entry)
            for name, entry in header.items()
            if is_wanted(name) or entry["dtype"] in _TYPES
        }
        return tensors, dict(metadata)
    except (KeyError, TypeError, RuntimeError) as error:
        raise ValueError("its header is malformed") from error


def _view(
    name: str, body: memoryview, dtype: str, shape: list[int], data_offsets: list[int]
) -> torch.Tensor:
    if dtype not in _TYPES:
        raise Unsupported(f'"{name}" has the type {dtype}')
    if dtype == "F4":
        # The file counts values, and torch counts pairs of them.
        if not shape or shape[-1] % 2:
            raise Unsupported(f'"{name}" has the type F4 with rows of odd length')
        shape = [*shape[:-1], shape[-1] // 2]
    kind, (begin, end) = _TYPES[dtype], data_offsets
    if min([begin, *shape]) < 0 or end - begin != math.prod(shape) * kind.itemsize:
        raise ValueError(f'the size of "{name}" does not match its shape')
    if end > len(body):
        raise ValueError(f'it ends before "{name}" does')
    if begin == end:
        return torch.empty(shape, dtype=kind)
    raw = torch.frombuffer(body[begin:end], dtype=torch.uint8)
    # The format does not promise alignment.
    return (raw.clone() if raw.data_ptr() % kind.itemsize else raw).view(kind).reshape(shape)


def write(
    tensors: Mapping[str, torch.Tensor], metadata: dict[str, str]
) -> Iterator[bytes | memoryview]:
    """The file in parts, so that only one tensor at a time is copied from its device."""
    for name, tensor in tensors.items():
        check_dense(name, tensor)
    # The widest first, which keeps every tensor aligned.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    header: dict[str, object] = {"__metadata__": metadata}
    at = 0
    for name, tensor in ordered:
        offsets = [at, at := at + tensor.numel() * tensor.element_size()]
        dtype, shape = _NAMES[tensor.dtype], list(tensor.shape)
        if dtype == "F4":
            shape[-1:] = [2 * math.prod(shape[-1:])]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    yield len(text).to_bytes(8, "little") + text
    for _, tensor in ordered:
        yield raw_bytes(tensor)


def is_dense(tensor: object) -> bool:
    if not isinstance(tensor, torch.Tensor):
        return False
    return tensor.dtype in _NAMES and tensor.layout == torch.strided and not tensor.is_nested


def check_dense(name: str, tensor: object) -> None:
    if not is_dense(tensor):
        raise InvalidRequest(
            f'"{name}" is not a dense tensor of a type that this format can hold',
            "write a .pt file, or keep it out of the model's state_dict",
        )


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """The tensor's elements, in C order."""
    if tensor.numel() == 0:
        return memoryview(b"")
    flat = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous().view(-1)
    # One element counts as contiguous whatever its stride is.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data
