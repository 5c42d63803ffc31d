"""Finds the memory behind tensors and arrays, and the references that torch hides from the GC."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
import operator
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gpud._memory import inspection

GRAD, SCRIPT_PARAMETER = ".grad", ".<parameter "
#: Tensors are read this many at a time. An unusual one slows only its own batch.
_BATCH = 256
_RAW = "_raw_saved_"
_COMPRESSED_ROWS = ("values", "crow_indices", "col_indices")
_COMPRESSED_COLUMNS = ("values", "ccol_indices", "row_indices")
SPARSE_PARTS = {
    "torch.sparse_coo": ("_values", "_indices"),
    "torch.sparse_csr": _COMPRESSED_ROWS,
    "torch.sparse_bsr": _COMPRESSED_ROWS,
    "torch.sparse_csc": _COMPRESSED_COLUMNS,
    "torch.sparse_bsc": _COMPRESSED_COLUMNS,
}


class Span(NamedTuple):
    """A whole storage, and how one tensor or array sees it."""

    device: str
    address: int
    nbytes: int
    shape: tuple[int, ...]
    dtype: str
    #: How many of the storage's bytes that tensor or array covers.
    seen_bytes: int


def loaded(module: str, name: str) -> Any:
    """A member of a module that the user has imported, or None."""
    return dict.get(inspection.attributes(sys.modules.get(module)), name)


class Torch:
    def __init__(self) -> None:
        self._torch: Any = sys.modules["torch"]
        # Read tensors through their C base class, since a subclass may override anything.
        self._base = self._torch.Tensor.__base__
        self._saved: dict[int, list[tuple[str, Any]]] = {}
        self._grad_fn, self._grad = self._base.grad_fn.__get__, self._base.grad.__get__
        # Tensors that look alike share these values.
        self._name, self._shape = functools.cache(_name), functools.cache(tuple)
        #: Whether a graph was met whose saved tensors this release cannot show.
        self.hides_saved = False

    @contextlib.contextmanager
    def unobserved(self) -> Iterator[None]:
        """Keeps `__torch_function__`, `__torch_dispatch__` and modes out of what follows."""
        native = self._torch._C
        with native.DisableTorchFunction(), native._DisableTorchDispatch(), self._torch.no_grad():
            yield

    def held_by_tensor(self, tensor: object) -> list[tuple[str, object]]:
        held = []
        try:
            if (node := self._grad_fn(tensor)) is not None:
                held.append((".grad_fn", node))
            may_have_one = node is None or self._base.retains_grad.__get__(tensor)
            if may_have_one and (grad := self._grad(tensor)) is not None:
                held.append((GRAD, grad))
        except RuntimeError:  # a view that was changed in place can refuse to give its grad_fn
            pass
        return held

    def held_by_node(self, node: object) -> list[tuple[str, object]]:
        """What a graph node holds. Further nodes get no label, or paths would be thousands long."""
        cls = type(node)
        if id(cls) not in self._saved:
            self._saved[id(cls)] = [
                (f".<graph: {inspection.name_of(cls)} saved {name.removeprefix(_RAW)}>", descriptor)
                for base in inspection.bases(cls)
                for name, descriptor in inspection.members(base).items()
                if name.startswith(_RAW) and type(descriptor) is types.GetSetDescriptorType
            ]
        held = [("", each) for each, _ in inspection.native(node, "next_functions") or ()]
        if inspection.name_of(cls) == "AccumulateGrad":
            held.append((".<graph: leaf>", inspection.native(node, "variable")))
        for label, descriptor in self._saved[id(cls)]:
            # This raises once backward has freed the tensors. `_saved_*` is no alternative: it
            # unpacks them, which runs hooks and recomputes checkpoints.
            try:
                saved = descriptor.__get__(node)
                for each in saved if type(saved) is tuple else (saved,):
                    held += [(label, each.data), (f"{label}.<hook>", each.unpack_hook)]
            except AttributeError:
                self.hides_saved |= saved is not None
            except (RuntimeError, TypeError):
                continue
        return held

    def held_by_script(self, module: object) -> list[tuple[str, object]]:
        """A TorchScript module keeps its tensors in C++."""
        native = self._torch._C
        return [
            (f"{label}{name}>", tensor)
            for label, view in ((SCRIPT_PARAMETER, "ParameterDict"), (".<buffer ", "BufferDict"))
            for name, tensor in getattr(native, view)(module).items()
        ]

    def spans_of_all(self, tensors: list[Any], keys: list[int]) -> tuple[list[Span], list[int]]:
        """The spans of many tensors, and for each span the key of its tensor."""
        spans, owners = list[Span](), list[int]()
        for at in range(0, len(tensors), _BATCH):
            batch, own_keys = tensors[at : at + _BATCH], keys[at : at + _BATCH]
            if found := self._ordinary(batch):
                spans += found
                owners += own_keys
                continue
            for tensor, key in zip(batch, own_keys, strict=True):
                spans += (found := self.spans(tensor))
                owners += [key] * len(found)
        return spans, owners

    def _ordinary(self, tensors: Sequence[object]) -> list[Span]:
        """A span for each if all are dense and have memory, else none. No loop runs in Python."""
        base, storage = self._base, self._torch._C.StorageBase
        try:
            if set(map(base.layout.__get__, tensors)) != {self._torch.strided}:
                return []
            wholes = list(map(base.untyped_storage, tensors))
            devices = list(map(self._name, map(storage.device.__get__, wholes)))
            sizes = list(map(storage.nbytes, wholes))
            if "meta" in devices or not all(sizes) or any(map(base.is_nested.__get__, tensors)):
                return []
            if not all(addresses := list(map(storage.data_ptr, wholes))):
                return []
            shapes = map(self._shape, map(base.size, tensors))
            dtypes = map(self._name, map(base.dtype.__get__, tensors))
            seen = map(operator.mul, map(base.numel, tensors), map(base.element_size, tensors))
            rows = zip(devices, addresses, sizes, shapes, dtypes, seen, strict=True)
            return list(map(tuple.__new__, itertools.repeat(Span), rows))
        except (RuntimeError, AttributeError):
            return []

    def spans(self, tensor: object) -> list[Span]:
        """A tensor's memory. Empty for a meta tensor, and for a wrapper around other tensors."""
        base = self._base
        try:
            layout = base.layout.__get__(tensor)
            if layout is self._torch.strided:
                return self._dense(tensor)
            if parts := SPARSE_PARTS.get(str(layout)):
                return [span for part in parts for span in self._dense(getattr(base, part)(tensor))]
            if base.is_mkldnn.__get__(tensor):
                ops = self._torch.ops.mkldnn
                size = ops._nbytes(tensor)
                return [Span("cpu", ops.data_ptr(tensor), size, *self._looks(tensor), size)]
        except (RuntimeError, AttributeError):
            pass
        return []

    def storage_spans(self, storage: object) -> list[Span]:
        base = self._torch._C.StorageBase
        try:
            device, size = str(base.device.__get__(storage)), base.nbytes(storage)
            address = base.data_ptr(storage) if size and device != "meta" else 0
        except RuntimeError:
            return []
        return [Span(device, address, size, (size,), "uint8", 0)] if address else []

    def _dense(self, tensor: object) -> list[Span]:
        base = self._base
        seen = base.numel(tensor) * base.element_size(tensor)
        whole = self.storage_spans(base.untyped_storage(tensor))
        return [Span(*span[:3], *self._looks(tensor), seen) for span in whole]

    def _looks(self, tensor: object) -> tuple[tuple[int, ...], str]:
        base = self._base
        is_ragged = base.is_nested.__get__(tensor)
        shape = (base.numel(tensor),) if is_ragged else tuple(base.size(tensor))
        return shape, self._name(base.dtype.__get__(tensor))


