"""Defines gpud's exceptions and its category of warnings."""

from __future__ import annotations

import pickle
import sys
import warnings
from typing import TYPE_CHECKING

from gpud._system.origins import PACKAGE

if TYPE_CHECKING:
    from gpud._system.receipt import Receipt

#: The message and hint for a process that has other code than is installed.
UPGRADED = (
    "gpud has been upgraded or replaced since this process imported it",
    "the learner is intact. Restart this process; to keep a learner that would end with it, "
    "first save it from another: gpud.fetch(gpud.attach(ID)), with its id from `gpud status`",
)


class Error(Exception):
    """The base of gpud's errors. `hint` says what to do, and is part of the message."""

    #: Tells apart errors of one class. The daemon gives the words of the proto's `Reason`.
    reason: str | None = None

    def __init__(self, message: str, hint: str = "", reason: str | None = None) -> None:
        super().__init__(f"{message}\nhint: {hint}" if hint else message)
        self.hint, self.reason = hint, reason


class InvalidRequest(Error, ValueError):
    """An argument or setting that cannot work, such as an unknown device."""


class DaemonError(Error):
    """The daemon cannot be reached, or cannot do what was asked."""


class NotAdmitted(DaemonError):
    """A request for memory can never fit, is over a quota, or has waited too long."""


class PermissionDenied(DaemonError):
    """The learner or handle is another user's, or only an admin may do this."""


class Conflict(Error):
    """Two sides have changed the same value, and either change would undo the other."""


class LearnerDestroyed(Error):
    """A learner was used after it had been destroyed or replaced."""


class NoSuchLearner(Error, LookupError):
    """`gpud.attach` found no learner of that name."""


class WorkerDied(Error):
    """A learner's worker crashed, exited or was killed. The session is unharmed."""

    #: What happened, in words.
    cause: str = ""
    exit_code: int | None = None
    signal: int | None = None
    #: True only on evidence that the kernel's OOM killer sent the signal.
    out_of_memory: bool = False
    #: The last of what the worker wrote to standard error.
    stderr: str = ""
    receipt: Receipt | None = None
    #: With `recover`: the age in seconds of the snapshot that the learner is back at. Else None.
    snapshot_age: float | None = None


class MemoryLimitExceeded(WorkerDied):
    """A learner was destroyed because it held more than its `memory`, or its owner's quota."""

    used_bytes: int | None = None
    limit_bytes: int | None = None


class RemoteError(Error):
    """Stands for an exception from a worker that cannot be rebuilt in this process."""

    #: The original's module and name.
    type_name: str = ""
    message: str = ""
    traceback: str = ""


class TransferError(Error, TypeError, pickle.PickleError):
    """A value cannot cross between this process and a worker."""


class HandleReleased(Error):
    """A handle was used after it had been released."""


class HostMemoryError(Error, MemoryError):
    """There is too little host memory for a value. Nothing was stored."""

    needed_bytes: int = 0
    free_bytes: int | None = None


class Warning(UserWarning):
    """The category of gpud's warnings."""


def without_hint(error: Error) -> str:
    return str(error).removesuffix(f"\nhint: {error.hint}")


def warn(message: str) -> None:
    """Warns at the user's line, however deep inside gpud the cause was found."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_code.co_filename.startswith(PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, Warning, stacklevel=level)


_public: list[type[Exception]] = [Warning, Error]
for _each in _public:
    _each.__module__ = "gpud"
    _public += _each.__subclasses__()
