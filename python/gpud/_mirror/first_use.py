"""Reads from the user's code whether it assigns a model always, or only if it finds none.

`model = Net()` asks for a new model, and `if model is None: model = Net()` for the one that is
there. The test may be in a function that calls the one that assigns.
"""

from __future__ import annotations

import dis
import types
from collections.abc import Iterator
from typing import Any

from gpud._mirror import own_modules
from gpud._mirror.places import Place
from gpud._system import origins, sources

Steps = list[dis.Instruction]
#: The most instructions from the load of a dict to the store of its item.
_NEAR = 4


def tested_first(place: Place) -> set[str]:
    """The names on which it may depend whether the place is assigned: its own, and flags'.

    If no code can be found that assigns it, that is its own.
    """
    name = next(step for step in reversed(place.path) if type(step) is str)
    codes = list(dict.fromkeys(_code_near(place)))
    naming = {each: _steps(each) for each in codes if name in (*each.co_names, *each.co_consts)}
    stores = {code: _stores(steps, name, place) for code, steps in naming.items()}
    if not (sites := {code: found for code, found in stores.items() if found}):
        return {name}
    assigning = [step for code in sites for step in naming[code]]
    flags = {e.argval for e in assigning if e.opname in ("STORE_GLOBAL", "STORE_ATTR")} - {name}
    makers = _with_callers({code.co_name for code in sites}, codes)
    askers = {name, *(code.co_name for code in naming)} - (makers - {name})
    tested: set[str] = set()
    for code in (each for each in codes if each in sites or not makers.isdisjoint(each.co_names)):
        steps = naming.get(code) or _steps(code)
        calls = [at for at, step in enumerate(steps) if _loads(step, makers - {name})]
        if ends := sites.get(code, calls):
            tested |= _tested(steps[: ends[0]], name, askers, flags)
    return tested


def _code_near(place: Place) -> Iterator[types.CodeType]:
    """That of the place's module and of those that may use it."""
    tops = list(_code_of_main())
    for own in list(own_modules.known.values()) if place.kind == "module" else ():
        found = [each.__code__ for each in sources.functions(own.module)]
        short = place.owner.rpartition(".")[2]
        tops += (each for each in found if own.name == place.owner or short in each.co_names)
    return (code for top in tops for code in sources.nested(top))


def _code_of_main() -> Iterator[types.CodeType]:
    main, seen = origins.main(), set()
    pending: list[Any] = list(main.values())
    for each in pending:
        if id(each) not in seen:
            seen.add(id(each))
            if type(each) is types.FunctionType and each.__globals__ is main:
                yield each.__code__
            if not issubclass(type(each), type):
                pending += sources.wrapped_by(each)
            elif each.__module__ == "__main__":
                pending += vars(each).values()


def _with_callers(names: set[str], codes: list[types.CodeType]) -> set[str]:
    while more := {e.co_name for e in codes if not names.isdisjoint(e.co_names)} - names:
        names = names | more
    return names


def _steps(code: types.CodeType) -> Steps:
    return [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]


def _loads(step: dis.Instruction, names: set[str]) -> bool:
    """Text counts too, as for `hasattr`."""
    is_load = step.opname in ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")
    return is_load and type(step.argval) is str and step.argval in names


def _is_branch(step: dis.Instruction) -> bool:
    return "_IF_" in step.opname or step.opname == "PUSH_EXC_INFO"


def _leads_to_a_branch(steps: Steps) -> bool:
    """Whether the expression that begins here is a condition."""
    ends = (e for e in steps if _is_branch(e) or e.opname.startswith(("STORE_", "POP_TOP")))
    return (end := next(ends, None)) is not None and _is_branch(end)


def _stores(steps: Steps, name: str, place: Place) -> list[int]:
    """Where they assign to the place, leaving out resets to None."""
    if type(place.path[-1]) is tuple:
        items = (at for at, step in enumerate(steps) if step.opname == "STORE_SUBSCR")
        return [at for at in items if any(_loads(e, {name}) for e in steps[:at][-_NEAR:])]
    ways = ["STORE_ATTR"] * (place.kind != "global") + ["STORE_GLOBAL"] * (len(place.path) == 1)
    stores = (at for at, step in enumerate(steps) if step.opname in ways and step.argval == name)
    return [at for at in stores if not _is_reset(steps, at)]


def _is_reset(steps: Steps, at: int) -> bool:
    step = steps[at]
    if not step.opname.startswith("STORE_"):
        return step.opname.startswith("DELETE_")
    value, *rest = steps[at - 1 - (step.opname == "STORE_ATTR") : at + 1]
    # A jump brings another value, as in `a if b else None`.
    is_only = not any(each.is_jump_target for each in rest)
    return value.opname == "LOAD_CONST" and value.argval is None and is_only


def _tested(steps: Steps, name: str, askers: set[str], flags: set[str]) -> set[str]:
    """What these read and then branch."""
    tested, is_read = set(), False
    for at, step in enumerate(steps):
        if step.opname.endswith(("_GLOBAL", "_ATTR")) and _is_reset(steps, at):
            # As in `if model is not None: del model`, which only makes room.
            tested.discard(step.argval)
            is_read = is_read and step.argval != name
        elif _loads(step, flags) and _leads_to_a_branch(steps[at:]):
            tested.add(step.argval)
        elif is_read and _is_branch(step):
            tested.add(name)
        is_read = is_read or _loads(step, askers)
    return tested
