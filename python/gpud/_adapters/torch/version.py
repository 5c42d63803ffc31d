"""Refuses a torch that is too old, or that cannot use the worker's GPU."""

from __future__ import annotations

import sys

import torch

from gpud._system.errors import DaemonError, Error, InvalidRequest

#: `make test-oldest` tests it.
OLDEST = (2, 3)
#: NVIDIA's builds are numbered like 2.3.0a0+6ddf5cf, which sorts before 2.3.
RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))


def require(error: type[Error] = InvalidRequest) -> None:
    if RELEASE < OLDEST:
        oldest = ".".join(map(str, OLDEST))
        raise error(
            f"gpud needs torch {oldest} or later, and {sys.executable} has {torch.__version__}",
            f"run `pip install 'torch>={oldest}'`; `gpud run` works with any version",
        )


def require_cuda(
    error: type[Error] = DaemonError,
    hint: str = 'install a build of torch that suits the driver, or ask for the device "cpu"',
) -> None:
    """Raises if torch cannot use CUDA. Call it only in a worker that has a GPU."""
    if not torch.cuda.is_available():
        which = f"torch {torch.__version__} of {sys.executable}"
        raise error(f"the learner has a GPU, but {which} cannot use CUDA", hint)
