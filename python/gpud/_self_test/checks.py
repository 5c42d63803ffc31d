"""Each check returns what it saw, or raises. None holds 3 GiB, and none waits for room."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

from gpud._client import api
from gpud._self_test import subjects
from gpud._self_test.judging import Failed, Gpu, Unchecked
from gpud._self_test.subjects import BALLAST_BYTES, MIB
from gpud._system.errors import MemoryLimitExceeded
from gpud._system.units import format_bytes

_LIMIT_BYTES = 2048 * MIB
#: With a context, this is further over the small limit than the daemon ever tolerates.
_SMALL_LIMIT_BYTES, _EXCESSIVE_BYTES = 1024 * MIB, 1600 * MIB
#: The daemon measures about once a second.
_PATIENCE_SECONDS = 20


@contextlib.contextmanager
def _learner(gpu: Gpu, factory: object = dict, limit: int = _LIMIT_BYTES) -> Iterator[Any]:
    memory = limit if gpu.is_metered else None
    learn = api.learner(factory, device=gpu.uuid, memory=memory, queue_timeout=0, seed=1)
    try:
        yield learn
    finally:
        api.destroy(learn)


def check_torch(gpu: Gpu) -> str:
    with _learner(gpu) as learn:
        is_usable, text = api.apply(learn, subjects.describe_torch)
    if not is_usable:
        raise Unchecked(text)
    return str(text)


def _require_limits(gpu: Gpu) -> None:
    if not gpu.is_metered:
        raise Unchecked("the driver gives no memory figures, so a learner can have no limit")


def check_destroy(gpu: Gpu) -> str:
    with _learner(gpu) as learn:
        api.apply(learn, subjects.leak, BALLAST_BYTES)
        pids = api.info(learn).pid, api.apply(learn, subjects.fork_a_loader)
        free = gpu.free_bytes()
        receipt = api.destroy(learn)
    if any(os.path.exists(f"/proc/{pid}") for pid in pids):
        raise Failed("the worker or its forked child outlived the destroy")
    return f"a worker and its forked child ended; {gpu.check_return(receipt, BALLAST_BYTES, free)}"


def check_park(gpu: Gpu) -> str:
    with _learner(gpu, subjects.Trainer) as unbroken:
        expected = unbroken.fit(), unbroken.fit()
    with _learner(gpu, subjects.Trainer) as learn:
        if learn.fit() != expected[0]:
            raise Unchecked("two runs with one seed differ here, even without a parking")
        free = gpu.free_bytes()
        receipt = api.park(learn)
        # Wrong losses are a failure even where the memory cannot be measured.
        doubt = None
        try:
            evidence = gpu.check_return(receipt, BALLAST_BYTES, free)
        except Unchecked as why:
            evidence = doubt = str(why)
        if (losses := learn.fit()) != expected[1]:
            raise Failed(f"after a parking the losses were {losses}, and not {expected[1]}")
    text = f"training went on with the same bits; {evidence}"
    if doubt:
        raise Unchecked(text)
    return text


def check_cap(gpu: Gpu) -> str:
    _require_limits(gpu)
    limit = format_bytes(_LIMIT_BYTES)
    with _learner(gpu) as learn:
        # Twice, since the learner must outlive the error and have its memory again.
        taken = [api.apply(learn, subjects.fill, _LIMIT_BYTES) for _ in range(2)]
    if max(taken) >= _LIMIT_BYTES:
        raise Failed(f"torch took all of a {limit} limit for tensors, and a context besides")
    text = f"torch ran out of memory at {format_bytes(min(taken))} of tensors under a {limit} limit"
    if min(taken) < _LIMIT_BYTES // 4:
        raise Failed(text)
    return f"{text}, and the learner went on"


def check_limit(gpu: Gpu) -> str:
    _require_limits(gpu)
    limit = format_bytes(_SMALL_LIMIT_BYTES)
    with _learner(gpu, limit=_SMALL_LIMIT_BYTES) as learn:
        try:
            api.apply(learn, subjects.leak, _EXCESSIVE_BYTES)
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while time.monotonic() < deadline:
                api.apply(learn, lambda _: time.sleep(0.1))
        except MemoryLimitExceeded as error:
            if error.receipt is None or error.receipt.outcome not in ("verified", "unknown"):
                raise Failed(f"a learner over its limit was ended, but {error.receipt}") from None
            held = format_bytes(error.used_bytes)
            return f"a learner that held {held} under a {limit} limit was ended"
        if not (used := api.info(learn).used_bytes):
            raise Unchecked("the driver gives no learner's figure, so none is ended for its limit")
    raise Failed(f"a learner held {format_bytes(used)} under a {limit} limit, and was not ended")


#: By the topic of their rows.
CHECKS: dict[str, Callable[[Gpu], str]] = {
    "torch": check_torch,
    "destroy": check_destroy,
    "park": check_park,
    "cap": check_cap,
    "limit": check_limit,
}
#: These are not tried unless the check of torch has passed.
NEED_TORCH = "park", "cap"
