"""Parking, moving and the allocator's cap, with a real context."""

import importlib.util
import sys

import cloudpickle
import gpud
import pytest
import torch
from parked_libraries import Together, steps
from receipts import check_receipt

cloudpickle.register_pickle_by_value(sys.modules[__name__])

MIB = 1 << 20
GIB = 1 << 30
#: gpud's own tolerance, in MiB.
NOISE = 32


class Trainer:
    def __init__(self, device):
        self.device = torch.device(device)
        self.model = torch.nn.Sequential(
            torch.nn.Linear(64, 64),
            torch.nn.BatchNorm1d(64),
            torch.nn.Dropout(0.3),
            torch.nn.Linear(64, 64),
        ).to(device)
        self.model[3].weight = self.model[0].weight
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)
        self.loader = torch.utils.data.DataLoader(
            torch.utils.data.TensorDataset(torch.randn(96, 64)),
            batch_size=32,
            sampler=torch.utils.data.WeightedRandomSampler([1.0] * 96, 96),
        )
        self.offset = torch.ones(64, device=device)

    def fit(self):
        losses = []
        for (batch,) in self.loader:
            batch = batch.to(self.device)
            loss = torch.nn.functional.mse_loss(self.model(batch), batch + self.offset)
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            self.scheduler.step()
            losses.append(loss.item())
        return losses

    def places(self):
        weight = self.model[0].weight
        state = self.optimizer.state[weight]
        moving = (weight, weight.grad, state["exp_avg"], self.model[1].running_mean, self.offset)
        staying = (state["step"], self.loader.dataset.tensors[0], self.loader.sampler.weights)
        assert self.model[3].weight is weight
        kinds = {each.device.type for each in moving} | {self.device.type}
        return kinds, {each.device.type for each in staying}


def test_training_on_cuda_after_parking_matches_an_unbroken_run():
    with (
        gpud.learner(Trainer, "cuda", seed=1) as unbroken,
        gpud.learner(Trainer, "cuda", seed=1) as learn,
    ):
        for _ in range(2):
            assert learn.fit() == unbroken.fit()
            check_receipt(gpud.park(learn))
        assert learn.fit() == unbroken.fit()
        assert learn.places() == ({"cuda"}, {"cpu"})
    assert not torch.cuda.is_initialized()


def test_a_parked_learner_holds_no_device_memory(used_mib):
    def make():
        sys.leaked = torch.empty(GIB, dtype=torch.uint8, device="cuda")
        whole = torch.arange(25 * MIB, dtype=torch.int32, device="cuda")
        return {
            "whole": whole,
            "tail": whole[-4:],
            "pinned": torch.ones(8).pin_memory(),
            "generator": torch.Generator("cuda").manual_seed(5),
        }

    def draw(own):
        return torch.rand(4, device="cuda", generator=own["generator"]).tolist()

    def check(own):
        assert torch.equal(own["whole"], torch.arange(25 * MIB, dtype=torch.int32, device="cuda"))
        assert own["tail"].data_ptr() == own["whole"][-4:].data_ptr()
        assert own["pinned"].is_pinned()
        own["generator"].manual_seed(5)
        return [draw(own), draw(own)]

    before = used_mib()
    with gpud.learner(make) as learn:
        draws = [gpud.apply(learn, draw)]
        receipt = learn.purge()
        check_receipt(receipt)
        if receipt.verified:
            assert receipt.freed_bytes > GIB
        assert used_mib() <= before + NOISE
        assert 100 * MIB <= gpud.info(learn).parking.snapshot_bytes < 102 * MIB
        draws.append(gpud.apply(learn, draw))
        assert gpud.apply(learn, lambda _: torch.cuda.memory_allocated()) < 200 * MIB
        assert gpud.apply(learn, check) == draws


@pytest.mark.parametrize("first", ["cuda", "cpu"])
def test_a_learner_moves_between_the_gpu_and_cpu(first, used_mib):
    before = used_mib()
    with gpud.learner(Trainer, first, device=first) as learn:
        learn.fit()
        for device in ("cpu", "cuda") if first == "cuda" else ("cuda", "cpu"):
            weights = learn.model.state_dict()
            check_receipt(gpud.move(learn, device))
            assert learn.places() == ({device}, {"cpu"})
            torch.testing.assert_close(learn.model.state_dict(), weights, rtol=0, atol=0)
            assert len(learn.fit()) == 3
            assert (used_mib() <= before + NOISE) == (device == "cpu")


