"""Runs many tasks at once, each in a fresh worker: `gpud.Executor` and `Isolated.map`."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import importlib
import math
import operator
import resource
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor
from queue import SimpleQueue
from types import TracebackType
from typing import Any, TypeVar

from gpud._client import session
from gpud._client.launch import Launch
from gpud._client.options import Duration, Options, Size
from gpud._client.request import label_of
from gpud._links.client_side import Sharing
from gpud._mirror.context import derive_seeds
from gpud._mirror.environment import Environment
from gpud._system.errors import DaemonError, InvalidRequest

T = TypeVar("T")

_THREADS = "gpud-task"


def default_workers(device: object, gpus: int) -> int:
    """How many workers to run: one for each working GPU that the caller may use, at least one."""
    status = session.current().ask("status")
    count = sum(device["id"] != "cpu" and not device["error"] for device in status["devices"])
    # Slurm and the like leave this variable unset in a job that was given no GPU.
    in_job = status["daemon"]["socket"].startswith("@")
    visible = Environment().env.get("CUDA_VISIBLE_DEVICES", "" if in_job else None)
    wants_gpus = gpus > 0 and str(device) not in ("cpu", "cpu:0") and visible not in ("", "-1")
    if status["driver_error"] and wants_gpus:
        raise DaemonError(
            f"cannot count the GPUs: {status['driver_error']}",
            "or give the number of workers, as max_workers or n_jobs",
        )
    return max(1, count if visible is None else min(count, len(visible.split(","))))


class Executor(concurrent.futures.Executor):
    """Runs each task in a fresh worker, which is destroyed after it. A crash fails one future.

    `max_workers` defaults to the number of GPUs. The other options are those of `gpud.isolated`.
    Each task gets seeds drawn from this process's generators when it is submitted.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        name: str | None = None,
        device: object = None,
        gpus: int = 1,
        seed: int | None = None,
        memory: Size = None,
        exclusive: bool = False,
        queue_timeout: Duration = None,
    ) -> None:
        if max_workers is not None and not (isinstance(max_workers, int) and max_workers > 0):
            raise InvalidRequest(
                f"max_workers={max_workers!r} is not a positive number", "give 1 or more"
            )
        self._options = Options(name, device, gpus, seed, memory, exclusive, queue_timeout)
        max_workers = max_workers or default_workers(device, gpus)
        self._threads = ThreadPoolExecutor(max_workers, _THREADS)
        self._launches: set[Launch] = set()
        self._width = max_workers
        #: How many descriptors the large arguments of each unfinished task take.
        self._large: dict[Future[Any], int] = {}

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Waits first if unfinished tasks have a quarter of this process's descriptors."""
        # A task's callback would be waiting for its own thread.
        if not threading.current_thread().name.startswith(_THREADS):
            self._wait_for_room()
        # A function that is already isolated needs no second worker inside the first.
        plain = getattr(fn, "_gpud_plain_", fn) if hasattr(type(fn), "_gpud_plain_") else fn
        launch = Launch(
            self._options, label_of(fn), "run", plain, args, kwargs, seeds=derive_seeds(), sharing=Sharing.NONE
        )
        self._launches.add(launch)
        descriptors = launch.descriptors
        future: Future[T] = self._threads.submit(launch.run_once)
        if descriptors:
            self._large[future] = descriptors
            future.add_done_callback(lambda done: self._large.pop(done, None))
        future.add_done_callback(functools.partial(_forget, self._launches, launch))
        return future

    def _wait_for_room(self, most_tasks: float = math.inf) -> None:
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        while len(large := self._large.copy()) >= most_tasks or sum(large.values()) >= most:
            for done in concurrent.futures.wait(large, None, FIRST_COMPLETED).done:
                self._large.pop(done, None)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        try:
            self._threads.shutdown(wait, cancel_futures=cancel_futures)
        except KeyboardInterrupt:
            self.kill_workers()
            raise

    def kill_workers(self) -> None:
        """Cancels the tasks that are waiting, and destroys the workers of the others."""
        self._threads.shutdown(wait=False, cancel_futures=True)
        for launch in list(self._launches):
            launch.cancel()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        frames: TracebackType | None,
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.kill_workers()
        self.shutdown()


def _forget(launches: set[Launch], launch: Launch, future: object) -> None:
    launches.discard(launch)
    # The future keeps its callbacks, and they must not keep the task's arguments.
    vars(launch).pop("_request", None)


def sweep(
    executor: Executor, function: Callable[..., T], items: Iterable[Any], progress: bool
) -> list[T]:
    """Calls `function` on each item, and returns the results in order. A failure ends it."""
    futures: list[Future[T]] = []
    finished: SimpleQueue[Future[T]] = SimpleQueue()
    expected, done = operator.length_hint(items), 0
    with executor, _progress(label_of(function), expected, progress) as show:

        def collect() -> None:
            nonlocal done
            finished.get().result()
            show(done := done + 1, max(expected, len(futures)))

        try:
            for item in items:
                futures.append(executor.submit(function, item))
                futures[-1].add_done_callback(finished.put)
                # A large item is copied when it is submitted, so only a few wait for a worker.
                executor._wait_for_room(2 * executor._width)
                while not finished.empty():
                    collect()
            while done < len(futures):
                collect()
        except BaseException:
            executor.kill_workers()
            raise
    return [future.result() for future in futures]


@contextlib.contextmanager
def _progress(label: str, total: int, shown: bool) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that takes how many tasks are done, and how many there are."""
    try:
        tqdm = importlib.import_module("tqdm.auto").tqdm if shown else None
    except ImportError:
        tqdm = None

    def show(done: int, total: int) -> None:
        if bar is not None:
            bar.total = total
            bar.update()
        elif shown:
            text = f"\r{label} [{('#' * (20 * done // total)).ljust(20)}] {done}/{total}"
            print(text, end="\n" * (done == total), file=sys.stderr, flush=True)

    with tqdm(desc=label, total=total) if tqdm else contextlib.nullcontext() as bar:
        yield show
