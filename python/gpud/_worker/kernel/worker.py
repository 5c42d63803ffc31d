"""Serves the daemon and the kernel's front from ipykernel's event loop, between cells.

Jupyter's messages have sockets of their own. The front's link is the learner's call socket, with
JSON on it. `gpud_kernel/notebook.py` is the other end.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import faulthandler
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

from gpud import _adapters, _reclaim
from gpud._pickling import failures
from gpud._pickling.pickling import Pickler
from gpud._runtime import late_threads, notices, recovery, wishes
from gpud._snapshot import notebook, refusals, restoring
from gpud._snapshot.archive import Reader
from gpud._system.datagrams import DONTWAIT, Fd
from gpud._system.errors import Error
from gpud._system.receipt import Receipt
from gpud._wire import channel, faults, frames, greeting, waiting
from gpud._wire.job import Job
from gpud._wire.kernel import is_quiet
from gpud._worker import page_faults
from gpud._worker.kernel import activity, app, saving
from gpud._worker.kernel.parking import Parking, ParkJob
from gpud._worker.kernel.preloaded import Preloaded
from gpud._worker.loop import Worker

_POLL_SECONDS = 0.01


class KernelWorker(Worker):
    def __init__(self, control: socket.socket, page: Fd, front: dict[str, Any]) -> None:
        super().__init__(control, page)
        self._front = front
        self._app: Any = None
        self._link: socket.socket | None = None
        #: How many requests are being handled. Widgets' messages can overlap a cell that awaits.
        self._requests = 0
        self._parking = Parking(self._tell)
        self._preloaded = Preloaded()
        # ipykernel takes over descriptor 2, and its reader would die with a crash's last words.
        self._stderr = os.dup(2)

    def serve(self) -> None:
        # A new notebook waits for the front. One that is restored may have been woken by another.
        while self._app is None:
            if not self._hear_daemon():
                return
        kernel = self._app.kernel
        kernel.start()
        asyncio.get_event_loop().add_reader(self._control, self._between_cells)
        # Ctrl-C can land just as a cell ends.
        while not kernel.shell.exit_now:
            with contextlib.suppress(KeyboardInterrupt):
                kernel.io_loop.start()
        self._tell("exit")
        while self._hear_daemon():
            pass

    def _start_shell(self, is_trial: bool = False) -> None:
        faulthandler.enable(self._stderr)
        asyncio.set_event_loop(loop := asyncio.new_event_loop())
        self._app = app.start(self._front, is_trial)
        kernel = self._parking.kernel = self._app.kernel
        kernel.handling, kernel.after_cell = self._handling, self._after_cell
        kernel.before_request = self._parking.before_request
        # Now, since IPython draws its banner's tip from `random`, whose state a restore sets.
        self._info = kernel.kernel_info
        roots = {"stdout": sys.stdout, "stderr": sys.stderr, "loop": loop}
        notebook.current = notebook.Notebook(kernel.shell, roots, self._losses)
        wishes.current = wishes.Wishes()
        _reclaim.install()

    def _losses(self) -> list[str]:
        # A checkpoint that has just been loaded gets its first snapshot before the kernel starts.
        if not hasattr(self._app.kernel, "io_loop"):
            return []
        return [*activity.every(self._app.kernel), *refusals.of_random_state()]

    def _begin(self, front: socket.socket) -> None:
        """Starts a notebook afresh, or from the snapshot that the front has kept."""
        self._start_shell()
        order, fds = channel.receive(front)
        while order is not None and order["op"] == "files":
            order, more = channel.receive(front)
            fds += more
        if order is None:
            os._exit(0)
        if fds:
            self._recover(fds, front)
        else:
            self._app.begin()
        self._count_from(order["execution_count"])

    def _count_from(self, count: int) -> None:
        """The cells that a crash has lost keep their places, so that `In[n]` is still cell n."""
        shell = self._app.shell
        shell.execution_count, history = count, shell.history_manager
        for cells in (history.input_hist_parsed, history.input_hist_raw):
            cells += [""] * (count - len(cells))

    def _recover(self, fds: list[Fd], front: socket.socket) -> None:
        waiting.show = lambda line: channel.send(front, {"op": "waiting", "line": line})
        try:
            restoring.restore(Reader(fds[0], fds[1:], lambda: None))
        except Exception as error:
            os.write(self._stderr, f"cannot recover: {faults.explain(error)}\n".encode())
            os._exit(1)
        waiting.show = waiting.to_stderr

    def _connect(self, sock: socket.socket) -> None:
        if self._app is None:
            self._begin(sock)
        asyncio.get_event_loop().add_reader(sock, self._meet, sock)

    def _meet(self, sock: socket.socket) -> None:
        """The front begins with JSON. Anything else is from `gpud.attach`."""
        loop = asyncio.get_event_loop()
        if _first_byte(sock) != b"{":
            if not _refuse(sock):
                loop.remove_reader(sock)
                sock.close()
            return
        if self._link is not None:
            loop.remove_reader(self._link)
            self._link.close()
        self._link = sock
        loop.add_reader(sock, self._hear_front)

    def _between_cells(self) -> None:
        loop = asyncio.get_event_loop()
        context = self._app.kernel.context or contextvars.copy_context()
        if self._requests or not context.run(self._hear_daemon):
            # The end of the cell listens again.
            loop.remove_reader(self._control)

    def _hear_front(self) -> None:
        if not self._is_wanted():
            return
        assert self._link is not None
        order, fds = channel.receive(self._link)
        if order is None:
            asyncio.get_event_loop().remove_reader(self._link)
        elif order["op"] == "hello":
            # The snapshot has the folder's name, which may have changed meanwhile.
            for folder in fds:
                with contextlib.suppress(OSError):
                    os.fchdir(folder.fileno())
            if count := order.get("execution_count"):
                self._count_from(count)
            self._tell("ready", pid=os.getpid(), info=self._info)
        elif order["op"] == "save":
            self._save(order["checkpoint"])
        elif order["op"] == "wake":
            self._parking.wake()

    def _save(self, checkpoint: dict[str, Any] | None) -> None:
        """The front holds the end of a cell meanwhile."""
        if self._requests:
            asyncio.get_event_loop().call_later(_POLL_SECONDS, self._save, checkpoint)
            return
        self._activity.mark_busy()
        context = self._app.kernel.context or contextvars.copy_context()
        answer = context.run(saving.after_cell, self._protection, checkpoint)
        self._activity.mark_idle()
        self._tell("copied", **answer)

    def _tell(self, op: str, fds: Sequence[Fd] = (), **fields: object) -> None:
        with contextlib.suppress(BrokenPipeError, ConnectionError):
            if self._link is not None:
                channel.send(self._link, {"op": op, **fields}, fds)

    @contextlib.contextmanager
    def _handling(self, header: dict[str, Any], content: dict[str, Any]) -> Iterator[None]:
        """Only the user's own requests count as use, so a front end's polls let it become idle."""
        kind = header["msg_type"]
        is_cell = kind == "execute_request"
        self._requests += 1
        self._activity.mark_busy()
        if is_cell:
            self._parking.last_cell = header["msg_id"]
            if recovery.schedule is not None:
                recovery.schedule.is_behind |= not is_quiet(content)
            self._watch.before_call()
            self._preloaded.before_cell()
        try:
            yield
        except BaseException as error:
            # The front waits for the end of each request, and holds the next cell until then.
            cause = error.__cause__ if isinstance(error, app.Unanswered) else error
            assert cause is not None
            self._tell("unanswered", id=header["msg_id"], reason=faults.explain(cause))
        finally:
            self._calls.leave_if_forked(None)
            self._requests -= 1
            if not self._requests:
                self._activity.mark_idle(
                    was_used=kind == "comm_msg" or (is_cell and not is_quiet(content))
                )
                asyncio.get_event_loop().add_reader(self._control, self._between_cells)

    def _after_cell(self, error: BaseException | None, result: object) -> dict[str, Any] | None:
        self._watch.after_call()
        self._preloaded.after_cell()
        late_threads.tell()
        page_faults.note(page_faults.NOTEBOOK_BYTES)
        wished, wishes.current = wishes.current, wishes.Wishes()
        assert wished is not None
        shown = result.kept if type(result) is Receipt else ()
        self._parking.remarks += [each for each in wished.remarks if each not in shown]
        messages, schedule = faults.messages(error), recovery.schedule
        # With a snapshot to go back to, a ruined context is a crash, which saving finds.
        is_ruined = schedule is None and self._parking.notice_ruin(messages)
        saves = schedule is not None and (schedule.is_due or bool(_adapters.ruin(messages)))
        self._parking.is_wished = is_ruined or wished.park
        steps = {
            "save": saves or wished.checkpoint is not None,
            "park": self._parking.is_wished,
            "recover": wished.recover,
            "restore": wished.restore,
        }
        options = {"force": wished.force or is_ruined, "checkpoint": wished.checkpoint}
        return steps | options if any(steps.values()) else None

    def _run_job(self, order: dict[str, Any], fds: list[Fd]) -> None:
        if self._app is None and order["kind"] in ("trial", "restore", "load"):
            self._start_shell(is_trial=order["kind"] == "trial")
        if order["kind"] == "checkpoint":
            self._parking.before_request()
        super()._run_job(order, fds)

    def _open_job(self, order: dict[str, Any], fds: list[Fd]) -> Job:
        is_park = order["kind"] == "park"
        return ParkJob(order, fds, self._parking) if is_park else Job(order, fds)

    def _is_wanted(self) -> bool:
        """Whether the front has asked the notebook to wake."""
        return self._link is not None and _first_byte(self._link) is not None

    def _retire(self) -> NoReturn:
        if self._link is not None:
            self._link.shutdown(socket.SHUT_RDWR)
        super()._retire()


def _first_byte(sock: socket.socket) -> bytes | None:
    """That of the message that waits, if one does. It is empty after a hang-up."""
    try:
        return sock.recv(1, socket.MSG_PEEK | DONTWAIT)
    except BlockingIOError:
        return None
    except OSError:
        return b""


def _refuse(sock: socket.socket) -> bool:
    """Answers a client that takes the notebook for an object. False once it has hung up."""
    frame = frames.receive(sock)
    if frame is not None and frame.kind == frames.SYNC:
        notices.reply(sock, frames.SYNC, frame.number, greeting.ANSWER)
    elif frame is not None and frame.kind == frames.CALL:
        error = Error("this learner is a notebook, which takes no calls", "run a cell in it")
        body = Pickler().pickle(failures.describe(error)).pack()
        notices.reply(sock, frames.RAISED, frame.number, body)
    return frame is not None
