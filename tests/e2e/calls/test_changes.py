"""What a call changes in its arguments, the caller sees."""

import array
import collections
import contextlib
import copy
import enum
import functools
import gc
import io
import itertools
import os
import pickle
import signal
import sqlite3
import weakref

import gpud
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from PIL import Image
from support import eventually, script
from workloads import Box


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), [])


def innermost(value):
    return innermost(value[0]) if value else value


def counter():
    count = 0

    def bump():
        nonlocal count
        count += 1
        return count

    return bump


class Forgetful:
    def __getstate__(self):
        return {"name": getattr(self, "name", "")}


#: How to make a value, how to change it, and how to read it.
KINDS = {
    "wide": (lambda: [[n] for n in range(5000)], lambda v: v[-1].append(1), list),
    "deep": (lambda: nested(80), lambda v: innermost(v).append(1), list),
    "ordered": (lambda: collections.OrderedDict(a=1, b=2), lambda v: v.move_to_end("a"), list),
    "counter": (collections.Counter, lambda v: v.update("aab"), dict),
    "ring": (lambda: collections.deque([1, 2], 2), lambda v: v.append(3), list),
    "bytes": (lambda: array.array("i", [1]), lambda v: v.append(2), list),
    "buffer": (io.BytesIO, lambda v: v.write(b"ab"), lambda v: (v.getvalue(), v.tell())),
    "iterator": (lambda: iter({1: 0, 2: 0, 3: 0}), next, list),
    "used up": (lambda: iter([1, 2]), list, list),
    "enumerate": (lambda: [enumerate("abc")], lambda v: next(v[0]), lambda v: list(v[0])),
    "closure": (counter, lambda v: v(), lambda v: v()),
    "in a tuple": (lambda: (1, ([],)), lambda v: v[1][0].append(2), tuple),
    "in a partial": (
        lambda: functools.partial(max, [1]),
        lambda v: v.args[0].append(2),
        lambda v: v(),
    ),
    "count": (lambda: Box(ids=itertools.count()), lambda v: next(v.ids), lambda v: next(v.ids)),
    "large array": (lambda: np.zeros(1 << 20), lambda v: v.put(500_000, 1), np.sum),
    "column": (lambda: np.zeros((3, 3))[:, 1], lambda v: v.fill(1), lambda v: v.base.tolist()),
    "objects": (lambda: np.array([[], None], object), lambda v: v[0].append(1), list),
    "masked": (lambda: np.ma.array([1, 2]), lambda v: v.__setitem__(0, np.ma.masked), np.ma.sum),
    "mask's settings": (
        lambda: np.ma.array([1, 2], mask=[0, 1], hard_mask=True),
        lambda v: (v.set_fill_value(7), v.data.fill(3), v.__setitem__(1, 5), v.soften_mask()),
        lambda v: (v.filled().tolist(), v.data.tolist(), v.hardmask),
    ),
    "through numpy": (lambda: torch.zeros(1 << 19), lambda v: v.numpy().put(9999, 1), torch.sum),
    "through data": (lambda: torch.ones(3, dtype=torch.bfloat16), lambda v: v.data.mul_(2), repr),
    "resized": (lambda: torch.ones(2), lambda v: v.unsqueeze_(0), repr),
    "gradient": (
        lambda: torch.ones(2, requires_grad=True),
        lambda v: v.sum().backward(),
        lambda v: v.grad.tolist(),
    ),
    "table": (lambda: pd.DataFrame({"a": [1, 2]}), lambda v: v.insert(1, "b", "x"), repr),
    "cell": (lambda: pd.Series([1.0, None]), lambda v: v.fillna(0, inplace=True), list),
    "image": (
        lambda: Image.new("L", (2, 2)),
        lambda v: v.putpixel((0, 1), 9),
        lambda v: v.tobytes(),
    ),
    "sparse": (
        lambda: scipy.sparse.csr_matrix(np.eye(2)),
        lambda v: v.data.fill(3),
        lambda v: v.sum(),
    ),
    "dropped from its pickle": (Forgetful, lambda v: setattr(v, "log", [1]), lambda v: v.log),
    "lazy": (lambda: torch.nn.LazyLinear(1), lambda v: v(torch.ones(3)), repr),
    "half": (lambda: torch.nn.BatchNorm1d(1), lambda v: v.half(), lambda v: repr(v.state_dict())),
}


