"""Frees a notebook's GPU: by a snapshot if that loses nothing, else by moving its tensors away."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from gpud import _adapters, _reclaim
from gpud._snapshot import notebook, refusals
from gpud._system.datagrams import Fd
from gpud._system.errors import DaemonError, without_hint
from gpud._system.units import format_bytes
from gpud._wire import channel, faults
from gpud._wire.job import Job
from gpud._worker.kernel import activity, summary

if TYPE_CHECKING:
    from gpud._reclaim.moving import Moved

_MOST_NAMED = 5


class Parking:
    def __init__(self, tell: Callable[..., None]) -> None:
        """`tell` sends the front a message."""
        self.tell = tell
        self.kernel: Any = None
        #: The id of the last cell that has begun, which the front must not send again.
        self.last_cell: str | None = None
        #: What to tell the user after the next parking.
        self.remarks: list[str] = []
        #: The tensors that are on the host, since a snapshot was refused.
        self._moved: Moved | None = None
        self._refusal: tuple[str, str, str | None] | None = None
        self._is_ruined = False
        #: Whether a cell has asked for the next parking, and so waits for a report.
        self.is_wished = False

    def notice_ruin(self, messages: list[str]) -> bool:
        """Whether errors with these messages have just ruined the CUDA context."""
        if self._is_ruined or (ruin := _adapters.ruin(messages)) is None:
            return False
        self._is_ruined = True
        lost = _reclaim.lose_device(f"a CUDA error ruined its context: {ruin}")
        what = f"the GPU's tensors in {', '.join(lost)}" if lost else "no variable"
        self.remarks.append(f"An error ruined the CUDA context. Lost with it: {what}.")
        return True

    def wake(self) -> None:
        try:
            self._bring_back()
        except Exception as error:
            return self.tell("awake", failure=faults.explain(error))
        self.tell("awake", failure=None)

    def before_request(self) -> None:
        """A request can be on its way as a parking begins, and must find the tensors in place."""
        if self._moved is not None:
            self._bring_back()
            self.tell("awake", failure=None)

    def _bring_back(self) -> None:
        if self._moved is not None:
            self._moved.bring_back()
            self._moved = None

    def save(self, job: ParkJob, take: Callable[[], tuple[None, Fd]]) -> tuple[None, Fd]:
        """Has `take` make the snapshot, and tells the front what it needs while no worker runs."""
        assert notebook.current is not None
        # The error may have been caught, or not have been raised yet.
        self.notice_ruin(["CUDA"])
        may_lose = bool(job.request.get("may_lose_background"))
        job.request["lossless"] = not may_lose
        notebook.current.may_drop = bool(job.request.get("may_lose_seeds"))
        notebook.current.dropped = []
        notebook.current.write_history()
        running = activity.every(self.kernel)
        try:
            refusals.if_any(() if may_lose else running)
            if self._moved is not None and self._refusal is not None and not may_lose:
                # No cell has run since, so the tensors need not go back for another try.
                raise DaemonError(*self._refusal)
            # A snapshot notes where each tensor is.
            self._bring_back()
            _, memfd = take()
        except DaemonError as error:
            if error.reason not in ("in use", "host memory"):
                self._refusal = None if running else (without_hint(error), error.hint, error.reason)
                self._move_to_host()
            raise
        remarks = [*self.remarks, *(_kept_on_gpu() if self.is_wished else ())]
        if lost := [*notebook.current.dropped, *running]:
            remarks.append(f"Dropped: {', '.join(lost)}.")
        for batch in channel.batches([memfd, *job.held]):
            self.tell("files", batch)
        fds = [summary.write(self.kernel), Fd(os.open("/proc/self/cwd", os.O_PATH))]
        self.tell("saved", fds, last_cell=self.last_cell, remarks=remarks)
        return None, memfd

    def _move_to_host(self) -> None:
        if self._is_ruined or any(activity.on_the_main_thread(self.kernel)):
            return
        moved = _reclaim.move_to_host()
        if moved.nbytes:
            self._moved = moved
        if self.is_wished:
            size = format_bytes(moved.nbytes)
            done = [f"{size} of tensors wait on the host until the next cell."] * bool(moved.nbytes)
            self.remarks += [*done, *moved.staying]

    def carry_on(self) -> None:
        """Tells the front that this worker stays. With a summary, its tensors are on the host."""
        fds = [summary.write(self.kernel)] if self._moved else []
        self.tell("not saved", fds, remarks=self.remarks)
        self.remarks, self.is_wished = [], False


class ParkJob(Job):
    """The daemon's job "park", of which the notebook sees each step first."""

    def __init__(self, order: dict[str, Any], fds: list[Fd], parking: Parking) -> None:
        super().__init__(order, fds)
        self._parking = parking
        #: The files that the snapshot holds.
        self.held: Sequence[Fd] = ()
        parking.tell("saving")

    def run(self, work: Any, fault_of: Any) -> bool:
        return super().run(lambda: self._parking.save(self, work), fault_of)

    def send_files(self, files: Sequence[Fd]) -> None:
        self.held = files
        super().send_files(files)

    def close(self) -> None:
        """A worker that has been parked never comes here."""
        super().close()
        self._parking.carry_on()


def _kept_on_gpu() -> Iterator[str]:
    if held := _reclaim.on_gpu():
        named = [f"{name} ({format_bytes(nbytes)})" for name, nbytes in held[:_MOST_NAMED]]
        more = f" and {len(held) - _MOST_NAMED} more" if len(held) > _MOST_NAMED else ""
        yield f"Kept, and back on the GPU with the next cell: {', '.join(named)}{more}."
