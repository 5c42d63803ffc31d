"""Shows in this process's notebook what a worker displays."""

from __future__ import annotations

import importlib
import sys
from typing import Any

_comms: dict[str, Any] = {}


def _shell() -> Any:
    """The IPython shell, if this process is a notebook's kernel."""
    module = sys.modules.get("IPython.core.interactiveshell")
    shell = module and module.InteractiveShell._instance
    return shell if hasattr(shell, "kernel") else None


def worker_modules() -> list[str]:
    return [] if _shell() is None else ["gpud._worker.notebook"]


def cell() -> Any:
    """The header of the request that is running, which is one object for the life of a cell."""
    shell = _shell()
    return shell and shell.kernel.get_parent().get("header")


def _comm_class() -> Any:
    """The class of a widget's channel to the browser. Colab's ipykernel has only `Comm`."""
    module = importlib.import_module("ipykernel.comm.comm")
    return getattr(module, "BaseComm", module.Comm)


def show(what: str, fields: dict[str, Any]) -> None:
    shell = _shell()
    if shell is None:
        # A script has attached to a learner that a notebook made.
        if what == "publish" and (text := fields["data"].get("text/plain")):
            print(text)
    elif what == "publish":
        shell.display_pub.publish(**fields)
    elif what == "clear_output":
        shell.display_pub.clear_output(**fields)
    elif what == "comm_open":
        _comms[fields["comm_id"]] = _comm_class()(**fields)
    elif (comm := _comms.get(comm_id := fields.pop("comm_id"))) is not None:
        if what == "comm_close":
            _comms.pop(comm_id).close(**fields)
        else:
            comm.send(**fields)