def test_a_generator_repeats_no_draws_as_it_moves():
    def draw(own):
        return own.device.type, torch.rand(1, device=own.device, generator=own).item()

    with gpud.learner(lambda: torch.Generator("cuda").manual_seed(5)) as learn:
        drawn = [gpud.apply(learn, draw)]
        gpud.move(learn, "cpu"), gpud.move(learn, "cuda")
        drawn.append(gpud.apply(learn, draw))
        for device in "cpu", "cuda":
            gpud.move(learn, device)
            drawn.append(gpud.apply(learn, draw))
        learn.manual_seed(5)
        assert [gpud.apply(learn, draw) for _ in range(2)] == drawn[:2]
    assert [device for device, _ in drawn] == ["cuda", "cuda", "cpu", "cuda"]
    assert len({number for _, number in drawn}) == 4


def test_a_learner_moves_to_another_gpu(two_gpus, used_mib):
    before = used_mib(0), used_mib(1)
    with gpud.learner(Trainer, "cuda", device="cuda:0") as learn:
        learn.fit()
        gpud.move(learn, "cuda:1")
        assert learn.places() == ({"cuda"}, {"cpu"})
        assert used_mib(0) <= before[0] + NOISE
        assert used_mib(1) > before[1] + NOISE


@pytest.mark.parametrize("preload", ["torch", ""])
def test_a_limit_is_an_ordinary_out_of_memory_error(preload, used_mib, monkeypatch):
    def start():
        import torch

        assert not torch.cuda.is_initialized()
        return []

    def fill(held):
        import torch

        # cuBLAS and cuDNN make the context grow.
        model = torch.nn.Sequential(
            torch.nn.Conv2d(3, 8, 3), torch.nn.Flatten(), torch.nn.Linear(288, 2)
        ).cuda()
        model(torch.ones(4, 3, 8, 8, device="cuda")).sum().backward()
        for _ in range(128):
            held.append(torch.empty(64 * MIB, dtype=torch.uint8, device="cuda"))

    monkeypatch.setenv("GPUD_PRELOAD", preload)
    before = used_mib()
    with gpud.learner(start, memory="4GiB") as learn:
        for _ in range(2):
            with pytest.raises(torch.OutOfMemoryError):
                gpud.apply(learn, fill)
            assert used_mib() - before <= 4096
            assert len(learn) * 64 >= 2560
            learn.clear()
            # The cap holds in the next worker too.
            gpud.park(learn)


def test_streams_and_events_are_parked_and_moved():
    def build():
        side, start, end = torch.cuda.Stream(priority=-1), *(torch.cuda.Event(True) for _ in "ab")
        torch.cuda.set_stream(side)
        start.record()
        x = torch.ones(2, device="cuda")
        end.record()
        end.synchronize()
        streams = side, torch.cuda.current_stream(), torch.cuda.default_stream()
        return {"x": x, "streams": streams, "events": (start, end, torch.cuda.Event())}

    def use(d):
        (side, same, default), (start, end, fresh) = d["streams"], d["events"]
        default.wait_stream(side), side.wait_event(end), side.record_event(fresh).synchronize()
        return side.query(), side == same != default, start.elapsed_time(end), d["x"].sum().item()

    def look(d):
        side, _, default = d["streams"]
        is_current = side == torch.cuda.current_stream()
        return side.priority, is_current, default == torch.cuda.default_stream()

    learn = gpud.learner(build)
    before = pytest.approx(gpud.apply(learn, use), abs=0.01)
    gpud.park(learn)
    assert (gpud.apply(learn, use), gpud.apply(learn, look)) == (before, (-1, True, True))
    for device in "cpu", "cuda":
        gpud.move(learn, device)
        assert gpud.apply(learn, use) == before


@pytest.mark.slow
def test_libraries_models_give_the_same_bits_when_parked_between_calls(tmp_path):
    for library in "peft", "sentence_transformers", "timm":
        if importlib.util.find_spec(library) is None:
            pytest.skip(f"needs {library}")
    unbroken = steps(Together, False, "cuda", tmp_path, parks=False)
    assert unbroken[1] != unbroken[2]
    assert steps(Together, False, "cuda", tmp_path, parks=True) == unbroken


def test_a_module_that_uses_the_gpu_as_it_is_imported_is_tried_without_one(client, tmp_path):
    (tmp_path / "table.py").write_text("import torch\nTABLE = torch.zeros(4).cuda()\n")
    out = client(
        """
        import gpud
        def add(_):
            import table
            return table.TABLE.add_(1).sum().item(), str(table.TABLE.device)
        learn = gpud.learner(list)
        gpud.apply(learn, add)
        gpud.park(learn)
        print(gpud.apply(learn, add))
        """
    )
    assert out.strip() == "(8.0, 'cuda:0')"
