"""The same cells in today's kernel, and in one with Google Colab's much older packages."""

import json
import sys
from pathlib import Path

import gpud
import nbformat
import pytest
from notebooks import NotebookClient, shown, text, widgets
from support import GPUD, PATIENCE

COLAB = Path(sys.prefix, "colab/bin/python")
VIEW = "application/vnd.jupyter.widget-view+json"

CELLS = {
    "start": """
%load_ext gpud
import gpud, importlib.util, ipywidgets
import matplotlib.pyplot as plt
from IPython.display import HTML, clear_output, display
from tqdm.auto import tqdm
learn = gpud.learner(dict, name="table")
print(importlib.util.find_spec("comm") is not None)
""",
    "display": """
def show(_):
    print("erased")
    clear_output()
    print("kept")
    display(HTML("first"), display_id=True).update(HTML("second"))
gpud.apply(learn, show)
""",
    "bar": "gpud.apply(learn, lambda _: sum(tqdm(range(7))))",
    "figure": "gpud.apply(learn, lambda _: plt.plot([1]) and None)",
    "magic": "%%gpud cells\n6 * 7",
    "traceback": """
def fail(_):
    return 1 / (6 - 6)
try:
    gpud.apply(learn, fail)
except ZeroDivisionError as error:
    print(error.__cause__)
""",
    "widgets": """
def make(table):
    table.update(slider=ipywidgets.IntSlider(3, max=99), out=ipywidgets.Output())
    display(table["slider"], table["out"], ipywidgets.Image(value=b"pixels"))
    with table["out"]:
        print("captured")
gpud.apply(learn, make)
""",
    "park": """
before = gpud.info(learn).pid
gpud.park(learn)
gpud.apply(learn, lambda table: setattr(table["slider"], "value", 42))
print(gpud.info(learn).pid != before, gpud.info(learn).cold_reason, learn.destroy().verified)
""",
}


@pytest.fixture(params=["newest", "colab"])
def kernel(request, tmp_path, monkeypatch):
    if request.param == "newest":
        return "python3"
    if not COLAB.exists():
        pytest.skip(f"needs {COLAB}, which `make test` installs")
    # Only gpud is lent to it: the folder around that has newer packages.
    (tmp_path / "lent").mkdir()
    (tmp_path / "lent/gpud").symlink_to(Path(gpud.__file__).parent)
    argv = [str(COLAB), "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    env = {"PYTHONPATH": str(tmp_path / "lent"), "GPUD_BINARY": GPUD}
    (spec := tmp_path / "kernels/colab").mkdir(parents=True)
    (spec / "kernel.json").write_text(json.dumps({"argv": argv, "env": env, "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    return "colab"


def test_output_figures_and_widgets_reach_the_notebook(kernel, no_torch):
    cells = {name: nbformat.v4.new_code_cell(source.strip()) for name, source in CELLS.items()}
    book = nbformat.v4.new_notebook(cells=list(cells.values()))
    NotebookClient(book, kernel_name=kernel, timeout=PATIENCE).execute()
    cells, states = dict(zip(cells, book.cells, strict=True)), widgets(book)

    assert text(cells["start"]) == f"{kernel != 'colab'}\n"
    assert text(cells["display"]).startswith("kept\n")
    assert shown(cells["display"], "text/html") == ["second"]
    assert len(shown(cells["bar"], VIEW)) == 1
    assert any(each.get("value") == each.get("max") == 7 for each in states)
    assert len(shown(cells["figure"], "image/png")) == 1
    assert text(cells["magic"]) == "42"
    assert "return 1 / (6 - 6)" in text(cells["traceback"])
    assert [each.output_type for each in cells["widgets"].outputs] == ["display_data"] * 3
    assert "captured" in str([each.get("outputs") for each in states])
    assert "cGl4ZWxz" in json.dumps(book.metadata.widgets), "the image's bytes, in base64"
    assert text(cells["park"]) == "True None True\n"
    assert [each["value"] for each in states if each.get("max") == 99] == [42]
