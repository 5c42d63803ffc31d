"""What the caller writes during a call is merged with the call's writes, or it raises."""

import array
import contextlib
import ctypes
import functools
import importlib
import os
import random
import signal
import sys
import threading

import gpud
import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch
from workloads import Box

MERGED = {
    "column": lambda: torch.zeros(3, 2)[:, 0],
    "complex": lambda: torch.zeros(3, 2, dtype=torch.complex128)[:, 0],
    "array": lambda: np.zeros(6)[::2],
    "text": lambda: np.array(["", "", ""], "U3"),
    "megabyte": lambda: np.zeros(1 << 17),
    "bytearray": lambda: bytearray(3),
    "array.array": lambda: array.array("d", [0, 0, 0]),
}
REFUSED = {
    "large tensor": lambda: torch.zeros(2 << 20),
    "large array": lambda: np.zeros(1 << 20),
    "weight": lambda: torch.zeros(3, requires_grad=True),
    "objects": lambda: np.array([0, 0, 0], object),
    "masked": lambda: np.ma.zeros(3),
    "series": lambda: pd.Series([0, 0, 0]),
    "image": lambda: PIL.Image.new("L", (3, 1)),
}


def put(x, at, value):
    if isinstance(x, PIL.Image.Image):
        return x.putpixel((at, 0), value)
    with torch.no_grad():
        x[at] = value


def head(x):
    if isinstance(x, PIL.Image.Image):
        x = x.tobytes()
    return [complex(each or 0) for each in (x.detach() if torch.is_tensor(x) else x)[:3]]


def keep(box, held):
    box.x = held["x"]


def write_and_then(box, held, at, then):
    if held is not None:
        keep(box, held)
    put(box.x, at, 5)
    then()


def pause(folder):
    for name, mode in ("begun", os.O_WRONLY), ("go", os.O_RDONLY):
        os.close(os.open(f"{folder}/{name}", mode))


@contextlib.contextmanager
def by_callback(write, folder):
    yield gpud.ref(write)


@contextlib.contextmanager
def by_thread(write, folder):
    def run():
        os.close(os.open(f"{folder}/begun", os.O_RDONLY))
        write()
        os.close(os.open(f"{folder}/go", os.O_WRONLY))

    (thread := threading.Thread(target=run, daemon=True)).start()
    yield lambda: pause(folder)
    thread.join()


@contextlib.contextmanager
def by_handler(write, folder):
    def handle(*_):
        write()
        os.close(os.open(f"{folder}/go", os.O_WRONLY))

    def then(pid=os.getpid()):  # noqa: B008
        os.kill(pid, signal.SIGUSR1)
        os.close(os.open(f"{folder}/go", os.O_RDONLY))

    before = signal.signal(signal.SIGUSR1, handle)
    try:
        yield then
    finally:
        signal.signal(signal.SIGUSR1, before)


@pytest.fixture
def folder(tmp_path):
    os.mkfifo(tmp_path / "begun")
    os.mkfifo(tmp_path / "go")
    return str(tmp_path)


def test_writes_to_different_elements_are_merged_and_any_other_keeps_both_versions(folder):
    learn = gpud.learner(Box)

    def run(x, at, writer, is_kept):
        # A weight's changes travel only with a call that passes it.
        is_kept = is_kept and not getattr(x, "requires_grad", False)
        if is_kept:
            gpud.apply(learn, keep, {"x": x})
        with writer(lambda: put(x, 0, 7), folder) as then:
            try:
                gpud.apply(learn, write_and_then, None if is_kept else {"x": x}, at, then)
            except gpud.Conflict as error:
                ((own, theirs),) = error.versions
                assert own is x
                return head(theirs)

    writers = [by_callback, by_thread, by_handler] * 10
    for is_kept in False, True:
        cases = [(name, make, 1) for name, make in (MERGED | REFUSED).items()]
        cases += [(name, make, 0) for name, make in MERGED.items()]
        for writer, (name, make, at) in zip(writers[is_kept:], cases, strict=False):
            theirs = run(x := make(), at, writer, is_kept)
            if name in MERGED and at:
                assert (theirs, head(x)) == (None, [7, 5, 0]), name
            else:
                assert (theirs, head(x)) == ([0, 5, 0] if at else [5, 0, 0], [7, 0, 0]), name
            if name != "weight":
                assert gpud.apply(learn, lambda box: head(box.x)) == head(x), name


def test_a_write_beside_an_argument_or_to_another_of_its_fields_is_no_conflict():
    learn = gpud.learner(Box)
    for whole in torch.zeros(2, 2 << 20), torch.zeros(2, 3), np.zeros((2, 1 << 20)):
        beside = gpud.ref(lambda whole=whole: put(whole[1], 0, 7))
        gpud.apply(learn, write_and_then, {"x": whole[0]}, 1, beside)
        assert whole[:, :2].tolist() == [[0, 5], [7, 0]]
    x = torch.zeros(3)
    gpud.apply(learn, write_and_then, {"x": x}, 1, gpud.ref(lambda: setattr(x, "note", 1)))
    assert gpud.apply(learn, lambda box: box.x.note) == 1
    with pytest.raises(gpud.Conflict):
        mark = gpud.ref(lambda: setattr(x, "grad", torch.ones(3)))
        gpud.apply(learn, lambda box: (setattr(box.x, "grad", torch.zeros(3)), mark()))
    assert gpud.apply(learn, lambda box: box.x.grad.tolist()) == x.grad.tolist() == [1, 1, 1]
    # A part of a table that gets a link of its own is no change to the table.
    gpud.apply(learn, keep, {"x": (table := pd.Series([0, 0], index=[0, 1]))})
    gpud.apply(learn, lambda box, index: put(box.x, 1, 5), table.index)
    assert table.tolist() == [0, 5]


