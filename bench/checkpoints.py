"""The row on a checkpoint of a large learner, and its restore."""

import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

import gpud
import subjects
import torch
from figures import Line, at_most, timed, within
from rig import Rig
from transfers import peak_growth


def _bytes(tensor: torch.Tensor) -> memoryview:
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def _write(tensor: torch.Tensor, path: Path) -> None:
    """As far as the disk, since a checkpoint must outlast a power cut."""
    with open(path, "wb") as file:
        file.write(_bytes(tensor))
        file.flush()
        os.fsync(file.fileno())


def _read(path: Path) -> torch.Tensor:
    tensor = torch.empty(path.stat().st_size, dtype=torch.uint8)
    with open(path, "rb") as file:
        file.readinto(_bytes(tensor))
    return tensor


def _evict(path: Path) -> None:
    """A checkpoint is read after a crash or on another machine, and so from the disk."""
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def checkpoint(rig: Rig) -> Iterator[Line]:
    """`gpud.checkpoint` with its trial, then `gpud.restore` once the file has left the page cache.

    The floor is a write with fsync, and a read from the disk into a new tensor.
    """
    rig.require_memory(4 * rig.nbytes)
    data, path = subjects.ones(rig.nbytes), rig.folder / "checkpoint"
    with gpud.learner(subjects.Small, device="cpu") as learn:
        learn.hold(rig.nbytes)
        saves = {"gpud": lambda: gpud.checkpoint(learn, path), "base": lambda: _write(data, path)}
        loads = {"gpud": lambda: gpud.restore(path, device="cpu"), "base": lambda: _read(path)}
        writes: dict[str, list[float]] = {column: [] for column in saves}
        reads: dict[str, list[float]] = {column: [] for column in saves}

        def sample(column: str) -> float:
            writes[column].append(timed(saves[column])[0])
            _evict(path)
            rig.rest()
            seconds, loaded = timed(loads[column])
            reads[column].append(seconds)
            if column == "gpud":
                assert gpud.apply(loaded, lambda own: int(own.held.sum())) == len(data)
                loaded.destroy()
            path.unlink()
            return writes[column][-1] + seconds

        both = rig.compare(5, sample, "gpud base")
        yield Line(f"Checkpoint and restore {rig.size}", both, [within(1.3)], "a write and a read")
        yield Line("The checkpoint alone", writes, base="a write, with fsync")
        yield Line("The restore alone", reads, base="a read from the disk")

        rig.rest(1)
        grown = peak_growth(saves["gpud"])
        # The restored learner's own tensor is no extra copy.
        grown = max(grown, peak_growth(lambda: loads["gpud"]().destroy()) - rig.nbytes)
        path.unlink()
        copies = {"gpud": [round(grown / rig.nbytes, 1)]}
        yield Line("Extra memory for either", copies, [at_most(1, "1")], unit="copies")
