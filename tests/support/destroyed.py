"""Checks of `gpud.destroy` on ordinary objects. Each takes a device, and runs in any process."""

import abc
import copy
import functools
import gc
import io
import sys
import threading
import types
import typing

import gpud
import pytest
import torch
from gpud._client.api import target_of
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

#: Those of the weights of `net`.
NBYTES = 4 * (64 * 64 + 64 + 64 + 1)


def net(device, body=None):
    return nn.Sequential(body or nn.Linear(64, 64), nn.ReLU(True), nn.Linear(64, 1)).to(device)


class Trainer(abc.ABC):  # noqa: B024
    def __init__(self, model, loader=None):
        self.model, self.loader = model, loader
        self.optimizer = torch.optim.Adam(model.parameters())
        self.fit()

    def fit(self):
        made_up = [[torch.ones(8, 64, device=self.model[2].weight.device)]]
        for batch, *_ in self.loader or made_up:
            self.batch = batch
            self.model(batch).sum().backward()
            self.optimizer.step()


def watch(*tensors):
    """Returns a function that tells whether all of their memory has been freed."""
    references = [StorageWeakRef(each.untyped_storage()) for each in tensors]
    return lambda: all(each.expired() for each in references)


def refused(*uses):
    for use in uses:
        with pytest.raises(gpud.LearnerDestroyed):
            use()


def strays_keep_nothing(device):
    model, x = net(device), torch.ones(2, 8, 64, device=device)
    optimizer = torch.optim.Adam(model.parameters())
    model(x).sum().backward()
    optimizer.step()
    row, weights, layers = model[0].weight[0], model.state_dict(), list(model)
    moments, hidden = optimizer.state_dict(), [model[:2](x)]
    loss = model[2](hidden[0]).sum() + checkpoint(model, x * 2, use_reentrant=False).sum()
    value, failed = loss.item(), []
    model[2].register_forward_pre_hook(lambda _, inputs: failed.append(watch(*inputs)))
    model[2].register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        model(x)
    is_freed = watch(
        *(*model.parameters(), model[0].weight.grad, moments["state"][0]["exp_avg"], hidden.pop())
    )

    receipt = gpud.destroy(model)

    assert is_freed() and failed[0]() and caught.tb
    assert receipt.verified and receipt.freed_bytes >= 4 * NBYTES and not receipt.kept
    assert [each.device for each in receipt.devices] == [str(x.device)]
    refused(lambda: model(x), lambda: model.parameters(), lambda: layers[0](x), lambda: row + 1)
    refused(row.tolist, lambda: row.shape, lambda: weights["0.bias"].sum(), optimizer.step)
    refused(loss.backward, lambda: torch.save(weights, io.BytesIO()), lambda: copy.copy(model))
    refused(lambda: torch.tensor(row), lambda: x.new_tensor(optimizer.param_groups[0]["params"][0]))
    refused(lambda: torch.cat([x, row]), lambda: moments["state"][0]["exp_avg"].cpu())
    assert "destroyed" in repr(row) and repr(model) == "<destroyed Sequential>"
    assert loss.item() == value and x.sum() == x.numel()
    assert gpud.destroy(model).freed_bytes == gpud.destroy(row).freed_bytes == 0


def what_others_have_is_kept(device):
    backbone, x = nn.Linear(64, 64).to(device), torch.ones(8, 64, device=device)
    trainers = [Trainer(net(device, backbone)) for _ in range(2)]
    features, is_freed = backbone(x), watch(trainers[0].model[2].weight)
    receipt = gpud.destroy(trainers[0])
    assert is_freed() and len(receipt.kept) == 1
    assert "since `backbone` in what_others_have_is_kept() names it" in repr(receipt)
    features.sum().backward()
    trainers[1].fit()

    # With no variable, another model is enough.
    trainers[0] = Trainer(net(device, backbone))
    del backbone
    assert "`trainers` in what_others_have_is_kept() holds" in gpud.destroy(trainers[0]).kept[0]
    trainers[1].fit()

    model = trainers[1].model
    is_freed = watch(trainers[1].optimizer.state[model[2].weight]["exp_avg"])
    assert "gpud.destroy(model) frees it" in gpud.destroy(trainers[1]).kept[0] and is_freed()
    trainer = Trainer(model)
    assert gpud.destroy(trainer.optimizer).freed_bytes >= 2 * NBYTES
    model(x)
    # What is destroyed by name goes, whoever holds it.
    assert gpud.destroy(model).freed_bytes >= 2 * NBYTES
    refused(trainer.fit)


