"""Reads from the user's code which names it uses, and so what in a library it may have changed."""

from __future__ import annotations

import ast
import contextlib
import dis
import itertools
import sys
import threading
import types
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

from gpud._system import origins, sources

_STORE_ATTR, _IMPORT_NAME = dis.opmap["STORE_ATTR"], dis.opmap["IMPORT_NAME"]
_STORE_SUBSCR = dis.opmap["STORE_SUBSCR"]
_MUTATORS = frozenset(
    {"add", "append", "clear", "extend", "insert", "pop", "remove", "setdefault", "update"}
)
_LONGEST_NAME = 100


def cells() -> list[str]:
    """What has been typed into IPython."""
    module = sys.modules.get("IPython.core.interactiveshell")
    shell = getattr(getattr(module, "InteractiveShell", None), "_instance", None)
    return getattr(getattr(shell, "history_manager", None), "input_hist_parsed", [])


def _assignments(steps: list[dis.Instruction]) -> Iterator[list[str]]:
    """The last three names in each target. `a["b"].c = 1` reads as `a.b.c = 1`."""
    names = ["", "", ""]
    for step in steps:
        # Python 3.13 loads two local variables in one step.
        name = step.argval[-1] if type(step.argval) is tuple and step.argval else step.argval
        if step.opcode == _STORE_ATTR:
            yield [*names[-2:], name]
        elif step.opname == "STORE_SUBSCR":
            yield names[-3:]
        elif step.opname.startswith("LOAD_"):
            if type(name) is str and name in _MUTATORS:
                yield [*names[-2:], ""]
            names.append(name if type(name) is str else "")


def _imports_by_text(steps: list[dis.Instruction]) -> bool:
    """Whether a statement does nothing but call `import_module` or `__import__`."""
    is_called = False
    for step, after in itertools.pairwise(steps):
        if step.opname.startswith("CALL"):
            if is_called and after.opname == "POP_TOP":
                return True
            is_called = False
        elif step.opname.startswith("LOAD_") and step.argval in ("import_module", "__import__"):
            is_called = True
    return False


