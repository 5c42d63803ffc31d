"""Values cross the process boundary as they were, on the CPU, at about their own size."""

import collections
import dataclasses
import threading
import warnings

import gpud
import numpy as np
import psutil
import pytest
import torch
from support import script
from workloads import MIB, Box


class Tagged(torch.Tensor):
    pass


def tagged():
    tensor = torch.arange(6.0).as_subclass(Tagged)
    tensor.unit = "metres"
    return tensor


TENSORS = {
    **{
        str(dtype): lambda dtype=dtype: torch.arange(6000).remainder(7).to(dtype)
        for dtype in (torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16)
    },
    "float8": lambda: torch.arange(6.0).to(torch.float8_e4m3fn),
    "conjugate": lambda: torch.randn(4, dtype=torch.complex64).conj(),
    "scalar": lambda: torch.tensor(2.5),
    "empty": lambda: torch.ones(3, 0, 2),
    "transposed": lambda: torch.randn(700, 900).T,
    "channels last": lambda: torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
    "stepped": lambda: torch.randn(50, 40)[3::2, 1::3],
    "offset": lambda: torch.randn(9000, dtype=torch.float64)[4001:4100],
    "expanded": lambda: torch.randn(3, 1).expand(3, 1000),
    "leaf": lambda: torch.randn(3, requires_grad=True),
    "parameter": lambda: torch.nn.Parameter(torch.randn(3)),
    "frozen parameter": lambda: torch.nn.Parameter(torch.randn(3), requires_grad=False),
    "subclass": tagged,
    "coo": lambda: torch.eye(4).to_sparse(),
    "csr": lambda: torch.eye(4).to_sparse_csr(),
    "quantized": lambda: torch.quantize_per_tensor(torch.randn(8), 0.1, 3, torch.qint8),
    "mkldnn": lambda: torch.randn(2, 3).to_mkldnn(),
}


def traits(tensor):
    stride = tensor.stride() if tensor.layout == torch.strided and tensor.numel() else None
    plain = tensor.detach().dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    kind = (type(tensor), tensor.dtype, tensor.layout, tensor.requires_grad, vars(tensor))
    return *kind, tensor.shape, stride, plain.to(torch.complex128).tolist()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", TENSORS)
def test_a_tensor_arrives_as_it_was(kind):
    tensor = TENSORS[kind]()
    assert traits(gpud.isolated(lambda value: value)(tensor)) == traits(tensor)
    assert traits(gpud.share(tensor).get()) == traits(tensor)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_and_meta_tensors_arrive(layout):
    nested = torch.nested.nested_tensor([torch.ones(2), torch.zeros(3)], layout=layout)
    got, meta = gpud.learner(Box).echo((nested, torch.empty(5, 7, device="meta")))
    assert (got.layout, [row.tolist() for row in got.unbind()]) == (layout, [[1, 1], [0, 0, 0]])
    assert (meta.is_meta, meta.shape) == (True, (5, 7))


def read_only():
    array = np.arange(5000.0)
    array.flags.writeable = False
    return array


ARRAYS = {
    "fortran": lambda: np.asfortranarray(np.arange(6000.0).reshape(60, 100)),
    "permuted": lambda: np.arange(6000).reshape(10, 20, 30).transpose(1, 2, 0),
    "stepped": lambda: np.arange(6000).reshape(60, 100)[::-2, ::3],
    "broadcast": lambda: np.broadcast_to(np.arange(3), (500, 3)),
    "big-endian": lambda: np.arange(9, dtype=">i4"),
    "structured": lambda: np.array([(1, "a")], dtype=[("n", "i2"), ("s", "U3")]).view(np.recarray),
    "dates": lambda: np.array(["2020-01-01"], dtype="datetime64[D]"),
    "objects": lambda: np.array([{"a": 1}, None]),
    "masked": lambda: np.ma.array([1, 2, 3], mask=[0, 1, 0]),
    "scalar": lambda: np.array(2.5),
    "empty": lambda: np.ones((0, 4)),
    "read-only": read_only,
}


@pytest.mark.parametrize("kind", ARRAYS)
def test_an_array_arrives_as_it_was(kind):
    array = ARRAYS[kind]()
    got = gpud.learner(Box).echo(array)
    assert (type(got), got.dtype, got.shape) == (type(array), array.dtype, array.shape)
    assert (got.tolist(), got.flags.writeable) == (array.tolist(), array.flags.writeable)
    assert got.strides == array.strides or kind in ("stepped", "empty")


def test_a_view_costs_its_own_size_and_not_its_storages():
    big = torch.zeros(4000, 4000)
    for view in (big[7], big[:, 7], big[:2, :2], big[7, :1].expand(4000, 4000), big.numpy()[:, 7]):
        assert gpud.share(view).nbytes < 70_000
    assert gpud.share(np.broadcast_to(np.arange(9), (10**6, 9))).nbytes < 1000
    assert gpud.share([big, big.T, big[5:9]]).nbytes < big.nbytes + 4096


def test_tensors_that_share_memory_still_do():
    base = torch.zeros(5000)
    part, whole, again = gpud.learner(Box).echo((base[10:20], base, base.detach()))
    part += 1
    assert (whole.sum(), again.sum()) == (10, 10)


