"""Writes, copies and lost marks, for a model on a GPU."""

import copy

import gpud
import pytest
import torch
from torch import nn


def test_writes_and_copies_stay_on_the_gpu_and_a_lost_mark_is_an_error():
    model = gpud.learner(lambda: nn.Linear(600, 600).cuda())
    x = gpud.apply(model, lambda _: torch.ones(600, device="cuda"))
    before, twin = model(x).detach(), copy.deepcopy(model)
    model.state_dict()["weight"].data.zero_()
    nn.init.constant_(model.bias, 2)
    assert model(x).tolist() == [2] * 600
    assert torch.equal(twin(x), before)
    with pytest.raises(gpud.Error, match="gradients do not flow"):
        model(x).sum().backward()
    on_the_host = torch.func.grad(lambda each: each.sum())(x)
    assert torch.equal(on_the_host, x)
    with pytest.raises(RuntimeError, match="device"):
        model(on_the_host)
    assert not torch.cuda.is_initialized()
