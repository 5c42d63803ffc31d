"""Follows each of the user's modules: its code, and what has become of its variables."""

from __future__ import annotations

import contextlib
import dis
import functools
import itertools
import marshal
import pickle
import sys
import types
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from typing import Any

from gpud._mirror import cached, differences, first_answers, variables
from gpud._mirror.mentions import Mentions
from gpud._mirror.patch_search import author
from gpud._mirror.sights import Look, Sight
from gpud._mirror.variables import Edit, Path
from gpud._mirror.watch import Watch
from gpud._system import origins, sources

_STORE_GLOBAL = dis.opmap["STORE_GLOBAL"]
#: Longer values are data, which an import makes alike each time.
_LONGEST = 1000
_runs = itertools.count()


class OwnModule:
    """One run of a module's code. A reload makes another."""

    def __init__(
        self, module: types.ModuleType, was_seen: bool, skips_models: bool = False
    ) -> None:
        """If its import `was_seen`, that has just ended."""
        self._skips_models = skips_models
        self.module, self.name, self.number = module, module.__name__, next(_runs)
        self.source = sources.of(module)
        #: Whether only its definitions were replaced, as IPython 9's `%autoreload` does.
        self.keeps_variables = False
        self.is_read, self._was_seen = False, was_seen
        self._looks: dict[str, Look] = {}
        self.watch = Watch()
        self.first = self.now = self._see()
        self._is_doubtful = not was_seen
        self._spec = vars(module).get("__spec__")
        self._code = self._running_code()

    def _running_code(self) -> list[types.CodeType]:
        return [each.__code__ for each in sources.functions(self.module)]

    def is_stale(self, module: types.ModuleType) -> bool:
        """Whether a loader that gpud does not see has run it again."""
        is_seen = isinstance(vars(module).get("__loader__"), SourceFileLoader)
        return module is not self.module or (not is_seen and self._has_another_spec())

    def _has_another_spec(self) -> bool:
        return vars(self.module).get("__spec__") is not self._spec

    def why_not_by_name(self, edit: Edit, mentions: Mentions) -> str | None:
        """For a definition that is in its own place: why a worker's is not the same, if so."""
        sight = self.first.at(edit.path)
        if sight is not None and sight.obj is edit.value:
            return None
        if self._has_another_spec():
            return f"a reload of {self.source.file} failed part of the way"
        is_wrapper = bool(sources.wrapped_by(edit.value)) and sight is not None
        if is_wrapper and edit.path[-1] in mentions.assigned_by_main:
            return "it has the name of the definition that it replaces"
        return None

    def read(self, mentions: Mentions) -> None:
        if not self.is_read and self.source.code is not None:
            mentions.read(marshal.loads(self.source.code))
        self.is_read = True

    def doubt(self, mentions: Mentions) -> None:
        """If the import was not seen, takes out of the first sight what came after it."""
        if self._is_doubtful:
            self._looks, self._is_doubtful = {}, False
            self.now = self._see()
            self._doubt(self.first, self.name.rpartition(".")[2], mentions)

    def look(self) -> None:
        """Brings `now` up to date."""
        if self.watch.has_changed() and next(differences.edits(now := self._see(), self.now), None):
            self.now = now

    def _see(self) -> Sight:
        sight, before, self._looks, top = Sight(self.module), self._looks, {}, Watch()
        top.add(vars(self.module))
        for name, value in list(vars(self.module).items()):
            if not variables.is_public(name):
                continue
            if self.is_librarys(name, value):
                sight.parts[name] = Sight(value)
                continue
            look = before.get(name)
            if look is None or look.sight.obj is not value or look.watch.has_changed():
                look = Look(value, self.name, self._skips_models)
            self._looks[name], sight.parts[name] = look, look.sight
        self.watch = Watch([top, *(each.watch for each in self._looks.values())])
        return sight

    def is_librarys(self, name: str, value: object) -> bool:
        """Whether it was imported from a library, as `rcParams` is."""
        return any(each.get(name) is value for each in self._libraries)

    @functools.cached_property
    def _libraries(self) -> list[dict[str, Any]]:
        names = marshal.loads(self.source.code).co_names if self.source.code else ()
        found = (variables.attributes(sys.modules[name]) for name in names if name in sys.modules)
        return [each for each in found if not origins.is_users(each)]

    def _doubt(self, sight: Sight, name: object, mentions: Mentions) -> None:
        """Takes out of the first sight what the program may have put there since the import."""
        for step, part in list(sight.parts.items()):
            key = step[0] if type(step) is tuple else step
            owners = mentions.assigned.get(key, set())
            is_assigned = name in owners or any(origins.main().get(o) is sight.obj for o in owners)
            is_global = sight is self.first and key in self.globals_assigned
            if is_assigned or is_global or author(part.obj) is origins.main():
                del sight.parts[step]
            elif part.members and any(author(m.obj) is origins.main() for m in part.members):
                part.members = []
            elif not part.is_librarys:
                self._doubt(part, key, mentions)

    @functools.cached_property
    def assigned_together(self) -> list[set[str]]:
        """For each of the module's own functions, the variables that it assigns."""
        return [
            {step.argval for step in dis.get_instructions(code) if step.opcode == _STORE_GLOBAL}
            for top in self._code
            for code in sources.nested(top)
            if _STORE_GLOBAL in code.co_code[::2]
        ]

    @functools.cached_property
    def globals_assigned(self) -> set[str]:
        return set().union(*self.assigned_together)

    def uses(self, name: str) -> bool:
        """Whether one of its functions names this variable."""
        return any(name in code.co_names for top in self._code for code in sources.nested(top))

    def makes(self, path: Path, mentions: Mentions) -> bool:
        """Whether what is at this path is the module's own doing, as far as the code shows."""
        key = path[-1][0] if type(path[-1]) is tuple else path[-1]
        is_inside = len(path) > 1 or type(vars(self.module).get(key)) in (dict, list, set)
        return key not in mentions.assigned_by_main and (is_inside or key in self.globals_assigned)

    def follows(self, edit: Edit, mentions: Mentions) -> bool:
        """What a library does to an object with a connection is about that connection."""
        setting = self.now.setting_in(edit.path)
        return setting is None or setting in mentions.written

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
            self.now = self._see()
            for name, part in self.now.parts.items():
                if self.is_definition(part.obj):
                    self.first.parts[name] = part

    def is_definition(self, value: object) -> bool:
        is_code = issubclass(type(value), type | types.FunctionType) or sources.wrapped_by(value)
        return bool(is_code) and getattr(value, "__module__", None) == self.name

    @functools.cached_property
    def packed_start(self) -> bytes:
        """The first values, as edits. A second import would make another time, seed or folder."""
        packed: list[tuple[Path, str, bytes]] = []
        for name, part in self.first.parts.items():
            for edit in self._start(part, (name,)):
                # Apart, since loading a definition imports its module.
                with contextlib.suppress(Exception):
                    # A key may be something that has no pickle.
                    pickle.dumps(edit.path)
                    packed.append((edit.path, edit.how, pickle.dumps(edit.value)))
        if (answers := first_answers.of(self.name)) is not None:
            packed.append(((), "answers", pickle.dumps(list(map(tuple, answers)))))
        return pickle.dumps(packed)

    def _start(self, sight: Sight, path: Path) -> Iterator[Edit]:
        step, obj = path[-1], sight.obj
        is_item = type(step) is tuple
        if sight.history and (news := sight.history.news_since(None)):
            yield Edit(path, "sums", news)
        if variables.is_per_process(step, obj):
            return
        if sight.is_librarys or cached.is_followed(obj):
            if not (self._was_seen or sight.is_foreign):
                # The program may have changed it before gpud could see that.
                yield Edit(path, "compare")
            return
        if sight.members is not None and type(obj) is not tuple:
            members = [each.obj for each in sight.members]
            if all(map(self._is_value, members)):
                yield Edit(path, "fill", members)
                return
        elif sight.large or (type(obj) in (str, bytes, tuple) and len(obj) > _LONGEST):
            return
        elif variables.is_atom(obj) or (is_item and self._is_value(obj)):
            yield Edit(path, "set", obj)
            return
        elif is_item and not self._was_seen and type(obj) is dict:
            yield Edit(path, "set", {})
        for step, part in sight.indexed():
            yield from self._start(part, (*path, step))

    def _is_value(self, obj: object) -> bool:
        """If the import was not seen, another module may have registered a definition since."""
        is_registered = not self._was_seen and (author(obj) or origins.main()) is not origins.main()
        return is_registered or variables.is_atom(obj)


known: dict[str, OwnModule] = {}
#: The modules whose first import has not ended. One that makes a learner may be imported by it.
unfinished: dict[str, types.ModuleType] = {}


def refresh() -> None:
    modules = sources.users_modules()
    for name in known.keys() - modules.keys():
        del known[name]
    unfinished.clear()
    for name, module in modules.items():
        is_complete = not getattr(vars(module).get("__spec__"), "_initializing", False)
        if is_complete and (name not in known or known[name].is_stale(module)):
            if name in known:
                sources.imported.pop(name, None)
            known[name] = OwnModule(module, was_seen=False)
        elif name not in known:
            unfinished[name] = module


def _note(module: types.ModuleType) -> None:
    # A thread may change a container meanwhile. The next call then looks for itself.
    with contextlib.suppress(RuntimeError):
        if origins.is_users(vars(module)) and "gpud._worker.entry" not in sys.modules:
            known[module.__name__] = OwnModule(module, was_seen=True)


sources.after_import.append(_note)
sources.install()
if "gpud._worker.entry" not in sys.modules:
    sources.around_import = first_answers.recording
    first_answers.record_importers()
    # What the program changes from now on shows against this first sight.
    with contextlib.suppress(RuntimeError):
        refresh()
