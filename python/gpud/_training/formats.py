"""Reads arrays and weights from handles. A format is told by content, and no code in it runs."""

from __future__ import annotations

import contextlib
import io
import math
import re
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any, TypeAlias

import numpy as np
import numpy.typing as npt
import torch
from numpy.lib import format as npy

from gpud._system import memory
from gpud._system.errors import InvalidRequest
from gpud._system.out_of_memory import is_out_of_memory
from gpud._training import conversion, safetensors
from gpud._wire.faults import listing
from gpud._wire.job import File

Array: TypeAlias = npt.NDArray[Any]

_SAVE_DATA = "save the data with numpy.savez(file, x=inputs, y=targets)"
_LOAD_DATA = f"{_SAVE_DATA}, or name a function that loads it, as with --data data.py:load"
_SAVE_WEIGHTS = "save the weights with torch.save(model.state_dict(), file)"
_DAMAGE = (
    ValueError,
    EOFError,
    OSError,
    SyntaxError,
    NotImplementedError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)
#: What people are likely to send by mistake, by its first bytes.
_OTHER_FORMATS = {
    b"gpudpy": "a Python value from gpud.share",
    b"\x80": "a pickle",
    b"PK": "a zip archive, such as numpy.savez and torch.save write",
    b"\x93NUMPY": "an .npy file",
    b"\x1f\x8b": "compressed with gzip",
    b"\x89HDF": "an HDF5 file",
    b"PAR1": "a Parquet file",
    b"version https://git-lfs": "a Git LFS pointer",
}


def read_array(file: File, name: str, is_only_array: bool = True) -> Array:
    """The array of this name. An .npy file's one array has any name, if `is_only_array`."""
    data = file.map()
    with _reading(file):
        if safetensors.recognises(data):
            tensors, _ = safetensors.read(data, name.__eq__)
            _check_present(file, name, list(tensors))
            if tensors[name].dtype is safetensors.PACKED:
                raise safetensors.Unsupported(f'"{name}" has the type F4')
            return _checked(file, name, to_numpy(tensors[name]))
        if bytes(data[:2]) == b"PK":
            return _from_npz(file, name)
        if bytes(data[:6]) != b"\x93NUMPY":
            raise _other_format(file, data, "an .npz, .npy or safetensors file", _LOAD_DATA)
        if not is_only_array:
            raise InvalidRequest(
                f"{file.name} is an .npy file, which holds the inputs and has no room for targets",
                f"give the targets as a second file, or {_SAVE_DATA}",
            )
        with file.open() as stream:
            shape, is_fortran, dtype = _header(file, name, stream, len(data))
            flat = np.frombuffer(data, dtype, math.prod(shape), stream.tell())
        return flat.reshape(shape, order="F" if is_fortran else "C")


def read_weights(file: File) -> tuple[dict[str, Any], dict[str, str]]:
    """A state_dict, and the file's metadata."""
    data = file.map()
    with _reading(file):
        if safetensors.recognises(data):
            return safetensors.read(data)
        is_zip = bytes(data[:2]) == b"PK"
        if is_zip:
            with file.open() as stream, zipfile.ZipFile(stream) as archive:
                members = archive.namelist()
            if all(member.endswith(".npy") for member in members):
                arrays = {each[:-4]: _from_npz(file, each[:-4]) for each in members}
                return {name: conversion.from_array(each) for name, each in arrays.items()}, {}
    if is_zip or bytes(data[:1]) == b"\x80":
        return _from_torch(file, is_zip)
    raise _other_format(file, data, "a safetensors, .pt or .npz file", _SAVE_WEIGHTS)


