"""A learner stays on its granted GPUs and under its limit, and its code can see that limit."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from unittest import mock

import gpud
import pytest
import torch
from gpud._client import binary

MIB = 1 << 20
#: Prints the UUID of each GPU that CUDA gives it.
LOOK = """
import ctypes, uuid
cuda, count, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
cuda.cuInit(0), cuda.cuDeviceGetCount(ctypes.byref(count))
for index in range(count.value):
    cuda.cuDeviceGetUuid(raw, index)
    print(f"GPU-{uuid.UUID(bytes=raw.raw)}")
"""
STRAY = f"import os; os.environ['CUDA_VISIBLE_DEVICES'] = '0'{LOOK}"


def take(mib, device="cuda"):
    return torch.empty(mib * MIB, dtype=torch.uint8, device=device)


@pytest.mark.parametrize(
    "stray",
    [
        lambda: os.environ.update(CUDA_VISIBLE_DEVICES="0"),
        lambda: os.putenv("CUDA_VISIBLE_DEVICES", "0,1"),
        lambda: os.environ.pop("CUDA_VISIBLE_DEVICES"),
        lambda: mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES="0")(int)(),
    ],
)
def test_a_worker_keeps_to_its_grant(stray, two_gpus, used_mib):
    before = used_mib(0), used_mib(1)
    with gpud.learner(lambda: [stray(), take(1)], device="cuda:1"):
        assert used_mib(0) - before[0] < 100 < used_mib(1) - before[1]


def test_a_worker_cannot_renumber_its_gpus(simulator):
    def reorder():
        os.environ["CUDA_DEVICE_ORDER"] = "FASTEST_FIRST"
        del os.environ["CUDA_DEVICE_ORDER"]
        os.unsetenv("CUDA_DEVICE_ORDER")
        return subprocess.check_output(["printenv", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"])

    assert gpud.isolated(reorder)().split() == [b"0", b"PCI_BUS_ID"]
    child = [sys.executable, "-c", "import os; print(os.environ['CUDA_DEVICE_ORDER'])"]
    for change in "--unset=CUDA_DEVICE_ORDER", "CUDA_DEVICE_ORDER=FASTEST_FIRST":
        assert gpud.isolated(subprocess.check_output)(["env", change, *child]) == b"PCI_BUS_ID\n"


def test_children_and_commands_keep_to_the_grant(two_gpus, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('their own')")
    inherited = os.environ.get("PYTHONPATH", "")
    folders = filter(None, [str(tmp_path), inherited])
    command, expected = [sys.executable, "-c", STRAY], f"{two_gpus[1]}\n"
    run = gpud.isolated(subprocess.check_output, device="cuda:1")
    assert run(command, text=True) == expected
    with gpud.learner(dict, device="cuda:1") as learn:
        monkeypatch.setenv("PYTHONPATH", "")
        assert gpud.apply(learn, lambda _: subprocess.check_output(command, text=True)) == expected
        monkeypatch.setenv("PYTHONPATH", inherited)
    launched = ["env", "CUDA_VISIBLE_DEVICES=0", sys.executable, "-c", LOOK]
    assert run(launched, text=True) == expected
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(folders))
    for device, gpus in ("cuda:1", expected), ("cpu", ""):
        cli = [binary.find_binary(), "run", "--device", device, *command]
        assert subprocess.check_output(cli, text=True) == "their own\n" + gpus


def test_a_wrong_ordinal_gets_a_hint(two_gpus):
    learn = gpud.learner(dict, device="cuda:1")
    with pytest.raises(RuntimeError, match=r"hint: .* machine's cuda:1, .* only cuda:0;"):
        gpud.apply(learn, lambda _: take(1, "cuda:1"))
    assert gpud.apply(learn, lambda _: take(1).is_cuda)
    with pytest.raises(RuntimeError, match="hint: this learner has no GPU"):
        gpud.isolated(take, device="cpu")(1)


def test_a_limit_caps_each_gpu_and_makes_no_context_on_an_unused_one(two_gpus, used_mib):
    before = used_mib(1)
    learn = gpud.learner(lambda: [take(1, "cuda:0")], device=["cuda:0", "cuda:1"], memory="2GiB")
    assert used_mib(1) - before < 100
    with pytest.raises(torch.OutOfMemoryError):
        gpud.apply(learn, lambda _: take(2048, "cuda:1").numel())
    assert gpud.apply(learn, lambda _: take(1024, "cuda:1").is_cuda)


def test_code_that_asks_sees_its_limit_and_can_take_what_is_free(used_mib):
    def fill(held):
        held.append(take((torch.cuda.mem_get_info()[0] - 2 * MIB) // MIB))
        return torch.cuda.mem_get_info()

    before = used_mib()
    learn = gpud.learner(list, memory="2GiB")
    free, total = gpud.apply(learn, fill)
    assert (free <= 4 * MIB, total) == (True, 2048 * MIB)
    assert 2048 - 40 <= used_mib() - before <= 2048
    # The program's own fraction can lower the cap, and cannot lift it.
    gpud.apply(learn, lambda _: torch.cuda.set_per_process_memory_fraction(1.0))
    with pytest.raises(torch.OutOfMemoryError):
        gpud.apply(learn, lambda _: take(64).numel())
    gpud.apply(learn, lambda held: (held.clear(), torch.cuda.empty_cache()))
    gpud.apply(learn, lambda _: torch.cuda.set_per_process_memory_fraction(0.001))
    with pytest.raises(torch.OutOfMemoryError):
        gpud.apply(learn, lambda _: take(512).numel())


@pytest.mark.parametrize(
    ("setting", "mib"), [(None, 2048 - 400 - 32), ("hide_pids", 2048 - 640 - 512)]
)
def test_the_cap_goes_by_the_measured_context_where_there_is_one(setting, mib, simulator):
    if setting:
        simulator.set(setting)
    learn = gpud.learner(dict, memory="2GiB")
    assert gpud.apply(learn, lambda _: take(mib).is_cuda)
    with pytest.raises(torch.OutOfMemoryError):
        gpud.apply(learn, lambda _: take(mib + 2).numel())


def test_a_context_that_grows_takes_from_the_cache_and_the_learner_lives(simulator, used_mib):
    def fill_the_cache_then_grow(_):
        take(1600)
        torch.ones(1, device="cuda").item()
        while torch.cuda.memory_reserved() > 1024 * MIB:
            time.sleep(0.01)
        return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()

    simulator.set("context_growth", 200 * MIB)
    learn = gpud.learner(dict, memory="2GiB")
    assert gpud.apply(learn, fill_the_cache_then_grow) == (2048 - 600 - 32) * MIB
    assert used_mib() < 2048


def test_a_context_that_grows_beside_tensors_that_fill_the_cap_costs_no_learner(simulator):
    def outlast_the_daemons_patience():
        """A learner that began later, and is over its limit with no cap, is ended."""
        cuda = ctypes.CDLL("libcuda.so.1")
        cuda.sim_take(1, ctypes.c_uint64(1100 * MIB))
        signal.pause()

    simulator.set("context_growth", 300 * MIB)
    learn = gpud.learner(lambda: [take(1500), torch.ones(1, device="cuda")], memory="2GiB")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(gpud.MemoryLimitExceeded):
        patch.setenv("CUDA_VISIBLE_DEVICES", "1")
        gpud.isolated(outlast_the_daemons_patience, memory="1GiB")()
    assert gpud.info(learn).used_bytes > 2048 * MIB
    with pytest.raises(torch.OutOfMemoryError):
        gpud.apply(learn, lambda _: take(64).numel())
