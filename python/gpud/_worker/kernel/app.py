"""Starts ipykernel on private sockets, and tells the worker when it handles a request."""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import contextvars
import importlib
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

# These come with `gpud[kernel]`, and are not dependencies of gpud.
kernelapp, ipkernel, compiler, debugger, history = (
    importlib.import_module(name)
    for name in (
        "ipykernel.kernelapp",
        "ipykernel.ipkernel",
        "ipykernel.compiler",
        "ipykernel.debugger",
        "IPython.core.history",
    )
)
_App: Any = kernelapp.IPKernelApp
_Kernel: Any = ipkernel.IPythonKernel

#: The number in each socket's name. `gpud_kernel/link.py` connects to them.
_PORTS = {"shell": 1, "iopub": 2, "stdin": 3, "control": 4, "hb": 5}


class Kernel(_Kernel):  # type: ignore[misc]
    #: Entered around each request on the shell channel.
    handling: Callable[[dict[str, Any]], contextlib.AbstractContextManager[None]]
    #: Says what the front must do before a cell counts as ended, given its error and its result.
    after_cell: Callable[[BaseException | None, object], dict[str, Any] | None]
    #: The context variables as the last cell left them. numpy's and decimal's settings are there.
    context: contextvars.Context | None = None

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.shell_handlers.update({k: self._watched(v) for k, v in self.shell_handlers.items()})

    def _watched(self, handler: Callable[..., Any]) -> Callable[..., Any]:
        async def handle(stream: Any, ident: Any, request: dict[str, Any]) -> None:
            with self.handling(request):
                if asyncio.iscoroutine(result := handler(stream, ident, request)):
                    await result
                self.context = contextvars.copy_context()

        return handle

    @property
    def kernel_info(self) -> dict[str, Any]:
        """A subshell is a thread, which would not survive a parking."""
        info: dict[str, Any] = super().kernel_info
        features = [each for each in info["supported_features"] if each != "kernel subshells"]
        return info | {"supported_features": features}

    def finish_metadata(self, parent: Any, metadata: dict[str, Any], reply: dict[str, Any]) -> Any:
        last = self.shell.last_execution_result
        if wishes := self.after_cell(last and last.error_in_exec, last and last.result):
            metadata["gpud"] = wishes
        return super().finish_metadata(parent, metadata, reply)

    def do_history(self, *arguments: Any, **options: Any) -> Any:
        """IPython gives a range of this session the number 0, and the protocol wants its own."""
        reply, own = super().do_history(*arguments, **options), self.shell.history_manager
        lines = [(session or own.session_number, *rest) for session, *rest in reply["history"]]
        return reply | {"history": lines}

    def _send_interrupt_children(self) -> None:
        super()._send_interrupt_children()
        # A cell that awaits is cancelled only once the event loop wakes.
        self.io_loop.add_callback(_nothing, self)

    def _abort_queues(self, *_: object) -> None:
        """The front holds the cells that wait, and aborts them."""


def _nothing(self: object) -> None:
    pass


class App(_App):  # type: ignore[misc]
    """Starts the same shell in every worker. Only the first runs the user's start-up code."""

    init_gui_pylab = init_extensions = init_code = _nothing
    init_connection_file = write_connection_file = _nothing

    def log_connection_info(self) -> None:
        self._ports = dict(_PORTS)

    def begin(self) -> None:
        self.shell.history_manager.new_session()
        _App.init_gui_pylab(self)
        _App.init_extensions(self)
        _App.init_code(self)


def start(front: dict[str, Any], is_trial: bool) -> Any:
    """Makes the application. `front` is what `gpud_kernel/daemon.py` has put in the environment."""
    # A socket's path has at most 107 bytes, and the folder's own may be longer.
    folder = f"/proc/self/fd/{os.open(front['folder'], os.O_PATH)}"
    # The debugger knows cells by their files, which must not change with the worker.
    cells = os.path.join(tempfile.gettempdir(), f"ipykernel_{front['pid']}")
    vars(compiler)["get_tmp_directory"] = vars(debugger)["get_tmp_directory"] = lambda: cells
    options = {
        "IPKernelApp.transport": "ipc",
        "IPKernelApp.ip": f"{folder}/{os.getpid()}",
        "IPKernelApp.parent_handle": 0,
        "IPKernelApp.kernel_class": f"{__name__}.Kernel",
        "Session.session": front["session"],
        "Session.signature_scheme": front["signature_scheme"],
        "Session.key": front["key"],
        **{f"IPKernelApp.{name}_port": number for name, number in _PORTS.items()},
        **({"HistoryManager.hist_file": ":memory:"} if is_trial else {}),
    }
    app = App.instance(name=_App.name)
    # A restored shell goes on with the history session of the first.
    new_session, history.HistoryManager.new_session = history.HistoryManager.new_session, _nothing
    app.initialize([*front["arguments"], *(f"--{k}={v}" for k, v in options.items())])
    history.HistoryManager.new_session = new_session
    # It waits for sockets that the end of the process closes anyway.
    atexit.unregister(app.close)
    # For `%connect_info`, and for libraries that find the notebook by it.
    app.connection_file, sys.argv[:] = front["connection_file"], front["argv"]
    app.shell.extension_manager.load_extension("gpud")
    return app
