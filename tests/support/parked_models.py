"""The learners with torch that the parking tests make."""

import os
import random

import numpy as np
import torch
from torch import nn


class Clipped(torch.optim.AdamW):
    """torch's own pickling would drop `most`."""

    def __init__(self, parameters, most):
        super().__init__(parameters, lr=0.05)
        self.most = most

    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], self.most)
        super().step()


class Trainer:
    """Every part of it bears on the losses."""

    def __init__(self, device="cpu", workers=0):
        self.device = torch.device(device)
        self.model = nn.Sequential(
            nn.Embedding(12, 8),
            nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
            nn.BatchNorm1d(8),
            nn.Dropout(0.3),
            nn.Linear(8, 12),
        ).to(device)
        self.model[4].weight = self.model[0].weight
        self.transposed = self.model[0].weight.t()
        self.model[1].register_forward_hook(lambda module, inputs, output: output * 1.5)
        self.model[4].bias.register_hook(lambda grad: grad + 0.1)
        self.optimizer = Clipped(self.model.parameters(), most=0.5)
        self.optimizer.register_step_post_hook(self.decay)
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.1, total_steps=99)
        tokens = torch.randint(12, (24,))
        self.loader = torch.utils.data.DataLoader(
            torch.utils.data.TensorDataset(tokens, (tokens + 1) % 12),
            batch_size=8,
            shuffle=True,
            num_workers=workers,
            persistent_workers=bool(workers),
        )
        self.generator = torch.Generator(device).manual_seed(3)
        self.noise = np.ones(8)
        self.recent = self.noise[4:]
        self.batches = 0

    def decay(self, *_):
        self.recent *= 0.9

    def fit(self):
        """Leaves gradients that have not been applied yet."""
        losses = []
        for tokens, targets in self.loader:
            scale = self.noise.sum() + random.random() + np.random.rand()
            jitter = torch.rand((), generator=self.generator, device=self.generator.device)
            outputs = self.model(tokens.to(self.device)) + self.transposed[0] * jitter.item()
            self.loss = nn.functional.cross_entropy(outputs, targets.to(self.device)) * scale
            self.loss.backward()
            self.batches += 1
            if self.batches % 2 == 0:
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()
            losses.append(self.loss.item())
        return losses


def oddities(folder):
    base = torch.arange(24.0).reshape(4, 6)
    mapped = np.lib.format.open_memmap(f"{folder}/big.npy", "w+", np.uint8, (64 << 20,))
    return {
        "base": base,
        "column": base[:, 2],
        "bits": base.view(torch.int32),
        "sparse": torch.eye(3).to_sparse(),
        "half": torch.ones(3, dtype=torch.bfloat16, requires_grad=True),
        "conjugate": torch.tensor([1 + 2j]).conj(),
        "empty": torch.empty(0, 3),
        "meta": torch.empty(5, device="meta"),
        "lazy": nn.LazyLinear(2, dtype=torch.float64),
        "lstm": nn.LSTM(2, 2),
        "slices": torch.arange(10_000_000, dtype=torch.float32),
        "window": mapped[5:9],
    }


def holds_a_snapshot(_):
    with open("/proc/self/maps") as maps:
        mapped = maps.read()
    links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    return "gpud-snapshot" in mapped + "".join(links)


def fastai_learner():
    """Only this worker imports fastai, so its successor must do so by itself."""
    import fastai.callback.schedule  # noqa: F401
    from fastai.data.all import DataLoaders, TfmdDL
    from fastai.learner import Learner
    from fastai.losses import MSELossFlat
    from fastai.torch_core import set_seed

    set_seed(0)
    rows = [(x, x.sum()) for x in torch.randn(48, 4)]
    loaders = DataLoaders(TfmdDL(rows[:32], bs=8, shuffle=True), TfmdDL(rows[32:], bs=8))
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
    return Learner(loaders, model, loss_func=MSELossFlat())


def unbroken_fastai_run(_):
    learn = fastai_learner()
    learn.fit_one_cycle(1, 0.01)
    learn.fit_one_cycle(2, 0.01)
    return learn.model.state_dict(), [list(row) for row in learn.recorder.values]


def script(module):
    """The newest torch has no TorchScript compiler."""
    return torch.jit.script(module) if hasattr(torch.jit, "script") else module