@pytest.fixture(scope="module")
def box():
    with gpud.learner(Box) as learn:
        yield learn


@pytest.mark.parametrize("kind", KINDS)
def test_a_change_in_place_comes_back(kind, box):
    make, change, read = KINDS[kind]
    local, sent = make(), make()
    change(local)
    box.run(lambda value: change(value) is None, sent)
    assert read(sent) == read(local)


def fit(model, optimizer, losses):
    for _ in range(2):
        optimizer.zero_grad()
        (loss := model(torch.arange(4.0).view(2, 2)).exp().sum()).backward()
        optimizer.step()
        losses.append(loss.item())
    return model


@pytest.mark.parametrize("way", ["isolated", "learner"])
def test_a_model_that_is_passed_is_trained_in_place(way, box):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    sent = model, torch.optim.Adam(model.parameters()), []
    local, weight = copy.deepcopy(sent), model[0].weight
    for _ in range(2):
        fit(*local)
        if way == "isolated":
            assert gpud.isolated(fit)(*sent) is model
        else:
            box.run(lambda *parts: fit(*parts) is None, *sent)
    fit(*local), fit(*sent)
    assert sent[2] == local[2]
    assert model[0].weight is weight
    assert repr(model.state_dict()) == repr(local[0].state_dict())


def test_a_hook_fills_the_callers_list():
    early, late, by_layer = [], [], {}
    local = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
    local[0].register_forward_hook(lambda *args: early.append(args[2]))
    model = gpud.learner(local)
    last = model[1]
    last.register_forward_hook(lambda *args: late.append(args[2].sum().item()))
    last.register_forward_hook(lambda layer, *_: by_layer.update({layer: True}))
    with torch.no_grad():
        results = [model(torch.full([2], float(n))).sum().item() for n in range(50)]
    assert (late, len(early), list(by_layer)) == (results, 50, [last])
    early.clear()
    gpud.park(model)
    model(torch.ones(2))
    assert (len(early), len(late)) == (1, 51)


def test_a_kept_callback_is_one_object_and_does_not_keep_its_learner(watch):
    def attach(callback):
        callback.learner = learner = Box(callbacks=[callback])
        callback.connection = callback.other = sqlite3.connect(":memory:")
        return learner

    events, callback = watch(), Box(losses=[], rate=1, connection=None, other=0)
    learn = gpud.learner(attach, callback)
    callback.rate = 2
    gpud.apply(learn, lambda box: box.callbacks[0].losses.append(box.callbacks[0].rate))
    assert (callback.losses, callback.connection) == ([2], None)
    assert gpud.apply(learn, lambda box, each: box.callbacks == [each], callback)
    with pytest.raises(gpud.TransferError, match="Connection stayed in the process"):
        callback.other.execute("")
    with pytest.raises(gpud.TransferError, match="is the learner itself"):
        callback.learner.run(print)
    pickle.dumps(callback)
    del learn
    assert events.learner("ended")["end"]["cause"] == "destroyed"


def test_a_link_keeps_nothing_alive_on_either_side():
    def keep(box, value):
        box.value, box.watched = value, weakref.ref(value.array)

    def is_freed(box):
        gc.collect()
        return box.watched() is None

    learn, value = gpud.learner(Box), Box(array=np.zeros(3), parts=[])
    value.parts.append(value)
    gpud.apply(learn, keep, value)
    del learn.value
    assert gpud.apply(learn, is_freed)
    gpud.apply(learn, keep, value)
    watched = weakref.ref(value.array)
    del value
    eventually(lambda: gc.collect() >= 0 and watched() is None)
    assert not gpud.apply(learn, is_freed)


