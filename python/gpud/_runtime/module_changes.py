"""Finds what a call has changed in the variables of the caller's modules, and sends that back."""

from __future__ import annotations

import contextlib
import sys
import threading
import types
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from gpud._links import absent, kinds
from gpud._links.client_side import Sharing
from gpud._mirror import (
    differences,
    holders,
    lazy_models,
    packed_edits,
    returned,
    stamps,
    variables,
)
from gpud._mirror.own_modules import OwnModule
from gpud._mirror.packed_edits import Packed
from gpud._mirror.sights import Sight
from gpud._mirror.variables import Edit, Path
from gpud._mirror.watch import Watch
from gpud._runtime import library_changes, notices
from gpud._system import sources

#: The modules that the caller has too.
names: Collection[str] = ()
sharing = Sharing.LASTING

_followed: dict[str, OwnModule] = {}
_watch = Watch()
_found = returned.Returned([], [], [], [])
_told_of: set[str] = set()
#: The places in models whose new objects have gone back since the caller last changed a module.
_replaced: set[tuple[str, Path]] = set()
_lock = threading.RLock()
#: How many `of_the_caller` blocks are under way.
_depth = 0


class _Change(NamedTuple):
    edit: Edit
    before: Sight | None
    packed: Packed | None


@contextlib.contextmanager
def of_the_caller() -> Iterator[None]:
    """The caller already has what this block does to its modules."""
    global _depth
    with _lock:
        _collect()
        _depth += 1
    try:
        yield
    finally:
        with _lock:
            _depth -= 1
            if not _depth:
                start_afresh()


def start_afresh() -> None:
    library_changes.take()
    _replaced.clear()
    for name in _followed.keys() - names:
        del _followed[name]
    for name in list(names) if sharing is not Sharing.NONE else ():
        module: Any = sys.modules.get(name)
        if (own := _followed.get(name)) is not None and own.module is module:
            _look(own)
        elif sources.is_users(name, module):
            _followed[name] = own = OwnModule(module, True, sharing is Sharing.LASTING)
        if own is not None and sharing is not Sharing.LASTING:
            # For `_has_only_moved`, while the values are there to be read.
            [each.fingerprint for each in own.watch.others if type(each) is stamps.Stamp]
    _watch_all()


def agreed_sights() -> dict[str, Sight]:
    """By module, its variables as the caller has them."""
    return {name: own.now for name, own in _followed.items()}


def note_import(name: str) -> None:
    _found.imported.append(name)


def forget_import(name: str) -> None:
    _found.imported[:] = [each for each in _found.imported if each != name]
    _followed.pop(name, None)


def _watch_all() -> None:
    global _watch
    _watch = Watch(own.watch for own in _followed.values())


def _look(own: OwnModule) -> None:
    # A thread may change a container meanwhile. The next look then finds that.
    with contextlib.suppress(RuntimeError):
        own.look()
    own.first = own.now


def report() -> None:
    """Call it after each call."""
    global _found
    with _lock:
        _collect()
        if any(_found):
            found, _found = _found, returned.Returned([], [], [], [])
            notices.send("modules", found)


def _collect() -> None:
    if library_changes.followed and not _depth and sharing is not Sharing.NONE:
        _found.libraries.extend(library_changes.take())
    if _depth or not _watch.has_changed():
        return
    #: Several variables may hold one object, which must be changed once.
    done: set[tuple[int, Any, str]] = set()
    for own in [each for each in _followed.values() if each.name in names]:
        before = own.now
        _look(own)
        if own.now is not before:
            edits = [e for e in differences.edits(own.now, before) if _is_first(own, e, done)]
            changes = _pack_all(own, edits, before)
            _found.edits.extend((own.name, each) for each in _without_staying(own, changes))
    _watch_all()


def _is_first(own: OwnModule, edit: Edit, done: set[tuple[int, Any, str]]) -> bool:
    is_of_place = edit.how in ("set", "delete")
    target = variables.look_up(own.module, edit.path[:-1] if is_of_place else edit.path)
    count = len(done)
    part = edit.path[-1] if is_of_place else edit.how == "mark" and tuple(edit.value)
    done.add((id(target), part, edit.how))
    return len(done) > count


def _pack_all(own: OwnModule, edits: list[Edit], before: Sight) -> list[_Change]:
    changes, places = list[_Change](), None
    for edit in edits:
        was, now = before.at(edit.path), own.now.at(edit.path)
        was = was or (None if edit.how == "offer" else own.now.at_birth(edit.path))
        if edit.how == "offer":
            if _differs_from_a_new_one(edit.path, changes) and (packed := _pack(edit, {})):
                changes.append(_Change(edit, was, packed))
            continue
        if own.now.setting_in(edit.path) is not None and not variables.is_plain(edit.value):
            continue
        if edit.how != "lack" and _is_inside_a_model(own, edit):
            changes += _of_a_models_setting(own, edit, was)
        elif now and isinstance(now.stamp, stamps.Training) and edit.how == "write":
            now.stamp.stop()
            _tell_of_model(own, edit.path)
        elif edit.how == "set" and _is_of_the_process(own, edit):
            changes.append(_Change(edit, was, None))
        elif variables.is_plain(edit.value):
            if edit.how != "mark" or not (now and stamps.is_place(now.obj, *edit.value)):
                changes.append(_Change(edit, was, packed_edits.pack(edit)))
        elif edit.how == "mark" or not (was and now and _has_only_moved(now, was)):
            if places is None:
                places = {
                    id(obj): (own.name, at) for at, obj in differences.lasting(own.now, before)
                }
            changes.append(_Change(edit, was, _pack(edit, {} if edit.how == "write" else places)))
    return changes


