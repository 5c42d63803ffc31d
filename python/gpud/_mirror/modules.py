"""Tells one worker of the caller's modules: their code, their variables and their patches."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

from gpud._links.client_side import Sharing, overtake
from gpud._mirror import (
    differences,
    holders,
    lazy_models,
    misses,  # noqa: F401 (it sees each new result of a cached function)
    own_modules,
    packed_edits,
    returned,
    sights,
    stamps,
    trained,
    variables,
)
from gpud._mirror.aliases import Aliases
from gpud._mirror.own_modules import OwnModule
from gpud._mirror.packed_edits import Packed
from gpud._mirror.patch_search import author
from gpud._mirror.patches import Patch
from gpud._mirror.relays import Relay
from gpud._mirror.sights import Sight
from gpud._mirror.survey import survey
from gpud._mirror.variables import Edit, Path
from gpud._pickling import functions
from gpud._system import origins
from gpud._system.errors import Error


class Modules:
    """What one worker has been told."""

    def __init__(self, aliases: Aliases) -> None:
        self.aliases, self.copied = aliases, aliases.copied
        self._count = 0
        #: Whether calls beside this worker's have the same random generators.
        self.is_beside = False
        #: What the worker's calls have changed, until `settle`.
        self.inbox: list[returned.Returned] = []
        #: By module: the run of its code that the worker has, and the last sight of its variables.
        self._own: dict[str, tuple[int, Sight]] = {}
        self._unfinished: set[str] = set()
        self._libraries: dict[tuple[str, Path], Edit] = {}
        self._settings: set[tuple[str, Path]] = set()
        self._patches: dict[tuple[int, str, int], Patch] = {}
        #: What the latest call carries, and what goes with the next because that one failed.
        self._latest: list[Patch] = []
        self._again: list[Patch] = []
        self._changes: list[tuple[Any, ...]] = []

    def news(self, cell: object) -> list[Patch]:
        """The changes that involve the notebook's definitions. `changes` then has the others."""
        self._latest, self._again = self._again, []
        if self.aliases.gradients.in_modules:
            self._clear_gradients()
        with survey.lock:
            try:
                survey.refresh(cell, is_thorough=not self._count)
            except RuntimeError:  # another thread has changed a dict meanwhile
                survey.refresh(cell, is_thorough=True)
            if self._count != survey.count:
                self._count = survey.count
                self._compare()
                self.aliases.check()
        if self.copied.functions:
            self.copied.before_call()
        return self._latest

    def forget(self) -> None:
        """Makes the next call send the latest patches again, since they did not arrive."""
        self._again = self._latest

    def mark(self) -> tuple[Any, ...]:
        return dict(self._own), self._libraries, set(self._settings), self._patches

    def rewind(self, mark: tuple[Any, ...]) -> None:
        """Takes it that the worker has been told nothing since `mark`."""
        own, self._libraries, settings, self._patches = mark
        self._own, self._settings, self._count = dict(own), set(settings), -1
        self._latest, self._again, self._changes = [], [], []

    def changes(self) -> list[tuple[Any, ...]]:
        changes, self._changes = self._changes, []
        return changes

    def settle(self, title: str) -> Error | None:
        """Makes the changes that the last call has made. Returns what could not be done."""
        failure, edited = None, set[str]()
        while self.inbox:
            self.copied.imported.update(self.inbox[0].imported)
            overtake({name for name, _ in self.inbox[0].edits})
            with survey.lock:
                self._take_settings(self.inbox[0].libraries)
                taken = self.inbox.pop(0), self._own, self.aliases, self.is_beside, title
                failure = returned.take(*taken) or failure
                edited |= {name for name, _ in taken[0].edits}
        if edited and self.aliases.side.sharing is Sharing.LASTING:
            self._note_outcome(edited)
        if self.aliases.gradients.in_modules:
            trained.hold(self.aliases.gradients)
            for name, optimizer in trained.without_state(self.aliases.gradients):
                self._expose(name, optimizer)
        return (self.copied.after_call() if self.copied.functions else None) or failure

    def _note_outcome(self, names: set[str]) -> None:
        """Where both sides have made changes, undoing the call's would show no difference later."""
        with survey.lock:
            modules = list(filter(None, map(own_modules.known.get, names & self._own.keys())))
            for each in modules:
                each.look()
            if any(self._own[each.name] != (each.number, each.now) for each in modules):
                count = len(self._latest)
                self._compare()
                self._again = self._again + self._latest[count:]

    def _expose(self, name: str, optimizer: object) -> None:
        """The worker counts as told, or a reset before the next call would leave no difference."""
        with survey.lock:
            if (own := own_modules.known.get(name)) is not None:
                own.look()
                is_told = self._own.get(name) == (own.number, own.now)
                trained.expose_resets(optimizer)
                own.look()
                self._own |= {name: (own.number, own.now)} if is_told else {}

    def _clear_gradients(self) -> None:
        packed: dict[str, list[tuple[str, Packed]]] = {}
        for module, edit in trained.take_cleared(self.aliases.gradients):
            packed.setdefault(module, []).extend(self._pack(module, [edit]))
        if packed:
            self._changes.append(({}, packed, sys.implementation.cache_tag))

    def changed_since_the_call(self) -> list[tuple[OwnModule, Edit, object]]:
        """The edits that the worker has yet to be sent, each with any value that it replaces."""
        found = []
        with survey.lock:
            for name, (number, told) in self._own.items():
                if (own := own_modules.known.get(name)) and own.number == number:
                    own.look()
                    for edit in differences.edits(own.now, told):
                        was = told.at(edit.path) if edit.how == "set" else None
                        if edit.how != "sums":
                            found.append((own, edit, was.obj if was else variables.ABSENT))
        return found

    def _compare(self) -> None:
        code: dict[str, tuple[Any, bytes, bool | None]] = {}
        packed = {}
        for name, running in own_modules.unfinished.items():
            if name not in self._unfinished and name not in own_modules.known:
                self._unfinished.add(name)
                code[name] = tuple((own := OwnModule(running, True)).source), own.packed_start, None
        for own in sorted(own_modules.known.values(), key=lambda each: each.number):
            number, before = self._own.get(own.name, (None, own.first))
            if number != own.number:
                # An attacher's module replaces the worker's code, and leaves its state.
                is_rerun = number is not None and not own.keeps_variables
                code[own.name] = tuple(own.source), own.packed_start, is_rerun
                before = own.first if is_rerun else before
            self._own[own.name] = own.number, own.now
            if own.now is not before:
                edits = (
                    _repeatable(own, each)
                    for each in differences.edits(own.now, before)
                    if own.follows(each, survey.mentions) and not self.aliases.is_linked(own, each)
                )
                sent = lazy_models.as_sent(own.name, edits, before, self.aliases.side)
                packed[own.name] = self._pack(own.name, sent, own, before)
            if self.is_beside and own.watch.others:
                packed.setdefault(own.name, []).extend(self._pack(own.name, _seeds(own)))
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
        found += [(name, Edit(path, "follow")) for name, path in survey.settings - self._settings]
        self._settings |= survey.settings
        return found

    def _take_settings(self, edits: Iterable[tuple[str, Edit]]) -> None:
        """As with other settings, those of a call that runs beside others stay in its worker."""
        for module, edit in edits if not self.is_beside else ():
            if module in sys.modules:
                variables.apply(sys.modules[module], edit)
                # The next call compares, also if the old value has been put back by then.
                self._libraries, self._count = self._libraries | {(module, edit.path): edit}, -1

    def _pack(
        self,
        module: str,
        edits: Iterable[Edit],
        own: OwnModule | None = None,
        before: Sight | None = None,
    ) -> list[tuple[str, Packed]]:
        packed, places = [], None
        for edit in edits:
            place = packed_edits.place_of(module, edit)
            if _comes_by_itself(module, edit) or trained.is_placeholder(edit):
                continue
            if variables.is_at_home(module, edit.path, edit.value):
                why = own and own.why_not_by_name(edit, survey.mentions)
                instead = (
                    packed_edits.unsent(module, edit, why) if why else Edit(edit.path, "reset")
                )
                packed.append((place, packed_edits.pack(instead)))
                continue
            if _names_main(edit):
                self._latest.append(Patch("edit", None, module, edit))
                continue
            if variables.is_plain(edit.value):
                packed.append((place, packed_edits.pack(edit)))
                continue
            if places is None:
                places = _places(own, before) if own and before else {}
            if own and edit.how == "set" and (at := own.now.at(edit.path)) and sights.is_stream(at):
                edit = edit._replace(value=Relay(module, edit.path))
            pickler = packed_edits.make_pickler({} if edit.how == "write" else places)
            pickler.keep_devices = True
            try:
                pickled = b"".join(pickler.pickle(edit.value).stream)
            except Exception as error:
                # What a module makes for itself, such as a connection, the worker's makes too.
                if not (own and own.makes(edit.path, survey.mentions)):
                    unsent = packed_edits.unsent(module, edit, error)
                    packed.append((place, packed_edits.pack(unsent)))
                continue
            is_mains = any(f.__globals__ is origins.main() for f in pickler.functions)
            if pickler.handles or is_mains or functions.with_copies(pickler):
                self._latest.append(Patch("edit", None, module, edit))
            else:
                packed.append((place, packed_edits.pack(edit, pickled)))
        return packed


