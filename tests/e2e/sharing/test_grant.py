"""What a worker is told of its GPUs and its limit, and how that limit is held."""

import os

import gpud
import pytest
from support import GPUD, cli
from workloads import GIB, MIB, Box, own_gpu, take_gpu

NAMES = "CUDA_VISIBLE_DEVICES", "GPUD_GRANT", "GPUD_GPUS"


def told(learn):
    return learn.run(lambda: [os.environ[name] for name in NAMES])


def test_a_worker_is_told_its_own_grant_and_never_anothers(gpus, monkeypatch, tmp_path):
    gpus.serve()
    (tmp_path / "picks_a_gpu.py").write_text("import os; os.environ['CUDA_VISIBLE_DEVICES'] = '3'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("GPUD_PRELOAD", "picks_a_gpu")
    monkeypatch.setenv("GPUD_GRANT", "3")
    first, second = gpud.learner(Box, device=1), gpud.learner(Box, device=[2, 0])
    assert gpud.info(second).cold_reason is None
    monkeypatch.setenv("GPUD_GRANT", "2")
    assert told(first) == ["1", "1", gpus.uuid(1)]
    assert told(second) == ["2,0", "2,0", f"{gpus.uuid(2)},{gpus.uuid(0)}"]
    gpud.move(first, "cuda:0")
    assert told(first) == ["0", "0", gpus.uuid(0)]
    assert told(gpud.learner(Box, device="cpu")) == [""] * 3
    done = cli("run", "--device", "cuda:1", "--", "printenv", *NAMES)
    assert done.stdout.split() == ["1", "1", gpus.uuid(1)]


@pytest.mark.parametrize(
    ("setting", "variables", "is_number"),
    [
        ("none", {"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}, True),
        ("mixed", {}, False),
        ("mixed", {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}, True),
        ("mig", {}, False),
        ("lost-0", {}, False),
        ("none", {"CUDA_MPS_PIPE_DIRECTORY": "/nonexistent"}, False),
    ],
)
def test_a_grant_is_in_numbers_only_where_they_are_unambiguous(
    gpus, monkeypatch, setting, variables, is_number
):
    gpus.set(setting)
    gpus.serve()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    learn = gpud.learner(Box, device=1)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    assert told(learn)[:2] == ["1" if is_number else gpus.uuid(1)] * 2
    assert learn.run(own_gpu) == 1
    assert learn.run(os.getenv, "CUDA_DEVICE_ORDER") == ("PCI_BUS_ID" if is_number else None)


def test_other_libraries_are_told_of_a_limit(gpus, monkeypatch):
    def settings(*words):
        lines = cli("run", *words, "env").stdout.splitlines()
        return dict(each.split("=") for each in lines if each.startswith(("XLA_", "TF_F", "CUPY_")))

    gpus.serve()
    expected = {
        "CUPY_GPU_MEMORY_LIMIT": str(4 * GIB),
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.250000",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    assert settings("--memory", "5G") == expected
    assert expected.items() <= gpud.isolated(lambda: dict(os.environ), memory="5G")().items()
    assert settings() == settings("--memory", "1G", "--device", "cpu") == {}
    # A learner's own learners go by their own limits.
    outer = "--memory", "2G", "--", GPUD, "run"
    assert (settings(*outer), settings(*outer, "--memory", "5G")) == ({}, expected)

    own = {"XLA_CLIENT_MEM_FRACTION": "0.1", "CUPY_GPU_MEMORY_LIMIT": "10%"}
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    del expected["XLA_PYTHON_CLIENT_MEM_FRACTION"]
    assert settings("--memory", "5G") == expected | own


def test_a_small_excess_ends_a_learner_only_if_it_lasts(gpus, watch):
    gpus.serve()
    events = watch()
    brief, lasting, large = (gpud.learner(Box, memory="1G") for _ in range(3))
    ids = [gpud.info(each).id for each in (large, lasting)]
    held = brief.run(take_gpu, GIB + 400 * MIB)
    lasting.run(take_gpu, GIB + 400 * MIB)
    large.run(take_gpu, GIB + 600 * MIB)
    # The reading that ends this one shows the other two over their limits too.
    assert events.learner("ended")["id"] == ids[0]
    brief.run(os.close, held)
    assert events.learner("ended")["id"] == ids[1]
    with pytest.raises(gpud.MemoryLimitExceeded, match=r"1.4 GiB.*limit is 1.0 GiB"):
        lasting.echo(1)
    assert brief.echo(1) == 1
