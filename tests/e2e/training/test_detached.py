"""Typed training that goes on without its client."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

from pathlib import Path

import gpud
import numpy as np
from support import PATIENCE, cli, status
from training import Terminal, api, daemon, digits, module_daemon, report, stubs

#: Its fortieth step waits at a gate.
GATED = """
import torch

class Gated(torch.nn.Linear):
    steps = 0

    def forward(self, x):
        self.steps += len(x) > 2
        if self.steps == 40:
            open({gate!r}).read()
        return super().forward(x.flatten(1))

def build():
    return Gated(8, 10)
"""


def test_grpc_detaches_follows_and_cancels(api, digits):
    pb, learner, data = api.pb, api.create("model.py"), api.put("train.npz")
    for _ in range(2):
        stream = api.train(learner, data, epochs=10**6, detach=True)
        stream.initial_metadata()
        stream.cancel()
    updates = api.stub.WaitWork(pb.WaitWorkRequest(learner=learner), timeout=PATIENCE)
    assert next(updates).learner.id == learner
    assert next(each.work for each in updates if each.work.training.step).submitted
    assert api.stub.CancelWork(pb.LearnerRequest(learner=learner)).work.title == "train"
    assert list(updates)[-1].result.cancelled
    assert "train was cancelled" in cli("wait", learner, check=False).stderr
    assert len(list(api.train(learner, data, steps=2, detach=True))) == 2

    api.train(learner, api.put("model.py"), detach=True).initial_metadata()
    with api.fails("INVALID_ARGUMENT", "model.py"):
        list(api.stub.WaitWork(pb.WaitWorkRequest(learner=learner)))


def test_detached_training_outlasts_its_client_its_data_and_the_daemon(daemon, fifo):
    np.savez("small.npz", x=np.eye(8, dtype="float32"), y=np.arange(8))
    Path("gated.py").write_text(GATED.format(gate=str(fifo)))
    data = ("--data", "small.npz", "--batch-size", 4)
    for name in ("net", "plain"):
        cli("create", name, "--model", "gated.py", "--seed", 0)
    refused = cli("train", "net", *data, "--inputs", "z", "--detach", check=False)
    assert refused.returncode == 1 and '"z"' in refused.stderr
    assert cli("train", "net", *data, "--epochs", 25, "--detach").stdout == "net\n"
    cli("train", "net", *data, "--epochs", 5, "--detach")
    assert status()["handles"] == []
    with Terminal("top", NO_COLOR="1") as top:
        top.expect(r"net +train for \d+s: step \d+/50, epoch \d+, loss")
        top.type("q")

    daemon.process.kill()
    daemon.process.wait(PATIENCE)
    daemon.start()
    fifo.write_text("")
    told = cli("wait", "net")
    assert told.stdout.startswith("trained 10 steps") and "to step 60" in told.stdout
    assert [line.split(":")[0] for line in told.stderr.splitlines()] == [
        f"epoch {n}" for n in range(1, 31)
    ]
    cli("train", "plain", *data, "--epochs", 30, "--detach")
    fifo.write_text("")
    assert report("wait", "net")["training"]["loss"] == gpud.wait("plain")["loss"]
