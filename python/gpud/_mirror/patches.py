"""Describes a change that the user has made to a library, and repeats it in a worker."""

from __future__ import annotations

import abc
import importlib
import inspect
from typing import Any, Literal, NamedTuple

from gpud._links.link import MISSING
from gpud._links.members import Table
from gpud._mirror import variables
from gpud._pickling import definitions
from gpud._pickling.state import state

#: What patches have replaced, by the owner's id and the name.
_originals: dict[tuple[int, str], object] = {}


def keep_original(owner: Any, name: str) -> None:
    _originals.setdefault((id(owner), name), vars(owner).get(name, variables.ABSENT))


class Patch(NamedTuple):
    how: Literal["assign", "undo", "register", "import", "edit", "subclass"]
    #: A class or a module.
    owner: Any
    name: str
    value: Any
    #: What tells this patch from a later one of the same name. It is not sent.
    function: object = None

    @property
    def key(self) -> object:
        """A key that this patch shares with any patch that replaces it."""
        if self.how == "subclass":
            return id(self.owner), id(self.value)
        return id(self.owner), self.name, self.how == "register" and tuple(map(id, self.value))

    def with_value(self, stand_in: object) -> Patch:
        """The same patch, with this in place of the function or value that it brings."""
        if self.how == "register":
            stand_in = tuple(stand_in if inspect.isfunction(each) else each for each in self.value)
        elif self.how == "edit":
            stand_in = self.value._replace(value=stand_in)
        return self._replace(value=stand_in)

    def apply(self) -> None:
        if self.how == "import":
            importlib.import_module(self.name)
        elif self.how == "edit":
            variables.apply(importlib.import_module(self.name), self.value)
        elif self.how == "subclass":
            state.patches[self.key] = self
            abc.ABCMeta.register(self.owner, self.value)
        elif isinstance(self.owner, Table):
            self.owner.assign(self.name, self.value)
        elif self.how == "undo":
            self._undo()
        else:
            self._patch()

    def _patch(self) -> None:
        # A snapshot need not list the patches of a class that it pickles by value.
        if id(self.owner) not in definitions.arrived:
            state.patches[self.key] = self
            keep_original(self.owner, self.name)
        if self.how == "assign" and self.value is MISSING:
            if self.name in vars(self.owner):
                delattr(self.owner, self.name)
        elif self.how == "assign":
            setattr(self.owner, self.name, self.value)
        else:
            vars(self.owner)[self.name].register(*self.value)

    def _undo(self) -> None:
        made = state.patches.pop(self.key, None)
        original = _originals.pop((id(self.owner), self.name), variables.ABSENT)
        # Something else may have taken its place already.
        if made is None or vars(self.owner).get(self.name) is not made.value:
            return
        if original is not variables.ABSENT:
            setattr(self.owner, self.name, original)
        else:
            delattr(self.owner, self.name)
