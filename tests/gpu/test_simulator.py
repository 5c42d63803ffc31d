"""The simulator itself. The tests that take no `simulator` hold it to what a real GPU does."""

import copy
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import cloudpickle
import gpud
import pytest
import torch
from torch import nn

cloudpickle.register_pickle_by_value(sys.modules[__name__])

MIB = 1 << 20
#: Prints cuInit's code, and the first 8 digits of each visible GPU's UUID.
VISIBLE = """
import ctypes, json
driver, count, uuid = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
code = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
names = [driver.cuDeviceGetUuid(uuid, n) or uuid.raw[:4].hex() for n in range(count.value)]
print(json.dumps(code or names))
"""
#: Makes a context, prints the code, and keeps the context until its input ends.
CONTEXT = """
import ctypes, sys
driver = ctypes.CDLL("libcuda.so.1")
code = driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0)
print(code, flush=True)
sys.stdin.read()
"""
NO_DEVICE, UNAVAILABLE = 100, 46


def visible(names, **variables):
    env = os.environ | {"CUDA_VISIBLE_DEVICES": names} | variables
    return json.loads(subprocess.check_output([sys.executable, "-c", VISIBLE], env=env))


class Holder(subprocess.Popen):
    def __init__(self):
        command = [sys.executable, "-c", CONTEXT]
        super().__init__(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.code = int(self.stdout.readline())


def test_devices_are_refused_and_accepted_as_cuda_kernels_do():
    @gpud.isolated
    def check():
        there, here, indices = torch.ones(3, device="cuda"), torch.ones(3), torch.tensor([0, 1])
        for mistake in (
            lambda: there + here,
            lambda: here[indices.cuda()],
            lambda: there.index_select(0, indices),
            lambda: there.index_put_((indices,), here[:2]),
            lambda: torch.tensor(0.0).add_(there.sum()),
            lambda: nn.Embedding(2, 2).cuda()(indices),
        ):
            with pytest.raises(RuntimeError, match="same device"):
                mistake()
        there[indices] = 2.0
        assert (there[indices] * torch.tensor(3.0)).tolist() == [6, 6]
        assert torch.tensor([1 + 2j]).cuda().conj().cpu().tolist() == [1 - 2j]

    check()


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_net_gives_the_hosts_results(kind):
    def results(model, inputs):
        outputs = model(nn.utils.rnn.pack_padded_sequence(inputs, torch.tensor([5, 3])))[0].data
        outputs.sum().backward()
        return [each.detach().cpu() for each in (outputs, model.weight_hh_l0.grad)]

    @gpud.isolated(seed=0)
    def check():
        model, inputs = kind(4, 3), torch.randn(5, 2, 4)
        there = results(copy.deepcopy(model).cuda(), inputs.cuda())
        torch.testing.assert_close(there, results(model, inputs), atol=5e-3, rtol=5e-3)

    check()


def test_streams_events_pinned_memory_and_the_contexts_state():
    @gpud.isolated
    def check():
        torch.cuda.init()
        assert not torch._C._cuda_hasPrimaryContext(0)
        streams = torch.cuda.Stream(priority=-1), torch.cuda.Stream(), torch.cuda.default_stream()
        assert [each.priority for each in streams] == [-1, 0, 0]
        assert torch._C._cuda_hasPrimaryContext(0)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        start.synchronize()
        time.sleep(0.02)
        end.record()
        end.synchronize()
        assert 19 < start.elapsed_time(end) < 20_000
        assert torch.ones(2).pin_memory().is_pinned()
        assert not torch.ones(2).is_pinned()

    check()


def test_visible_devices_are_named_by_uuid_up_to_the_first_wrong_name(two_gpus):
    (first, second), short = two_gpus, [each[4:12] for each in two_gpus]
    assert visible(f"{second},{first}") == short[::-1]
    assert visible(second[:12]) == short[1:]
    assert visible(f"{first},GPU-none,{second}") == short[:1]
    assert visible("") == visible("-1,0") == visible("99") == NO_DEVICE


def test_numbers_follow_the_bus_only_on_like_cards_or_when_asked(simulator):
    first, second = (simulator.uuid(index)[4:12] for index in range(2))
    assert visible("1,0") == [second, first]
    simulator.set("mixed")
    assert visible("0") == [second]
    assert visible("0", CUDA_DEVICE_ORDER="PCI_BUS_ID") == [first]


def test_a_compute_mode_is_enforced_when_a_context_is_made(simulator):
    simulator.set("mode-0", 3)
    with Holder() as first, Holder() as second:
        assert (first.code, second.code) == (0, UNAVAILABLE)
        simulator.set("mps")
        with Holder() as third:
            assert third.code == 0
    simulator.set("mode-0", 2)
    with Holder() as prohibited:
        assert prohibited.code == UNAVAILABLE


@pytest.mark.parametrize("setting", ["late", "numa"])
def test_memory_can_outlast_its_process(simulator, used_mib, setting):
    simulator.set("display", 300 * MIB)
    simulator.set(setting)
    with Holder():
        assert used_mib() == 700
    assert used_mib() == 700
    simulator.clear(setting)
    assert (used_mib(0), used_mib(1)) == (300, 0)


def test_a_context_can_grow_with_its_first_kernel(simulator, used_mib):
    simulator.set("context_growth", 100 * MIB)
    with gpud.learner(lambda: [torch.empty(1, device="cuda")]) as learn:
        before = used_mib()
        for _ in range(2):
            gpud.apply(learn, lambda it: len(it[0].zero_()))
            assert used_mib() == before + 100


def test_the_wrapper_runs_a_command_on_a_machine_of_its_own(simulator):
    wrapper = sys.executable, Path(__file__).parents[1] / "sim", "--set", "count=3"
    script = '"$0" -m gpud doctor && exit 7'
    command = [*wrapper, "sh", "-c", script, sys.executable]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 7
    assert " on cuda:0 in " in done.stdout
    assert done.stderr.endswith("MiB in use on each simulated GPU: 0, 0, 0\n")
