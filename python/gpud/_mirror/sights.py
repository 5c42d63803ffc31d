"""Notes what a module's variable holds, and finds how that differs from an earlier sight."""

from __future__ import annotations

import contextlib
import enum
import functools
import itertools
import marshal
import operator
import sys
import types
import weakref
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

from gpud._adapters.contents import Contents
from gpud._links import kinds
from gpud._links.kinds import Way
from gpud._links.link import changeable, children
from gpud._mirror import cached, stamps, variables
from gpud._mirror.variables import ABSENT, ATOMS, MOST_PARTS, Edit, Path
from gpud._mirror.watch import Watch, base_of
from gpud._pickling import anatomy
from gpud._system import origins

_RECORDS = ("argparse", "configparser", "types")
#: What is deeper in a variable, or comes after this many of its parts, is followed as a whole.
_DEEPEST, _MOST_IN_ALL = 32, 10_000
_PLAIN = (dict, list, set)
#: By the id of its value, the latest `Whole`.
_latest: weakref.WeakValueDictionary[int, Whole] = weakref.WeakValueDictionary()
#: By cached function, the keys of the results that are followed. They go on being so as they grow.
_followed_results: weakref.WeakKeyDictionary[Any, set[Any]] = weakref.WeakKeyDictionary()


class Sight:
    """An object and its parts, as they were. It keeps alive no object that it need not."""

    __slots__ = (
        *("_held", "_is_weak", "is_foreign", "is_librarys", "is_skipped"),
        *("large", "members", "parts", "stamp"),
    )

    def __init__(self, obj: Any) -> None:
        self._held, self._is_weak = obj, False
        #: The attributes and the items, by their step in a path.
        self.parts: dict[Any, Sight] = {}
        #: What a list, a tuple or a set holds.
        self.members: list[Sight] | None = None
        #: In place of those: for what is followed as a whole, and for an array or the like.
        self.large: Whole | None = None
        self.stamp: stamps.Stamp | None = None
        #: It is skipped if another path leads to it first.
        self.is_librarys = self.is_skipped = False
        #: Each process has its own, since it holds a connection or the like. Only settings follow.
        self.is_foreign = False
        if type(obj).__weakrefoffset__:
            self._held, self._is_weak = weakref.ref(obj), True

    @property
    def obj(self) -> Any:
        if not self._is_weak:
            return self._held
        return ABSENT if (obj := self._held()) is None else obj

    def is_of(self, other: Sight) -> bool:
        own, theirs = self.obj, other.obj
        return own is theirs or (variables.is_atom(own) and variables.is_same(own, theirs))

    def indexed(self) -> Iterator[tuple[Any, Sight]]:
        yield from self.parts.items()
        if self.members and not issubclass(type(self.obj), set):
            yield from (((at,), each) for at, each in enumerate(self.members))

    def at(self, path: Path) -> Sight | None:
        if not path:
            return self
        part = self.parts.get(path[0]) or dict(self.indexed()).get(path[0])
        return part and part.at(path[1:])

    def setting_in(self, path: Path) -> Any:
        """If the path leads into a foreign object, the attribute of the innermost."""
        sight: Sight | None = self
        found = None
        for step in path:
            found = step if sight and sight.is_foreign else found
            sight = sight and sight.at((step,))
        return found

    def walk(self, path: Path = ()) -> Iterator[tuple[Path, Sight]]:
        for step, part in self.indexed():
            yield (*path, step), part
            yield from part.walk((*path, step))


def items_of(container: Any) -> Any:
    """A dict or a list of what it holds."""
    base = base_of(container)
    return dict(dict.items(container)) if base is dict else list(base.__iter__(container))


def is_temporary(obj: Any) -> bool:
    """Whether it is a file or a folder that `tempfile` has named."""
    return type(obj).__module__ == "tempfile" and "name" in variables.attributes(obj)


def _is_open(obj: Any, module: str) -> bool:
    """Whether it is the user's own object or class, or a plain record."""
    cls = type(obj)
    if issubclass(cls, enum.Enum | enum.EnumMeta) or hasattr(cls, "_gpud_reduce_"):
        return False
    if issubclass(cls, type):
        return bool(obj.__module__ == module)
    home = str(cls.__module__)
    is_record = home in _RECORDS or home == "__main__" or issubclass(cls, dict)
    return is_record or origins.is_users(variables.attributes(sys.modules.get(home)))


def _is_librarys(obj: Any) -> bool:
    """Whether it is a library's object, and not a logger or another part of the process."""
    home = str(type(obj).__module__)
    is_service = home.partition(".")[0] in sys.stdlib_module_names or origins.is_of_the_process(
        home
    )
    return (home == "collections" or not is_service) and kinds.of(type(obj)).way is Way.OPEN


def _has_content(obj: Any) -> bool:
    kind = kinds.of(type(obj))
    # An SQLite connection can be called.
    is_code = callable(obj) and not hasattr(type(obj), "close")
    return kind.way is Way.ARRAY or (kind.way is Way.CLOSED and (kind.is_sealed or not is_code))


