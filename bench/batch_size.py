"""How near `gpud.estimate` and `gpud.max_batch_size` come, beside accelerate and Lightning.

Nothing here shares code with gpud's own accounting. The training loop is written out below. The
measured peak is the sum of the profiler's allocation events on `cpu`, and `max_memory_allocated` on
CUDA. The largest batch that trains comes from a search by real steps, each size in a fresh worker.
On `cpu` that search goes by the process's peak resident memory, so resnet18's tensors can exceed
its budget: oneDNN never touches some of its scratch space. This vgg16 has a single linear layer
for a head.

accelerate's `find_executable_batch_size` starts from 256, and Lightning's tuner bisects around its
own training loop, which keeps different tensors alive. Both need an out-of-memory error, so on
`cpu` one is raised when resident memory passes the budget.

    nice python bench/batch_size.py                       # a few minutes on one core
    python bench/batch_size.py --device cuda --full --memory 16GiB
"""

import argparse
import functools
import importlib
import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gpud
import torch
import torchvision
from gpud._client import session
from gpud._sizing import questions
from gpud._sizing.plan import Plan
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torchvision.models import vgg

MIB = 1 << 20
#: Each model's budget on `cpu`, in MiB. A few dozen examples fit.
BUDGETS = {"resnet18": 384, "resnet50": 704, "vgg16": 448, "densenet121": 384, "transformer": 384}
WORDS = 2000


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.embed = nn.Embedding(WORDS, width)
        self.encoder = nn.TransformerEncoder(layer, layers)
        self.head = nn.Linear(width, WORDS)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.head(self.encoder(self.embed(tokens)))


def cross_entropy(outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(outputs.flatten(0, -2), labels.flatten())


@dataclass(frozen=True)
class Case:
    name: str
    full: bool
    pixels: int
    #: The device as gpud names it.
    place: str

    @property
    def device(self) -> str:
        return "cpu" if self.place == "cpu" else "cuda"

    def build(self) -> nn.Module:
        if self.name == "transformer":
            return Transformer(512, 6) if self.full else Transformer(128, 2)
        if self.name == "vgg16" and not self.full:
            # Its own head has 124 million weights, and only a batch of hundreds outweighs them.
            features = vgg.make_layers(vgg.cfgs["D"])
            head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)
            return nn.Sequential(features, *head)
        return getattr(torchvision.models, self.name)()

    def example(self) -> tuple[torch.Tensor, torch.Tensor]:
        if self.name == "transformer":
            tokens = torch.randint(WORDS, (512 if self.full else 64,))
            return tokens, tokens
        return torch.randn(3, self.pixels, self.pixels), torch.tensor(0)

    def batch(self, size: int) -> list[torch.Tensor]:
        return [torch.stack([each.to(self.device)] * size) for each in self.example()]

    def train(self, size: int) -> None:
        model = self.build().to(self.device)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(2 if self.device == "cpu" else 3):
            inputs, labels = self.batch(size)
            optimizer.zero_grad()
            outputs = model(inputs)
            cross_entropy(outputs, labels).backward()
            optimizer.step()
            del inputs, labels, outputs


def tensor_peak(case: Case, size: int) -> int:
    if case.device == "cuda":
        # cuBLAS keeps its workspaces, which gpud counts with the context.
        nn.Linear(8, 8).cuda()(torch.ones(8, 8, device="cuda")).sum().backward()
        before = torch.cuda.memory_allocated()
        case.train(size)
        return torch.cuda.max_memory_allocated() - before
    warnings.filterwarnings("ignore", ".*Profiler clears events")
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        case.train(size)
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak


def proc(file: str, name: str) -> int:
    return int(Path("/proc/self", file).read_text().split(f"{name}:")[1].split()[0]) << 10


def private_peak() -> int:
    """The kernel's peak, less what is shared with the fork server or backed by files."""
    shared = proc("status", "VmRSS") - proc("smaps_rollup", "Private_Dirty")
    return proc("status", "VmHWM") - shared


def forget_peak() -> None:
    Path("/proc/self/clear_refs").write_text("5")


def limit(case: Case, budget: int) -> None:
    """Makes training fail as out of memory when it passes the budget."""
    if case.device == "cuda":
        # The worker's own `memory` does it.
        return

    # Under a real RLIMIT_DATA, oneDNN crashes the process or raises what neither rival recognises.
    def check(*_: object) -> None:
        if proc("status", "VmHWM") > budget and private_peak() > budget:
            raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    nn.modules.module.register_module_forward_hook(
        lambda module, *_: check() if isinstance(module, nn.Sequential | nn.Linear) else None
    )
    register_optimizer_step_post_hook(check)


def trains(case: Case, size: int, budget: int) -> bool:
    if case.device == "cuda":
        try:
            case.train(size)
        except torch.OutOfMemoryError:
            return False
        return True
    case.train(size)
    return private_peak() <= budget


