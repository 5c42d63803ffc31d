"""Saves what a notebook has made of its IPython shell: history, magics, hooks, settings and comms.

Each worker of the kernel starts the same shell. So the shell's own objects are saved as their paths
from it, and their state as the entries that differ from those at the start.
"""

from __future__ import annotations

import collections
import sys
from collections.abc import Iterator
from typing import Any

from gpud._pickling import anatomy
from gpud._pickling.way import Optional
from gpud._system import origins

Path = tuple[Any, ...]

#: The packages whose objects make up a kernel.
_PACKAGES = ("IPython.", "ipykernel.", "jupyter_client.", "zmq.", "asyncio.", "tornado.", "gpud.")
#: Of those, the modules whose objects hold the notebook's state. The rest serve this process.
_WITH_STATE = ("IPython.", "ipykernel.zmqshell", "ipykernel.comm", "ipykernel.compiler")
# fmt: off
#: Attributes that hold what is saved elsewhere, belongs to the process, or is about the last cell.
_LEFT_ALONE = frozenset({
    "user_module", "ns_table", "namespace", "global_namespace",
    "db", "save_thread", "_save_thread", "save_flag", "log", "_thread_local", "_parent_header",
    "_parent_header_global", "last_execution_result", "tb", "debugger_cls", "pdb_instance", "msg",
    "exec_result", "matches", "builtin_trap", "display_trap", "_sys_modules_keys",
})
#: These only remember the results of cells, so one that cannot be saved is left out.
_RESULTS = frozenset({"_", "__", "___", "output_hist", "outputs", "exceptions"})
# fmt: on


class Shell:
    def __init__(self, roots: dict[str, Any]) -> None:
        """Notes the objects that `roots` lead to, before any of the user's code has run."""
        self.objects: dict[Path, Any] = {}
        self.paths: dict[int, Path] = {}
        #: What each container that holds state had at the start.
        self._first: dict[Path, Any] = {}
        pending: collections.deque[tuple[Path, Any, bool]] = collections.deque()
        pending += (((name,), each, False) for name, each in roots.items())
        variables = id(origins.main()), id(roots["shell"].user_ns_hidden)
        while pending:
            path, obj, has_state = pending.popleft()
            if id(obj) in self.paths or id(obj) in variables:
                continue
            if issubclass(type(obj), dict | list | set):
                if not has_state:
                    continue
                self._first[path] = dict(obj) if isinstance(obj, dict) else list(obj)
                pending += (((*path, key), each, True) for key, each in _entries(path, obj))
            elif _is_from(obj, _PACKAGES) and (own := anatomy.dictionary(obj)) is not None:
                if _is_from(obj, _WITH_STATE):
                    pending.append(((*path, "__dict__"), own, True))
                else:
                    own = own | own.get("_trait_values", {})
                    pending += (((*path, key), each, False) for key, each in own.items())
            else:
                continue
            self.objects[path], self.paths[id(obj)] = obj, path
        # Some are compared by identity, such as the runner of cells that await.
        for module in [each for each in sys.modules if each.startswith(_WITH_STATE)]:
            for name, obj in vars(sys.modules[module]).items():
                if _is_from(obj, _WITH_STATE):
                    self.objects[module, name] = obj
                    self.paths.setdefault(id(obj), (module, name))

    def changes(self) -> list[tuple[Path, Any]]:
        """Each container that has changed, with its new entries and the keys that have gone."""
        found: list[tuple[Path, Any]] = []
        for path, first in self._first.items():
            now = self.objects[path]
            if isinstance(now, dict):
                new = {
                    key: Optional(each) if _RESULTS & {key, *path} else (each,)
                    for key, each in now.items()
                    if not _is_left_alone(path, key) and first.get(key, first) is not each
                }
                if (gone := list(first.keys() - now.keys())) or new:
                    found.append((path, (new, gone)))
            elif list(map(id, now)) != list(map(id, first)):
                found.append((path, list(now)))
        return found

    def apply(self, changes: list[tuple[Path, Any]]) -> None:
        for path, change in changes:
            # An upgrade of IPython may have taken it away.
            if isinstance(container := self.objects.get(path), dict):
                new, gone = change
                dict.update(container, {key: kept[0] for key, kept in new.items() if kept})
                for key in gone:
                    container.pop(key, None)
            elif container is not None:
                anatomy.set_members(container, change)


def _is_from(obj: Any, modules: tuple[str, ...]) -> bool:
    return f"{type(obj).__module__}.".startswith(modules) and not issubclass(type(obj), type)


def _is_left_alone(path: Path, key: object) -> bool:
    """Only an attribute can be. A magic or an alias may have the same name, as `%tb` does."""
    return path[-1] in ("__dict__", "_trait_values") and key in _LEFT_ALONE


def _entries(path: Path, container: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(container, list):
        yield from enumerate(container)
    elif isinstance(container, dict):
        named = ((k, v) for k, v in container.items() if type(k) is str)
        yield from ((k, v) for k, v in named if not _is_left_alone(path, k))
