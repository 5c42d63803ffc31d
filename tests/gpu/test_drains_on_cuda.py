"""Weights that were on a GPU, read during a drain."""

import subprocess

import gpud
import pytest
import safetensors.torch
import torch
from gpud._client.binary import find_binary


def cli(*args):
    subprocess.run([find_binary(), *map(str, args)], check=True)


@pytest.fixture
def drain():
    yield lambda: cli("drain")
    cli("drain", "--cancel")


def test_a_parked_model_is_fetched_and_goes_back_to_its_gpu(gpu, drain):
    learn = gpud.learner(lambda: torch.nn.Linear(4, 2).cuda())
    weight = learn.state_dict()["weight"].cpu()
    gpud.park(learn)
    drain()
    assert torch.equal(gpud.fetch(learn).weight, weight)
    cli("drain", "--cancel")
    assert gpud.apply(learn, lambda model: model.weight.is_cuda)
    learn.destroy()


def test_a_parked_model_is_exported(gpu, drain, tmp_path):
    (tmp_path / "model.py").write_text("import torch\nbuild = lambda: torch.nn.Linear(4, 2)")
    cli("create", "drained", "--model", tmp_path / "model.py", "--device", "cuda")
    try:
        cli("export", "drained", "-o", tmp_path / "before")
        cli("park", "drained")
        drain()
        cli("export", "drained", "--optimizer-state", "-o", tmp_path / "after")
        before, after = (safetensors.torch.load_file(tmp_path / n) for n in ("before", "after"))
        assert all(torch.equal(before[name], after[name]) for name in ("weight", "bias"))
        assert gpud.info(gpud.attach("drained")).state == "parked"
    finally:
        cli("destroy", "drained")
