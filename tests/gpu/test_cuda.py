import ctypes
import gc
import os
import signal
import subprocess
import sys

import cloudpickle
import gpud
import pytest
import torch
from receipts import check_receipt

cloudpickle.register_pickle_by_value(sys.modules[__name__])

MIB = 1 << 20
#: gpud's own tolerance, in MiB.
NOISE = 32
#: No context is smaller than this, in MiB.
CONTEXT = 100


class Trainer:
    def __init__(self, data):
        self.model = torch.nn.Sequential(
            torch.nn.Conv2d(1, 16, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(576, 2)
        ).cuda()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.ballast = torch.empty(1024 * MIB, dtype=torch.uint8, device="cuda")
        # Forked after CUDA is initialised and kept alive, so they hold the device's descriptors.
        self.loader = torch.utils.data.DataLoader(
            torch.utils.data.TensorDataset(*data),
            batch_size=64,
            num_workers=2,
            persistent_workers=True,
            multiprocessing_context="fork",
        )

    def fit(self, epochs):
        for _ in range(epochs):
            for images, labels in self.loader:
                loss = torch.nn.functional.cross_entropy(self.predict(images), labels.cuda())
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()

    def predict(self, images):
        return self.model(images.cuda())

    def clean_up_by_hand(self):
        vars(self).clear()
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def data():
    labels = torch.arange(512) % 2
    return gpud.share((torch.randn(512, 1, 8, 8) + labels.view(-1, 1, 1, 1), labels))


def test_doctor_proves_the_promise():
    done = subprocess.run([sys.executable, "-m", "gpud", "doctor"], capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    assert " on cuda:0 in " in done.stdout


def test_cleaning_up_by_hand_leaves_the_context_and_destroy_does_not(data, used_mib):
    baseline = used_mib()
    learn = gpud.learner(Trainer, data)
    assert gpud.info(learn).cold_reason is None
    learn.fit(epochs=3)
    images, labels = data.get()
    assert (learn.predict(images).argmax(1) == labels).float().mean() > 0.95
    assert used_mib() > baseline + 1024 + CONTEXT
    learn.clean_up_by_hand()
    assert baseline + CONTEXT < used_mib() < baseline + 1024 + CONTEXT + 1024
    check_receipt(learn.destroy())
    assert used_mib() <= baseline + NOISE


def test_a_receipt_agrees_with_the_driver_when_loaders_are_alive(data, used_mib):
    baseline = used_mib()
    learn = gpud.learner(Trainer, data)
    learn.fit(epochs=1)
    held = used_mib() - baseline
    receipt = learn.destroy()
    assert used_mib() <= baseline + NOISE
    check_receipt(receipt)
    assert receipt.processes >= 3
    if receipt.verified:
        assert receipt.freed_bytes / MIB == pytest.approx(held, abs=NOISE)


def test_a_killed_workers_loaders_do_not_keep_its_memory(data, used_mib):
    baseline = used_mib()
    learn = gpud.learner(Trainer, data)
    learn.fit(epochs=1)
    os.kill(gpud.info(learn).pid, signal.SIGKILL)
    with pytest.raises(gpud.WorkerDied, match="SIGKILL") as caught:
        learn.fit(epochs=1)
    assert used_mib() <= baseline + NOISE
    check_receipt(caught.value.receipt)


def test_the_client_never_initialises_cuda(data):
    def fail(trainer):
        raise ValueError(trainer.ballast[:3])

    with gpud.learner(Trainer, data) as learn:
        learn.fit(epochs=1)
        model, optimizer = gpud.fetch(learn.model), learn.optimizer.state_dict()
        with pytest.raises(ValueError, match="tensor") as caught:
            gpud.apply(learn, fail)
        arrived = [
            learn.predict(data.get()[0]),
            model[0].weight,
            model[0].weight.grad,
            optimizer["state"][0]["exp_avg"],
            caught.value.args[0],
            gpud.share(learn.model).get()[0].weight,
            gpud.isolated(lambda: torch.eye(3, device="cuda").to_sparse())(),
        ]
        assert learn.model[0].weight.is_cuda
    assert {each.device.type for each in arrived} == {"cpu"}
    assert not torch.cuda.is_initialized()
    not_initialised = 3
    count = ctypes.byref(ctypes.c_int())
    assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(count) == not_initialised


def test_a_device_side_assert_costs_one_learner_only(data, used_mib):
    def index_out_of_range(trainer):
        return trainer.ballast[torch.tensor([1 << 40], device="cuda")].item()

    with gpud.learner(Trainer, data) as bystander:
        bystander.fit(epochs=1)
        baseline = used_mib()
        learn = gpud.learner(Trainer, data)
        with pytest.raises(RuntimeError, match="device-side assert"):
            gpud.apply(learn, index_out_of_range)
        assert used_mib() <= baseline + NOISE
        with pytest.raises(gpud.WorkerDied, match="device-side assert"):
            learn.fit(epochs=1)
        bystander.fit(epochs=1)
    with gpud.learner(Trainer, data) as fresh:
        fresh.fit(epochs=1)


def test_a_smaller_retry_works_while_the_out_of_memory_error_is_kept():
    def step(_, share):
        batch = torch.empty(
            int(torch.cuda.mem_get_info()[1] * share), dtype=torch.uint8, device="cuda"
        )
        return len(torch.empty_like(batch))

    with gpud.learner(dict) as learn:
        with pytest.raises(torch.OutOfMemoryError) as kept:
            gpud.apply(learn, step, 0.6)
        assert gpud.apply(learn, step, 0.3) > 0
        assert "out of memory" in str(kept.value)


def test_cudas_random_stream_follows_the_caller():
    draw = gpud.isolated(lambda count: [torch.rand(1, device="cuda").item() for _ in range(count)])
    torch.manual_seed(0)
    together = draw(2)
    torch.manual_seed(0)
    assert draw(1) + draw(1) == together
    assert not torch.cuda.is_initialized()
