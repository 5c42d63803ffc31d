"""Importing this registers the joblib backend "gpud", which runs each task in a fresh worker.

    import gpud.joblib

    with joblib.parallel_config("gpud", n_jobs=2, memory="8GiB"):
        scores = cross_val_score(model, x, y)

It serves `GridSearchCV` and all else that uses joblib, and its tasks behave as those of
`gpud.Executor`. `parallel_config` takes `device`, `gpus`, `memory`, `exclusive` and
`queue_timeout`, as `gpud.learner` does.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from gpud._client.executor import Executor, default_workers
from gpud._client.options import Duration, Options, Size

_joblib = importlib.import_module("joblib")
_Base: Any = _joblib.parallel.ParallelBackendBase


class Backend(_Base):  # type: ignore[misc]
    supports_retrieve_callback = True
    default_n_jobs = -1

    def __init__(
        self,
        *,
        device: object = None,
        gpus: int = 1,
        memory: Size = None,
        exclusive: bool = False,
        queue_timeout: Duration = None,
        **general: object,
    ) -> None:
        """Takes the further arguments of `parallel_config`."""
        super().__init__(**general)
        self._options = Options(None, device, gpus, None, memory, exclusive, queue_timeout).given

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        # With one job, joblib would run the tasks in this process. The executor is the real limit.
        return max(2, n_jobs or 0)

    def configure(self, n_jobs: int | None = 1, parallel: object = None, **options: object) -> int:
        self.parallel = parallel
        if n_jobs is None or n_jobs < 1:
            n_jobs = default_workers(self._options["device"], self._options["gpus"])
        self._workers = n_jobs
        # joblib's callbacks take a lock that it holds while `submit` waits for tasks to finish.
        # On the tasks' own threads they would keep the next tasks from starting.
        self._callbacks = ThreadPoolExecutor(1, "gpud-joblib")
        self._executor = Executor(self._workers, **self._options)
        return self.effective_n_jobs(self._workers)

    def submit(
        self, func: Callable[[], Any], callback: Callable[[Any], object] | None = None
    ) -> Future[Any]:
        future = self._executor.submit(func)
        if callback is not None:
            future.add_done_callback(lambda done: self._callbacks.submit(callback, done))
        return future

    #: The name of `submit` before joblib 1.5.
    apply_async = submit

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def get_nested_backend(self) -> tuple[Any, None]:
        """A task's own parallel work stays inside its worker."""
        return _joblib.parallel.ThreadingBackend(nesting_level=1), None

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self._executor.kill_workers()
        if ensure_ready:
            self._executor = Executor(self._workers, **self._options)

    def terminate(self) -> None:
        self._executor.shutdown()


_joblib.register_parallel_backend("gpud", Backend)