class Everyday:
    """What a notebook has of torch and numpy besides a model."""

    def __init__(self):
        self.generator = torch.Generator().manual_seed(1)
        endless = torch.utils.data.RandomSampler(range(99), True, 10**12, self.generator)
        subset = torch.utils.data.SubsetRandomSampler([4, 2, 0, 1, 3])
        weighted = torch.utils.data.WeightedRandomSampler([1.0] * 5, 5)
        self.loaders = [
            torch.utils.data.DataLoader(range(8), 2, shuffle=True, generator=self.generator),
            torch.utils.data.DataLoader(range(9), 2, shuffle=True, drop_last=True),
            torch.utils.data.DataLoader(range(4), None, shuffle=True),
            torch.utils.data.DataLoader(range(99), 20, sampler=endless),
            torch.utils.data.DataLoader(range(5), 2, sampler=subset),
            torch.utils.data.DataLoader(range(5), 2, sampler=weighted),
        ]
        self.batches = [iter(each) for each in self.loaders]
        self.array, self.tensor = np.zeros((3, 4), order="F"), torch.zeros(6)
        self.of_array, self.of_tensor = torch.from_numpy(self.array[:, 1]), self.tensor[2:].numpy()
        self.backwards, self.masked = self.array[::-1], np.ma.masked_less(np.arange(3), 1)
        # gpud refuses to park what the oldest torch has compiled.
        compile = torch.compile if torch.__version__ >= "2.4" else lambda model, **_: model
        self.compiled = compile(nn.Linear(2, 2), backend="eager", dynamic=True)
        self.compiled.register_forward_hook(lambda module, inputs, output: output + 1)
        self.function = compile(lambda x: x * self.tensor[3], backend="eager")
        self.in_place = nn.Linear(2, 2)
        if compile is torch.compile:
            self.in_place.compile(backend="eager")
        quantized = torch.ao.nn.quantized
        self.quantized = nn.Sequential(
            quantized.Quantize(0.1, 0, torch.quint8),
            quantized.Conv1d(1, 1, 1),
            quantized.DeQuantize(),
        )
        # It begins with whatever its memory held.
        weight = torch.quantize_per_tensor(torch.ones(1, 1, 1), 0.5, 0, torch.qint8)
        self.quantized[1].set_weight_bias(weight, None)
        nn.modules.module.register_module_forward_hook(self.count)
        self.scripted, self.operator = script(nn.Linear(2, 1)), torch.ops.aten.neg.default
        self.optimizer = torch.optim.SGD(self.scripted.parameters(), 0.1)
        self.calls, self.alone = 0, np.ones(3)

    def count(self, module, inputs, output):
        if module is self.quantized:
            self.calls += 1

    def step(self):
        drawn = []
        for at, loader in enumerate(self.loaders):
            if (batch := next(self.batches[at], None)) is None:
                batch = next(self.batches.__setitem__(at, iter(loader)) or self.batches[at])
            drawn.append(batch)
        self.of_array += 1
        self.of_tensor += 1
        x = torch.rand(1, 1, 2)
        outputs = self.compiled(x), self.function(x), self.in_place(x), self.quantized(x)
        self.operator(self.scripted(x)).sum().backward()
        self.optimizer.step()
        drawn.append(self.scripted.weight.tolist())
        is_compiled = self.in_place._compiled_call_impl is not None
        shared = self.backwards, self.tensor, self.masked, self.alone.flags.owndata
        # A copy of a library's global generator would not be the one that its native code uses.
        np.random.seed(self.calls)
        drawn.append((np.random.rand(), np.random.ranf()))
        drawn.append(torch.manual_seed(self.calls).initial_seed() == torch.initial_seed())
        drawn.append(torch.default_generator.initial_seed())
        return repr((drawn, [each.tolist() for each in outputs], is_compiled, shared, self.calls))


class Flagged:
    """Tensors and settings that differ from the usual ones only by a flag."""

    def __init__(self, sharing):
        import torch._dynamo

        torch.multiprocessing.set_sharing_strategy(sharing)
        self.complex = torch.tensor([1 + 2j])
        self.conjugate, self.negative = self.complex.conj(), self.complex.conj().imag
        with torch.inference_mode():
            self.inferred = torch.ones(2)
        shared = torch.zeros(2).share_memory_()
        self.of_shared, self.shared = shared.numpy()[1:], shared
        self.model = nn.Linear(1, 1).share_memory()
        torch._dynamo.config.suppress_errors = True
        torch._dynamo.register_backend(lambda graph, inputs: graph.forward, name="own")
        torch.backends.cuda.enable_flash_sdp(False)
        torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
        torch.backends.mkldnn.enabled = False
        torch.set_flush_denormal(True)
        torch.set_default_device("meta")

    def step(self):
        self.complex += 1j
        if not (child := os.fork()):
            self.of_shared += 1
            os._exit(0)
        os.waitpid(child, 0)
        return (
            (self.conjugate.item(), self.negative.item(), self.inferred.is_inference()),
            (self.shared.tolist(), self.shared.is_shared(), self.model.weight.is_shared()),
            (torch.ones(1).device.type, (torch.tensor(1e-30, device="cpu") * 1e-10).item()),
            (torch._dynamo.config.suppress_errors, "own" in torch._dynamo.list_backends()),
            torch.backends.cuda.flash_sdp_enabled(),
            torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
            torch.backends.mkldnn.enabled,
        )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(2, 3), nn.Linear(3, 1)

    def forward(self, x):
        return self.head(self.lstm(x)[0])


class Scripted:
    """A script module whose LSTM computes with a list of its weights."""

    def __init__(self):
        self.model = script(Recurrent())
        self.head, self.model.losses = self.model.head, []
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)

    def step(self):
        self.optimizer.zero_grad()
        loss = (self.model(torch.ones(4, 1, 2)) - 1).square().mean()
        loss.backward()
        self.optimizer.step()
        self.model.losses.append(loss.item())
        return self.model.losses[:], self.head is self.model.head


def places_of(learner, *tensors):
    """Where a snapshot of the learner would put these tensors."""
    from gpud._snapshot import archive, baseline, changes, modules, saver, storages

    nothing = baseline.common(baseline.Drift(), baseline.Drift())
    no_changes = changes.Changes(modules.Modules(), {0: (None, {})}, nothing, lambda: None)
    found = saver.Saver({}, no_changes, (), lambda: None, archive.Form())
    assert not found.graph.explore([learner]).is_lost
    places = storages.places(found.ways.storages, found.ways.on_host)
    spans = [found.ways.storages[storages.key(each.untyped_storage())] for each in tensors]
    return {places[each.number][0] for each in spans}
