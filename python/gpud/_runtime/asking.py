"""Lets a worker run one of gpud's functions in the client that is calling it."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, Protocol

from gpud._remote.operations import Operations
from gpud._remote.proxy import Peer
from gpud._wire.submitting import Submission


class Client(Peer, Protocol):
    operations: Operations


#: The client whose call is running.
caller: Client | None = None
#: Set if that call was submitted, so that the client is not waiting for it, and may have gone.
submitted: Submission | None = None


def ask(function: Callable[..., Any], *args: Any) -> Any:
    assert caller is not None
    return caller.call("ask", function, *args)


def ask_in_an_import(function: Callable[..., Any], *args: Any) -> Any:
    """What an import has drawn is taken back, so the caller must not hear of it."""
    client: Any = caller
    stream, client.stream = client.stream, None
    try:
        return ask(function, *args)
    finally:
        client.stream = stream


def _forget() -> None:
    """A forked child has figures of its own, and no standard input."""
    global caller, submitted
    caller = submitted = None


os.register_at_fork(after_in_child=_forget)
