"""What would crash or give a wrong result through a proxy raises, and its hint works."""

import gpud
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx


def test_native_code_gets_no_address_and_no_storage_from_a_parameters_proxy():
    weight, local = gpud.learner(nn.Linear, 2, 2).weight, nn.Linear(2, 2)
    for read in (
        lambda: weight.data_ptr(),
        lambda: weight.untyped_storage().data_ptr(),
        lambda: torch.Tensor.data_ptr(weight),
        lambda: torch.Tensor(weight),
    ):
        with pytest.raises(gpud.TransferError, match=r"detach\(\)"):
            read()
    with pytest.raises(RuntimeError):
        torch.utils.dlpack.to_dlpack(weight)
    with pytest.raises(RuntimeError, match="incompatible"):
        local.weight.data = weight
    assert local.weight.shape == (2, 2)
    local.weight.data = weight.detach()
    assert local.weight.tolist() == weight.tolist()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_tangents_and_traces_do_not_cross():
    model, x = gpud.learner(nn.Tanh), torch.ones(2)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        with pytest.raises(gpud.TransferError, match=r"torch\.func\.jvp"):
            model(dual)
        assert model(dual.detach()).equal(x.tanh())
    assert gpud.apply(model, torch.func.jvp, (x,), (x,))[1].allclose(1 - x.tanh() ** 2)
    with pytest.raises(gpud.TransferError, match=r"torch\.jit\.trace, x"):
        torch.jit.trace(lambda x: model(x) + 0, x)
    assert gpud.apply(model, torch.jit.trace, x)(x * 2).equal((x * 2).tanh())
    for pre_dispatch in (False, True):
        with pytest.raises(gpud.TransferError, match="make_fx cannot follow"):
            make_fx(lambda x: model(x) + 0, pre_dispatch=pre_dispatch)(x)
    assert gpud.apply(model, lambda model: make_fx(model)(x))(x * 2).equal((x * 2).tanh())


@pytest.mark.filterwarnings("ignore")
def test_nor_do_they_cross_with_a_tensor_that_the_learner_holds():
    learn, x = gpud.learner(dict), torch.ones(2)
    learn["batch"] = batch = [x]
    for passed in x, batch, x[1:]:
        with pytest.raises(gpud.TransferError, match=r"torch\.jit\.trace, x"):
            torch.jit.trace(lambda _: learn.get("other", passed)[0] + 0, x)  # noqa: B023
    with forward_ad.dual_level(), pytest.raises(gpud.TransferError, match=r"torch\.func\.jvp"):
        learn.get("other", forward_ad.make_dual(x, x))


def test_grad_leaves_out_no_path_through_a_tensor_that_the_learner_kept():
    learn = gpud.learner(dict)
    x, unrelated = (torch.ones(2, requires_grad=True) for _ in range(2))
    middle = x * 2
    learn["kept"] = middle * 3
    learn["later"] = torch.ones(2, requires_grad=True)
    y = gpud.apply(learn, lambda held: held["kept"] * held["later"])
    for source in (x, middle):
        with pytest.raises(gpud.Error, match="gradients do not flow"):
            torch.autograd.grad((y + middle).sum(), source)
        with pytest.raises(gpud.Error, match="gradients do not flow"):
            (y + middle).sum().backward(inputs=[source])
    assert torch.autograd.grad((y.detach() + middle).sum(), x)[0].tolist() == [2, 2]
    for source, expected in ((unrelated, y), (y, unrelated)):
        assert torch.autograd.grad((y * unrelated).sum(), source)[0].equal(expected)
    learn["kept"] = learn["later"] = None
    gpud.apply(learn, lambda _, y: None, y)
    learn.purge()
    assert len(learn) == 2


def test_a_scheduler_is_made_beside_its_optimiser():
    optimizer = gpud.learner(lambda: torch.optim.SGD(nn.Linear(1, 1).parameters(), 1.0))
    with pytest.raises(AttributeError, match=r"gpud\.apply\(optimizer, .*StepLR"):
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
    scheduler = gpud.apply(optimizer, torch.optim.lr_scheduler.StepLR, step_size=1)
    optimizer.step()
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.1


def test_a_seed_is_ambiguous_for_a_function_of_the_users_that_takes_any_keyword():
    def make(**options):
        return options

    with pytest.raises(gpud.InvalidRequest, match=r"kwargs=dict\(seed=3\)"):
        gpud.learner(make, seed=3)
    assert gpud.fetch(gpud.learner(make, kwargs={"seed": 3}, seed=1, name="a")) == {"seed": 3}
    assert gpud.learner(nn.LSTM, 1, 2, seed=3).hidden_size == 2
