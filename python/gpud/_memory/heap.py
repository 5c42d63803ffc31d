"""Walks a worker's objects from its roots, and records who refers to whom.

Objects are numbered as they are found, so a parent's number is below its child's. The first path to
an object becomes its name, so the roots and references that give the best names go first.
"""

from __future__ import annotations

import collections
import gc
import itertools
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from gpud._memory import inspection, storages
from gpud._memory.storages import Torch, loaded
from gpud._runtime import wishes
from gpud._system import origins
from gpud._system.origins import PACKAGE

# What kind of object it is. Plain numbers, since this is the inner loop.
IGNORED, SMALL, BYTES, PLAIN, TENSOR, STORAGE, ARRAY, SCRIPT = range(8)
CLASS, NODE, INDIRECT, FUNCTION, OPTIMIZER, ORIGIN = range(8, 14)
#: Ends the name of an object whose dictionary comes next, so that its keys read as attributes.
NAMESPACE = "\0"
UNREACHED = "<no reference: garbage that awaits gc.collect(), or held by native code>"

_LARGE_BYTES = 256 << 10
_SMALL = {id(each) for each in (str, int, float, complex)}
_CODE = types.CodeType
_EMPTY = (
    *(type(None), bool, range, types.CodeType, weakref.ref, types.WrapperDescriptorType),
    *(types.MethodDescriptorType, types.GetSetDescriptorType, types.MemberDescriptorType),
)
_INDIRECT = (types.MethodType, types.FrameType, types.GeneratorType, types.TracebackType)
_OPTIMIZERS = {"torch.optim.optimizer.Optimizer", "fastai.optimizer._BaseOptimizer"}
#: The walk skips objects of these modules, which refer to everything.
_MACHINERY = (
    "gpud._worker.",
    "gpud._runtime.",
    "gpud._memory.",
    "gpud._remote.operations",
    "gpud._mirror.sent_copies",
    "gpud._snapshot.baseline",
)


@dataclass
class Roots:
    #: The learner's object, if it has one.
    learner: list[object]
    #: The objects that clients have proxies for.
    lent: list[object]
    #: The frames of a call that has failed.
    frames: list[types.FrameType]


#: IPython's variables that lead to all of its history, by paths that nobody would write.
_WAYS_TO_THE_SHELL = ("exit", "quit", "get_ipython")


class TooSlow(Exception):
    pass


