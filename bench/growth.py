"""Rows on growth: what each operation costs when ten times as much is alive."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import gpud
import procs
import subjects
from figures import Line, Samples, at_most, timed, typical, within
from rig import Rig
from starts import daemon_pid

#: A cost that rose with the number alive would be ten times as high.
_FLAT = within(1.25)
_STATUS = "Status"


def _grow(
    rig: Rig,
    sizes: tuple[int, int],
    noun: str,
    make: Callable[[], Any],
    measure: Callable[[Any], dict[str, float]],
    rounds: int = 2,
    at_its_largest: Callable[[], None] = lambda: None,
) -> Iterator[Line]:
    """Measures at the small size both before and after the large, which cancels a steady drift."""
    found: dict[str, dict[str, Samples]] = {}
    alive: list[Any] = []
    small, large = sizes
    try:
        for column, size in [("base", small), ("gpud", large)] * rounds + [("base", small)]:
            while len(alive) < size:
                alive.append(make())
            while len(alive) > size:
                alive.pop().__exit__()
            rig.rest(2)
            for _ in range(rig.choose(5, 1)):
                figures = measure(alive[0]) | {_STATUS: typical(3, gpud.status)}
                for what, seconds in figures.items():
                    found.setdefault(what, {}).setdefault(column, []).append(seconds)
            if column == "gpud":
                at_its_largest()
    finally:
        for each in alive:
            each.__exit__()
    for what, samples in found.items():
        target = at_most(0.02, "20 ms") if what == _STATUS else _FLAT
        label = f"{what}, with {large:,} against {small:,} {noun}"
        yield Line(label, samples, [target], table="Growth")


def learners(rig: Rig) -> Iterator[Line]:
    """Each operation with few alive, then ten times as many, then few again."""
    sizes = rig.choose((10, 100), (1, 2))
    rig.require_memory(sizes[1] * 40 * procs.MIB)
    idle: Samples = []

    def make() -> Any:
        return gpud.learner(subjects.Small, device="cpu")

    def measure(oldest: Any) -> dict[str, float]:
        rig.rest()
        create, new = timed(make)
        rig.rest()
        destroy = timed(new.destroy)[0]
        call = typical(rig.choose(200, 3), oldest.empty)
        return {"New learner": create, "Destroy": destroy, "Empty call": call}

    def watch_the_daemon() -> None:
        # As long as the daemon's slowest round, in which it measures each idle learner once.
        daemon, seconds = daemon_pid(), rig.choose(15, 0.1)
        rig.rest(1)
        before = procs.cpu_seconds(daemon)
        time.sleep(seconds)
        idle.append(100 * (procs.cpu_seconds(daemon) - before) / seconds)

    watch_the_daemon()
    target, unit = [at_most(0.05, "0.05%")], "% of a core"
    yield Line(
        "Idle daemon, with no learner", {"gpud": [idle.pop()]}, target, unit=unit, table="Growth"
    )
    yield from _grow(rig, sizes, "learners", make, measure, at_its_largest=watch_the_daemon)
    label = f"Idle daemon, with {sizes[1]} learners"
    yield Line(label, {"gpud": idle}, target, unit=unit, table="Growth")


@contextlib.contextmanager
def _handle_costs(rig: Rig, nbytes: int, repeats: int) -> Iterator[tuple[Any, Any]]:
    """How to make one more handle of this size, and how to measure one."""
    data = subjects.ones(nbytes)
    with rig.workers("gpud") as workers:

        def measure(oldest: Any) -> dict[str, float]:
            shares, new = zip(*(timed(gpud.share, data) for _ in range(repeats)), strict=True)
            releases = [timed(each.release)[0] for each in new]
            rig.rest()
            passing = typical(rig.choose(30, 3), workers["gpud"].call, "read_ends", oldest)
            middle = repeats // 2
            return {
                "Share one more": sorted(shares)[middle],
                "Pass a handle": passing,
                "Release": sorted(releases)[middle],
            }

        yield lambda: gpud.share(data), measure


def handles(rig: Rig) -> Iterator[Line]:
    with _handle_costs(rig, 4096, repeats=9) as (make, measure):
        yield from _grow(rig, rig.choose((100, 1000), (2, 20)), "handles", make, measure)


def shared_bytes(rig: Rig) -> Iterator[Line]:
    rig.require_memory(12 * rig.nbytes)
    with _handle_costs(rig, rig.nbytes, repeats=1) as (make, measure):
        yield from _grow(rig, (1, 10), f"handles of {rig.size}", make, measure, rounds=1)
