"""Saves what training has changed in a model outside its state_dict, such as a count of steps.

The file holds no pickle, so only numbers, text, arrays, random generators and containers of those
come back. Any other value comes back as a placeholder, which raises unless the model replaces it
before it reads it.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import json
import re
import secrets
import types
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import numpy as np
import torch

from gpud._system.errors import InvalidRequest
from gpud._training import generators, safetensors
from gpud._training.tables import TORCHS_OWN, Search, Table

#: Where an attribute is: the table that has it, and its name there.
_Places = dict[str, tuple[Table, str]]

_SEQUENCES: dict[str, Any] = {e.__name__: e for e in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS = {"dict": dict, "OrderedDict": collections.OrderedDict, "Counter": collections.Counter}
_FACTORIES = {each.__name__: each for each in (int, float, list, set, dict)}
_MUTABLE = (list, set, dict, collections.deque, torch.Tensor, np.ndarray)
#: Among the fingerprints, the number of hooks. It is no attribute's path.
_HOOKS = "hooks"
#: There, it ends the path of an object that was searched.
_VISITED = "/"
_DEVICE = re.compile(r"cpu|cuda(:\d+)?")


class Missing:
    """Stands for an attribute that the file could not hold."""

    def __init__(self, path: str) -> None:
        self._path = path

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise InvalidRequest(
            f"training has changed {self._path}, which a file of weights cannot hold",
            "resume from `gpud checkpoint`, or begin anew from the weights with --partial-weights",
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__") or name == "_path":
            raise AttributeError(name)
        self._refuse()

    __bool__ = __call__ = __contains__ = __getitem__ = __setitem__ = __iter__ = __len__ = _refuse
    __next__ = _refuse


def fingerprints(model: torch.nn.Module) -> dict[str, str]:
    """Of each attribute, by its path. Take them when the model has just been built."""
    saved, search = _saved_anyway(model), Search(model)
    found = {path + _VISITED: "" for path in search.paths} | {_HOOKS: str(_count_hooks(model))}
    for path, (table, name) in _places(search).items():
        found[path] = _Encoded(table[name], saved).fingerprint()
    return found


def changed(
    model: torch.nn.Module, built: Mapping[str, str]
) -> tuple[dict[str, Any], list[torch.Tensor]]:
    """The JSON form of each attribute that is not as it was built, and the tensors in those."""
    saved = _saved_anyway(model)
    found: dict[str, Any] = {}
    tensors: list[torch.Tensor] = []
    has_new_hooks = _count_hooks(model) > int(built[_HOOKS])
    first_paths: dict[int, str] = {}
    known = {path.removesuffix(_VISITED) for path in built if path.endswith(_VISITED)}
    for path, (table, name) in _places(Search(model, known)).items():
        # Hooks are not saved, and such a flag may say that they have been installed.
        if has_new_hooks and table[name] is True and name.startswith("_"):
            continue
        value = _Encoded(table[name], saved, len(tensors))
        if value.fingerprint() == built.get(path) or _is_made_again(table[name]):
            continue
        first = first_paths.setdefault(id(table[name]), path)
        if first != path and issubclass(type(table[name]), _MUTABLE):
            found[path] = {"same": first}
        elif value.is_whole:
            found[path] = value.form
            tensors += value.tensors
        else:
            found[path] = {"missing": None}
    return found, tensors


def restore(
    model: torch.nn.Module,
    forms: Mapping[str, Any],
    tensors: Mapping[str, torch.Tensor],
    device: torch.device,
) -> None:
    """Takes what `changed` gave, with each tensor under its position."""
    search, values = Search(model), dict[str, Any]()
    places = _places(search)
    # An object is filled in place, since others may hold it, unless one of them needs it as it is.
    taken = {id(table[name]) for path, (table, name) in places.items() if path not in forms}
    weights = set(map(_memory_of, model.state_dict().values()))
    for path, form in forms.items():
        owner, _, name = path.rpartition(".")
        table, name = places.get(path, (search.tables.get(owner, {}), name))
        present: Any = table.get(name)
        match form:
            case {"generator": state} if generator := generators.behind(present):
                generators.restore([generator], [state])
                value = present
            case {"generator": _} | {"missing": _}:
                value = Missing(path)
            case {"same": first}:
                value = values[first]
            case _:
                value = _decoded(form, tensors, device)
                if id(present) not in taken and _fill(present, value, weights):
                    taken.add(id(value := present))
        table[name] = values[path] = value


def _fill(present: Any, value: Any, weights: set[int | None]) -> bool:
    """Gives an object another's contents, if it can take them."""
    if type(present) is not type(value) or not isinstance(value, _MUTABLE):
        return False
    if isinstance(value, torch.Tensor | np.ndarray):
        if (present.shape, present.dtype) != (value.shape, value.dtype):
            return False
        if isinstance(value, np.ndarray):
            is_writable = present.flags.writeable
        elif _memory_of(present) in weights:
            # A view of a weight has been loaded with it, unless training has replaced the view.
            return bool(present.device == value.device and torch.equal(present, value))
        else:
            is_writable = _memory_of(present) and present.is_contiguous()
            is_writable = is_writable and not present.requires_grad
        if is_writable:
            present[...] = value
        return bool(is_writable)
    if getattr(present, "maxlen", None) != getattr(value, "maxlen", None):
        return False
    present.clear()
    (present.update if isinstance(present, dict | set) else present.extend)(value)
    return True


