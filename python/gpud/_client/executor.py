"""Runs many tasks at once, each in a fresh worker: `gpud.Executor` and `Isolated.map`."""

from __future__ import annotations

import concurrent.futures
import contextlib
import functools
import importlib
import itertools
import operator
import resource
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor
from queue import SimpleQueue
from types import TracebackType
from typing import Any, NoReturn, TypeVar

from gpud import _adapters
from gpud._client import session
from gpud._client.launch import Launch
from gpud._client.options import Duration, Options, Size
from gpud._client.request import label_of
from gpud._links.client_side import Sharing
from gpud._mirror.context import derive_seeds
from gpud._mirror.environment import Environment
from gpud._remote import tasks
from gpud._system.arguments import count
from gpud._system.errors import DaemonError, InvalidRequest

T = TypeVar("T")

_THREADS = "gpud-task"


def default_workers(device: object, gpus: int) -> int:
    """How many workers to run: one for each working GPU that the caller may use, at least one."""
    status = session.current().ask("status")
    usable = sum(device["id"] != "cpu" and not device["error"] for device in status["devices"])
    # Slurm and the like leave this variable unset in a job that was given no GPU.
    in_job = status["daemon"]["socket"].startswith("@")
    visible = Environment().env.get("CUDA_VISIBLE_DEVICES", "" if in_job else None)
    wants_gpus = gpus > 0 and str(device) not in ("cpu", "cpu:0") and visible not in ("", "-1")
    if status["driver_error"] and wants_gpus:
        raise DaemonError(
            f"cannot count the GPUs: {status['driver_error']}",
            "or give the number of workers, as max_workers or n_jobs",
        )
    return max(1, usable if visible is None else min(usable, len(visible.split(","))))


class Executor(concurrent.futures.Executor):
    """A `concurrent.futures.Executor` that runs each task in a fresh worker.

        with gpud.Executor(max_workers=2, memory="8GiB") as pool:
            scores = list(pool.map(train, rates))

    A crash, or a failure to pickle, fails one future. As in any process pool, a task changes only
    its own copies. Each gets seeds drawn from your generators when it is submitted.

    Args:
        max_workers: How many tasks run at once. The default is the number of GPUs, and at least 1.
        mp_context, max_tasks_per_child: Accepted as by `ProcessPoolExecutor`. They have no effect.
        initializer, initargs: `initializer(*initargs)` runs first in every worker.
        name, device, gpus, seed, memory, exclusive, queue_timeout: As for `gpud.isolated`.

    Raises:
        DaemonError: `max_workers` is not given, and the driver cannot count the GPUs.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        mp_context: object = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        *,
        max_tasks_per_child: int | None = None,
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
        if initializer is not None and not callable(initializer):
            raise TypeError("initializer must be a callable")
        if not isinstance(max_tasks_per_child, int | None):
            raise TypeError("max_tasks_per_child must be an integer")
        if max_tasks_per_child is not None:
            count("max_tasks_per_child", max_tasks_per_child)
        self._initializer = None if initializer is None else (initializer, tuple(initargs))
        #: The failures of the initializer. After one, no task runs.
        self._broken: list[BaseException] = []
        self._options = Options(name, device, gpus, seed, memory, exclusive, queue_timeout)
        max_workers = max_workers or default_workers(device, gpus)
        self._threads = ThreadPoolExecutor(max_workers, _THREADS)
        self._launches: set[Launch] = set()
        self._width = max_workers
        #: How many descriptors the large arguments of each unfinished task take.
        self._large: dict[Future[Any], int] = {}

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        """Queues `fn(*args, **kwargs)`, and returns its future.

        It waits first while the large arguments of unfinished tasks take a quarter of the
        descriptors that `ulimit -n` allows.
        """
        if self._broken:
            raise _broken_pool(self._broken[0])
        try:
            launch = self._prepare(fn, args, kwargs)
        except Exception as error:
            # Through the pool, which refuses it after a shutdown.
            return self._threads.submit(_fail, error)
        return self._start(launch)

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        **options: Any,
    ) -> Iterator[T]:
        """Yields the results of `fn` in order. Each `chunksize` items share a worker."""
        size, rows = count("chunksize", chunksize), zip(*iterables, strict=False)
        chunks = iter(lambda: list(itertools.islice(rows, size)), [])
        chunked: Any = _Chunked(fn)
        return _flatten(super().map(chunked, chunks, timeout=timeout, **options))

    def _prepare(
        self,
        fn: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        sharing: Sharing = Sharing.NONE,
    ) -> Launch:
        # A task's callback would be waiting for its own thread.
        if not threading.current_thread().name.startswith(_THREADS):
            self._wait_for_room()
        call = _plain(fn), args, kwargs
        if self._initializer is not None:
            call = tasks.run_after, (*self._initializer, *call), {}
        return Launch(
            self._options, label_of(fn), "run", *call, seeds=derive_seeds(), sharing=sharing
        )

    def _start(self, launch: Launch) -> Future[Any]:
        self._launches.add(launch)
        descriptors = launch.descriptors
        try:
            future = self._threads.submit(_run, launch, self._broken)
        except RuntimeError:
            self._launches.discard(launch)
            raise
        if descriptors:
            self._large[future] = descriptors
            future.add_done_callback(lambda done: self._large.pop(done, None))
        future.add_done_callback(functools.partial(_forget, self._launches, launch))
        return future

    def _wait_for_room(self) -> None:
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4
        while sum((large := self._large.copy()).values()) >= most:
            for done in concurrent.futures.wait(large, None, FIRST_COMPLETED).done:
                self._large.pop(done, None)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more tasks. Ctrl-C during the wait destroys the workers."""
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

    #: Python 3.14's process pool has both.
    terminate_workers = kill_workers

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        frames: TracebackType | None,
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self.kill_workers()
        self.shutdown()


