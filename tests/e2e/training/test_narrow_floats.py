"""safetensors files with floats of 8 bits and fewer."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support import cli
from training import daemon, module_daemon

TYPES = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
TYPES = {name: own for name, own in TYPES.items() if hasattr(torch, own)}
VALUES = torch.tensor([[0.5, 2.0], [4.0, 1.0]])


def save(path, **tensors):
    """Each tensor is its type's name, its shape and its bytes."""
    header, body = {}, b""
    for name, (dtype, shape, raw) in tensors.items():
        offsets = [len(body), len(body := body + raw)]
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + body)


def narrow(name):
    return name, [2, 2], VALUES.to(getattr(torch, TYPES[name])).view(torch.uint8).numpy().tobytes()


@pytest.fixture(autouse=True)
def model(daemon):
    Path("model.py").write_text("import torch\nbuild = lambda: torch.nn.Linear(2, 2, bias=False)")


def test_each_float8_serves_as_weights_and_as_data():
    for name in TYPES:
        save("weights", weight=narrow(name))
        save("data", x=narrow(name), scales=("F6_E2M3", [4], bytes(3)))
        cli("create", name, "--model", "model.py", "--weights", "weights")
        cli("predict", name, "--data", "data", "-o", "out.npy")
        assert np.load("out.npy").tolist() == (VALUES @ VALUES.T).tolist(), name


def test_narrow_buffers_are_exported_and_loaded_again():
    types = [own for own in (*TYPES.values(), "float4_e2m1fn_x2") if hasattr(torch, own)]
    Path("model.py").write_text(f"""
import torch
def build():
    model = torch.nn.Linear(2, 2)
    for name in {types}:
        raw = torch.randint(100, (2, 3), dtype=torch.uint8)
        model.register_buffer(name, raw.view(getattr(torch, name)))
    return model
""")
    cli("create", "first", "--model", "model.py")
    cli("export", "first", "-o", "first")
    cli("create", "second", "--model", "model.py", "--weights", "first")
    cli("export", "second", "-o", "second")
    assert Path("first").read_bytes() == Path("second").read_bytes()
    theirs = safetensors.torch.load_file("first")
    assert [(theirs[name].dtype, *theirs[name].shape) for name in types] == [
        (getattr(torch, name), 2, 3) for name in types
    ]


@pytest.mark.parametrize("tensor", [("F6_E2M3", [2, 2], bytes(3)), ("F4", [2, 2], bytes(2))])
def test_a_type_that_cannot_be_used_is_not_called_damage(tensor):
    save("data", x=tensor)
    save("weights", weight=tensor)
    cli("create", "net", "--model", "model.py")
    for refused in (
        cli("predict", "net", "--data", "data", check=False),
        cli("create", "other", "--model", "model.py", "--weights", "weights", check=False),
    ):
        assert f"has the type {tensor[0]}" in refused.stderr and "damaged" not in refused.stderr
