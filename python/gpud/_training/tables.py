"""Finds the places in which a model can keep state besides its weights.

Those are the attributes of its modules and of the objects that they hold, and the variables that
the user's code among them names: globals, closures and attributes of classes. A library's object
counts only if a module holds it directly, as it does its config.
"""

from __future__ import annotations

import collections
import contextlib
import dis
import functools
import sys
import types
from collections.abc import Callable, Container, Iterable, Iterator, MutableMapping
from typing import Any

import torch

from gpud._system import origins, sources

Table = MutableMapping[str, Any]
_Parts = Iterator[tuple[str, Any]]

#: The attributes that every module has, other than its mode.
TORCHS_OWN = vars(torch.nn.Module()).keys() - {"training"}
#: A container with more parts than this is data, and is not searched for objects.
_MOST_PARTS = 1000
_ATOMS = (type(None), bool, int, float, str, bytes)
_NO_RECORDS = (type, torch.Tensor, torch.nn.Module)
_WRAPPERS = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.partial: ("func", "args", "keywords"),
}


class Search:
    """With `known`, the `paths` of an earlier search, it leaves out the objects made since."""

    def __init__(self, model: torch.nn.Module, known: Container[str] | None = None) -> None:
        self.tables: dict[str, Table] = {}
        #: The objects that have been visited, by a path that is the same in every process.
        self.paths: dict[str, Any] = {}
        self._names: dict[str, dict[str, None]] = collections.defaultdict(dict)
        modules = dict(model.named_modules(prefix="model"))
        self._modules = set(map(id, modules.values()))
        self._held = {id(each) for module in modules.values() for each in vars(module).values()}
        seen, waiting = set(), collections.deque(modules.items())
        while waiting:
            path, value = waiting.popleft()
            if id(value) not in seen and (known is None or path in known or path in modules):
                seen.add(id(value))
                self.paths[path] = value
                waiting += (each for each in self._parts(path, value) if _may_hold(each[1]))

    def _parts(self, path: str, value: Any) -> _Parts:
        cls = type(value)
        if cls is types.FunctionType:
            yield from self._of_function(path, value)
        elif issubclass(cls, type):
            yield from self._of_class(path, value)
        elif cls in _WRAPPERS:
            yield from ((f"{path}.{name}", getattr(value, name)) for name in _WRAPPERS[cls])
        elif id(value) in self._modules or self._is_record(value):
            yield f"{path}.__class__", cls
            if cls.__dictoffset__:
                yield from self._add(path, vars(value))
            if slots := _slots(value):
                yield from self._add(f"{path}.__slots__", slots)
        elif issubclass(cls, dict) and len(value) <= _MOST_PARTS:
            yield from ((f"{path}[{k!r}]", v) for k, v in dict.items(value) if type(k) in _ATOMS)
        elif issubclass(cls, list | tuple | collections.deque) and len(value) <= _MOST_PARTS:
            yield from ((f"{path}[{at}]", each) for at, each in enumerate(value))

    def _add(self, path: str, table: Table) -> _Parts:
        self.tables[path] = table
        for name, value in list(table.items()):
            if name not in TORCHS_OWN:
                yield f"{path}.{name}", value
            elif "hook" in name and isinstance(value, dict):
                # A hook's key is a count of the process's hooks.
                yield f"{path}.{name}", list(value.values())

    def _is_record(self, value: object) -> bool:
        cls = type(value)
        package = str(cls.__module__).partition(".")[0]
        if package in sys.stdlib_module_names or package in ("torch", "numpy", "gpud"):
            return cls.__name__ in ("SimpleNamespace", "Namespace")
        is_wanted = id(value) in self._held or _is_users(cls.__module__)
        return is_wanted and not issubclass(cls, _NO_RECORDS)

    def _of_class(self, path: str, cls: type) -> _Parts:
        if _is_users(cls.__module__):
            yield f"{path}.__bases__", cls.__bases__
            # What only `__init__` reads is no state.
            special = {k: v for k, v in vars(cls).items() if k.startswith("__") and k != "__init__"}
            yield from ((f"{path}.{k}", v) for k, v in special.items() if callable(v))
            put, delete = (functools.partial(each, cls) for each in (setattr, delattr))
            yield from self._add(path, _Variables(vars(cls), vars(cls).__getitem__, put, delete))

    def _of_function(self, path: str, function: types.FunctionType) -> _Parts:
        code = function.__code__
        # A library's decorator may wrap the user's function.
        yield f"{path}.__wrapped__", vars(function).get("__wrapped__")
        if origins.is_library(code.co_filename) or code.co_filename.startswith("<frozen"):
            return
        yield from self._add(path, vars(function))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        yield from self._add(f"{path}.__closure__", _of_cells(cells))
        global_names, all_names = _names_in(code)
        for part in self._of_globals(function.__globals__, global_names):
            yield part
            if type(part[1]) is types.ModuleType and _is_users(part[1].__name__):
                yield from self._of_globals(vars(part[1]), all_names)

    def _of_globals(self, space: dict[str, Any], names: Iterable[str]) -> _Parts:
        path = f"<{space.get('__name__')}>"
        self._names[path].update(dict.fromkeys(names))
        self.tables[path] = _Variables(
            self._names[path], space.__getitem__, space.__setitem__, space.__delitem__
        )
        return ((f"{path}.{name}", space[name]) for name in names if name in space)