def test_what_cannot_be_changed_in_place_raises_only_if_the_caller_still_has_it(box):
    # Not in the assertion, where pytest would keep the argument.
    found = box.run(list, enumerate("a"))
    assert found == [(0, "a")]
    pairs = enumerate("a")
    with pytest.raises(gpud.TransferError, match="enumerate cannot be changed") as raised:
        box.run(list, pairs)
    assert raised.value.result == [(0, "a")]


def test_a_change_that_cannot_come_back_is_raised_after_an_error_or_an_interrupt(box):
    def fail(pairs):
        raise ValueError(list(pairs))

    def stop(pairs, caller):
        list(pairs), os.kill(caller, signal.SIGINT), signal.pause()

    def outlast(pairs, caller):
        with contextlib.suppress(KeyboardInterrupt):
            os.kill(caller, signal.SIGUSR1), signal.pause()
        list(pairs)

    def time_out(*_):
        raise TimeoutError

    first, second, third, ran = enumerate("a"), enumerate("b"), enumerate("c"), []
    with pytest.raises(gpud.TransferError, match="enumerate cannot be changed") as raised:
        box.run(fail, first)
    assert type(raised.value.__cause__) is ValueError
    before = signal.signal(signal.SIGUSR1, time_out)
    for error, function, pairs in (KeyboardInterrupt, stop, second), (TimeoutError, outlast, third):
        with pytest.raises(error):
            box.run(function, pairs, os.getpid())
        with pytest.raises(gpud.TransferError, match=r"interrupted call.*enumerate cannot"):
            box.run(list.append, ran, 1)
        assert box.run(len, ran) == 0
    signal.signal(signal.SIGUSR1, before)


def test_an_argument_in_a_result_is_the_callers_own(box):
    def fill(log, table):
        log.append(table)
        return {"found": (log, table)}

    for table in np.zeros(2), torch.zeros(2), pd.Series([1]), {}:
        found = box.run(fill, log := [], table)["found"]
        assert found[0] is log
        assert found[1] is table is log[0]
    assert box.run(lambda rows: rows, [(gpud.share(7),)]) == [(7,)]
    # A model stays where it can be called.
    (model,) = box.run(lambda models: models, [torch.nn.Linear(1, 1)])
    assert isinstance(model, gpud.Proxy)


def test_a_table_of_ids_finds_the_copies(box):
    def group(model, frozen, names):
        frozen.append(id(model.weight))
        return [(id(each) in frozen[:1], names.get(id(each))) for each in model.parameters()]

    model = torch.nn.Linear(1, 1)
    frozen, names = [id(model.bias)], {id(model): "model", id(model.weight): "weight"}
    assert box.run(group, model, frozen, names) == [(False, "weight"), (True, None)]
    assert frozen == [id(model.bias), id(model.weight)]


def test_a_combination_of_flags_is_no_change(box):
    flags = enum.Flag("flags", "A B")
    assert box.run(lambda: flags.A | flags.B) == gpud.isolated(lambda: ~flags(0))() == flags(3)


def test_what_was_lent_is_let_go_with_the_workers_proxy(box):
    watched = weakref.ref(numbers := (n for n in range(3)))
    assert box.run(sum, numbers) == 3
    del numbers
    assert watched() is None


def test_changes_come_back_after_an_error_or_an_interrupt(box):
    def fail(log):
        log.append("before the error")
        raise ValueError

    def stop(log, caller):
        log.append("before Ctrl-C")
        os.kill(caller, signal.SIGINT)
        signal.pause()

    log = []
    with pytest.raises(ValueError):
        box.run(fail, log)
    with pytest.raises(KeyboardInterrupt):
        box.run(stop, log, os.getpid())
    assert log == box.run(list, log) == ["before the error", "before Ctrl-C"]


