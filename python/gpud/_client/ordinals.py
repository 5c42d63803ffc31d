"""Adds a hint to the error of code that names a GPU by the machine's number, not the worker's."""

from __future__ import annotations

import contextlib
import re
from typing import Any

from gpud._client.annotation import append_to

#: How CUDA and torch say that a number is too large, and that there is no GPU at all.
_TOO_LARGE = re.compile(r"(?i)invalid device (ordinal|id|argument)|< num_gpus|device_count\(\) is")
_NONE = re.compile(r"No CUDA GPUs are available|no CUDA-capable device")


def add_hint(error: BaseException, devices: list[dict[str, Any]]) -> None:
    gpus = [each["name"] for each in devices if each["id"] != "cpu"]
    names = ", ".join(f"cuda:{index}" for index in range(len(gpus)))
    hint = (
        f"this learner has the machine's {', '.join(gpus)}, and its code sees only {names}; "
        'write "cuda", or ask for more GPUs'
    )
    # `str` of the user's exception may raise.
    with contextlib.suppress(Exception):
        if gpus and _TOO_LARGE.search(str(error)):
            append_to(error, f"hint: {hint}")
        elif not gpus and _NONE.search(str(error)):
            append_to(error, 'hint: this learner has no GPU; device="cuda" asks for one')
