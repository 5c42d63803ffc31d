"""Checks the options that `gpud.learner` and `gpud.isolated` share."""

from __future__ import annotations

import datetime
import math
import numbers
from typing import Any, TypeAlias

from gpud._mirror import randomness
from gpud._system.errors import InvalidRequest

#: Bytes, or a size as the daemon reads it: "8GiB", "50%".
Size: TypeAlias = int | str | None
#: Seconds, or a duration as the daemon reads it: "30m".
Duration: TypeAlias = float | str | datetime.timedelta | None


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


class Options:
    """A learner's options, with their types checked. The daemon checks their values."""

    def __init__(
        self,
        name: str | None,
        device: object,
        gpus: int,
        seed: int | None = None,
        memory: Size = None,
        exclusive: bool = False,
        queue_timeout: Duration = None,
        recover: Duration = None,
    ) -> None:
        if seed is not None and not (_is_count(seed) and 0 <= seed < 1 << 63):
            raise InvalidRequest(f"seed={seed!r} is not a seed", "give a whole number, 0 or more")
        if not isinstance(exclusive, bool):
            raise InvalidRequest(f"exclusive={exclusive!r} is not a bool", "give True or False")
        admission = {
            "memory": _size(memory),
            "exclusive": exclusive,
            "queue_timeout": _duration(queue_timeout, "queue_timeout"),
        }
        self.given: dict[str, Any] = {"name": name, "device": device, "gpus": gpus, "seed": seed}
        self.given |= admission
        self.seeds = None if seed is None else dict.fromkeys(randomness.MODULES, int(seed))
        if not isinstance(name, str | None):
            raise InvalidRequest(f"name={name!r} is not a string", f"write name={str(name)!r}")
        if not _is_count(gpus) or not 0 <= gpus < 1 << 16:
            raise InvalidRequest(f"gpus={gpus!r} is not a number of GPUs", "give 0, 1, 2 and so on")
        #: The fields of a CreateLearnerRequest.
        self.request: dict[str, Any] = {
            "name": name,
            "device": device_text(device),
            "gpus": int(gpus),
            "recover": _duration(recover, "recover"),
            **admission,
        }


def _is_amount(value: Any) -> bool:
    return (
        isinstance(value, numbers.Real)
        and not isinstance(value, bool)
        and 0 <= float(value) < math.inf
    )


def _size(memory: Any) -> str | None:
    if isinstance(memory, str | None):
        return memory
    # 8e9 is a number of bytes, but 1.0 is more likely meant as a share.
    if _is_amount(memory) and memory == int(memory) and (_is_count(memory) or memory >= 1 << 20):
        return f"{int(memory)}B"
    hint = 'give a number of bytes, or a string such as "8GiB" or "50%"'
    raise InvalidRequest(f"memory={memory!r} is not a size", hint)


def _duration(timeout: Any, option: str) -> str | None:
    if isinstance(timeout, str | None):
        return timeout
    seconds = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
    if _is_amount(seconds):
        return f"{float(seconds):.3f}s"
    hint = 'give a number of seconds, a timedelta, or a string such as "30m"'
    raise InvalidRequest(f"{option}={timeout!r} is not a duration", hint)


def device_text(device: object) -> str | None:
    if device is None:
        return None
    # The text of a number or a torch.device is a name that the daemon reads.
    return ",".join(map(str, device)) if isinstance(device, list | tuple) else str(device)
