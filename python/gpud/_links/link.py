"""Defines a link: one object, with its state as the other process last knew it."""

from __future__ import annotations

import contextlib
import enum
import gc
import itertools
from collections.abc import Iterable
from typing import Any

from gpud._links import kinds
from gpud._links.kinds import CONTAINERS, Kind, Way
from gpud._pickling import anatomy, functions

#: An object's role is made of these flags. With none it is data, whose changes always travel.
DATA = 0
#: It is part of a model, which may become the learner's own.
MODEL = 1
#: It is never looked into.
INERT = 2
#: It is part of a library's object.
LIBRARYS = 4
#: In a worker, for part of a model: a global leads to it, and it has become the learner's own.
GLOBAL, TRAINED = 8, 16
#: It is a module's variable that has been passed. A model in it is followed as a global's is.
VARIABLE = 32
#: It is a function of a module that the other side has not imported, and has copies of its globals.
HAS_GLOBALS = 64
#: In a worker: it is part of a model that the learner was built from, as its own copy.
OWN = 128
NO_ATTRIBUTES: dict[Any, Any] = {}


class Mark(enum.Enum):
    #: No such attribute, item or global.
    MISSING = enum.auto()
    #: A state that equals none.
    UNKNOWN = enum.auto()


MISSING, UNKNOWN = Mark.MISSING, Mark.UNKNOWN


class Link:
    __slots__ = (
        *("attributes", "bundle", "content", "is_closed", "is_derived", "items"),
        *("kind", "lodging", "number", "obj", "original", "role"),
    )

    def __init__(self, obj: Any, kind: Kind, role: int) -> None:
        self.obj, self.kind, self.role = obj, kind, role
        self.number = 0
        #: Whether some of its state shows only in a pickle, of which `content` is a digest.
        self.is_closed = False
        self.attributes = NO_ATTRIBUTES
        self.items: Any = None
        self.content: object = None
        #: An array as it was earlier, to tell a move from a change, or to merge two changes.
        self.original: Any = None
        self.bundle: Any = None
        #: Set while only a view of its array is in use: see `lodgers`.
        self.lodging: Any = None
        #: Whether its array was made on memory that is followed anyway, so that it need not lodge.
        self.is_derived = False

    def note_parts(self) -> None:
        """Notes the attributes and items. `Links.note_content` does the slower rest."""
        if type(self.obj) in CONTAINERS:
            self.items = dict(self.obj) if type(self.obj) is dict else list(self.obj)
        elif not self.role & INERT:
            self.attributes, self.items = attributes_of(self), items_of(self)


def attributes_of(link: Link) -> dict[Any, Any]:
    obj, kind = link.obj, link.kind
    if kind.array is not None:
        return kind.array.fields(obj)
    if kind.way is Way.FUNCTION:
        return _variables_of(obj) | (_globals_of(obj) if link.role & HAS_GLOBALS else {})
    if kind.way is not Way.OPEN or type(obj) in CONTAINERS:
        return NO_ATTRIBUTES
    found = anatomy.attributes(obj)
    found["__class__"] = type(obj)
    return found


def _variables_of(function: Any) -> dict[Any, Any]:
    """A function's attributes by name, and its closure's variables by number."""
    found = dict(function.__dict__)
    for number, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):
            found[number] = cell.cell_contents
    return found


def _globals_of(function: Any) -> dict[Any, Any]:
    """Each name is in a tuple, to tell it from an attribute's."""
    variables = function.__globals__
    return {(name,): variables[name] for name in functions.used(function) if name in variables}


def items_of(link: Link) -> Any:
    """A dict or a list of what a container holds. It reads through the built-in base."""
    base = link.kind.base
    if base in anatomy.MAPPINGS:
        return dict(base.items(link.obj))
    return list(base.__iter__(link.obj)) if base is set or base in anatomy.SEQUENCES else None


def children(obj: Any, kind: Kind) -> Iterable[Any]:
    """What an object holds that could change too."""
    if type(obj) in CONTAINERS or kind.way is Way.FRAME:
        return anatomy.referents(obj)
    if kind.way is Way.OPEN:
        hidden = kind.adapter.hidden_parts(obj) if kind.adapter else ()
        return [*anatomy.attributes(obj).values(), *anatomy.members(obj), *hidden]
    if kind.array is not None:
        return itertools.chain(kind.array.fields(obj).values(), kind.array.members(obj))
    if kind.way is Way.FUNCTION:
        keywords = obj.__kwdefaults__ or {}
        return [*_variables_of(obj).values(), *(obj.__defaults__ or ()), *keywords.values()]
    return gc.get_referents(obj) if kind.way is Way.CLOSED and not kind.is_sealed else ()


def changeable(values: Iterable[Any]) -> list[Any]:
    """These values without the constants, and with what tuples and methods hold in their place."""
    found, pending, frames = [], [values], set()
    for some in pending:
        for each in some:
            if type(each) not in anatomy.ATOMS:
                way = kinds.of(type(each)).way
                if way is Way.FRAME and id(each) not in frames:
                    frames.add(id(each))
                    pending.append(gc.get_referents(each))
                elif way is not Way.CONSTANT and way is not Way.FRAME:
                    found.append(each)
    return found
