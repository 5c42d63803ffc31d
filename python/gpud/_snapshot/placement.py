"""Chooses a tensor's device when its learner is restored, perhaps on another kind of device.

A place is a device's name, `HOST` or `FOLLOWS`.
"""

from __future__ import annotations

import re
from typing import Any

from gpud._system import grant

#: On the host by choice, wherever the learner is.
HOST = "host"
#: On the host because the learner has no GPU.
FOLLOWS = "follows"

#: Variables of these names that hold a device's name follow a move, as a `torch.device` does.
NAMES = frozenset({"device", "_device", "DEVICE", "dev"})
_DEVICE = re.compile(r"cpu|cuda(:\d+)?")


def of(device: str) -> str:
    if device != "cpu":
        return device
    return HOST if grant.gpus() else FOLLOWS


def device_for(place: str) -> str:
    count = len(grant.gpus())
    kind, _, index = place.partition(":")
    if kind not in (HOST, FOLLOWS, "cuda"):
        return place
    if kind == HOST or not count:
        return "cpu"
    return "cuda" if place == "cuda" else f"cuda:{int(index or 0) % count}"


def named_in(variables: dict[str, Any]) -> dict[str, str]:
    """The place of each of these variables that names a device."""
    return {
        name: of(value)
        for name in NAMES
        if type(value := variables.get(name)) is str and _DEVICE.fullmatch(value)
    }


def rename(variables: dict[str, Any], named: dict[str, str]) -> None:
    for name in named.keys() & variables.keys():
        # A bare "cuda" also serves where a device's type is wanted, as by autocast.
        variables[name] = device_for("cuda" if named[name] == FOLLOWS else named[name])