class _Variables(MutableMapping[str, Any]):
    """Shows variables that are not a dict's entries, or only some of those, as a table."""

    def __init__(
        self,
        names: Iterable[str],
        get: Callable[[str], Any],
        put: Callable[[str, Any], None],
        delete: Callable[[str], None],
    ) -> None:
        self._names, self._get, self._put, self._delete = names, get, put, delete

    def __getitem__(self, name: str) -> Any:
        # An empty slot and an empty cell raise these.
        with contextlib.suppress(AttributeError, ValueError):
            return self._get(name)
        raise KeyError(name)

    def __setitem__(self, name: str, value: object) -> None:
        self._put(name, value)

    def __delitem__(self, name: str) -> None:
        self._delete(name)

    def __iter__(self) -> Iterator[str]:
        return iter([name for name in self._names if not name.startswith("__") and name in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _of_cells(cells: dict[str, types.CellType]) -> Table:
    return _Variables(
        cells,
        lambda name: cells[name].cell_contents,
        lambda name, value: setattr(cells[name], "cell_contents", value),
        lambda name: delattr(cells[name], "cell_contents"),
    )


def _slots(record: object) -> Table:
    classes = [each for each in type(record).__mro__ if "__slots__" in vars(each)]
    members = (member for each in classes for member in vars(each).items())
    slots = {name: each for name, each in members if type(each) is types.MemberDescriptorType}
    return _Variables(
        slots,
        lambda name: slots[name].__get__(record),
        lambda name, value: slots[name].__set__(record, value),
        lambda name: slots[name].__delete__(record),
    )


def _may_hold(value: object) -> bool:
    cls = type(value)
    is_empty = cls in (list, tuple, dict) and not value
    return not (cls in _ATOMS or is_empty or issubclass(cls, torch.Tensor))


def _is_users(module: object) -> bool:
    """A model's source is not among the modules after a parking."""
    if module == "__main__" or module not in sys.modules:
        return True
    file = getattr(sys.modules[str(module)], "__dict__", {}).get("__file__")
    return isinstance(file, str) and not origins.is_library(file)


@functools.lru_cache(1024)
def _names_in(top: types.CodeType) -> tuple[list[str], list[str]]:
    """The globals that a function names, and those together with the attributes."""
    codes = list(sources.nested(top))
    steps = (step for code in codes for step in dis.get_instructions(code))
    return (
        [step.argval for step in steps if step.opname.endswith("_GLOBAL")],
        [name for code in codes for name in code.co_names],
    )
