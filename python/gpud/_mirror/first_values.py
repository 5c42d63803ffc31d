"""Tells a worker that has imported a module how the caller's was different from the start."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from gpud._mirror import (
    differences,
    holders,
    outlines,
    own_modules,
    packed_edits,
    stamps,
    variables,
)
from gpud._mirror.packed_edits import Packed
from gpud._mirror.sights import Sight
from gpud._mirror.survey import survey
from gpud._mirror.variables import ABSENT, Edit, Path
from gpud._mirror.watch import base_of


def contents(module: str, fingerprints: dict[Path, Any]) -> list[Edit]:
    """The arrays and large containers that the import has made differently here."""
    with survey.lock:
        own = own_modules.known.get(module)
        return list(_differing(own.first, fingerprints)) if own else []


def _differing(first: Sight, fingerprints: dict[Path, Any]) -> Iterator[Edit]:
    for path, sight in first.walk():
        noted, theirs = sight.stamp or sight.large, fingerprints.get(path)
        # The worker has an edit for what has changed since.
        if theirs is None or noted is None or sight.obj is ABSENT or noted.has_changed():
            continue
        # Another type, such as half precision, has been chosen for the worker's device.
        if (ours := noted.fingerprint) and ours != theirs and ours[0] == theirs[0]:
            if sight.large is None:
                yield Edit(path, "write", stamps.content_of(sight.obj))
            elif (items := sight.large.items) is None:
                yield Edit(path, "set", sight.obj)
            else:
                yield Edit(path, "fill", items)


def parts(module: str, roots: list[Path], theirs: dict[Path, object]) -> list[Packed]:
    """The edits that give the objects at `roots` the outline that they first had here."""
    with survey.lock:
        if (own := own_modules.known.get(module)) is None:
            return []
        found = ((own.first.at(root), root) for root in roots)
        edits = [each for sight, root in found if sight for each in _mend(sight, root, theirs)]
        replaced = {each.path for each in edits if each.how != "mark"}
        places = {
            id(obj): (module, path)
            for path, obj in differences.lasting(own.first, own.first)
            if not any(path[: at + 1] in replaced for at in range(len(path)))
        }
        packed = []
        for edit in edits:
            # What cannot be sent is each process's own.
            with contextlib.suppress(Exception):
                pickler = packed_edits.make_pickler(places)
                pickler.keep_devices = True
                packed.append(packed_edits.pack(edit, b"".join(pickler.pickle(edit.value).stream)))
        return packed


def _mend(sight: Sight, path: Path, theirs: dict[Path, Any]) -> Iterator[Edit]:
    ours: Any = outlines.label(sight)
    other, obj = theirs.get(path), sight.obj
    if obj is ABSENT or sight.is_foreign or variables.is_per_process(path[-1], obj):
        return
    # It is compared where it was first seen.
    if sight.is_skipped:
        return
    if ours == other:
        for step, part in sight.indexed():
            yield from () if outlines.is_hook(step, part) else _mend(part, (*path, step), theirs)
    elif type(ours) is not tuple or type(other) is not tuple or ours[0] != other[0]:
        yield Edit(path, "set", obj)
    elif ours[1] == other[1]:
        yield Edit(path, "mark", {"requires_grad": ours[2]})
    elif base_of(obj) in (None, tuple):
        yield Edit(path, "set", obj)
    else:
        yield Edit(path, "fill", holders.items_of(obj))
