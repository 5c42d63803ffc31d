"""Tells which native library has started a thread, whatever name it has given it.

The C library keeps the thread's first function at the top of its stack, and the outermost frames
follow. So the first address of code from the top that is not the runtime's is the library's.

The tracer imports this file by itself, so it must import nothing of gpud's.
"""

from __future__ import annotations

import os

#: These start threads for others.
_RUNTIMES = ("libc.", "libc-", "libpthread", "libstdc++", "libc++", "libgcc", "ld-")
#: Thread-local variables lie between the first function and the frames.
_MOST_BYTES = 1 << 18


def library_of(thread: int) -> str:
    """The file's path. Empty for Python's threads, and for one that is not in a system call."""
    folder = f"/proc/{thread}/task/{thread}"
    try:
        with open(f"{folder}/syscall") as call:
            pointer = int(call.read().split()[-2], 16)
        code, top = _regions(folder, pointer)
        size = min(top - pointer, _MOST_BYTES) & ~7
        with open(f"{folder}/mem", "rb", 0) as memory:
            words = memoryview(os.pread(memory.fileno(), size, top - size)).cast("Q")
        program = os.readlink(f"{folder}/exe")
    except (OSError, IndexError, TypeError, ValueError):
        return ""
    found = (path for word in words[::-1] if word for span, path in code if word in span)
    path = next(found, program)
    return "" if path == program or os.path.basename(path).startswith("libpython") else path


def _regions(folder: str, pointer: int) -> tuple[list[tuple[range, str]], int]:
    """Where each file's code is, and where the stack ends that `pointer` is in."""
    code, top = [], pointer
    with open(f"{folder}/maps", errors="replace") as maps:
        for line in maps:
            place, rights, *_, path = line.rstrip().split(maxsplit=5)
            span = range(*(int(each, 16) for each in place.split("-")))
            if pointer in span:
                top = span.stop
            elif "x" in rights and "/" in path and not os.path.basename(path).startswith(_RUNTIMES):
                code.append((span, path))
    return code, top