def data_and_results_are_kept(device):
    def rows():
        return torch.ones(8, 64, device=device)

    loaders, batches, table = [DataLoader(TensorDataset(rows()), 4)], [rows(), rows()], rows()
    losses = [nn.CrossEntropyLoss(torch.ones(64, device=device))]
    trainer = Trainer(net(device), loaders[0])
    trainer.last, trainer.part, trainer.loss = batches[0], batches[1][:2], losses[0]
    trainer.model.append(nn.Embedding.from_pretrained(table))
    gpud.destroy(trainer)
    assert sum(each.sum() for each in (*batches, table, *loaders[0].dataset.tensors)) == 4 * 512
    losses[0](table, torch.zeros(8, dtype=torch.long, device=device))

    view = table[:2]
    gpud.destroy(view)
    refused(view.sum)
    assert table.sum() == 512


def what_a_model_was_made_from_is_kept(device):
    given = {"table": torch.ones(8, 64, device=device), "mean": torch.ones(64, device=device)}
    library = sys.modules["_library"] = types.ModuleType("_library")
    library.mask = functools.cache(lambda: torch.ones(64, device=device))
    model = nn.Embedding.from_pretrained(given["table"])
    model.register_buffer("mean", given["mean"])
    model.register_buffer("mask", library.mask())
    model.head, library = net(device), None
    # On `cpu` this copies nothing.
    best = {name: each.cpu() for name, each in model.head[2].state_dict().items()}
    assert gpud.destroy(model).freed_bytes >= 4 * 64 * 64
    assert sum(each.sum() for each in (*given.values(), sys.modules.pop("_library").mask())) == 640
    nn.Linear(64, 1).load_state_dict(best)


def its_hooks_go_with_it(device):
    class Probe(nn.Linear):
        def note(self, *_):
            self.weight.sum()

        def attach(self, layer):
            layer.register_forward_hook(self.note)
            layer.register_forward_pre_hook(lambda *_: self.note())
            layer.weight.register_hook(functools.partial(Probe.note, self))

    backbone, probe, calls = nn.Linear(64, 64).to(device), Probe(1, 1, device=device), []
    probe.attach(backbone)
    backbone.register_forward_hook(lambda *_: calls.append(1))
    gpud.destroy(probe)
    backbone(torch.ones(64, device=device)).sum().backward()
    assert calls == [1]


def an_object_of_any_base_is_ended(device):
    model, ended = net(device), []
    for base in (abc.ABC, typing.Generic[typing.TypeVar("T")]):

        class Pipeline(base):
            def __del__(self):
                ended.append(self.model)

        pipe = Pipeline()
        pipe.model = model
        gpud.destroy(pipe)
        assert repr(pipe) == "<destroyed Pipeline>" and not gpud.destroy(pipe).freed_bytes
    del pipe
    assert ended == [model, model]


def a_wrong_argument_harms_nothing(device):
    models = [net(device), net(device)]
    for wrong in (models, {"a": models[0]}, models[0].parameters(), models[0].forward):
        with pytest.raises(gpud.InvalidRequest, match=r"for model in models: gpud\.destroy"):
            gpud.destroy(wrong)
    outputs = [each(torch.ones(64, device=device)) for each in models]
    gpud.destroy(outputs)
    refused(outputs[0].sum)


def variables_of_a_notebook(device):
    main = vars(sys.modules["__main__"])
    main["trainer"] = Trainer(net(device))
    main["_"] = main["_7"] = main["trainer"].model
    main["Out"] = {7: main["_"], 8: types.SimpleNamespace(model=main["_"])}
    main["head"] = main["_"][2]
    is_freed = watch(main["_"][0].weight)
    assert "since `head` names it" in gpud.destroy(main["trainer"]).kept[0] and is_freed()
    main["head"](torch.ones(64, device=device))
    for name in ("trainer", "_", "_7", "Out", "head"):
        del main[name]


