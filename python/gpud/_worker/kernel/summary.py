"""Describes the notebook for the front, which answers from that while no worker runs.

It runs none of the user's code, since a property may compute, or raise for a destroyed model.
"""

from __future__ import annotations

import builtins
import json
import types
from typing import Any

from gpud._pickling import anatomy
from gpud._system import memfds, origins
from gpud._system.datagrams import Fd
from gpud._worker.kernel import app

_HISTORY_LINES = 1000
_DOC_CHARACTERS = 600


def write(kernel: Any) -> Fd:
    """JSON, which `gpud_kernel/answers.py` reads."""
    shell, classes = kernel.shell, dict[int, tuple[int, list[str]]]()
    names = {}
    for name, value in (vars(builtins) | origins.main()).items():
        cls = value if issubclass(type(value), type) else type(value)
        if id(cls) not in classes:
            classes[id(cls)] = len(classes), _public(*map(vars, cls.__mro__))
        own = {} if cls is value else anatomy.dictionary(value) or {}
        # A torch module keeps its layers and weights in dicts of their own.
        tables = [own.get(each) for each in ("_modules", "_parameters", "_buffers")]
        attributes = _public(own, *(each for each in tables if isinstance(each, dict)))
        names[str(name)] = type(value).__name__, _doc(value, cls), classes[id(cls)][0], attributes
    history = shell.history_manager
    summary = {
        "names": names,
        "classes": [each for _, each in classes.values()],
        "history_session": history.session_number,
        "history": list(history.get_tail(_HISTORY_LINES, raw=True, include_latest=True)),
        "comms": {key: each.target_name for key, each in kernel.comm_manager.comms.items()},
        "comm_targets": list(kernel.comm_manager.targets),
        "debugger": {
            "hashSeed": app.compiler.get_tmp_hash_seed(),
            "tmpFilePrefix": app.compiler.get_tmp_directory() + "/",
        },
    }
    return memfds.write([json.dumps(summary).encode()])


def _public(*tables: Any) -> list[str]:
    return sorted({k for each in tables for k in each if type(k) is str and not k.startswith("_")})


def _doc(value: Any, cls: type) -> str:
    is_own = type(value) in (types.FunctionType, types.BuiltinFunctionType, types.ModuleType)
    doc = value.__doc__ if is_own else vars(cls).get("__doc__")
    return doc[:_DOC_CHARACTERS] if type(doc) is str else ""
