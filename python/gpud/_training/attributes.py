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
import types
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import torch

from gpud._system.errors import InvalidRequest
from gpud._training import generators, safetensors
from gpud._training.tables import TORCHS_OWN, tables_of

#: Where an attribute is: the table that has it, and its name there.
_Places = dict[str, tuple[Any, str]]

_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "Size": torch.Size}
_MAPPINGS = {"dict": dict, "OrderedDict": collections.OrderedDict, "Counter": collections.Counter}
#: Among the fingerprints, the number of hooks. It is no attribute's path.
_HOOKS = "hooks"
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


def fingerprints(model: torch.nn.Module) -> dict[str, str]:
    """Of each attribute, by its path. Take them when the model has just been built."""
    saved = _saved_anyway(model)
    return {_HOOKS: str(_count_hooks(model))} | {
        path: _Encoded(table[name], saved).fingerprint()
        for path, (table, name) in _places(model).items()
    }


def changed(
    model: torch.nn.Module, built: Mapping[str, str]
) -> tuple[dict[str, Any], list[torch.Tensor]]:
    """The JSON form of each attribute that is not as it was built, and the tensors in those."""
    saved, found = _saved_anyway(model), {}
    tensors: list[torch.Tensor] = []
    has_new_hooks = _count_hooks(model) > int(built[_HOOKS])
    for path, (table, name) in _places(model, built).items():
        # Hooks are not saved, and such a flag may say that they have been installed.
        if has_new_hooks and table[name] is True and name.startswith("_"):
            continue
        value = _Encoded(table[name], saved, len(tensors))
        if value.fingerprint() == built.get(path) or _is_made_again(table[name]):
            continue
        found[path] = value.form if value.is_whole else {"missing": None}
        tensors += value.tensors if value.is_whole else []
    return found, tensors


def restore(
    model: torch.nn.Module,
    forms: Mapping[str, Any],
    tensors: Mapping[str, torch.Tensor],
    device: torch.device,
) -> None:
    """Takes what `changed` gave, with each tensor under its position."""
    tables = dict(tables_of(model))
    for path, form in forms.items():
        owner, _, name = path.rpartition(".")
        if (table := tables.get(owner)) is None:
            continue
        if name in table.get("_non_persistent_buffers_set", ()):
            table = table["_buffers"]
        present: Any = table.get(name)
        match form:
            case {"generator": state} if generator := generators.behind(present):
                generators.restore([generator], [state])
            case {"generator": _} | {"missing": _}:
                table[name] = Missing(path)
            case _:
                value = _decoded(form, tensors, device)
                # In place, since others may hold the same tensor.
                table[name] = present.copy_(value) if _fits(present, value) else value


def _count_hooks(model: torch.nn.Module) -> int:
    return sum(len(each._forward_hooks) + len(each._forward_pre_hooks) for each in model.modules())


def _is_made_again(value: object) -> bool:
    """Code that is chosen at first use, and the name of a device, which may be another now."""
    is_code = isinstance(value, types.FunctionType | types.MethodType | type)
    return is_code or (isinstance(value, str) and bool(_DEVICE.fullmatch(value)))


def _fits(present: Any, value: object) -> bool:
    if not (isinstance(present, torch.Tensor) and isinstance(value, torch.Tensor)):
        return False
    is_writable = not present.requires_grad and present.is_contiguous()
    return is_writable and (present.shape, present.dtype) == (value.shape, value.dtype)


def _saved_anyway(model: torch.nn.Module) -> set[int]:
    return set(map(id, model.state_dict(keep_vars=True).values()))


def _places(model: torch.nn.Module, built: Mapping[str, str] | None = None) -> _Places:
    found: _Places = {}
    for path, table in tables_of(model, built):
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
        is_known = cls in (_SEQUENCES.get(name), _MAPPINGS.get(name), collections.deque)
        self.is_whole &= is_known and id(value) not in self._open
        is_container = isinstance(value, list | tuple | set | dict | collections.deque)
        if not is_container or id(value) in self._open:
            return None
        self._open.add(id(value))
        parts = [list(each) for each in value.items()] if isinstance(value, dict) else value
        form = {"kind": name, "parts": list(map(self._encode, parts))}
        self._open.remove(id(value))
        self._digest.update(b")")
        return form | ({"most": value.maxlen} if cls is collections.deque else {})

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
    parts = [_decoded(each, tensors, device) for each in form["parts"]]
    if form["kind"] == "deque":
        return collections.deque(parts, form["most"])
    if form["kind"] in _MAPPINGS:
        return _MAPPINGS[form["kind"]](dict(parts))
    return _SEQUENCES[form["kind"]](parts)
