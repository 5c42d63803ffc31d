"""Which differences in the environment cost another fork server."""

import sys

import gpud
import pytest
from support import script
from test_workers import fork_server, preload  # noqa: F401
from workloads import Box

WHOLE_COPIES = """
import os
COPIES = [
    dict(os.environ),
    {**os.environ},
    os.environ | {},
    dict(os.environb),
    {name: os.environ[name] for name in os.environ},
    {name: os.getenv(name) for name in list(os.environ)},
    next(value for name, value in os.environ.items() if name == "LAST"),
]
MODE = os.environ.get("MODE")
"""


def test_a_librarys_copy_of_the_whole_environment_depends_only_on_its_own_variables(
    preload,  # noqa: F811
    monkeypatch,
    tmp_path,
):
    preload(WHOLE_COPIES)
    (site := tmp_path / "site-packages").mkdir()
    (tmp_path / "heavy.py").rename(site / "heavy.py")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("UNRELATED", "1")
    monkeypatch.setenv("LAST", "1")
    first = gpud.learner(Box)
    monkeypatch.setenv("UNRELATED", "2")
    assert fork_server(gpud.learner(Box)) == fork_server(first)
    monkeypatch.setenv("MODE", "fast")
    assert gpud.isolated(lambda: sys.modules["heavy"].MODE)() == "fast"
    monkeypatch.setenv("HEAVY_NEW", "set")
    assert gpud.isolated(lambda: sys.modules["heavy"].COPIES[0]["HEAVY_NEW"])() == "set"


def test_the_users_own_copy_is_never_stale(preload, monkeypatch):  # noqa: F811
    preload(WHOLE_COPIES)
    monkeypatch.setenv("LAST", "1")
    for fold in "1", "2":
        monkeypatch.setenv("FOLD", fold)
        assert gpud.isolated(lambda: sys.modules["heavy"].COPIES[0].get("FOLD"))() == fold


def test_fsspec_has_one_server_for_all_gpus_and_still_gets_its_settings(gpus, monkeypatch):
    pytest.importorskip("fsspec")
    gpus.serve()
    monkeypatch.setenv("GPUD_PRELOAD", "fsspec")
    learners = [gpud.learner(Box, device=f"cuda:{index}") for index in range(4)]
    assert len({fork_server(each) for each in learners}) == 1
    monkeypatch.setenv("FSSPEC_FILE_AUTO_MKDIR", "true")
    # In a process that has not imported fsspec, whose own settings the worker would take.
    source = "print(gpud.isolated(lambda: sys.modules['fsspec'].config.conf)())"
    assert script(source) == "{'file': {'auto_mkdir': True}}\n"
