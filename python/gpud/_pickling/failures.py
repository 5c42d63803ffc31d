"""Sends an exception from a worker to the caller: as itself if possible, else as a RemoteError."""

from __future__ import annotations

import contextlib
import pickle
import traceback
from typing import NamedTuple

from gpud._pickling import exceptions
from gpud._pickling.pickling import dumps
from gpud._system.errors import RemoteError
from gpud._system.origins import PACKAGE

_LONGEST_CHAIN = 32


class RemoteTraceback(Exception):
    """Shows where in the worker an exception came from, as the first cause in its chain."""


class Link(NamedTuple):
    type_name: str
    base: type[BaseException]
    message: str
    #: Each exception is pickled apart, so that one that cannot be loaded does not lose the others.
    pickled: bytes | None
    #: Whether the next link is this one's `__cause__`, and not its `__context__`.
    caused: bool


class Failure(NamedTuple):
    chain: list[Link]
    traceback: str


def describe(error: BaseException) -> Failure:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(PACKAGE):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames)) if frames else ""
    return Failure([_link(each) for each in chain(error)], text)


def chain(error: BaseException | None) -> list[BaseException]:
    found: list[BaseException] = []
    while error is not None and len(found) < _LONGEST_CHAIN and all(e is not error for e in found):
        found.append(error)
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return found


def drop_frames(error: BaseException) -> None:
    """Clears the tracebacks, so that a stored exception does not keep its frames' tensors."""
    # Not traceback.clear_frames, which would also close a generator that is only suspended.
    for each in chain(error):
        BaseException.__setattr__(each, "__traceback__", None)


def _link(error: BaseException) -> Link:
    cls = type(error)
    try:
        message = str(error)
    except Exception:
        message = "<its __str__ failed>"
    name = f"{cls.__module__}.{cls.__qualname__}".removeprefix("builtins.")
    pickled = _try_dumps(error) or _try_dumps_without_obstacles(error)
    return Link(name, exceptions.builtin_base(cls), message, pickled, error.__cause__ is not None)


def _try_dumps(value: object) -> bytes | None:
    try:
        return dumps(value)
    except Exception:
        return None


def _try_dumps_without_obstacles(error: BaseException) -> bytes | None:
    """Keeps the type, and puts a description in place of each part that cannot be pickled."""
    try:
        arguments, state = exceptions.take_apart(error)
        arguments = tuple(each if _try_dumps(each) else repr(each) for each in arguments)
        copy = exceptions.rebuild(type(error), arguments)
        exceptions.fill(copy, {k: v if _try_dumps(v) else repr(v) for k, v in state.items()})
    except Exception:
        return None
    return _try_dumps(copy)


def revive(failure: Failure) -> BaseException:
    errors = [_revive(link, failure.traceback) for link in failure.chain]
    for error, link, earlier in zip(errors, failure.chain, errors[1:], strict=False):
        exceptions.fill(error, {"__cause__" if link.caused else "__context__": earlier})
    if failure.traceback:
        # Causes that the user gave stay as they are; the traceback goes after the last of them.
        last = next((e for e in errors if e.__cause__ is None), errors[-1])
        shown = RemoteTraceback("in the worker:\n" + failure.traceback.rstrip())
        exceptions.fill(last, {"__cause__": shown})
    return errors[0]


def _revive(link: Link, text: str) -> BaseException:
    if link.pickled is not None:
        with contextlib.suppress(Exception):
            if isinstance(error := pickle.loads(link.pickled), BaseException):
                return error
    wrapper = RemoteError(f"{link.type_name}: {link.message}")
    # `except ValueError` should still catch what was a ValueError.
    if issubclass(link.base, Exception) and link.base is not Exception:
        with contextlib.suppress(TypeError):
            members = {"__module__": "gpud", "__str__": Exception.__str__}
            wrapper = type("RemoteError", (RemoteError, link.base), members)(*wrapper.args)
    wrapper.type_name, wrapper.message, wrapper.traceback = link.type_name, link.message, text
    return wrapper
