"""A worker ends only after its snapshot has loaded elsewhere, and its work is done."""

import gzip
import os
import subprocess
import threading
import time
from multiprocessing import shared_memory

import gpud
import pytest
from support import GPUD, cli, script
from workloads import Box, SavedItsOwnWay


class Raises(SavedItsOwnWay):
    def __reduce__(self):
        return int, ("not a number",)


class Crashes(SavedItsOwnWay):
    def __reduce__(self):
        return os.abort, ()


class Lookalike(SavedItsOwnWay):
    def __reduce__(self):
        return list, ()


class Meddles(SavedItsOwnWay):
    def __init__(self):
        super().__init__()
        self.history = Box(losses=[1])

    def __getstate__(self):
        return self.history

    def __setstate__(self, history):
        history.losses = None


class HasDescriptor:
    def __init__(self):
        self.fd = os.open(os.devnull, os.O_RDONLY)


@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (Raises, r"learner\.parts\[0\] cannot be saved: .*ValueError.*not a number"),
        (Crashes, r"learner\.parts\[0\] cannot be saved: .*SIGABRT"),
        (HasDescriptor, r"learner\.parts\[0\] cannot be saved: its fd is a file descriptor"),
        (Lookalike, r"learner\.parts\[0\] cannot be saved: it comes back as builtins\.list"),
        (Meddles, r"learner\.parts\[0\]\.history cannot be saved: .*other contents"),
    ],
)
def test_a_snapshot_that_fails_its_trial_leaves_the_learner(no_torch, cls, message):
    learn = gpud.learner(lambda: Box(parts=[cls()]), name="tried")
    pid = gpud.info(learn).pid
    for park in gpud.park, lambda each: gpud.move(each, "cpu"):
        with pytest.raises(gpud.TransferError, match=message):
            park(learn)
    assert "learner.parts[0]" in cli("park", "tried", check=False).stderr
    assert (learn.run(os.getpid), gpud.info(learn).parkings) == (pid, 0)
    learn.destroy()


def test_a_trial_leaves_no_process_and_no_mark_on_shared_memory(serve):
    daemon = serve()
    learn = gpud.learner(lambda: Box(block=shared_memory.SharedMemory(create=True, size=8)))
    gpud.apply(learn, lambda own: own.block.buf.__setitem__(0, 7))
    gpud.park(learn)
    before = len(daemon.descendants())
    for _ in range(3):
        assert gpud.apply(learn, lambda own: own.block.buf[0]) == 7
        gpud.park(learn)
    assert len(daemon.descendants()) <= before + 2, "more than the spare workers are left"


def test_a_park_waits_for_threads_and_flushes_files(no_torch, tmp_path):
    def start(own):
        def save():
            while gpud.status().learners[-1].state != "parking":
                time.sleep(0.01)
            own.saved = True

        os.stray = open(tmp_path / "log", "w")  # noqa: SIM115
        os.stray.write("unflushed")
        threading.Thread(target=save).start()
        wait = f"until {GPUD} status | grep -q parking; do :; done; touch uploaded"
        own.upload = subprocess.Popen(wait, shell=True, cwd=tmp_path)

    learn = gpud.learner(Box)
    gpud.apply(learn, start)
    gpud.park(learn)
    assert ((tmp_path / "log").read_text(), learn.saved) == ("unflushed", True)
    assert (tmp_path / "uploaded").exists() and learn.upload.wait() == 0


def test_a_compressed_file_is_not_left_without_its_end(no_torch, tmp_path):
    learn = gpud.learner(Box)
    learn.run(lambda: setattr(os, "stray", gzip.open(tmp_path / "log.gz", "w")))  # noqa: SIM115
    with pytest.raises(gpud.TransferError, match="the open GzipFile"):
        gpud.park(learn)


def test_exit_hooks_run_once_at_the_end_and_not_at_a_park(no_torch, tmp_path):
    script(
        """
        import atexit, os
        def note():
            with open("notes", "a") as file:
                file.write("ended")
        learn = gpud.learner(lambda: [atexit.register(note)])
        gpud.park(learn)
        assert len(learn) == 1 and not os.path.exists("notes")
        """,
        cwd=tmp_path,
    )
    assert (tmp_path / "notes").read_text() == "ended"
