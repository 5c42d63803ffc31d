"""Loads stored pickles, which name gpud's functions as the release that wrote them did.

Snapshots and shared values outlive a release. When you move or rename something that they name, add
it here, and keep its arguments. `tests/compat/golden` has files that use each name.
"""

from __future__ import annotations

import functools
import importlib
import io
import pickle
from collections.abc import Iterable
from typing import Any

from gpud._system.memfds import Bytes

#: Maps an old "module" or "module name" to its present place. "module name" is looked up first.
_MOVED = {
    "gpud._adapters.torch_tensors": "gpud._adapters.torch.tensors",
    "gpud._client.proxy": "gpud._remote.proxy",
    "gpud._client.receipt": "gpud._system.receipt",
    "gpud._memory.api": "gpud._client.memory",
    "gpud._parking.arrays": "gpud._adapters.numpy_arrays",
    "gpud._parking.pickler": "gpud._snapshot.first_format",
    "gpud._parking.pickler _caller": "gpud._snapshot.ways _caller",
    "gpud._parking.pickler _proxy": "gpud._snapshot.ways _proxy",
    "gpud._parking.storages": "gpud._snapshot.storages",
    "gpud._parking.tensors": "gpud._adapters.torch.tensors",
    "gpud._parking.tensors _leaf": "gpud._adapters.torch.tensors _tensor",
    "gpud._parking.tensors _on": "gpud._adapters.torch.tensors _view",
    "gpud._parking.tensors _result": "gpud._adapters.torch.graphs result_of",
    "gpud._parking.tensors _view_of": "gpud._adapters.torch.graphs view_of",
    "gpud._parking.torch_objects": "gpud._snapshot.torch_objects",
    "gpud._parking.torch_objects _same": "gpud._adapters same",
    "gpud._snapshot.anatomy": "gpud._pickling.anatomy",
    "gpud._snapshot.arrays _on": "gpud._adapters.numpy_arrays on",
    "gpud._snapshot.caches": "gpud._pickling.caches",
    "gpud._snapshot.caches _fill_cache": "gpud._pickling.caches fill",
    "gpud._snapshot.compiled _context": "gpud._pickling.compiled _context",
    "gpud._snapshot.concurrency _put_all": "gpud._pickling.threads _put_all",
    "gpud._snapshot.definitions _class": "gpud._pickling.classes _class",
    "gpud._snapshot.definitions _fill_class": "gpud._pickling.classes _fill_class",
    "gpud._snapshot.files _closed": "gpud._pickling.layers _closed",
    "gpud._snapshot.files _layer": "gpud._pickling.layers layer",
    "gpud._snapshot.files _standard": "gpud._pickling.layers _standard",
    "gpud._snapshot.instances": "gpud._pickling.instances",
    "gpud._snapshot.raised": "gpud._pickling.raised",
    "gpud._snapshot.scripts": "gpud._pickling.scripts",
    "gpud._snapshot.standard": "gpud._pickling.standard",
    "gpud._snapshot.ways _kept": "gpud._pickling.way kept",
    "gpud._snapshot.weak": "gpud._pickling.weak",
    "gpud._wire.definitions": "gpud._pickling.definitions",
    "gpud._wire.exceptions": "gpud._pickling.exceptions",
    "gpud._wire.failures": "gpud._pickling.failures",
    "gpud._wire.origins": "gpud._system.origins",
    "gpud._wire.pickling": "gpud._pickling.pickling",
    "gpud._worker.cells": "gpud._runtime.cells",
}


def loads(stream: Bytes, buffers: Iterable[Bytes] | None = None) -> Any:
    return unpickler(stream, buffers).load()


def unpickler(stream: Bytes, buffers: Iterable[Bytes] | None) -> pickle.Unpickler:
    return _Unpickler(_Reader(stream), buffers=buffers)


@functools.cache
def find(module: str, name: str) -> Any:
    module, name = (
        _MOVED.get(f"{module} {name}") or f"{_MOVED.get(module, module)} {name}"
    ).split()
    return functools.reduce(getattr, name.split("."), importlib.import_module(module))


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return (
            find(module, name) if module.startswith("gpud._") else super().find_class(module, name)
        )

    def persistent_load(self, saved: Any) -> int:
        """A snapshot saves the `id` of one of its objects as that object."""
        return id(saved[0])


class _Reader(io.RawIOBase):
    """Reads from a buffer in place. BytesIO would copy the whole pickle first."""

    def __init__(self, data: Bytes) -> None:
        self._rest = memoryview(data)

    def readinto(self, target: Any) -> int:
        part, self._rest = self._rest[: len(target)], self._rest[len(target) :]
        target[: len(part)] = part
        return len(part)
