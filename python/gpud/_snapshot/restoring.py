"""Restores a snapshot's parts in the right order."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import os
import signal
import sys
from collections.abc import Callable
from typing import Any

from gpud import _adapters
from gpud._links import namespace as namespaces
from gpud._mirror import entries, misses, randomness
from gpud._mirror.patches import Patch
from gpud._pickling import anatomy
from gpud._pickling.state import state
from gpud._remote import lasting_keys
from gpud._runtime import cleanup, context, sparing
from gpud._runtime.caller import Caller
from gpud._snapshot import (
    bare_descriptors,
    environment,
    notebook,
    pickler,
    placement,
    sets,
    settings,
    warned,
)
from gpud._snapshot.archive import Reader
from gpud._system import origins, overhead
from gpud._system.errors import DaemonError


def restore(reader: Reader, after_imports: Callable[[], None] = lambda: None) -> list[Caller]:
    """Fills a new worker. Returns the earlier one's clients, none of which is connected."""
    index = reader.index
    if index["bytecode"] not in (None, importlib.util.MAGIC_NUMBER):
        raise DaemonError(
            f"the snapshot holds code for Python {index['python']}, "
            f"and {sys.executable} is now {sys.version.split()[0]}",
            "it is still parked; put that Python back, and use the learner again",
        )
    bare_descriptors.reserve(index.get("descriptors", []), reader.descriptors)
    # Format 1 does not have the files that imports have opened, so those must open them.
    spared = sparing.existing_files(index["surroundings"]["modules"])
    with reader.loading():
        with spared if reader.format > 1 else contextlib.nullcontext():
            environment.enter(index["surroundings"])
        after_imports()
        loaded = pickler.load(reader)
    for fd in reader.grown:
        os.lseek(fd, 0, os.SEEK_END)
    callers = adopt(reader, loaded)
    overhead.was_charged = index.get("host_bytes")
    return callers


def adopt(reader: Reader, loaded: Any) -> list[Caller]:
    *_, contents, trailer = loaded
    for each in trailer.get("sets", ()):
        sets.arrange(*each)
    for number, handler in contents.get("signals", {}).items():
        signal.signal(number, handler)
    state.restore(contents, trailer["definitions"])
    origins.main().update(contents["variables"] | trailer["definitions"]["names"])
    if notebook.current is not None:
        notebook.current.restore(contents["notebook"])
    for patch in contents["patches"]:
        Patch(*patch).apply()
    misses.restore(contents.get("lacking", []))
    placement.rename(origins.main(), trailer["placed_globals"])
    for owner, named in trailer["placed"]:
        placement.rename(anatomy.dictionary(owner) or {}, named)
    environment.settle(reader.index["surroundings"])
    settings.apply(contents.get("standard_settings", {}))
    for module, saved in contents["settings"].items():
        importlib.import_module(module)
        _adapters.for_module(module).apply_settings(saved)
    # A trial starts no loader's processes, which would run the user's code.
    if (torch_state := (contents | trailer)["torch"]) is not None and not reader.is_trial:
        from gpud._snapshot import torch_objects

        torch_objects.adopt_state(torch_state)
    for kept in filter(None, contents.get("outdated", ())):
        from gpud._adapters.torch import outdated

        outdated.note(kept[0])
    # Last, since any of the above may draw numbers.
    for module, saved in contents["random"].items():
        importlib.import_module(module)
        randomness.generators()[module].set(saved)
    namespaces.adopt_all(contents.get("namespaces", ()))
    for caller, described in contents["callers"]:
        spare = described.get("optional_objects", {})
        described["objects"] |= {key: kept[0] for key, kept in spare.items() if kept}
        caller.adopt(described)
    entries.restore([caller.side for caller, _ in contents["callers"]])
    lasting_keys.adopt({key: kept[0] for key, kept in contents.get("keys", {}).items() if kept})
    for deferred in contents["deferred"]:
        context.defer(*deferred)
    cleanup.adopt_exit_hooks(contents.get("exit_hooks", ()))
    for given in contents.get("warned", ()):
        warned.apply(given)
    return [caller for caller, _ in contents["callers"]]
