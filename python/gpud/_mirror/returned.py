"""Makes in the caller's modules the changes that a call has made in a worker's."""

from __future__ import annotations

import contextlib
import sys
from typing import NamedTuple

from gpud._links import kinds
from gpud._links.client_side import changed_twice
from gpud._links.link import MISSING
from gpud._links.meanwhile import may_be_interrupted
from gpud._mirror import (
    differences,
    lazy_models,
    own_modules,
    packed_edits,
    racing,
    results,
    rival_models,
    trained,
    variables,
)
from gpud._mirror.aliases import Aliases
from gpud._mirror.made_models import Made
from gpud._mirror.packed_edits import Packed, Unsent
from gpud._mirror.places import Place
from gpud._mirror.sights import Sight
from gpud._mirror.survey import survey
from gpud._mirror.variables import Edit, Path
from gpud._mirror.watch import base_of
from gpud._system.errors import Error, TransferError


class Returned(NamedTuple):
    #: Each with its module.
    edits: list[tuple[str, Packed]]
    #: Where the models are that have become the learner's own.
    models: list[tuple[str, Path]]
    #: The changes to libraries' variables, each with its module.
    libraries: list[tuple[str, Edit]]
    #: The caller's modules that the worker has imported since it last told.
    imported: list[str]
    #: The models that it has put where the caller has none.
    made: list[Made]


def take(
    returned: Returned,
    told: dict[str, tuple[int, Sight]],
    aliases: Aliases,
    is_beside: bool,
    title: str,
) -> Error | None:
    """`told` has, by module, the run of its code and the sight of it that the worker was sent."""
    known = {
        n: own for n, own in own_modules.known.items() if told.get(n, (None,))[0] == own.number
    }
    # All are loaded first, since a value may refer to a place that another edit changes.
    loaded = [(n, packed_edits.load(n, packed)) for n, packed in returned.edits if n in known]
    is_racing = may_be_interrupted()
    writers = {
        name: racing.Writer(own.module, (e for n, e in loaded if n == name), is_racing)
        for name, own in known.items()
    }
    for own in known.values():
        own.look()
    seen = {name: own.now for name, own in known.items()}

    def is_ours(module: str, edit: Edit) -> bool:
        own = known[module]
        return own.follows(edit, survey.mentions) and not aliases.is_linked(own, edit)

    meanwhile = {
        n: [each for each in differences.edits(own.now, told[n][1]) if is_ours(n, each)]
        for n, own in known.items()
    }
    for name, packed in returned.edits:
        # No sight of it has been taken yet, so the first will include these.
        if name in own_modules.unfinished and name not in own_modules.known:
            variables.apply(own_modules.unfinished[name], packed_edits.load(name, packed))
    failure: Error | None = None
    versions = []
    put_back = lazy_models.guard(aliases.side)
    staying = {
        (n, _private_owner(told[n][1], e.path)) for n, e in loaded if type(e.value) is Unsent
    }
    for module, edit in [each for each in loaded if is_ours(*each)]:
        name, before = variables.title_of(module, edit.path), told[module][1].at(edit.path)
        # Each process fills a library's cache for itself. Half of one could be inconsistent.
        owner = _private_owner(told[module][1], edit.path) if staying else None
        if owner and (module, owner) in staying:
            continue
        if type(edit.value) is Unsent:
            why = vars(edit.value)["_unsent"][1]
            message = f"the call has run, but its value of {name} cannot be loaded here: {why}"
            failure = TransferError(message, "keep plain data there, or return the value")
        elif (
            is_beside
            and edit.how == "write"
            and before
            and before.stamp
            and before.stamp.is_generator
        ):
            continue
        elif not (rivals := [each for each in meanwhile[module] if _overlap(edit, each)]):
            if not writers[module].apply(edit):
                failure = changed_twice(name)
        elif is_beside and _are_rival_models(place := Place("module", module, edit.path), edit):
            if (kept := rival_models.outcome(place, place.get(), edit.value)) is MISSING:
                failure = changed_twice(name)
            else:
                place.put(kept)
        elif not all(_may_yield(edit, each, before) for each in rivals):
            if edit.how == "write":
                versions.append((variables.look_up(known[module].module, edit.path), edit.value))
            failure = changed_twice(name, versions)
    if loaded or returned.made:
        survey.note_write()
    failure = put_back() or failure
    for made in returned.made:
        failure = lazy_models.take(made, aliases.side, title) or failure
    for module, path in returned.models:
        results.follow_at(sys.modules.get(module), path)
    # Otherwise the worker is sent the outcome, its own changes included.
    if failure is None and not any(meanwhile.values()):
        for module, own in known.items():
            own.look()
            found = (e for e in differences.edits(own.now, seen[module]) if is_ours(module, e))
            if own.now is seen[module] or writers[module].explains(found, _are_alike):
                told[module] = own.number, own.now
    for module, path in returned.models:
        if module in known and not is_ours(module, Edit(path, "write")):
            continue
        if module in known:
            trained.note(aliases.gradients, known[module], path)
        lazy_models.warn_of_own(title, variables.title_of(module, path))
    return failure


def _are_rival_models(place: Place, edit: Edit) -> bool:
    return edit.how == "set" and rival_models.are_rivals(place.get(), edit.value)


def _private_owner(sight: Sight, path: Path) -> Path | None:
    """The path of the library's object into whose private state this one leads."""
    for at, step in enumerate(path):
        owner = sight.at(path[:at]) if type(step) is str and step.startswith("_") else None
        if owner and owner.is_librarys and not kinds.is_model(owner.obj):
            return path[:at]
    return None


def _overlap(one: Edit, other: Edit) -> bool:
    outer, inner = sorted((one, other), key=lambda each: len(each.path))
    # Calls may use and clear one cache in any order.
    if outer.path != inner.path[: len(outer.path)] or outer.how in ("empty", "order"):
        return False
    if one.how == other.how == "mark":
        return bool(one.value.keys() & other.value.keys())
    # Each may make a result. What counts is how they then change it.
    if {one.how, other.how} & {"lack", "offer", "sums"}:
        return False
    if outer.how == "extend" and type(outer.value) is dict:
        if inner.path != outer.path:
            return inner.path[len(outer.path)][0] in outer.value
        if inner.how == "extend":
            common = outer.value.keys() & inner.value.keys()
            return not all(_are_alike(outer.value[key], inner.value[key]) for key in common)
    return outer.how != "extend" or (inner.path == outer.path and inner.how != "extend")


def _may_yield(edit: Edit, rival: Edit, before: Sight | None) -> bool:
    """Whether the value that is here will do: both have filled a cache, or set a flag."""
    if edit[:2] != rival[:2] or edit.how == "extend":
        return False
    if edit.how == "set" and (before is None or before.obj is None):
        # Two objects that were made at first use need not pickle alike. A log's entries must.
        is_object = not base_of(edit.value) and type(edit.value) not in variables.ATOMS
        return (is_object and not _is_data(edit.value)) or _are_alike(edit.value, rival.value)
    # Two that each add 1 to a count come to the same number.
    return edit.how in ("delete", "mark") or (
        type(edit.value) in (bool, str, type(None)) and variables.is_same(edit.value, rival.value)
    )


def _is_data(value: object) -> bool:
    return hasattr(type(value), "__array__")


def _are_alike(one: object, other: object) -> bool:
    if variables.is_plain(one):
        return variables.is_same(one, other)
    with contextlib.suppress(Exception):
        return _pickled(one) == _pickled(other)
    return False


def _pickled(value: object) -> bytes:
    return b"".join(packed_edits.make_pickler({}).pickle(value).stream)
