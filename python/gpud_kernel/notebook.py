"""Keeps the notebook's learner: starts it, parks it, wakes it, and notices when it has ended."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from gpud._system.datagrams import Fd
from gpud._wire import channel

from gpud_kernel import daemon, reports
from gpud_kernel.daemon import Daemon, Question
from gpud_kernel.jupyter import Message
from gpud_kernel.link import Link
from gpud_kernel.loop import Loop
from gpud_kernel.reports import Failure, Report

#: The last snapshot is kept for a crash if it takes no more than this share of the host's memory.
_KEPT_SHARE = 1 / 20


#: Is given what to show at the end of a cell, or why the cell has failed after all.
Then = Callable[[Report | Failure | None], None]


class Listener(Protocol):
    def on_message(self, message: Message) -> None: ...
    def on_change(self) -> None: ...
    def on_wait(self, line: str) -> None: ...
    def on_not_woken(self, failure: Failure) -> None: ...
    def on_unanswered(self, id: str, failure: Failure) -> None: ...
    def on_parked(self, last_cell: str | None) -> None: ...
    def on_crash(self, failure: Failure) -> None: ...
    def on_exit(self) -> None: ...


class Snapshot(NamedTuple):
    #: The snapshot itself, and then the files that it holds.
    fds: list[Fd]
    execution_count: int


class Notebook:
    listener: Listener

    def __init__(
        self,
        loop: Loop,
        daemon: Daemon,
        folder: str,
        for_workers: dict[str, Any],
        terms: dict[str, str | None],
    ) -> None:
        self._loop, self._daemon, self._for_workers = loop, daemon, for_workers
        self._folder = os.open(folder, os.O_RDONLY)
        self._terms = terms
        #: The daemon's last description of the learner. None before it starts and after it ends.
        self._facts: dict[str, Any] | None = None
        self.link: Link | None = None
        #: What the daemon has been asked, and whether an interrupt may withdraw that.
        self._question: Question | None = None
        self._can_cancel = False
        #: The number of the last cell that has run.
        self.execution_count = 0
        #: The worker's reply to `kernel_info_request`, and its summary as of its last rest.
        self.info: dict[str, Any] | None = None
        self.summary: Fd | None = None
        #: What the user has yet to be told.
        self.remarks: list[str] = []
        #: Whether the worker is taking a snapshot, has its tensors on the host, or is waking.
        self._is_saving = self._is_resting = self._is_waking = False
        #: What the worker has said of a snapshot that the daemon has not confirmed yet.
        self._saved: dict[str, Any] = {}
        self._files: list[Fd] = []
        #: The directory that the last worker was in, until the next has entered it.
        self._directory: list[Fd] = []
        self._last: Snapshot | None = None
        #: The last snapshot of a learner that has ended, and whether the next is to start from it.
        self._offered: Snapshot | None = None
        self._is_recovering = False
        #: Why the worker that is loading that snapshot has no GPU yet.
        self._wait: str | None = None
        #: While this front parks the notebook: who gets the report, and the daemon's refusal.
        self._asker: Callable[[Report], None] | None = None
        self._refusal: dict[str, Any] | None = None
        #: Who waits for the snapshots that a cell ends with, or for a checkpoint to be restored.
        self._saver: Then | None = None
        self._restorer: Then | None = None
        self._wants_a_file, self._restoring = False, ""
        #: How many crashes the user has been told of, and the last cell in the newest snapshot.
        self._crashes = self._saved_cell = 0
        #: Whether the next worker is back at a snapshot, and so behind in its count of cells.
        self._has_gone_back = False

    @property
    def is_awake(self) -> bool:
        is_held = self._question or self._asker or self._is_saving or self._is_resting
        return self.link is not None and self.link.is_ready and not is_held

    @property
    def is_asleep(self) -> bool:
        """Whether it stays without a worker, or without its tensors, until it is woken."""
        is_changing = self._question or self._asker or self._is_saving or self._is_waking
        return (self.link is None or self._is_resting) and not is_changing

    def wake(self) -> None:
        """Also cuts short a parking for idleness. It may be called until the notebook is awake."""
        if self._question or self._asker or self._is_waking:
            return
        if self.link is not None:
            if self._is_resting or self._is_saving:
                self._is_waking = True
                self.link.tell("wake")
            elif self._wait is not None:
                self.listener.on_wait(self._wait)
        elif self._facts is not None:
            self._ask(self._woken, "resume", id=self._facts["id"])
        else:
            self._create(self._created)

    def cancel(self) -> None:
        """Gives up waiting for room, or for a parking that this front has asked for."""
        # Any other question is about what has happened already, and its answer is needed.
        if self._question is not None and self._can_cancel:
            self._question.cancel()
            self._question = None
            if self._restorer is not None:
                self._asker = None
                self._restored(None, reports.INTERRUPTED_RESTORE, [])
            self._refusal = self._asker and reports.INTERRUPTED_PARKING
            self._settle()

    def park(self, force: bool, then: Callable[[Report], None]) -> None:
        assert self._facts is not None
        self._asker = then
        self._ask(self._parked, "park", id=self._facts["id"], with_loss=force)

    def save(self, checkpoint: dict[str, Any] | None, then: Then) -> None:
        """Has the worker write that checkpoint, and take a snapshot for recovery if one is due."""
        assert self.link is not None
        self._saver, self._wants_a_file = then, checkpoint is not None
        self.link.tell("save", checkpoint=checkpoint)

    def restore(self, restore: dict[str, Any], then: Then) -> None:
        """Replaces the learner by a checkpoint's. Until that has loaded, it is only parked."""
        self._restorer, self._restoring = then, restore["path"]
        self.park(False, lambda _: self._create(self._restored, restore=restore))

    def _restored(self, facts: Any, fault: dict[str, Any] | None, fds: list[Fd]) -> None:
        then, self._restorer = self._restorer, None
        assert then is not None
        if fault is not None:
            return then(reports.not_restored(fault))
        if self._facts is not None:
            self._daemon.ask(lambda *_: None, "destroy", id=self._facts["id"])
        self._unlink()
        self._adopt(facts)
        self._last = self._offered = self.summary = None
        if (link := self._link(fds)) is not None:
            link.tell("hello")
        then(reports.restored(self._restoring))

    def recover(self, then: Callable[[Report], None]) -> None:
        """Replaces the learner by one that starts from the snapshot that a crash has left."""
        if self._offered is None or self._facts is None:
            return then(reports.NOTHING_TO_RECOVER)
        count, self._is_recovering = self._offered.execution_count, True

        def destroyed(*_: object) -> None:
            self._facts = None
            then(reports.recovered(count))

        self._unlink()
        self._ask(destroyed, "destroy", id=self._facts["id"])

    def close(self, then: Callable[[], None]) -> None:
        """Lets the notebook finish as Python does at its exit, and waits for its memory."""
        if self._question is not None:
            self._question.cancel()
        self._unlink()
        self._asker = None
        self._ask(lambda *_: then(), "close")

    def _ask(self, then: daemon.Then, op: str, **fields: object) -> None:
        def answered(*answer: Any) -> None:
            if self.link is not None:
                self.link.hear_news()
            # If the worker has hung up, another question has taken its place.
            if self._question is question:
                self._question = None
                then(*answer)
                self._settle()

        question = self._question = self._daemon.ask(answered, op, **fields)
        question.on_wait = self.listener.on_wait
        self._can_cancel = then in (self._created, self._woken, self._parked, self._restored)

    def _create(self, then: daemon.Then, **fields: object) -> None:
        request_id = os.urandom(16).hex()
        ours = {"GPUD_KERNEL": request_id, "GPUD_KERNEL_FRONT": json.dumps(self._for_workers)}
        request = {
            **self._terms,
            **fields,
            # Not as its name, which every user can see.
            "label": daemon.label(),
            "on_demand": True,
            "request_id": request_id,
            "env": dict(os.environ) | ours,
            "cwd": daemon.directory(),
            "python": daemon.interpreter(),
        }
        self._ask(then, "create", request=request)

    def _adopt(self, facts: dict[str, Any]) -> None:
        self._facts, self._daemon.session, self._directory = facts, facts["session"], []
        self._crashes, self._saved_cell, self._has_gone_back = 0, self.execution_count, False

    def _created(self, facts: Any, fault: dict[str, Any] | None, fds: list[Fd]) -> None:
        if fault is not None:
            return self.listener.on_not_woken(reports.of_fault(fault))
        self._adopt(facts)
        snapshot = self._offered if self._is_recovering else None
        self._is_recovering = False
        if snapshot is not None:
            self._last, self._offered = snapshot, None
        if (link := self._link(fds)) is not None:
            for batch in channel.batches(snapshot.fds if snapshot else ()):
                link.tell("files", batch)
            link.tell("begin", execution_count=self.execution_count + 1)
            link.tell("hello")

    def _woken(self, facts: Any, fault: dict[str, Any] | None, fds: list[Fd]) -> None:
        if fault is None:
            self._facts = facts
            if (link := self._link(fds)) is not None:
                count = self.execution_count + 1 if self._has_gone_back else None
                link.tell("hello", self._directory, execution_count=count)
            self._notice_crash()
            return

        def checked(facts: Any, gone: dict[str, Any] | None, _: list[Fd]) -> None:
            if reports.has_ended(facts, gone):
                return self._ended(facts, gone)
            self._facts = facts or self._facts
            if self._notice_crash():
                return
            self.listener.on_not_woken(reports.of_fault(fault))

        assert self._facts is not None
        self._ask(checked, "info", id=self._facts["id"])

    def _link(self, fds: list[Fd]) -> Link | None:
        if fds:
            self.link = Link(self._loop, fds[0].into_socket(), self._hear, self.listener.on_message)
        else:
            self._find_out()
        return self.link

    def _unlink(self) -> None:
        link, self.link, self._wait = self.link, None, None
        self._is_saving = self._is_resting = self._is_waking = False
        if link is not None:
            link.close()

    def _hear(self, news: dict[str, Any] | None, fds: list[Fd]) -> None:
        assert self.link is not None
        match news:
            case None:
                # Hold what the last output sets off, such as the next cell.
                self._is_saving, question = True, self._question
                if question is not None:
                    question.cancel()
                self._find_out()
                self._unlink()
            case {"op": "ready"}:
                self.info, self._directory, self._wait = news["info"], [], None
                self._has_gone_back = False
                self.link.connect(self._folder, news["pid"])
            case {"op": "waiting"}:
                self._wait = news["line"]
            case {"op": "saving"}:
                self._is_saving, self._saved, self._files = True, {}, []
            case {"op": "files"}:
                self._files += fds
            case {"op": "saved"}:
                self._saved, (self.summary, *self._directory) = news, fds
            case {"op": "not saved"}:
                self._is_saving, self._is_resting = False, bool(fds)
                self._saved, self._files, self._directory = {}, [], []
                self.summary = fds[0] if fds else self.summary
                self.remarks += news["remarks"]
            case {"op": "copied"}:
                self._copied(news)
            case {"op": "awake"}:
                self._is_waking, self._is_resting = False, news["failure"] is not None
                if news["failure"] is not None:
                    self.listener.on_not_woken(reports.not_brought_back(news["failure"]))
            case {"op": "unanswered"}:
                self.link.hear_output()
                self.listener.on_unanswered(news["id"], reports.cut_short(news["reason"]))
            case {"op": "exit"}:
                self.listener.on_exit()
        self._settle()

    def _copied(self, news: dict[str, Any]) -> None:
        then, self._saver = self._saver, None
        if news["is_saved"]:
            self._saved_cell = self.execution_count
        if then is not None and news["failure"]:
            self.remarks += news["lines"]
            then(Failure(*news["failure"]))
        elif then is not None:
            then(Report(news["lines"]) if news["lines"] else None)

    def _notice_crash(self) -> bool:
        """Reports it if the notebook has gone back to its snapshot."""
        recovery = self._facts and self._facts.get("recovery")
        if not (self._facts and recovery) or recovery["crashes"] <= self._crashes:
            return False
        self._crashes, self._has_gone_back = recovery["crashes"], True
        self._saved, self._files, self._directory, self.summary = {}, [], [], None
        self._asker = self._refusal = self._saver = self._restorer = None
        self._ask(lambda *_: None, "acknowledge", id=self._facts["id"])
        self.listener.on_crash(reports.of_crash(recovery["crash"], self._saved_cell))
        return True

    def _parked(self, facts: Any, fault: dict[str, Any] | None, _: list[Fd]) -> None:
        self._refusal = fault
        if fault is None:
            self._find_out()
            self._unlink()

    def _find_out(self) -> None:
        """Asks why the worker has gone. The daemon is the authority on that."""
        assert self._facts is not None
        self._ask(self._gone, "wait", id=self._facts["id"], parkings=self._facts["parkings"])

    def _gone(self, facts: Any, fault: dict[str, Any] | None, _: list[Fd]) -> None:
        if reports.has_ended(facts, fault):
            return self._ended(facts, fault)
        assert self._facts is not None
        self._facts = facts or self._facts
        if self._notice_crash():
            return None
        if fault is None and facts["state"] == "parking":
            # The receipt is still to come. A parking of what is being parked only waits for it.
            return self._ask(self._gone, "park", id=facts["id"])
        self._saved_cell = self.execution_count
        saved, self._saved, files, self._files = self._saved, {}, self._files, []
        self.remarks += saved.get("remarks", ())
        if files and not self._terms["recover"]:
            host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            is_small = os.fstat(files[0].fileno()).st_size <= host * _KEPT_SHARE
            self._last = Snapshot(files, self.execution_count) if is_small else None
        self.listener.on_parked(saved.get("last_cell"))
        self._tell_asker(reports.not_parked(fault) if fault else None)
        if self._saver is not None:
            # A parking's snapshot serves for recovery too.
            failure = reports.PARKED_MEANWHILE if self._wants_a_file else None
            self._copied({"is_saved": True, "lines": [], "failure": failure})

    def _ended(self, facts: Any, fault: dict[str, Any] | None) -> None:
        self._offered, self._last = self._last or self._offered, None
        self._facts, self.summary, self._asker, self._refusal = None, None, None, None
        self._saver = self._restorer = None
        offer = self._offered and self._offered.execution_count
        self.listener.on_crash(reports.of_end(facts, fault, offer))

    def _tell_asker(self, refusal: Report | None) -> None:
        assert self._facts is not None
        asker, self._asker, self._refusal = self._asker, None, None
        parking = self._facts["parking"]
        if asker is not None:
            remarks, self.remarks = self.remarks, []
            asker((refusal or reports.parked(parking)).adding(remarks))
        elif refusal is None and parking["by_uid"] not in (None, os.geteuid()):
            self.remarks.insert(0, f"The notebook is back; {parking['message']}.")

    def _settle(self) -> None:
        # After a refusal the worker may still be moving its tensors.
        if self._refusal is not None and not self._is_saving and self._question is None:
            self._tell_asker(reports.not_parked(self._refusal))
        self.listener.on_change()
