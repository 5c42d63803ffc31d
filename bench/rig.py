"""The three contestants behind one interface, and the rule by which they take turns."""

import argparse
import compileall
import contextlib
import functools
import importlib.metadata
import multiprocessing.forkserver
import os
import platform
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import procs
import sandbox
from figures import Samples, Skipped
from procs import GIB, MIB

#: What a gpud fork server preloads, so that the floor is a fork server at its best.
_PRELOAD = ["numpy.random", "torch", "torch._dynamo", "torch.profiler._cupti_monitor"]


class Worker:
    """A `subjects.Small` in a process of its own."""

    #: Calls a method by name, and returns its result.
    call: Callable[..., Any]
    #: Returns once the process has been told to end, and for all but Ray once it has.
    kill: Callable[[], object]


class GpudWorker(Worker):
    def __init__(self) -> None:
        import gpud
        import subjects

        self.proxy = proxy = gpud.learner(subjects.Small, device="cpu")
        self.call = lambda name, *arguments: getattr(proxy, name)(*arguments)
        self.kill = proxy.destroy


class RayWorker(Worker):
    def __init__(self, ray: Any) -> None:
        import subjects

        actor = _actor_class(ray, subjects.Small).remote()
        self.call = lambda name, *arguments: ray.get(getattr(actor, name).remote(*arguments))
        self.kill = lambda: ray.kill(actor)


@functools.cache
def _actor_class(ray: Any, cls: type) -> Any:
    return ray.remote(cls)


class BareWorker(Worker):
    def __init__(self) -> None:
        import subjects

        context = multiprocessing.get_context("forkserver")
        (pipe, far_pipe), (self.descriptors, far_socket) = context.Pipe(), socket.socketpair()
        process = context.Process(target=subjects.serve, args=(far_pipe, far_socket), daemon=True)
        with far_pipe, far_socket:
            process.start()
        self.call = lambda *message: (pipe.send(message), pipe.recv())[1]
        self.kill = lambda: (process.kill(), process.join())


class Rig(contextlib.ExitStack):
    def __init__(self, folder: Path, arguments: argparse.Namespace, has_ray: bool) -> None:
        super().__init__()
        self.folder, self.has_ray = folder, has_ray
        self.quick: bool = arguments.quick
        self.gpu: str = arguments.gpu
        #: The size of a large value.
        self.nbytes, self.size = self.choose((GIB, "1 GiB"), (8 * MIB, "8 MiB"))
        self._began, self._load = time.monotonic(), os.getloadavg()[0]
        # As Ray does for its workers. Threads that spin for work would slow the next contestant.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        # A server's imports would run beside the first rows.
        os.environ["GPUD_WARM"] = "off"
        import gpud

        # Where Python may not write bytecode, each new process would compile these again.
        for sources in (Path(__file__).parent, Path(gpud.__file__).parent):
            compileall.compile_dir(sources, quiet=2)
        multiprocessing.forkserver.set_forkserver_preload(_PRELOAD)

    def choose(self, full: Any, quick: Any) -> Any:
        return quick if self.quick else full

    @functools.cached_property
    def ray(self) -> Any:
        # Room for three large values that are held, and one more that comes and goes.
        ray = sandbox.start_ray(self.folder, object_store_memory=4 * self.nbytes + 200 * MIB)
        self.callback(ray.shutdown)
        return ray

    def start(self, column: str) -> Worker:
        """A new worker that has answered a call."""
        kinds = {"gpud": GpudWorker, "ray": lambda: RayWorker(self.ray), "base": BareWorker}
        worker: Worker = kinds[column]()
        worker.call("empty")
        return worker

    @contextlib.contextmanager
    def workers(self, *columns: str) -> Iterator[dict[str, Any]]:
        """One for each column. The floor's fork server imports while gpud's does."""
        if "base" in columns:
            multiprocessing.forkserver.ensure_running()
        with contextlib.ExitStack() as stack:
            found = {name: self.start(name) for name in columns if name != "ray" or self.has_ray}
            for worker in found.values():
                stack.callback(worker.kill)
            yield found

    def compare(
        self, runs: int, sample: Callable[[str], float], columns: str, ray_runs: int = 1 << 30
    ) -> dict[str, Samples]:
        """Samples the columns in turn, so that a change in the machine's speed affects them all."""
        names = [name for name in columns.split() if name != "ray" or self.has_ray]
        samples: dict[str, Samples] = {name: [] for name in names}
        for run in range(self.choose(runs, 2)):
            for name in names[:: -1 if run % 2 else 1]:
                if name != "ray" or run < self.choose(ray_runs, 1):
                    self.rest()
                    samples[name].append(sample(name))
                    if name == "ray":
                        # It starts a spare process in the background for each that it hands out.
                        self.rest(2)
        return samples

    def rest(self, most_seconds: float = 0.3) -> None:
        procs.wait_until_quiet(self.choose(most_seconds, 0))

    def require_memory(self, nbytes: int) -> None:
        if (free := procs.machine_memory()["MemAvailable"]) < nbytes + GIB // 2:
            raise Skipped(f"it needs {nbytes / GIB:.1f} GiB, and {free / GIB:.1f} GiB is free")

    def describe(self) -> dict[str, str]:
        import gpud

        cpuinfo = Path("/proc/cpuinfo").read_text().splitlines()
        models = (line.partition(": ")[2] for line in cpuinfo if line.startswith("model name"))
        gpus = [each.model for each in gpud.status().devices if each.id != "cpu"]
        packages = ["torch", *["ray"] * self.has_ray]
        versions = [f"{name} {importlib.metadata.version(name)}" for name in packages]
        return {
            "cpu": f"{len(os.sched_getaffinity(0))} cores of {next(models, platform.machine())}",
            "memory": f"{procs.machine_memory()['MemTotal'] / GIB:.0f} GiB",
            "gpu": ", ".join(gpus) or "no GPU",
            "system": f"Linux {platform.release()}, Python {platform.python_version()}",
            "versions": ", ".join([f"gpud {gpud.__version__}", *versions]),
            "run": f"{self.choose('a full', 'a quick')} run of {time.monotonic() - self._began:.0f}"
            f" s, begun at a load of {self._load:.1f}",
        }