def test_a_closed_object_that_both_change_raises():
    learn = gpud.learner(Box)
    for make, change in [
        (lambda: random.Random(0), lambda each: each.random()),
        (lambda: np.random.default_rng(0), lambda each: each.random()),
        (lambda: np.random.RandomState(0), lambda each: each.random()),
        (lambda: ctypes.c_int(0), lambda each: setattr(each, "value", each.value + 1)),
    ]:
        here = gpud.ref(functools.partial(change, obj := make()))
        with pytest.raises(gpud.Conflict):
            gpud.apply(learn, lambda _, x, do, then: (do(x), do(x), then()), obj, change, here)
        change(local := make())
        assert change(obj) == change(local)


@pytest.mark.slow
def test_a_thread_that_never_stops_writing_loses_nothing():
    learn, stop, counts = gpud.learner(Box), threading.Event(), np.zeros((2, 2000))[:, 0]
    done = [0]

    def count():
        while not stop.is_set():
            counts[0] += 1
            done[0] += 1

    interval, calls = sys.getswitchinterval(), 0
    sys.setswitchinterval(1e-5)
    (thread := threading.Thread(target=count)).start()
    try:
        for _ in range(20):
            with contextlib.suppress(gpud.Conflict):
                gpud.apply(learn, lambda _, x: put(x, 1, x[1] + 1), counts)
                calls += 1
    finally:
        stop.set()
        thread.join()
        sys.setswitchinterval(interval)
    assert counts.tolist() == [done[0], calls]


def test_submitted_calls(folder):
    learn, x = gpud.learner(Box), torch.zeros(3, 2)[:, 0]
    write = gpud.apply(learn, lambda box: lambda *args: write_and_then(box, *args))

    def go():
        os.close(os.open(f"{folder}/begun", os.O_RDONLY))
        os.close(os.open(f"{folder}/go", os.O_WRONLY))

    future = gpud.submit(write, {"x": x}, 1, lambda: pause(folder))
    x[0] = 7
    go()
    future.result()
    assert x.tolist() == [7, 5, 0]
    first = gpud.submit(write, None, 2, lambda: pause(folder))
    x[0] = 8
    second = gpud.submit(write, None, 1, tuple)
    go()
    first.result()
    with pytest.raises(gpud.Conflict) as raised:
        second.result()
    assert (x.tolist(), raised.value.versions[0][1].tolist()) == ([8, 5, 0], [7, 5, 5])
    assert learn.x.tolist() == [8, 5, 0]


def test_a_modules_variable(tmp_path, monkeypatch):
    (tmp_path / "tallies.py").write_text(
        "import numpy\nseen = numpy.zeros(2)\ndef note(then):\n    seen[1] = 5\n    then()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    tallies = importlib.import_module("tallies")
    try:
        with pytest.raises(gpud.Conflict) as raised:
            gpud.learner(Box).run(tallies.note, gpud.ref(lambda: put(tallies.seen, 0, 7)))
    finally:
        del sys.modules["tallies"]
    assert [each.tolist() for each in raised.value.versions[0]] == [[7, 0], [0, 5]]


def test_an_isolated_call_and_a_global(monkeypatch):
    main = vars(sys.modules["__main__"])
    for name, value in {"seen": np.zeros(2), "table": pd.Series([0, 0]), "note": None}.items():
        monkeypatch.setitem(main, name, value)
    exec("def note(then):\n    seen[1] = table[1] = 5\n    then()", main)
    both = gpud.ref(lambda: (put(main["seen"], 0, 7), put(main["table"], 0, 7)))
    with pytest.raises(gpud.Conflict, match="`table`"):
        gpud.isolated(main["note"])(both)
    assert (main["seen"].tolist(), main["table"].tolist()) == ([7, 5], [7, 0])


@pytest.mark.slow
def test_calls_side_by_side_may_read_one_table_but_not_both_write_it(tmp_path):
    import scipy.sparse

    def meet(turn, name):
        os.close(os.open(tmp_path / name, (os.O_RDONLY, os.O_WRONLY)[turn]))

    os.mkfifo(tmp_path / "read")
    os.mkfifo(tmp_path / "write")
    unsorted, table = scipy.sparse.csr_array(([1, 2], [1, 0], [0, 2])), pd.Series([0, 0])
    read = gpud.isolated(lambda turn: (meet(turn, "read"), unsorted.sort_indices())[1])
    read.map(range(2), max_workers=2, progress=False)
    write = gpud.isolated(lambda turn: (meet(turn, "write"), put(table, turn, 5))[1])
    with pytest.raises(gpud.Conflict):
        write.map(range(2), max_workers=2, progress=False)
