"""Keeps a model that a learner has put in an empty place of a module from the caller's own.

The place stays empty in the caller. So code such as `if _model is None` makes a second model
there, where local code would have found the first.
"""

from __future__ import annotations

import types
from typing import Any

from gpud._links import kinds
from gpud._mirror import holders, outlines, stamps, variables
from gpud._mirror.sights import Look
from gpud._mirror.variables import Edit, Path
from gpud._system.errors import Conflict

#: The names of those places.
places: set[str] = set()
#: Those for which the caller has sent another model, until `check`.
_refused: list[str] = []
_OF_LAYERS = "_modules", "_parameters", "_buffers"


def note(module: str, edit: Edit) -> None:
    """For an edit that fills an empty place, and that stays in the learner."""
    if edit.how == "set":
        places.add(variables.name_of(module, edit.path))
    elif type(edit.value) is dict:
        held = (key for key, each in edit.value.items() if holders.holds_model(each))
        places.update(variables.name_of(module, (*edit.path, (key,))) for key in held)


def spared(module: types.ModuleType, edit: Edit) -> Edit:
    """The caller's edit, with the learner's models in place of its second ones."""
    if not places or edit.how not in ("set", "fill"):
        return edit
    own, name = variables.look_up(module, edit.path), variables.name_of(module.__name__, edit.path)
    if edit.how == "set":
        return edit._replace(value=_chosen(name, own, edit.value))
    if type(edit.value) is not dict or not isinstance(own, dict) or not edit.value:
        return edit
    merged = dict(edit.value)
    for key, each in own.items():
        if (place := variables.name_of(name, ((key,),))) in places:
            merged[key] = _chosen(place, each, merged[key]) if key in merged else each
    return edit._replace(value=merged)


def _chosen(place: str, own: object, theirs: object) -> object:
    if place not in places:
        return theirs
    # The caller's place is empty no more, so what it puts there next is meant to replace.
    places.remove(place)
    if not (holders.holds_model(own) and holders.holds_model(theirs)):
        return theirs
    if not _are_alike(own, theirs):
        _refused.append(place)
    return own


def check() -> None:
    """Call it once all that comes with a call has arrived, so that none of that is sent again."""
    if _refused:
        name = _refused[0]
        _refused.clear()
        raise Conflict(
            f"the learner and you have each made a model for {name}, and the two differ",
            "the call has not run; call again to go on with the learner's, or first replace that "
            f"with yours: `{name} = copy.deepcopy({name})`",
        )


def _are_alike(one: object, other: object) -> bool:
    (settings, arrays), (other_settings, other_arrays) = _read(one), _read(other)
    is_like = settings == other_settings and len(arrays) == len(other_arrays)
    return is_like and all(map(_have_same_values, arrays, other_arrays))


def _read(model: object) -> tuple[dict[Path, object], list[Any]]:
    sight = Look(model, "").sight
    settings = {at: e for at, e in outlines.of(sight, ()).items() if _counts(at)}
    arrays = [part.obj for at, part in sight.walk() if part.stamp and at in settings]
    every = holders.parts_of([model]).values()
    weights = [each for each in every if kinds.of(type(each)).array and kinds.is_model(each)]
    return settings, [*weights, *(each for each in arrays if not kinds.is_model(each))]


def _counts(path: Path) -> bool:
    """Private attributes hold what mere use fills, such as caches."""
    name = next((step for step in reversed(path) if type(step) is str), "")
    is_private = name.startswith("_") and name not in _OF_LAYERS
    return not is_private and not any(variables.is_per_process(step, None) for step in path)


def _have_same_values(one: Any, other: Any) -> bool:
    if hasattr(one, "detach") and hasattr(other, "detach"):
        # Each may have chosen the precision for its own device.
        narrow = min(one.dtype, other.dtype, key=lambda each: each.itemsize)
        one, other = one.detach().to(narrow), other.detach().to(narrow)
    return stamps.Stamp(one).fingerprint == stamps.Stamp(other).fingerprint
