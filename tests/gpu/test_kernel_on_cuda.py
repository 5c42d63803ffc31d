"""The gpud kernel gives the whole GPU back, and the notebook goes on."""

from concurrent.futures import ThreadPoolExecutor

import gpud
import pytest

pytest.importorskip("ipykernel")
import front_end
from support import eventually, status

#: Makes a model of 64 MiB, trains it for a step, and leaves references to it lying about.
TRAIN = """
import gpud, torch
from torch import nn

def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    model(torch.ones(2, 4096, device="cuda")).sum().backward()
    optimizer.step()
    return optimizer

torch.manual_seed(0)
model = nn.Linear(4096, 4096).cuda()
strays = [model.weight, train(model)]
scores = [0.5]
model
"""


@pytest.fixture
def start_kernel(tmp_path):
    with front_end.starter(tmp_path) as start:
        yield start


def test_a_destroy_frees_the_context_and_the_next_cell_holds_no_gpu(start_kernel, used_mib):
    idle, kernel = used_mib(), start_kernel()
    kernel(TRAIN)
    assert kernel.run("train(model) / 0").error.startswith("TypeError")
    assert used_mib() > idle + 192
    assert " model.weight" in kernel("gpud.memory()")
    assert "freed" in kernel("gpud.destroy(model);")
    assert used_mib() == idle
    assert kernel("scores") == "[0.5]"
    for stray in ("model(1)", "strays[0] + 1", "Out[1].weight.sum()"):
        assert kernel.run(stray).error.startswith("LearnerDestroyed")
    assert (used_mib(), kernel.learner["state"]) == (idle, "ready")
    assert all(each["reserved_bytes"] == 0 for each in status()["devices"])


def test_the_receipt_names_what_is_kept_and_that_goes_on_exactly(start_kernel, used_mib):
    idle, kernel = used_mib(), start_kernel()
    kernel(TRAIN)
    kernel("backbone = nn.Linear(4096, 8).cuda(); net = nn.Sequential(backbone, nn.Linear(8, 2))")
    probe = "backbone.weight.sum().item(), model.weight.sum().item(), backbone.weight.device"
    before = kernel(probe)
    draw = kernel("state = torch.cuda.get_rng_state(); torch.rand(2, device='cuda').tolist()")
    receipt = kernel("torch.cuda.set_rng_state(state); gpud.destroy(net);")
    assert "backbone" in receipt and "model (" in receipt
    assert used_mib() == idle
    assert kernel(probe) == before
    assert kernel("torch.rand(2, device='cuda').tolist()") == draw
    kernel("torch.ones(1 << 22, device='cuda')")
    holders = kernel("[each.path for each in gpud.memory().holders]")
    assert "'_'" in holders and "exit" not in holders


def test_what_cannot_be_saved_waits_on_the_host_and_comes_back(start_kernel, used_mib, tmp_path):
    kernel = start_kernel()
    kernel(TRAIN)
    kernel("x = torch.ones(4096, device='cuda', requires_grad=True); loss = (x * x).sum()")
    full, pid = used_mib(), kernel.learner["pid"]
    refusal = kernel("gpud.park()")
    assert "`loss`" in refusal and "context" in refusal and "wait on the host" in refusal
    assert used_mib() <= full - 192
    assert kernel.ask("complete_request", code="los", cursor_pos=3)["matches"] == ["loss"]
    assert used_mib() <= full - 192
    assert kernel("loss.backward(); x.grad[0].item(), strays[0].is_cuda") == "(2.0, True)"
    assert kernel.learner["pid"] == pid
    # A parking that has waited for one cell begins just as the next is sent.
    wait = "while not os.path.exists('go'): time.sleep(0.01)"
    first = kernel.client.execute(f"import os, time; loss = (x * x).sum(); print('in')\n{wait}")
    behind = kernel.client.execute("loss.backward(); strays[0].is_cuda, strays[0].sum().is_cuda")
    kernel.printed(first, "in")
    with ThreadPoolExecutor() as pool:
        pool.submit(kernel.park)
        eventually(lambda: kernel.learner["state"] == "parking")
        (tmp_path / "go").touch()
    assert kernel.outcome(behind).text.endswith("(True, True)")
    assert "its snapshot holds" in kernel("gpud.park()")


def test_a_device_side_assert_costs_only_the_gpus_tensors(start_kernel, used_mib):
    idle, kernel = used_mib(), start_kernel()
    kernel(TRAIN)
    ruined = kernel.run("nn.Embedding(2, 2).cuda()(torch.tensor([5], device='cuda')).sum().item()")
    assert "device-side assert" in ruined.error
    assert "Lost with it" in ruined.text and "model" in ruined.text
    assert used_mib() == idle
    assert kernel("train(nn.Linear(4096, 2).cuda()); scores") == "[0.5]"
    assert "ruined" in kernel.run("model.weight.sum()").error


def test_waiting_for_a_gpu_shows_in_the_cell_and_can_be_interrupted(start_kernel):
    kernel = start_kernel("--memory", "60%")
    kernel("import torch; x = torch.ones(2, device='cuda')\n%gpud park")
    with gpud.learner(dict, memory="60%", name="neighbour"):
        cell = kernel.client.execute("x.sum().item()")
        kernel.printed(cell, "neighbour")
        kernel.manager.interrupt_kernel()
        assert kernel.outcome(cell).error.startswith("KeyboardInterrupt")
        # A notebook that has no tensor there does not wait.
        fresh = start_kernel("--memory", "60%")
        assert fresh("import torch; torch.cuda.is_available()") == "True"
        first_use = fresh.client.execute("torch.ones(1).cuda()")
        fresh.printed(first_use, "neighbour")
        fresh.manager.interrupt_kernel()
        assert fresh.outcome(first_use).error.startswith("KeyboardInterrupt")
        cell = kernel.client.execute("x.sum().item()")
        kernel.printed(cell, "neighbour")
    assert kernel.outcome(cell).text.endswith("2.0")
    assert kernel.run("import os; os._exit(1)").error.startswith("WorkerDied")
    kernel("%gpud recover")
    with gpud.learner(dict, memory="60%", name="neighbour"):
        cell = kernel.client.execute("x.sum().item()")
        kernel.printed(cell, "neighbour")
    assert kernel.outcome(cell).text.endswith("2.0")
