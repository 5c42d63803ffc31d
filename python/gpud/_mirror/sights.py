"""Notes what a module's variable holds at one time."""

from __future__ import annotations

import enum
import functools
import itertools
import types
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from gpud._links import kinds
from gpud._links.kinds import Way
from gpud._mirror import cached, function_state, results, stamps, variables
from gpud._mirror.holders import (
    PLAIN,
    has_content,
    is_librarys,
    is_only_an_iterator,
    is_open,
    is_temporary,
    items_of,
    watch_attributes,
)
from gpud._mirror.variables import ABSENT, ATOMS, MOST_PARTS, Path
from gpud._mirror.watch import Watch, base_of
from gpud._mirror.wholes import Whole

#: What is deeper in a variable, or comes after this many of its parts, is followed as a whole.
_DEEPEST, _MOST_IN_ALL = 32, 10_000
_OF_HOOKS = ("_forward", "_backward", "_state_dict", "_load_state", "_optimizer", "_is_full")


class Sight:
    """An object and its parts, as they were. It keeps alive no object that it need not."""

    __slots__ = (
        *("_held", "_is_weak", "is_foreign", "is_in_model", "is_librarys", "is_skipped"),
        *("history", "large", "members", "parts", "stamp"),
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
        #: It is inside a learner's model, of which only the settings follow.
        self.is_in_model = False
        #: For a cached function.
        self.history: results.History | None = None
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

    def at_birth(self, path: Path) -> Sight | None:
        """If the path leads into a cached function's result: what was there when it returned."""
        for at, step in enumerate(path):
            owner = self.at(path[:at]) if type(step) is tuple else None
            if owner and owner.history and step in owner.history.born:
                first: Sight = owner.history.born[step][0]
                return first.at(path[at + 1 :])
        return None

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


def is_stream(sight: Sight) -> bool:
    """Whether it is a generator or another iterator whose progress cannot be copied."""
    cls = type(sight.obj)
    is_opaque = sight.is_foreign or (kinds.of(cls).way is Way.CLOSED and sight.stamp is None)
    return is_only_an_iterator(cls) and is_opaque and not sight.is_skipped


class _Foreign(Exception):
    """A library's object holds a connection, a file or the like."""


class _Cell:
    """Watches a variable of a closure by identity, since `==` on a proxy would be a call."""

    def __init__(self, cell: types.CellType) -> None:
        self._cell, self._value = cell, Sight(cell.cell_contents)

    def has_changed(self) -> bool:
        return self._cell.cell_contents is not self._value.obj


class Look:
    """Goes through one variable of a module, and watches all that can change in it."""

    def __init__(self, value: Any, module: str, skips_models: bool = False) -> None:
        self._module, self.skips_models, self._room = module, skips_models, _MOST_IN_ALL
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
        if cls in PLAIN or cls is tuple:
            self._see_parts(sight, obj, depth, has_attributes=False)
        elif self.skips_models and kinds.is_model(obj):
            self._note(sight, stamps.of(obj, stamps.Training))
            if not kinds.of(cls).array:
                self._see_in_model(sight, obj, depth, set())
        elif has_content(obj):
            self._note(sight, stamps.of(obj))
            if self._is_in_library and sight.stamp is None and not kinds.of(cls).array:
                raise _Foreign
        elif cached.is_followed(obj):
            self._see_results(sight, obj, depth)
        elif (inner := cached.within(obj)) or function_state.leads_to_one(obj):
            sight.parts = {way: self._see(each, depth + 1) for way, each in inner.items()}
            if not self._is_in_library and depth < _DEEPEST:
                self._see_function(sight, obj, depth)
        elif is_temporary(obj):
            sight.parts["name"] = Sight(variables.attributes(obj).get("name"))
        elif is_open(obj, self._module):
            self._see_parts(sight, obj, depth)
        elif is_librarys(obj):
            return self._see_librarys(sight, obj, depth)
        elif base_of(obj):
            self._see_parts(sight, obj, depth, has_attributes=False)
        return sight

    def _see_function(self, sight: Sight, obj: Any, depth: int) -> None:
        held = function_state.parts(obj)
        cells = function_state.cells(obj) if function_state.is_followed(obj) else {}
        for step, each in list(held.items()):
            if step not in cells:
                if variables.is_atom(each):
                    del held[step]
            elif variables.is_atom(each) and variables.is_per_process(cells[step][0], each):
                del held[step]
            else:
                self.watch.others.append(_Cell(cells[step][1]))
        if function_state.is_followed(obj):
            held |= watch_attributes(obj, self.watch)
        for step, each in held.items():
            if step not in sight.parts:
                sight.parts[step] = self._see(each, depth + 1)

    def _see_results(self, sight: Sight, function: Any, depth: int) -> None:
        look = functools.partial(Look, module=self._module, skips_models=self.skips_models)
        self.watch.others.append(history := results.History(function, look, self._module))
        sight.history, chosen, history.chosen = history, history.chosen, {}
        for key, result in chosen.items():
            # Each has the room of a variable, as it had at its birth.
            if (key,) in history.born:
                self.watch.include((own := look(result)).watch)
                sight.parts[key,] = own.sight
            else:
                sight.parts[key,] = self._see(result, depth + 1)

    def _see_in_model(self, sight: Sight, obj: Any, depth: int, seen: set[int]) -> None:
        """The caller's reset of `training` or the like shows only if its copy has followed them."""
        held: dict[Any, Any]
        if type(obj) in (dict, list):
            if len(obj) > MOST_PARTS or (type(obj) is dict and not all(map(_is_step, obj))):
                sight.is_skipped = True
                return
            self.watch.add(obj)
            held = {(k,): v for k, v in (obj.items() if type(obj) is dict else enumerate(obj))}
        else:
            members = watch_attributes(obj, self.watch).items()
            # Each process numbers its hooks for itself.
            held = {name: each for name, each in members if not name.startswith(_OF_HOOKS)}
        seen.add(id(obj))
        parts = {step: Sight(each) for step, each in held.items()}
        for step, part in parts.items():
            part.is_in_model, each = True, held[step]
            is_layer = kinds.is_model(each) and not kinds.of(type(each)).array
            if (is_layer or type(each) in (dict, list)) and id(each) not in seen:
                self._see_in_model(part, each, depth + 1, seen) if depth < _DEEPEST else None
        if type(obj) is list:
            sight.members = list(parts.values())
        else:
            sight.parts = parts

    def _see_settings(self, obj: Any, depth: int) -> Sight:
        sight = Sight(obj)
        sight.is_foreign = True
        for name, value in watch_attributes(obj, self.watch).items():
            if name.startswith("_"):
                continue
            if variables.is_plain(value) or issubclass(type(value), Mapping):
                sight.parts[name] = self._see(value, _DEEPEST - 3)
            elif depth and is_librarys(value):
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
            sight.large = Whole.of(obj, self.skips_models)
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
            members = watch_attributes(obj, self.watch)
            # A model has many, and would otherwise travel whole for a change to one weight.
            self._room -= 0 if kinds.is_model(obj) else len(members)
            sight.parts |= {name: self._see(each, depth + 1) for name, each in members.items()}


def _is_step(key: Any) -> bool:
    """Whether a key means the same in another process."""
    return variables.is_atom(key) or issubclass(type(key), type | enum.Enum)
