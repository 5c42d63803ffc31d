"""A real browser drives JupyterLab, whose kernel is gpud's and whose GPUs are simulated."""

import json
import os
import re
import shutil
import subprocess
import sys

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright
from support import PATIENCE, ROOT, eventually

CELLS = [
    """\
import gpud, torch
from torch import nn

x, y = torch.randn(256, 2048), torch.randn(256, 1)
model = nn.Sequential(nn.Linear(2048, 4096), nn.ReLU(), nn.Linear(4096, 1)).cuda()
optimizer, losses = torch.optim.Adam(model.parameters(), 1e-4), []
for step in range(5):
    optimizer.zero_grad()
    losses.append(nn.functional.mse_loss(model(x.cuda()), y.cuda()))
    losses[-1].backward()
    optimizer.step()
losses = [round(each.item(), 2) for each in losses]
!nvidia-smi --query-gpu=memory.used --format=csv,noheader,nounits  # MiB""",
    "gpud.destroy(model)",
    """\
!nvidia-smi --query-gpu=memory.used --format=csv,noheader,nounits  # MiB
x.shape, losses""",
    """\
import ipywidgets
clicks, button = [], ipywidgets.Button(description="Count")
@button.on_click
def count(_):
    clicks.append(1)
    button.description = f"{len(clicks)} so far"
button""",
    "%gpud park",
    "import time; print('waiting', flush=True); time.sleep(500)",
    "len(clicks), len(losses)",
]
#: Chromium otherwise looks for its maker's hosts.
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture
def lab(tmp_path):
    """The address of a notebook with those cells."""
    spec = {"name": "gpud", "display_name": "Python (gpud)", "language": "python"}
    cells = list(map(nbformat.v4.new_code_cell, CELLS))
    book = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": spec})
    nbformat.write(book, tmp_path / "train.ipynb")
    folders = ("JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR", "IPYTHONDIR")
    env = os.environ | {name: str(tmp_path / f".{name}") for name in folders}
    env.pop("PYTEST_CURRENT_TEST")
    command = [sys.executable, ROOT / "tests/sim", "--set", "count=1", sys.executable]
    command += ["-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1"]
    command += ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with subprocess.Popen(command, cwd=tmp_path, env=env) as process:
        (file,) = eventually(lambda: list(tmp_path.glob(".JUPYTER_RUNTIME_DIR/jpserver-*.json")))
        server = json.loads(eventually(file.read_text))
        try:
            yield f"{server['url']}doc/tree/train.ipynb?token={server['token']}"
        finally:
            os.kill(server["pid"], 15)
            process.wait(PATIENCE)


@pytest.fixture
def page():
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    assert browser, "install Chromium, and put it on the PATH"
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=browser, args=QUIET)
        page = chromium.new_page(viewport={"width": 1000, "height": 1100})
        page.set_default_timeout(PATIENCE * 1000)
        yield page


def test_train_destroy_park_click_and_interrupt(lab, page, pytestconfig):
    def run(number):
        cell = page.locator(".jp-CodeCell").nth(number)
        cell.locator(".cm-content").click()
        page.keyboard.press("Control+Enter")
        return cell.locator(".jp-OutputArea")

    page.goto(lab)
    expect(page.locator(".jp-Notebook-ExecutionIndicator")).to_have_attribute("data-status", "idle")
    expect(page.locator(".jp-Toolbar-kernelName")).to_have_text("Python (gpud)")
    expect(run(0)).to_have_text(re.compile(r"^\d{3}\s"))
    expect(run(1)).to_contain_text(re.compile(r"freed \d{3}.* on cuda:0 .* verified"))
    after = run(2)
    expect(after).to_contain_text("torch.Size([256, 2048])")
    expect(after).to_contain_text(re.compile(r"^\s*0\s"))
    if picture := pytestconfig.getoption("--picture"):
        bottom = after.bounding_box()
        page.screenshot(
            path=picture,
            clip={"x": 0, "y": 0, "width": 1000, "height": bottom["y"] + bottom["height"] + 6},
        )

    button = run(3).locator("button")
    button.click()
    expect(button).to_have_text("1 so far")
    expect(run(4)).to_contain_text("verified")
    button.click()
    expect(button).to_have_text("2 so far")

    waiting = run(5)
    expect(waiting).to_contain_text("waiting")
    page.locator(
        "[data-command='kernelmenu:interrupt'], [data-command='notebook:interrupt-kernel']"
    ).first.click()
    expect(waiting).to_contain_text("KeyboardInterrupt")
    expect(run(6)).to_contain_text("(2, 5)")
    # The numbers go on, so JupyterLab has seen no restart.
    expect(page.locator(".jp-CodeCell .jp-InputPrompt").nth(6)).to_have_text("[7]:")