def _name(device_or_dtype: object) -> str:
    return str(device_or_dtype).removeprefix("torch.")


def array_spans(array: Any, torch: Torch | None) -> list[Span]:
    """The memory that a numpy array keeps alive: all of its base, which may be a tensor."""
    cls = loaded("numpy", "ndarray")
    owner, dtype = array, cls.dtype.__get__(array)
    while issubclass(type(base := cls.base.__get__(owner)), cls):
        owner = base
    looks = (cls.shape.__get__(array), dtype.name, cls.nbytes.__get__(array))
    if torch and issubclass(type(base), loaded("torch", "Tensor")):
        return [Span(*span[:3], *looks) for span in torch.spans(base)]
    # A broadcast array is larger than its memory.
    steps = zip(cls.shape.__get__(owner), cls.strides.__get__(owner), strict=True)
    extent = dtype.itemsize + sum((length - 1) * abs(stride) for length, stride in steps)
    is_own = cls.flags.__get__(owner).owndata
    size = cls.nbytes.__get__(owner) if is_own else min(cls.nbytes.__get__(owner), extent)
    address = cls.__array_interface__.__get__(owner)["data"][0]
    return [Span("cpu", address, size, *looks)] if size else []


def held_by_array(array: Any) -> list[tuple[str, object]]:
    cls = loaded("numpy", "ndarray")
    if cls.dtype.__get__(array).kind != "O":
        return []
    return [(f".flat[{at}]", each) for at, each in enumerate(cls.flat.__get__(array))]


def bytes_spans(data: bytes | bytearray) -> list[Span]:
    find = ctypes.pythonapi["PyBytes_AsString" if type(data) is bytes else "PyByteArray_AsString"]
    find.argtypes, find.restype = [ctypes.py_object], ctypes.c_void_p
    return [Span("cpu", find(data), len(data), (len(data),), type(data).__name__, len(data))]