@pytest.mark.slow
def test_a_tensor_of_more_than_two_gibibytes_crosses():
    tensor = torch.zeros((2 << 30) + 5, dtype=torch.uint8)
    tensor[-1] = 7
    assert gpud.learner(Box).run(lambda t: (len(t), t[-2:].tolist()), tensor) == (
        len(tensor),
        [0, 7],
    )


def test_results_are_ordinary():
    learn = gpud.learner(torch.nn.Linear(3, 2))
    with torch.no_grad():
        output = learn(torch.ones(4, 3))
    assert (output.requires_grad, output.grad_fn, output.shape) == (False, None, (4, 2))
    assert output.resize_(100).shape == (100,)


def test_device_tensors_arrive_on_the_cpu_wherever_they_hide():
    @dataclasses.dataclass
    class Report:
        loss: torch.Tensor

    def make():
        # The one device besides the CPU that holds real values on a machine with no GPU.
        import torch._lazy.ts_backend

        torch._lazy.ts_backend.init()
        model = torch.nn.Linear(2, 1).to("lazy")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        loss = model(torch.ones(1, 2, device="lazy")).sum()
        loss.backward()
        optimizer.step()
        return Box(model=model, optimizer=optimizer, report=Report(loss), closure=lambda: loss)

    def fail(box):
        raise ValueError(box.report.loss)

    learn = gpud.learner(make)
    copy = gpud.fetch(learn)
    with pytest.raises(ValueError, match="tensor") as caught:
        gpud.apply(learn, fail)
    returned = gpud.apply(learn, lambda box: Report(box.report.loss * 1))
    weight = copy.model.weight
    momentum = copy.optimizer.state[weight]["momentum_buffer"]
    losses = [copy.report.loss, copy.closure(), caught.value.args[0], returned.loss]
    assert {each.device.type for each in [weight, weight.grad, momentum, *losses]} == {"cpu"}
    assert weight.grad.tolist() == momentum.tolist() == [[1, 1]]
    assert (len({each.item() for each in losses}), type(returned)) == (1, Report)
    assert gpud.apply(learn, lambda box: box.model.weight.grad.device.type) == "lazy"


def test_jax_arrays_leave_a_worker_as_numpy_arrays():
    def compute():
        import jax.numpy as jnp

        return {"squares": jnp.arange(4) ** 2}

    squares = gpud.isolated(compute)()["squares"]
    assert (type(squares), squares.tolist()) == (np.ndarray, [0, 1, 4, 9])


def test_results_outlive_their_worker_and_hold_no_descriptor():
    learn = gpud.learner(Box)
    learn.echo(0)
    before = psutil.Process().num_fds()
    results = [learn.run(torch.full, (MIB,), float(n)) for n in range(20)]
    assert psutil.Process().num_fds() <= before
    learn.destroy()
    assert [each[-1].item() for each in results] == list(range(20))


def test_containers_keep_their_type():
    Pair = collections.namedtuple("Pair", "left right")
    value = [Pair(1, {2}), collections.OrderedDict(a=(b"x",)), collections.deque([1], maxlen=3)]
    value.append(value)
    got = gpud.learner(Box).echo(value)
    assert (got[:3], [type(each) for each in got]) == (value[:3], [type(each) for each in value])
    assert got[3] is got


def test_what_cannot_be_pickled_is_named_before_anything_starts(watch):
    settings = Box(log={"handlers": [None, Box(guards=[threading.Lock()])]})
    settings.owner = settings

    def train():
        return settings

    path = r"train -> settings.log\['handlers'\]\[1\].guards\[0\]: a copy of this lock"
    events = watch()
    with pytest.raises(gpud.TransferError, match=path):
        gpud.learner(train)
    with pytest.raises(gpud.TransferError, match=r"cannot send args\[1\]: a copy of this Cond"):
        gpud.learner(Box, name="first").run(list, threading.Condition())
    assert events.learner("queued")["name"] == "first"


def test_a_large_capture_is_warned_of_once_and_a_large_argument_never():
    table = np.zeros(200 * MIB, np.uint8)
    shared = gpud.share(table)
    size = gpud.isolated(lambda: len(table))
    with pytest.warns(gpud.Warning, match=r"captures `table` \(200.0 MiB\).*gpud.share") as seen:
        assert size() == 200 * MIB
    assert seen[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert (
            size() == gpud.isolated(lambda t: len(t))(table) == gpud.isolated(lambda: len(shared))()
        )


def test_an_instance_that_comes_home_leaves_its_class_alone():
    out = script("""
        scale = 1
        class Model:
            def predict(self): return scale
        copy = gpud.fetch(gpud.learner(Model))
        scale = 2
        print(type(copy) is Model, Model().predict())
    """)
    assert out == "True 2\n"


def test_keeping_a_small_part_of_a_result_does_not_keep_the_rest():
    kept = gpud.isolated(lambda: [np.ones(8 * MIB), np.ones(MIB // 4)])()[1]
    mapped = [each for each in psutil.Process().memory_maps(False) if "memfd:gpud" in each.path]
    assert (kept.sum(), [each for each in mapped if each.size > 64 * MIB]) == (MIB // 4, [])


def test_an_instance_comes_home_without_its_classs_globals():
    out = script("""
        import threading, warnings
        warnings.simplefilter("ignore")
        guard = None
        class Model:
            def __init__(self):
                global guard
                guard, self.size = threading.Lock(), 3
        print(gpud.fetch(gpud.learner(Model)).size)
    """)
    assert out == "3\n"