def _differs_from_a_new_one(result: Path, changes: list[_Change]) -> bool:
    """For a cached function's result, whose changes are the latest."""
    latest = (each.edit for each in changes[-2:] if each.edit.path[: len(result)] == result)
    return any(
        each.value if each.how == "lack" else each[:2] != (result, "delete") for each in latest
    )


def _is_inside_a_model(own: OwnModule, edit: Edit) -> bool:
    sight, above = own.now.at(edit.path), own.now.at(edit.path[:-1])
    return bool(sight.is_in_model if sight else above and (above.is_in_model or above.stamp))


def _of_a_models_setting(own: OwnModule, edit: Edit, was: Sight | None) -> list[_Change]:
    """A state such as `model.hidden` goes back once, so that the caller's differs from a reset."""
    if edit.how == "delete" or _is_of_the_process(own, edit):
        return []
    if variables.is_plain(edit.value):
        return [_Change(edit, was, packed_edits.pack(edit))]
    # A move to another device replaces each buffer.
    is_state = was is not None and (was.obj is None or type(edit.path[-1]) is str)
    if edit.how != "set" or not is_state or (own.name, edit.path) in _replaced:
        return []
    _replaced.add((own.name, edit.path))
    return [_Change(edit, was, packed)] if (packed := _pack(edit, {})) else []


def _is_of_the_process(own: OwnModule, edit: Edit) -> bool:
    value = edit.value
    if issubclass(type(value), types.ModuleType) or type(value).__name__ == "device":
        return True
    is_named = type(value) in (bool, int, str) and variables.is_per_process(edit.path[-1], value)
    return is_named or variables.is_at_home(own.name, edit.path, value)


def _has_only_moved(now: Sight, was: Sight) -> bool:
    """Whether a tensor has the values that the caller has, as after `model.cuda()`."""
    before = was.stamp and vars(was.stamp).get("fingerprint")
    return bool(before and now.stamp and now.stamp.fingerprint == before)


def _pack(edit: Edit, places: dict[int, tuple[str, Path]]) -> Packed | None:
    """None if it stays here. Among a container's members, a placeholder goes for what stays."""
    if type(pickled := _pickle(edit.value, places)) is bytes:
        return packed_edits.pack(edit, pickled)
    if edit.how not in ("extend", "fill") or type(edit.value) is not list:
        return None
    tried = ((each, _pickle(each, places)) for each in edit.value)
    members = [
        each if type(why) is bytes else absent.for_unsendable(each, why) for each, why in tried
    ]
    pickled = _pickle(members, places)
    return packed_edits.pack(edit, pickled) if type(pickled) is bytes else None


def _pickle(value: object, places: dict[int, tuple[str, Path]]) -> bytes | str:
    """The pickle, or why there is none."""
    if sharing is Sharing.LASTING and holders.holds_model(value, places):
        return "a model is its learner's own"
    try:
        return b"".join(packed_edits.make_pickler(places).pickle(value).stream)
    except Exception as error:
        return str(error) or repr(error)


def _without_staying(own: OwnModule, changes: list[_Change]) -> Iterator[Packed]:
    """What is made at first use and stays here, the caller makes for itself.

    So what was assigned along with it, such as a flag that it is ready, stays too, unless it is a
    number.
    """
    staying = [each for each in changes if each.packed is None]
    owners = {each.edit.path[:-1] for each in staying}
    variables_staying = {each.edit.path[0] for each in staying}
    together = [e for e in own.assigned_together if e & variables_staying] if staying else []
    for edit, before, packed in changes:
        is_private = edit.path[0].startswith("_")
        if packed is None:
            if holders.holds_model(edit.value):
                was_empty = before is None or before.obj is None
                if was_empty or edit.how == "extend":
                    lazy_models.note(own.name, edit)
                # The caller loads the same for itself, unless this one has been trained.
                if not (is_private and was_empty) or _has_gradients(edit.value):
                    _tell_of_model(own, edit.path)
            continue
        if len(edit.path) == 1:
            is_along = any(edit.path[0] in each for each in together)
        else:
            is_along = edit.path[:-1] in owners and (is_private or type(edit.path[-1]) is str)
        if not (is_along and edit.how == "set") or type(edit.value) in (int, float):
            yield packed


def _has_gradients(model: object) -> bool:
    weights = filter(kinds.is_model, holders.parts_of([model]).values())
    return any(kinds.of(type(each)).array and each.grad is not None for each in weights)


def _tell_of_model(own: OwnModule, path: Path) -> None:
    if (name := variables.name_of(own.name, path)) not in _told_of:
        _told_of.add(name)
        _found.models.append((own.name, path))
