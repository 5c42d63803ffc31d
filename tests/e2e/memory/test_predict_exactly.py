"""gpud.predict gives the model what a plain loop would, or refuses and shows the call that does."""

import collections
import resource
import sys

import cloudpickle
import gpud
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from workloads import Box

cloudpickle.register_pickle_by_value(sys.modules[__name__])

X = torch.linspace(1, 2, 30).view(10, 3)
MASK, Y = (X > 1.5).float(), torch.arange(10) % 3
TIMES = 1.7e9 + np.arange(10)[:, None] / 4


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.calls = 0


def net(forward):
    return type("Net", (Net,), {"forward": forward})()


class Pool(nn.Module):
    def forward(self, x, mask=None):
        return (x if mask is None else x * mask).sum(1)


@pytest.fixture
def predict():
    learn = gpud.learner(Box())

    def run(model, data, batch_size=4, **options):
        learn.model = model
        return gpud.predict(learn, data, batch_size, **options)

    run.learn = learn
    return run


def test_an_optional_input_is_passed_or_refused(predict):
    masked = Pool()(X, MASK)
    for data in ((X, MASK), TensorDataset(X, MASK), DataLoader(TensorDataset(X, MASK, Y), 3)):
        with pytest.raises(gpud.InvalidRequest, match=r"(?s)`mask`.*inputs=2\) passes it"):
            predict(Pool(), data)
        assert predict(Pool(), data, inputs=2).equal(masked)
        assert predict(Pool(), data, inputs=1).equal(X.sum(1))
    assert predict(Pool(), {"x": X, "mask": MASK, "id": Y}).equal(masked)
    misnamed = {"x": X, "padding": MASK}
    with pytest.raises(gpud.InvalidRequest, match=r"(?s)\"padding\".*\"mask\".*inputs=\['x'\]"):
        predict(Pool(), misnamed)
    assert predict(Pool(), misnamed, inputs=["x"]).equal(X.sum(1))

    with pytest.raises(gpud.InvalidRequest, match="`parts`"):
        predict(net(lambda self, *parts: sum(parts)), (X, MASK))
    assert predict(net(lambda self, x, negate=False: -x if negate else x), (X, Y)).equal(X)
    for data, inputs in (((X,), 2), ((X,), ["x"]), ({"x": X}, 1), ({"x": X}, "y"), (X, 0)):
        with pytest.raises(gpud.InvalidRequest, match="inputs"):
            predict(Pool(), data, inputs=inputs)

    predict.learn.model = nn.Sequential(nn.ReLU())
    assert gpud.predict(gpud.apply(predict.learn.model, torch.jit.script), (X, Y)).equal(X)


def test_no_part_that_the_model_could_take_is_dropped(predict):
    masked = Pool()(X, MASK)
    for forward in (
        lambda self, x, *, mask=None: Pool()(x, mask),
        lambda self, x, causal=False, mask=None: Pool()(x, mask),
        lambda self, x, **options: Pool()(x, **options),
    ):
        with pytest.raises(gpud.InvalidRequest, match=r"dict\(x=\.\.\., mask=\.\.\.\)"):
            predict(net(forward), (X, MASK))
        assert predict(net(forward), (X, MASK), inputs=1).equal(X.sum(1))
        assert predict(net(forward), collections.namedtuple("B", "mask x")(MASK, X)).equal(masked)
    with pytest.raises(gpud.InvalidRequest, match="padding"):
        predict(Pool(), {"x": X, "padding": MASK.tolist()})


def test_a_list_as_long_as_the_data_is_split_only_if_a_loader_made_it(predict):
    scaled, layers = net(lambda self, x, layers: x * len(layers)), list(range(10))
    with pytest.raises(gpud.InvalidRequest, match="UserList"):
        predict(scaled, {"x": X, "layers": layers})
    assert predict(scaled, {"x": X, "layers": collections.UserList(layers)}).equal(X * 10)
    loader = DataLoader([{"x": row, "layers": "name"} for row in X], 10)
    assert predict(scaled, loader, 5).equal(X * 5)


def test_a_cache_among_the_outputs_can_be_turned_off(predict):
    def forward(self, x, use_cache=True):
        return {"logits": x, "past": type("DynamicCache", (), {})() if use_cache else None}

    with pytest.raises(gpud.InvalidRequest, match="use_cache=False"):
        predict(net(forward), {"x": X})
    assert predict(net(forward), {"x": X, "use_cache": False})["logits"].equal(X)


def test_labels_are_left_out_only_if_the_predictions_ignore_them(predict):
    def classify(self, x, labels=None):
        return {"logits": x} | ({} if labels is None else {"loss": x[:, labels].sum()})

    assert predict(net(classify), {"x": X, "labels": Y})["logits"].equal(X)
    conditional = net(lambda self, x, labels=None: x if labels is None else x + labels[:, None])
    for data, inputs in (((X, Y), 2), ({"x": X, "labels": Y}, ["x", "labels"])):
        with pytest.raises(gpud.InvalidRequest, match="depend on its `labels`") as caught:
            predict(conditional, data)
        assert f"inputs={inputs}) passes them" in caught.value.hint
        assert predict(conditional, data, inputs=inputs).equal(X + Y[:, None])


def test_keys_reach_the_model_whatever_their_names_and_values(predict):
    def forward(self, x, **options):
        assert (options["device"], options["model"], options["inputs"]) == ("tpu", "big", True)
        return x * options["seed"] + torch.tensor([*map(len, options["names"])])[:, None]

    names = np.array(["a" * length for length in range(10)], dtype=object)
    data = {"x": X, "seed": 3, "device": "tpu", "model": "big", "inputs": True, "names": names}
    assert predict(net(forward), data).equal(X * 3 + torch.arange(10)[:, None])
    whole = net(lambda self, batch: batch["x"] * batch.get("scale", 1))
    assert predict(whole, {"x": X, "scale": 2}).equal(X * 2)


def test_floats_keep_their_type_unless_the_model_refuses_it(predict):
    def since(self, t):
        self.calls += 1
        return t - 1.7e9

    assert np.array_equal(predict(net(since), TIMES), TIMES - 1.7e9)
    assert predict.learn.model.calls == 3

    both = net(lambda self, x, t: self.layer(x) + (t - 1.7e9).float())
    expected = both(X, torch.tensor(TIMES)).detach()
    torch.testing.assert_close(predict(both, (X.double().numpy(), TIMES)), expected)
    with pytest.raises(gpud.InvalidRequest, match=r"1700000000\.25, which would become"):
        predict(net(lambda self, t: self.layer(t - 1.7e9)), TIMES.repeat(3, 1))
    half = net(lambda self, x: self.layer((x - 1.5).bfloat16())).bfloat16()
    torch.testing.assert_close(predict(half, X, 10), half(X).detach(), rtol=0, atol=0)
    with pytest.raises(gpud.InvalidRequest, match=r"torch\.int64 and then torch\.float32"):
        predict(net(lambda self, x: x.long() if len(x) == 4 else x), X)


def test_measuring_each_calls_peak_leaves_the_workers_own_figure():
    def peak_mib(_):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10

    learn = gpud.learner(Box())
    before = gpud.apply(learn, peak_mib)
    gpud.apply(learn, lambda _: len(b"x" * (200 << 20)))
    assert gpud.memory(learn, libraries=False).peak_bytes > 190 << 20
    assert gpud.apply(learn, peak_mib) > before + 190
    gpud.park(learn)
    assert gpud.apply(learn, peak_mib) > 0
