"""Decides what a snapshot of the gpud kernel holds: every variable, and the state of its shell."""

from __future__ import annotations

import collections
import contextlib
import linecache
import types
from collections.abc import Callable, Iterable
from typing import Any

from gpud._pickling.way import Optional
from gpud._snapshot import compiled
from gpud._snapshot.graph import Graph, Node
from gpud._snapshot.shell import Path, Shell
from gpud._system import origins

#: IPython's own variables, which each shell binds for itself.
_NEVER_SAVED = ("__builtins__", "__builtin__")


class Notebook:
    def __init__(
        self, ipython: Any, roots: dict[str, Any], losses: Callable[[], list[str]]
    ) -> None:
        """`losses` lists what any snapshot would lack now, such as threads."""
        self._ipython, self.losses = ipython, losses
        self.shell = Shell({"shell": ipython, **roots})
        self._first = dict(origins.main())
        #: Whether the present parking may leave out variables, and those that it has left out.
        self.may_drop = False
        self.dropped: list[str] = []

    def write_history(self) -> None:
        """Otherwise the next worker would write the same lines again."""
        self._ipython.history_manager.writeout_cache()

    def begin_history(self) -> None:
        """For a checkpoint, whose session is another database's or has gone on since."""
        self._ipython.history_manager.new_session()

    def left_out(self) -> set[str]:
        """The names that are not saved as the notebook's variables."""
        main, hidden = origins.main(), self._ipython.user_ns_hidden
        return {name for name, each in hidden.items() if main.get(name) is each} | {*self.dropped}

    def save(self, variables: dict[str, Any]) -> dict[str, Any]:
        """All that the notebook has besides `variables`."""
        others = {
            name: Optional(value)
            for name, value in origins.main().items()
            if not (name in variables or name in self.dropped or name in _NEVER_SAVED)
            and self._first.get(name, self) is not value
            and not compiled.ADDED.match(name)
        }
        main, hidden = origins.main(), self._ipython.user_ns_hidden
        cells = self._ipython.compile._filename_map
        return {
            "shell": self.shell.changes(),
            "others": others,
            "gone": list(self._first.keys() - main.keys()),
            "hidden": [name for name in others if hidden.get(name, self) is main[name]],
            "sources": {name: linecache.cache[name] for name in cells if name in linecache.cache},
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.shell.apply(saved["shell"])
        others = {name: kept[0] for name, kept in saved["others"].items() if kept}
        origins.main().update(others)
        for name in saved["gone"]:
            origins.main().pop(name, None)
        self._ipython.user_ns_hidden.update({n: others[n] for n in saved["hidden"] if n in others})
        linecache.cache.update(saved["sources"])

    def drop(self, graph: Graph, variables: dict[str, Any]) -> bool:
        """Takes variables that cannot be saved out of `variables`, if that is allowed and helps."""
        nodes = {name: graph.explore((each,)) for name, each in variables.items() if self.may_drop}
        lost = {name: node for name, node in nodes.items() if node.is_lost}
        # A function that only uses a lost variable can be saved once that is gone.
        causes = [name for name, node in lost.items() if not any(map(_is_cells_code, node.cause()))]
        for name in causes or lost:
            self.dropped.append(name)
            del variables[name]
        return bool(lost)


def _is_cells_code(node: Node) -> bool:
    return type(node.obj) is types.FunctionType and node.obj.__globals__ is origins.main()


def holders(graph: Graph, objects: Iterable[Any], variables: dict[str, Any]) -> list[str]:
    """The nearest variables that hold these objects."""
    names = collections.defaultdict(list)
    for name, value in variables.items():
        names[id(value)].append(name)
    pending = [graph.nodes[id(each)] for each in objects]
    seen, found = set(map(id, pending)), list[str]()
    for node in pending:
        found += names.get(id(node.obj), ())
        for parent, way in () if id(node.obj) in names else node.needed_by:
            if parent.way is way and id(parent) not in seen:
                seen.add(id(parent))
                pending.append(parent)
    return found


#: Set in the workers of the gpud kernel.
current: Notebook | None = None


def find(path: Path) -> Any:
    with contextlib.suppress(KeyError):
        if current is not None:
            return current.shell.objects[path]
    raise LookupError(f"this worker's IPython has no {'.'.join(map(str, path))}")
