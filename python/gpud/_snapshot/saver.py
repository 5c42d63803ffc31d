"""Finds everything that one snapshot holds, and writes it."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
import types
from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

from gpud import _adapters
from gpud._adapters import Recipe
from gpud._pickling import anatomy, diagnosis, weak
from gpud._pickling.state import state
from gpud._pickling.way import Optional
from gpud._remote import views
from gpud._runtime import cleanup
from gpud._snapshot import (
    archive,
    bare_descriptors,
    libraries,
    namespace,
    paths,
    pickler,
    placement,
    regions,
    sets,
)
from gpud._snapshot.archive import Form, Piece
from gpud._snapshot.changes import Change, Changes, apply
from gpud._snapshot.graph import Graph, Node, Step
from gpud._snapshot.outline import ABSENT, name_of
from gpud._snapshot.plain import Plain
from gpud._snapshot.regions import Span
from gpud._snapshot.ways import Ways
from gpud._system import origins, overhead
from gpud._system.datagrams import Fd
from gpud._system.errors import DaemonError
from gpud._system.out_of_memory import is_out_of_memory


class Written(NamedTuple):
    memfd: Fd
    steps: list[Step]


def _is_fatal(error: Exception) -> bool:
    """Whether it ends the parking, and says nothing about the object that was being saved."""
    return is_out_of_memory(error) or (type(error) is DaemonError and error.reason == "in use")


class Saver:
    def __init__(
        self,
        contents: dict[str, Any],
        changes: Changes,
        missing: Container[str],
        check: Callable[[], None],
        form: Form,
    ) -> None:
        self._contents, self._changes, self._check = contents, changes, check
        self.ways = Ways(changes, missing, form)
        self._plain = Plain(self.ways.found_again, self.ways.is_record)
        self.graph = Graph(self.ways.of, self.ways.found_again, self._plain, check, _is_fatal)
        self._recipes = [(each, _recipe(each)) for each in changes.found]
        self.reached: dict[int, Node] = {}
        #: By id, the texts whose ids are kept. They never have nodes.
        self._texts: dict[int, Any] = {}

    def explore(self) -> Node:
        """The root, for the ways that are left. Raises if a part that is needed has none."""
        # A library's settings may decide how its objects load.
        first = _recalled(()), self._carried(lambda subject: subject is None), self._contents
        self.reached = self.graph.reached(self._needed(first))
        waiting = weak.finalizers()
        # Plain data has no nodes, but a finaliser or a table may know a part of it by its id.
        kept = {address for _, address in self.graph.addresses}
        ids = {*waiting, *kept} - self.reached.keys()
        # An id may also be all that the learner has of a library's class or object.
        imported = [self._changes.pairs[each].obj for each in kept & self._changes.pairs.keys()]
        plain = self._plain.find(ids)
        self._texts = {id(each): each for each in plain if type(each) in anatomy.ATOMS}
        known = [self.graph.explore(e).obj for e in (*plain, *imported) if id(e) not in self._texts]
        self.reached |= self.graph.reached(self._needed(known))
        finalizers = [
            Optional(each)
            for target, found in waiting.items()
            if target in self.reached and target not in self.ways.found_again
            for each in found
        ]
        second = first, known, self._carried(self.reached.__contains__), finalizers
        self.reached = self.graph.reached(self._needed(second))
        root = self._needed((self._shared(), second, self._contents, self._trailer()))
        self.reached = self.graph.reached(root)
        return root

    def _carried(self, is_wanted: Callable[[Any], bool]) -> list[Any]:
        """The changes to modules. Those of a library are left out if they cannot be saved."""
        wanted = [each for each in self._recipes if is_wanted(each[0].subject)]
        lost = {id(c.owner.obj) for c, recipe in wanted if self.graph.explore(recipe).is_lost}
        return [
            recipe if self._is_needed(change, recipe) else Optional(recipe)
            for change, recipe in wanted
            # Beside something that is left out, a flag that is set may say that it is there.
            if change.is_users or change.value is not True or id(change.owner.obj) not in lost
        ]

    def _is_needed(self, change: Change, recipe: Recipe) -> bool:
        return change.is_needed([each.obj for each in self.graph.explore(recipe).cause()])

    def _trailer(self) -> dict[str, Any]:
        """What can be known only once the rest has been found."""
        made = {
            key: node.obj
            for key, node in self.reached.items()
            if node.way and node.way.make and key not in self.ways.found_again
        }
        code = {k: v for k, v in made.items() if issubclass(type(v), type | types.FunctionType)}
        names = {name: each for name, each in namespace.variables().items() if id(each) in code}
        attributes = ((each, anatomy.dictionary(each)) for k, each in made.items() if k not in code)
        cleanup.note_saved(made.values())
        saved = {*made, *(id(each.owner) for each in self.storages().values())}
        torch_state = None
        if "torch" in sys.modules:
            from gpud._snapshot import torch_objects

            torch_state = torch_objects.read_state(made.values())
        return {
            "sets": [(each, *layout) for each in self._sets() if (layout := sets.layout(each))],
            "recalled": _recalled(made.values()),
            "definitions": {"names": names, **state.save_definitions(made)},
            "placed": [
                (each, named)
                for each, own in attributes
                if own is not None and (named := placement.named_in(own))
            ],
            "placed_globals": placement.named_in(origins.main()),
            "torch": torch_state,
            "views": None if self.ways.held.form.file is not None else views.remember(saved),
        }

    def _sets(self) -> list[Any]:
        found = {
            k: n.obj for k, n in self.reached.items() if issubclass(type(n.obj), set | frozenset)
        }
        # One that has a node, but is not reached, cannot be saved or is not needed.
        found |= {k: each for k, each in self._plain.sets.items() if k not in self.graph.nodes}
        return [each for k, each in found.items() if k not in self.ways.found_again]

    def _needed(self, value: object) -> Node:
        if (node := self.graph.explore(value)).is_lost:
            chain = node.cause()
            raise DaemonError(
                f"{self._path([each.obj for each in chain])} cannot be saved: {chain[-1].error}",
                "the learner is as it was; delete that part, or leave it out in a __getstate__",
                "not picklable",
            )
        return node

    def _path(self, chain: list[Any]) -> str:
        """Names the last of these objects, each of which holds the next."""
        places = {id(each): at for at, each in enumerate(chain)}
        found = [each for each in self._named() if id(each[1]) in places]
        if not found:
            classes = (e if issubclass(type(e), type) else type(e) for e in chain)
            names = [name_of(each) for each in classes if each.__module__ != "builtins"]
            return f"a part of the learner ({' > '.join(dict.fromkeys(names)) or 'plain data'})"
        path, obj = min(found, key=lambda each: places[id(each[1])])
        while True:
            deeper = []
            with contextlib.suppress(Exception):
                for each in diagnosis.members(path, obj):
                    if places.get(id(each[1]), -1) > places[id(obj)]:
                        deeper.append(each)
            if not deeper:
                return path
            path, obj = max(deeper, key=lambda each: places[id(each[1])])

    def _named(self) -> Iterator[tuple[str, Any]]:
        contents = self._contents
        yield from (("learner", each) for each in contents["root"])
        yield from contents["variables"].items()
        for module in contents["modules"]:
            yield from ((f"{module.__name__}.{k}", v) for k, v in vars(module).items())
        for _, described in contents["callers"]:
            for value in described["objects"].values():
                yield f"<your proxy of a {type(value).__name__}>", value
        for _, owner, name, value in contents["patches"]:
            yield f"{owner.__name__}.{name}", value
        yield from ((f"<the open {type(f).__name__}>", f) for f in contents["unfinished"])
        yield from (("<an atexit hook>", each) for each in contents["exit_hooks"])
        yield from ((f"<the settings of {n}>", each) for n, each in contents["settings"].items())
        if contents.get("notebook"):
            yield "<a hook, a magic or a widget of IPython's>", contents["notebook"]
        for change in self._changes.found:
            path = *paths.path_of(change.owner), (change.name,)
            yield paths.name_of_path(path), change.value

    def storages(self) -> dict[object, Span]:
        return {key: span for key, span in self.ways.storages.items() if id(span) in self.reached}

    def _shared(self) -> list[Span]:
        if not (stored := self.storages()):
            return []
        from gpud._snapshot import storages

        return storages.in_shared_memory(stored.values())

    def write(self, root: Node, surroundings: dict[str, Any]) -> Written:
        nodes = self.reached
        kept = {number for node, number in self.graph.addresses if id(node.obj) in nodes}
        by_id = {number: nodes[number].obj for number in kept & nodes.keys()} | self._texts
        parts, steps = pickler.dump(root, nodes, self.ways.found_again, by_id, self._check)
        places = {}
        if stored := self.storages():
            from gpud._snapshot import storages

            places = storages.places(stored, self.ways.on_host)
        objects = [node.obj for node in nodes.values()]
        held = self.ways.held
        index, pieces = regions.lay_out((each for each in objects if type(each) is Span), held)
        index["files"] = held.describe(pieces)
        has_code = any(type(each) is types.CodeType for each in objects)
        index |= {
            "surroundings": surroundings,
            "descriptors": bare_descriptors.find() + self.ways.held.descriptors,
            "storages": places,
            "shared": {each.number for each in self._shared()},
            "host_bytes": overhead.charged_bytes,
            "first_buffer": len(pieces),
            "bytecode": importlib.util.MAGIC_NUMBER if has_code else None,
            "python": sys.version.split()[0],
        }
        pieces += [Piece(len(buffer), [buffer]) for buffer in parts.buffers]
        pieces.append(Piece(sum(map(len, parts.stream)), parts.stream))
        facts = held.form.facts and held.form.facts | libraries.describe(objects)
        return Written(archive.write(facts or {}, index, pieces, held.form, self._check), steps)


def _recipe(change: Change) -> Recipe:
    owner = Recipe(paths.find_owner, (paths.path_of(change.owner),))
    value = () if change.value is ABSENT else (change.value,)
    return Recipe(apply, (owner, change.name, change.key, *value))


def _recalled(saved: Iterable[Any]) -> list[Recipe]:
    found = ((type(each).__module__, each.remember(saved)) for each in _adapters.active())
    return [Recipe(_recall, each) for each in found if each[1]]


def _recall(adapter: str, remembered: Any) -> None:
    importlib.import_module(adapter).ADAPTER.recall(remembered)
