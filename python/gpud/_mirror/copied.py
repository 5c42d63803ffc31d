"""Refuses a call that changes a module's variable of which the worker has two.

A lambda takes copies of its module's variables only while the worker has no need of the module. A
call may import it all the same, and then the lambda and the module miss each other's changes.
"""

from __future__ import annotations

import types
from collections.abc import Iterable
from typing import Any, NamedTuple

from gpud._links.client_side import ClientSide, Sharing
from gpud._links.link import changeable
from gpud._mirror import holders, own_modules
from gpud._mirror.sights import Look
from gpud._mirror.survey import survey
from gpud._pickling import functions
from gpud._system import sources
from gpud._system.errors import Conflict


class _Variable(NamedTuple):
    function: Any
    value: Any
    look: Look

    def has_changed(self, name: str) -> bool:
        return (
            self.function.__globals__.get(name) is not self.value or self.look.watch.has_changed()
        )


class Copied:
    """For one worker."""

    def __init__(self, side: ClientSide) -> None:
        self._side = side
        #: The modules that it has imported. Their lambdas take no copies from then on.
        self.imported: set[str] = set()
        #: Those that have taken copies, and that it still has.
        self.functions: list[types.FunctionType] = []
        #: By module and name, as they were when the call began.
        self._variables: dict[tuple[str, str], _Variable] = {}

    def before_call(self) -> None:
        kept, self.functions = self.functions, []
        self.add(kept)

    def add(self, sent: Iterable[types.FunctionType]) -> None:
        for function in sent:
            self.functions.append(function)
            module = function.__globals__["__name__"]
            for name, value in functions.own_variables(function).items():
                known = self._variables.get((module, name))
                if (known is None or known.has_changed(name)) and _has_other_users(function, name):
                    self._variables[module, name] = _Variable(function, value, Look(value, module))

    def after_call(self) -> Conflict | None:
        """Call it once the call's changes have been made here."""
        found = [
            (module, name)
            for (module, name), each in self._variables.items()
            if module in self.imported and (each.has_changed(name) or self._may_hide(each.value))
        ]
        self.functions = [each for each in self.functions if id(each) in self._side.links.by_id]
        homes = {(f.__globals__["__name__"], n) for f in self.functions for n in functions.used(f)}
        self._variables = {key: each for key, each in self._variables.items() if key in homes}
        if not found:
            return None
        module, name = found[0]
        return Conflict(
            f"the call has run, but a lambda or an inner function had its own copy of "
            f"{module}.{name}, and neither it nor the module saw the other's changes",
            f"make that function a `def` at the top level of {module}",
        )

    def _may_hide(self, value: object) -> bool:
        """Whether a change to it would not have come back."""
        if self._side.sharing is Sharing.NONE:
            return bool(changeable([value]))
        return self._side.sharing is Sharing.LASTING and holders.holds_model(value)


def _has_other_users(function: types.FunctionType, name: str) -> bool:
    """Whether any other function names the variable. An import that has not ended may add one."""
    own = {(each.co_filename, each.co_firstlineno) for each in sources.nested(function.__code__)}
    is_read = function.__globals__["__name__"] in own_modules.known
    return not is_read or bool(survey.mentions.functions.get(name, set()) - own)
