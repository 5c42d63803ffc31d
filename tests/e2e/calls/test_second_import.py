"""A module's top level runs again in a worker, and in a restore, and loses none of the files."""

import ctypes
import textwrap

import pytest
from support import script

JOB = """
import ctypes, json, logging, os, pathlib, shutil, tarfile, threading
import numpy as np
from os import remove
# It cannot be saved, so a restore imports the module again.
LENGTH = ctypes.CDLL(None).strlen
np.save("scores.npy", np.zeros(2))
np.savetxt("text", [0])
FIRST = np.load("scores.npy")
OUT = np.memmap("out.dat", mode="w+", shape=(3,), dtype="i4")
OUT[:] = -1
BOTH, LOG = open("both", "w+"), open("log", "w")
print("header", file=LOG, flush=True)
logging.basicConfig(filename="logged", filemode="w", format="%(message)s")
if os.path.exists("out"):
    shutil.move("out", "out.old")
os.makedirs("out")
pathlib.Path("new").write_text("import")
os.replace("new", "replaced")
os.close(os.open("low", os.O_WRONLY | os.O_CREAT | os.O_TRUNC))
tarfile.open("tar", "w").close()
thread = threading.Thread(target=lambda: open("threaded", "w").close())
thread.start(), thread.join()
if os.path.exists("removed"):
    remove("removed")
if not os.path.exists("cache"):
    pathlib.Path("cache").write_text("made")

def mend(_, at, text):
    LOG.seek(at), LOG.write(text), LOG.flush()

def step(_, n):
    OUT[n] = n
    print(n, file=LOG, flush=True)
    logging.warning(n)
    return FIRST.tolist()
"""


def run(folder, source, **modules):
    for name, text in modules.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))
    return script(source, cwd=folder).splitlines()


def test_what_python_writes_is_spared(no_torch, tmp_path):
    source = """
        import job, os, numpy as np
        np.save("scores.npy", np.ones(2))
        names = "out/best", "text", "replaced", "low", "tar", "threaded", "removed"
        for name in names:
            open(name, "w").write("kept")
        print("kept", end="", file=job.BOTH, flush=True)
        os.remove("cache")
        learn = gpud.learner(dict)
        print(gpud.apply(learn, job.step, 0))
        job.step(None, 1)
        gpud.park(learn)
        gpud.apply(learn, job.step, 2)
        print({open(name).read() for name in (*names, "both")}, np.load("scores.npy"), job.OUT)
        print(*(open(name).read().split() for name in ("log", "logged", "cache")))
        job.mend(None, 0, "H"), gpud.apply(learn, job.mend, 1, "E")
        print(open("log").read().split()[0], os.path.exists("out.old"), os.path.exists("new"))
    """
    assert run(tmp_path, source, job=JOB) == [
        "[0.0, 0.0]",
        "{'kept'} [1. 1.] [0 1 2]",
        "['header', '0', '1', '2'] ['0', '1', '2'] ['made']",
        "HEader False False",
    ]


def test_what_torch_saves_is_spared(tmp_path):
    job = """
        import torch
        torch.save(torch.zeros(1), "best.pt")
        def save(): torch.save(torch.load("best.pt") + 1, "best.pt")
    """
    source = """
        import job, torch
        job.save(), gpud.isolated(job.save)()
        print(torch.load("best.pt").item())
    """
    assert run(tmp_path, source, job=job) == ["2.0"]


REFUSED = """
    import job
    job.work()
    try:
        print(gpud.isolated(job.look)())
    except gpud.TransferError as error:
        print("job.py" in str(error), "results" in str(error), "__main__" in str(error))
    print(job.look())
"""


@pytest.mark.skipif(ctypes.CDLL(None).syscall(444, 0, 0, 1) < 1, reason="needs Landlock")
@pytest.mark.parametrize(("check", "first"), [(False, "kept hi"), (True, "True True True")])
def test_a_command_loses_no_file(no_torch, tmp_path, check, first):
    job = f"""
        import os, subprocess
        os.system("(echo > results) 2> /dev/null")
        subprocess.run(["rm", "results"], check={check}, capture_output=True)
        WORDS = subprocess.check_output(["echo", "hi"], text=True)
        def work(): open("results", "w").write("kept")
        def look(): return open("results").read() + " " + WORDS.strip()
    """
    assert run(tmp_path, REFUSED, job=job) == [first, "kept hi"]


@pytest.mark.parametrize(
    ("statement", "first"), [("SELECT 1", "[(1,)]"), ("DELETE FROM results", "True True True")]
)
def test_a_database_loses_no_row(no_torch, tmp_path, statement, first):
    job = f"""
        import sqlite3
        DB = sqlite3.connect("db", isolation_level=None)
        DB.executescript("CREATE TABLE IF NOT EXISTS results (n); {statement}")
        def work(): DB.execute("INSERT INTO results VALUES (1)")
        def look(): return DB.execute("SELECT * FROM results").fetchall()
    """
    assert run(tmp_path, REFUSED, job=job) == [first, "[(1,)]"]


def test_a_write_that_cannot_be_redirected_is_refused(no_torch, tmp_path):
    job = """
        import io
        io.FileIO("results", "w").close()
        def work(): open("results", "w").write("kept")
        def look(): return open("results").read()
    """
    assert run(tmp_path, REFUSED, job=job) == ["True True True", "kept"]
