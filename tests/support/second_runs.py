"""Runs programs whose modules a worker imports again, under each of gpud's two watchers."""

import textwrap

import pytest
from support import script

START = """
import os, watchers
learn = watchers.learner(os.environ.setdefault("WATCHER", sys.argv[1]))
def load(name):
    try:
        gpud.apply(learn, lambda _: bool(__import__(name)))
    except gpud.TransferError as error:
        return str(error)
    return ""
"""


@pytest.fixture(params=["tracer", pytest.param("listener", marks=pytest.mark.slow)])
def run(request, no_torch, tmp_path):
    """Runs a script beside the given modules. Its `load` gives the text of a refusal."""

    def run(source, **modules):
        for name, text in modules.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        return script(START + textwrap.dedent(source), request.param, cwd=tmp_path).splitlines()

    return run
