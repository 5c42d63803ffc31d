"""Takes a snapshot of the learner, and restores its parts in the right order."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from gpud import _adapters
from gpud._mirror import randomness
from gpud._mirror.patches import Patch
from gpud._pickling import diagnosis, old_names
from gpud._pickling.state import state
from gpud._runtime import context
from gpud._runtime.caller import Caller
from gpud._snapshot import archive, background, environment, namespace, pickler, placement
from gpud._snapshot.archive import Piece
from gpud._snapshot.pickler import SnapshotPickler
from gpud._system import origins
from gpud._system.datagrams import Fd
from gpud._system.errors import DaemonError
from gpud._system.out_of_memory import is_out_of_memory

Check = Callable[[], None]

_MOST_LOSSES = 4


class _Trailer:
    """Pickled last, to record what the pickler has found in everything before it."""

    def __init__(self, source: SnapshotPickler, variables: dict[str, Any]) -> None:
        self._source, self._variables = source, variables

    def __reduce__(self) -> Any:
        reached = self._source.definitions
        names = {name: each for name, each in namespace.variables().items() if id(each) in reached}
        kept = {*self._variables, *self._source.globals, *names}
        found = {
            "definitions": {"names": names, **state.save_definitions(reached)},
            "kept": kept,
            "placed": list(self._source.placed.values()),
            "placed_globals": placement.named_in(origins.main()),
        }
        return dict, (found,)


def take(callers: Sequence[Caller], lossless: bool, check: Check) -> Fd:
    """Writes a snapshot. The learner is unchanged, whether or not this succeeds."""
    if lossless:
        _refuse_to_lose([*background.threads(), *background.processes()])
    generators = randomness.generators()
    states = {name: each.get() for name, each in generators.items()}
    marks = {name: each.mark() for name, each in generators.items()}
    try:
        with pickler.models_by_value():
            return _write(_gather(callers, lossless) | {"random": states}, lossless, check)
    finally:
        # A `__getstate__` of the user's may have drawn numbers.
        for name, generator in generators.items():
            if generator.mark() != marks[name]:
                generator.set(states[name])


def _gather(callers: Sequence[Caller], lossless: bool) -> dict[str, Any]:
    return {
        **state.save(),
        "callers": [(caller, caller.describe()) for caller in callers],
        "variables": namespace.wanted(callers, lossless),
        "patches": namespace.find_patches(),
        "settings": {a.module: found for a in _adapters.active() if (found := a.settings())},
        "torch": _torch_state() if "torch" in sys.modules else None,
    }


def _torch_state() -> dict[str, Any]:
    from gpud._snapshot import torch_objects

    return torch_objects.read_state()


def _write(contents: dict[str, Any], lossless: bool, check: Check) -> Fd:
    source = SnapshotPickler(check)
    try:
        parts = source.pickle((contents, _Trailer(source, contents["variables"])))
    except Exception as error:
        if _is_in_use(error) or is_out_of_memory(error):
            raise
        path = diagnosis.culprit(_named(contents), lambda part: _fails(part, check))
        raise DaemonError(
            f"{path or 'a part of the learner'} cannot be pickled: {error}",
            "the learner is as it was; delete that part, or leave it out in a __getstate__",
            "not picklable",
        ) from None
    table: list[Any] = []
    pieces: list[Piece] = []
    if "torch" in sys.modules:
        from gpud._snapshot import losses, storages

        if lossless:
            _refuse_to_lose(list(losses.of_torch(source, _replaceable(source, check))))
        table, pieces = storages.pieces(source)
    has_code = any(type(each) is types.FunctionType for each in source.definitions.values())
    index = {
        "surroundings": environment.read(),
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
    except Exception as error:
        if _is_in_use(error):
            raise
        return True
    return False


def _is_in_use(error: Exception) -> bool:
    return isinstance(error, DaemonError) and error.reason == "in use"


def _replaceable(source: SnapshotPickler, check: Check) -> set[object]:
    """The storages in `__main__`. A lossless snapshot leaves out only what a client has too."""
    trial = SnapshotPickler(check)
    for name, value in namespace.variables().items():
        if name not in source.globals and id(value) not in source.definitions:
            with contextlib.suppress(Exception):
                trial.pickle(value)
    return set(trial.storages)


def _refuse_to_lose(lost: list[str]) -> None:
    if lost:
        more = f", and {len(lost) - _MOST_LOSSES} more" if len(lost) > _MOST_LOSSES else ""
        raise DaemonError(
            f"parking would lose {', '.join(lost[:_MOST_LOSSES])}{more}",
            "`gpud park` parks it all the same",
        )


def restore(memfd: Fd, check: Check) -> list[Caller]:
    """Fills a new worker. Returns the earlier one's clients, none of which is connected."""
    reader = archive.Reader(memfd, check)
    index = reader.index
    if index["bytecode"] not in (None, importlib.util.MAGIC_NUMBER):
        raise DaemonError(
            f"the snapshot holds code for Python {index['python']}, "
            f"and {sys.executable} is now {sys.version.split()[0]}",
            "it is still parked; put that Python back, and use the learner again",
        )
    environment.enter(index["surroundings"])
    contents, trailer = _load(reader)
    state.restore(contents, trailer["definitions"])
    origins.main().update(contents["variables"] | trailer["definitions"]["names"])
    for patch in contents["patches"]:
        Patch(*patch).apply()
    placement.rename(origins.main(), trailer["placed_globals"])
    for owner, named in trailer["placed"]:
        placement.rename(vars(owner), named)
    environment.settle(index["surroundings"])
    for module, settings in contents["settings"].items():
        importlib.import_module(module)
        _adapters.for_module(module).apply_settings(settings)
    if contents["torch"] is not None:
        from gpud._snapshot import torch_objects

        torch_objects.adopt_state(contents["torch"])
    # Last, since any of the above may draw numbers.
    for module, saved in contents["random"].items():
        importlib.import_module(module)
        randomness.generators()[module].set(saved)
    for caller, described in contents["callers"]:
        caller.adopt(described, trailer["kept"])
    for deferred in contents["deferred"]:
        context.defer(*deferred)
    return [caller for caller, _ in contents["callers"]]


def _load(reader: archive.Reader) -> Any:
    first, last = len(reader.index["storages"]), len(reader.sizes) - 1
    archive.restoring = reader
    try:
        return old_names.loads(next(reader.read([last])), reader.read(range(first, last)))
    finally:
        archive.restoring = None
