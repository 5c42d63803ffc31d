"""Rows on starting: the client, a learner, and the memory of what stays resident."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import gpud
import procs
import sandbox
from figures import Line, at_most, faster_than_ray, within
from rig import Rig


def daemon_pid() -> int:
    report = subprocess.check_output([sys.executable, "-m", "gpud", "status", "--json"])
    return int(json.loads(report)["daemon"]["pid"])


@contextlib.contextmanager
def _newcomer(rig: Rig, *arguments: str) -> Iterator[tuple[float, int]]:
    """A new client that found nothing running: its seconds, and its pid."""
    socket = rig.folder / "new"
    command = [sys.executable, str(Path(__file__).with_name("newcomer.py")), *arguments]
    env, pipe = {**os.environ, "GPUD_SOCKET": str(socket)}, subprocess.PIPE
    env.pop("GPUD_WARM", None)
    try:
        with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe) as client:
            assert client.stdout is not None
            yield float(client.stdout.readline()), client.pid
    finally:
        sandbox.stop_daemon(socket)


def connect(rig: Rig) -> Iterator[Line]:
    """In a new interpreter, the import and `gpud.status()` or `ray.init()`."""

    def sample(column: str) -> float:
        with _newcomer(rig, column, str(rig.folder)) as (seconds, _):
            return seconds

    samples = rig.compare(9, sample, "gpud ray", ray_runs=3)
    yield Line("Import and connect, nothing running", samples, [faster_than_ray(40)])


def first_learner(rig: Rig) -> Iterator[Line]:
    """In a new interpreter with nothing running: both imports, a pause, then the timed learner."""

    def sample(order: list[str], column: str) -> float:
        arguments = ["learner", str(pause), *order] if column == "gpud" else ["torch"]
        with _newcomer(rig, *arguments) as (seconds, _):
            return seconds

    pause = rig.choose(5, 0)
    for order in ["gpud", "torch"], ["torch", "gpud"]:
        samples = rig.compare(3, functools.partial(sample, order), "gpud base")
        label = f"First learner, {pause} s after importing {' and then '.join(order)}"
        yield Line(label, samples, [within(0.1)], "importing torch")


def new_learner(rig: Rig) -> Iterator[Line]:
    """Makes a linear layer with Adam in a new process, and calls it once.

    The floor is a `multiprocessing` fork server. Both servers have already imported the same
    modules. Ray's figure in a row is of 3 actors, since each imports torch.
    """

    def in_a_row(column: str, count: int, overlap: bool) -> float:
        """Seconds for each. Without `overlap`, each is destroyed before the next is made."""
        # Every actor of Ray's imports torch anew, so that twenty would take minutes.
        count = min(count, rig.choose(3, 1)) if column == "ray" else count
        start, workers = time.perf_counter(), []
        for _ in range(count):
            workers.append(rig.start(column))
            if not overlap:
                workers.pop().kill()
        seconds = time.perf_counter() - start
        for worker in workers:
            worker.kill()
        return seconds / count

    targets, base = [faster_than_ray(100), within(1)], "bare fork server"
    count = rig.choose(20, 2)
    if rig.has_ray:
        rig.ray.nodes()
    with rig.workers("gpud", "base"):
        rig.rest(5)
        samples = rig.compare(21, lambda c: in_a_row(c, 1, True), "gpud ray base", ray_runs=3)
        yield Line("New learner, to its first reply", samples, [targets[0], within(0.5)], base)
        samples = rig.compare(5, lambda c: in_a_row(c, count, True), "gpud ray base", ray_runs=1)
        yield Line(f"Each of {count} in a row", samples, targets, base)
        samples = rig.compare(5, lambda c: in_a_row(c, count, False), "gpud base")
        yield Line(f"Each of {count} in a row, with its destroy", samples, base=base)


def idle_memory(rig: Rig) -> Iterator[Line]:
    """Proportional set size, which divides each shared page among its users.

    Ray's total has no torch in it, and gpud's has the fork server's.
    """

    def line(label: str, pids: list[int], limit: int = 0) -> Line:
        resident = sum(procs.mebibytes(pid, "Rss") for pid in pids)
        samples = {"gpud": [sum(map(procs.mebibytes, pids))]}
        targets = [at_most(limit, f"{limit} MiB")] if limit else []
        return Line(f"{label} ({resident:,.0f} MiB resident)", samples, targets, unit="MiB")

    def named(words: str, among: list[int]) -> list[int]:
        return [pid for pid in among if words in procs.command(pid)]

    with rig.workers("gpud") as workers:
        keeper = procs.parent(gpud.info(workers["gpud"].proxy).pid or 0)
        time.sleep(rig.choose(1, 0))
        yield line("Idle memory: a keeper", [keeper], 2)
    daemon = daemon_pid()
    family = procs.descendants(daemon)
    yield line("Idle memory: the daemon", [daemon], 15)
    # A forked worker has its server's command line.
    yield line("Idle memory: the fork server and its spare workers", named("fork_server", family))
    everything = [daemon, *family, *named(" bridge ", procs.children(os.getpid()))]
    total = line(f"Idle memory: all {len(everything)} processes", everything)
    if rig.has_ray:
        # A cluster that has run nothing, since this process's own has filled its object store.
        with _newcomer(rig, "ray", str(rig.folder)) as (_, client):
            rig.rest(3)
            total.samples["ray"] = [sum(map(procs.mebibytes, procs.descendants(client)))]
    yield total
