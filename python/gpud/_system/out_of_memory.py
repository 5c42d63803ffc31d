"""Recognises the errors with which libraries say that they lack memory."""

from __future__ import annotations

from gpud._system.errors import FILE_SIZE_LIMIT, HostMemoryError

#: The attribute in which an error carries the worker's list of holders to the client.
HOLDERS = "_gpud_holders"

#: An error that says one of these is shown to the user as out of memory.
_CERTAIN = ("out of memory", "can't allocate memory", "alloc_failed")
#: These may also have other causes, or mean that a tensor is too large for a kernel.
_LIKELY = (
    *_CERTAIN,
    "memoryerror",
    "allocate memory",
    "failed to allocate",
    "oom when allocating",
    "allocation_failed",
    "allocation failed",
    "bad_alloc",
    "resource_exhausted",
    "thread creation failed",
    "could not create a primitive\n",
    "could not execute a primitive",
    "unable to find an engine",
    "unable to find a valid cudnn algorithm",
    "cudnn_status_internal_error",
    "32bitindexmath",
    "invalid configuration argument",
)


def means_out_of_memory(text: str) -> bool:
    return _says(text, _CERTAIN)


def means_too_large(text: str) -> bool:
    return _says(text, _LIKELY)


def _says(text: str, phrases: tuple[str, ...]) -> bool:
    lines = f"{text.lower()}\n"
    return any(phrase in lines for phrase in phrases)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, HostMemoryError):
        return error.reason != FILE_SIZE_LIMIT
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    try:
        return means_out_of_memory(str(error))
    except Exception:
        return False


def out_of_memory_in(error: BaseException | None) -> BaseException | None:
    """The out-of-memory error among `error` and its causes, if there is one."""
    for _ in range(8):
        if error is None or is_out_of_memory(error):
            return error
        error = error.__cause__
    return None


def is_about_the_host(error: BaseException) -> bool:
    """Whether host memory ran out, which can happen to a learner on a GPU too."""
    is_pythons = isinstance(error, MemoryError) and not type(error).__module__.startswith("cupy")
    return is_pythons or "DefaultCPUAllocator" in str(error)
