"""Tells one worker of the caller's modules: their code, their variables and their patches."""

from __future__ import annotations

import pickle
import sys
import threading
import types
from typing import Any

from gpud._mirror import mentions, own_modules, patch_search, variables
from gpud._mirror.library_state import LibraryState
from gpud._mirror.own_modules import OwnModule
from gpud._mirror.patches import Patch
from gpud._mirror.variables import Edit, Path, Sight
from gpud._mirror.watch import Watch
from gpud._pickling.pickling import Pickler
from gpud._system import origins
from gpud._system.errors import TransferError

#: An edit's place, its pickle, and whether loading that imports nothing. It is pickled apart, so
#: that a worker can keep it until it imports the module.
Packed = tuple[str, bytes, bool]


class Unsent:
    """Stands in a worker for a value that could not be sent, and raises if it is used."""

    def __init__(self, name: str, why: str) -> None:
        vars(self)["_unsent"] = name, why

    def _refuse(self, *_: object, **__: object) -> Any:
        name, why = vars(self)["_unsent"]
        hint = f"assign it in the worker instead: put `{name} = ...` in the function that you send"
        raise TransferError(f"your value of {name} cannot be sent to the worker: {why}", hint)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_gpud_")):
            raise AttributeError(name)
        self._refuse()

    __call__ = __bool__ = __iter__ = __len__ = __getitem__ = __setitem__ = __setattr__ = _refuse
    __enter__ = __exit__ = __str__ = __contains__ = _refuse


