"""Computes an estimate or the largest batch size, for the Python API and the command line."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from gpud._client import session
from gpud._sizing.api import Estimate
from gpud._sizing.curve import LARGEST, Curve, Line
from gpud._sizing.plan import Plan
from gpud._sizing.search import Probe, Search
from gpud._sizing.workers import TooSmall, Workers
from gpud._system.errors import InvalidRequest, warn
from gpud._system.units import format_bytes

#: An estimate this many times the budget needs no probe to confirm that it does not fit.
_HOPELESS = 1.5
#: A budget this little above what is free changes the answer by less than the search resolves.
_NEARLY = 1.02
_SHRINK = "allow more memory, or use a smaller model or sample, or an optimiser with less state"


@dataclass(frozen=True)
class Answer:
    batch_size: int
    budget_bytes: int
    #: What the steps at that size needed, with the context.
    peak_bytes: int | None
    device: str
    #: Why the model could not be traced.
    reason: str | None
    probes: list[Probe]


def estimate(plan: Plan, batch_size: int, device: object) -> Estimate:
    if batch_size > LARGEST:
        raise InvalidRequest(f"a batch of {batch_size} is too large", f"give at most {LARGEST}")
    workers = Workers(device)
    study = workers.study(plan, batch_size)
    if study.curve is None:
        raise InvalidRequest(
            f"the model cannot be traced ({study.reason}), "
            f"and a real batch of {batch_size} does not fit in the free memory of {workers.name}",
            "gpud.max_batch_size(factory, sample), or `gpud batch-size` without --estimate, "
            "finds the largest that does",
        )
    line = study.curve.line_at(batch_size)
    return Estimate(
        batch_size=batch_size,
        peak_bytes=line.at(batch_size),
        fixed_bytes=line.fixed,
        per_sample_bytes=line.per_sample,
        parameter_bytes=study.parameter_bytes,
        context_bytes=study.context_bytes,
        device=workers.name,
        method="traced" if study.reason is None else "measured",
        reason=study.reason,
    )


def largest_batch(
    plan: Plan,
    memory: int | str | None,
    at_most: int | None,
    device: object,
    report: Callable[[Probe], None] = lambda probe: None,
) -> Answer:
    workers = Workers(device)
    asked, free = _budget(workers, memory)
    budget, is_short = min(asked, free), asked > free * _NEARLY
    shortage = InvalidRequest(
        f"{format_bytes(asked)} was asked for, but only {format_bytes(free)} of "
        f"{workers.name} can be used now, so the largest batch cannot be tried",
        f'leave `memory` out to use what is free, or give at most "{free >> 20}MiB"',
    )
    # With `at_most`, the answer may not depend on the memory that is missing.
    if is_short and at_most is None:
        raise shortage
    at_most = min(at_most or LARGEST, LARGEST)
    study = workers.study(plan, at_most, budget)
    refusal = f"no batch fits in {format_bytes(budget)} on {workers.name}"
    if study.curve is not None:
        least = study.curve.at(1) + study.context_bytes
        refusal += (
            f": one example needs about {format_bytes(least)}, of which the weights are "
            f"{format_bytes(study.parameter_bytes)} and the context "
            f"{format_bytes(study.context_bytes)}"
        )
        if least > budget * _HOPELESS or study.context_bytes >= budget:
            raise InvalidRequest(refusal, _SHRINK)
    # No curve means that even a small batch ran out of memory, so start low.
    curve = study.curve or Curve((Line(0, budget // 4 + 1),))
    search = Search(curve, study.context_bytes, budget, at_most)
    while (size := search.next()) is not None:
        try:
            search.probes.append(workers.probe(plan, size, budget))
        except TooSmall:
            if at_most == 1:
                raise InvalidRequest("batch norm needs 2 examples", "allow a batch of 2") from None
            raise InvalidRequest(f"{refusal}, and batch norm needs 2 examples", _SHRINK) from None
        report(search.probes[-1])
    if is_short and search.best < at_most:
        raise shortage
    if workers.crash is not None:
        if not search.best:
            raise workers.crash
        warn(
            f"a larger batch crashed its worker, probably for want of memory: {workers.crash.cause}"
        )
    if not search.best:
        peak = search.probes[-1].peak_bytes
        seen = "ran out of memory" if peak is None else f"took {format_bytes(peak)}"
        raise InvalidRequest(f"{refusal}; real steps {seen}", _SHRINK)
    peak = next(each.peak_bytes for each in search.probes if each.batch_size == search.best)
    return Answer(search.best, budget, peak, workers.name, study.reason, search.probes)


def _budget(workers: Workers, memory: int | str | None) -> tuple[int, int]:
    """The bytes that were asked for, and those that are free."""
    total, free = workers.locate()
    if isinstance(memory, str):
        memory = int(session.current().ask("size", text=memory, total=total))
    return free if memory is None else memory, free
