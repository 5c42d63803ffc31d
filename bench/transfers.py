"""Rows on large values: sharing them, passing them, and destroying a worker that holds one."""

import ctypes
import os
import socket
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any

import gpud
import procs
import subjects
import torch
from figures import Line, Target, at_most, faster_than_ray, timed, typical, within
from rig import Rig

_WRITE = "one memfd write"
_NEAR_RAY = Target("at least 0.8x of Ray's speed", lambda m: 0.8 * m["gpud"] <= m["ray"])


def _write_memfd(tensor: torch.Tensor) -> IO[bytes]:
    file = open(os.memfd_create("floor"), "wb")  # noqa: SIM115
    file.write((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))
    file.flush()
    return file


def share(rig: Rig) -> Iterator[Line]:
    """Shares a tensor, and reads it in a worker.

    Ray gets it as a numpy array, which it does not copy again. Ray's store keeps the pages of
    released values, so fresh and reused pages have a line each.
    """
    rig.require_memory(7 * rig.nbytes)
    data = subjects.ones(rig.nbytes)
    expected = {"read_ends": 2, "read_all": len(data)}
    held: list[object] = []

    def put(column: str) -> Any:
        if column == "ray":
            # Ray maps an array, and would copy a tensor again.
            return rig.ray.put(data.numpy())
        return gpud.share(data) if column == "gpud" else _write_memfd(data)

    def share_and_read(column: str, how: str) -> Any:
        shared, worker = put(column), workers[column]
        if column != "base":
            assert worker.call(how, shared) == expected[how]
        elif how == "read_all":
            socket.send_fds(worker.descriptors, [b"."], [shared.fileno()])
            assert worker.call("read_memfd", how) == expected[how]
        return shared

    def sample(column: str, how: str, keep: bool = False) -> float:
        seconds, shared = timed(share_and_read, column, how)
        if column != "ray":
            shared.release() if column == "gpud" else shared.close()
        elif keep:
            held.append(shared)
        return seconds

    def in_a_loop(column: str) -> float:
        # Some virtual machines give free memory to their host within seconds.
        for _ in range(2):
            sample(column, "read_ends")
            rig.rest(0.1)
        return sample(column, "read_all")

    every, targets = "gpud ray base", [faster_than_ray(1), within(1.15)]
    with rig.workers(*every.split()) as workers:
        # Ray's store keeps the pages of a value that is released, and fills those faster.
        samples = rig.compare(7, lambda c: sample(c, "read_ends", keep=True), every, ray_runs=3)
        yield Line(f"Share {rig.size} and read its ends in a worker", samples, targets, _WRITE)
        held.clear()
        targets, base = [_NEAR_RAY, within(1.15)], "a memfd, written, mapped and summed"
        samples = rig.compare(5, lambda c: sample(c, "read_all"), every)
        yield Line(f"Share {rig.size} again after a release, and sum it", samples, targets, base)
        samples = rig.compare(5, in_a_loop, every)
        yield Line("The same, as the third turn of a loop", samples, targets, base)

        handles = {column: put(column) for column in workers if column != "base"}

        def pass_again(column: str) -> float:
            call = ("empty",) if column == "base" else ("read_ends", handles[column])
            return typical(rig.choose(50, 3), workers[column].call, *call)

        samples = rig.compare(9, pass_again, every)
        handles.pop("gpud").release()
        yield Line("Pass that handle again", samples, [faster_than_ray(3)], "one call on a pipe")


def peak_growth(action: Callable[[], object]) -> int:
    """The most that the machine's anonymous and shared memory grew by, in any process."""

    def in_use() -> int:
        memory = procs.machine_memory()
        return memory["AnonPages"] + memory["Shmem"]

    def watch() -> None:
        while not done.wait(0.002):
            seen.append(in_use())

    seen, done = [in_use()], threading.Event()
    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        action()
    finally:
        done.set()
        watcher.join()
    return max(seen) - seen[0]


def plain_tensor(rig: Rig) -> Iterator[Line]:
    """A tensor as a plain argument, and as a result that the learner still holds."""
    rig.require_memory(4 * rig.nbytes)
    data = subjects.ones(rig.nbytes)
    with rig.workers("gpud") as workers:
        call = workers["gpud"].call
        call("hold", rig.nbytes)

        def as_argument() -> None:
            assert call("read_ends", data) == 2

        def as_result() -> torch.Tensor:
            result: torch.Tensor = call("give")
            assert result[0] + result[-1] == 2
            return result

        for role, action in (("argument", as_argument), ("result", as_result)):
            ways = {"gpud": action, "base": lambda: _write_memfd(data)}
            samples = rig.compare(7, lambda c, ways=ways: timed(ways[c])[0], "gpud base")
            yield Line(f"{rig.size} tensor as a plain {role}", samples, [within(1.3)], _WRITE)
            rig.rest(1)
            copies = {"gpud": [round(peak_growth(action) / rig.nbytes, 1)]}
            yield Line(f"Extra memory for that {role}", copies, [at_most(1, "1")], unit="copies")


def destroy(rig: Rig) -> Iterator[Line]:
    """From the request until the process has exited."""
    rig.require_memory(2 * rig.nbytes)

    def sample(column: str) -> float:
        worker = rig.start(column)
        pid = worker.call("hold", rig.nbytes)
        rig.rest()
        return timed(lambda: (worker.kill(), procs.wait_for_exit(pid)))[0]

    samples = rig.compare(7, sample, "gpud ray base", ray_runs=2)
    label = f"Destroy a worker holding {rig.size}, until it is gone"
    yield Line(label, samples, [within(1.2, or_seconds=0.005)], "SIGKILL and wait")
