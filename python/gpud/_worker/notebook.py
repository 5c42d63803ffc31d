"""Importing this makes libraries believe that they are in a notebook, and forwards what they show.

They decide at import, so a fork server imports this before them.
"""

from __future__ import annotations

import importlib.util
import sys
from typing import Any

from gpud._runtime import cleanup, context, figures, notices
from gpud._system.errors import Error

# These are installed, since the client is a kernel, but are not dependencies of gpud.
displaypub, interactiveshell, kernelbase, comms, _ = (
    importlib.import_module(name)
    for name in (
        "IPython.core.displaypub",
        "IPython.core.interactiveshell",
        "ipykernel.kernelbase",
        "ipykernel.comm",
        "ipykernel.zmqshell",
    )
)
_DisplayPublisher: Any = displaypub.DisplayPublisher
_InteractiveShell: Any = interactiveshell.InteractiveShell
_BaseKernel: Any = kernelbase.Kernel
# Colab's ipykernel is older than the `comm` package, and does without it.
comm: Any = importlib.import_module("comm") if importlib.util.find_spec("comm") else None
_BaseComm: Any = comm.base_comm.BaseComm if comm else object


class _Publisher(_DisplayPublisher):  # type: ignore[misc]
    def publish(self, data: Any, metadata: Any = None, source: Any = None, **more: Any) -> None:
        options: dict[str, Any] = {
            name: more[name] for name in ("transient", "update") if name in more
        }
        notices.send("display", ("publish", {"data": data, "metadata": metadata, **options}))

    def clear_output(self, wait: bool = False) -> None:
        notices.send("display", ("clear_output", {"wait": wait}))


class _Session:
    """Takes the messages of `ipykernel.comm.Comm`, which ipywidgets 7 uses."""

    def send(self, stream: object, kind: str, content: dict[str, Any], **parts: Any) -> None:
        if kind.startswith("comm_"):
            _forward(kind, **content, metadata=parts.get("metadata"), buffers=parts.get("buffers"))


class _Comm(_BaseComm):  # type: ignore[misc]
    """A widget's channel to the browser. ipykernel's own holds a lock, which cannot be parked."""

    def publish_msg(self, msg_type: str, **fields: Any) -> None:
        _forward(msg_type, comm_id=self.comm_id, **fields)


def _forward(kind: str, buffers: Any = None, **fields: Any) -> None:
    notices.send("display", (kind, {**fields, "buffers": list(map(bytes, buffers or ()))}))


class _Kernel(_BaseKernel):  # type: ignore[misc]
    session = _Session()

    def get_parent(self, channel: object = None) -> dict[str, Any]:
        """Names the calling cell, by which an output widget chooses the messages to capture."""
        return {"header": context.cell or {"msg_id": ""}}

    def __reduce__(self) -> str:
        """Each widget refers to the kernel, and after parking must find the new worker's."""
        return "kernel"


kernel = _Kernel.instance()
kernel.comm_manager = comms.CommManager(kernel=kernel)


class ZMQInteractiveShell(_InteractiveShell):  # type: ignore[misc]
    """Libraries recognise a notebook by this class's name."""

    kernel = kernel

    def get_parent(self) -> Any:
        return self.kernel.get_parent()

    def enable_gui(self, gui: object = None) -> None:
        """Inline figures need no event loop."""

    def init_virtualenv(self) -> None:
        """The worker has its caller's path."""


def receive(message: dict[str, Any]) -> None:
    """Gives a widget a message from the browser."""
    own = message["content"]["comm_id"]
    managers = [kernel.comm_manager, *([comm.get_comm_manager()] if comm else [])]
    if (found := next((each.comms[own] for each in managers if own in each.comms), None)) is None:
        raise Error("the learner no longer has this widget", "run the cell that made it again")
    found.handle_msg(message)


def _install() -> Any:
    config = importlib.import_module("traitlets.config").Config()
    config.HistoryManager.enabled = False
    # tqdm and transformers look for this section.
    config.IPKernelApp.parent_appname = "gpud"
    if comm is not None:
        vars(comm)["create_comm"] = _Comm
    hook, path = sys.excepthook, list(sys.path)
    made = ZMQInteractiveShell.instance(
        config=config, user_module=sys.modules["__main__"], display_pub_class=_Publisher
    )
    sys.excepthook, sys.path[:] = hook, path
    kernel.shell = made
    # This makes `get_ipython` a built-in, as it is while a cell runs.
    made.builtin_trap.activate()
    # The caller shows the figures that it has taken. Others are shown here, as when a cell ends.
    cleanup.after_call.append(figures.close_shared)
    cleanup.after_call.append(lambda: made.events.trigger("post_execute"))
    return made


shell = _install()
