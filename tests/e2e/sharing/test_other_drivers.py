"""Drivers that are slow to wake, keep pages, or are not NVIDIA's."""

import os
import subprocess
import sys
import threading

import gpud
import pytest
from support import GPUD, PATIENCE
from workloads import GIB, Box, take_gpu


def test_a_sweep_waits_for_a_driver_that_wakes_slowly(gpus):
    gpus.set("slow_init")
    gpus.serve()
    # Longer than a status waits for a driver that is awake.
    threading.Timer(6.5, gpus.clear, ["slow_init"]).start()
    with gpud.Executor() as executor:
        assert executor._threads._max_workers == 4


def test_a_sweep_is_refused_if_the_gpus_cannot_be_counted(gpus):
    gpus.set("init_error", 18)
    gpus.serve()
    with pytest.raises(gpud.DaemonError, match=r"cannot count the GPUs.*version mismatch"):
        gpud.Executor()
    with gpud.Executor(device="cpu") as executor:
        assert executor.submit(abs, -1).result() == 1


def test_pages_that_a_numa_node_keeps_are_unknown_and_hold_up_nothing(gpus):
    gpus.set("count", 1)
    gpus.set("numa")
    gpus.serve()
    assert gpud.learner(Box).destroy().verified
    learn = gpud.learner(Box, memory="12G")
    learn.run(take_gpu, 10 * GIB)
    with pytest.raises(gpud.NotAdmitted, match=r"has 4.0 GiB of 16.0 GiB spare"):
        gpud.learner(Box, memory="12G", queue_timeout=0)
    receipt = learn.destroy()
    assert (receipt.outcome, receipt.freed_bytes) == ("unknown", None)
    assert "NUMA node" in receipt.reason and receipt.seconds < 10
    device = gpud.status().devices[0]
    assert (device.used_bytes, device.reserved_bytes) == (10 * GIB, 0)
    assert gpud.learner(Box, memory="12G", exclusive=True, queue_timeout=0).echo(1) == 1


#: Runs a command with an empty /opt, and a /dev that has AMD's compute device.
WITH_AMD_GPU = """
mount -t tmpfs none /opt
for name in null zero urandom; do touch /opt/$name; mount --bind /dev/$name /opt/$name; done
touch /opt/kfd
mount --move /opt /dev
mount -t tmpfs none /opt
exec "$@"
"""
ASKING = """
import os, pathlib, subprocess, sys, gpud
def ask(**options):
    try:
        print(gpud.isolated(str, **options)("cpu"))
    except gpud.DaemonError as error:
        print("refused" if "AMD GPU" in str(error) else error)
def run(*flags):
    done = subprocess.run([sys.argv[1], "run", *flags, "echo", "cpu"], capture_output=True)
    print("refused" if b"AMD GPU" in done.stderr else done.stdout.decode())
ask(), run()
(library := pathlib.Path("site/torch/lib")).mkdir(parents=True)
(library / "../__init__.py").touch(), (library / "libtorch_hip.so").touch()
sys.path.insert(0, os.path.abspath("site"))
ask(), ask(device="cpu"), ask(gpus=0)
os.mkdir("/opt/rocm")
run(), run("--device", "cpu")
"""


def test_rocm_is_refused_unless_cpu_is_asked_for(on_demand, monkeypatch, tmp_path):
    if os.path.exists("/dev/nvidiactl") or "CUDA_SIM" in os.environ:
        pytest.skip("needs a machine without an NVIDIA GPU")
    if sys.prefix.startswith("/opt") or subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs a mount namespace, and a Python outside /opt")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    command = ["unshare", "--mount", "sh", "-ec", WITH_AMD_GPU, "-", sys.executable, "-c", ASKING]
    done = subprocess.run(
        [*command, GPUD], cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE
    )
    expected = ["cpu", "cpu", "refused", "cpu", "cpu", "refused", "cpu"]
    assert done.stdout.split() == expected, done.stderr
