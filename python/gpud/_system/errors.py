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
    """The base of gpud's errors.

    An exception of your own code keeps its type, with the worker's traceback as its first cause.

    Attributes:
        hint: What to do. The message ends with it.
        reason: Tells apart errors of one class. It is the reason that gRPC gives, in lower-case
            words such as `"storage full"`, or None.
    """

    reason: str | None = None

    def __init__(self, message: str, hint: str = "", reason: str | None = None) -> None:
        super().__init__(f"{message}\nhint: {hint}" if hint else message)
        self.hint, self.reason = hint, reason


class InvalidRequest(Error, ValueError):
    """An argument or setting that cannot work, such as an unknown device."""


class DaemonError(Error):
    """The daemon cannot be reached, or cannot do what was asked, such as restore a learner."""


class NotAdmitted(DaemonError):
    """A request for memory can never fit, is over a quota, or has waited too long."""


class PermissionDenied(DaemonError):
    """The learner or handle is another user's, or only an admin may do this."""


class Conflict(Error):
    """Two sides have changed the same value, and either change would undo the other.

    It is raised when:
        - You and the learner have both changed a global that the call could use. Choose with
          `gpud.push` or `gpud.pull`.
        - Two calls that ran side by side have changed the same value. The error has the call's
          `result`, or its exception as the cause.
        - Your callback, thread or signal handler has changed an array, a table, an image or a
          random generator during a call that changed it too. Yours stays as it is, and the error's
          `versions` pairs it with the call's copy. Writes to different elements are merged instead
          for the latest 256 plain arrays and tensors of up to 4 MiB, and 32 MiB in all, unless they
          are weights or a module's variables, or the write came while the array was being sent.
        - You have written to an array after submitting a call that writes to it too, and have
          submitted another before that one ended. The later call does not run.
        - Both sides have changed a figure during one call.
        - A call has written to an array that you sent after a view of it, where the two overlap.
          Send the whole array first.
        - A call has changed a module's variable of which a lambda took a copy before the worker
          imported that module. Use a `def` at the module's top level.
        - A `functools.cache` function takes an object that is not a module's variable, as a cached
          method takes `self`. A worker has changed such a result in place, and another process
          then calls the function for that object. Use `functools.cached_property`.
        - A worker has cached a large result, and another process computes one that differs, as when
          a file has changed or a model has random weights. Or a learner has changed a cached model
          that no other process had. Call `cache_clear()`, and then the function, yourself.
        - A call has made a model at first use, as with `if _model is None`, whose weights differ
          from those of the one that another learner, or you, have there. The error has the call's
          `result`.
        - Another thread of yours has set a flag that a running loop reads, as in
          `while not state.stop:`, or has changed any object that decides when the loop ends. The
          worker would never see that, so the call is interrupted after a few seconds, and a second
          more for each 50 MiB of an array. Use a `threading.Event` or a queue. A flag is a bool, or
          a variable that goes from None to a string or an exception. A loop that only logs a
          thread's measurements goes on, with the old values.
    """


class LearnerDestroyed(Error):
    """A learner, or a part of an ordinary object, was used after its destroy or replacement."""


class NoSuchLearner(Error, LookupError):
    """No learner has that name or id."""


class WorkerDied(Error):
    """A learner's worker crashed, exited or was killed, or a CUDA error ruined it.

    Your process is unharmed. With `recover` the learner lives on, at its last snapshot.

    Attributes:
        cause: What happened, in words.
        exit_code, signal: How the process ended.
        out_of_memory: True only on evidence that the kernel's OOM killer sent the signal.
        stderr: The last of what the worker wrote to standard error.
        receipt: What its end freed.
        snapshot_age: With `recover`, the age in seconds of the snapshot that it is back at.
    """

    cause: str = ""
    exit_code: int | None = None
    signal: int | None = None
    out_of_memory: bool = False
    stderr: str = ""
    receipt: Receipt | None = None
    snapshot_age: float | None = None


class MemoryLimitExceeded(WorkerDied):
    """A learner was destroyed because it held more than its `memory`, or its owner's quota.

    Only torch's allocator on a GPU can be stopped short of a limit. Memory on `cpu`, and what other
    libraries or child processes take, is polled. The host memory that a report, a parking or a
    restore adds does not count.

    Attributes:
        used_bytes, limit_bytes: What it held, and what it was allowed.
    """

    used_bytes: int | None = None
    limit_bytes: int | None = None


class RemoteError(Error):
    """Stands for an exception from a worker whose class cannot be loaded in this process.

    Attributes:
        type_name: The original's module and name.
        message, traceback: Its text and its traceback.
    """

    type_name: str = ""
    message: str = ""
    traceback: str = ""


class TransferError(Error, TypeError, pickle.PickleError):
    """A value cannot cross between this process and a worker. The message gives its path.

    If a call's change to your objects cannot be made here, this is raised once the call has run. It
    then has the call's `result`, or its exception as the cause. After an interrupt, the next call
    raises it instead of running.
    """


class HandleReleased(Error):
    """A handle was used after it had been released."""


#: The `reason` of a `HostMemoryError` that comes from `ulimit -f`, which no free memory cures.
FILE_SIZE_LIMIT = "file size limit"


class HostMemoryError(Error, MemoryError):
    """A value does not fit in host memory, or in your quota for handles. Nothing was stored.

    `ulimit -f` applies to the shared memory in which values travel. For a value past that limit,
    the `reason` is `"file size limit"`.

    Attributes:
        needed_bytes, free_bytes: What it needs, and what there is.
    """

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
