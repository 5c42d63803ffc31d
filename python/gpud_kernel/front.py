"""Decides what happens to each of Jupyter's requests, so that Jupyter sees one unbroken kernel.

A worker gets one cell at a time, and the rest wait here. So it can be replaced after any cell, and
a cell that has begun is never sent again.

A cell that wants a parking says so in its reply's metadata, and that reply is held until there is a
receipt. With each snapshot the worker names the last cell that it began. Every worker has the
front's key and session id, so messages pass through unchanged.
"""

from __future__ import annotations

import functools
import time
from typing import Any

from gpud._wire.kernel import is_quiet

from gpud_kernel import answers, reports
from gpud_kernel.jupyter import Jupyter, Message
from gpud_kernel.loop import Loop
from gpud_kernel.notebook import Notebook
from gpud_kernel.reports import Failure, Report

#: The least time between reports on the queue, whose figures change all the time.
_QUIET_SECONDS = 10
_REMEMBERED_POLLS = 256
#: VS Code's variable view and completions run their code through this.
_VS_CODES_POLL = "__jupyter_exec_background__"


class Request:
    def __init__(self, message: Message) -> None:
        self.message, self.kind, self.content = message, message.kind, message.content
        self.id: str = message.header["msg_id"]
        self.is_cell = self.kind == "execute_request"
        self.is_comm = self.kind.startswith("comm_") and not self.kind.endswith("_request")
        self.is_quiet = self.is_cell and is_quiet(self.content)
        #: Whether Jupyter has been told that the kernel is busy with it, and whether it has begun.
        self.is_announced = self.has_begun = False
        #: The worker's last two messages. A cell's are held back until it has really ended.
        self.reply: Message | None = None
        self.idle: Message | None = None

    @property
    def stops_on_error(self) -> bool:
        return bool(self.content.get("stop_on_error", True) and not self.content.get("silent"))


