"""Reads from a library's function which of the library's variables it sets for its caller."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Iterator

from gpud._mirror.variables import Path

_STORES = {dis.opmap[name] for name in ("STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR")}


def is_named(code: types.CodeType) -> bool:
    return code.co_name.startswith(("set_", "enable_", "disable_"))


@functools.cache
def places(code: types.CodeType) -> list[Path]:
    """All that it assigns, if it is named as a setter or only stores its arguments.

    Any other function keeps state of its process, such as whether it has loaded something.
    """
    # Taking code apart is slow.
    may_store = code.co_varnames[:1] != ("self",) and not _STORES.isdisjoint(code.co_code[::2])
    if not (may_store or is_named(code)):
        return []
    steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    stores = list(_stores(steps))
    is_setter = is_named(code) or all(
        source.opname.startswith("LOAD_FAST") and source.argval in arguments for source, _ in stores
    )
    return [path for _, path in stores] if is_setter else []


def _stores(steps: list[dis.Instruction]) -> Iterator[tuple[dis.Instruction, Path]]:
    """Each assignment to a global or to a part of one, with the step that gives the value."""
    for at, step in enumerate(steps):
        if step.opname == "STORE_GLOBAL":
            yield steps[at - 1], (step.argval,)
        elif step.opname == "LOAD_GLOBAL":
            one, two = steps[at + 1], steps[min(at + 2, len(steps) - 1)]
            if one.opname == "STORE_ATTR":
                yield steps[at - 1], (step.argval, one.argval)
            elif two.opname == "STORE_SUBSCR" and one.opname == "LOAD_CONST":
                yield steps[at - 1], (step.argval, (one.argval,))
            elif two.opname == "STORE_SUBSCR" or one.argval == "update":
                # With any key it may be a cache, so only the function's name can vouch for it.
                yield step, (step.argval,)
