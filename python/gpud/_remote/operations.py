"""Performs each kind of call that a proxy can make, and pickles its result."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Container
from typing import Any

from gpud._pickling import diagnosis
from gpud._pickling.pickling import Pickler, pack_plain
from gpud._remote import twins
from gpud._remote.objects import Objects
from gpud._remote.protocols import Marker, is_factory, not_a_factory
from gpud._system.errors import InvalidRequest
from gpud._wire.payload import Payload

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_UNSENDABLE = "return only the parts that you need, or remove that part first"


class _Root:
    """Pickles as a reference to the learner's object, even if that is a list or a number."""

    def __init__(self, reference: Any) -> None:
        self._reference = reference

    def __reduce__(self) -> Any:
        return self._reference


class Operations:
    """One caller's calls. The caller names a method that returns a payload.

    The caller is a client, or for `gpud.ref` a worker. `peer` is what its proxies here belong to.
    """

    def __init__(self, root: list[object], peer: object) -> None:
        self._root = root
        self._peer = weakref.ref(peer)
        self.objects = Objects(root)
        #: The caller's token, if it is a client.
        self.home: bytes | None = None
        #: Has a pickler refer to the caller's own objects, in place of this process's copies.
        self.refer_back: Callable[[Pickler], None] = lambda _: None
        #: By id, the caller's objects of which this process has copies, and how to refer to one.
        self.linked: tuple[Container[int], Callable[[object], int | None]] = (), lambda _: None
        #: Gives what to pickle for a value that moves to the caller.
        self.moving: Callable[[object], object] = lambda value: value
        #: Handles in the last result, kept until the client has had time to open them.
        self._handles: list[object] = []

    def create(self, model: Any, args: Arguments, kwargs: Keywords) -> Payload:
        if is_factory(model):
            model = model(*args, **kwargs)
            if model is None:
                raise InvalidRequest(
                    "the learner's factory returned None",
                    "return the object to keep, or use @gpud.isolated to run a function once",
                )
        elif args or kwargs:
            raise not_a_factory(model)
        self._root[:] = [model]
        return self.root()

    def root(self) -> Payload:
        if not self._root:
            raise InvalidRequest("this learner holds no Python object", "use it through the CLI")
        return Pickler().pickle(_Root(self.objects.reference(self._root[0]))).pack()

    def run(self, function: Callable[..., object], args: Arguments, kwargs: Keywords) -> Payload:
        # Held until the worker ends: its finalisers may remove what the caller needs to load it.
        self.objects.hold([result := function(*args, **kwargs)])

        def make_pickler() -> Pickler:
            pickler = self.pickler()
            pickler.after_move = []
            self.refer_back(pickler)
            return pickler

        pickler = self._pickle(result, "result", make_pickler, self.moving(result))
        payload = pickler.parts.pack()
        for give_up in pickler.after_move or ():
            give_up()
        return payload

    def apply(self, key: int, function: Any, args: Arguments, kwargs: Keywords) -> Payload:
        return self._export(function(self.objects.get(key), *args, **kwargs))

    def method(self, key: int, name: str, args: Arguments, kwargs: Keywords) -> Payload:
        # No variable holds the result, which would look as if the learner did.
        method = getattr(self.objects.get(key), name)
        return self._export(method(*args, **kwargs), copy_records=name != "__getitem__")

    def attribute(self, key: int, name: str) -> Payload:
        owner = self.objects.get(key)
        value = getattr(owner, name)
        is_method = inspect.ismethod(value) or inspect.isbuiltin(value)
        if is_method and inspect.isroutine(getattr(type(owner), name, None)):
            value = Marker.METHOD
        # Records, such as settings, stay behind a proxy, so that the caller's writes reach them.
        return self._export(value, copy_records=False)

    def ask(self, function: Callable[..., object], *args: Any) -> Payload:
        """Runs one of gpud's own functions in a client, for its worker."""
        return self._pickle(function(*args), "answer").parts.pack()

    def fetch(self, key: int) -> Payload:
        value = self.objects.get(key)
        return self._pickle(value, type(value).__name__).parts.pack()

    def share(self, key: int) -> Payload:
        value = self.objects.get(key)
        return self._pickle(value, type(value).__name__, Pickler).parts.write_memfd()

    def export(self, result: object) -> Payload:
        """A submitted call's result, which has copies even of the caller's own objects."""
        linked, self.linked = self.linked, ((), lambda _: None)
        try:
            return self._export(result)
        finally:
            self.linked = linked

    def _export(self, result: object, copy_records: bool = True) -> Payload:
        # Containers skip the fast path, since the caller may have a proxy for this one.
        if type(result) not in (tuple, list, dict) and (plain := self._pack_plain(result)):
            self._handles = []
            return plain
        data: list[object] = []
        containers: list[object] = []
        (linked, number_of), numbers = self.linked, {}

        def is_callers(value: object) -> bool:
            if id(value) in linked and (number := number_of(value)) is not None:
                numbers[id(value)] = number
            return id(value) in numbers

        # What is read through an attribute or an item is followed in another way.
        check = is_callers if copy_records and linked else None
        staying = self.objects.staying(result, copy_records, data, check, containers)
        sent: dict[int, object] = {}

        def refer(value: object) -> Any:
            sent[id(value)] = value
            return self.objects.reference(value)

        def make_pickler() -> Pickler:
            pickler = self.pickler()
            pickler.referenced, pickler.refer = staying, refer
            # The caller may pass an id back, as the name of something that stays here.
            pickler.translates_ids = False
            if numbers:
                pickler.persistent_id = lambda each: numbers.get(id(each))  # type: ignore[method-assign]
            return pickler

        around = self.objects.views.around(result, data, containers) if self.home else result
        payload = self._pickle(result, "result", make_pickler, around).parts.pack()
        self.objects.hold(sent.values())
        return payload

    def _pack_plain(self, result: object) -> bytes | None:
        if plain := pack_plain(result):
            return plain
        is_copied = self.home and not (id(result) in self.linked[0] or self.objects.holds(result))
        return self.objects.views.pack_plain(result) if is_copied else None

    def _pickle(
        self,
        value: object,
        name: str,
        make: Callable[[], Pickler] | None = None,
        around: object = None,
    ) -> Pickler:
        make = make or self.pickler
        whole = value if around is None else around
        pickler = diagnosis.pickle_or_explain(whole, make, lambda: [(name, value)], _UNSENDABLE)
        self._handles = pickler.handles
        return pickler

    def pickler(self) -> Pickler:
        pickler = Pickler()
        pickler.destination, pickler.home = self._peer(), self.home
        pickler.twin = twins.reduce
        return pickler
