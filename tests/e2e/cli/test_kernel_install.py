"""`gpud kernel install` and `uninstall`, read back by Jupyter's own code."""

import json
import sys
import venv
from pathlib import Path

import pytest
from jupyter_client.kernelspec import KernelSpecManager
from support import ROOT, cli

SHIPPED = "share/jupyter/kernels/gpud/kernel.json"


@pytest.fixture(autouse=True)
def own_jupyter(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path / "data"))


def test_jupyter_finds_the_kernel_until_it_is_uninstalled(tmp_path):
    cli("kernel", "install", "--name", "Small")
    cli("kernel", "install", "--name", "Small", "--memory", "8GiB", "--device", "cuda:1")
    spec = KernelSpecManager().get_kernel_spec("small")
    python, *rest = spec.argv
    assert Path(python).parent == Path(sys.executable).parent
    assert " ".join(rest) == "-m gpud_kernel -f {connection_file} --memory 8GiB --device cuda:1"
    assert (spec.display_name, spec.interrupt_mode) == ("Python (Small)", "message")
    assert spec.metadata["debugger"]
    cli("kernel", "uninstall", "--name", "small")
    assert list((tmp_path / "data/kernels").iterdir()) == []
    assert "there is no kernel" in cli("kernel", "uninstall", "--name", "small", check=False).stderr

    cli("kernel", "install", "--prefix", tmp_path, "--display-name", "Mine")
    assert json.loads((tmp_path / SHIPPED).read_text())["display_name"] == "Mine"


@pytest.mark.parametrize("action", ["install", "uninstall"])
def test_a_kernel_of_someone_elses_is_left_alone(tmp_path, action):
    (spec := tmp_path / SHIPPED).parent.mkdir(parents=True)
    spec.write_text(text := (ROOT / "wheel-data/data" / SHIPPED).read_text())
    done = cli("kernel", action, "--prefix", tmp_path, check=False)
    assert (done.returncode, spec.read_text()) == (1, text)
    assert "was not written by `gpud kernel install`" in done.stderr


def test_what_would_not_start_is_refused(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    for flag, value, complaint in [
        ("--memory", "8", "8"),
        ("--memory", "1KiB", "cannot run in"),
        ("--device", "gpu0", "unknown device"),
        ("--name", "..", "cannot be a kernel's name"),
        ("--name", "a/b", "cannot be a kernel's name"),
        ("--python", tmp_path / "bare/bin/python", "lacks ipykernel and gpud_kernel"),
    ]:
        done = cli("kernel", "install", flag, value, check=False)
        assert done.returncode == 1 and complaint in done.stderr, done.stderr
    assert not (tmp_path / "data").exists()


def test_the_wheel_ships_the_kernel():
    assert KernelSpecManager().get_kernel_spec("gpud").display_name == "Python (gpud)"
