"""Rows on a GPU. They need neither Ray nor numpy."""

import dataclasses
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import calls
import gpud
import subjects
from figures import Line, Samples, Skipped, timed
from rig import Rig

_WIDTH = 1024


def _device(rig: Rig) -> str:
    if rig.gpu == "cuda" and all(each.id == "cpu" for each in gpud.status().devices):
        raise Skipped("there is no GPU")
    return rig.gpu


def _placed(rig: Rig, line: Line) -> Line:
    """A trial of these rows on the CPU must not be taken for a GPU's figures."""
    label = line.label if rig.gpu == "cuda" else f"{line.label} (on cpu, not a GPU)"
    return dataclasses.replace(line, label=label, table="GPU")


def _stepped(device: str, ballast_bytes: int = 0) -> Any:
    learn = gpud.learner(subjects.Trainer, device, _WIDTH, ballast_bytes, device=device)
    learn.fit(1)
    return learn


def _verified(receipt: gpud.Receipt) -> None:
    if receipt.outcome == "unknown":
        # In some containers the driver lists no process.
        raise Skipped(f"no receipt can be verified here: {receipt.reason}")
    if not receipt.verified:
        raise RuntimeError(f"the time would mean nothing, as the receipt says: {receipt}")


def first_step(rig: Rig) -> Iterator[Line]:
    """To the end of the first CUDA step, and from a destroy to its verified receipt."""
    device = _device(rig)
    source = f"import subjects; print(subjects.Trainer({device!r}, {_WIDTH}).fit(1), flush=True)"

    def start(column: str) -> float:
        if column == "gpud":
            seconds, learn = timed(_stepped, device)
            learn.destroy()
            return seconds
        command, here = [sys.executable, "-c", source], Path(__file__).parent
        with subprocess.Popen(command, cwd=here, stdout=subprocess.PIPE) as process:
            assert process.stdout is not None
            seconds, loss = timed(process.stdout.readline)
        if not loss:
            raise RuntimeError("a new interpreter could not take a step")
        return seconds

    def destroy(column: str) -> float:
        seconds, receipt = timed(_stepped(device, rig.nbytes).destroy)
        _verified(receipt)
        return seconds

    # The fork server's imports are paid once.
    _stepped(device).destroy()
    samples = rig.compare(3, start, "gpud base")
    yield _placed(rig, Line("New learner, to its first step", samples, base="new interpreter"))
    samples = rig.compare(5, destroy, "gpud")
    yield _placed(rig, Line(f"Destroy holding {rig.size}, until verified", samples))


def park(rig: Rig) -> Iterator[Line]:
    """`gpud.park`, and the next call, which restores the learner."""
    device = _device(rig)
    rig.require_memory(3 * rig.nbytes)
    restores: Samples = []
    with _stepped(device, rig.nbytes) as learn:
        weights = learn.weight_sum()

        def sample(column: str) -> float:
            seconds, receipt = timed(gpud.park, learn)
            _verified(receipt)
            rig.rest()
            restore, restored = timed(lambda: learn.weight_sum())
            assert restored == weights
            restores.append(restore)
            return seconds

        parks = rig.compare(5, sample, "gpud")
    yield _placed(rig, Line(f"Park holding {rig.size}, until verified", parks))
    yield _placed(rig, Line("Restore it, to the next call's reply", {"gpud": restores}))


def training(rig: Rig) -> Iterator[Line]:
    """As the row `training`, with a wider model."""
    for line in calls.training(rig, _device(rig), _WIDTH):
        yield _placed(rig, line)
