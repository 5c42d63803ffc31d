"""What the checks run in their workers. Each takes a bounded amount, even if no limit holds."""

from __future__ import annotations

import ctypes
import multiprocessing
import signal
from typing import Any

MIB = 1 << 20
BALLAST_BYTES = 256 * MIB
_BLOCK_BYTES = 64 * MIB


def describe_torch(_: object) -> tuple[bool, str]:
    """Whether torch can use the GPU, and which torch it is or why not."""
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        return False, "torch is not installed"
    if torch.version.cuda is None:
        return False, f"torch {torch.__version__} was built without CUDA"
    # A product also needs cuBLAS, whose faults must not be blamed on parking.
    ones = torch.ones(8, 8, device="cuda")
    if (total := (ones @ ones).sum().item()) != 8**3:
        raise ArithmeticError(f"a product of matrices sums to {total}, and not {8**3}")
    return True, f"torch {torch.__version__} with CUDA {torch.version.cuda} computes on the GPU"


class Trainer:
    """A model whose losses depend on its weights, its optimiser and the GPU's random state."""

    def __init__(self) -> None:
        import torch
        from torch import nn

        self.model = nn.Sequential(nn.Linear(64, 64), nn.Dropout(0.3), nn.Linear(64, 64)).cuda()
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        # Some drivers give the pages only once they are written.
        self.ballast = torch.ones(BALLAST_BYTES, dtype=torch.uint8, device="cuda")

    def fit(self) -> list[float]:
        import torch

        losses = []
        for _ in range(3):
            batch = torch.randn(32, 64, device="cuda")
            loss = (self.model(batch) - batch).square().mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            losses.append(loss.item())
        return losses


def fill(_: object, most_bytes: int) -> int:
    """The bytes of tensors that torch gave before it ran out of memory, up to `most_bytes`."""
    import torch

    held: list[Any] = []
    try:
        while len(held) * _BLOCK_BYTES < most_bytes:
            held.append(torch.empty(_BLOCK_BYTES, dtype=torch.uint8, device="cuda"))
    except torch.cuda.OutOfMemoryError:
        pass
    return len(held) * _BLOCK_BYTES


def leak(_: object, nbytes: int) -> None:
    """Takes memory from the driver itself, where no cap applies and nothing frees it."""
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if code := getattr(cuda, name)(*arguments):
            raise RuntimeError(f"the CUDA driver answered {name} with error {code}")

    device, context, address = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
    call("cuInit", 0)
    call("cuDeviceGet", ctypes.byref(device), 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(nbytes))
    # Some drivers give the pages only once they are written.
    call("cuMemsetD8_v2", address, 1, ctypes.c_size_t(nbytes))
    call("cuCtxSynchronize")


def fork_a_loader(_: object) -> int | None:
    """The pid of a child that keeps the context's descriptors open, as a data loader's do."""
    child = multiprocessing.get_context("fork").Process(target=signal.pause, daemon=True)
    child.start()
    return child.pid
