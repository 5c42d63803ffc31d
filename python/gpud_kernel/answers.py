"""Answers the questions that front ends ask unprompted, while the notebook has no worker.

The answers come from the summary that `gpud/_worker/kernel/summary.py` wrote at the parking.
"""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from gpud._system.datagrams import Fd

from gpud_kernel.jupyter import PROTOCOL

Content = dict[str, Any]

_NAME_BEFORE = re.compile(r"[\w.]*\Z")
_NOTHING: Content = {
    "names": {},
    "history": [],
    "history_session": 0,
    "comms": {},
    "comm_targets": [],
    "debugger": {"hashSeed": 0, "tmpFilePrefix": ""},
}
#: Until a worker has given its own. The first waits for torch's import, and Jupyter would give up.
BARE_INFO: Content = {
    "protocol_version": PROTOCOL,
    "implementation": "ipython",
    "implementation_version": "",
    "banner": f"Python {sys.version}",
    "supported_features": ["debugger"],
    "language_info": {
        "name": "python",
        "version": sys.version.split()[0],
        "mimetype": "text/x-python",
        "codemirror_mode": {"name": "ipython", "version": 3},
        "pygments_lexer": "ipython3",
        "nbconvert_exporter": "python",
        "file_extension": ".py",
    },
}


def read(summary: Fd | None) -> Content:
    """It is read anew for each answer, since it can be larger than all else in this process."""
    if summary is None:
        return _NOTHING
    return dict(json.loads(os.pread(summary.fileno(), os.fstat(summary.fileno()).st_size, 0)))


def _complete(request: Content, summary: Content) -> Content:
    import keyword

    end = request["cursor_pos"]
    owner, dot, start = _name_before(request["code"], end).rpartition(".")
    known = [] if dot else [*summary["names"], *keyword.kwlist]
    if owner in summary["names"]:
        _, _, number, own = summary["names"][owner]
        known = [*own, *summary["classes"][number]]
    matches = {n for n in known if n.startswith(start) and (start or not n.startswith("_"))}
    span = {"cursor_start": end - len(start), "cursor_end": end}
    return {"matches": sorted(matches), **span, "metadata": {}}


def _name_before(code: str, end: int) -> str:
    found = _NAME_BEFORE.search(code[max(0, end - 200) : end])
    return found[0] if found else ""


def _inspect(request: Content, summary: Content) -> Content:
    code, at = request["code"], request["cursor_pos"]
    name = _name_before(code[:at].removesuffix("("), at) + re.split(r"\W", code[at:], maxsplit=1)[0]
    if name not in summary["names"]:
        return {"found": False, "data": {}, "metadata": {}}
    kind, doc, *_ = summary["names"][name]
    text = f"Type: {kind}\n{doc}\n\nThe notebook is parked. `{name}?` wakes it, and shows more."
    return {"found": True, "data": {"text/plain": text}, "metadata": {}}


def _is_complete(request: Content, _: Content) -> Content:
    import codeop

    # To Python, a magic or a command is as good as any other statement.
    code = re.sub(r"(?m)^(\s*(?:\w+\s*=\s*)?)[%!?].*|^(\s*)[\w.]+\?\??$", r"\1\2_", request["code"])
    last = code.rpartition("\n")[2]
    try:
        is_whole = codeop.compile_command(code.replace("await ", ""), symbol="exec") is not None
    except (SyntaxError, ValueError, OverflowError):
        return {"status": "invalid"}
    if is_whole and not (last.strip() and last[0].isspace()):
        return {"status": "complete"}
    indent = len(last) - len(last.lstrip()) + 4 * last.rstrip().endswith(":")
    return {"status": "incomplete", "indent": " " * indent}


def _history(request: Content, summary: Content) -> Content:
    import fnmatch

    lines, kind = summary["history"], request.get("hist_access_type")
    if kind == "range":
        session, stop = request.get("session", 0), request.get("stop") or sys.maxsize
        session += summary["history_session"] if session <= 0 else 0
        lines = [e for e in lines if e[0] == session and request.get("start", 0) <= e[1] < stop]
    elif kind == "search":
        lines = [
            each for each in lines if fnmatch.fnmatchcase(each[2], request.get("pattern", "*"))
        ]
        if request.get("unique"):
            lines = sorted({each[2]: each for each in lines}.values())
    if kind != "range" and request.get("n"):
        lines = lines[-request["n"] :]
    return {"history": [[*e[:2], [e[2], None]] if request.get("output") else e for e in lines]}


def _comm_info(request: Content, summary: Content) -> Content:
    wanted = request.get("target_name")
    comms = summary["comms"].items()
    return {"comms": {key: {"target_name": name} for key, name in comms if wanted in (None, name)}}


def _debug_info(request: Content, summary: Content) -> Content:
    body = {
        **summary["debugger"],
        "isStarted": False,
        "hashMethod": "Murmur2",
        "tmpFileSuffix": ".py",
        "breakpoints": [],
        "stoppedThreads": [],
        "richRendering": True,
        "exceptionPaths": ["Python Exceptions"],
        "copyToGlobals": True,
    }
    head = {"type": "response", "request_seq": request["seq"], "command": request["command"]}
    return {**head, "success": True, "body": body}


def _usage(*_: Content) -> Content:
    own = {"hostname": os.uname().nodename, "pid": os.getpid(), "cpu_count": os.cpu_count()}
    return {**own, "kernel_cpu": 0, "kernel_memory": 0}


#: By the kind of request: the reply's content, given the request's and the summary.
ANSWERS: dict[str, Callable[[Content, Content], Content]] = {
    "complete_request": _complete,
    "inspect_request": _inspect,
    "is_complete_request": _is_complete,
    "history_request": _history,
    "comm_info_request": _comm_info,
    "debug_request": _debug_info,
    "usage_request": _usage,
}
