"""A change that the user has made to a library, as a worker repeats it."""

from __future__ import annotations

import importlib
from typing import Any, Literal, NamedTuple

from gpud._wire import definitions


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
        """The same for a patch that replaces this one."""
        return id(self.owner), self.name, self.how == "register" and tuple(map(id, self.value))

    def apply(self) -> None:
        if self.how == "assign":
            setattr(self.owner, self.name, self.value)
        elif self.how == "register":
            vars(self.owner)[self.name].register(*self.value)
        else:
            importlib.import_module(self.name)
        # A class that travels by value takes its members along.
        if self.how != "import" and id(self.owner) not in definitions.arrived:
            applied[self.key] = self


#: What a snapshot must repeat.
applied: dict[object, Patch] = {}
