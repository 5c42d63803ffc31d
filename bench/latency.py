"""How long a warm learner takes to answer, beside a bare fork and an import. Prints medians."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import gpud
import torch


def make() -> torch.nn.Module:
    model = torch.nn.Linear(8, 2)
    model.optimizer = torch.optim.Adam(model.parameters())
    return model


def report(what: str, repeats: int, once: Callable[[], object], pause: float = 0) -> None:
    times = []
    for _ in range(repeats):
        time.sleep(pause)
        start = time.perf_counter()
        result = once()
        times.append((time.perf_counter() - start) * 1000)
        if isinstance(result, gpud.Proxy):
            gpud.destroy(result)
    print(f"{what:52}{statistics.median(times):10.3f} ms  ({min(times):.3f} to {max(times):.3f})")


def bare_fork() -> None:
    if (child := os.fork()) == 0:
        make()
        os._exit(0)
    os.waitpid(child, 0)


def main() -> None:
    source = "import torch; torch.optim.Adam(torch.nn.Linear(8, 2).parameters())"
    report(
        "new interpreter: import, module, optimiser",
        3,
        lambda: subprocess.run([sys.executable, "-c", source]),
    )
    make()
    report("bare fork: module, optimiser, exit", 20, bare_fork)
    learn = gpud.learner(make)
    report("warm learner, to its first reply", 20, lambda: gpud.learner(make), pause=0.2)
    report("warm learner, straight after a destroy", 20, lambda: gpud.learner(make))
    report("empty method call", 5000, learn.extra_repr)


if __name__ == "__main__":
    main()
