"""The row on the memory report of a learner that holds very many tensors."""

from collections.abc import Iterator
from typing import Any

import gpud
import torch
from figures import Line, timed, within
from gpud._system.collector import without_collections
from rig import Rig

#: Four times as fast as release b13b190, which took 30 times as long as the loop.
_TARGET = within(30 / 4)


def _many(count: int) -> list[torch.Tensor]:
    return [torch.ones(3) for _ in range(count)]


def _list(tensors: list[torch.Tensor]) -> list[Any]:
    """What a report says of each tensor, for a loop that is told where they all are."""
    rows = []
    for at, tensor in enumerate(tensors):
        storage = tensor.untyped_storage()
        looks = tuple(tensor.shape), str(tensor.dtype), str(tensor.device)
        rows.append((storage.data_ptr(), storage.nbytes(), *looks, f"learner[{at}]"))
    return rows


def memory_report(rig: Rig) -> Iterator[Line]:
    """`gpud.memory` of a list of 100,000 tensors, beside a loop that only reads their facts."""
    count = rig.choose(100_000, 100)
    here = _many(count)

    def sample(column: str, libraries: bool) -> float:
        if column == "base":
            # A full collection would double some samples, and so flatter the report.
            with without_collections():
                return timed(_list, here)[0]
        seconds, report = timed(lambda: gpud.memory(learner, libraries=libraries))
        assert len(report.tensors) >= count
        return seconds

    floor = "a loop over them"
    with gpud.learner(_many, count, device="cpu") as learner:
        if not rig.quick:
            samples = rig.compare(5, lambda column: sample(column, True), "gpud base")
            yield Line(f"Memory report of {count:,} tensors", samples, [_TARGET], floor)
        samples = rig.compare(5, lambda column: sample(column, False), "gpud base")
        yield Line(f"Memory report of {count:,} tensors, without libraries", samples, [], floor)