class Front:
    def __init__(self, loop: Loop, jupyter: Jupyter, notebook: Notebook) -> None:
        self._loop, self._jupyter, self._notebook = loop, jupyter, notebook
        jupyter.on_request, notebook.listener = self._on_request, self
        self._waiting: list[Request] = []
        self._sent: dict[object, Request] = {}
        #: The cell that the worker has, or that waits for the parking at its end.
        self._cell: Request | None = None
        #: The hashes of the code that front ends have run for themselves.
        self._polls: dict[int, None] = {}
        #: A crash between cells, which the next one must show and not run past.
        self._crash: Failure | None = None
        self._next_wait_report = 0.0
        notebook.wake()

    def _on_request(self, message: Message) -> None:
        notebook = self._notebook
        if message.channel == "stdin":
            if self._cell is not None and notebook.link is not None:
                notebook.link.send("stdin", message.frames)
        elif message.kind == "shutdown_request":
            self._shut_down(Request(message))
        elif message.kind == "interrupt_request":
            self.interrupt()
            self._answer(Request(message), {})
        else:
            self._waiting.append(Request(message))
            self.on_change()

    def interrupt(self) -> None:
        is_running = self._notebook.is_awake or (self._cell is not None and self._cell.has_begun)
        if is_running and self._notebook.link and not (self._cell and self._cell.reply):
            return self._notebook.link.send("control", self._jupyter.make("interrupt_request", {}))
        first = self._waking_cell()
        if first is not None:
            self._waiting.remove(first)
            self._fail(first, reports.INTERRUPTED)
        if first is not None or self._cell is not None:
            self._notebook.cancel()

    def _waking_cell(self) -> Request | None:
        """The cell that Jupyter shows as running, although it still waits for a worker."""
        return next((each for each in self._waiting if each.is_announced), None)

    def _shut_down(self, request: Request) -> None:
        content = {"status": "ok", "restart": bool(request.content.get("restart"))}
        self._jupyter.publish(request.message, "shutdown_reply", content)
        self._answer(request, content)
        self.on_exit()

    def on_exit(self) -> None:
        self._waiting.clear()
        self._jupyter.on_request = lambda message: None
        self._notebook.close(self._loop.stop)

    def on_change(self) -> None:
        """Sends, answers or holds each request that waits."""
        is_behind = False
        for request in list(self._waiting):
            # A cell that awaits may need a widget's answer, so those pass the cells that wait.
            is_in_line = request.message.channel == "shell" and not request.is_comm
            if (is_behind and is_in_line) or request not in self._waiting:
                continue
            if not self._deal_with(request):
                is_behind |= is_in_line

    def _deal_with(self, request: Request) -> bool:
        """False if it must go on waiting."""
        notebook = self._notebook
        if request.is_cell and self._cell is not None:
            return False
        if self._crash is not None and request.is_cell and not request.is_quiet:
            self._waiting.remove(request)
            crash, self._crash = self._crash, None
            self._fail(request, crash)
        elif notebook.is_awake:
            self._waiting.remove(request)
            self._send(request)
        elif self._wakes(request):
            if request.is_cell:
                self._announce(request)
            notebook.wake()
            return False
        elif (notebook.is_asleep and request.kind != "comm_close") or (
            notebook.info is None and request.kind == "kernel_info_request"
        ):
            self._waiting.remove(request)
            self._answer_asleep(request)
        else:
            return False
        return True

    def _wakes(self, request: Request) -> bool:
        """Whether it is the user's own doing. Quiet code that has been run before is a poll."""
        if request.is_quiet:
            code = str(request.content.get("code"))
            return hash(code) not in self._polls and _VS_CODES_POLL not in code
        if request.kind == "comm_open":
            targets = answers.read(self._notebook.summary)["comm_targets"]
            return request.content.get("target_name") in targets
        if request.kind == "debug_request":
            return request.content.get("command") != "debugInfo"
        return request.is_cell or (request.kind == "comm_msg" and self._crash is None)

    def _send(self, request: Request) -> None:
        notebook = self._notebook
        assert notebook.link is not None
        self._sent[request.id] = request
        if request.is_cell:
            self._cell = request
        if request.is_quiet:
            self._polls[hash(str(request.content.get("code")))] = None
            if len(self._polls) > _REMEMBERED_POLLS:
                del self._polls[next(iter(self._polls))]
        elif request.is_cell:
            while notebook.remarks:
                self._say(request, notebook.remarks.pop(0))
        notebook.link.send(request.message.channel, request.message.frames)

    def _answer_asleep(self, request: Request) -> None:
        notebook = self._notebook
        if request.is_cell:
            count = {"execution_count": notebook.execution_count}
            self._answer(request, {"status": "error", **reports.ASLEEP.content, **count})
        elif request.kind == "kernel_info_request":
            self._answer(request, notebook.info or answers.BARE_INFO)
        elif request.kind in answers.ANSWERS:
            try:
                answer = answers.ANSWERS[request.kind](
                    request.content, answers.read(notebook.summary)
                )
            except (LookupError, TypeError, AttributeError) as error:
                answer = {"status": "error", **Failure("InvalidRequest", repr(error)).content}
            self._answer(request, answer)
        else:
            self._announce(request)
            if request.kind == "comm_open":
                closed: dict[str, Any] = {"comm_id": request.content.get("comm_id"), "data": {}}
                self._jupyter.publish(request.message, "comm_close", closed)
            self._answer(request, None)

    def on_message(self, message: Message) -> None:
        """Passes on what the worker's ipykernel has sent."""
        is_status = message.kind == "status"
        # Either may be a new worker's first message, after which requests can be sent.
        if message.kind == "iopub_welcome" or (is_status and message.parent_id is None):
            return self.on_change()
        is_reply = message.channel in ("shell", "control")
        request = self._sent.get(message.parent_id) if is_status or is_reply else None
        if request is None:
            # This front gives the rest itself.
            if not is_status and message.kind not in ("interrupt_reply", "execute_reply"):
                self._jupyter.forward(message.channel, message.frames)
        elif is_status and message.content["execution_state"] == "busy":
            if not request.is_announced:
                self._jupyter.forward(message.channel, message.frames)
            request.is_announced = request.has_begun = True
        elif not request.is_cell:
            self._jupyter.forward(message.channel, message.frames)
            if is_status:
                del self._sent[request.id]
        else:
            setattr(request, "reply" if is_reply else "idle", message)
            if request.idle and request.reply:
                del self._sent[request.id]
                self._after_cell(request)

    def _after_cell(self, cell: Request) -> None:
        notebook, reply = self._notebook, cell.reply
        assert reply is not None
        notebook.execution_count = reply.content.get("execution_count", notebook.execution_count)
        wishes = reply.metadata.get("gpud") if notebook.link is not None else None
        if wishes is None:
            self._end_cell(cell, None)
        elif wishes["save"]:
            notebook.save(wishes["checkpoint"], functools.partial(self._after_saving, cell, wishes))
        else:
            self._after_saving(cell, wishes, None)

    def _after_saving(
        self, cell: Request, wishes: dict[str, Any], outcome: Report | Failure | None
    ) -> None:
        notebook, then = self._notebook, functools.partial(self._end_cell, cell)
        goes_on = wishes["restore"] or wishes["recover"] or wishes["park"]
        if isinstance(outcome, Failure) or not goes_on:
            return then(outcome)
        if outcome is not None:
            self._jupyter.publish(cell.message, "display_data", outcome.content)
        if wishes["restore"]:
            notebook.restore(wishes["restore"], then)
        elif wishes["recover"]:
            notebook.recover(then)
        else:
            notebook.park(wishes["force"], then)

    def _end_cell(self, cell: Request, report: Report | Failure | None) -> None:
        if isinstance(report, Failure):
            self._cell = None
            self._fail(cell, report)
            return self.on_change()
        if report is not None:
            self._jupyter.publish(cell.message, "display_data", report.content)
        for message in filter(None, (cell.reply, cell.idle)):
            self._jupyter.forward(message.channel, message.frames)
        self._cell = None
        if cell.reply is not None and cell.reply.content["status"] == "error":
            self._abort_after(cell)
        self.on_change()

    def _abort_after(self, cell: Request) -> None:
        if cell.stops_on_error:
            for request in [each for each in self._waiting if each.is_cell]:
                self._waiting.remove(request)
                self._answer(request, {"status": "aborted"})

    def on_wait(self, line: str) -> None:
        first = self._waking_cell()
        if first is not None and time.monotonic() >= self._next_wait_report:
            self._next_wait_report = time.monotonic() + _QUIET_SECONDS
            self._say(first, line.removeprefix("gpud: "))

    def on_not_woken(self, failure: Failure) -> None:
        for request in [each for each in self._waiting if self._wakes(each)]:
            if request in self._waiting:
                self._waiting.remove(request)
                self._fail(request, failure)

    def on_unanswered(self, id: str, failure: Failure) -> None:
        if (request := self._sent.pop(id, None)) is None:
            return
        if request.is_cell:
            self._cell = None
            self._notebook.execution_count += request.has_begun and not request.is_quiet
        self._fail(request, failure)

    def on_parked(self, last_cell: str | None) -> None:
        """Requests that the worker had not begun go to the next."""
        again = []
        for request in self._take_sent():
            if not (request.has_begun or request.id == last_cell):
                again.append(request)
            else:
                self._fail(request, reports.UNANSWERED)
        self._waiting[:0] = again

    def on_crash(self, failure: Failure) -> None:
        cell, self._cell = self._cell, None
        others = [each for each in self._take_sent() if each is not cell]
        self._crash = failure if cell is None or cell.is_quiet else None
        if cell is not None and cell.reply is None and not cell.is_quiet:
            self._notebook.execution_count += 1
        for request in filter(None, (cell, *others)):
            self._fail(request, failure)
        # It may have crashed as it started, so the next attempt must be the user's.
        if any(each.is_cell and not each.is_quiet for each in self._waiting):
            self._crash = None
        self.on_not_woken(failure)

    def _take_sent(self) -> list[Request]:
        taken, self._sent = list(self._sent.values()), {}
        if self._cell in taken:
            self._cell = None
        return taken

    def _announce(self, request: Request) -> None:
        if not request.is_announced:
            request.is_announced, self._next_wait_report = True, 0.0
            self._jupyter.publish(request.message, "status", {"execution_state": "busy"})

    def _say(self, request: Request, line: str) -> None:
        self._announce(request)
        self._jupyter.publish(
            request.message, "stream", {"name": "stderr", "text": f"gpud: {line}\n"}
        )

    def _fail(self, request: Request, failure: Failure) -> None:
        self._announce(request)
        content: dict[str, Any] = {"status": "error", **failure.content}
        if request.is_cell:
            self._jupyter.publish(request.message, "error", failure.content)
            content["execution_count"] = self._notebook.execution_count
        self._answer(request, None if request.is_comm else content)
        if request.is_cell:
            self._abort_after(request)

    def _answer(self, request: Request, content: dict[str, Any] | None) -> None:
        self._announce(request)
        if content is not None:
            self._jupyter.reply(request.message, {"status": "ok", **content})
        self._jupyter.publish(request.message, "status", {"execution_state": "idle"})
