"""A typed learner has checkpoints and recovery through the CLI and gRPC."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from support import ROOT, cli, eventually
from training import api, daemon, digits, losses, module_daemon, report, stubs, train


def test_a_restored_learner_trains_as_the_original_does(api, digits):
    step = "--data", "train.npz", "--steps", 3
    cli("create", "net", "--model", "model.py", "--seed", 1)
    losses("net", *step)
    assert "wrote" in cli("checkpoint", "net", "again.gpud").stdout
    Path("model.py").unlink()
    assert "again" in cli("restore", "again.gpud").stdout
    assert losses("again", *step) == losses("net", *step)
    assert "--replace" in cli("restore", "again.gpud", check=False).stderr
    refusal = cli("restore", "train.npz", "--name", "net", "--replace", check=False).stderr
    assert "is not a checkpoint" in refusal and len(losses("net", *step)) == 3
    with api.fails("INVALID_ARGUMENT", "not the absolute path"):
        api.stub.CheckpointLearner(api.pb.CheckpointRequest(learner="net", path="file"))


def test_a_long_run_takes_snapshots_between_its_steps(api, digits):
    def learner():
        return api.stub.GetLearner(api.pb.LearnerRequest(learner="net"))

    cli("create", "net", "--model", "model.py", "--seed", 1, "--recover", 0)
    built, data = learner().recovery.snapshot_time, api.put("train.npz")
    run, seen = api.train("net", data, epochs=1 << 20), {}
    with api.fails("ABORTED", "back at its last snapshot"):
        for progress in run:
            seen[progress.step] = progress.loss
            if built and progress.step % 50 == 0 and learner().recovery.snapshot_time > built:
                # Some steps on, so that there is one to compare.
                built, last = None, progress.step + 100
            if not built and progress.step == last:
                os.kill(learner().pid, signal.SIGKILL)
    (first,) = api.train("net", data, steps=1)
    assert first.step > 1 and first.loss == seen.get(first.step, first.loss)

    os.kill(learner().pid, signal.SIGKILL)
    eventually(lambda: learner().recovery.crashes == 2)
    assert "the learner crashed" in cli("export", "net", "-o", "weights", check=False).stderr
    assert train("net", "--data", "train.npz", "--steps", 1)[0]["step"] == first.step + 1


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_rust_example_goes_on_from_its_checkpoint(digits):
    build = "cargo", "build", "--locked", "--workspace", "--example", "train_more"
    lines = subprocess.check_output([*build, "--message-format=json"], cwd=ROOT, text=True)
    built = (json.loads(line).get("executable") for line in lines.splitlines())
    command = next(filter(None, built)), "model.py", "train.npz", "run.gpud"
    first = float(subprocess.check_output(command).split()[1])
    Path("model.py").unlink()
    assert float(subprocess.check_output(command).split()[1]) < 0.8 * first