class Heap:
    def __init__(
        self, roots: Roots, torch: Torch | None, libraries: bool, seconds: float, weighs: bool
    ) -> None:
        """Without `libraries`, skips libraries' globals, which take nearly all of the time."""
        self.torch, self._weighs = torch, weighs
        self.objects: list[Any] = []
        self.kinds: list[int] = []
        #: The classes of the tensors, by id.
        self.tensor_classes: dict[int, type] = {}
        #: The first to refer to each object, or -1 for a root.
        self.parents: list[int] = []
        self.other_parents: dict[int, list[int]] = collections.defaultdict(list)
        self.root_names: dict[int, str] = {}
        #: The labels of the references that Python's GC does not know, by parent and child.
        self.labels: dict[tuple[int, int], list[str]] = {}
        #: The size of the strings and numbers that each object holds, if it `weighs` them.
        self.small_bytes: dict[int, int] = {}
        #: Each object's number, by id. A module has -1 until it is added as a root.
        self.numbers: dict[int, int] = {}
        #: The numbers of what only libraries hold.
        self.of_libraries = range(0)
        self._kinds: dict[int, int] = {}
        #: By kind, what gives the references that Python's GC does not know.
        self._hidden: dict[int, Callable[[Any], list[tuple[str, object]]]] = {
            ARRAY: storages.held_by_array
        }
        if torch:
            self._hidden[TENSOR], self._hidden[NODE] = torch.held_by_tensor, torch.held_by_node
            self._hidden[SCRIPT] = torch.held_by_script
        self._deadline = time.monotonic() + seconds
        self._now, self._later, self._graphs = (collections.deque[int]() for _ in range(3))
        #: By kind, where a new object waits for its turn.
        self._queues = [self._now if kind < CLASS else self._later for kind in range(ORIGIN)]
        self._queues[NODE] = self._graphs
        self._library_classes: list[type] | None = []
        self._users: set[str] = set()
        self._walk(roots, libraries)
        self._kind_bytes = bytes(self.kinds)

    def of_kind(self, kind: int) -> list[int]:
        """The numbers of the objects of one kind."""
        if kind not in self._kind_bytes:
            return []
        is_of_it = self._kind_bytes.translate(bytes(each == kind for each in range(256)))
        return list(itertools.compress(itertools.count(), is_of_it))

    def _walk(self, roots: Roots, libraries: bool) -> None:
        # List the tensors first, since the walk makes Python objects for tensors that had none.
        tensor = loaded("torch", "Tensor") if libraries and self.torch else None
        alive = [o for o in gc.get_objects() if issubclass(type(o), tensor)] if tensor else []
        namespaces = self._set_modules_aside()
        for each in roots.learner:
            self._add_root(each, "learner")
        self._drain()
        for name in sorted(self._users, key=lambda name: (name != "__main__", name)):
            self._add_module(namespaces[name], name)
        for frame in roots.frames:
            self._add_frame(frame, "")
        for each in roots.lent:
            self._add_origin(f"<proxy of {inspection.name_of(type(each))}>", [("", each)])
        self._add_threads()
        self._drain()
        if libraries:
            start, classes, self._library_classes = len(self.objects), self._library_classes, None
            for name, namespace in namespaces.items():
                self._add_root(namespace, name + NAMESPACE)
            for cls in classes or ():
                self._add_class(cls)
            self._drain()
            self.of_libraries = range(start, len(self.objects))
        # Last, so that what is found from here on is held by graphs alone.
        self._drain(graphs=True)
        self._add_origin(UNREACHED, [("", o) for o in alive if id(o) not in self.numbers])
        self._drain(graphs=True)

    def _set_modules_aside(self) -> dict[str, dict[str, Any]]:
        """Returns the modules' globals. They are roots, so no path may pass through them."""
        namespaces = {}
        for name, module in list(sys.modules.items()):
            if issubclass(type(module), types.ModuleType) and id(module) not in self.numbers:
                namespace = namespaces[name] = inspection.attributes(module)
                self.numbers[id(module)] = self.numbers[id(namespace)] = -1
                if name == "__main__" or origins.is_users(namespace):
                    self._users.add(name)
        return namespaces

    def _add_module(self, namespace: dict[str, Any], name: str) -> None:
        """A variable of the user's makes a better name than `_` or `Out`, so it goes first."""
        number = self.numbers[id(namespace)] = self._add(namespace, PLAIN, -1)
        is_notebook = name == "__main__" and wishes.current is not None
        self.root_names[number] = NAMESPACE if is_notebook else name + NAMESPACE
        own = inspection.visible(namespace).items()
        self._link(number, (value for key, value in own if key not in _WAYS_TO_THE_SHELL))
        self._drain()
        self._link(number, gc.get_referents(namespace))
        self._drain()

    def _add_threads(self) -> None:
        names = {inspection.attributes(t).get("_ident"): t for t in threading.enumerate()}
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        frame: types.FrameType | None
        for ident, frame in frames.items():
            name = inspection.attributes(names.get(ident)).get("_name", ident)
            while frame is not None:
                self._add_frame(frame, f" in thread {name}")
                frame = frame.f_back

    def _add_frame(self, frame: types.FrameType, where: str) -> None:
        if not frame.f_code.co_filename.startswith(PACKAGE):
            held = [(f".{name}", value) for name, value in inspection.variables(frame).items()]
            self._add_origin(f"<{frame.f_code.co_name}(){where}>", held)

    def _add_origin(self, name: str, held: list[tuple[str, object]]) -> None:
        self.root_names[number := self._add(None, ORIGIN, -1)] = name
        self._link_labelled(number, held)

    def _add_root(self, value: object, name: str) -> None:
        if self.numbers.get(id(value), -1) < 0:
            kind = self._kind_of(type(value))
            number = self.numbers[id(value)] = self._add(value, kind, -1)
            self.root_names[number] = name
            if kind > BYTES:
                self._now.append(number)

    def _add_class(self, cls: type) -> None:
        """Makes a class a root. Otherwise each instance would be a path to its attributes."""
        module = inspection.module_of(cls)
        if self._library_classes is None or module in self._users or module not in sys.modules:
            self._add_root(cls, inspection.full_name_of(cls))
        else:
            self.numbers[id(cls)] = -1
            self._library_classes.append(cls)

    def _add(self, value: object, kind: int, parent: int) -> int:
        self.objects.append(value)
        self.kinds.append(kind)
        self.parents.append(parent)
        return len(self.objects) - 1

    def _drain(self, graphs: bool = False) -> None:
        now, later, objects, kinds = self._now, self._later, self.objects, self.kinds
        link, get_referents = self._link, gc.get_referents
        while queue := now or later or (self._graphs if graphs else None):
            number = queue.popleft()
            if not number & 1023 and time.monotonic() > self._deadline:
                raise TooSlow
            value, kind = objects[number], kinds[number]
            held = get_referents(value)
            if kind == PLAIN:
                if type(value) is tuple or type(value) is list:
                    held.reverse()  # `get_referents` gives their last item first
            elif kind == FUNCTION and (cells := value.__closure__):
                held = [each for each in held if each is not cells]
                # Each cell's contents, and nothing for one that is empty.
                held += get_referents(*cells)
            if held:
                link(number, held)
            if kind in self._hidden and (hidden := self._hidden[kind](value)):
                self._link_labelled(number, hidden)

    def _link_labelled(self, parent: int, held: list[tuple[str, object]]) -> None:
        if held:
            self._link(parent, [value for _, value in held])
            for label, value in held:
                if (number := self.numbers.get(id(value), -1)) >= 0:
                    self.labels.setdefault((parent, number), []).append(label)

    def _link(self, parent: int, held: Iterable[Any]) -> None:
        """The innermost loop, which sees over a million references of torch's alone."""
        numbers, known, weighs, small = self.numbers, self._kinds, self._weighs, 0
        for value in held:
            # The commonest cases come first, and need no look-up.
            if (cls := type(value)) is str:
                if weighs:
                    small += value.__sizeof__()
                continue
            if value is None or cls is _CODE:
                continue
            if cls is dict or cls is tuple:
                kind = PLAIN
            else:
                try:
                    kind = known[id(cls)]
                except KeyError:
                    kind = self._kind_of(cls)
                if kind <= BYTES and (kind != BYTES or len(value) < _LARGE_BYTES):
                    if weighs and kind != IGNORED:
                        small += value.__sizeof__()
                    continue
            if (number := numbers.get(key := id(value))) is not None:
                if number >= 0 and (first := self.parents[number]) >= 0 and first != parent:
                    self.other_parents[number].append(parent)
            elif kind == CLASS:
                self._add_class(value)
            else:
                # As `_add` does, without the call.
                number = numbers[key] = len(self.objects)
                self.objects.append(value)
                self.kinds.append(kind)
                self.parents.append(parent)
                self._queues[kind].append(number)
        if small > 256:
            self.small_bytes[parent] = small

    def _kind_of(self, cls: type) -> int:
        kind = self._kinds[id(cls)] = classify(cls)
        if kind == TENSOR:
            self.tensor_classes[id(cls)] = cls
        return kind


def classify(cls: type) -> int:
    if id(cls) in _SMALL:
        return SMALL
    if cls is bytes or cls is bytearray:
        return BYTES
    if issubclass(cls, _EMPTY) or inspection.module_of(cls).startswith(_MACHINERY):
        return IGNORED
    for base, kind in (
        (type, CLASS),
        (types.FunctionType, FUNCTION),
        (_INDIRECT, INDIRECT),
        (loaded("torch", "Tensor"), TENSOR),
        (loaded("torch", "UntypedStorage"), STORAGE),
        (loaded("torch", "ScriptModule"), SCRIPT),
        (loaded("numpy", "ndarray"), ARRAY),
    ):
        if base is not None and issubclass(cls, base):
            return kind
    for base in inspection.bases(cls):
        if inspection.full_name_of(base) in _OPTIMIZERS:
            return OPTIMIZER
        if type(inspection.members(base).get("next_functions")) is types.GetSetDescriptorType:
            return NODE
    return PLAIN
