"""A parking that would change what the learner does is refused, unless the loss is allowed."""

import os
import random
import sys
import threading
from concurrent.futures import ProcessPoolExecutor

import cloudpickle
import gpud
import pytest
from support import cli
from workloads import Box, fork_child

cloudpickle.register_pickle_by_value(sys.modules[__name__])


def refusal(learn):
    with pytest.raises(gpud.DaemonError, match=r"gpud.park\(learner, with_loss=True\)") as caught:
        gpud.park(learn)
    return str(caught.value)


def test_threads_and_children_are_lost_only_on_request(no_torch):
    def start_pool():
        sys.pool = ProcessPoolExecutor(1)
        sys.pool.submit(int).result()

    def start_thread():
        threading.Thread(target=threading.Event().wait, name="uploader", daemon=True).start()

    learn = gpud.learner(Box, kwargs={"n": 1}, name="company")
    learn.run(start_pool)
    assert gpud.park(learn).verified

    learn.run(start_thread)
    child, pid = learn.run(fork_child), learn.run(os.getpid)
    assert f"thread 'uploader', the child process {child} " in refusal(learn)
    assert "gpud park NAME --with-loss" in cli("park", "company", check=False).stderr
    assert learn.run(os.getpid) == pid
    assert gpud.park(learn, with_loss=True).verified

    learn.run(start_thread)
    cli("park", "company", "--with-loss")
    assert "with loss" in gpud.info(learn).parking.message
    assert learn.n == 1


class Noisy:
    """A data set that augments with each global generator."""

    def __init__(self):
        import numpy as np
        import torch

        self.parts = torch.arange(8.0), np.arange(8.0), threading.Lock()

    def __len__(self):
        return 8

    def __getitem__(self, index):
        import numpy as np
        import torch

        noise = random.random() + np.random.rand() + torch.rand(()).item()
        return self.parts[0][index].item() + noise + torch.utils.data.get_worker_info().seed % 997


class OwnGenerator(Noisy):
    def __init__(self):
        self.generator = random.Random(0)

    def __getitem__(self, index):
        return self.generator.random()


class CountingSampler:
    epochs = 0

    def __iter__(self):
        self.epochs += 1
        return iter(range(self.epochs, 8))


class Epochs:
    def __init__(self, kind):
        from torch.utils.data import DataLoader

        options = {"num_workers": 2, "persistent_workers": True}
        self.loaders = [
            DataLoader(kind(), 2, shuffle=True, **options),
            DataLoader(kind(), None, sampler=CountingSampler(), **options),
        ]

    def run(self):
        # The last is abandoned, with batches still on their way.
        batched, single = self.loaders
        return [each.tolist() for each in batched], list(single), next(iter(batched)).tolist()


def test_persistent_workers_draw_on_as_if_unbroken_or_refuse():
    unbroken, learn = (gpud.learner(Epochs, Noisy, seed=1) for _ in range(2))
    assert learn.run() == unbroken.run()
    gpud.park(learn)
    assert [learn.run(), learn.run()] == [unbroken.run(), unbroken.run()]

    stateful = gpud.learner(Epochs, OwnGenerator)
    stateful.run()
    assert "OwnGenerator that a loader's persistent workers have" in refusal(stateful)


class Steps:
    def __init__(self, kind):
        from torch.utils.data import DataLoader

        self.loaders = [
            DataLoader(kind(), 1, shuffle=True, num_workers=2, prefetch_factor=1),
            DataLoader(kind(), None, num_workers=1, persistent_workers=True),
        ]
        self.spent, *self.batches = map(iter, [self.loaders[0], *self.loaders])
        list(self.spent)

    def step(self):
        return [float(next(each)) for each in self.batches]

    def finish(self):
        rest = [list(map(float, each)) for each in (self.spent, *self.batches, *self.loaders)]
        return rest, iter(self.loaders[1]) is self.batches[1]


def test_an_epoch_in_a_loaders_processes_goes_on_as_if_unbroken_or_refuses():
    unbroken, learn = (gpud.learner(Steps, Noisy, seed=1) for _ in range(2))
    assert learn.step() == unbroken.step()
    gpud.park(learn)
    assert learn.finish() == unbroken.finish()

    with pytest.raises(gpud.TransferError, match=r"batches\[\d\].*copies of the data set"):
        gpud.park(gpud.learner(Steps, OwnGenerator))


def test_a_bare_descriptor_names_no_other_file_afterwards(no_torch, tmp_path):
    def make():
        numbers = [os.open(tmp_path / "bare", os.O_CREAT | os.O_WRONLY) for _ in range(8)]
        return [*numbers, *os.pipe(), os.open(tmp_path, os.O_RDONLY)], open_some()

    def open_some():
        return [open(tmp_path / f"{n}", "wb") for n in range(16)]

    def write(own):
        later = open_some()
        for number in own[0]:
            with pytest.raises(OSError, match="Bad file descriptor"):
                os.write(number, b"x")
        return [each.write(b"x") for each in own[1] + later], len(os.listdir("/proc/self/fd"))

    learn, seen = gpud.learner(make), []
    for _ in range(2):
        gpud.park(learn)
        seen.append(gpud.apply(learn, write))
    assert seen[0] == seen[1]
