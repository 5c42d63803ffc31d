"""Finds what a call has changed in the variables of the caller's modules, and sends that back."""

from __future__ import annotations

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from gpud._links import absent, kinds
from gpud._links.client_side import Sharing
from gpud._mirror import (
    cached,
    differences,
    holders,
    key_names,
    made_models,
    packed_edits,
    returned,
    stamps,
    variables,
)
from gpud._mirror.made_models import Made
from gpud._mirror.own_modules import OwnModule
from gpud._mirror.packed_edits import Packed
from gpud._mirror.places import Place, leads_to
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
_found = returned.Returned([], [], [], [], [])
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


def latest_sights() -> list[Sight]:
    """As `agreed_sights`, for another thread."""
    return [own.now for own in list(_followed.values())]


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
            # An object among them may be a cached function's key, whose results can now be named.
            _collect()
            found, _found = _found, returned.Returned([], [], [], [], [])
            notices.send("modules", found)


def report_models(caller: Any) -> None:
    """Call it after `report`, whose edits may make the places that these models are in."""
    if made := made_models.news(caller):
        notices.send("modules", returned.Returned([], [], [], [], made))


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
            made = made_models.in_module(own.name)
            edits = (e for e in differences.edits(own.now, before) if not _is_made(own, e, made))
            changes = _pack_all(own, [e for e in edits if _is_first(own, e, done)], before, made)
            _found.edits.extend((own.name, each) for each in _without_staying(own, changes))
    _watch_all()


def _is_made(own: OwnModule, edit: Edit, made: dict[Path, Any]) -> bool:
    """Whether it changes only what the caller reaches through a proxy."""
    if is_made := any(leads_to(path, edit.path) for path in made):
        _stop_watching(own.now.at(edit.path) if edit.how == "write" else None)
    return is_made


def _stop_watching(sight: Sight | None) -> None:
    if sight is not None and isinstance(sight.stamp, stamps.Training):
        sight.stamp.stop()


def _is_first(own: OwnModule, edit: Edit, done: set[tuple[int, Any, str]]) -> bool:
    is_of_place = edit.how in ("set", "delete")
    target = variables.look_up(own.module, edit.path[:-1] if is_of_place else edit.path)
    count = len(done)
    part = edit.path[-1] if is_of_place else edit.how == "mark" and tuple(edit.value)
    done.add((id(target), part, edit.how))
    return len(done) > count


def _pack_all(
    own: OwnModule, edits: list[Edit], before: Sight, made: dict[Path, Any]
) -> list[_Change]:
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
                places = _places(own, before, made)
            changes += _pack_apart(own, edit, was, {} if edit.how == "write" else places, made)
    return changes


def _places(own: OwnModule, before: Sight, made: dict[Path, Any]) -> dict[int, tuple[str, Path]]:
    """By id, the objects that the caller has too, or has a proxy for."""
    lasting = differences.lasting(own.now, before)
    shared = [(at, obj) for at, obj in lasting if not any(leads_to(path, at) for path in made)]
    return {id(obj): (own.name, at) for at, obj in (*made.items(), *shared)}


def _pack_apart(
    own: OwnModule,
    edit: Edit,
    was: Sight | None,
    places: dict[int, tuple[str, Path]],
    made: dict[Path, Any],
) -> list[_Change]:
    """Each new model gets a change of its own, also in a dict that is followed as a whole."""
    if edit.how == "set" and any(edit.value is each for each in made.values()):
        return [_Change(edit, was, None)]
    packed = _pack(edit, places)
    if packed is not None or edit.how not in ("extend", "fill") or type(edit.value) is not dict:
        return [_Change(edit, was, packed)]
    models = {key: each for key, each in edit.value.items() if holders.holds_model(each, places)}
    rest = edit._replace(value={k: each for k, each in edit.value.items() if k not in models})
    apart = (Edit((*edit.path, (key,)), "set", each) for key, each in models.items())
    return [_Change(rest, was, _pack(rest, places)), *(_Change(e, None, None) for e in apart)]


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
    if edit.how == "set" and (was is None or was.obj is None) and holders.holds_model(edit.value):
        # A model cannot have a proxy for a layer, so this counts as training all of it.
        above = (edit.path[:at] for at in range(1, len(edit.path)))
        models = (at for at in above if kinds.is_model(variables.look_up(own.module, at)))
        _tell_of_model(own, next(models, edit.path))
        return []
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
        return b"".join(packed_edits.make_pickler(places).pickle(key_names.with_tags(value)).stream)
    except Exception as error:
        return str(error) or repr(error)


def _without_staying(own: OwnModule, changes: list[_Change]) -> Iterator[Packed]:
    """The caller gets a proxy for a model that stays, and makes anything else for itself.

    What was assigned along with either, such as a flag that it is ready, goes the same way.
    """
    staying = [each for each in changes if each.packed is None]
    made = [each for each in staying if _takes_a_proxy(own, each)]
    is_with_made, is_with_staying = _along_with(own, made), _along_with(own, staying)
    along = {e.edit.path: e.packed for e in changes if e.packed and is_with_made(e.edit)}
    for change in changes:
        edit, place = change.edit, Place("module", own.name, change.edit.path)
        if change.packed is not None and not is_with_staying(edit):
            yield change.packed
        elif sharing is not Sharing.LASTING and holders.holds_model(edit.value):
            # It ends with this call, but a learner may have made another there.
            _found.made.append(Made(place, b"", False, weights=holders.summary(edit.value)))
            if change.packed is None:
                _tell_of_model(own, edit.path)
        elif change.packed is not None:
            continue
        elif any(change is each for each in made):
            made_models.note(place, edit.value, along if change is made[0] else {})
            # `made_models` notices its training at less cost.
            _stop_watching(own.now.at(edit.path))
        elif holders.holds_model(edit.value):
            _tell_of_model(own, edit.path)
        elif is_with_made(edit) and not _is_of_the_process(own, edit):
            made_models.note_helper(place, edit.value, made[0].edit.value)


def _along_with(own: OwnModule, changes: list[_Change]) -> Callable[[Edit], bool]:
    """Tells whether an edit assigns beside one of these. A number is taken for a count."""
    owners, names = {e.edit.path[:-1] for e in changes}, {e.edit.path[0] for e in changes}
    together = [each for each in own.assigned_together if each & names] if changes else []

    def is_along(edit: Edit) -> bool:
        if edit.how != "set" or type(edit.value) in (int, float):
            return False
        if len(edit.path) == 1:
            return any(edit.path[0] in each for each in together)
        is_private = edit.path[0].startswith("_")
        return edit.path[:-1] in owners and (is_private or type(edit.path[-1]) is str)

    return is_along


def _takes_a_proxy(own: OwnModule, change: _Change) -> bool:
    """Whether a learner has put a model where the caller has none."""
    edit, before, path = change.edit, change.before, change.edit.path
    if sharing is not Sharing.LASTING or edit.how != "set" or not holders.holds_model(edit.value):
        return False
    owners = (variables.look_up(own.module, path[:at]) for at in range(1, len(path)))
    if _is_inside_a_model(own, edit) or any(map(cached.is_followed, owners)):
        return False
    parts = [before, *(part for _, part in before.walk())] if before else []
    had_a_model = any(isinstance(each.stamp, stamps.Training) for each in parts)
    return not had_a_model or Place("module", own.name, path) in made_models.entries


def _tell_of_model(own: OwnModule, path: Path) -> None:
    if (name := variables.name_of(own.name, path)) not in _told_of:
        _told_of.add(name)
        _found.models.append((own.name, path))
