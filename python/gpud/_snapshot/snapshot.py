"""What a snapshot holds, and the order in which it is put back."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gpud import _adapters
from gpud._parking import archive, company, namespace, pickler, places, surroundings
from gpud._parking.archive import Piece
from gpud._parking.pickler import SnapshotPickler
from gpud._training.faults import FAILED_PRECONDITION, Refusal, is_out_of_memory
from gpud._wire import diagnosis, origins, randomness
from gpud._wire.datagrams import Fd
from gpud._wire.patches import Patch
from gpud._worker import cells, context
from gpud._worker.caller import Caller

Check = Callable[[], None]

_MOST_LOSSES = 4


def _of_torch(module: str) -> Any:
    return importlib.import_module(f"{__package__}.{module}")


class _Afterword:
    """Pickles as what the pickler has found out by the time that it gets here."""

    def __init__(self, source: SnapshotPickler, variables: dict[str, Any]) -> None:
        self._source, self._variables = source, variables

    def __reduce__(self) -> Any:
        described = namespace.describe(self._source.definitions)
        kept = {*self._variables, *self._source.globals, *described["names"]}
        found = {
            "definitions": described,
            "kept": kept,
            "placed": list(self._source.placed.values()),
            "placed_globals": places.named_in(origins.main()),
        }
        return dict, (found,)


def take(root: list[object], callers: Sequence[Caller], lossless: bool, check: Check) -> Fd:
    """Changes nothing, whether or not it succeeds."""
    if lossless:
        _refuse_to_lose([*company.threads(), *company.processes()])
    generators = randomness.generators()
    states = {name: each.get() for name, each in generators.items()}
    marks = {name: each.mark() for name, each in generators.items()}
    try:
        with pickler.models_by_value():
            return _write(_gather(root, callers, lossless) | {"random": states}, lossless, check)
    finally:
        # A `__getstate__` of the user's may have drawn numbers.
        for name, generator in generators.items():
            if generator.mark() != marks[name]:
                generator.set(states[name])


def _gather(root: list[object], callers: Sequence[Caller], lossless: bool) -> dict[str, Any]:
    return {
        "root": list(root),
        "callers": [(caller, caller.describe()) for caller in callers],
        "variables": namespace.wanted(callers, lossless),
        "cells": cells.describe(),
        "patches": namespace.find_patches(),
        "settings": {a.module: found for a in _adapters.active() if (found := a.settings())},
        "deferred": context.deferred(),
        "torch": _of_torch("torch_objects").read_state() if "torch" in sys.modules else None,
    }


def _write(contents: dict[str, Any], lossless: bool, check: Check) -> Fd:
    source = SnapshotPickler(check)
    try:
        parts = source.pickle((contents, _Afterword(source, contents["variables"])))
    except Exception as error:
        if isinstance(error, Refusal) or is_out_of_memory(error):
            raise
        path = diagnosis.culprit(_named(contents), lambda part: _fails(part, check))
        raise Refusal(
            f"{path or 'a part of the learner'} cannot be pickled: {error}",
            "the learner is as it was; delete that part, or leave it out in a __getstate__",
            FAILED_PRECONDITION,
        ) from None
    table: list[Any] = []
    pieces: list[Piece] = []
    if "torch" in sys.modules:
        if lossless:
            _refuse_to_lose(list(_of_torch("tensors").losses(source, _replaceable(source, check))))
        table, pieces = _of_torch("storages").pieces(source)
    has_code = any(type(each) is types.FunctionType for each in source.definitions.values())
    index = {
        "surroundings": surroundings.read(),
        "storages": table,
        "bytecode": importlib.util.MAGIC_NUMBER if has_code else None,
        "python": sys.version.split()[0],
    }
    pieces += [Piece(len(buffer), [buffer]) for buffer in parts.buffers]
    pieces.append(Piece(sum(map(len, parts.stream)), parts.stream))
    return archive.write(index, pieces, check)


def _named(contents: dict[str, Any]) -> Iterator[tuple[str, object]]:
    yield from (("learner", each) for each in contents["root"])
    yield from contents["variables"].items()
    for _, described in contents["callers"]:
        for value in described["objects"].values():
            yield f"<your proxy of a {type(value).__name__}>", value
    for _, owner, name, value in contents["patches"]:
        yield f"{owner.__name__}.{name}", value
    yield from ((f"<the settings of {n}>", each) for n, each in contents["settings"].items())
    yield "<torch's global state>", contents["torch"]


def _fails(part: object, check: Check) -> bool:
    check()
    try:
        SnapshotPickler(check).pickle(part)
    except Refusal:
        raise
    except Exception:
        return True
    return False


def _replaceable(source: SnapshotPickler, check: Check) -> set[object]:
    """The storages in `__main__`. A lossless snapshot leaves out only what a client has too."""
    trial = SnapshotPickler(check)
    for name, value in namespace.variables().items():
        if name not in source.globals and id(value) not in source.definitions:
            with contextlib.suppress(Exception):
                trial.pickle(value)
    return set(trial.storages)


def _refuse_to_lose(losses: list[str]) -> None:
    if losses:
        more = f", and {len(losses) - _MOST_LOSSES} more" if len(losses) > _MOST_LOSSES else ""
        raise Refusal(
            f"parking would lose {', '.join(losses[:_MOST_LOSSES])}{more}",
            "`gpud park` parks it all the same",
            FAILED_PRECONDITION,
        )


def restore(memfd: Fd, root: list[object], check: Check) -> list[Caller]:
    """Fills a new worker. Returns the earlier one's clients, none of which is connected."""
    reader = archive.Reader(memfd, check)
    index = reader.index
    if index["bytecode"] not in (None, importlib.util.MAGIC_NUMBER):
        raise Refusal(
            f"the snapshot holds code for Python {index['python']}, "
            f"and {sys.executable} is now {sys.version.split()[0]}",
            "it is still parked; put that Python back, and use the learner again",
            FAILED_PRECONDITION,
        )
    surroundings.enter(index["surroundings"])
    pickler.root = root
    contents, afterword = _load(reader)
    root[:] = contents["root"]
    origins.main().update(contents["variables"])
    namespace.adopt(afterword["definitions"])
    cells.adopt(contents["cells"])
    for patch in contents["patches"]:
        Patch(*patch).apply()
    places.rename(origins.main(), afterword["placed_globals"])
    for owner, named in afterword["placed"]:
        places.rename(vars(owner), named)
    surroundings.settle(index["surroundings"])
    for module, settings in contents["settings"].items():
        importlib.import_module(module)
        _adapters.for_module(module).apply_settings(settings)
    if contents["torch"] is not None:
        _of_torch("torch_objects").adopt_state(contents["torch"])
    # Last, since any of the above may draw numbers.
    for module, state in contents["random"].items():
        importlib.import_module(module)
        randomness.generators()[module].set(state)
    for caller, described in contents["callers"]:
        caller.adopt(described, afterword["kept"])
    for deferred in contents["deferred"]:
        context.defer(*deferred)
    return [caller for caller, _ in contents["callers"]]


def _load(reader: archive.Reader) -> Any:
    first, last = len(reader.index["storages"]), len(reader.sizes) - 1
    storages = _of_torch("storages") if first else types.SimpleNamespace()
    storages.source = reader
    try:
        return pickle.loads(next(reader.read([last])), buffers=reader.read(range(first, last)))
    finally:
        storages.source = None
