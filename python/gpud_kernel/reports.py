"""Words what the front has to tell the user: receipts, refusals and crashes."""

from __future__ import annotations

import html
from typing import Any, NamedTuple

from gpud._system import crashes, receipt_text

_NOT_FOUND = 5
_ERRORS = {"died": "WorkerDied", "memory limit": "MemoryLimitExceeded"}


class Failure(NamedTuple):
    """An error for a cell. `name` is that of the exception that a script would get."""

    name: str
    message: str
    hint: str = ""

    @property
    def content(self) -> dict[str, Any]:
        text = f"{self.message}\nhint: {self.hint}" if self.hint else self.message
        return {"ename": self.name, "evalue": text, "traceback": [f"{self.name}: {text}"]}


class Report(NamedTuple):
    """Lines to show at the end of a cell."""

    lines: list[str]
    #: The first line as HTML, if it has more to show than its text.
    html: str | None = None

    def adding(self, remarks: list[str]) -> Report:
        return self._replace(lines=[*self.lines, *remarks])

    @property
    def content(self) -> dict[str, Any]:
        marked = [self.html or html.escape(self.lines[0]), *map(html.escape, self.lines[1:])]
        data = {"text/plain": "\n".join(self.lines), "text/html": "<br>".join(marked)}
        return {"data": data, "metadata": {}, "transient": {}}


INTERRUPTED = Failure("KeyboardInterrupt", "the cell was interrupted before it began")
ASLEEP = Failure(
    "NotebookParked", "the notebook is parked, and a poll does not wake it", "run any cell"
)
UNANSWERED = Failure("DaemonError", "the notebook was parked before this request was answered")
PARKED_MEANWHILE = Failure("DaemonError", "the notebook was parked first", "run the cell again")
INTERRUPTED_RESTORE = {"message": "the restore was interrupted"}
INTERRUPTED_PARKING = {"message": "its parking was interrupted", "reason": "interrupted"}
NOTHING_TO_RECOVER = Report(["There is nothing to recover: no crash has left a snapshot."])


def recovered(count: int) -> Report:
    return Report([f"The next cell has the variables as they were after cell [{count}]."])


def restored(path: str) -> Report:
    return Report([f"The next cell has the variables of {path}."])


def not_restored(fault: dict[str, Any]) -> Failure:
    failure = of_fault({"hint": ""} | fault)
    return failure._replace(message=f"{failure.message}\nthe notebook keeps its variables")


def parked(parking: dict[str, Any]) -> Report:
    receipt = parking["receipt"] | {"snapshot_bytes": parking["snapshot_bytes"]}
    text = receipt_text.sentence(receipt, [each["device"] for each in receipt["devices"]])
    return Report([text], receipt_text.as_html(text, receipt["outcome"]))


def not_parked(fault: dict[str, Any]) -> Report:
    lines = [f"The notebook keeps its process, and so any CUDA context: {fault['message']}."]
    if fault.get("reason") not in ("interrupted", "host memory"):
        lines.append("`%gpud park --force` drops that, and frees everything.")
    return Report(lines)


def cut_short(reason: str) -> Failure:
    return Failure("KernelError", f"the kernel could not finish this request: {reason}")


def not_brought_back(reason: str) -> Failure:
    message = f"the notebook's tensors cannot go back to the GPU: {reason}"
    return Failure("DaemonError", message, "nothing is lost; run the cell again when there is room")


def of_fault(fault: dict[str, Any]) -> Failure:
    name = "NotAdmitted" if fault.get("reason") == "not admitted" else "DaemonError"
    return Failure(name, fault["message"], fault["hint"])


def has_ended(facts: dict[str, Any] | None, fault: dict[str, Any] | None) -> bool:
    if fault is not None:
        return fault.get("code") == _NOT_FOUND
    return facts is not None and facts["end"] is not None


def of_end(facts: Any, fault: dict[str, Any] | None, offer: int | None) -> Failure:
    """`offer` is the cell after which the snapshot on offer was taken."""
    end = facts["end"] if fault is None else {"message": fault["message"]}
    message = f"the notebook's worker has ended, with its variables: {end['message']}"
    message += crashes.last_words(end)
    hint = "the next cell starts afresh"
    if offer is not None:
        hint += f"; `%gpud recover` brings back the variables as they were after cell [{offer}]"
    return Failure(_ERRORS.get(end.get("cause", ""), "LearnerDestroyed"), message, hint)


def of_crash(crash: dict[str, Any], cell: int) -> Failure:
    """For a notebook that is back at its snapshot, which was taken after that cell."""
    end = crash["end"]
    back = f"it is back at {crashes.snapshot_of(crash)}"
    message = f"the notebook's worker crashed: {end['message']}\n{back}{crashes.last_words(end)}"
    hint = f"no cell has been run again; the next has the variables as they were after [{cell}]"
    return Failure(_ERRORS.get(end["cause"], "WorkerDied"), message, hint)
