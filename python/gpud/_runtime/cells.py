"""Runs a `%%gpud` cell in the worker's `__main__`."""

from __future__ import annotations

import ast
import builtins
import linecache
from typing import Any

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
        self,
        learner: str,
        source: str,
        definitions: dict[str, Any],
        inputs: dict[str, Any],
        outputs: list[str],
    ) -> None:
        self._learner, self._source, self._outputs = learner, source, outputs
        self._definitions, self._inputs = definitions, inputs

    def __call__(self, root: object) -> dict[str, Any]:
        main = origins.main()
        # The notebook's definitions do not replace what cells have assigned.
        main.update(
            {n: v for n, v in self._definitions.items() if n not in state.assigned}, **self._inputs
        )
        if not isinstance(root, Cells) and self._learner.isidentifier():
            main.setdefault(self._learner, root)
        state.given.update(self._definitions, self._inputs, [self._learner])
        before = {name: id(value) for name, value in main.items()}
        try:
            self._execute(main)
        finally:
            state.assigned.update(
                name for name, value in main.items() if before.get(name) != id(value)
            )
        if missing := [name for name in self._outputs if name not in main]:
            raise InvalidRequest(f"-o names {', '.join(missing)}, which no cell has defined")
        return {name: main[name] for name in self._outputs}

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
