"""A destroy loses nothing that a finished call has written to a plain file."""

import gzip
import os
import signal
from pathlib import Path

import gpud
import pytest
from support import eventually


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, no_torch):
    monkeypatch.chdir(tmp_path)


def writer(name):
    learn = gpud.learner(lambda: [open(name, "w")])  # noqa: SIM115
    gpud.apply(learn, lambda files: files[0].write("0.5\n"))
    return learn


def test_a_destroy_right_after_a_call_keeps_what_it_wrote():
    writer("one").destroy()
    learners = [writer("two"), writer("three")]
    assert len(gpud.destroy_all()) == len(learners)
    assert [Path(name).read_text() for name in ("one", "two", "three")] == ["0.5\n"] * 3


def test_an_idle_worker_flushes_each_plain_file_and_no_compressed_one():
    def reopen(files):
        files[0].close()
        files[:] = open("log", "ab"), gzip.open("packed", "wt")  # noqa: SIM115
        files[0].write(b"0.25\n"), files[1].write("0.25\n")

    learn = writer("log")
    eventually(lambda: Path("log").read_text() == "0.5\n")
    gpud.apply(learn, reopen)
    eventually(lambda: Path("log").read_text() == "0.5\n0.25\n")
    gpud.apply(learn, lambda files: files[1].close())
    with gzip.open("local", "wt") as local:
        local.write("0.25\n")
    # The header has the file's name.
    assert Path("packed").read_bytes().partition(b"packed\0")[2] in Path("local").read_bytes()


@pytest.mark.slow
def test_a_stopped_worker_does_not_hold_up_its_destroy():
    learn = writer("log")
    os.kill(gpud.apply(learn, lambda _: os.getpid()), signal.SIGSTOP)
    assert learn.destroy().verified
