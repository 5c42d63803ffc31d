"""Samples, the lines that they make, and the targets that a line is held to."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

Samples = list[float]
#: The median of each column that was measured.
Medians = dict[str, float]


class Skipped(Exception):
    """A row cannot be measured on this machine."""


class Target(NamedTuple):
    text: str
    #: Raises KeyError if a column that it needs was not measured.
    holds: Callable[[Medians], bool]


def faster_than_ray(times: float) -> Target:
    text = "ahead of Ray" if times == 1 else f"{times:g}x faster than Ray"
    return Target(text, lambda m: m["gpud"] * times <= m["ray"])


def within(times: float, or_seconds: float = 0) -> Target:
    text = f"at most {times:g}x" + (f", or {or_seconds * 1000:g} ms more" if or_seconds else "")

    def holds(m: Medians) -> bool:
        return m["gpud"] <= m["base"] * times or 0 <= m["gpud"] - m["base"] <= or_seconds

    return Target(text, holds)


def at_least(times: float) -> Target:
    return Target(f"at least {times:g}x", lambda m: m["gpud"] >= m["base"] * times)


def at_most(limit: float, shown: str) -> Target:
    return Target(f"at most {shown}", lambda m: m["gpud"] <= limit)


@dataclass
class Line:
    label: str
    #: By column: "gpud", "ray", and "base" for what gpud is compared with.
    samples: dict[str, Samples]
    targets: list[Target] = field(default_factory=list)
    #: What the base is.
    base: str = ""
    unit: str = "s"
    table: str = "Costs"

    def summary(self, judge: bool) -> dict[str, Any]:
        columns = {name: _describe(each) for name, each in self.samples.items() if each}
        medians = {name: column["median"] for name, column in columns.items()}
        ours = medians["gpud"]
        return {
            "table": self.table,
            "label": self.label,
            "unit": self.unit,
            "base_is": self.base,
            **columns,
            "ray_over_gpud": medians["ray"] / ours if "ray" in medians and ours else None,
            "gpud_over_base": ours / medians["base"] if medians.get("base") else None,
            "targets": [
                {"text": each.text, "holds": _verdict(each, medians) if judge else None}
                for each in self.targets
            ],
        }


def _describe(samples: Samples) -> dict[str, Any]:
    low, median, high = (
        statistics.quantiles(samples, n=4, method="inclusive") if samples[1:] else samples * 3
    )
    return {"median": median, "quartiles": [low, high], "samples": samples}


def _verdict(target: Target, medians: Medians) -> bool | None:
    try:
        return target.holds(medians)
    except KeyError:
        return None


def timed(action: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """The seconds and the result, which is therefore not freed on the clock."""
    start = time.perf_counter()
    result = action(*arguments)
    return time.perf_counter() - start, result


def typical(repeats: int, action: Callable[..., object], *arguments: Any) -> float:
    """The median seconds of something too short to be a sample by itself."""
    return statistics.median(timed(action, *arguments)[0] for _ in range(repeats))
