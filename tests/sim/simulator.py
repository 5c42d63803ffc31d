"""Builds a simulated NVIDIA machine in a folder, and gives its environment.

settings.txt lists the settings, and docs/testing.md says what the simulator can show.

Work on a stream finishes at once, and events are timed by the host's clock. Reading device memory
from the host crashes, and a forked child keeps its dead parent's memory in use. An operator with no
CPU kernel raises an error, except for the cells of LSTM and GRU. The tests in
tests/gpu/test_simulator.py that use no setting also run on real GPUs, to check these assumptions.
"""

import contextlib
import ctypes
import functools
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
GIB = 1 << 30
DRIVER, NVML, RUNTIME = "libcuda.so.1", "libnvidia-ml.so.1", "libcudart.so.13"
WARNINGS = "-Wall", "-Wextra", "-Werror", "-Wno-unused-parameter"


def _compile(library, *arguments):
    # Each library keeps to its own copy of machine.c, whose plain names others may export too.
    linking = f"-Wl,-Bsymbolic,-soname,{library.name},-rpath,$ORIGIN"
    command = ["cc", "-shared", "-fPIC", *WARNINGS, linking, "-o", library, *arguments]
    subprocess.run(command, cwd=HERE, check=True)


@functools.cache
def _driver_libraries():
    """Their contents, by name. They need neither torch nor CUDA's headers."""
    with tempfile.TemporaryDirectory() as folder:
        _compile(Path(folder, NVML), "nvml.c", "machine.c")
        _compile(Path(folder, DRIVER), "driver.c", "memory.c", "machine.c")
        return {each.name: each.read_bytes() for each in Path(folder).iterdir()}


def _compile_runtime(folder):
    site = Path(sysconfig.get_path("platlib"))
    real = site / "nvidia/cu13/lib" / RUNTIME
    if not real.exists():
        raise RuntimeError(f"the simulator needs torch's CUDA 13 wheel, and there is no {real}")
    # torch does not load unless every function exists. Those of runtime.c replace these.
    table = subprocess.check_output(["nm", "--dynamic", "--defined-only", real], text=True)
    names = [row.split()[2].split("@")[0] for row in table.splitlines() if " T " in row]
    rest, versions = folder / "not_supported.c", folder / "versions"
    rest.write_text("".join(f"__attribute__((weak)) int {n}() {{ return 801; }}\n" for n in names))
    versions.write_text(f"{RUNTIME} {{ global: *; }};")
    # Only Triton's wheel has the folder crt/, which the runtime's headers include.
    headers = site / "nvidia/cu13/include", site / "triton/backends/nvidia/include"
    flags = [*(f"-isystem{each}" for each in headers), f"-Wl,--version-script,{versions}"]
    _compile(folder / RUNTIME, *flags, "runtime.c", "machine.c", rest, folder / DRIVER)


def _in_front(variable, folder):
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


class Gpus:
    """Simulated GPUs with their driver and NVML. All their state is in `folder`."""

    def __init__(self, folder, count=4, total=16 * GIB):
        self.folder, self.libraries = folder, folder / "lib"
        self.libraries.mkdir(parents=True)
        for name, content in _driver_libraries().items():
            (self.libraries / name).write_bytes(content)
        self._settings = {}
        self.set("count", count)
        self.set("total", total)
        #: What a process needs in order to find them.
        self.env = {"CUDA_SIM": str(folder), "LD_LIBRARY_PATH": str(self.libraries)}

    def set(self, name, value=""):
        # A reader never sees half of a value.
        (self.folder / f"{name}.draft").write_text(str(value))
        (self.folder / f"{name}.draft").rename(self.folder / name)
        self._settings[name] = value

    def clear(self, name):
        (self.folder / name).unlink(missing_ok=True)
        self._settings.pop(name, None)

    @contextlib.contextmanager
    def restoring_settings(self):
        before = dict(self._settings)
        yield self
        for name in self._settings.keys() - before.keys():
            self.clear(name)
        for name, value in before.items():
            self.set(name, value)

    @staticmethod
    def uuid(index):
        return f"GPU-{index}0000000-5a5a-5a5a-5a5a-5a5a5a5a5a5a"


class TorchGpus(Gpus):
    """With the CUDA runtime and nvidia-smi too, so that this interpreter's torch runs on them."""

    def __init__(self, folder, count=2, total=4 * GIB):
        super().__init__(folder, count, total)
        _compile_runtime(self.libraries)
        (tool := folder / "bin/nvidia-smi").parent.mkdir()
        tool.write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{HERE}/nvidia_smi.py" "$@"\n')
        tool.chmod(0o755)
        self.env |= {
            "LD_LIBRARY_PATH": _in_front("LD_LIBRARY_PATH", self.libraries),
            "PATH": _in_front("PATH", tool.parent),
            "PYTHONPATH": _in_front("PYTHONPATH", HERE / "site"),
        }

    def enter(self):
        """Moves this process to the simulator for good, with all that it starts from now on."""
        if "torch" in sys.modules:
            raise RuntimeError("torch was imported before the simulator could be put under it")
        os.environ.update(self.env)
        # The loader read LD_LIBRARY_PATH when this process began, but finds a loaded library.
        for name in DRIVER, NVML:
            ctypes.CDLL(str(self.libraries / name))
        exec((hook := HERE / "site/sitecustomize.py").read_text(), {"__file__": str(hook)})
