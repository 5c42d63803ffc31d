"""Reads what the daemon granted this worker: its GPUs, and its memory limit on each."""

from __future__ import annotations

import os
import sys

#: The daemon sets these variables for each worker, and no caller or snapshot changes them.
OWN_VARIABLES = _VISIBLE, _GRANT, _GPUS, _LIMIT, _, CLAIM = (
    b"CUDA_VISIBLE_DEVICES",
    b"GPUD_GRANT",
    b"GPUD_GPUS",
    b"GPUD_MEMORY_LIMIT",
    b"GPUD_SHARED_MEMORY",
    b"GPUD_CLAIM",
)

#: Set for the children of a worker that has a GPU.
IN_LEARNER = "GPUD_IN_LEARNER"

#: The environment that the worker began with, or has claimed since. Empty in any other process.
first_environment: dict[bytes, bytes] = {}


def is_in_a_learner() -> bool:
    """Whether this is a worker, a process that one has started, or a fork server."""
    return "gpud._worker.entry" in sys.modules or IN_LEARNER in os.environ


def gpus() -> list[bytes]:
    """The UUIDs of the learner's GPUs."""
    return [each for each in first_environment.get(_GPUS, b"").split(b",") if each]


def is_unclaimed() -> bool:
    """Whether the learner's GPUs are only offered to it, as far as this process has heard."""
    return CLAIM in (first_environment or os.environb)


def limits() -> list[int]:
    """The learner's limit on each of its devices, if it has one."""
    return [int(each) for each in first_environment.get(_LIMIT, b"").split(b",") if each]
