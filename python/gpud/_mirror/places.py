"""Names a place for a value in a way that both processes understand, and reads and writes it."""

from __future__ import annotations

import sys
import types
from typing import Any, Literal, NamedTuple

from gpud._mirror import variables
from gpud._mirror.variables import ABSENT, Edit, Path
from gpud._pickling.state import state
from gpud._remote import classes
from gpud._system import origins


class Place(NamedTuple):
    kind: Literal["module", "global", "class"]
    #: The module's name, the home of the client that has the global, or the class's address.
    owner: Any
    path: Path

    @classmethod
    def of_member(cls, owner: type, name: str) -> Place:
        """For a class that has travelled by value, as a notebook's does."""
        return cls("class", classes.name_of(owner).lineage[0], (name,))

    @property
    def name(self) -> str:
        if self.kind == "global":
            return str(self.path[0])
        return variables.name_of(self.owner if self.kind == "module" else self.owner[1], self.path)

    def beside(self, path: Path) -> Place:
        return self._replace(path=path)

    def root(self) -> Any:
        """The module, the dict of globals or the class. None if this process lacks it."""
        if self.kind == "module":
            return sys.modules.get(self.owner)
        if self.kind == "class":
            return classes.look_up(*self.owner)
        found = state.namespaces.get(self.owner)
        return origins.main() if found is None else found.variables

    def get(self) -> Any:
        return variables.look_up(self.root(), self._steps())

    def put(self, value: object) -> None:
        """ABSENT deletes what is there."""
        holder = types.ModuleType("holder")
        vars(holder)["root"] = self.root()
        how: Any = "delete" if value is ABSENT else "set"
        variables.apply(holder, Edit(("root", *self._steps()), how, value))

    def _steps(self) -> Path:
        return (self.path,) if self.kind == "global" else self.path


def leads_to(outer: Path, inner: Path) -> bool:
    return inner[: len(outer)] == outer
