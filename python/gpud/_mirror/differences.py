"""Finds the edits that lead from one sight of a module's variables to a later one."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any

from gpud._links import kinds
from gpud._links.kinds import Way
from gpud._links.link import changeable
from gpud._mirror import cached, function_state, stamps, variables
from gpud._mirror.holders import items_of
from gpud._mirror.sights import Look, Sight
from gpud._mirror.variables import ABSENT, ATOMS, Edit, Path
from gpud._mirror.watch import base_of


def edits(now: Sight, before: Sight | None, path: Path = ()) -> Iterator[Edit]:
    if now is before:
        return
    if before is None or not now.is_of(before):
        yield Edit(path, "set", now.obj)
    elif now.history and before.history:
        yield from _of_cache(now, before, path)
    elif now.is_skipped or before.is_skipped:
        return
    elif now.is_foreign != before.is_foreign:
        for name in now.parts.keys() & before.parts.keys():
            if variables.is_plain(now.parts[name].obj):
                yield from edits(now.parts[name], before.parts[name], (*path, name))
    elif now.stamp and before.stamp:
        yield from _of_content(now.obj, now.stamp, before.stamp, path)
        yield from _of_parts(now, before, path)
    elif now.large or before.large:
        yield from _of_whole(now, before, path) if now.large is not before.large else ()
    else:
        yield from _of_parts(now, before, path)


def _of_cache(now: Sight, before: Sight, path: Path) -> Iterator[Edit]:
    new, old = now.history, before.history
    assert new is not None and old is not None
    if new.clears != old.clears:
        yield Edit(path, "empty")
        before = Sight(now.obj)
    if news := new.news_since(old):
        yield Edit(path, "sums", news)
    for step, part in now.parts.items():
        at, earlier = (*path, step), before.parts.get(step)
        if step in new.born and not (earlier and part.is_of(earlier)):
            # The other process may have this result, or may compute it.
            first, again, changes = new.born[step]
            yield from [Edit(at, "delete")] if earlier else ()
            yield from (each._replace(path=(*at, *each.path)) for each in changes)
            yield from edits(part, first, at)
            yield Edit(at, "lack", int(again))
            yield from [Edit(at, "offer", part.obj)] if cached.is_in_worker() else ()
        else:
            yield from edits(part, earlier, at)
    for step in before.parts.keys() - now.parts.keys():
        # A table still has the constants that were followed while they were few.
        if (
            not new.is_table
            or before.parts[step].obj is ABSENT
            or changeable([before.parts[step].obj])
        ):
            yield Edit((*path, step), "delete")
    if len(new.order) > 1 and new.order != old.order:
        yield Edit(path, "order", new.order)


def _of_parts(now: Sight, before: Sight, path: Path) -> Iterator[Edit]:
    if before.parts and function_state.is_wrapper(now.obj):
        for step, part in now.parts.items():
            if step in before.parts and part.is_of(before.parts[step]):
                yield from edits(part, before.parts[step], (*path, step))
    elif (added := _added_members(now, before)) is None:
        yield Edit(path, "fill", [each.obj for each in now.members or ()])
    else:
        earlier = dict(before.indexed())
        for step, part in itertools.islice(
            now.indexed(), len(now.parts) + len(before.members or ())
        ):
            yield from edits(part, earlier.pop(step, None), (*path, step))
        yield from (Edit((*path, step), "delete") for step in earlier)
        if added:
            yield Edit(path, "extend", added)


def _of_content(obj: Any, now: stamps.Stamp, before: stamps.Stamp, path: Path) -> Iterator[Edit]:
    if now is not before:
        if not now.fields or now.content != before.content:
            yield Edit(path, "write", stamps.content_of(obj))
        for name, value in stamps.changed_fields(obj, now, before).items():
            yield Edit(path, "mark", {name: value})


def _added_members(now: Sight, before: Sight) -> list[Any] | None:
    """None if it has changed in another way too."""
    new, old = now.members or [], before.members or []
    if issubclass(type(now.obj), set):
        return _added([each.obj for each in new], [each.obj for each in old], set)  # type: ignore[no-any-return]
    is_kept = len(new) >= len(old) and all(map(Sight.is_of, new, old))
    return [each.obj for each in new[len(old) :]] if is_kept else None


def _added(new: Any, old: Any, base: type) -> Any:
    """For a dict, also what has been replaced. None if anything else has been done."""
    if base is dict:
        is_kept = len(new) >= len(old) and all(map(operator.is_, new, old))
        return {k: v for k, v in new.items() if old.get(k, ABSENT) is not v} if is_kept else None
    if base is set:
        known = set(map(id, old))
        return [e for e in new if id(e) not in known] if known <= set(map(id, new)) else None
    return new[len(old) :] if len(new) >= len(old) and all(map(operator.is_, new, old)) else None


def _of_whole(now: Sight, before: Sight, path: Path) -> Iterator[Edit]:
    obj, base = now.obj, base_of(now.obj)
    if before.large is not None:
        old, is_intact = before.large.items, not before.large.inside.has_changed()
    else:
        parts = {step: part for step, part in before.parts.items() if type(step) is tuple}
        old = [each.obj for each in before.members or ()]
        old = {step[0]: part.obj for step, part in parts.items()} if base is dict else old
        held = before.members or before.parts.values()
        is_intact = not any(next(edits(Look(e.obj, "").sight, e), None) for e in held)
    if base in (None, tuple):
        yield from () if is_intact else [Edit(path, "set", obj)]
    elif not is_intact or (added := _added(items_of(obj), old, base)) is None:
        yield Edit(path, "fill", items_of(obj))
    elif added:
        yield Edit(path, "extend", added)


def lasting(now: Sight, before: Sight, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The objects that are where they were, other than atoms and definitions."""
    earlier = dict(before.indexed())
    for step, part in now.indexed():
        is_kept = step in earlier and (obj := part.obj) is earlier[step].obj
        if is_kept and type(obj) not in ATOMS and not part.is_in_model:
            if kinds.of(type(obj)).way in (Way.OPEN, Way.ARRAY, Way.CLOSED):
                yield (*path, step), obj
            yield from lasting(part, earlier[step], (*path, step))
