"""A normal end runs the finalisers that plain Python would, in its order, also after a parking."""

import dbm.dumb
import gc
import logging.handlers
import os
import shelve
import tempfile
import threading
import wave
import weakref
import zipfile
from pathlib import Path

import gpud
import pytest
from support import PATIENCE, script, start_script
from workloads import Box, sleep_for_ever


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, no_torch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)


def kinds():
    """For each kind of object, how to make one, and whether it has been finalised."""

    def archive():
        made = zipfile.ZipFile("out", "w")
        made.writestr("part", "done")
        return made

    def sound():
        made = wave.open("out", "wb")  # noqa: SIM115
        made.setparams((1, 1, 8000, 0, "NONE", ""))
        made.writeframesraw(b"do"), made.writeframesraw(b"ne")
        return made

    def shelf():
        # Some Pythons would choose a native database, which cannot be parked.
        made = shelve.Shelf(dbm.dumb.open("out"), writeback=True)  # noqa: SIM115
        made["steps"] = []
        made["steps"].append("done")
        return made

    def log():
        target = logging.FileHandler("out", delay=True)
        logging.getLogger("held").addHandler(logging.handlers.MemoryHandler(9, target=target))
        logging.getLogger("held").warning("done")

    def finalizer():
        weakref.finalize(made := Box(), Path("out").touch)
        return made

    def read(opened, check):
        with opened:
            return check(opened)

    return {
        archive: lambda: zipfile.is_zipfile("out"),
        sound: lambda: read(wave.open("out"), lambda f: f.readframes(9) == b"done"),
        shelf: lambda: read(shelve.open("out"), lambda f: f["steps"] == ["done"]),
        log: Path("out").exists,
        finalizer: Path("out").exists,
        (lambda: tempfile.TemporaryDirectory(dir=os.getcwd())): lambda: not os.listdir(),
    }


@pytest.mark.parametrize(("make", "is_finalised"), kinds().items())
def test_a_parked_learner_comes_back_for_a_librarys_finalisers(make, is_finalised):
    with gpud.learner(lambda: [make()]) as learn:
        gpud.park(learn)
    assert is_finalised()


def test_a_parked_learner_comes_back_for_the_hook_of_a_users_module():
    Path("hooked.py").write_text(
        "import atexit, pathlib\nrows = []\n"
        "atexit.register(lambda: rows and pathlib.Path('rows').write_text(repr(rows)))"
    )
    with gpud.learner(lambda: [__import__("hooked").rows.append(1)]) as learn:
        gpud.park(learn)
    assert Path("rows").read_text() == "[1]"


def test_an_ordinary_learner_stays_parked_at_its_end(monkeypatch):
    def train():
        import torch

        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.AdamW(model.parameters())
        loader = torch.utils.data.DataLoader(torch.ones(4, 2))
        model(next(iter(loader))).sum().backward()
        optimizer.step()
        return Box(model=model, optimizer=optimizer, loader=loader)

    monkeypatch.setenv("GPUD_PRELOAD", "torch")
    with gpud.learner(train) as learn:
        gpud.park(learn)
    assert learn.destroy().processes == 0


def test_a_parked_learner_that_cannot_have_its_gpu_is_finalised_on_cpu(gpus):
    class Saver:
        def __del__(self):
            Path("saved").write_text(os.environ.get("GPUD_GPUS", ""))

    gpus.serve()
    with gpud.learner(Saver, device="cuda:0", exclusive=True, queue_timeout=0) as learn:
        gpud.park(learn)
        other = gpud.learner(Box, device="cuda:0", exclusive=True)
    assert (Path("saved").read_text(), other.echo(1)) == ("", 1)


def test_finalisers_that_are_skipped_are_reported(capsys, monkeypatch):
    # A library, since only those are imported again.
    (library := Path("site-packages").absolute()).mkdir()
    monkeypatch.syspath_prepend(library)
    (library / "fragile.py").write_text("class Saver:\n    def __del__(self): pass")
    with gpud.learner(lambda: __import__("fragile").Saver()) as learn:
        gpud.park(learn)
        (library / "fragile.py").write_text("raise SystemError")
    assert "its finalisers were skipped" in capsys.readouterr().err


def test_copies_of_the_clients_objects_are_never_finalised():
    source = """
        from pathlib import Path
        class Workspace:
            def __init__(self, name):
                self.path = Path(name)
                self.path.touch()
            def __del__(self):
                self.path.unlink()
        shared, passed = Workspace("global"), Workspace("argument")
        def use(given):
            return [shared, given, Workspace("own")]
        gpud.isolated(lambda given: len(use(given)))(passed)
        with gpud.learner(use, passed) as learn:
            gpud.park(learn)
        print(*sorted(map(str, Path().iterdir())))
    """
    assert script(source) == "argument global\n"


def test_an_object_is_finalised_before_what_it_holds_wherever_it_is():
    source = """
        import io, zipfile
        class File:
            def __init__(self):
                self.file = open("metrics", "w")
            def __del__(self):
                self.file.close()
        class Batcher:
            def __init__(self, out):
                self.outs = [out]
            def __del__(self):
                self.outs[0].file.write("loss")
        def run():
            global log
            log = Batcher(File())
            File.archive = zipfile.ZipFile("archive", "w")
            File.part = io.TextIOWrapper(File.archive.open("part", "w"))
            File.part.write("done")
        gpud.isolated(run)()
    """
    script(source)
    with zipfile.ZipFile("archive") as archive:
        assert (Path("metrics").read_text(), archive.read("part")) == ("loss", b"done")


WORKSPACE = """
import os, tempfile
class Workspace:
    def __init__(self):
        open("file", "w").close()
    def __del__(self, remove=os.remove):
        remove("file")
"""
COPIES = {
    "shared": "own = Workspace(); gpud.isolated(id)(gpud.share(own))",
    "fetched": "own = gpud.learner(Workspace); gpud.fetch(own)",
    "held by its class": "Workspace.own = own = Workspace(); gpud.isolated(id)(own)",
    "returned": "own = gpud.isolated(lambda: Workspace())()",
    "returned folder": "own = gpud.isolated(lambda: [tempfile.TemporaryDirectory(dir='.')])()",
}


@pytest.mark.parametrize("copy", COPIES)
def test_an_object_and_its_copy_are_finalised_once_and_no_sooner(copy):
    client = start_script(f"{WORKSPACE}\n{COPIES[copy]}\nprint(len(os.listdir()))")
    assert client.communicate(timeout=PATIENCE) == ("1\n", "")
    assert os.listdir() == []


def test_what_a_daemon_thread_is_using_is_not_finalised():
    class Prefetcher:
        def __init__(self):
            self.thread = threading.Thread(target=self.fill, daemon=True)
            self.thread.start()

        def fill(self):
            sleep_for_ever()

        def __del__(self):
            self.thread.join()

    assert gpud.isolated(lambda: Prefetcher().thread.is_alive())()


def test_in_a_cycle_the_older_object_is_finalised_first():
    class Part:
        def __init__(self, name, owner=None):
            self.name, self.owner = name, owner

        def add(self, name):
            gc.collect()
            self.part = Part(name, self)

        def __del__(self):
            with open("order", "a") as file:
                print(self.name, file=file)

    with gpud.learner(Part, "trainer") as learn:
        learn.add("logger")
    assert Path("order").read_text().split() == ["trainer", "logger"]
