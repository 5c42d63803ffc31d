"""What parking keeps of a value, sending keeps too. What cannot be copied stays with the caller."""

import io
import json
import multiprocessing
import queue
import threading
import types

import gpud
import numpy as np
import pytest
import torch
from parked_models import Clipped, Recurrent
from parked_models import script as scripted
from support import HERE, PATIENCE, script
from torch import nn
from workloads import MIB, Box

#: Those of `parked_kinds` that are values, and not the state of a process.
KINDS = """
    state_beside_what_only_its_class_can_rebuild state_beside_a_descriptor keys_in_a_cycle
    classes containers_with_their_own_methods closures_that_share_a_variable cached_results
    a_class_that_holds_what_is_built_from_it values_of_the_standard_library standard_streams
    a_progress_bar exceptions_that_were_raised iterators_over_dicts a_table_with_nullable_columns
"""
COMPARE = """
import json, pathlib, sys, warnings
from parked_kinds import KINDS
import cloudpickle, parked_kinds
cloudpickle.register_pickle_by_value(parked_kinds)
warnings.simplefilter("ignore")
def make(maker, folder):
    folder.mkdir()
    return Thing(use=maker(folder))
def twice(own):
    return [repr(own.use()), repr(own.use())]
ROUTES = {
    "local": lambda *made: twice(make(*made)),
    "sent": lambda *made: gpud.apply(learn, lambda _, own: twice(own), make(*made)),
    "fetched": lambda *made: twice(gpud.fetch(gpud.apply(learn, lambda _: make(*made)))),
    "shared": lambda *made: twice(gpud.share(make(*made)).get()),
}
learn, results = gpud.learner(list), {}
for name, maker in KINDS.items():
    if maker.__module__ == "__main__" or name in sys.argv[2].split():
        for route, run in ROUTES.items():
            try:
                found = run(maker, pathlib.Path(sys.argv[1], f"{name}-{route}"))
            except Exception as error:
                found = repr(error)
            results.setdefault(name, {})[route] = found
print(json.dumps(results))
"""


def test_each_kind_of_object_arrives_as_it_was(no_torch, tmp_path):
    source = (HERE / "sent_kinds.py").read_text()
    results = json.loads(script(source + COMPARE, tmp_path, KINDS))
    assert len(results) == source.count("@kind") + len(KINDS.split())
    wrong = [
        f"{name}, {route}: {found} is not {routes['local']}"
        for name, routes in results.items()
        for route, found in routes.items()
        if found != routes["local"] or type(found) is not list
    ]
    assert not wrong, "\n".join(wrong)


def test_the_notebooks_definitions_keep_their_identity(no_torch, tmp_path):
    (tmp_path / "zoo.py").write_text(
        "UNSET, known = object(), {}\n"
        "class Base:\n"
        "    def __init_subclass__(cls): known[cls.name] = cls\n"
    )
    source = """
        import enum, pickle, typing
        sys.path.append(sys.argv[1])
        import zoo
        class Marker: pass
        class Mode(enum.Enum): FAST = object()
        class Outer:
            class Inner: pass
        class Net(zoo.Base):
            name = "net"
            def size(self): return scale
        UNSET, EMPTY, Epoch, scale = object(), Marker(), typing.NewType("Epoch", int), 1
        values = UNSET, EMPTY, Epoch, Mode.FAST, zoo.UNSET
        class Tuner:
            def __init__(self, *kept): self.kept = kept
            def knows(self, *given): return [a is b for a, b in zip(given, self.kept)]
        learn = gpud.learner(Tuner, *values)
        print(learn.knows(*values), gpud.apply(learn, lambda own: own.kept[-1] is zoo.UNSET))
        gpud.park(learn)
        print(learn.knows(*values), gpud.fetch(learn).knows(*values))
        print(gpud.apply(learn, lambda _, x: bool(pickle.dumps(x)), Outer.Inner()))
        print(gpud.apply(learn, lambda _, cls: zoo.known["net"] is cls, Net))
        saved, scale = gpud.share(gpud.learner(Net)), 2
        print(gpud.learner(saved).size())
    """
    same = [True] * 5
    expected = [f"{same} True", f"{same} {same}", "True", "True", "2"]
    assert script(source, tmp_path).splitlines() == expected


def test_what_a_class_drops_for_its_size_stays_behind():
    class Data:
        def __init__(self):
            self.cache, self.reads = np.ones(64 * MIB, np.uint8), [1]

        def __getstate__(self):
            return {"cache": None}

    saved = gpud.share(Data())
    assert (vars(saved.get()), saved.nbytes < MIB) == ({"cache": None, "reads": [1]}, True)


def test_generators_stay_with_the_caller(no_torch):
    def counting():
        try:
            yield Box(sent=(yield 0))
            yield from range(2, 9)
        finally:
            ends.append("closed")

    ends, learn = [], gpud.learner(Box)
    numbers = counting()
    next(numbers)
    first = learn.run(
        lambda g: (type(g) is types.GeneratorType, g.send("a").sent, next(g)), numbers
    )
    assert (first, next(numbers), ends) == ((True, "a", 2), 3, [])
    learn.numbers = numbers
    gpud.park(learn)
    assert gpud.apply(learn, lambda box: (next(box.numbers), box.numbers.close())) == (4, None)
    assert ends == ["closed"]
    with pytest.raises(ZeroDivisionError):
        learn.run(list, (1 / n for n in (1, 0)))