class Mentions:
    def __init__(self) -> None:
        #: Variables, attributes and modules, and text that could name them, as for `setattr`.
        self.names: set[str] = set()
        #: Those of them that the code may write to, and not just read.
        self.written: set[str] = set()
        #: For each name, the file and the line of every function that uses it.
        self.functions: dict[str, set[tuple[str, int]]] = {}
        #: For each attribute or key that is assigned, its owners' last names: `b` for `a.b.c = 1`.
        self.assigned: dict[str, set[str]] = {}
        #: Those of them that `__main__` assigns.
        self.assigned_by_main: set[str] = set()
        #: What `__main__` imports without an alias: by module, the variable that this binds.
        self._imports: dict[str, str] = {}
        #: The same for those with an alias.
        self._aliases: dict[str, str] = {}
        #: The text in code that calls `import_module` and drops the result.
        self._by_text: dict[str, None] = {}
        #: Every module that it imports, however.
        self.imported: dict[str, None] = {}
        self._loaded: set[str] = set()
        self._seen: weakref.WeakSet[types.CodeType] = weakref.WeakSet()
        self._cells = 0

    def read_main(self) -> None:
        for code in self._code_of_main():
            if code not in self._seen:
                self._seen.add(code)
                self.read(code, is_main=True)

    def _code_of_main(self) -> Iterator[types.CodeType]:
        main = origins.main()
        if "__file__" in main and origins.is_library(str(main["__file__"])):
            return
        frame: Any = sys._current_frames().get(threading.main_thread().ident or 0)
        while frame is not None:
            if frame.f_globals is main and not origins.is_library(frame.f_code.co_filename):
                yield frame.f_code
            frame = frame.f_back
        for each in list(main.values()):
            if type(each) is types.FunctionType and each.__globals__ is main:
                yield each.__code__
        typed = cells()
        for text in typed[self._cells if self._cells <= len(typed) else 0 :]:
            with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                yield compile(text, "<cell>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True)
        self._cells = len(typed)

    def read(self, top: types.CodeType, is_main: bool = False) -> None:
        for code in sources.nested(top):
            # The names of keywords come in tuples.
            constants = [c for k in code.co_consts for c in (k if type(k) is tuple else (k,))]
            texts = [c for c in constants if type(c) is str and len(c) < _LONGEST_NAME]
            self.names.update(*(each.split(".") for each in (*code.co_names, *texts)))
            self.written.update(each.rpartition(".")[2] for each in texts)
            for name in code.co_names if code.co_name != "<module>" else ():
                self.functions.setdefault(name, set()).add((code.co_filename, code.co_firstlineno))
            operations = code.co_code[::2]
            stores = _STORE_ATTR in operations or _STORE_SUBSCR in operations
            # Taking code apart is slow, and a method nearly always assigns to its own object.
            if code.co_varnames[:1] == ("self",) and not is_main:
                self.written.update(code.co_names if stores else ())
            elif is_main or stores or not _MUTATORS.isdisjoint(code.co_names):
                steps = [s for s in dis.get_instructions(code) if s.opname != "EXTENDED_ARG"]
                for _, owner, name in (targets := list(_assignments(steps))):
                    self.assigned.setdefault(name, set()).add(owner)
                    self.assigned_by_main.update([name] * is_main)
                self.written.update(*targets)
                if is_main:
                    self._read_imports(steps, code.co_name == "<module>")
                    self._by_text |= dict.fromkeys(texts if _imports_by_text(steps) else ())

    def _read_imports(self, steps: list[dis.Instruction], is_top: bool) -> None:
        module = ""
        # Python 3.13 can load or store two local variables in one step.
        local = [s.argval for s in steps if s.opname != "STORE_FAST" and "_FAST" in s.opname]
        used = {name for each in local for name in (each if type(each) is tuple else (each,))}
        for step, after in itertools.pairwise(steps):
            if step.opname in ("LOAD_NAME", "LOAD_GLOBAL"):
                self._loaded.add(step.argval)
            elif step.opcode == _IMPORT_NAME:
                module = step.argval
                self.imported[module] = None
            if after.opname == "STORE_FAST" and after.argval not in used:
                if step.opcode == _IMPORT_NAME or step.opname == "IMPORT_FROM":
                    part = f".{step.argval}" if step.opname == "IMPORT_FROM" else ""
                    self._imports[module + part] = "_"
            elif is_top and after.opname in ("STORE_NAME", "STORE_GLOBAL"):
                if step.opcode == _IMPORT_NAME and after.argval in (module.split(".")[0], "_"):
                    # `import a.b` binds `a`, which says nothing of whether `b` is used.
                    self._imports[module] = "" if "." in module else after.argval
                elif step.opname == "IMPORT_FROM" and after.argval in (step.argval, "_"):
                    self._imports[f"{module}.{step.argval}"] = after.argval
                elif step.opname == "IMPORT_FROM" and not module.endswith(f".{step.argval}"):
                    self._aliases[f"{module}.{step.argval}"] = after.argval
                elif step.opname in ("IMPORT_NAME", "IMPORT_FROM"):
                    self._aliases[module] = after.argval
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                self._loaded.add(f".{step.argval}")

    def unused_imports(self) -> list[str]:
        """The modules that `__main__` has imported and never uses, so for their side effects."""
        return [
            module
            for module, name in self._imports.items()
            if module in sys.modules
            and (name == "_" or (name or f".{module.rpartition('.')[2]}") not in self._loaded)
        ]

    def other_unused_imports(self) -> list[str]:
        """The same for imports with an alias, which are more often forgotten, or by `importlib`."""
        found = [module for module, name in self._aliases.items() if name not in self._loaded]
        # As from `import_module(f"plugins.{name}")`.
        packages = tuple(text for text in self._by_text if text.endswith("."))
        found += (
            [name for name in list(sys.modules) if name.startswith(packages)] if packages else []
        )
        return [module for module in (*found, *self._by_text) if module in sys.modules]
