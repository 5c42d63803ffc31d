"""Rows on what it costs a call to keep the caller's objects and the worker's copies alike."""

from collections.abc import Callable, Iterator
from typing import Any

import gpud
import subjects
import torch
from figures import Line, typical
from rig import GIB, Rig


def _records(count: int) -> list[dict[str, int]]:
    return [{"id": number} for number in range(count)]


def kept_values(rig: Rig) -> Iterator[Line]:
    """Calls to a learner that has kept a value which the caller still holds.

    A global that the worker uses costs the same.
    """
    rig.require_memory(2 * rig.choose(GIB, 8 << 20))
    count, repeats = rig.choose(10_000, 100), rig.choose(100, 5)
    values: dict[str, Callable[[], Any]] = {
        "a dict of settings": lambda: {"rate": 0.1, "layers": [64, 64]},
        f"{count:,} dicts": lambda: _records(count),
        f"{count // 10:,} small tensors": lambda: [torch.ones(3) for _ in range(count // 10)],
        f"a tensor of {rig.choose('1 GiB', '8 MiB')}": lambda: subjects.ones(
            rig.choose(GIB, 8 << 20)
        ),
    }
    for label, make in values.items():
        with gpud.learner(subjects.Small) as holder, gpud.learner(subjects.Small) as bare:
            holder.held = value = make()
            calls = {"gpud": holder.empty, "base": bare.empty}
            samples = rig.compare(7, lambda column: typical(repeats, calls[column]), "gpud base")  # noqa: B023
            yield Line(f"Empty call, while both hold {label}", samples, [], "holding nothing")
        del value

    with gpud.learner(subjects.Small) as learner:
        records = _records(count)
        handle = gpud.share(records)
        given = {"gpud": records, "base": handle}
        samples = rig.compare(7, lambda c: typical(3, learner.count, given[c]), "gpud base")
        yield Line(f"{count:,} dicts as an argument", samples, [], "as a handle")
        log: list[float] = []
        logs = {"gpud": lambda: learner.log(log), "base": learner.empty}
        samples = rig.compare(
            7, lambda c: typical(repeats, lambda: (logs[c](), log.clear())), "gpud base"
        )
        yield Line("A call that appends to the caller's list", samples, [], "an empty call")