def _memory_of(tensor: object) -> int | None:
    is_plain = type(tensor) is torch.Tensor and safetensors.is_dense(tensor)
    return tensor.untyped_storage().data_ptr() if is_plain else None  # type: ignore[attr-defined]


def _count_hooks(model: torch.nn.Module) -> int:
    return sum(len(each._forward_hooks) + len(each._forward_pre_hooks) for each in model.modules())


def _is_made_again(value: object) -> bool:
    """Code that is chosen at first use, and the name of a device, which may be another now."""
    is_code = isinstance(value, types.FunctionType | types.MethodType | type)
    return is_code or (isinstance(value, str) and bool(_DEVICE.fullmatch(value)))


def _saved_anyway(model: torch.nn.Module) -> set[int]:
    return set(map(id, model.state_dict(keep_vars=True).values()))


def _places(search: Search) -> _Places:
    found: _Places = {}
    # A generator is restored in place, so one in a list needs no table.
    for path, value in search.paths.items():
        if generators.behind(value):
            found[path] = {"": value}, ""
    for path, table in search.tables.items():
        names = [name for name in table if name not in TORCHS_OWN and "." not in str(name)]
        found |= {f"{path}.{name}": (table, name) for name in names}
        for name in table.get("_non_persistent_buffers_set", ()):
            if name in table["_buffers"]:
                found[f"{path}.{name}"] = table["_buffers"], name
    return found


class _Encoded:
    """A value in the types of JSON, with its tensors apart."""

    def __init__(self, value: object, saved_anyway: set[int], first_number: int = 0) -> None:
        self._saved_anyway, self._first_number = saved_anyway, first_number
        self.tensors: list[torch.Tensor] = []
        self.is_whole = True
        self._digest = hashlib.sha256()
        self._open: set[int] = set()
        if generator := generators.behind(value):
            self.form: Any = {"generator": generators.plain(generators.states([generator])[0])}
            self._digest.update(json.dumps(self.form).encode())
        else:
            self.form = self._encode(value)

    def fingerprint(self) -> str:
        return self._digest.hexdigest()[:16]

    def _encode(self, value: Any) -> Any:
        cls, name = type(value), type(value).__name__
        if value is None or cls in (bool, int, float, str):
            self._digest.update(f"{value!r},".encode())
            return value
        self._digest.update(f"{name}(".encode())
        if (tensor := self._as_tensor(value)) is not None:
            self._digest.update(f"{tensor.dtype}{tensor.shape}".encode())
            self._digest.update(safetensors.raw_bytes(tensor))
            self.tensors.append(tensor)
            kind = "array" if cls is np.ndarray else "scalar"
            kind = tensor.device.type if isinstance(value, torch.Tensor) else kind
            return {"tensor": self._first_number + len(self.tensors) - 1, "as": kind}
        if cls in (torch.dtype, torch.device):
            self._digest.update(str(value).encode())
            return {name: str(value)}
        if cls.__module__ in ("builtins", "itertools") and issubclass(cls, Iterator):
            # Its position does not show, so it always counts as changed.
            self._digest.update(secrets.token_bytes())
        is_known = cls in (_SEQUENCES.get(name), _MAPPINGS.get(name), collections.deque)
        extras: dict[str, Any] = {"most": value.maxlen} if cls is collections.deque else {}
        if cls is collections.defaultdict and value.default_factory in _FACTORIES.values():
            is_known, extras = True, {"factory": value.default_factory.__name__}
        self.is_whole &= is_known and id(value) not in self._open
        is_container = isinstance(value, list | tuple | set | frozenset | dict | collections.deque)
        if not is_container or id(value) in self._open:
            return None
        self._open.add(id(value))
        parts = [list(each) for each in value.items()] if isinstance(value, dict) else value
        form = {"kind": name, "parts": list(map(self._encode, parts))}
        self._open.remove(id(value))
        self._digest.update(b")")
        return form | extras

    def _as_tensor(self, value: Any) -> torch.Tensor | None:
        if type(value) is np.ndarray or isinstance(value, np.generic):
            # torch lacks some of numpy's types.
            with contextlib.suppress(TypeError, ValueError):
                value = torch.from_numpy(np.array(value, order="C"))
        if type(value) is not torch.Tensor or id(value) in self._saved_anyway or value.is_meta:
            return None
        return value.detach() if safetensors.is_dense(value) else None


def _decoded(form: Any, tensors: Mapping[str, torch.Tensor], device: torch.device) -> Any:
    if not isinstance(form, dict):
        return form
    if "tensor" in form:
        tensor = tensors[str(form["tensor"])].clone()
        if form["as"] in ("array", "scalar"):
            return tensor.numpy() if form["as"] == "array" else tensor.numpy()[()]
        return tensor if form["as"] == "cpu" else tensor.to(device)
    if "dtype" in form:
        return {str(e): e for e in vars(torch).values() if type(e) is torch.dtype}[form["dtype"]]
    if "device" in form:
        return (
            torch.device("cpu") if form["device"] == "cpu" else torch.empty(0, device=device).device
        )
    parts = [_decoded(each, tensors, device) for each in form["parts"]]
    if form["kind"] == "deque":
        return collections.deque(parts, form["most"])
    if form["kind"] == "defaultdict":
        return collections.defaultdict(_FACTORIES[form["factory"]], dict(parts))
    if form["kind"] in _MAPPINGS:
        return _MAPPINGS[form["kind"]](dict(parts))
    return _SEQUENCES[form["kind"]](parts)
