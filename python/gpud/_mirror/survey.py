"""Keeps up to date what this process's modules hold, for all of its workers.

It watches what the user's code names, since a snapshot's comparison with a fresh import is too slow
for a call.
"""

from __future__ import annotations

import abc
import sys
import threading
import types

from gpud._adapters.standard import STANDARD
from gpud._mirror import mentions, own_modules, patch_search
from gpud._mirror.library_state import LibraryState
from gpud._mirror.own_modules import OwnModule
from gpud._mirror.patches import Patch
from gpud._mirror.variables import Edit, Path
from gpud._mirror.watch import Watch
from gpud._system import origins


class _Survey:
    """What this process's modules hold. It looks again only when there is a sign of a change."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.mentions = mentions.Mentions()
        self.patches: dict[tuple[int, str, int], Patch] = {}
        self.libraries: dict[tuple[str, Path], Edit] = {}
        #: Those of them whose changes in a call come back.
        self.settings: set[tuple[str, Path]] = set()
        self.imports: list[str] = []
        #: Goes up with each look.
        self.count = 0
        self._finder = patch_search.Finder()
        self._occasion: tuple[object, ...] = (None, None, None, None)
        self._watch = self._of_libraries = Watch()
        self._registrars: set[str] = set()
        self._virtual: list[Patch] = []
        self._main: list[int] = []
        self._is_written = False

    def note_write(self) -> None:
        """For a call's changes. If the user undoes them, the watch shows nothing."""
        self._is_written = True

    def refresh(self, cell: object, is_thorough: bool) -> None:
        # A search takes milliseconds, so it waits for a new name, module or cell, or for a write
        # to something that the user's code names.
        names = len(origins.main()), abc.get_cache_token()
        occasion = names, len(sys.modules), cell, len(mentions.cells())
        is_new = occasion != self._occasion
        if not (is_new or is_thorough or self._is_written or self._watch.has_changed()):
            return
        self._is_written = False
        known, is_new_cell = own_modules.known, occasion[2:] != self._occasion[2:]
        if occasion[1] != self._occasion[1] or not all(map(_is_listed, known.values())):
            own_modules.refresh()
        if is_new or is_thorough:
            self.mentions.read_main()
        for each in list(known.values()):
            if is_new_cell:
                each.after_cell()
            is_new |= not each.is_read
            each.read(self.mentions)
        before = [each.now for each in known.values()]
        for each in list(known.values()):
            each.doubt(self.mentions)
            each.look()
        is_new |= self._of_libraries.has_changed()
        if is_new or (is_thorough and self._main != _definitions_in_main()):
            self._search_libraries()
        if is_new or is_thorough or before != [each.now for each in known.values()]:
            found = *self._finder.find(), *self._virtual
            self.patches = {(id(p.owner), p.name, id(p.function)): p for p in found}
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
        STANDARD.notice(self.mentions.names)
        state = LibraryState(self.mentions)
        self.libraries, self._registrars = state.found, state.registrars
        self._virtual, self.settings = state.virtual, state.settings
        self._of_libraries, self._main = state.watch, _definitions_in_main()
        for table in self._finder.tables():
            self._of_libraries.add(table, is_large=True)


def _is_listed(own: OwnModule) -> bool:
    return not own.is_stale(sys.modules.get(own.name, sys))


def _definitions_in_main() -> list[int]:
    kinds = type, types.ModuleType, types.FunctionType
    return [id(each) for each in list(origins.main().values()) if issubclass(type(each), kinds)]


survey = _Survey()
