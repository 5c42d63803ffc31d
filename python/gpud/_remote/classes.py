"""Finds the class of a proxy's object in this process, so that `isinstance` sees it.

Nothing is imported and no call is made: no one here can test for a class that is not here.
"""

from __future__ import annotations

import abc
import dis
import functools
import itertools
import sys
from types import CodeType, FrameType
from typing import Any

from cloudpickle import cloudpickle

from gpud._system.errors import TransferError

#: A class's module, its qualified name, and cloudpickle's id for it if it has travelled by value.
Address = tuple[str, str, str | None]

_tracker: Any = cloudpickle
#: These would look for the insides of the object, or call a learner that should be left alone.
_SEE_THE_PROXY = {"gpud", "pickle", "cloudpickle", "inspect", "IPython", "ipykernel", "jedi"}
#: These give the address of a tensor or a storage.
_POINTERS = ("data_ptr", "const_data_ptr", "_cdata")


class ClassName(str):
    """A class's name, with the addresses of the class and its bases."""

    lineage: tuple[Address, ...]


def name_of(cls: type) -> ClassName:
    name = ClassName(cls.__name__)
    name.lineage = tuple(map(_address, cls.__mro__[:-1]))
    return name


def _address(cls: type) -> Address:
    has_hash = type(cls).__hash__ is not None
    tracked = _tracker._DYNAMIC_CLASS_TRACKER_BY_CLASS.get(cls) if has_hash else None
    return str(cls.__module__), cls.__qualname__, tracked


def lineage(name: str) -> tuple[Address, ...]:
    return getattr(name, "lineage", ())


def is_tensor(name: str) -> bool:
    return ("torch", "Tensor", None) in lineage(name)


def refuse_address(name: str, attribute: str) -> None:
    """Native code in this process would follow another's address, and crash."""
    if attribute in _POINTERS and any(each[0].startswith("torch") for each in lineage(name)):
        raise TransferError(
            f"this {name} is in another process, so its address is of no use here",
            "pass parameter.detach() or model.state_dict(), which are copies. To compare "
            "addresses, write gpud.apply(parameter, lambda p: p.data_ptr())",
        )


def asker(frame: FrameType | None) -> FrameType | None:
    """The code that asks for a proxy's class, from the frame that has read `__class__`."""
    while frame is not None and frame.f_code.co_name in ("__instancecheck__", "__getattribute__"):
        frame = frame.f_back
    return frame


def sees_the_proxy(frame: FrameType | None) -> bool:
    """Whether that code should get the proxy's own class."""
    module = "" if frame is None else str(frame.f_globals.get("__name__"))
    return module.partition(".")[0] in _SEE_THE_PROXY


@functools.lru_cache(maxsize=64)
def _calls_of_isinstance(code: CodeType) -> set[int]:
    """The offsets at which this code calls `isinstance` itself."""
    steps, found = list(dis.get_instructions(code)), set()
    for start, first in enumerate(steps):
        if first.opname not in ("LOAD_GLOBAL", "LOAD_NAME") or first.argval != "isinstance":
            continue
        depth, before = 0, first
        for step in itertools.takewhile(lambda e: e.opcode not in dis.hasjrel, steps[start:]):
            depth += dis.stack_effect(step.opcode, step.arg)
            # A call among its arguments leaves more on the stack.
            if step.opname.startswith("CALL") and depth <= 1:
                if step.arg == 2:
                    found |= {step.offset, (before if before.opname == "PRECALL" else step).offset}
                break
            before = step
    return found


def find(name: str, proxy_class: type, frame: FrameType | None) -> type:
    """The class itself, or else one of the same name with those of its bases that are here."""
    found = [look_up(*address) for address in lineage(name)]
    known = tuple(each for each in found if each is not None)
    # torch's native code trusts `isinstance`, and would read the proxy as one of its structures.
    is_native = any(e.__module__ == "torch._C" and not issubclass(proxy_class, e) for e in known)
    if not found or (
        is_native and (frame is None or frame.f_lasti not in _calls_of_isinstance(frame.f_code))
    ):
        return proxy_class
    return found[0] or _stand_in(str(name), lineage(name)[0][0], known)


def look_up(module: str, name: str, tracked: str | None) -> type | None:
    if tracked and (cls := _tracker._DYNAMIC_CLASS_TRACKER_BY_ID.get(tracked)) is not None:
        return cls  # type: ignore[no-any-return]
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    if found is None and module == "builtins":
        # Such as `generator`, which has no public name.
        found = next(
            (c for c in object.__subclasses__() if _address(c)[:2] == (module, name)), None
        )
    return found if issubclass(type(found), type) else None


class _Quiet:
    def __init_subclass__(cls) -> None:
        """Keeps a stand-in out of the registries of its other bases."""


@functools.lru_cache(maxsize=256)
def _stand_in(name: str, module: str, bases: tuple[type, ...]) -> type:
    meta = max(map(type, (_Quiet, *bases)), key=lambda each: len(each.__mro__))
    # Not by calling the metaclass, which may register the class or demand members.
    new: Any = abc.ABCMeta.__new__ if issubclass(meta, abc.ABCMeta) else type.__new__
    try:
        made: type = new(meta, name, (_Quiet, *bases), {"__module__": module})
    except TypeError:  # a native metaclass, or a base that allows no subclass
        return bases[0]
    return made
