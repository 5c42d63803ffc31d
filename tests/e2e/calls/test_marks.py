"""What a client does with a GPU's values, and with its grant. None of it needs a GPU."""

import copy
import io
import os
import pickle
import subprocess
import sys

import cloudpickle
import pytest
import torch
from gpud._adapters.torch.marks import gpu_of, mark
from torch import nn


def models():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2)).eval()
    marked = copy.deepcopy(plain)
    for each in (*marked.parameters(), *marked.buffers()):
        mark(each, "cuda:0")
    return plain, marked


def trained(model):
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.1, foreach=True)
    for _ in range(2):
        model(torch.ones(3, 4)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
    return model


def reloaded(model):
    torch.save(model.state_dict(), file := io.BytesIO())
    model.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return model


USES = {
    "train": trained,
    "reload": reloaded,
    "convert": lambda model: model.double().float().cpu(),
    "copy": copy.deepcopy,
    "trace": lambda model: torch.jit.trace(model, torch.ones(3, 4)),
    "script": lambda model: torch.jit.script(model),
    "export": lambda model: torch.export.export(model, (torch.ones(3, 4),)).module(),
    "compile": lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
    "quantize": lambda model: torch.ao.quantization.quantize_dynamic(model, {nn.Linear}),
    "functional": lambda model: torch.vmap(
        lambda x: torch.func.functional_call(model, dict(model.named_parameters()), x[None])[0]
    ),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("use", USES)
def test_a_model_from_a_gpu_does_what_a_plain_one_does(use):
    try:
        USES[use](models()[0])
    except (AttributeError, NotImplementedError):
        pytest.skip("this release of torch does not have it")
    plain, marked = (USES[use](model)(torch.ones(3, 4)) for model in models())
    assert torch.equal(plain, marked)


def test_a_mark_shows_in_no_text_and_no_file():
    plain, marked = (model(torch.ones(3, 4)).sum() for model in models())
    assert gpu_of(marked) == "cuda:0"
    assert (repr(marked), f"{marked} {marked:.2f}") == (repr(plain), f"{plain} {plain:.2f}")
    for dumps in pickle.dumps, cloudpickle.dumps:
        data = dumps([marked, type(marked), models()[1]])
        assert (b"gpud" in data, pickle.loads(data)[1]) == (False, torch.Tensor)


def test_a_model_that_is_moved_to_the_host_is_plain_again():
    model = trained(models()[1]).cpu()
    kinds = {(type(each), type(each.grad), *vars(each)) for each in model.parameters()}
    assert kinds == {(nn.Parameter, torch.Tensor)}


@pytest.mark.parametrize("setting", ["early_535", "count"])
def test_a_process_finds_its_own_figure_with_any_driver(setting, gpus):
    gpus.set(setting, 2)
    source = """if True:
        import ctypes
        from gpud._system import driver
        print(driver.has_context(), driver.ask_nvml(driver.Nvml.held_bytes, 60))
        cuda = ctypes.CDLL("libcuda.so.1")
        cuda.cuInit(0), cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 1)
        print(driver.has_context(), driver.ask_nvml(driver.Nvml.held_bytes, 60) >> 20)
    """
    env = os.environ | gpus.env
    out = subprocess.check_output([sys.executable, "-c", source], env=env, text=True)
    assert out == "False None\nTrue 400\n"


def test_a_client_with_hidden_gpus_trains_its_own_model_on_the_host(gpus):
    """Releases of torch differ in what they ask about CUDA, and this runs with any."""
    source = """if True:
        import gpud
        gpud.hide_gpus()
        import threading, torch
        from gpud._adapters.torch.marks import gpu_of
        model = torch.nn.Linear(4, 2).to("cuda" if torch.cuda.is_available() else "cpu")
        loader = torch.utils.data.DataLoader(torch.ones(3, 4), num_workers=1, pin_memory=True)
        for batch in loader:
            torch.compile(model, backend="aot_eager")(batch.cuda()).sum().backward()
            torch.optim.Adam(model.parameters()).step()
        with torch.random.fork_rng(), torch.device("cuda"):
            noise = torch.randn(2, generator=torch.Generator("cuda"))
        # A thread that has only just ended must not abort the exit.
        for _ in range(20):
            threading.Thread(target=lambda: torch.ones(1).cuda()).start()
        print(gpu_of(model.weight.grad), gpu_of(noise), torch.cuda.is_initialized())
    """
    env = os.environ | gpus.env
    out = subprocess.check_output([sys.executable, "-c", source], env=env, text=True)
    assert out == "cuda:0 cuda:0 False\n"
