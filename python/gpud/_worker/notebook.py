"""Importing this makes libraries believe that they are in a notebook, and forwards what they show.

They decide at import, so a fork server imports this before them.
"""

from __future__ import annotations

import importlib
import sys
from typing import Any

from gpud._worker import context, leaving, notices

# They are there, since the client is a kernel, but gpud does not depend on them.
comm, displaypub, interactiveshell, _ = (
    importlib.import_module(name)
    for name in (
        "comm",
        "IPython.core.displaypub",
        "IPython.core.interactiveshell",
        "ipykernel.zmqshell",
    )
)
_DisplayPublisher: Any = displaypub.DisplayPublisher
_InteractiveShell: Any = interactiveshell.InteractiveShell
_BaseComm: Any = comm.base_comm.BaseComm


class _Publisher(_DisplayPublisher):  # type: ignore[misc]
    def publish(self, data: Any, metadata: Any = None, source: Any = None, **more: Any) -> None:
        options: dict[str, Any] = {
            name: more[name] for name in ("transient", "update") if name in more
        }
        notices.send("display", ("publish", {"data": data, "metadata": metadata, **options}))

    def clear_output(self, wait: bool = False) -> None:
        notices.send("display", ("clear_output", {"wait": wait}))


class _Comm(_BaseComm):  # type: ignore[misc]
    """A widget's channel to the browser."""

    def publish_msg(
        self,
        msg_type: str,
        data: Any = None,
        metadata: Any = None,
        buffers: Any = None,
        **keys: Any,
    ) -> None:
        fields = {"data": data, "metadata": metadata, "buffers": list(map(bytes, buffers or ()))}
        notices.send("display", (msg_type, {"comm_id": self.comm_id, **fields, **keys}))


class _Kernel:
    def get_parent(self, channel: object = None) -> dict[str, Any]:
        """An output widget captures the messages of the cell that this names."""
        return {"header": context.cell} if context.cell else {}


class ZMQInteractiveShell(_InteractiveShell):  # type: ignore[misc]
    """Libraries know a notebook by this name."""

    kernel = _Kernel()

    def get_parent(self) -> dict[str, Any]:
        return self.kernel.get_parent()

    def enable_gui(self, gui: object = None) -> None:
        """Inline figures need no event loop."""

    def init_virtualenv(self) -> None:
        """The worker has its caller's path."""


def _install() -> Any:
    config = importlib.import_module("traitlets.config").Config()
    config.HistoryManager.enabled = False
    # tqdm and transformers look for this section.
    config.IPKernelApp.parent_appname = "gpud"
    vars(comm)["create_comm"] = _Comm
    hook, path = sys.excepthook, list(sys.path)
    made = ZMQInteractiveShell.instance(
        config=config, user_module=sys.modules["__main__"], display_pub_class=_Publisher
    )
    sys.excepthook, sys.path[:] = hook, path
    # This makes `get_ipython` a built-in, as it is while a cell runs.
    made.builtin_trap.activate()
    # Inline figures are shown when a cell ends, which for a worker is when a call does.
    leaving.after_call.append(lambda: made.events.trigger("post_execute"))
    return made


shell = _install()