def is_stream(sight: Sight) -> bool:
    """Whether it is a generator or another iterator whose progress cannot be copied."""
    cls = type(sight.obj)
    is_opaque = sight.is_foreign or (kinds.of(cls).way is Way.CLOSED and sight.stamp is None)
    # A cursor or a file is more than an iterator.
    is_iterator = hasattr(cls, "__next__") and all(
        name.startswith("_") or hasattr(types.GeneratorType, name) for name in dir(cls)
    )
    return is_iterator and is_opaque and not sight.is_skipped


def _is_small(value: Any) -> bool:
    """Whether it costs little to check before each call."""
    pending, seen = changeable([value]), set[int]()
    for obj in pending:
        kind = kinds.of(type(obj))
        is_heavy = kind.is_sealed or (kind.way is Way.CLOSED and not stamps.is_generator(obj))
        is_large = kind.base and kind.base.__len__(obj) > MOST_PARTS
        if is_heavy or is_large or len(seen) > MOST_PARTS or kinds.is_model(obj):
            return False
        if kind.array is not None and not kind.array.is_small(obj):
            return False
        if id(obj) not in seen and kind.way is not Way.CLOSED:
            seen.add(id(obj))
            pending += changeable(children(obj, kind))
    return True


class _Foreign(Exception):
    """A library's object holds a connection, a file or the like."""


class Look:
    """Goes through one variable of a module, and watches all that can change in it."""

    def __init__(self, value: Any, module: str, skips_models: bool = False) -> None:
        self._module, self._skips_models, self._room = module, skips_models, _MOST_IN_ALL
        self._seen: dict[int, None] = {}
        self._is_in_library = False
        self.watch = Watch()
        self.sight = self._see(value, 0)
        self._seen = {}

    def _see(self, obj: Any, depth: int) -> Sight:
        sight, cls = Sight(obj), type(obj)
        if cls in ATOMS:
            return sight
        if id(obj) in self._seen and cls is not tuple:
            sight.is_skipped = True
            return sight
        self._seen[id(obj)] = None
        if cls in _PLAIN or cls is tuple:
            self._see_parts(sight, obj, depth, has_attributes=False)
        elif self._skips_models and kinds.is_model(obj):
            self._note(sight, stamps.of(obj, stamps.Training))
        elif _has_content(obj):
            self._note(sight, stamps.of(obj))
            if self._is_in_library and sight.stamp is None and not kinds.of(cls).array:
                raise _Foreign
        elif cached.is_followed(obj):
            self._see_results(sight, obj, depth)
        elif is_temporary(obj):
            sight.parts["name"] = Sight(variables.attributes(obj).get("name"))
        elif _is_open(obj, self._module):
            self._see_parts(sight, obj, depth)
        elif _is_librarys(obj):
            return self._see_librarys(sight, obj, depth)
        elif base_of(obj):
            self._see_parts(sight, obj, depth, has_attributes=False)
        return sight

    def _see_results(self, sight: Sight, function: Any, depth: int) -> None:
        self.watch.others.append(cached.Count(function))
        if function.cache_info().currsize > cached.MOST_RESULTS:
            sight.is_skipped = True
            return
        known = _followed_results.get(function, ())
        for key, result in cached.results(function).items():
            # A flag says what this process has done or found.
            is_own = result is None or type(result).__name__ in ("bool", "device", "dtype")
            is_own = is_own or variables.is_per_process(function.__name__, result)
            if not is_own and variables.is_atom(key) and (key in known or _is_small(result)):
                sight.parts[key,] = self._see(result, depth + 1)
        _followed_results[function] = {step[0] for step in sight.parts}

    def _see_settings(self, obj: Any, depth: int) -> Sight:
        sight = Sight(obj)
        sight.is_foreign = True
        for name, value in _watch_attributes(obj, self.watch).items():
            if name.startswith("_"):
                continue
            if variables.is_plain(value) or issubclass(type(value), Mapping):
                sight.parts[name] = self._see(value, _DEEPEST - 3)
            elif depth and _is_librarys(value):
                sight.parts[name] = self._see_settings(value, depth - 1)
            else:
                sight.parts[name] = Sight(value)
        return sight

    def _note(self, sight: Sight, stamp: stamps.Stamp | None) -> None:
        sight.stamp = stamp
        self.watch.others += [stamp] if stamp else []

    def _see_librarys(self, sight: Sight, obj: Any, depth: int) -> Sight:
        outer, self.watch, seen = self.watch, Watch(), len(self._seen)
        was_in_library, self._is_in_library = self._is_in_library, not kinds.is_model(obj)
        try:
            self._see_parts(sight, obj, depth)
            outer.include(self.watch)
        except _Foreign:
            if was_in_library:
                raise
            self._seen = dict.fromkeys(itertools.islice(self._seen, seen))
            self.watch, self._is_in_library = outer, False
            sight = self._see_settings(obj, 1)
        finally:
            self.watch, self._is_in_library = outer, was_in_library
        sight.is_librarys = base_of(obj) is None
        return sight

    def _see_parts(self, sight: Sight, obj: Any, depth: int, has_attributes: bool = True) -> None:
        base = base_of(obj)
        size = base.__len__(obj) if base else 0
        is_large = size > MOST_PARTS or size > self._room or depth > _DEEPEST
        if is_large or (base is dict and not all(map(_is_step, list(dict.keys(obj))))):
            sight.large = Whole.of(obj, self._skips_models)
            self.watch.others.append(sight.large)
            return
        self._room -= size
        if base not in (None, tuple):
            self.watch.add(obj)
        if base is dict:
            sight.parts = {(key,): self._see(v, depth + 1) for key, v in items_of(obj).items()}
        elif base:
            sight.members = [self._see(each, depth + 1) for each in items_of(obj)]
        if has_attributes:
            members = _watch_attributes(obj, self.watch)
            # A model has many, and would otherwise travel whole for a change to one weight.
            self._room -= 0 if kinds.is_model(obj) else len(members)
            sight.parts |= {name: self._see(each, depth + 1) for name, each in members.items()}