def _plain(fn: Any) -> Any:
    """A function that is already isolated needs no second worker inside the first."""
    return fn._gpud_plain_ if hasattr(type(fn), "_gpud_plain_") else fn


class _Chunked:
    """Stands for a function that is called with each row of a chunk."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.__wrapped__ = vars(fn)["__wrapped__"] if _plain(fn) is not fn else fn
        self._fn = fn

    @property
    def _gpud_plain_(self) -> Any:
        return _adapters.Recipe(functools.partial, (tasks.run_chunk, _plain(self._fn)))


def _flatten(chunks: Iterator[list[T]]) -> Iterator[T]:
    """Unlike `itertools.chain`, it keeps no result that it has given out, and can be closed."""
    for chunk in chunks:
        chunk.reverse()
        while chunk:
            yield chunk.pop()


def _run(launch: Launch, broken: list[BaseException]) -> Any:
    if not broken:
        try:
            return launch.run_once()
        except tasks.InitializerFailed as error:
            broken.append(error.__cause__ or error)
    raise _broken_pool(broken[0])


def _broken_pool(cause: BaseException) -> BaseException:
    from concurrent.futures.process import BrokenProcessPool

    error = BrokenProcessPool("the initializer failed, so this executor runs no more tasks")
    error.__cause__ = cause
    return error


def _fail(error: BaseException) -> NoReturn:
    raise error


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
    sharing = Sharing.ONCE if executor._width == 1 else Sharing.BESIDE
    with executor, _progress(label_of(function), expected, progress) as show:

        def collect() -> None:
            nonlocal done
            finished.get().result()
            show(done := done + 1, max(expected, len(futures)))

        try:
            for item in items:
                futures.append(executor._start(executor._prepare(function, (item,), {}, sharing)))
                futures[-1].add_done_callback(finished.put)
                # A trial is pickled only when its turn comes, with what earlier ones have changed.
                while len(futures) - done >= executor._width or not finished.empty():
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
