"""Keeps what a thread writes to a module's variables while a call's changes are being made."""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable
from typing import Any

from gpud._links import kinds
from gpud._links.changes import Elements, apply_content
from gpud._links.link import DATA, Link
from gpud._mirror import variables
from gpud._mirror.variables import Edit

#: The kinds of edit that a program's own write can cause.
_WRITES = ("set", "delete", "fill", "add", "extend", "write", "mark")


class Writer:
    """Makes a call's edits to one module. Create it before the look that finds their rivals."""

    def __init__(self, module: types.ModuleType, edits: Iterable[Edit], is_racing: bool) -> None:
        self._module, self._is_racing = module, is_racing
        self._made: dict[tuple[Any, ...], Edit] = {}
        edits = list(edits) if is_racing else []
        #: By the id of an edit: the elements that it changes, or the value that it replaces.
        self._masks = {id(e): self._mask(e) for e in edits if e.how == "write"}
        replacing = (e for e in edits if e.how in ("set", "delete"))
        self._replaced = {id(e): variables.look_up(module, e.path) for e in replacing}

    def _mask(self, edit: Edit) -> Any:
        obj = variables.look_up(self._module, edit.path)
        array = kinds.of(type(obj)).array
        is_alike = array is not None and array is kinds.of(type(edit.value)).array
        return array.written(obj, edit.value) if array and is_alike else None

    def apply(self, edit: Edit) -> bool:
        """False if a thread has assigned the same variable in the meantime."""
        if not self._is_racing:
            variables.apply(self._module, edit)
            return True
        is_first = not self._has_reached(edit)
        now = variables.look_up(self._module, edit.path)
        if is_first and self._replaced.get(id(edit), now) is not now:
            return False
        mask = self._masks.get(id(edit)) if is_first else None
        if mask is None:
            variables.apply(self._module, edit)
        else:
            apply_content(Link(now, kinds.of(type(now)), DATA), Elements(edit.value, mask))
        self._made[edit.path] = edit
        return True

    def _has_reached(self, edit: Edit) -> bool:
        """Whether an earlier edit was to this place, or to what holds it."""
        return any(edit.path[: at + 1] in self._made for at in range(len(edit.path)))

    def explains(self, found: Iterable[Edit], are_alike: Callable[[Any, Any], bool]) -> bool:
        """Whether these, the differences that the module now shows, are all the call's doing."""
        if not self._is_racing:
            return True
        # Several variables may hold one object.
        by_target = {self._target(each): each for each in self._made.values()}
        holders = {path[:at] for path in self._made for at in range(1, len(path))}
        for each in (each for each in found if each.how in _WRITES):
            if (made := by_target.get(self._target(each))) is None:
                if not (self._has_reached(each) or each.path in holders):
                    return False
            elif made.how == each.how and not _is_outcome(each, made, are_alike):
                return False
        return True

    def _target(self, edit: Edit) -> tuple[int, Any]:
        is_of_place = edit.how in ("set", "delete")
        path, step = (edit.path[:-1], edit.path[-1]) if is_of_place else (edit.path, None)
        return id(variables.look_up(self._module, path)), step


def _is_outcome(found: Edit, made: Edit, are_alike: Callable[[Any, Any], bool]) -> bool:
    if found.value is made.value or found.how == "mark":
        return True
    array = kinds.of(type(found.value)).array
    if array is not None and array is kinds.of(type(made.value)).array:
        return array.have_same_values(found.value, made.value)
    return are_alike(found.value, made.value)