def test_a_sweep_merges_what_its_trials_change_and_refuses_a_lost_update(tmp_path):
    names, scores, rows, total = {}, np.zeros(4), [], Box(count=0)

    def fold(number):
        names[number], scores[number] = str(number), number + 1
        rows.append(number)

    gpud.isolated(fold).map(range(4), max_workers=2, progress=False)
    assert (len(names), scores.tolist(), sorted(rows)) == (4, [1, 2, 3, 4], [0, 1, 2, 3])

    def count(_):
        total.count += 1

    with pytest.raises(gpud.Conflict, match="max_workers=1"):
        gpud.isolated(count).map(range(2), max_workers=2, progress=False)
    total.count = 0
    gpud.isolated(count).map(range(3), max_workers=1, progress=False)
    with gpud.Executor(1) as pool:
        pool.submit(count, 0).result()
    assert total.count == 3


def test_an_object_that_rebuilds_its_parts_is_followed_as_a_whole():
    class Rebuilding:
        def __init__(self):
            self.values = [1]

        def __reduce__(self):
            return Rebuilding, (), self.values

        def __setstate__(self, values):
            self.values = list(values)

    learn = gpud.learner(lambda part: Box(part=part), sent := Rebuilding())
    gpud.apply(learn, lambda box: box.part.values.append(2))
    sent.values.append(3)
    assert gpud.apply(learn, lambda box: box.part.values) == sent.values == [1, 2, 3]


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
def test_a_view_of_what_the_learner_has_is_a_view_there(zeros):
    whole, views = zeros(6).reshape(2, 3), []
    learn = gpud.learner(Box, kwargs={"whole": whole})

    def write(box, row):
        row += 1
        box.whole += 10
        views.append(box.whole[1])

    gpud.apply(learn, write, whole[0])
    views[0] += 5
    assert whole.tolist() == learn.whole.tolist() == [[11] * 3, [15] * 3]


def test_two_learners_take_turns_with_a_buffer_and_a_generator():
    buffer, numbers, local = np.zeros(2), np.random.RandomState(0), np.random.RandomState(0)
    learners = [gpud.learner(Box, kwargs={"out": buffer, "rng": numbers}) for _ in range(2)]
    for learn in learners * 2:
        buffer[:] = 0
        gpud.apply(learn, lambda box: box.out.fill(box.rng.rand()))
        assert (buffer[0], numbers.rand()) == (local.rand(), local.rand())


def test_a_log_is_not_sent_again_as_it_grows(monkeypatch):
    from gpud._pickling import pickling

    learn, sizes, load = gpud.learner(Box, kwargs={"log": (log := [])}), [], pickling.load
    monkeypatch.setattr(
        pickling, "load", lambda data, *a, **k: sizes.append(len(data)) or load(data, *a, **k)
    )
    totals = []
    for _ in range(100):
        sizes.clear()
        gpud.apply(learn, lambda box: box.log.append({"loss": [0.5]}))
        totals.append(sum(sizes))
    assert (len(log), totals[-1] < totals[0] + 20) == (100, True)


def test_ctrl_c_at_any_moment_leaves_both_sides_alike():
    source = """
        import os, random, signal, threading
        count, log = 0, []
        def step(_):
            global count
            count += 1
            log.append(count)
        def look(_): return count, log
        learn, dice = gpud.learner(dict), random.Random(0)
        gpud.apply(learn, step)
        for _ in range(40):
            timer = threading.Timer(dice.random() / 100, os.kill, (os.getpid(), signal.SIGINT))
            try:
                timer.start()
                while True:
                    gpud.apply(learn, step)
            except KeyboardInterrupt:
                timer.join()
            assert gpud.apply(learn, look) == (count, log)
    """
    script(source)
