"""A change that the user has made to a library, as a worker repeats it."""

from __future__ import annotations

import importlib
from typing import Any, Literal, NamedTuple


class Patch(NamedTuple):
    how: Literal["assign", "register", "import"]
    #: A class or a module.
    owner: Any
    name: str
    value: Any
    #: What tells this patch from a later one of the same name. It is not sent.
    function: object = None

    def apply(self) -> None:
        if self.how == "assign":
            setattr(self.owner, self.name, self.value)
        elif self.how == "register":
            vars(self.owner)[self.name].register(*self.value)
        else:
            importlib.import_module(self.name)
