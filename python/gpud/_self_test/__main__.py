"""Runs each check, and prints its row for `gpud doctor` as a line of JSON.

The doctor has made sure that the GPU has room.
"""

from __future__ import annotations

import argparse
import ctypes
import json
import signal
from collections.abc import Callable

from gpud._self_test.checks import CHECKS, NEED_TORCH
from gpud._self_test.judging import Failed, Gpu, Unchecked
from gpud._system.errors import LearnerDestroyed, NotAdmitted

_PR_SET_PDEATHSIG = 1


def _run(check: Callable[[Gpu], str], gpu: Gpu) -> tuple[str, str]:
    """The verdict, and what was seen."""
    try:
        return "ok", check(gpu)
    except Unchecked as why:
        return "unchecked", str(why)
    except Failed as why:
        return "failed", str(why)
    # The messages of these two name other users.
    except NotAdmitted:
        return "unchecked", "the GPU no longer had room"
    except LearnerDestroyed:
        return "unchecked", "someone destroyed its learner"
    except Exception as error:
        # Later lines are a worker's output.
        first_line = str(error).partition("\n")[0]
        return "failed", f"{type(error).__name__}: {first_line}"


def main() -> None:
    parser = argparse.ArgumentParser("gpud._self_test")
    parser.add_argument("uuid")
    parser.add_argument("--shared", action="store_true")
    parser.add_argument("--unmetered", action="store_true")
    asked = parser.parse_args()
    gpu = Gpu(asked.uuid, is_shared=asked.shared, is_metered=not asked.unmetered)
    skipped: tuple[str, ...] = ()
    for topic, check in CHECKS.items():
        if topic in skipped:
            verdict, text = "unchecked", "it needs a torch that computes on the GPU"
        else:
            verdict, text = _run(check, gpu)
        if topic == "torch" and verdict != "ok":
            skipped = NEED_TORCH
        print(json.dumps({"topic": topic, "verdict": verdict, "text": text}), flush=True)


if __name__ == "__main__":
    # If the doctor is killed, so is this process, and its learners end with it.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    main()
