"""A notebook goes on from a checkpoint, and from its snapshot after a crash."""

import os
import signal

import gpud
import pytest
from support import cli, wait_for_exit


def test_a_checkpoint_brings_a_notebook_to_another_kernel(no_torch, start_kernel, tmp_path):
    first, second = start_kernel(), start_kernel()
    first(
        "import random\nrandom.seed(1)\ndef double(): return 2 * x\nx = 4\nit = (n for n in [1, 2])"
    )
    first("next(it)")
    assert "it cannot be saved" in first.run("%gpud checkpoint book").error
    assert "It lacks: it." in first("%gpud checkpoint book --force\nx += 1")
    expected = first("double(), random.random(), next(it)").removesuffix(", 2)")
    with pytest.raises(gpud.InvalidRequest, match="checkpoint of a notebook"):
        gpud.restore(tmp_path / "book")

    second("y = 1")
    assert "cannot read" in second.run("%gpud restore missing").error
    # Only a worker reads so far.
    second("pad = __import__('os').urandom(5 << 20)")
    cli("checkpoint", second.learner["id"], tmp_path / "bad")
    with open(tmp_path / "bad", "r+b") as bad:
        os.pwrite(bad.fileno(), b"damage", 5 << 20)
    assert "is damaged" in second.run("%gpud restore bad").error
    assert second("y") == "1"
    assert "has the variables of" in second("%gpud restore book")
    assert second("double(), random.random(), 'y' in dir()") == f"{expected}, False)"
    second.park()
    assert second("In[2]") == "'next(it)'"


def test_after_a_crash_the_notebook_is_back_at_its_last_cell(no_torch, start_kernel):
    kernel = start_kernel("--recover", "0")
    kernel("import os\nx = 1")
    error = kernel.run("x = 2\nos.abort()").error
    assert "WorkerDied" in error and "SIGABRT" in error and "were after [1]" in error
    outcome = kernel.run("x += 10\nx")
    assert (outcome.text, outcome.content["execution_count"]) == ("11", 3)
    assert kernel("In[2:4]") == r"['', 'x += 10\nx']"
    assert "come back from a crash without it" in kernel("next(it := (n for n in [1, 2]));")
    os.kill(pid := kernel.learner["pid"], signal.SIGKILL)
    wait_for_exit(pid)
    assert "old and lacks it" in kernel.run("x = 0").error
    assert kernel("x") == "11"


def test_a_restored_notebook_is_back_at_its_checkpoint_after_a_crash(no_torch, start_kernel):
    kernel = start_kernel("--recover", "1h")
    kernel("import os\nx = 1\n%gpud checkpoint book")
    assert "has the variables of" in kernel("x = 2\n%gpud restore book")
    assert "WorkerDied" in kernel.run("x = 3\nos.abort()").error
    assert kernel("x") == "1"
