"""Runs the Python source of a model or of data, and calls its entry point."""

from __future__ import annotations

import contextlib
import importlib.util
import linecache
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

import torch

from gpud._system.errors import InvalidRequest
from gpud._system.out_of_memory import is_out_of_memory
from gpud._training import keywords
from gpud._wire import faults
from gpud._wire.job import File

#: Not `__main__`, so that a script's `if __name__ == "__main__"` block does not run.
_MODULE = "gpud_model"


class Source:
    def __init__(self, name: str, text: str, module: str, folder: str | None = None) -> None:
        self.name, self.text = name, text
        with _compiling(name, text):
            code = compile(text, name, "exec", dont_inherit=True)
        linecache.cache[name] = (len(text), None, text.splitlines(True), name)
        # Dataclasses and `inspect` look up a class's module in `sys.modules`.
        self._module = sys.modules[module] = ModuleType(module)
        beside = folder and os.path.normpath(os.path.join(folder, os.path.basename(name)))
        self._module.__file__ = beside or name
        self.globals = vars(self._module)
        self._run(f"running {name}", lambda: exec(code, self.globals))

    @classmethod
    def read(cls, file: File, module: str = _MODULE, folder: str | None = None) -> Source:
        with _compiling(file.name, ""):
            # As the interpreter reads a file: with its BOM, coding line and any line ending.
            text = importlib.util.decode_source(bytes(file.map()))
        return cls(file.name, text, module, folder)

    def defines(self, name: str) -> bool:
        return callable(getattr(self._module, name, None))

    def function(self, name: str, hint: str) -> Callable[..., Any]:
        found: Callable[..., Any] | None = getattr(self._module, name, None)
        if not callable(found):
            own = (
                key
                for key, value in vars(self._module).items()
                if callable(value) and getattr(value, "__module__", None) == self._module.__name__
            )
            message = f'{self.name} has no function "{name}"; it defines {faults.listing(own)}'
            raise InvalidRequest(message, hint)
        return found

    def call(self, entry: str, args: Mapping[str, str], hint: str) -> object:
        function, title = self.function(entry, hint), f"{entry}() in {self.name}"
        if isinstance(function, torch.nn.Module):
            raise InvalidRequest(f'"{entry}" in {self.name} is a model that is already built', hint)
        given = keywords.read(function, args, title)
        return self._run(title, lambda: function(**given))

    def build(self, entry: str, args: Mapping[str, str]) -> torch.nn.Module:
        hint = "name a function that returns a torch.nn.Module"
        model = self.call(entry, args, hint)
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


@contextlib.contextmanager
def _compiling(name: str, text: str) -> Iterator[None]:
    try:
        yield
    except (SyntaxError, ValueError) as error:
        if isinstance(error, SyntaxError) and error.lineno and "null bytes" not in error.msg:
            line = text.split("\n")[error.lineno - 1 :][:1]
            message = f"{name} has a syntax error on line {error.lineno}: {error.msg}"
            message = "\n".join([message, *map(str.strip, line)])
            raise InvalidRequest(message, "correct the source") from None
        hint = "give a text file of Python, in UTF-8"
        raise InvalidRequest(f"{name} is not Python source: {error}", hint) from None


def metrics(kept: tuple[str, str] | None, names: Sequence[str]) -> dict[str, Callable[..., Any]]:
    """Functions of a model's source, whose name and text the learner has `kept`."""
    found: dict[str, Any] = {name: getattr(sys.modules.get(_MODULE), name, None) for name in names}
    if all(map(callable, found.values())):
        return found
    if kept is None:
        message = "this learner is of an earlier release, and has not kept its source"
        raise InvalidRequest(message, "export it with its optimiser state, and create it again")
    # A parking keeps only what the learner itself refers to.
    try:
        source = Source(*kept, "gpud_metrics")
    finally:
        sys.modules.pop("gpud_metrics", None)
    hint = "a metric is a function f(outputs, targets) in the model's source"
    return {name: source.function(name, hint) for name in names}
