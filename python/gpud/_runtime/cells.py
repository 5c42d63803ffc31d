"""Runs a `%%gpud` cell in the worker's `__main__`."""

from __future__ import annotations

import ast
import builtins
import linecache
from typing import Any

from gpud._adapters import Recipe
from gpud._links import arrivals
from gpud._links.messages import FIRST
from gpud._pickling.state import state
from gpud._system import origins
from gpud._system.errors import InvalidRequest


class Cells:
    """The object of a learner that `%%gpud` made. Its attributes are the cells' variables."""

    def __getattr__(self, name: str) -> Any:
        try:
            return origins.main()[name]
        except KeyError:
            raise AttributeError(f"no cell has defined {name!r}") from None


class Cell:
    def __init__(
        self, learner: str, source: str, definitions: dict[str, Any], outputs: list[str]
    ) -> None:
        self._learner, self._source, self._outputs = learner, source, outputs
        self._definitions = definitions
        #: It loads as the `WorkerSide` of the client that sent the cell.
        self._side: Any = Recipe(arrivals.side, ())

    def __call__(self, root: object) -> dict[str, Any]:
        side, main = self._side, origins.main()
        variables = side.namespace.variables
        # The cells' variables are in `__main__`, for every client.
        for name in () if variables is main else state.assigned | state.given:
            if name in main and (name in state.assigned or name not in variables):
                variables[name] = main[name]
        for name, value in self._definitions.items():
            side.namespace.offer(name, value, FIRST, side.owners.is_trained)
        if not isinstance(root, Cells) and self._learner.isidentifier():
            variables.setdefault(self._learner, root)
        state.given.update(self._definitions, [self._learner])
        names = [each for each in ast.walk(ast.parse(self._source)) if isinstance(each, ast.Name)]
        side.owners.check({each.id for each in names if isinstance(each.ctx, ast.Load)})
        before = {name: id(value) for name, value in variables.items()}
        try:
            self._execute(variables)
        finally:
            assigned = {n: v for n, v in variables.items() if before.get(n) != id(v)}
            state.assigned.update(assigned)
            main.update(assigned)
            for name in state.assigned & before.keys() - variables.keys():
                main.pop(name, None)
        if missing := [name for name in self._outputs if name not in variables]:
            raise InvalidRequest(f"-o names {', '.join(missing)}, which no cell has defined")
        return {name: variables[name] for name in self._outputs}

    def _execute(self, main: dict[str, Any]) -> None:
        state.cells += 1
        file = f"<%%gpud {self._learner}, cell {state.cells}>"
        linecache.cache[file] = (len(self._source), None, self._source.splitlines(True), file)
        tree = ast.parse(self._source, file)
        last = tree.body[-1] if tree.body and not self._source.rstrip().endswith(";") else None
        if isinstance(last, ast.Expr):
            tree.body.pop()
        exec(compile(tree, file, "exec"), main)
        if isinstance(last, ast.Expr):
            value = eval(compile(ast.Expression(last.value), file, "eval"), main)
            if value is not None:
                getattr(builtins, "display", lambda shown: print(repr(shown)))(value)
