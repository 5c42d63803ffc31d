"""Starts ipykernel on private sockets, and tells the worker when it handles a request."""

from __future__ import annotations

import atexit
import contextlib
import contextvars
import importlib
import os
import pathlib
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from gpud._wire.kernel import PORTS

# These come with `gpud[kernel]`, and are not dependencies of gpud.
kernelapp, ipkernel, compiler, debugger, history, interactiveshell = (
    importlib.import_module(name)
    for name in (
        "ipykernel.kernelapp",
        "ipykernel.ipkernel",
        "ipykernel.compiler",
        "ipykernel.debugger",
        "IPython.core.history",
        "IPython.core.interactiveshell",
    )
)
# Every shell imports these as it starts, so a fork server does it for them.
for _name in "pdb", "sqlite3", "IPython.core.debugger", "IPython.core.oinspect":
    with contextlib.suppress(ImportError):
        importlib.import_module(_name)
_App: Any = kernelapp.IPKernelApp
_Kernel: Any = ipkernel.IPythonKernel

#: ipykernel also has a heartbeat, which the front answers itself.
_PORTS = PORTS | {"hb": 5}


class Unanswered(Exception):
    """ipykernel has only logged what cut a cell's request short, and has sent no reply."""


class Kernel(_Kernel):  # type: ignore[misc]
    #: Entered around each request on the shell channel, given its header and its content.
    handling: Callable[[dict[str, Any], dict[str, Any]], contextlib.AbstractContextManager[None]]
    #: Raises if the notebook is in no state to handle one.
    before_request: Callable[[], None]
    #: Says what the front must do before a cell counts as ended, given its error and its result.
    after_cell: Callable[[BaseException | None, object], dict[str, Any] | None]
    #: The context variables as the last cell left them. numpy's and decimal's settings are there.
    context: contextvars.Context | None = None
    #: Why the present cell has no reply, until it has one.
    _no_reply: BaseException | None = None

    async def dispatch_shell(self, frames: Any, /, *arguments: Any, **options: Any) -> None:
        """ipykernel ignores Ctrl-C out here, so none can leave `handling` half done."""
        _, (_, header, _, _, content, *_) = self.session.feed_identities(frames, copy=False)
        header, content = (self.session.unpack(each.bytes) for each in (header, content))
        is_cell = header["msg_type"] == "execute_request"
        with self.handling(header, content):
            self.before_request()
            if is_cell:
                self._no_reply = ValueError("ipykernel cannot read this request")
            await super().dispatch_shell(frames, *arguments, **options)
            self.context = contextvars.copy_context()
            if is_cell and self._no_reply is not None:
                raise Unanswered from self._no_reply

    async def execute_request(self, *arguments: Any) -> None:
        try:
            await super().execute_request(*arguments)
        except BaseException as error:
            self._no_reply = error
            raise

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
        self._no_reply = None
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
    """Makes the application. `front` is what the front has put in the environment."""
    # A socket's path has at most 107 bytes, and the folder's own may be longer.
    folder = f"/proc/self/fd/{os.open(front['folder'], os.O_PATH)}"
    for name in os.listdir(folder):
        if not os.path.exists(f"/proc/{name.partition('-')[0]}"):
            # It is a socket of an earlier worker, which was killed.
            pathlib.Path(folder, name).unlink(missing_ok=True)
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
    # `%xdel` takes it for granted that a cell has run in this process.
    app.shell.last_execution_result = interactiveshell.ExecutionResult(None)
    app.shell.extension_manager.load_extension("gpud")
    return app
