"""A torch that is too old, played by changing the version of the one that is installed."""

import pytest
from support import ROOT, cli, script, status

REFUSAL = "gpud needs torch 2.3 or later"
ATTEMPT = """
    import torch
    torch.__version__ = sys.argv[1]
    try:
        print(gpud.learner(list, [42])[0])
    except gpud.InvalidRequest as error:
        print(error)
"""


@pytest.mark.parametrize("version", ["2.2.2+cu121", "2.3.0a0+6ddf5cf"])
def test_only_an_older_torch_is_refused(no_torch, version):
    out = script(ATTEMPT, version)
    if version.startswith("2.3"):
        assert out == "42\n"
    else:
        assert REFUSAL in out and version in out and "pip install 'torch>=2.3'" in out


def test_an_fp16_model_is_refused_on_an_older_torch(serve, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import torch\ntorch.__version__ = '2.2.2'")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    serve()
    model = f"{ROOT}/examples/digits/model.py:build"
    done = cli("create", "net", "--model", model, "--precision", "fp16", check=False)
    assert done.returncode == 1 and REFUSAL in done.stderr
    assert status()["learners"] == []
