"""Train in a worker, destroy it, and get every byte of GPU memory back.

    learn = gpud.learner(make_trainer, gpud.share(data))
    learn.fit(epochs=3)
    print(learn.destroy())

A worker is a process that gpud starts for you. A learner is an object of yours that lives in a
worker, and a proxy stands for it in your process. A session is one process of yours, with the
learners and handles that it has made.

The first use of gpud starts a daemon if none is listening. That daemon logs to the socket's path
plus `.log`, and exits after an hour with no learner and no handle.

Environment variables:
    GPUD_SOCKET: The daemon's socket. The default is `/run/gpud-supervisor/gpud.sock` if that
        exists, else `gpud-supervisor/gpud.sock` in `XDG_RUNTIME_DIR`, else
        `/tmp/gpud-supervisor-UID/gpud.sock`. A client starts a daemon on a socket that you name
        only if you own its directory. It starts none where the last daemon was started by hand,
        since the new one would lack its settings.
    GPUD_PRELOAD: The modules that are imported ahead for new workers, separated by commas. The
        default is numpy and torch where they are installed, and what you have imported of fastai,
        Lightning, transformers, torchvision, timm, Optuna and scikit-learn.
    GPUD_WARM: `off` or `0` turns off warming, if it is set before torch and gpud have both been
        imported. With warming, a program that imports both starts a background server that imports
        the modules of `GPUD_PRELOAD`, so that its first learner need not wait for them. The server
        exits after 5 min if nothing uses it. Nothing is started in a worker or a forked process, in
        a scheduler's job, or with under 2 GiB of host memory free.
    GPUD_BINARY: The `gpud` executable, if it is not the one that was installed with the package.
    GPUD_VISIBLE_DEVICES: Set by `gpud.hide_gpus`. It is the `CUDA_VISIBLE_DEVICES` for workers, or
        `all`.
    GPUD_GPUS, GPUD_GRANT, GPUD_MEMORY_LIMIT, GPUD_SHARED_MEMORY: Set by the daemon in a worker. See
        `gpud run --help`.
"""

import importlib
from typing import TYPE_CHECKING

# First, since it may start a worker's process again.
from gpud._system import heap as _heap  # noqa: F401

# isort: split
from gpud import _reclaim
from gpud._client import warming as _warming
from gpud._client.api import (
    apply,
    attach,
    destroy,
    destroy_all,
    fetch,
    hide_gpus,
    info,
    learner,
    move,
    park,
    pull,
    push,
    ref,
    share,
    status,
)
from gpud._client.disk import Disk, Lost
from gpud._client.executor import Executor
from gpud._client.handle import Handle
from gpud._client.isolated import Isolated, isolated
from gpud._client.status import (
    Device,
    HandleInfo,
    LearnerInfo,
    Parking,
    Recovery,
    Status,
    UnmanagedProcess,
    Wait,
    Work,
)
from gpud._remote.proxy import Proxy
from gpud._system.errors import (
    Conflict,
    DaemonError,
    Error,
    HandleReleased,
    HostMemoryError,
    InvalidRequest,
    LearnerDestroyed,
    MemoryLimitExceeded,
    NoSuchLearner,
    NotAdmitted,
    PermissionDenied,
    RemoteError,
    TransferError,
    WorkerDied,
)
from gpud._system.errors import Warning as Warning  # a star import must not hide the built-in
from gpud._system.receipt import DeviceReceipt, Receipt
from gpud._version import __version__

_reclaim.install()
_warming.install()

#: Imported on first use, which keeps `import gpud` short.
_LATE = dict.fromkeys(("MemoryReport", "memory", "predict"), "gpud._client.memory")
_LATE |= dict.fromkeys(("Future", "cancel", "submit", "wait"), "gpud._client.submitting")
_LATE |= dict.fromkeys(("Estimate", "estimate", "max_batch_size"), "gpud._sizing.api")
_LATE |= dict.fromkeys(("checkpoint", "restore"), "gpud._client.checkpoints")

if TYPE_CHECKING:
    from gpud._client.checkpoints import checkpoint, restore
    from gpud._client.futures import Future
    from gpud._client.memory import MemoryReport, memory, predict
    from gpud._client.submitting import cancel, submit, wait
    from gpud._sizing.api import Estimate, estimate, max_batch_size
else:

    def __getattr__(name: str) -> object:
        if name not in _LATE:
            raise AttributeError(f"module 'gpud' has no attribute {name!r}")
        return getattr(importlib.import_module(_LATE[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LATE})


__all__ = [
    "Conflict",
    "DaemonError",
    "Device",
    "DeviceReceipt",
    "Disk",
    "Error",
    "Estimate",
    "Executor",
    "Future",
    "Handle",
    "HandleInfo",
    "HandleReleased",
    "HostMemoryError",
    "InvalidRequest",
    "Isolated",
    "LearnerDestroyed",
    "LearnerInfo",
    "Lost",
    "MemoryLimitExceeded",
    "MemoryReport",
    "NoSuchLearner",
    "NotAdmitted",
    "Parking",
    "PermissionDenied",
    "Proxy",
    "Receipt",
    "Recovery",
    "RemoteError",
    "Status",
    "TransferError",
    "UnmanagedProcess",
    "Wait",
    "Work",
    "WorkerDied",
    "__version__",
    "apply",
    "attach",
    "cancel",
    "checkpoint",
    "destroy",
    "destroy_all",
    "estimate",
    "fetch",
    "hide_gpus",
    "info",
    "isolated",
    "learner",
    "max_batch_size",
    "memory",
    "move",
    "park",
    "predict",
    "pull",
    "push",
    "ref",
    "restore",
    "share",
    "status",
    "submit",
    "wait",
]


def load_ipython_extension(shell: object) -> None:
    """What `%load_ext gpud` calls."""
    from gpud._notebook import magic

    magic.load_ipython_extension(shell)
