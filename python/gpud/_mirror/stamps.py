"""Notices, compares and overwrites what shows in no attribute: arrays, tables and generators."""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import itertools
import pickle
import types
import weakref
import zlib
from typing import Any

from gpud import _adapters
from gpud._adapters import data
from gpud._links import changes, generators, kinds
from gpud._links.digests import digest
from gpud._links.link import DATA, MISSING, Link
from gpud._pickling import anatomy, standard
from gpud._system import memory

_MOST_SOURCES = 100
#: By the id of its object, the latest stamp. So two sights of an unchanged object have the same.
_latest: weakref.WeakValueDictionary[int, Stamp] = weakref.WeakValueDictionary()


class Stamp:
    """An object's content at one time. It keeps the object alive only if it must."""

    def __init__(self, obj: Any) -> None:
        self.find: Any = weakref.ref(obj) if type(obj).__weakrefoffset__ else lambda: obj
        self.is_generator = is_generator(obj)
        #: `content` is None if the object cannot be pickled.
        self.content, self.fields = self._read(obj)

    def _read(self, obj: Any) -> tuple[object, dict[str, Any]]:
        if (array := kinds.of(type(obj)).array) is None:
            return digest(obj, {}), {}
        followed = {name: _follow(array, name, each) for name, each in array.fields(obj).items()}
        return digest(obj, {}) if (found := array.stamp(obj)) is None else found, followed

    def has_changed(self) -> bool:
        return (obj := self.find()) is None or self._read(obj) != (self.content, self.fields)

    @functools.cached_property
    def fingerprint(self) -> tuple[str, int] | None:
        """The type of its elements and a checksum, alike in any process and on any device."""
        obj = self.find()
        kind = kinds.of(type(obj))
        with contextlib.suppress(Exception):
            if kind.array is not None and hasattr(obj, "detach"):
                dense = obj.detach().cpu().contiguous()
                held = memory.view(dense.data_ptr(), dense.nbytes, dense)
                return str(obj.dtype), zlib.crc32(held, checksum(tuple(obj.shape)))
            if kind.array is not None or kind.is_sealed or self.is_generator:
                state = obj.get_state().tolist() if hasattr(obj, "manual_seed") else obj
                return "", checksum(state)
        return None


class _Table(Stamp):
    """pandas can tell without reading the cells, if it copies on write."""

    def _read(self, obj: Any) -> tuple[object, dict[str, Any]]:
        return _adapters.for_type(type(obj)).snapshot(obj), {}  # type: ignore[union-attr]

    def has_changed(self) -> bool:
        adapter: Any = _adapters.for_type(type(obj := self.find()))
        return obj is None or adapter.edit_since(obj, self.content) is not None


class Training(Stamp):
    """Shows the first writes to a model's weights. It does not read them."""

    def __init__(self, obj: Any) -> None:
        self._weights = list(obj.parameters()) if hasattr(obj, "parameters") else []
        super().__init__(obj)

    def _read(self, obj: Any) -> tuple[object, dict[str, Any]]:
        weights = [obj] if kinds.of(type(obj)).array else self._weights
        arrays = ((each, kinds.of(type(each)).array) for each in weights)
        return [_writes(array, each) for each, array in arrays if array], {}

    def stop(self) -> None:
        self._weights, self.content = [], []


def _writes(array: Any, weight: Any) -> tuple[object, ...]:
    grad = weight.grad if getattr(weight, "is_leaf", False) else None
    writes = array.outline(weight)[0], None if grad is None else array.outline(grad)[0]
    return *writes, array.hook_ids(weight)


def _follow(array: Any, name: str, value: Any) -> object:
    """What differs once a field does."""
    if array.is_hooks(name):
        return list(value)
    if name == "grad" and value is not None:
        return [array.stamp(value) or digest(value, {})]
    # No edit is made inside an array's attribute, so one that has changed is sent whole.
    return value if type(value) in anatomy.ATOMS else [id(value), digest([value], {})]