def _watch_attributes(obj: Any, watch: Watch) -> dict[str, Any]:
    watch.add_attributes(obj, own := variables.attributes(obj))
    members = dict(variables.members_of(obj))
    for name in members.keys() - own.keys():
        watch.add_attribute(obj, name)
    return {name: each for name, each in members.items() if variables.is_public(name)}


def _is_step(key: Any) -> bool:
    """Whether a key means the same in another process."""
    return variables.is_atom(key) or issubclass(type(key), type | enum.Enum)


class _SmallArrays:
    def __init__(self, array: Contents, arrays: list[Any]) -> None:
        self._read = functools.partial(array.stamp_many, arrays, [])
        self._stamp = self._read()

    def has_changed(self) -> bool:
        return self._read() != self._stamp


class Whole:
    """Tells whether anything in a large value has changed, but not what."""

    @classmethod
    def of(cls, obj: Any, skips_models: bool) -> Whole:
        if (found := _latest.get(id(obj))) is None or found.has_changed():
            found = _latest[id(obj)] = cls(obj, skips_models)
        return found

    def __init__(self, obj: Any, skips_models: bool) -> None:
        self._obj, self._top, self.inside = obj, Watch(), Watch()
        base = base_of(obj)
        #: What it holds, if it is a container that can change.
        self.items = None if base in (None, tuple) else items_of(obj)
        if self.items is None:
            self._watch_all([obj], set(), skips_models)
        else:
            self._top.add(obj)
            held = self.items.values() if base is dict else self.items
            self._watch_all(held, {id(obj)}, skips_models)

    def _watch_all(self, level: Any, seen: set[int], skips_models: bool) -> None:
        small: dict[Contents, list[Any]] = {}
        while fresh := {id(e): e for e in level if type(e) not in ATOMS and id(e) not in seen}:
            seen.update(fresh)
            plain = [each for each in fresh.values() if type(each) in _PLAIN]
            self.inside.add_many(plain)
            level = anatomy.referents(*plain)
            for each in (each for each in fresh.values() if type(each) not in _PLAIN):
                if issubclass(type(each), tuple):
                    level += tuple.__iter__(each)
                elif skips_models and kinds.is_model(each):
                    continue
                elif (array := kinds.of(type(each)).array) and array.is_small(each):
                    small.setdefault(array, []).append(each)
                elif _has_content(each):
                    self.inside.others += filter(None, [stamps.of(each)])
                elif _is_open(each, "") or base_of(each) or kinds.is_model(each):
                    level += _watch_attributes(each, self.inside).values()
                    if base_of(each):
                        self.inside.add(each)
                        level += anatomy.referents(items_of(each))
        self.inside.others += itertools.starmap(_SmallArrays, small.items())

    def has_changed(self) -> bool:
        return self._top.has_changed() or self.inside.has_changed()

    @functools.cached_property
    def fingerprint(self) -> tuple[str, int] | None:
        """As for a stamp. None unless all of it is of built-in types, in an order that counts."""
        with contextlib.suppress(ValueError):
            if base_of(self._obj) is not set:
                return "", zlib.crc32(marshal.dumps(self._obj, 2))
        return None


def edits(now: Sight, before: Sight | None, path: Path = ()) -> Iterator[Edit]:
    if now is before:
        return
    if before is None or not now.is_of(before):
        yield Edit(path, "set", now.obj)
    elif now.is_skipped or before.is_skipped:
        return
    elif now.is_foreign != before.is_foreign:
        for name in now.parts.keys() & before.parts.keys():
            if variables.is_plain(now.parts[name].obj):
                yield from edits(now.parts[name], before.parts[name], (*path, name))
    elif now.stamp and before.stamp:
        yield from _of_content(now.obj, now.stamp, before.stamp, path)
    elif now.large or before.large:
        yield from _of_whole(now, before, path) if now.large is not before.large else ()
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
        if step in earlier and (obj := part.obj) is earlier[step].obj and type(obj) not in ATOMS:
            if kinds.of(type(obj)).way in (Way.OPEN, Way.ARRAY, Way.CLOSED):
                yield (*path, step), obj
            yield from lasting(part, earlier[step], (*path, step))