def _from_torch(file: File, is_zip: bool) -> tuple[dict[str, Any], dict[str, str]]:
    path = f"/proc/self/fd/{file.fd.fileno()}"
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            found = torch.load(path, "cpu", weights_only=True, mmap=is_zip)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        # torch's own message advises turning `weights_only` off.
        needed = re.search(r"(?:GLOBAL|Unsupported class) (\S+)", str(error))
        why = f"holds {needed[1]}, and gpud loads only tensors" if needed else "cannot be loaded"
        raise InvalidRequest(f"{file.name} {why}", _SAVE_WEIGHTS) from None
    # Training scripts often save the state_dict beside other things.
    for key in ("state_dict", "model_state_dict", "model"):
        if isinstance(found, dict) and isinstance(found.get(key), dict):
            found = found[key]
    if not isinstance(found, dict) or not all(isinstance(name, str) for name in found):
        message = f"{file.name} holds {type(found).__name__}, not a state_dict"
        raise InvalidRequest(message, _SAVE_WEIGHTS)
    facts = found.pop("gpud.facts", None)
    return found, {"gpud": facts} if facts else {}


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Floats that numpy lacks become float32, which holds them exactly."""
    is_exotic = tensor.is_floating_point() and tensor.element_size() < 4
    return tensor.cpu().float() if is_exotic and tensor.dtype != torch.float16 else tensor


def to_numpy(tensor: torch.Tensor) -> Array:
    return widened(tensor.detach().cpu()).numpy()


def write_npy(tensor: torch.Tensor) -> list[bytes | memoryview]:
    array, header = to_numpy(tensor.contiguous()), io.BytesIO()
    npy.write_array_header_1_0(header, npy.header_data_from_array_1_0(array))
    return [header.getvalue(), safetensors.raw_bytes(torch.from_numpy(array))]


@contextlib.contextmanager
def _reading(file: File) -> Iterator[None]:
    try:
        yield
    except InvalidRequest:
        raise
    except safetensors.Unsupported as error:
        message = f"in {file.name}, {error}, which torch {torch.__version__} cannot use here"
        hint = "save that tensor in a wider type, such as bfloat16, or use a later torch"
        raise InvalidRequest(message, hint) from None
    except _DAMAGE as error:
        message = f"{file.name} is truncated or damaged: {error}"
        raise InvalidRequest(message, "save or copy the file again") from None


def _from_npz(file: File, name: str) -> Array:
    with file.open() as stream:
        if not zipfile.is_zipfile(stream):
            raise ValueError("the index at the end of the archive is missing")
        with zipfile.ZipFile(stream) as archive:
            members = archive.namelist()
            if any(member.endswith("/data.pkl") for member in members):
                message = f"{file.name} was written by torch.save, and gpud loads no pickles"
                raise InvalidRequest(message, _SAVE_DATA)
            _check_present(file, name, [each[:-4] for each in members if each.endswith(".npy")])
            size = archive.getinfo(f"{name}.npy").file_size
            with archive.open(f"{name}.npy") as member:
                _header(file, name, member, size)
                memory.require(size)
                member.seek(0)
                return npy.read_array(member, allow_pickle=False)


def _header(
    file: File, name: str, stream: IO[bytes], size: int
) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Reads an .npy header, and checks it against the `size` of the whole."""
    is_first_version = npy.read_magic(stream) == (1, 0)
    read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, is_fortran, dtype = read(stream)
    _checked(file, name, np.empty(0, dtype))
    needed, present = math.prod(shape) * dtype.itemsize, size - stream.tell()
    if present < needed:
        raise ValueError(f"an array of shape {shape} needs {needed} bytes, and {present} are there")
    return shape, is_fortran, dtype


def _checked(file: File, name: str, array: Array) -> Array:
    if array.dtype.kind not in "biuf":
        what = {"O": "Python objects", "U": "text", "S": "text", "c": "complex numbers"}
        raise InvalidRequest(
            f'"{name}" in {file.name} holds {what.get(array.dtype.kind, array.dtype)}',
            "save a rectangular array of real numbers; number any labels from 0",
        )
    return array


def _check_present(file: File, name: str, names: list[str]) -> None:
    if name not in names:
        raise InvalidRequest(
            f'{file.name} has no array "{name}"; it has {listing(names)}',
            "name the arrays to use as inputs and targets, as with --inputs and --targets",
        )


def _other_format(file: File, data: memoryview, wanted: str, hint: str) -> InvalidRequest:
    known = (what for magic, what in _OTHER_FORMATS.items() if data[: len(magic)] == magic)
    what = next(known, None if data else "empty")
    return InvalidRequest(
        f"{file.name} is not {wanted}" + (f": it is {what}" if what else ""), hint
    )
