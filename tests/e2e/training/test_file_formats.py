"""Outputs are what their names say, and weights load from the files that people have."""

# ruff: noqa: F401  (fixtures are imported by name)

import csv
import io
import os
import re
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import typed_sources as sources
from support import GPUD, cli
from training import daemon, module_daemon, report

SOURCE = sources.__file__
DATA = "net", "--data", f"{SOURCE}:pairs", "--batch-size", 5


def create(entry, *flags, check=True):
    return cli("create", "net", "--model", f"{SOURCE}:{entry}", "--replace", *flags, check=check)


def load(name):
    match Path(name).suffix.lower():
        case ".npz":
            return {key: torch.tensor(each) for key, each in np.load(name).items()}
        case ".pt" | ".pth":
            return torch.load(name, weights_only=True)
    return safetensors.torch.load_file(name)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_one_output_and_weights_in_every_format():
    create("build")
    names = "p.npy", "p.npz", "p.safetensors", "p.pt", "P.CSV", "p.v2"
    for name in names:
        cli("predict", *DATA, "-o", name)
    expected = torch.tensor(np.load("p.npy"))
    assert_same([load(name)["output"] for name in names[1:3]] + [load("p.pt")], [expected] * 3)
    assert Path("p.v2").read_bytes() == Path("p.npy").read_bytes()
    text = cli("predict", *DATA, "-o", "-", "--format", "csv").stdout
    assert text == Path("P.CSV").read_text()
    assert text.startswith("output_0,output_1,output_2\n")
    assert_same(torch.tensor(np.loadtxt("P.CSV", "float32", delimiter=",", skiprows=1)), expected)

    kept = cli("predict", *DATA).stdout.strip()
    assert "names another format" in cli("get", kept, "-o", "got.csv", check=False).stderr
    cli("get", kept, "-o", "got.npy")

    for name in ("w.safetensors", "w.pth", "w.npz", "w"):
        cli("export", "net", "-o", name)
        assert_same(load(name), load("w.safetensors"))
        create("build", "--weights", name)


def test_several_outputs_and_names_that_a_spreadsheet_would_run():
    create("Heads")
    expected = sources.Heads()(sources.X)
    for name in ("p.pt", "p.safetensors", "p.npz", "p.csv"):
        cli("predict", *DATA, "-o", name)
    assert_same([load("p.pt"), load("p.safetensors")], [expected] * 2)
    assert_same(load("p.npz"), expected | {"pair": expected["pair"].float()})
    header, *rows = csv.reader(io.StringIO(Path("p.csv").read_text("utf-8-sig")))
    assert header == ["'=1+1", "pair_0", "pair_1", "größe"]
    assert [row[3] for row in rows] == list(map(str, expected["größe"].tolist()))
    assert "holds one array" in cli("predict", *DATA, "-o", "p.npy", check=False).stderr
    assert not os.path.exists("p.npy")


def test_a_name_of_another_format_is_refused_before_the_learner_is_even_looked_for():
    for *command, text in (
        ("predict", *DATA, "-o", "p.json", "cannot write predictions as .json"),
        ("predict", *DATA, "-o", "p.csv", "--format", "pt", "names the format csv, not pt"),
        ("predict", *DATA, "-o", "nowhere/p.csv", "No such file or directory"),
        ("export", "net", "-o", "w.csv", "cannot write weights as .csv"),
        ("export", "net", "-o", "w.npy", "use one of .safetensors, .pt, .npz"),
        ("export", "net", "--optimizer-state", "-o", "w.npz", "a checkpoint as .npz"),
    ):
        assert text in cli(*command, check=False).stderr
    assert os.listdir() == []


@pytest.mark.parametrize("suffix", ["pt", pytest.param("npz", marks=pytest.mark.slow)])
def test_large_predictions_are_in_memory_once(suffix):
    """The worker's memory is sampled together with the file, which is not mapped."""
    create("Wide")
    process = Path(f"/proc/{report('status')['learners'][0]['pid']}")

    def held():
        anonymous = int(re.search(r"RssAnon:\s*(\d+)", (process / "status").read_text())[1]) << 10
        try:
            files = [each for each in (process / "fd").iterdir() if "memfd" in os.readlink(each)]
            size = sum(each.stat().st_size for each in files)
        except OSError:
            return 0
        # The two readings belong together only if the first has not changed meanwhile.
        later = int(re.search(r"RssAnon:\s*(\d+)", (process / "status").read_text())[1]) << 10
        return min(anonymous, later) + size

    np.save("x.npy", np.arange(64, dtype="float32")[:, None])
    before, peak = held(), 0
    flags = "--data", "x.npy", "--batch-size", "1", "-o", f"p.{suffix}"
    with subprocess.Popen([GPUD, "predict", "net", *flags]) as command:
        while command.poll() is None:
            peak = max(peak, held())
    assert peak - before < 1.5 * (256 << 20)
    assert zipfile.ZipFile(f"p.{suffix}").testzip() is None
    found = load(f"p.{suffix}")
    found = found if suffix == "pt" else found["output"]
    assert found.equal(torch.arange(64.0)[:, None].expand(64, 1 << 20))


class Harmful:
    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


def test_state_dicts_load_as_people_save_them_and_in_part():
    state = dict(sources.build().state_dict())
    torch.save({"epoch": 3, "model": {f"module.{k}": v for k, v in state.items()}}, "nested.pt")
    torch.save(state, "old.pt", _use_new_zipfile_serialization=False)
    for name in ("nested.pt", "old.pt"):
        create("build", "--weights", name)
        cli("export", "net", "-o", "w.pt")
        assert_same(load("w.pt"), state)

    torch.save({"0.weight": Harmful()}, "harmful.pt")
    assert "loads only tensors" in create("build", "--weights", "harmful.pt", check=False).stderr
    assert not os.path.exists("ran")

    del state["1.bias"]
    torch.save(state | {"3.bias": torch.zeros(9), "extra": torch.zeros(1)}, "part.pt")
    assert "--partial-weights" in create("build", "--weights", "part.pt", check=False).stderr
    assert create("build", "--weights", "part.pt", "--partial-weights").stderr.splitlines() == [
        "gpud: not loaded, since the file lacks them: 1.bias",
        "gpud: not loaded, since their shapes differ: 3.bias",
        "gpud: not used, since the model lacks them: extra",
    ]
    cli("export", "net", "-o", "w.pt")
    assert load("w.pt")["3.weight"].equal(state["3.weight"])
    refused = create("Masked", "--weights", "part.pt", "--partial-weights", check=False)
    assert "does not fit the model" in refused.stderr
