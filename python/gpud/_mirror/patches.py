"""Describes a change that the user has made to a library, and repeats it in a worker."""

from __future__ import annotations

import importlib
from typing import Any, Literal, NamedTuple

from gpud._pickling import definitions
from gpud._pickling.state import state


class Patch(NamedTuple):
    how: Literal["assign", "register", "import"]
    #: A class or a module.
    owner: Any
    name: str
    value: Any
    #: What tells this patch from a later one of the same name. It is not sent.
    function: object = None

    @property
    def key(self) -> object:
        """A key that this patch shares with any patch that replaces it."""
        return id(self.owner), self.name, self.how == "register" and tuple(map(id, self.value))

    def apply(self) -> None:
        if self.how == "assign":
            setattr(self.owner, self.name, self.value)
        elif self.how == "register":
            vars(self.owner)[self.name].register(*self.value)
        else:
            importlib.import_module(self.name)
        # A snapshot need not list the patches of a class that it pickles by value.
        if self.how != "import" and id(self.owner) not in definitions.arrived:
            state.patches[self.key] = self