def largest(fits: Callable[[int], bool], start: int) -> int:
    """Gallops from `start`, and then bisects to 1%."""
    stride = max(1, start // 40)
    low, high = (start, None) if fits(start) else (None, start)
    while low is None or high is None:
        size = low + stride if low is not None else high - stride
        low, high = (max(size, 0), high) if size < 2 or fits(size) else (low, size)
        stride *= 2
    while high - low > max(1, low // 100):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low


def with_accelerate(case: Case, budget: int, start: int) -> tuple[int, int]:
    from accelerate.utils import find_executable_batch_size

    limit(case, budget)
    tried = []

    @find_executable_batch_size(starting_batch_size=start)
    def attempt(size: int) -> None:
        tried.append(size)
        forget_peak()
        case.train(size)

    attempt()
    return tried[-1], len(tried)


def with_lightning(case: Case, budget: int, _: int) -> tuple[int, int]:
    import lightning
    from lightning.pytorch.tuner import Tuner

    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    tried = set()

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.batch_size = case.build(), 2

        def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
            forget_peak()
            return cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters())

        def train_dataloader(self) -> torch.utils.data.DataLoader:
            tried.add(self.batch_size)
            return torch.utils.data.DataLoader([case.example()] * 100_000, self.batch_size)

    with tempfile.TemporaryDirectory() as folder:
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator=case.device, devices=1, default_root_dir=folder, **quiet
        )
        limit(case, budget)
        size = Tuner(trainer).scale_batch_size(Module(), mode="binsearch", steps_per_trial=2)
    return size, len(tried)


def fresh(case: Case, budget: int | None, function: Callable[..., Any], *args: object) -> Any:
    """On a GPU the budget is the worker's limit, as it would be for a learner."""
    memory = budget if case.device == "cuda" else None
    for _ in range(3):
        with gpud.learner(case, device=case.place, seed=0, memory=memory) as learn:
            # On `cpu`, a cold worker's own imports would use up the budget.
            if (reason := gpud.info(learn).cold_reason) is None or case.device == "cuda":
                return gpud.apply(learn, function, *args)
    raise RuntimeError(f"workers start cold: {reason}")


def ours(case: Case, budget: int) -> list[str]:
    sample, target = case.example()
    began = time.monotonic()
    # What `max_batch_size` calls, since that returns the size without the probes.
    plan = Plan(case.build, sample, target, loss=cross_entropy)
    found = questions.largest_batch(plan, budget, None, case.place)
    seconds, size = time.monotonic() - began, found.batch_size
    estimate = gpud.estimate(
        case.build, sample, size, target=target, loss=cross_entropy, device=case.place
    )
    peak = fresh(case, None, tensor_peak, size)
    fits = functools.cache(lambda size: fresh(case, budget, trains, size, budget))
    best = largest(fits, size)
    return [
        f"{estimate.peak_bytes / MIB:.1f} ({estimate.method})",
        f"{peak / MIB:.1f}",
        f"{estimate.peak_bytes / peak - 1:+.1%}",
        f"{size}" + ("" if fits(size) else " (over budget on a second run)"),
        f"{best}",
        f"{size / max(best, 1) - 1:+.1%}",
        f"{len(found.probes)} in {seconds:.0f} s",
    ]


def theirs(case: Case, budget: int, start: int) -> list[str]:
    row = []
    for rival in (with_accelerate, with_lightning):
        began = time.monotonic()
        try:
            answer, tries = fresh(case, budget, rival, budget, start)
            row.append(f"{answer} after {tries} tries in {time.monotonic() - began:.0f} s")
        except Exception as error:
            row.append(f"{type(error).__name__}: {str(error).splitlines()[0][:60]}")
    return row


def table(titles: str, budgets: dict[Case, int], row: Callable[[Case, int], list[str]]) -> None:
    print(f"| model | budget (MiB) | {titles} |\n{'|---' * (titles.count('|') + 3)}|", flush=True)
    for case, budget in budgets.items():
        print(f"| {case.name} | {budget // MIB} | {' | '.join(row(case, budget))} |", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=BUDGETS, default=list(BUDGETS))
    parser.add_argument("--device", default="cpu", help="cpu, or an idle GPU such as cuda:0")
    parser.add_argument("--memory", help="one budget for all models, such as 16GiB")
    parser.add_argument("--full", action="store_true", help="224 pixels, and full-sized models")
    parser.add_argument("--pixels", type=int, help="the side of an image [64, or 224 with --full]")
    parser.add_argument("--start", type=int, default=256, help="where accelerate starts [256]")
    parser.add_argument("--only", choices=["gpud", "rivals"], help="print one of the two tables")
    parser.add_argument(
        "--default-malloc",
        action="store_true",
        help="let glibc keep freed tensors in its heap, so that memory is uneven in the batch size",
    )
    options = parser.parse_args()
    place = options.device
    kind = "cpu" if place == "cpu" else "cuda"
    if (options.full or kind == "cuda") and not options.memory:
        parser.error("--full and a GPU need --memory")
    if kind == "cpu" and not options.default_malloc:
        os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    total = next(d.total_bytes for d in gpud.status().devices if d.name.startswith(kind))
    budgets = {}
    for name in options.models:
        case = Case(name, options.full, options.pixels or (224 if options.full else 64), place)
        memory = options.memory or f"{BUDGETS[name]}MiB"
        budgets[case] = session.current().ask("size", text=memory, total=total)
    if options.only != "rivals":
        titles = "estimate (MiB) | measured (MiB) | error | found | largest | gap | probes"
        table(titles, budgets, ours)
    if options.only != "gpud":
        # Then the fork server imports it, and its code does not count against the budget.
        importlib.import_module("lightning")
        table("accelerate | Lightning", budgets, functools.partial(theirs, start=options.start))


if __name__ == "__main__":
    main()
