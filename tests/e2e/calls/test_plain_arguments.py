"""A call of plain arguments goes by a shorter way, and still does what it would locally."""

import contextlib
import copy
import functools
import os
import random
import signal
import sys
import threading

import gpud
import numpy as np
import pytest
import torch
from workloads import Box


def there(learn, function):
    """A proxy of the function, so that a call carries nothing but its arguments."""
    return learn.run(lambda: function)


def state(value):
    if isinstance(value, torch.Tensor):
        grad = state(value.grad)
        return value.dtype, value.shape, value.tolist(), value.requires_grad, grad, vars(value)
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tolist(), value.flags.writeable
    if isinstance(value, dict):
        return {key: state(each) for key, each in value.items()}
    return [state(each) for each in value] if isinstance(value, list | tuple) else value


def ramp(*shape):
    return torch.arange(float(np.prod(shape))).reshape(shape).clone()


def with_note():
    x = ramp(3)
    x.note = "kept"
    return x


def with_gradient():
    x = ramp(3)
    x.grad = torch.ones(3)
    return x


def read_only():
    x = np.arange(3.0)
    x.flags.writeable = False
    return x


def test_only_plain_arguments_take_the_short_way_and_all_arrive_as_they_were():
    def look(*args):
        call = sys.modules["gpud._runtime.asking"].caller.side.call
        return call.direct is not None, state(args)

    look, whole = there(gpud.learner(Box), look), ramp(2000, 4)
    with torch.inference_mode():
        inferred = ramp(3)
    # As a loader's process sends it.
    batch = torch.empty(0).set_(torch.UntypedStorage._new_using_fd_cpu(12)).copy_(ramp(3))
    plain = [
        (ramp(64, 384), torch.arange(64), 0.5, "text", None),
        ([ramp(2), {"mask": torch.tensor([True]), "pair": (ramp(1).bfloat16(), 1)}],),
        (whole[8:16], whole[16:20], torch.tensor(2j), inferred),
        (np.arange(6).reshape(2, 3), torch.from_numpy(np.ones(3)), batch),
    ]
    others = [
        *(whole.t(), whole[:0], torch.tensor([1j]).conj(), ramp(3).requires_grad_()),
        *(with_note(), with_gradient(), read_only(), np.arange(3, dtype=">i4"), np.array(["a"])),
        (whole[:8], whole[4:12]),
        ramp(3).share_memory_(),
    ]
    for args in plain:
        assert look(*args) == (True, state(args))
    for each in others:
        assert look(each) == (False, state((each,)))
    with gpud.share(ramp(3)) as handle:
        assert look(handle, ramp(2)) == (True, state([ramp(3), ramp(2)]))
        assert look([handle]) == (False, state([[ramp(3)]]))
    with pytest.raises(gpud.HandleReleased):
        look(handle)


def test_whatever_a_call_does_to_them_comes_back():
    def fail(x):
        x[0] = 9
        raise KeyError

    def saliency(x):
        x.requires_grad_().square().sum().backward()

    changes = [
        (lambda x: x.add_(1), lambda: [ramp(3)]),
        (lambda x: x.numpy().fill(7), lambda: [ramp(3)]),
        (lambda x: x.data[-1:].zero_(), lambda: [ramp(40_000)]),
        (lambda x: x.unsqueeze_(0), lambda: [ramp(3)]),
        (lambda x: x.resize_(2), lambda: [ramp(3)]),
        (lambda x: setattr(x, "data", torch.ones(3)), lambda: [ramp(3)]),
        (lambda x: setattr(x, "note", 1), lambda: [ramp(3)]),
        (lambda x: setattr(x, "grad", torch.ones(3)), lambda: [ramp(3)]),
        (saliency, lambda: [ramp(3)]),
        (lambda x, y: y.fill(3), lambda: [np.zeros(2), np.zeros(2)]),
        (lambda batch: batch.pop("y"), lambda: [{"x": ramp(2), "y": ramp(2)}]),
        (lambda batch: batch.append(batch[0].mul_(2)), lambda: [[ramp(2)]]),
        (lambda x, y: (x.add_(1), y.mul_(2)), lambda: [ramp(3)] * 2),
        (lambda x, y: (x.add_(1), y.mul_(2)), lambda: [(x := ramp(4))[:3], x[1:]]),
    ]
    learn = gpud.learner(Box)
    for change, make in changes:
        ours, local = make(), make()
        there(learn, change)(*ours)
        change(*local)
        assert state(ours) == state(local)
    with pytest.raises(KeyError):
        there(learn, fail)(x := ramp(2))
    assert x.tolist() == [9, 1]
    assert there(learn, lambda x: x)(x) is x
    # A tensor that was only given an attribute has not been written to.
    version = x._version
    there(learn, saliency)(x)
    assert x._version == version


def test_a_mapped_file_and_a_view_of_a_kept_tensor_are_not_copied(tmp_path):
    learn = gpud.learner(lambda: Box(kept=[]))
    mapped = np.memmap(tmp_path / "rows", np.float32, "w+", shape=4)
    write = there(learn, lambda x, path: (x.__setitem__(0, 5), np.fromfile(path, np.float32)[0])[1])
    for each in np.asarray(mapped), torch.from_numpy(mapped):
        mapped[0] = 0
        assert write(each, str(tmp_path / "rows")) == 5
    keep = gpud.apply(
        learn, lambda box: lambda x: (box.kept.append(x), x.add_(1), box.kept[0].tolist())[2]
    )
    whole = torch.zeros(2000)
    keep(whole)
    assert keep(whole[:1])[:2] == whole[:2].tolist() == [2, 1]


