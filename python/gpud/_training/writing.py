"""Writes tensors in each format: npy, npz, safetensors, pt and csv."""

from __future__ import annotations

import csv
import io
import itertools
import mmap
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping
from typing import IO, Any

import numpy as np
import torch

from gpud._system import filling, memfds, memory
from gpud._system.datagrams import Fd
from gpud._system.errors import InvalidRequest
from gpud._training import formats, safetensors
from gpud._training.inference import outputs_in
from gpud._wire.faults import listing

_PIECE_BYTES = 16 << 20
_CELLS_AT_ONCE = 1 << 16
#: A spreadsheet would read any other text as a formula, a number or a date, or could.
_PLAIN_TEXT = re.compile(r"[^\W\d][\w.]*")
#: As many as a spreadsheet has.
_MOST_COLUMNS = 16_384


def write_named(
    file: IO[bytes], tensors: Mapping[str, Any], kind: str, metadata: dict[str, str]
) -> None:
    if kind == "pt":
        on_cpu = {k: v.cpu() if isinstance(v, torch.Tensor) else v for k, v in tensors.items()}
        _save(file, on_cpu | ({"gpud.facts": metadata["gpud"]} if "gpud" in metadata else {}))
    elif kind == "npz":
        with zipfile.ZipFile(file, "w") as archive:
            for name, tensor in tensors.items():
                safetensors.check_dense(name, tensor)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    member.writelines(formats.write_npy(tensor))
    else:
        file.writelines(safetensors.write(tensors, metadata))


def _save(file: IO[bytes], value: object) -> None:
    try:
        torch.save(value, file)
    except RuntimeError as error:
        # After a failed write, torch fails again as it closes the archive.
        raise error.__context__ or error from None


def name_outputs(outputs: Any, kind: str) -> dict[str, torch.Tensor]:
    """Each tensor under its keys and positions. Raises if the format cannot hold them."""
    found = [(".".join(map(str, place)) or "output", each) for place, each in outputs_in(outputs)]
    names = listing(name for name, _ in found)
    if len(dict(found)) < len(found):
        message = f"the model's outputs have no distinct names: {names}"
        raise InvalidRequest(message, "use keys without dots")
    if kind == "npy" and len(found) > 1:
        message = f"an .npy file holds one array, and the model returns {names}"
        raise InvalidRequest(message, "write an .npz, .safetensors or .pt file")
    if kind == "csv" and (columns := sum(t.shape[1:].numel() for _, t in found)) > _MOST_COLUMNS:
        message = f"an example has {columns} outputs, and a CSV file has at most {_MOST_COLUMNS}"
        raise InvalidRequest(message, "write an .npy, .npz, .safetensors or .pt file")
    return dict(found)


def predictions(outputs: Any, kind: str, check: Callable[[], None]) -> Fd:
    """A file of the outputs, which are wiped as it grows so that memory never holds both."""
    named, is_one = name_outputs(outputs, kind), isinstance(outputs, torch.Tensor)
    if kind == "unspecified":
        kind = "npy" if is_one else "npz"
    with memfds.writing() as memfd:
        file: Any = Sink(memfd, named.values(), check)
        if kind == "npy":
            file.writelines(formats.write_npy(*named.values()))
        elif kind == "csv":
            _write_csv(file, named)
        elif kind == "pt" and is_one:
            _save(file, outputs)
        else:
            write_named(file, named, kind, {"format": "pt"})
    return memfd


def _write_csv(file: Sink, named: Mapping[str, torch.Tensor]) -> None:
    header = []
    for name, tensor in named.items():
        name = f"output.{name}" if name[0].isdecimal() else name
        places = itertools.product(*map(range, tensor.shape[1:]))
        is_one = tensor.shape[1:].numel() == 1
        header += [name] if is_one else ["_".join(map(str, (name, *at))) for at in places]
    header = [name if _PLAIN_TEXT.fullmatch(name) else f"'{name}" for name in header]
    # A spreadsheet may also split at a semicolon or a tab, unless that is within quotes.
    quoting: Any = csv.QUOTE_ALL if any(name[0] == "'" for name in header) else csv.QUOTE_MINIMAL
    csv.writer(text := io.StringIO(), quoting=quoting, lineterminator="\n").writerow(header)
    # Excel takes a file for UTF-8 only if it has the mark.
    file.write(text.getvalue().encode("ascii" if text.getvalue().isascii() else "utf-8-sig"))
    tables = [formats.to_numpy(each).reshape(len(each), -1) for each in named.values()]
    rows = max(1, _CELLS_AT_ONCE // max(len(header), 1))
    for at in range(0, len(tables[0]), rows):
        pieces = [table[at : at + rows] for table in tables]
        cells = np.hstack([piece.astype(str) for piece in pieces]).tolist()
        file.write("".join(",".join(row) + "\n" for row in cells).encode())
        for piece in pieces:
            file.wipe(piece.ctypes.data, piece.nbytes)


class Sink(io.RawIOBase):
    """Appends to a memfd, and gives back the memory of `spent` tensors as it is written."""

    def __init__(
        self,
        memfd: Fd,
        spent: Iterable[torch.Tensor] = (),
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self._memfd, self._check, self._at = memfd, check, 0
        self._spent = [range(each.data_ptr(), each.data_ptr() + each.nbytes + 1) for each in spent]

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        whole = np.frombuffer(data, np.uint8)
        for at in range(0, len(whole), _PIECE_BYTES):
            self._check()
            piece = whole[at : at + _PIECE_BYTES]
            memory.require(len(piece))
            filling.write_at(self._memfd, piece.data, self._at)
            self._at += len(piece)
            self.wipe(piece.ctypes.data, len(piece))
        return len(whole)

    def wipe(self, address: int, nbytes: int) -> None:
        start, end = address + -address % mmap.PAGESIZE, address + nbytes
        end -= end % mmap.PAGESIZE
        if start < end and any(start in each and end in each for each in self._spent):
            memory.advise(start, end - start, mmap.MADV_DONTNEED)