class _Survey:
    """What this process's modules hold. It looks again only when there is a sign of a change."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.mentions = mentions.Mentions()
        self.patches: dict[tuple[int, str, int], Patch] = {}
        self.libraries: dict[tuple[str, Path], Edit] = {}
        self.imports: list[str] = []
        #: Goes up with each look.
        self.count = 0
        self._finder = patch_search.Finder()
        self._occasion: tuple[object, ...] = (None, None, None, None)
        self._watch = self._of_libraries = Watch()
        self._registrars: set[str] = set()
        self._main: list[int] = []

    def refresh(self, cell: object, is_thorough: bool) -> None:
        # A search takes milliseconds, so it waits for a new name, module or cell, or for a write
        # to something that the user's code names.
        occasion = len(origins.main()), len(sys.modules), cell, len(mentions.cells())
        is_new = occasion != self._occasion
        if not (is_new or is_thorough or self._watch.has_changed()):
            return
        known = own_modules.known
        if occasion[1] != self._occasion[1] or not all(map(_is_listed, known.values())):
            own_modules.refresh()
        if is_new or is_thorough:
            self.mentions.read_main()
        for each in list(known.values()):
            if occasion[2:] != self._occasion[2:]:
                each.after_cell()
            is_new |= not each.is_read
            each.read(self.mentions)
        before = [each.now for each in known.values()]
        for each in list(known.values()):
            each.look(self.mentions, is_thorough or is_new)
        is_new |= self._of_libraries.has_changed()
        if is_new or (is_thorough and self._main != _definitions_in_main()):
            self._search_libraries()
        if is_new or is_thorough or before != [each.now for each in known.values()]:
            self.patches = {(id(p.owner), p.name, id(p.function)): p for p in self._finder.find()}
        patched = Watch()
        for patch in self.patches.values():
            if patch.owner is not None:
                patched.add_entries(vars(patch.owner), [patch.name])
        watches = [each.watch for each in known.values() if each.watch]
        # A module may be replaced under its name, which leaves their number as it was.
        patched.add_entries(sys.modules, known)
        self._watch = Watch([self._of_libraries, patched, *watches])
        self.imports = [*self.mentions.unused_imports(), *sorted(self._registrars)]
        self._occasion = occasion
        self.count += 1

    def _search_libraries(self) -> None:
        state = LibraryState(self.mentions)
        self.libraries, self._registrars = state.found, state.registrars
        self._of_libraries, self._main = state.watch, _definitions_in_main()
        for table in self._finder.tables():
            self._of_libraries.add(table, is_large=True)


def _is_listed(own: OwnModule) -> bool:
    return not own.is_stale(sys.modules.get(own.name, sys))


def _definitions_in_main() -> list[int]:
    kinds = type, types.ModuleType, types.FunctionType
    return [id(each) for each in list(origins.main().values()) if issubclass(type(each), kinds)]


survey = _Survey()


class Modules:
    """What one worker has been told."""

    def __init__(self) -> None:
        self._count = 0
        #: By module: the run of its code that the worker has, and the last sight of its variables.
        self._own: dict[str, tuple[int, Sight]] = {}
        self._libraries: dict[tuple[str, Path], Edit] = {}
        self._patches: dict[tuple[int, str, int], Patch] = {}
        #: What the latest call carries, and what goes with the next because that one failed.
        self._latest: list[Patch] = []
        self._again: list[Patch] = []
        self._changes: list[tuple[Any, ...]] = []

    def news(self, cell: object) -> list[Patch]:
        """The changes that involve the notebook's definitions. `changes` then has the others."""
        self._latest, self._again = self._again, []
        with survey.lock:
            try:
                survey.refresh(cell, is_thorough=not self._count)
            except RuntimeError:  # another thread has changed a dict meanwhile
                survey.refresh(cell, is_thorough=True)
            if self._count != survey.count:
                self._count = survey.count
                self._compare()
        return self._latest

    def forget(self) -> None:
        """Makes the next call send the latest patches again, since they did not arrive."""
        self._again = self._latest

    def changes(self) -> list[tuple[Any, ...]]:
        changes, self._changes = self._changes, []
        return changes

    def _compare(self) -> None:
        code, packed = {}, {}
        for own in sorted(own_modules.known.values(), key=lambda each: each.number):
            number, before = self._own.get(own.name, (None, own.first))
            if number != own.number:
                # An attacher's module replaces the worker's code, and leaves its state.
                is_rerun = number is not None and not own.keeps_variables
                code[own.name] = tuple(own.source), own.packed_start, is_rerun
                before = own.first if is_rerun else before
            self._own[own.name] = own.number, own.now
            if own.now is not before:
                edits = [
                    e for e in variables.edits(own.now, before) if not _comes_by_itself(e, own)
                ]
                packed[own.name] = self._pack(own.name, edits, own)
        for module, edit in self._library_edits():
            packed.setdefault(module, []).extend(self._pack(module, [edit]))
        if code or any(packed.values()):
            self._changes.append((code, packed, sys.implementation.cache_tag))
        if (now := survey.patches).keys() != self._patches.keys():
            kept = {key[:2] for key in now}
            gone = [p for key, p in self._patches.items() if key[:2] not in kept]
            self._latest += [Patch("undo", p.owner, p.name, None) for p in gone if _is_undone(p)]
            self._latest += [patch for key, patch in now.items() if key not in self._patches]
        self._patches = now

    def _library_edits(self) -> list[tuple[str, Edit]]:
        now, before, self._libraries = survey.libraries, self._libraries, survey.libraries
        if now is before:
            return []
        found = [
            (key[0], edit)
            for key, edit in now.items()
            if key not in before or not variables.is_same(edit.value, before[key].value)
        ]
        for module, path in before.keys() - now.keys():
            value = variables.look_up(sys.modules.get(module), path)
            if before[module, path].how == "set" and value is not before[module, path].value:
                is_gone = value is variables.ABSENT
                found.append(
                    (module, Edit(path, "delete") if is_gone else Edit(path, "set", value))
                )
        return found

    def _pack(self, module: str, edits: list[Edit], own: OwnModule | None = None) -> list[Packed]:
        packed = []
        for edit in edits:
            name = variables.name_of(module, edit.path)
            place = (
                f"{name}[{edit.value!r}]"
                if edit.how == "add"
                else name + "[:]" * (edit.how == "fill")
            )
            if variables.is_plain(tuple(edit)):
                packed.append((place, pickle.dumps(tuple(edit)), True))
                continue
            pickler = Pickler(in_band=True)
            pickler.keep_devices = True
            try:
                pickled = b"".join(pickler.pickle(tuple(edit)).stream)
            except Exception as error:
                # What a module makes for itself, such as a connection, the worker's makes too.
                if edit.how == "set" and not (own and own.makes(edit.path)):
                    unsent = Unsent(name, str(error))
                    packed += self._pack(module, [edit._replace(value=unsent)])
                continue
            if pickler.handles or any(f.__globals__ is origins.main() for f in pickler.functions):
                self._latest.append(Patch("edit", None, module, edit))
            else:
                packed.append((place, pickled, False))
        return packed


def _comes_by_itself(edit: Edit, own: OwnModule) -> bool:
    """Whether an import, a reload or a patch does the same in the worker."""
    value = edit.value
    if issubclass(type(value), types.ModuleType):
        return bool(variables.attributes(value).get("__name__") == f"{own.name}.{edit.path[-1]}")
    is_member = edit.path[-1] == getattr(value, "__name__", None) if own.is_definition(value) else 0
    return bool(is_member) or (
        type(edit.path[-1]) is str
        and any(p.value is value and p.name == edit.path[-1] for p in survey.patches.values())
    )


def _is_undone(patch: Patch) -> bool:
    return patch.how == "assign" and vars(patch.owner).get(patch.name) is not patch.value
