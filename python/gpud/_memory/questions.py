"""Builds, in a worker, the memory report and the list of holders for an out-of-memory error."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import pickle
from typing import TYPE_CHECKING, Any

from gpud._memory import host, survey
from gpud._memory.heap import UNREACHED
from gpud._memory.listing import Listing, whole
from gpud._memory.paths import MOST_PATHS, Paths
from gpud._memory.report import GROUPS, Holder, LastCall, MemoryReport, Sample
from gpud._memory.survey import Block, Survey
from gpud._system import overhead
from gpud._system.collector import without_collections
from gpud._system.datagrams import Fd
from gpud._system.errors import DaemonError, InvalidRequest
from gpud._system.out_of_memory import is_about_the_host
from gpud._system.units import format_bytes
from gpud._wire import faults
from gpud._wire.job import Job

if TYPE_CHECKING:
    from gpud._memory.watch import Watch

_LISTED, _HOLDERS = 20, 5
_PATIENCE_SECONDS = 20
#: The daemon and most gRPC clients accept messages of 4 MiB at most.
_MOST_REPORT_BYTES = 3 << 20
#: After an error, libraries are searched only if this much is not found without them.
_MISSING_BYTES = 256 << 20


def _split(found: Survey, on_gpu: bool) -> tuple[list[Block], list[Block]]:
    """The storages on the learner's device, and the others."""
    parts: tuple[list[Block], list[Block]] = ([], [])
    for block in found.blocks:
        parts[(block.span.device != "cpu") != on_gpu].append(block)
    return parts


def _total(blocks: list[Block]) -> int:
    return sum(block.span.nbytes for block in blocks)


def report(
    watch: Watch, facts: dict[str, Any], top: int | None, libraries: bool = True
) -> MemoryReport:
    """Builds the report. `facts` is the daemon's description of this learner."""
    with without_collections():
        return whole(*_report(watch, facts, top, libraries))


def pickled_report(watch: Watch, facts: dict[str, Any], top: int | None, libraries: bool) -> bytes:
    """The pickle of the report without its tensors, and of their `Listing`."""
    with without_collections():
        return pickle.dumps(_report(watch, facts, top, libraries))


def _report(
    watch: Watch, facts: dict[str, Any], top: int | None, libraries: bool
) -> tuple[MemoryReport, Listing]:
    watch.catch_up()
    cuda, level = watch.cuda, watch.start_afresh()
    # What malloc can give back is the host's counterpart of torch's cache.
    overhead.trim()
    free_in_malloc = 0 if cuda else max(level - watch.host.level(), 0)

    def compile(found: Survey) -> tuple[MemoryReport, Listing]:
        here, elsewhere = _split(found, cuda is not None)
        groups = dict.fromkeys(GROUPS, 0)
        for block in here:
            groups[block.group] += block.span.nbytes
        used, context, notes = facts["used_bytes"], None, []
        if cuda:
            uncharged, tensors = 0, _total(here)
            cache, rest = cuda.reserved - level, level - tensors
            # The daemon's figure is older if a call ran while this request waited.
            used = used if used is not None and used >= cuda.reserved else None
            if used is None:
                notes.append("the driver gave no current figure, so the context is unknown")
            else:
                context = used - cuda.reserved
        else:
            uncharged = host.uncharged([block.span for block in here])
            tensors, context = _total(here) - uncharged, 0
            # Each of these is a lower bound on the memory in use.
            used = max(used or 0, level, tensors)
            cache = min(free_in_malloc, used - tensors)
            rest = used - tensors - cache
        if not libraries:
            notes.append("libraries were not searched; what only they hold is in the rest")
        if found.heap.torch and found.heap.torch.hides_saved:
            notes.append("this torch does not show what graphs have saved; that is in the rest")
        made = MemoryReport(
            learner=facts["name"] or facts["id"],
            device=",".join(device["name"] for device in facts["devices"]) or "cpu",
            tensors=[],
            tensor_count=len(found.blocks),
            holders=found.holders(here, _HOLDERS * 2),
            groups=groups,
            used_bytes=used,
            tensor_bytes=tensors,
            cache_bytes=cache,
            context_bytes=context,
            rest_bytes=rest,
            uncharged_bytes=uncharged + _total(elsewhere),
            last_call=LastCall(*watch.last_call) if watch.last_call else None,
            history=[Sample(*each) for each in watch.history],
            notes=notes,
        )
        return made, _describe(found.blocks[:top], found.paths)

    return survey.look(watch.roots(), compile, libraries)


def _describe(blocks: list[Block], paths: Paths) -> Listing:
    spans = [block.span for block in blocks]
    return Listing(
        nbytes=[span.nbytes for span in spans],
        shape=[span.shape for span in spans],
        dtype=[span.dtype for span in spans],
        device=[span.device for span in spans],
        group=[block.group for block in blocks],
        paths=[_paths_of(block.users, paths) for block in blocks],
        is_view=[0 < span.seen_bytes < span.nbytes for span in spans],
    )


def _paths_of(users: list[int], paths: Paths) -> list[str]:
    if len(users) == 1:
        return paths.every(users[0])
    # Skip unreached users: torch keeps a view's base alive, but that is no further path.
    reached = itertools.filterfalse(lambda user: paths.name(user).startswith(UNREACHED), users)
    users = list(itertools.islice(reached, MOST_PATHS)) or users[:MOST_PATHS]
    ways = [paths.every(user) for user in users]
    found = [each[0] for each in ways] + [path for each in ways for path in each[1:]]
    return list(dict.fromkeys(found))[:MOST_PATHS]


def run_job(watch: Watch, order: dict[str, Any], fds: list[Fd]) -> None:
    with contextlib.closing(Job(order, fds)) as job:
        job.run(lambda: (_answer(watch, job.request), None), _fault)


def _answer(watch: Watch, request: dict[str, Any]) -> dict[str, str]:
    facts = next(each for each in request["status"]["learners"] if each["id"] == request["learner"])
    top = _LISTED if request["top"] is None else request["top"]
    made = report(watch, facts, top)
    result = {"text": made.text(top), "json": json.dumps(dataclasses.asdict(made))}
    if len(json.dumps(result)) > _MOST_REPORT_BYTES:
        message = f"a report of {len(made.tensors)} tensors is too long to send"
        raise InvalidRequest(message, "list fewer with `top`, or use gpud.memory() from Python")
    return result


def _fault(error: BaseException) -> faults.Fault:
    if isinstance(error, InvalidRequest):
        return faults.describe(error)
    retry = DaemonError(faults.explain(error), "the learner is intact; try again")
    return faults.describe(retry) | {"code": faults.ABORTED}


def largest_holders(watch: Watch, error: BaseException) -> str | None:
    on_gpu = watch.cuda is not None and not is_about_the_host(error)
    level = watch.level(on_gpu)

    def list_them(found: Survey) -> tuple[int, list[Holder]]:
        blocks = _split(found, on_gpu)[0]
        return _total(blocks), found.holders(blocks, _HOLDERS)

    total, holders = survey.look(watch.roots(error), list_them, False, _PATIENCE_SECONDS)
    if level - total > max(total, _MISSING_BYTES):
        total, holders = survey.look(watch.roots(error), list_them, True, _PATIENCE_SECONDS)
    where = "the GPU" if on_gpu else "the host"
    if not holders:
        return f"this learner holds no tensors on {where}"
    lines = [f"  {format_bytes(each.nbytes):>10}  {each}" for each in holders]
    heading = f"this learner's tensors take {format_bytes(total)} on {where}; the largest holders:"
    return "\n".join([heading, *lines])
