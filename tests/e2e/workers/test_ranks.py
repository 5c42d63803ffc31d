"""The ranks of distributed training, beside learners."""

import os
import subprocess
import sys

import gpud
import pytest
from support import PATIENCE
from workloads import Box

SCRIPT = """
import gpud, lightning, os, torch

print("the script began", flush=True)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch):
        return -self.weight * batch.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def fit(model, **options):
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **quiet, **options)
    trainer.fit(model, torch.utils.data.DataLoader(torch.tensor([2.0, 4.0])))
    return model.weight.item()


def launch(model, **options):
    lightning.Fabric(accelerator="cpu", **options).launch()


learn = gpud.learner(Model)
for start in (fit, launch):
    try:
        gpud.apply(learn, start, devices=2)
    except gpud.InvalidRequest as error:
        print("refused:", error.hint)
print("forked:", gpud.apply(learn, fit, devices=2, strategy="ddp_fork"))
print("alone:", gpud.apply(gpud.learner(Model), fit, devices=1, strategy="ddp"))
"""


@pytest.mark.slow
def test_ranks_that_would_rerun_the_script_are_refused_and_forked_ones_work(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "train.py", "--fold", "a b"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    lines = done.stdout.splitlines()
    assert lines.count("the script began") == 1
    refusals = [line for line in lines if line.startswith("refused:")]
    assert len(refusals) == 2
    assert all("`gpud run --gpus 2 -- python train.py --fold 'a b'`" in each for each in refusals)
    # Two ranks take one step on the mean of their gradients, and one rank takes two steps.
    assert "forked: 3.0" in lines
    assert "alone: 6.0" in lines


def test_ranks_with_a_learner_each_number_the_gpus_alike(gpus):
    """As under torchrun, where rank 1 takes `cuda:1` of its own learner."""
    gpus.set("count", 2)
    gpus.serve()
    first = gpud.learner(Box, gpus=2)
    neighbour = gpud.learner(Box, device="cuda:0", memory="50%")
    second = gpud.learner(Box, gpus=2)
    orders = [gpud.apply(each, lambda _: os.environ["GPUD_GPUS"]) for each in (first, second)]
    assert orders == [f"{gpus.uuid(0)},{gpus.uuid(1)}"] * 2
    neighbour.destroy()
