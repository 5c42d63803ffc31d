"""Runs `gpud batch-size`. The CLI has checked the flags, and passes them as JSON."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import signal
import sys
import traceback
import warnings
from typing import Any

from gpud._client import session, warming
from gpud._sizing import questions
from gpud._sizing.plan import Blank, NamedData, Plan
from gpud._sizing.search import Probe
from gpud._system.errors import Error, InvalidRequest
from gpud._system.units import format_bytes


def main(text: str) -> None:
    warming.stop()
    request = json.loads(text)
    sys.argv[:] = ["gpud batch-size"]
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        # What the model prints is not the result.
        with contextlib.redirect_stdout(sys.stderr):
            result = _answer(_plan(**request), request["options"])
    except Error as error:
        sys.exit(f"error: {error}")
    except Exception as error:
        sys.exit(f"error: {traceback.format_exception_only(error)[0].strip()}")
    except KeyboardInterrupt:
        session.current().close()
        _die_of(signal.SIGINT)
    else:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        print(result, flush=True)
        signal.signal(signal.SIGPIPE, signal.SIG_IGN)


def _plan(file: str, entry: str, data: list[Any] | None, options: dict[str, Any]) -> Plan:
    if not os.path.isfile(file):
        raise InvalidRequest(f"there is no file {file}", "give --model as FILE.py:FUNCTION")
    shapes, dtypes = options["shape"], [each.lower() for each in options["dtype"]] or [None]
    blanks = [Blank(tuple(shape), dtypes[at % len(dtypes)]) for at, shape in enumerate(shapes)]
    sample = options["sample"] or (blanks[0] if len(blanks) == 1 else tuple(blanks))
    if data:
        if not os.path.isfile(data[0]):
            hint = "give --data as a file of arrays, or as FILE.py:FUNCTION"
            raise InvalidRequest(f"there is no file {data[0]}", hint)
        names = options["inputs"] or "", options["targets"] or ""
        sample = NamedData(data[0], data[1], dict(options["data_arg"]), options["workers"], *names)
    return Plan(
        factory=entry,
        sample=sample,
        train=not options["inference"],
        loss=options["loss"],
        optimizer=options["optimizer"],
        step=options["step"],
        precision=(options["precision"] or "fp32").lower(),
        source=file,
        args=dict(options["arg"]),
    )


def _answer(plan: Plan, options: dict[str, Any]) -> str:
    if options["estimate"]:
        found = questions.estimate(plan, options["estimate"], options["device"])
        fields = dataclasses.asdict(found) | {"total_bytes": found.total_bytes}
        return json.dumps(fields, indent=2) if options["json"] else repr(found)
    answer = questions.largest_batch(
        plan, options["memory"], options["at_most"], options["device"], _report
    )
    if options["json"]:
        return json.dumps(dataclasses.asdict(answer), indent=2)
    used, budget = format_bytes(answer.peak_bytes), format_bytes(answer.budget_bytes)
    print(f"a batch of {answer.batch_size} took {used} of {budget} on {answer.device}")
    # Alone on standard output, for $(gpud batch-size ...).
    return str(answer.batch_size)


def _report(probe: Probe) -> None:
    peak = "out of memory" if probe.peak_bytes is None else format_bytes(probe.peak_bytes)
    print(f"tried {probe.batch_size}: {'fits' if probe.fits else 'too large'} ({peak})")


def _die_of(number: int) -> None:
    """Dies of the signal, since a shell stops a script for Ctrl-C only if the command does."""
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
