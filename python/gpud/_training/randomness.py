"""Seeds the global random generators, and saves and restores their states as tensors."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator, Mapping

import torch


def seed(value: int) -> None:
    random.seed(value)
    sys.modules["numpy"].random.seed(value % 2**32)
    torch.manual_seed(value)


def save(device: torch.device) -> dict[str, torch.Tensor]:
    _, words, gauss = random.getstate()
    # Each number here is exact as a float64.
    state = {
        "torch": torch.get_rng_state(),
        "python": torch.tensor([*words, gauss is not None, gauss or 0], dtype=torch.float64),
    }
    # `gpud.predict` also works where numpy is not installed.
    if numpy := sys.modules.get("numpy"):
        legacy = numpy.random.get_state()
        state["numpy"] = torch.tensor([*legacy[1].tolist(), *legacy[2:]], dtype=torch.float64)
    if device.type == "cuda":
        state["cuda"] = torch.cuda.get_rng_state(device)
    return state


def restore(state: Mapping[str, torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(state["torch"].clone())
    *words, has_gauss, gauss = state["python"].tolist()
    random.setstate((3, tuple(map(int, words)), gauss if has_gauss else None))
    if "numpy" in state:
        *words, position, has_gauss, gauss = state["numpy"].tolist()
        keys = list(map(int, words))
        legacy = "MT19937", keys, int(position), int(has_gauss), gauss
        sys.modules["numpy"].random.set_state(legacy)
    if device.type == "cuda" and "cuda" in state:
        torch.cuda.set_rng_state(state["cuda"].clone(), device)


@contextlib.contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Restores the generators afterwards, so that evaluating does not change later training."""
    state = save(device)
    try:
        yield
    finally:
        restore(state, device)