def _repeatable(own: OwnModule, edit: Edit) -> Edit:
    """A worker may make an edit twice, or only the last to each place."""
    if edit.how != "extend":
        return edit
    return Edit(edit.path, "fill", holders.items_of(variables.look_up(own.module, edit.path)))


def _seeds(own: OwnModule) -> Iterator[Edit]:
    for path, sight in own.now.walk():
        if sight.stamp is not None and sight.stamp.is_generator:
            yield Edit(path, "reseed", stamps.next_seed(sight.obj))


def _places(own: OwnModule, before: Sight) -> dict[int, tuple[str, Path]]:
    """What the import has made. An optimiser's state, for one, must hold the worker's weights."""
    kept = {path for path, _ in differences.lasting(own.now, before)}
    lasting = differences.lasting(own.now, own.first)
    return {id(obj): (own.name, path) for path, obj in lasting if path in kept}


def _names_main(edit: Edit) -> bool:
    """Whether its value or one of its keys is a definition of the notebook's."""
    keys = [step[0] for step in edit.path if type(step) is tuple]
    return any(author(each) is origins.main() for each in (edit.value, *keys, *map(type, keys)))


def _comes_by_itself(module: str, edit: Edit) -> bool:
    """Whether an import or a patch does the same in the worker."""
    value, name = edit.value, edit.path[-1]
    if issubclass(type(value), types.ModuleType):
        return bool(variables.attributes(value).get("__name__") == f"{module}.{name}")
    return any(
        p.value is value and p.name == name for p in survey.patches.values() if p.owner is not None
    )


def _is_undone(patch: Patch) -> bool:
    return patch.how == "assign" and vars(patch.owner).get(patch.name) is not patch.value