def other_kinds_of_tensors(device):
    model = net(device)
    with torch.inference_mode():
        model.register_buffer("frozen", torch.ones(64, device=device))
    model.register_buffer("sparse", torch.eye(4).to_sparse().to(device))
    model.register_buffer("meta", torch.ones(4, device="meta"))
    model.lazy = nn.LazyLinear(2, device=device)
    model.script = torch.jit.script(nn.BatchNorm1d(4).to(device))
    model.register_buffer("wrapper", TwoTensor(*(torch.ones(4, device=device) for _ in "ab")))
    strays = model.state_dict(keep_vars=True)
    scripts = [model.script]
    assert gpud.destroy(model).verified
    refused(*(lambda each=each: each + 1 for each in strays.values()), lambda: scripts[0](1))


def exported_memory_stays_valid(device):
    model = net(device)
    model.register_buffer("count", torch.full((1 << 18,), 7.0, device=device))
    theirs = [torch.from_dlpack(model.count), torch.from_dlpack(model[0].bias.detach())]
    expected = [each.clone() for each in theirs]
    if device == "cpu":
        theirs.append(model[0].weight.detach().numpy())
        expected.append(model[0].weight.detach().clone())
    strays = model.state_dict()
    receipt = gpud.destroy(model)
    assert receipt.outcome == "not freed" and receipt.residual_bytes >= 1 << 20
    refused(strays["0.weight"].sum, strays["count"].sum)
    litter = [torch.zeros_like(each) for each in expected]
    assert litter and all(map(torch.equal, map(torch.as_tensor, theirs), expected))


def a_running_model_is_refused(device):
    model, has_begun, may_end = net(device), threading.Event(), threading.Event()
    model[2].register_forward_hook(lambda *_: (has_begun.set(), may_end.wait(), None)[-1])
    thread = threading.Thread(target=model, args=[torch.ones(64, device=device)], name="server")
    thread.start()
    has_begun.wait()
    try:
        with pytest.raises(gpud.InvalidRequest, match="'server' is running this object"):
            gpud.destroy(model)
    finally:
        may_end.set()
    thread.join()
    assert gpud.destroy(model).freed_bytes >= NBYTES


CHECKS = (
    strays_keep_nothing,
    what_others_have_is_kept,
    data_and_results_are_kept,
    what_a_model_was_made_from_is_kept,
    its_hooks_go_with_it,
    an_object_of_any_base_is_ended,
    a_wrong_argument_harms_nothing,
    variables_of_a_notebook,
    other_kinds_of_tensors,
    exported_memory_stays_valid,
    a_running_model_is_refused,
)


def park_without_loss(learn):
    """As the idle timer does."""
    own = target_of(learn, "park")[0]
    own.ask("park", lossless=True)
    assert gpud.info(learn).state == "parked"


class Notebook:
    """A learner that has destroyed a model, and still has stray references to it."""

    def check(self, name, device):
        globals()[name](device)
        gc.collect()

    def destroy_one(self, device):
        x = torch.ones(8, 64, device=device)
        self.other = Trainer(net(device))
        self.trainer = Trainer(net(device, self.other.model[0]))
        self.trainer.unpicklable = (each for each in "ab")
        self.trainer.model.recurrent = nn.LSTM(4, 4, 2, dropout=0.5).to(device)
        self.loss = checkpoint(self.trainer.model[:3], x * 2, use_reentrant=False).sum()
        self.optimizer = torch.optim.SGD(self.trainer.model.parameters())
        self.rows = TensorDataset(x)
        self.rows.transform = nn.Sequential(net(device))
        gpud.destroy(self.rows.transform[0])
        main = vars(sys.modules["__main__"])
        main["strays"] = [self.trainer.model.recurrent, self.trainer.model[2].weight.T]
        return gpud.destroy(self.trainer).freed_bytes, self.other.model(x).sum().item()

    def after_parking(self, device):
        layer, view = sys.modules["__main__"].strays
        refused(lambda: self.trainer.fit(), lambda: layer(view), view.sum, self.optimizer.step)
        with pytest.raises(RuntimeError, match="graph"):
            self.loss.backward()
        return repr(layer), self.other.model(torch.ones(8, 64, device=device)).sum().item()
