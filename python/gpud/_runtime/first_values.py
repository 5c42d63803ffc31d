"""Gives a module that a worker has just imported the values that the caller's import made."""

from __future__ import annotations

import contextlib
import pickle
import types
from collections.abc import Callable
from typing import Any

from gpud._mirror import (
    first_summaries,
    first_values,
    holders,
    outlines,
    packed_edits,
    relays,
    sights,
    variables,
)
from gpud._mirror.first_answers import Answer
from gpud._mirror.packed_edits import Packed
from gpud._mirror.sights import Look, Sight
from gpud._mirror.variables import ABSENT, Edit, Path
from gpud._runtime import asking, drafts
from gpud._system.errors import Error, TransferError

relays.find_caller = lambda: None if asking.caller is None else asking.ask


def take(module: types.ModuleType, start: bytes) -> dict[str, Packed]:
    """Returns the edits that would add to the module."""
    later, compared = {}, []
    for path, how, pickled in pickle.loads(start):
        now = variables.look_up(module, path)
        if how == "answers":
            continue
        if how == "compare":
            compared.append(path)
        elif how == "set" and variables.is_atom(now):
            variables.apply(module, Edit(path, how, pickle.loads(pickled)))
        elif how == "sums":
            later[f"{path} sums at first"] = packed_edits.pack(Edit(path, how), pickled)
        elif now is ABSENT or (how == "fill" and _pickled(now) != pickled):
            place = f"{variables.name_of('', path)} at first"
            # A list that the worker lacks is made from what it holds.
            edit = Edit(path, "set" if now is ABSENT else how)
            later[place] = packed_edits.pack(edit, pickled)
    _compare(module, compared)
    found = _sights(module)
    for path, sight in found.items():
        if sights.is_stream(sight):
            relay = relays.Relay(module.__name__, path, sight.obj)
            for each in [at for at, other in found.items() if other.obj is sight.obj]:
                variables.apply(module, Edit(each, "set", relay))
        elif holders.is_temporary(sight.obj) and "file" in vars(sight.obj):
            with contextlib.suppress(OSError, ValueError):
                drafts.lead_to(sight.obj.file, sight.obj.name)
    noted = ((path, sight.stamp or sight.large) for path, sight in found.items())
    fingerprints = {path: each.fingerprint for path, each in noted if each} if asking.caller else {}
    if any(fingerprints.values()):
        for edit in _ask(first_values.contents, module.__name__, fingerprints):
            variables.apply(module, edit)
    return later


def answers(start: bytes) -> list[Answer] | None:
    """What the caller's import was told over HTTP. None if gpud has not seen that import."""
    found = next((pickled for _, how, pickled in pickle.loads(start) if how == "answers"), None)
    return None if found is None else [Answer(*each) for each in pickle.loads(found)]


def for_snapshot(start: bytes, used: list[Answer] | None) -> bytes:
    """The same with the answers that this worker has used, so that a restore needs no client.

    The others may hold a secret, and are left for the client to give.
    """
    if not (kept := used or [each._replace(data=None) for each in answers(start) or ()]):
        return start
    edits = [each for each in pickle.loads(start) if each[1] != "answers"]
    return pickle.dumps([*edits, ((), "answers", pickle.dumps(list(map(tuple, kept))))])


def _pickled(members: Any) -> bytes | None:
    with contextlib.suppress(Exception):
        return pickle.dumps(list(members))
    return None


def _compare(module: types.ModuleType, roots: list[Path]) -> None:
    name, outline = module.__name__, dict[Path, object]()
    for root in roots:
        outline |= outlines.of(Look(variables.look_up(module, root), name).sight, root)
    packed = _ask(first_values.parts, name, roots, outline) if roots else []
    for edit in [packed_edits.load(name, each) for each in packed]:
        if type(edit.value) is not packed_edits.Unsent:
            variables.apply(module, edit)


def _sights(module: types.ModuleType) -> dict[Path, Sight]:
    found: dict[Path, Sight] = {}
    for name, value in list(vars(module).items()):
        if variables.is_public(name) and not variables.is_per_process(name, value):
            found[name,] = sight = Look(value, module.__name__).sight
            found.update(sight.walk((name,)))
    return found


def _ask(function: Callable[..., list[Any]], *arguments: Any) -> list[Any]:
    if asking.caller is None:
        return []
    try:
        return list(asking.ask_in_an_import(function, *arguments))
    except Error:  # the client has gone
        module, *_, found = arguments
        if (submitted := asking.submitted) is None or first_summaries.agrees(
            submitted.summaries.get(module), found, is_outline=function is first_values.parts
        ):
            return []
        raise TransferError(
            f"the call imports {module}, which has other values here than in the client, and the "
            "client has gone",
            "use that module in an ordinary call first, or in the learner's factory",
        ) from None
