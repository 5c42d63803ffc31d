"""How libraries say that they lack memory."""

from __future__ import annotations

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