def test_queues_events_and_files_stay_with_the_caller(background, tmp_path):
    def serve(streamer):
        assert isinstance(streamer.tokens, queue.Queue)
        streamer.tokens.put("ready")
        streamer.go.wait()
        streamer.tokens.put(streamer.tasks.get().word)
        with pytest.raises(queue.Empty):
            streamer.tasks.get(timeout=0.01)
        return streamer.tokens

    learn = gpud.learner(Box)
    streamer = Box(tokens=queue.Queue(1), tasks=queue.SimpleQueue(), go=threading.Event())
    call = background(learn.run, serve, streamer)
    assert streamer.tokens.get(timeout=PATIENCE) == "ready"
    streamer.go.set()
    streamer.tasks.put(Box(word="next"))
    assert streamer.tokens.get(timeout=PATIENCE) == "next"
    assert call.result(PATIENCE) is streamer.tokens

    # A thread that waits in the worker does not keep the next call out.
    gpud.apply(learn, lambda _, own: threading.Thread(target=serve, args=[own]).start(), streamer)
    assert (streamer.tokens.get(timeout=PATIENCE), learn.echo(1)) == ("ready", 1)

    with open(tmp_path / "log", "w") as log, open(tmp_path / "saved", "wb+") as saved:
        log.write("a")
        learn.run(lambda file: print("b", file=file), log)
        learn.run(torch.save, torch.ones(2), saved)
        learn.run(np.save, saved, np.arange(3))
        log.write("c")
    assert (tmp_path / "log").read_text() == "ab\nc"
    head, mark, rest = (tmp_path / "saved").read_bytes().partition(b"\x93NUMPY")
    assert torch.load(io.BytesIO(head)).tolist() == [1, 1]
    assert np.load(io.BytesIO(mark + rest)).tolist() == [0, 1, 2]
    with open(tmp_path / "log") as lines:
        assert (learn.run(next, lines), lines.read()) == ("ab\n", "c")

    progress = multiprocessing.Queue()
    learn.run(lambda q: q.put(1), progress)
    assert progress.get(timeout=PATIENCE) == 1
    with pytest.raises(gpud.TransferError, match="other processes"):
        learn.echo(multiprocessing.RawValue("i"))
    learn.destroy()


def test_a_mapped_file_is_the_same_on_both_sides(tmp_path):
    mapped = np.memmap(tmp_path / "data", "f4", "w+", offset=5000, shape=(300, 300))
    learn = gpud.learner(Box)
    learn.parts = mapped[1:], np.asarray(mapped)[::-1, 3], torch.from_numpy(mapped[2])
    mapped[:] = 1

    def add(box):
        for part in box.parts:
            part += 1
        box.parts[0].flush()
        return box.parts[0].filename, box.parts[0]

    name, back = gpud.apply(learn, add)
    back[-1, -1] = 9
    assert (name, mapped[:3, 3].tolist(), mapped[-1, -1]) == (mapped.filename, [2, 3, 4], 9)
    gpud.share(mapped).get()[0, 0] = 7
    assert mapped[0, 0] == 1


def test_views_and_their_bases_still_share_memory():
    big, array = torch.zeros(300, 300), np.zeros(50)
    views = big, big[:, 7], big.numpy()[2], array, torch.from_numpy(array[10:20])

    def add(big, column, row, array, part):
        column += 1
        row += 1
        part += 1
        return big.sum().item(), big[2, 7].item(), array.sum()

    assert gpud.learner(Box).run(add, *views) == (600, 2, 10)
    table = np.zeros((2000, 2000))
    assert gpud.share((table[:, 0], table[:, 1])).nbytes < 70_000


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_models_and_optimisers_train_on_as_they_would_here():
    def make():
        torch.manual_seed(0)
        normed, shared = Recurrent(), scripted(Recurrent())
        nn.utils.parametrizations.weight_norm(normed.head)
        nn.utils.parametrizations.weight_norm(normed.lstm, "weight_hh_l0")
        normed.head.bias.register_hook(lambda grad: grad * 0)
        normed.register_forward_hook(lambda module, inputs, output: output + 1)
        models = nn.ModuleList([normed, shared])
        optimizer = Clipped(models.parameters(), most=0.1)
        # torch runs it twice in a process that has also made an optimiser of the base class.
        optimizer.register_step_post_hook(lambda *_: shared.head.bias.data.fill_(0.5))
        return Box(models=models, optimizer=optimizer)

    def train(own):
        for _ in range(9):
            own.models[0].register_forward_hook(lambda *_: None)
        for _ in range(2):
            loss = sum(model(torch.ones(4, 1, 2)).square().sum() for model in own.models)
            loss.backward()
            own.optimizer.step()
        return loss.item()

    expected = train(make())
    assert gpud.apply(gpud.learner(make()), train) == expected
    assert train(gpud.fetch(made := gpud.learner(make))) == expected
    assert gpud.apply(gpud.learner(gpud.share(made)), train) == expected
