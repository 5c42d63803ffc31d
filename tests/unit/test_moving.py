"""Which tensors a move from `cpu` would take to a GPU. tests/gpu makes the real move."""

import torch
from gpud._snapshot import placement
from parked_models import places_of
from torch import nn
from torch.utils import data


def test_data_sets_and_samplers_stay_on_the_host_with_or_without_a_loader():
    rows, alone = data.TensorDataset(torch.zeros(11)), data.TensorDataset(torch.zeros(100))
    rows.transform = nn.Sequential(nn.Identity())
    rows.transform[0].register_buffer("mean", torch.zeros(3))
    weighted = data.WeightedRandomSampler([1.0] * 11, 11)
    subset, order = data.SubsetRandomSampler(torch.arange(7)), torch.arange(5)
    learner = [data.DataLoader(rows, sampler=each) for each in (weighted, order)], subset, alone
    staying = weighted.weights, subset.indices, order, rows.transform[0].mean, *alone.tensors
    assert places_of(learner, *staying) == {placement.HOST}


def test_a_model_and_its_optimiser_move_even_if_a_sampler_refers_to_them():
    model = nn.BatchNorm1d(3)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    sampler = data.SequentialSampler(range(3))
    sampler.trainer = model, optimizer
    moving = model.weight, model.running_mean, optimizer.state[model.weight]["exp_avg"]
    assert places_of(sampler, *moving) == {placement.FOLLOWS}
