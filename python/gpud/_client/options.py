"""The options that `gpud.learner` and `gpud.isolated` share."""

from __future__ import annotations

import numbers
from typing import Any

from gpud._errors import InvalidRequest
from gpud._wire import randomness


def _is_count(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


class Options:
    """Checks their types. The daemon checks their values."""

    def __init__(
        self, name: str | None, device: object, gpus: int, seed: int | None = None
    ) -> None:
        if seed is not None and not (_is_count(seed) and 0 <= seed < 1 << 63):
            raise InvalidRequest(f"seed={seed!r} is not a seed", "give a whole number, 0 or more")
        self.given: dict[str, Any] = {"name": name, "device": device, "gpus": gpus, "seed": seed}
        self.seeds = None if seed is None else dict.fromkeys(randomness.MODULES, int(seed))
        if not isinstance(name, str | None):
            raise InvalidRequest(f"name={name!r} is not a string", f"write name={str(name)!r}")
        if not _is_count(gpus) or not 0 <= gpus < 1 << 16:
            raise InvalidRequest(f"gpus={gpus!r} is not a number of GPUs", "give 0, 1, 2 and so on")
        #: The fields of a CreateLearnerRequest.
        self.request: dict[str, Any] = {"name": name, "device": _device(device), "gpus": int(gpus)}


def _device(device: object) -> str | None:
    if device is None:
        return None
    # The text of a number or a torch.device is a name that the daemon reads.
    return ",".join(map(str, device)) if isinstance(device, list | tuple) else str(device)
