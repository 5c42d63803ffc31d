"""Follows each of the user's modules: its code, and what has become of its variables."""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import marshal
import pickle
import re
import sys
import types
from collections.abc import Iterator

from gpud._mirror import variables
from gpud._mirror.mentions import Mentions
from gpud._mirror.patch_search import author
from gpud._mirror.variables import MOST_PARTS, Edit, Path, Sight
from gpud._mirror.watch import Watch
from gpud._system import origins, sources

#: What an import finds out about its process's devices and rank is not true of a worker.
_PER_PROCESS = re.compile(r"device|cuda|gpu|(^|_)(dev|pid|rank|world_size)($|_)", re.IGNORECASE)
_DEVICE = re.compile(r"(cpu|cuda|mps)(:\d+)?")
_STORE_GLOBAL = dis.opmap["STORE_GLOBAL"]
_runs = itertools.count()


class OwnModule:
    """One run of a module's code. A reload makes another."""

    def __init__(self, module: types.ModuleType, was_seen: bool) -> None:
        """If its import `was_seen`, that has just ended."""
        self.module, self.name, self.number = module, module.__name__, next(_runs)
        self.source = sources.of(module)
        #: Whether only its definitions were replaced, as IPython 9's `%autoreload` does.
        self.keeps_variables = False
        self.is_read, self._was_seen = False, was_seen
        self.first = self.now = Sight(module, self.name)
        self.watch: Watch | None = None
        self._spec = vars(module).get("__spec__")
        self._code = self._running_code()

    def _running_code(self) -> list[types.CodeType]:
        return [each.__code__ for each in sources.functions(self.module)]

    def is_stale(self, module: types.ModuleType) -> bool:
        """Whether a loader that gpud does not see has run it again."""
        return module is not self.module or vars(module).get("__spec__") is not self._spec

    def read(self, mentions: Mentions) -> None:
        if not self.is_read and self.source.code is not None:
            mentions.read(marshal.loads(self.source.code))
        self.is_read = True

    def look(self, mentions: Mentions, is_thorough: bool) -> None:
        """Brings `now` up to date. Only a thorough look goes through large variables."""
        is_new = self.watch is None
        if is_new or self.watch.has_changed() or (is_thorough and self._large()):  # type: ignore[union-attr]
            self.watch = Watch()
            self.watch.add(vars(self.module))
            now = Sight(self.module, self.name)
            if is_new or next(variables.edits(now, self.now), None):
                self.now = now
            for part in now.parts.values():
                part.watch(self.watch, self.name, part.size > MOST_PARTS)
        if is_new and not self._was_seen:
            self._doubt(self.first, self.name.rpartition(".")[2], mentions)

    def _large(self) -> bool:
        return any(part.size > MOST_PARTS for part in self.now.parts.values())

    def _doubt(self, sight: Sight, name: object, mentions: Mentions) -> None:
        """Takes out of the first sight what the program may have put there since the import."""
        for step, part in list(sight.parts.items()):
            is_top = sight is self.first
            owners = mentions.assigned.get(step, set())
            is_assigned = name in owners or any(
                origins.main().get(each) is sight.obj for each in owners
            )
            is_global = is_top and step in self.globals_assigned
            if is_assigned or is_global or author(part.obj) is origins.main():
                del sight.parts[step]
            else:
                self._doubt(part, step, mentions)

    @functools.cached_property
    def globals_assigned(self) -> set[str]:
        """The variables that the module's own functions assign."""
        return {
            step.argval
            for top in self._code
            for code in sources.nested(top)
            if _STORE_GLOBAL in code.co_code[::2]
            for step in dis.get_instructions(code)
            if step.opcode == _STORE_GLOBAL
        }

    def makes(self, path: Path) -> bool:
        """Whether what is at this path is the module's own doing, as far as its code shows."""
        return path[0] in self.globals_assigned or (len(path) > 1 and path[0] in self._names_used)

    @functools.cached_property
    def _names_used(self) -> set[str]:
        return {
            name for top in self._code for code in sources.nested(top) for name in code.co_names
        }

    def after_cell(self) -> None:
        """Notices functions that were given new code from an edited file, with no new import."""
        if (code := self._running_code()) == self._code:
            return
        self._code = code
        if (source := sources.on_disk(self.module)).code and not source.is_like(self.source):
            self.source = sources.imported[self.name] = source
            self.number, self.keeps_variables, self.is_read = next(_runs), True, False
            vars(self).pop("packed_start", None)
            # The new code makes these, in a worker too.
            for name, part in Sight(self.module, self.name).parts.items():
                if self.is_definition(part.obj):
                    self.first.parts[name] = part

    def is_definition(self, value: object) -> bool:
        is_code = issubclass(type(value), type | types.FunctionType) or sources.wrapped_by(value)
        return bool(is_code) and getattr(value, "__module__", None) == self.name

    @functools.cached_property
    def packed_start(self) -> bytes:
        """The plain values that the import made. A second one would make another time or folder."""
        small = (each for each in self.first.parts.items() if each[1].size <= MOST_PARTS)
        return pickle.dumps([tuple(e) for name, part in small for e in self._plain(part, (name,))])

    def _plain(self, sight: Sight, path: Path) -> Iterator[Edit]:
        step, obj = path[-1], sight.obj
        if _PER_PROCESS.search(str(step[0] if type(step) is tuple else step)):
            return
        if variables.is_atom(obj):
            if not (type(obj) is str and _DEVICE.fullmatch(obj)):
                yield Edit(path, "set", obj)
            return
        if sight.members is not None and type(obj) is not tuple:
            members = [each.obj for each in sight.members]
            if all(map(variables.is_atom, members)):
                yield Edit(path, "fill", members)
                return
        for step, part in sight.indexed():
            yield from self._plain(part, (*path, step))


known: dict[str, OwnModule] = {}


def refresh() -> None:
    modules = sources.users_modules()
    for name in known.keys() - modules.keys():
        del known[name]
    for name, module in modules.items():
        is_complete = not getattr(vars(module).get("__spec__"), "_initializing", False)
        if is_complete and (name not in known or known[name].is_stale(module)):
            if name in known:
                sources.imported.pop(name, None)
            known[name] = OwnModule(module, was_seen=False)


def _note(module: types.ModuleType) -> None:
    # A thread may change a container meanwhile. The next call then looks for itself.
    with contextlib.suppress(RuntimeError):
        if origins.is_users(vars(module)) and "gpud._worker.entry" not in sys.modules:
            known[module.__name__] = OwnModule(module, was_seen=True)


sources.after_import.append(_note)
sources.install()