@pytest.mark.parametrize("seed", range(2))
def test_a_random_run_of_calls_that_keep_and_change_their_batches_ends_as_it_would_locally(seed):
    class Keeper:
        def __init__(self):
            self.kept = []

        def act(self, how, batch):
            if how == "keep":
                self.kept = [*self.kept[-2:], batch]
            elif how == "keep a part":
                self.kept = [*self.kept[-2:], [batch[0]]]
            elif how == "write":
                batch[0].add_(1)
            elif how == "write to the kept" and self.kept:
                self.kept[0][0].mul_(2)
            return sum(each[0].sum() for each in (batch, *self.kept))

    def run(keeper, park):
        dice, batches, seen = random.Random(seed), [[ramp(2)]], []
        for turn in range(120):
            batches = [*batches[-3:], [ramp(dice.choice([1, 5, 300]))]]
            dice.choice(batches)[0].sub_(dice.randrange(2))
            how = dice.choice(["read", "read", "keep", "keep a part", "write", "write to the kept"])
            result = keeper.act(how, dice.choice(batches))
            seen.append(copy.deepcopy(state([result, batches])))
            if turn == 60 and seed:
                park(keeper)
        return seen

    assert run(gpud.learner(Keeper), gpud.park) == run(Keeper(), id)


def test_another_threads_write_during_the_call_arrives_with_the_next(tmp_path):
    def keep(box, x, begun, go):
        box.kept = x
        os.close(os.open(begun, os.O_WRONLY))
        os.close(os.open(go, os.O_RDONLY))

    def write():
        os.close(os.open(begun, os.O_RDONLY))
        x.numpy()[0] = 7
        os.close(os.open(go, os.O_WRONLY))

    learn, x = gpud.learner(Box), ramp(2)
    os.mkfifo(begun := f"{tmp_path}/begun")
    os.mkfifo(go := f"{tmp_path}/go")
    (thread := threading.Thread(target=write)).start()
    gpud.apply(learn, lambda box: functools.partial(keep, box))(x, begun, go)
    thread.join()
    assert learn.kept.tolist() == [7, 1]


class Holder:
    """Keeps its argument, and then lets the caller's code run."""

    def keep(self, x, writes=None):
        self.x = x
        if writes is not None:
            x[writes] = 5
        self.then()

    def values(self):
        return self.x.flatten().tolist()


def strided():
    return torch.zeros(2, 2)[:, 0]


def test_what_a_callback_from_an_earlier_call_writes_to_an_argument_is_not_lost():
    learn, held = gpud.learner(Holder), []
    learn.then = gpud.ref(lambda: held[0].__setitem__(0, 7))
    for x, writes, expected in [
        (torch.zeros(2), None, [7, 0]),
        (strided(), None, [7, 0]),
        (torch.zeros(2), 1, [7, 5]),
        (np.zeros(2), 1, [7, 5]),
    ]:
        held[:] = [x]
        learn.keep(x, writes)
        assert learn.values() == x.tolist() == expected
    held[:] = [torch.zeros(2)]
    with pytest.raises(gpud.Conflict):
        learn.keep(held[0], 0)


def test_a_write_after_a_call_was_given_up_reaches_what_that_call_kept():
    def give_up(*_):
        raise TimeoutError

    def wait_for_interrupt(pid):
        os.kill(pid, signal.SIGUSR1)
        threading.Event().wait()

    learn = gpud.learner(Holder)
    learn.then = functools.partial(wait_for_interrupt, os.getpid())
    before = signal.signal(signal.SIGUSR1, give_up)
    try:
        for x in torch.zeros(2), strided():
            with pytest.raises(TimeoutError):
                learn.keep(x)
            x += 1
            assert learn.values() == [1, 1]
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_what_is_sent_in_inference_mode_can_be_trained_on_later():
    learn, model = gpud.learner(lambda: Box(kept=[])), torch.nn.Linear(2, 1)
    keep = gpud.apply(learn, lambda box: lambda each: box.kept.append(each))
    sent = model, torch.ones(2), strided()
    with torch.inference_mode():
        for each in sent:
            keep(each)
        assert learn.run(torch.is_inference_mode_enabled)

    def train(box):
        model, x, y = box.kept
        model(x.add_(1)).add(model(y)).backward()
        return model.weight.grad.tolist()

    assert gpud.apply(learn, train) == [[2, 2]]


def test_a_tensor_whose_memory_is_freed_crashes_neither_side():
    learn, kept = gpud.learner(Holder), ramp(100_000)
    learn.then = tuple
    free = gpud.apply(learn, lambda _: lambda x: x.untyped_storage().resize_(0).nbytes())
    with contextlib.suppress(gpud.TransferError):
        free(ramp(3))
    learn.keep(kept)
    kept.untyped_storage().resize_(0)
    with contextlib.suppress(gpud.Error):
        learn.values()
    assert gpud.apply(learn, lambda _: 1) == 1


def test_a_small_result_is_a_copy_of_its_own_and_follows_what_the_learner_holds():
    learn = gpud.learner(lambda: Box(bias=torch.zeros(2), table=np.zeros(2)))
    total = there(learn, lambda x: x.sum())
    first, second = total(ramp(3)), total(ramp(4))
    assert state([first, second]) == state([torch.tensor(3.0), torch.tensor(6.0)])
    packed = there(learn, lambda: torch.ones(2, dtype=torch.uint8).view(torch.uint4))()
    assert packed.dtype == torch.uint4 and packed.view(torch.uint8).tolist() == [1, 1]
    bias, table = gpud.apply(learn, lambda box: box.bias[1:]), learn.table
    bias += 1
    table += 2
    assert gpud.apply(learn, lambda box: [*box.bias.tolist(), *box.table]) == [0, 1, 2, 2]
