"""Learners that claim their GPU when they first use it, on four simulated GPUs of 16 GiB."""

import os
import signal
import sys

import gpud
import pytest
from demands import unclaimed
from gpud._worker.claim import claim
from support import cli, eventually
from workloads import GIB, Box, own_gpu, take_gpu


def reserved():
    return [each.reserved_bytes // GIB for each in gpud.status().devices[:2]]


@pytest.fixture
def daemon(gpus, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    return gpus.serve()


def test_it_holds_nothing_until_it_claims_and_then_takes_the_gpu_with_room(daemon):
    def claim_and_look():
        claim()
        return own_gpu(), os.environ["GPUD_MEMORY_LIMIT"], "GPUD_CLAIM" in os.environ

    with pytest.raises(gpud.NotAdmitted, match="can never fit"):
        unclaimed(Box, memory="17G")
    with pytest.raises(gpud.InvalidRequest, match="exclusive"):
        unclaimed(Box, exclusive=True)
    book = unclaimed(Box, memory="12G")
    assert (book.run(own_gpu), gpud.info(book).devices, reserved()) == (0, [], [0, 0])
    assert "on demand" in cli("status").stdout
    alone = gpud.learner(Box, exclusive=True, device="cuda:0", queue_timeout=0)

    assert book.run(claim_and_look) == (1, str(12 * GIB), False)
    assert (gpud.info(book).devices, reserved()) == (["cuda:1"], [0, 12])
    book.run(take_gpu, 2 * GIB)
    (line,) = gpud.park(book).devices
    assert (line.device, line.outcome, line.freed_bytes) == ("cuda:1", "verified", 2 * GIB)

    alone.destroy()
    assert (book.run(own_gpu), reserved()) == (0, [0, 0])
    (line,) = book.destroy().devices
    assert (line.device, line.outcome) == ("cpu", "verified")


def test_a_claim_waits_in_its_call_and_can_be_interrupted(daemon, background, capfd):
    def claim_or_say():
        try:
            claim()
        except KeyboardInterrupt:
            return "interrupted"

    holder = gpud.learner(Box, memory="12G", device="cuda:0")
    book = unclaimed(Box, memory="12G", device="cuda:0")
    book.run(signal.signal, signal.SIGUSR1, signal.default_int_handler)
    call = background(book.run, claim_or_say)
    eventually(lambda: "gpud: waiting, number 1 in the queue" in capfd.readouterr().err)
    os.kill(gpud.info(book).pid, signal.SIGUSR1)
    assert (call.result(), gpud.info(book).wait) == ("interrupted", None)

    call = background(book.run, claim)
    eventually(lambda: gpud.info(book).wait)
    daemon.process.kill()
    daemon.process.wait()
    daemon.start()
    eventually(lambda: gpud.info(book).wait)
    holder.destroy()
    call.result()
    daemon.process.kill()
    daemon.process.wait()
    daemon.start()
    assert (gpud.info(book).devices, reserved()) == (["cuda:0"], [12, 0])


def test_other_libraries_and_children_claim_or_are_seen(daemon, tmp_path, monkeypatch):
    def run_child():
        import subprocess

        command = [sys.executable, "-c", "import cupy"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr

    def look_and_import():
        import importlib.util

        assert importlib.util.find_spec("cupy")
        return importlib.import_module("cupy").WAS_CLAIMED

    (tmp_path / "cupy.py").write_text("import os; WAS_CLAIMED = 'GPUD_CLAIM' not in os.environ")
    monkeypatch.syspath_prepend(tmp_path)
    holder = gpud.learner(Box, memory="12G", device="cuda:0")
    book = unclaimed(Box, memory="12G", device="cuda:0", queue_timeout="50ms")
    with pytest.raises(gpud.NotAdmitted, match="cannot claim a GPU: there was no room within 50ms"):
        book.run(look_and_import)
    assert "NotAdmitted" in book.run(run_child)
    holder.destroy()
    assert (book.run(run_child), reserved()) == ("", [12, 0])
    assert book.run(look_and_import)

    silent = unclaimed(Box, memory="4G")
    silent.run(take_gpu, GIB)
    eventually(lambda: reserved() == [12, 4])
    assert silent.destroy().freed_bytes == GIB