def changed_fields(obj: Any, now: Stamp, before: Stamp) -> dict[str, Any]:
    array = kinds.of(type(obj)).array
    own = {} if array is None else array.fields(obj)
    removed = {name: MISSING for name in before.fields if name not in now.fields}
    return removed | {
        name: own[name]
        for name, each in now.fields.items()
        if name in own and each != before.fields.get(name, MISSING)
    }


def of(obj: Any, cls: type[Stamp] = Stamp) -> Stamp | None:
    """None if nothing shows its content, or if the processes have the same memory anyway."""
    # This runs inside the user's imports, which no odd object must break.
    with contextlib.suppress(Exception):
        kind = kinds.of(type(obj))
        if kind.is_sealed and hasattr(obj, "iloc") and data.copies_on_write():
            cls = _Table
        found = _latest.get(id(obj))
        if type(found) is cls and found.find() is obj and not found.has_changed():
            return found
        if not _is_stream(obj) and (kind.array is None or kind.array.is_followed(obj)):
            found = cls(obj)
            # A pickle that is never the same twice says nothing of the object.
            if found.content is not None and (kind.array or not found.has_changed()):
                _latest[id(obj)] = found
                return found
    return None


def _is_stream(obj: Any) -> bool:
    """Whether it is a generator or a file, or an iterator over one."""
    pending = [obj]
    for each in itertools.islice(pending, _MOST_SOURCES):
        if type(each) is types.GeneratorType or standard.is_file(each):
            return True
        if hasattr(type(each), "__next__") or (type(each) is tuple and each is not obj):
            pending += gc.get_referents(each)
    return False


class _Summer(io.RawIOBase):
    total = 0

    def write(self, part: Any) -> int:
        self.total = zlib.crc32(
            part.raw() if type(part) is pickle.PickleBuffer else part, self.total
        )
        return 0


def checksum(value: object) -> int:
    """Of its pickle, written so that it does not matter which parts are one object."""
    pickler = pickle.Pickler(summer := _Summer(), 5)
    pickler.fast = True
    pickler.dump(value)
    return summer.total


def _source(obj: Any) -> Any:
    """numpy's `Generator` has its state in another object."""
    is_numpys = (type(obj).__module__, type(obj).__name__) == (
        "numpy.random._generator",
        "Generator",
    )
    return obj.bit_generator if is_numpys else obj


def is_generator(obj: object) -> bool:
    return generators.is_generator(_source(obj))


def next_seed(generator: Any) -> int | None:
    return generators.next_seed(_source(generator))


def reseed(generator: Any, seed: int) -> None:
    if is_generator(generator):
        generators.reseed(_source(generator), seed)


def content_of(obj: Any) -> Any:
    array = kinds.of(type(obj)).array
    return obj if array is None else array.values(obj)


def overwrite(obj: Any, content: Any) -> bool:
    """Makes the object like the other process's. False if that cannot be done in place."""
    obj, content = _source(obj), _source(content)
    kind = kinds.of(type(obj))
    with contextlib.suppress(TypeError, ValueError):
        if is_generator(obj) and hasattr(obj, "set_state"):
            obj.set_state(content.get_state())
            return True
        is_alike = kind.array is kinds.of(type(content)).array or type(content) is bytes
        return is_alike and changes.apply_content(Link(obj, kind, DATA), content)
    return False


def is_place(obj: Any, name: str) -> bool:
    """Whether this field of an array says where it is, which each process chooses for itself."""
    return (array := kinds.of(type(obj)).array) is not None and name in array.places


def set_fields(obj: Any, fields: dict[str, Any]) -> None:
    if (array := kinds.of(type(obj)).array) is not None:
        for name, value in fields.items():
            array.remove_field(obj, name) if value is MISSING else array.set_field(obj, name, value)


def clear_gradient(obj: Any, how: str) -> None:
    if (array := kinds.of(type(obj)).array) is not None:
        array.clear_gradient(obj, how)
