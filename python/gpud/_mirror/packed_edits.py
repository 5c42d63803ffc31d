"""Pickles each edit of a module apart, so that a worker can keep it until it imports the module."""

from __future__ import annotations

import importlib
import pickle
from typing import Any

from gpud._mirror import variables
from gpud._mirror.variables import Edit, Path
from gpud._pickling import old_names
from gpud._pickling.pickling import Pickler, dumps
from gpud._system.errors import TransferError

#: An edit's pickled path, how it edits, its pickled value, and whether those import nothing.
Packed = tuple[bytes, str, bytes, bool]


def pack(edit: Edit, pickled: bytes | None = None) -> Packed:
    """`pickled` is its value, if plain pickle would not do for that."""
    is_plain = pickled is None and variables.is_plain(tuple(edit))
    path = pickle.dumps(edit.path) if variables.is_plain(edit.path) else dumps(edit.path)
    return path, edit.how, pickled or pickle.dumps(edit.value), is_plain


def place_of(module: str, edit: Edit) -> str:
    """The same for an edit and for a later one that makes it needless."""
    name = variables.name_of(module, edit.path)
    if edit.how in ("add", "mark"):
        return f"{name}[{edit.value if edit.how == 'add' else sorted(edit.value)!r}]"
    if edit.how == "sums":
        return f"{name} sums {hash(edit.value)}"
    if edit.how in ("follow", "empty", "order", "lack"):
        return f"{name} {'followed' if edit.how == 'follow' else edit.how}"
    return name + {"fill": "[:]", "write": "[...]", "reseed": " seed", "clear": ".grad"}.get(
        edit.how, ""
    )


def make_pickler(places: dict[int, tuple[str, Path]]) -> Pickler:
    """`places` has, by id, the instances that the other process has too, and where."""
    pickler = Pickler(in_band=True)
    pickler.referenced, pickler.refer = places, lambda obj: (find, (places[id(obj)],))
    return pickler


def find(place: tuple[str, Path]) -> object:
    if (
        found := variables.look_up(importlib.import_module(place[0]), place[1])
    ) is variables.ABSENT:
        raise LookupError(f"it holds {variables.name_of(*place)}, which has gone")
    return found


def unsent(module: str, edit: Edit, why: object) -> Edit:
    return Edit(edit.path, "set", Unsent(variables.name_of(module, edit.path), str(why)))


def load(module: str, packed: Packed) -> Edit:
    edit = Edit._make((pickle.loads(packed[0]), packed[1], None))
    try:
        value = old_names.loads(packed[2])
    except Exception as error:
        return unsent(module, edit, error)
    return edit._replace(how="delete") if value is Nothing else edit._replace(value=value)


class Nothing:
    """A value that loads as this class deletes what is in its place."""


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
