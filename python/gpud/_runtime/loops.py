"""Tells the caller which names the loops of a running call use, for `_client.flags`."""

from __future__ import annotations

import contextlib
import dis
import pickle
import traceback
from collections.abc import Iterator
from types import FrameType

from gpud._runtime import notices
from gpud._system import origins
from gpud._wire import frames, payload


def tell(frame: FrameType | None) -> None:
    """It runs in a signal handler, so it takes no lock."""
    used = {
        name
        for each, _ in (traceback.walk_stack(frame) if frame else ())
        if not each.f_code.co_filename.startswith(origins.PACKAGE)
        for name in _in_loops(each)
    }
    if notices.listener is not None:
        with contextlib.suppress(OSError):
            body = payload.pack([pickle.dumps(("loops", used))], [])
            frames.send(notices.listener, frames.NOTICE, body=body)


def _in_loops(frame: FrameType) -> Iterator[str]:
    """What is read between each jump back and its target, if the frame is there."""
    steps = list(dis.get_instructions(frame.f_code))
    for jump in steps:
        if (
            jump.opcode in (*dis.hasjrel, *dis.hasjabs)
            and jump.argval <= frame.f_lasti <= jump.offset
        ):
            for step in steps:
                is_read = step.opname.startswith("LOAD_") and "FAST" not in step.opname
                if (
                    is_read
                    and type(step.argval) is str
                    and jump.argval <= step.offset <= jump.offset
                ):
                    yield step.argval
