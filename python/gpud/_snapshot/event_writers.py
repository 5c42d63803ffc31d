"""Saves TensorBoard's writer. Its thread only empties a queue, so a new one can take over."""

from __future__ import annotations

import threading
from typing import Any

from gpud._pickling.way import Way

MODULE = "tensorboard.summary.writer.event_file_writer"


def way(writer: Any) -> Way | None:
    if type(writer).__name__ != "_AsyncWriter" or writer._closed:
        return None
    writer.flush()
    arguments = writer._writer, writer._byte_queue.maxsize, writer._worker._flush_secs
    return Way((type(writer), arguments))


def is_idle(thread: threading.Thread) -> bool:
    """Whether it is such a thread, and has written all that it was given."""
    return type(thread).__module__ == MODULE and not vars(thread)["_queue"].unfinished_tasks
