"""Makes `input`, `getpass`, standard input and the debugger ask the client that is calling."""

from __future__ import annotations

import builtins
import getpass
import io
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from gpud._runtime import asking
from gpud._system import import_hooks
from gpud._system.origins import PACKAGE

_own_input, _own_getpass = builtins.input, getpass.getpass


def install() -> None:
    """Call it before any import can keep a reference to what it replaces."""
    text = io.TextIOWrapper(io.BufferedReader(_Input()), "utf-8", "surrogateescape")
    sys.stdin = sys.__stdin__ = text  # type: ignore[misc]
    builtins.input, getpass.getpass = ask_input, ask_password
    import_hooks.when_imported("bdb", _keep_the_debugger_out_of_gpud)


def _can_ask() -> bool:
    """Not if the learner's code has replaced standard input, as `multiprocessing` does."""
    return asking.caller is not None and sys.stdin is sys.__stdin__


def _ask(function: Callable[..., str], *arguments: Any) -> str:
    if asking.submitted is not None:
        raise EOFError(
            "a submitted call has no standard input, since no one is waiting to answer it\n"
            "hint: pass the answer as an argument, or make an ordinary call"
        )
    return str(asking.ask(function, *arguments))


def ask_input(prompt: object = "", /) -> str:
    return _ask(_input, str(prompt)) if _can_ask() else _own_input(prompt)


def ask_password(prompt: str = "Password: ", stream: Any = None, **options: Any) -> str:
    if _can_ask():
        return _ask(_password, prompt, options)
    return _own_getpass(prompt, stream, **options)


class _Input(io.RawIOBase):
    """Takes one line at a time, so that the client keeps the rest. Between calls it is empty."""

    name, mode = "<stdin>", "rb"
    _left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 0

    def readinto(self, buffer: Any, /) -> int:
        if not self._left and asking.caller is not None:
            self._left = memoryview(_ask(_line).encode("utf-8", "surrogateescape"))
        taken, self._left = self._left[: len(buffer)], self._left[len(buffer) :]
        buffer[: len(taken)] = taken
        return len(taken)


# These three run in the client, and look the functions up there: a notebook has its own.
def _input(prompt: str) -> str:
    return input(prompt)


def _password(prompt: str, options: dict[str, Any]) -> str:
    return getpass.getpass(prompt, **options)


def _line() -> str:
    return "" if sys.stdin is None else sys.stdin.readline()


def _keep_the_debugger_out_of_gpud() -> None:
    """Past the end of a call no one could answer it, and it would end the worker by quitting."""
    debugger: Any = sys.modules["bdb"].Bdb
    dispatch: Callable[..., Any] = debugger.trace_dispatch

    def trace_dispatch(self: Any, frame: FrameType, event: str, arg: object) -> Any:
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return dispatch(self, frame, event, arg)
        if event != "call":
            self.set_continue()
        return None

    debugger.trace_dispatch = trace_dispatch
