"""Values that the last release shared are read by this one, in a client and in a worker."""

import functools
import importlib
import re
import sys

import gpud
import pytest
import stored
from support import cli

pytestmark = pytest.mark.skipif(sys.version_info[:2] != stored.PYTHON, reason=stored.OTHER_PYTHON)


@pytest.fixture(params=["client", "worker"])
def check(request, tmp_path, monkeypatch):
    """`check(data, function)` stores the bytes as a handle, and calls `function` with its value."""
    monkeypatch.setenv("GPUD_PRELOAD", "")

    def run(data, function):
        (tmp_path / "value").write_bytes(data)
        handle = gpud.Handle(cli("put", tmp_path / "value").stdout.strip(), len(data))
        with handle:
            if request.param == "client":
                return function(handle.get())
            return gpud.isolated(function)(handle)

    return run


def test_tensors_and_arrays(check):
    # The worker then has settings that wait for torch, which loading the value imports.
    importlib.import_module("torch")

    def inspect(value):
        import torch

        weight = value["weight"]
        assert type(weight) is torch.nn.Parameter and weight.requires_grad
        assert weight.tolist() == [[0, 1, 2], [3, 4, 5]]
        assert weight.grad.tolist() == [[1, 1, 1]] * 2
        assert value["row"].data_ptr() == weight[1].data_ptr()
        assert (type(value["tagged"]).__name__, value["tagged"].tag) == ("Tagged", "tag")
        assert value["storage"].dtype == torch.int16
        assert value["storage"]._untyped_storage.tolist() == [1, 0, 2, 0]
        assert value["mkldnn"].is_mkldnn and value["mkldnn"].to_dense().equal(torch.eye(2))
        assert value["sparse"].is_sparse and value["sparse"].to_dense().equal(torch.eye(2))
        assert value["long"].equal(torch.arange(2000))
        assert value["transposed"].flags.f_contiguous and value["transposed"].shape == (50, 40)
        assert value["transposed"].T.ravel().tolist() == list(range(2000))
        assert value["broadcast"].tolist() == [[0, 1, 2]] * 2 and not value["broadcast"].strides[0]
        assert (value["labelled"].tolist(), value["labelled"].label) == ([0, 1, 2], "label")

    check(stored.read("value-tensors"), inspect)


def test_classes_functions_and_exceptions(check):
    def inspect(value):
        import random

        assert value["scaler"].scale(2) == 6
        error = value["error"]
        assert isinstance(error, ValueError) and (str(error), error.step) == ("step 4: nan", 4)
        assert value["double"] is importlib.import_module("importable").double
        # It still runs in a worker of its own, with its seed.
        assert value["draw"]() == random.Random(5).random()

    check(stored.read("value-code"), inspect)


def test_a_handle_inside_a_value(check):
    def inspect(value):
        assert value == {"inner": "of this daemon"}

    inner = gpud.share("of this daemon")
    data, count = re.subn(rb"h-[0-9a-f]{10}", inner.id.encode(), stored.read("value-handle"))
    assert count == 1
    check(data, inspect)


def test_public_functions_and_classes(check):
    """The user's code refers to these by their private modules after `from gpud import ...`."""

    def inspect(value):
        importlib.import_module("gpud.joblib")
        assert {"share", "Executor", "Error"} < value.keys()
        for name, each in value.items():
            assert each is functools.reduce(getattr, name.split("."), gpud), name

    check(stored.read("value-api"), inspect)


def test_reports_and_errors(check):
    def inspect(value):
        status, memory, died = value["status"], value["memory"], value["died"]
        (learner,) = status.learners
        assert (learner.name, learner.parkings, learner.devices) == ("reported", 1, ["cpu"])
        assert learner.parking.receipt.verified and learner.parking.receipt.devices[0].verified
        assert [each.label for each in status.handles] == ["str"]
        assert "reported" in repr(status) and "cpu" in repr(status.devices[0])
        assert "verified" in repr(learner)
        assert memory.tensors[0].nbytes == memory.holders[0].nbytes == 1 << 20
        assert memory.last_call.calls > 0 and memory.history[0].calls >= 0
        assert "weights" in repr(memory)
        assert isinstance(died, gpud.WorkerDied) and died.exit_code == 3 and died.receipt.verified
        assert "KeyError" in str(value["traceback"])
        assert "it needs 2 GiB" in repr(value["wait"])
        assert "trainer" in repr(value["unmanaged"])
        assert repr(value["estimate"]).startswith("a batch of 2 peaks at 3")

    check(stored.read("value-records"), inspect)
