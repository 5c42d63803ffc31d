"""Makes learners whose imports each of gpud's two programs follows."""

import ctypes
import os
import struct

import gpud

_PTRACE, _SECCOMP = (117, 277) if os.uname().machine == "aarch64" else (101, 317)


def forbid(_, *calls):
    """These system calls fail in the worker and all that it starts, as Yama has ptrace fail."""
    steps = [(0x20, 0, 0, 0)]
    for number in calls:
        steps += [(0x15, 0, 1, number), (6, 0, 0, 0x50001)]
    steps.append((6, 0, 0, 0x7FFF0000))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in steps))
    prctl, long = ctypes.CDLL(None).prctl, ctypes.c_long
    assert prctl(38, *map(long, (1, 0, 0, 0))) == 0
    assert prctl(22, long(2), struct.pack("HP", len(steps), ctypes.addressof(code))) == 0


def learner(watcher):
    """`watcher` is "tracer", "listener" or "none"."""
    learn = gpud.learner(dict)
    if calls := {"tracer": (), "listener": [_PTRACE], "none": [_PTRACE, _SECCOMP]}[watcher]:
        gpud.apply(learn, forbid, *calls)
    return learn
