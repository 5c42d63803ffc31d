"""One worker that keeps state between calls, in each library, as that library advises."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import sandbox
from peer_faults import Host

#: What a worker does while it starts.
Start = Callable[[], object]


class Peer:
    def __init__(self, folder: Path, start: Start = dict) -> None: ...

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Runs a function in the worker. On Ctrl-C it does what stops a call in this library."""

    def share(self, value: object) -> Any:
        """What to pass for a large value. The pools have only copies."""
        return value

    def destroy(self) -> None: ...


class Gpud(Peer):
    def __init__(self, folder: Path, start: Start = dict) -> None:
        import gpud

        self._learner = gpud.learner(Host, start, device="cpu")

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._learner.run(function, *arguments)

    def share(self, value: object) -> Any:
        import gpud

        return gpud.share(value)

    def destroy(self) -> None:
        self._learner.destroy()


@functools.cache
def _ray(folder: Path) -> Any:
    # How Ray advises ending what an actor has started. It overrides the deprecated subreaper.
    os.environ.setdefault("RAY_process_group_cleanup_enabled", "true")
    return sandbox.start_ray(folder, object_store_memory=2 << 30)


class Ray(Peer):
    """An actor in a local cluster. Ctrl-C is `ray.cancel`, which the loop polls for."""

    def __init__(self, folder: Path, start: Start = dict) -> None:
        self._ray = _ray(folder)
        self._actor = self._ray.remote(Host).remote(start)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        reference = self._actor.run.remote(function, *arguments)
        try:
            return self._ray.get(reference)
        except KeyboardInterrupt:
            self._ray.cancel(reference)
            raise

    def share(self, value: object) -> Any:
        return self._ray.put(value)

    def destroy(self) -> None:
        self._ray.kill(self._actor)


class Loky(Peer):
    """An executor with one process, and psutil installed. A running call cannot be cancelled."""

    def __init__(self, folder: Path, start: Start = dict) -> None:
        import loky

        self._pool = loky.ProcessPoolExecutor(max_workers=1, initializer=start)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        # A call that is running cannot be cancelled, but the terminal's Ctrl-C reaches it too.
        return self._pool.submit(function, *arguments).result()

    def destroy(self) -> None:
        self._pool.shutdown(kill_workers=True)


class Pebble(Peer):
    """A pool of one spawned process. Ctrl-C is `cancel()`, which replaces the process."""

    def __init__(self, folder: Path, start: Start = dict) -> None:
        import multiprocessing

        import pebble

        # A forked worker could not use CUDA after its client had.
        context: Any = multiprocessing.get_context("spawn")
        self._pool = pebble.ProcessPool(max_workers=1, initializer=start, context=context)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        future = self._pool.schedule(function, arguments)
        try:
            return future.result()
        except KeyboardInterrupt:
            future.cancel()
            raise

    def destroy(self) -> None:
        self._pool.stop()
        self._pool.join()


PEERS: dict[str, type[Peer]] = {"gpud": Gpud, "ray": Ray, "loky": Loky, "pebble": Pebble}
