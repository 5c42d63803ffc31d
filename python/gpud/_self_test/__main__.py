"""Runs each check, and prints its row for `gpud doctor` as a line of JSON.

The doctor has made sure that the GPU has room.
"""

from __future__ import annotations

import argparse
import json

from gpud._self_test.checks import CHECKS
from gpud._self_test.judging import Failed, Gpu, Unchecked
from gpud._system.errors import NotAdmitted


def main() -> None:
    parser = argparse.ArgumentParser("gpud._self_test")
    parser.add_argument("uuid")
    parser.add_argument("--shared", action="store_true")
    parser.add_argument("--unmetered", action="store_true")
    asked = parser.parse_args()
    gpu = Gpu(asked.uuid, is_shared=asked.shared, is_metered=not asked.unmetered)
    for topic, check in CHECKS.items():
        try:
            verdict, text = "ok", check(gpu)
        except Unchecked as why:
            verdict, text = "unchecked", str(why)
        except NotAdmitted:
            # Its message names the users who hold the memory.
            verdict, text = "unchecked", "the GPU no longer had room"
        except Failed as why:
            verdict, text = "failed", str(why)
        except Exception as error:
            # Later lines are a worker's output.
            first_line = str(error).partition("\n")[0]
            verdict, text = "failed", f"{type(error).__name__}: {first_line}"
        print(json.dumps({"topic": topic, "verdict": verdict, "text": text}), flush=True)


if __name__ == "__main__":
    main()
