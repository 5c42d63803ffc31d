"""Notices what has been assigned to the classes that both processes have a copy of."""

from __future__ import annotations

import types
import weakref
from typing import Any, TypeGuard

from gpud._links.link import MISSING

#: In a pickler's scratch, the tables that it has sent.
SENT = __name__, "sent"


class Table:
    """Has members as a class does, under any keys. This one has none, and takes none."""

    def is_message(self, name: Any) -> bool:
        """Whether the other side's member of this name is only read here, and not kept."""
        return False

    def news(self, now: Any, before: Any) -> Any:
        """What to send for such a member. `before` is the one that it replaces, or None."""
        return now

    def held(self) -> list[Any]:
        """All that is sent with it."""
        return []

    def members(self) -> dict[Any, Any]:
        return {}

    def assign(self, name: Any, value: Any) -> None:
        pass


Owner = type | Table


def _members(owner: Owner) -> Any:
    return owner.members() if isinstance(owner, Table) else vars(owner)


def _is_message(owner: Owner, name: Any) -> TypeGuard[Table]:
    return isinstance(owner, Table) and owner.is_message(name)


class _Noted:
    """Which objects a class had as members, noted in a way that does not keep the class alive."""

    def __init__(self, cls: Owner) -> None:
        ids = self.ids = {name: id(each) for name, each in _members(cls).items()}
        #: So that no id passes to another object unnoticed. Methods may refer to their class.
        self.held = [
            weakref.ref(each, lambda _, name=name: ids.update({name: 0}))  # type: ignore[misc]
            if type(each) is types.FunctionType
            else each
            for name, each in _members(cls).items()
            if type(each) not in (types.GetSetDescriptorType, types.MemberDescriptorType)
        ]

    def at(self, name: Any) -> Any:
        return next((each for each in self.held if id(each) == self.ids.get(name)), None)


class Members:
    def __init__(self) -> None:
        self._classes: weakref.WeakKeyDictionary[Owner, _Noted] = weakref.WeakKeyDictionary()

    def __contains__(self, cls: Owner) -> bool:
        return cls in self._classes

    def __bool__(self) -> bool:
        return bool(self._classes)

    def note(self, cls: Owner) -> None:
        self._classes[cls] = _Noted(cls)

    def changed(self) -> list[Owner]:
        """The classes that have been assigned to since they were noted."""
        found = []
        for reference in self._classes.keyrefs():
            if (cls := reference()) is not None:
                noted = self._classes[cls].ids
                if list(map(id, _members(cls).values())) != list(noted.values()):
                    found.append(cls)
        return found

    def take_changes(self) -> list[tuple[Owner, Any, Any]]:
        """Each class, name and value that has been assigned since last time, or MISSING."""
        found = []
        for cls in self.changed():
            now, before = _members(cls), self._classes[cls]
            found += [
                (cls, name, cls.news(each, before.at(name)) if _is_message(cls, name) else each)
                for name, each in now.items()
                if before.ids.get(name) != id(each) and name != "__slotnames__"
            ]
            found += [(cls, name, MISSING) for name in before.ids if name not in now]
            self.note(cls)
        return found

    def put_back(self, cls: Owner, name: Any) -> None:
        """Undoes `take_changes` for a change that did not arrive."""
        self._classes[cls].ids[name] = 0

    def mark(self) -> list[tuple[weakref.ref[Owner], dict[Any, int], _Noted]]:
        return [(weakref.ref(cls), dict(each.ids), each) for cls, each in self._classes.items()]

    def rewind(self, mark: list[tuple[weakref.ref[Owner], dict[Any, int], _Noted]]) -> None:
        """Makes all that has been assigned since `mark` count as a change again."""
        for reference, ids, noted in mark:
            if (cls := reference()) is not None:
                noted.ids, self._classes[cls] = dict(ids), noted

    def assign(self, cls: Owner, name: Any, value: object) -> None:
        """Makes the other side's change, which must not be sent back."""
        if isinstance(cls, Table):
            cls.assign(name, value)
            if cls.is_message(name):
                return
        elif value is not MISSING:
            setattr(cls, name, value)
        elif name in _members(cls):
            delattr(cls, name)
        self._note_value(cls, name, value)

    def note_one(self, cls: type, name: str) -> None:
        self._note_value(cls, name, vars(cls).get(name, MISSING))
        # What it has replaced may be a model, whose memory the call needs.
        noted = self._classes[cls]
        ids = set(noted.ids.values())
        noted.held = [each for each in noted.held if type(each) is weakref.ref or id(each) in ids]

    def _note_value(self, cls: Owner, name: Any, value: object) -> None:
        if (noted := self._classes.get(cls)) is not None:
            noted.ids[name] = id(value)
            noted.held.append(value)
            if value is MISSING:
                del noted.ids[name]
