"""Runs a model's Python source, and calls its entry point."""

from __future__ import annotations

import importlib.util
import linecache
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from gpud._system.errors import InvalidRequest
from gpud._system.out_of_memory import is_out_of_memory
from gpud._wire import faults
from gpud._wire.job import File

#: Not `__main__`, so that a script's `if __name__ == "__main__"` block does not run.
_MODULE = "gpud_model"


class Source:
    def __init__(self, file: File) -> None:
        self.name = file.name
        try:
            # As the interpreter reads a file: with its BOM, coding line and any line ending.
            text = importlib.util.decode_source(bytes(file.map()))
            code = compile(text, self.name, "exec", dont_inherit=True)
        except (SyntaxError, ValueError) as error:
            if isinstance(error, SyntaxError) and error.lineno and "null bytes" not in error.msg:
                line = text.split("\n")[error.lineno - 1 :][:1]
                message = f"{self.name} has a syntax error on line {error.lineno}: {error.msg}"
                message = "\n".join([message, *map(str.strip, line)])
                raise InvalidRequest(message, "correct the source") from None
            hint = "give a text file, in UTF-8, that defines a function that returns an nn.Module"
            raise InvalidRequest(f"{self.name} is not Python source: {error}", hint) from None
        linecache.cache[self.name] = (len(text), None, text.splitlines(True), self.name)
        # Dataclasses and `inspect` look up a class's module in `sys.modules`.
        self._module = sys.modules[_MODULE] = ModuleType(_MODULE)
        self._module.__file__ = self.name
        self._run(f"running {self.name}", lambda: exec(code, vars(self._module)))

    def defines(self, name: str) -> bool:
        return callable(getattr(self._module, name, None))

    def function(self, name: str, hint: str) -> Callable[..., Any]:
        found: Callable[..., Any] | None = getattr(self._module, name, None)
        if not callable(found):
            own = (
                key
                for key, value in vars(self._module).items()
                if callable(value) and getattr(value, "__module__", None) == _MODULE
            )
            message = f'{self.name} has no function "{name}"; it defines {faults.listing(own)}'
            raise InvalidRequest(message, hint)
        return found

    def build(self, entry: str) -> torch.nn.Module:
        hint = "name a function that takes no arguments and returns a torch.nn.Module"
        function = self.function(entry, hint)
        if isinstance(function, torch.nn.Module):
            raise InvalidRequest(f'"{entry}" in {self.name} is a model that is already built', hint)
        model = self._run(f"{entry}() in {self.name}", function)
        if not isinstance(model, torch.nn.Module):
            what = type(model).__name__
            raise InvalidRequest(
                f"{entry}() in {self.name} returned {what}, not an nn.Module", hint
            )
        return model

    def _run(self, what: str, function: Callable[[], object]) -> object:
        try:
            return function()
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise
            hint = "correct the source"
            if isinstance(error, ImportError):
                hint = f"install that for {sys.executable}, or name another interpreter"
            raise InvalidRequest(f"{what} failed: {faults.explain(error)}", hint) from error
