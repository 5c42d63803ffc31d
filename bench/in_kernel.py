"""Rows on the gpud kernel, beside a plain ipykernel."""

import contextlib
import importlib.util
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

import procs
from figures import Line, Skipped, at_least, at_most, timed, typical, within
from rig import Rig

_PLAIN = "plain ipykernel"
_PATIENCE_SECONDS = 120


class Kernel:
    def __init__(self, rig: Rig, name: str) -> None:
        from jupyter_client import KernelManager

        self.manager = KernelManager(kernel_name=name)
        own = {"IPYTHONDIR": str(rig.folder / name), "CUDA_VISIBLE_DEVICES": ""}
        here = str(Path(__file__).parent)
        self.manager.start_kernel(cwd=here, env=os.environ | own, stderr=subprocess.DEVNULL)
        self._client = self.manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(_PATIENCE_SECONDS)

    def run(self, code: str) -> str:
        """What the cell shows, once the kernel is idle."""
        shown = []
        reply = self._client.execute_interactive(
            code, timeout=_PATIENCE_SECONDS, output_hook=lambda each: shown.append(each["content"])
        )
        assert reply["content"]["status"] == "ok", reply["content"]
        return "".join(each.get("data", {}).get("text/plain", "") for each in shown)

    def restart_and_import(self) -> None:
        self.manager.restart_kernel()
        # Only for the reply, since a client misses what is published before it has reconnected.
        reply = self._client.execute("import torch", reply=True, timeout=_PATIENCE_SECONDS)
        assert reply["content"]["status"] == "ok", reply["content"]

    def close(self) -> None:
        self._client.stop_channels()
        self.manager.shutdown_kernel()


def kernel(rig: Rig) -> Iterator[Line]:
    """Both kernels, through `jupyter_client` and on `cpu`.

    It times a cell of 100 training steps; `pass`; `%gpud park` with its trial, and the next cell;
    and a restart, up to the reply to `import torch`. In place of the parking, the plain kernel
    clones the tensor twice. Only torch is imported.
    """
    if importlib.util.find_spec("ipykernel") is None:
        raise Skipped("ipykernel is not installed")
    rig.require_memory(5 * rig.nbytes)
    with (
        contextlib.closing(Kernel(rig, "gpud")) as ours,
        contextlib.closing(Kernel(rig, "python3")) as plain,
    ):
        kernels = {"gpud": ours, "base": plain}
        for line in (*_cells(rig, kernels), *_parking(rig, kernels), _restart(rig, kernels)):
            line.table = "Kernel"
            yield line


def _cells(rig: Rig, kernels: dict[str, Kernel]) -> Iterator[Line]:
    for each in kernels.values():
        each.run("import subjects; trainer = subjects.Trainer('cpu', 256); trainer.fit(20);")
    steps, repeats = rig.choose(100, 2), rig.choose(50, 5)

    def train(column: str) -> float:
        return float(steps / timed(kernels[column].run, f"trainer.fit({steps});")[0])

    samples = rig.compare(21, train, "gpud base")
    yield Line("Training within a cell", samples, [at_least(0.98)], _PLAIN, "steps/s")
    samples = rig.compare(15, lambda name: typical(repeats, kernels[name].run, "pass"), "gpud base")
    yield Line("Empty cell", samples, [within(1.25)], _PLAIN)


def _parking(rig: Rig, kernels: dict[str, Kernel]) -> Iterator[Line]:
    for each in kernels.values():
        each.run(f"ballast = subjects.ones({rig.nbytes})")

    def there_and_back(column: str) -> None:
        if column == "base":
            kernels[column].run("ballast = ballast.clone().clone()")
        else:
            assert "verified" in kernels[column].run("%gpud park")
            assert kernels[column].run("int(ballast[-1])") == "1"

    samples = rig.compare(5, lambda column: timed(there_and_back, column)[0], "gpud base")
    yield Line(f"Park and restore {rig.size}", samples, [within(2)], "one copy each way")
    front = kernels["gpud"].manager.provisioner.pid
    resident = {"gpud": [procs.mebibytes(front, "Rss")]}
    yield Line("The front, resident", resident, [at_most(25, "25 MiB")], unit="MiB")
    for each in kernels.values():
        each.run("del ballast")


def _restart(rig: Rig, kernels: dict[str, Kernel]) -> Line:
    samples = rig.compare(7, lambda name: timed(kernels[name].restart_and_import)[0], "gpud base")
    return Line("From a restart to the end of `import torch`", samples, [within(0.1)], _PLAIN)
