"""Values that were read from a learner and are still held: their cost, and changes to them."""

import sys

import gpud
import pytest
from workloads import Box

pytestmark = pytest.mark.usefixtures("no_torch")


def work_of(call):
    """How many functions the client runs for a call. Unlike time, it is the same on any machine."""
    counts = []
    for _ in range(15):
        events = []
        sys.setprofile(lambda *event, seen=events: seen.append(None))
        try:
            call()
        finally:
            sys.setprofile(None)
        counts.append(len(events))
    return sorted(counts)[len(counts) // 2]


@pytest.mark.parametrize("kind", ["array", "dict", "items"])
def test_many_held_values_are_checked_in_bulk(kind):
    numpy = pytest.importorskip("numpy")
    rows = gpud.learner(lambda: [{"row": [n]} for n in range(1000)])
    learn = rows if kind == "items" else gpud.learner(Box, kwargs={"dict": {"loss": [0.5]}})
    if kind == "array":
        learn.array = numpy.ones(3)
    alone = work_of(lambda: gpud.apply(learn, id))
    held = [learn[n] if kind == "items" else getattr(learn, kind) for n in range(1000)]
    assert work_of(lambda: gpud.apply(learn, id)) < 2 * alone
    assert len(held) == 1000


def test_a_change_reaches_the_next_call_among_many_held_values():
    learn = gpud.learner(Box, kwargs={"hypers": {"lr": 0}, "rows": [[n] for n in range(200)]})
    hypers, rows, log = learn.hypers, learn.rows, []
    for step in range(200):
        if step % 50 == 49:
            hypers["lr"] = step
            rows[step].append("seen")
            assert gpud.apply(learn, lambda box, at: box.rows[at], step) == [step, "seen"]
        log.append(learn.hypers)
        assert log[-1] == hypers
    log[-1]["momentum"] = hypers.pop("lr")
    rows.reverse()
    assert learn.hypers == {"momentum": 199}
    rows[0].append("first")
    assert learn.rows[0] == [199, "seen", "first"]


@pytest.mark.parametrize("name", ["array", "dict"])
def test_a_change_in_the_middle_of_a_log_reaches_the_next_call(name):
    numpy = pytest.importorskip("numpy")
    learn = gpud.learner(lambda: Box(array=numpy.zeros(1), dict={0: 0}))
    log = [getattr(learn, name) for _ in range(300)]
    log[100][0] = 1
    assert getattr(learn, name)[0] == 1
