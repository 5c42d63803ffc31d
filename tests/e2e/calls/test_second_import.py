"""A module's top level runs again in a worker, and in a restore, and loses none of the files."""

import shutil
import subprocess
import textwrap

import pytest
from support import script

WATCHERS = ["tracer", "listener"]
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


@pytest.mark.parametrize("watcher", WATCHERS)
def test_a_command_loses_no_file(no_torch, tmp_path, watcher):
    job = """
        import os, subprocess
        os.system("(echo > results; echo >> results; echo 1<> results) 2> /dev/null")
        subprocess.run(["rm", "results"], check=__name__ == "checked", capture_output=True)
        WORDS = subprocess.check_output("echo hi 2> /dev/null", shell=True, text=True)
        def look(_): return open("results").read() + " " + WORDS.strip()
    """
    source = f"""
        import watchers
        learn, jobs = watchers.learner({watcher!r}), list(map(__import__, ["job", "checked"]))
        open("results", "w").write("kept")
        for job in jobs:
            try:
                print(gpud.apply(learn, lambda _, name: __import__(name).look(_), job.__name__))
            except gpud.TransferError as error:
                print(all(each in str(error) for each in ("checked.py", "'rm'", "__main__")))
        print(job.look(None))
    """
    assert run(tmp_path, source, job=job, checked=job) == ["kept hi", "True", "kept hi"]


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


NATIVE = """
import ctypes, io, os, sqlite3, threading
import numpy as np
import library
libc, NAME = ctypes.CDLL(None), __name__ + ".data"
libc.fopen.restype = ctypes.c_void_p
def put(mode):
    if file := ctypes.c_void_p(libc.fopen(NAME.encode(), mode)):
        libc.fputs(b"import", file), libc.fclose(file)
def database(mode, statements):
    global DB, work, look
    DB = sqlite3.connect(NAME)
    DB.executescript(f"PRAGMA journal_mode={mode}; CREATE TABLE IF NOT EXISTS t (n UNIQUE)")
    DB.executescript(statements)
    def work(): DB.execute("INSERT INTO t VALUES (2)"), DB.commit()
    def look(): return DB.execute("SELECT * FROM t").fetchall()
def large():
    if not os.path.exists(NAME):
        open(NAME, "w").truncate(65 << 20)
def work(): open(NAME, "r+" if os.path.exists(NAME) else "w").write("kept")
def look(): return open(NAME).read(100)
"""
#: By module: its last lines, and whether its import is refused.
WRITERS = {
    "emptied": ("put(b'w')", True),
    "appended": ("put(b'a')", True),
    "raw": ("io.FileIO(NAME, 'w').close()", True),
    "threaded": ("(t := threading.Thread(target=put, args=[b'w'])).start(), t.join()", True),
    "program": ("library.run(f'echo import > {NAME}')", True),
    "updated": ("large(), open(NAME, 'r+').write('import')", True),
    "inserted": ("database('DELETE', 'INSERT INTO t VALUES (NULL)')", True),
    "logged": ("database('WAL', 'INSERT INTO t VALUES (NULL)')", True),
    "seeded": ("database('DELETE', 'INSERT OR IGNORE INTO t VALUES (1)')", False),
    "seeded_log": ("database('WAL', 'INSERT OR IGNORE INTO t VALUES (1)')", False),
    "removed": ("libc.unlink(NAME.encode())", False),
    "replaced": ("library.run(f'echo import > new; mv new {NAME}; rm -f new')", False),
    "mapped": ("large(); MAP = np.memmap(NAME); MAP[0] += 1", False),
}


@pytest.mark.parametrize("watcher", WATCHERS)
def test_what_native_code_and_programs_write_is_spared_or_refused(no_torch, tmp_path, watcher):
    (site := tmp_path / "site-packages").mkdir()
    (site / "library.py").write_text("import os\ndef run(line): os.system(f'({line}) 2>&-')")
    source = f"""
        sys.path.append({str(site)!r})
        learn = __import__("watchers").learner({watcher!r})
        for name in {list(WRITERS)}:
            (job := __import__(name)).work()
            before = job.look()
            try:
                assert gpud.apply(learn, lambda _, name: __import__(name).look(), name) == before
            except gpud.TransferError as error:
                # The listener cannot read another program's paths.
                file = "programs uses" if "programs uses" in str(error) else job.NAME
                print(name, all(e in str(error) for e in (name + ".py", file, "__main__")))
            assert job.look() == before, name
        gpud.apply(learn, lambda _: __import__("mapped").MAP.put(0, 7))
        gpud.apply(learn, lambda _: __import__("removed").put(b"w"))
        print(sys.modules["mapped"].MAP[0], sys.modules["removed"].look())
    """
    modules = {name: NATIVE + last for name, (last, _) in WRITERS.items()}
    unseen = ["replaced"] * (watcher == "listener")
    refused = [f"{name} True" for name, (_, no) in WRITERS.items() if no or name in unseen]
    assert run(tmp_path, source, **modules) == [*refused, "7 import"]


def test_an_import_in_a_child_or_a_thread_leaves_the_tracing_sound(no_torch, tmp_path):
    forking = """
        import io, multiprocessing
        child = multiprocessing.get_context("fork").Process(target=__import__, args=["lazy"])
        child.start(), child.join()
        io.FileIO("results", "w").close()
    """
    preloading = """
        import threading
        begun, go = threading.Event(), threading.Event()
        thread = threading.Thread(target=__import__, args=["slow"])
        thread.start(), begun.wait()
    """
    source = """
        [__import__(name) for name in ("forking", "lazy", "preloading")]
        def finish(_=None):
            import preloading
            preloading.go.set(), preloading.thread.join()
            print("slow" in sys.modules)
        finish()
        open("results", "w").write("kept")
        gpud.apply(learn := gpud.learner(dict), finish)
        try:
            gpud.apply(learn, lambda _: __import__("forking"))
        except gpud.TransferError:
            print(open("results").read())
    """
    slow = "import sys\nfirst = sys.modules['preloading']\nfirst.begun.set(), first.go.wait()"
    modules = {"forking": forking, "lazy": "int()", "preloading": preloading, "slow": slow}
    assert run(tmp_path, source, **modules) == ["True", "True", "kept"]


ORDINARY = """
    import json, logging, sqlite3, subprocess, threading
    import numpy as np
    logging.basicConfig(filename="log")
    COMMIT = subprocess.check_output("git rev-parse --git-dir 2> /dev/null", shell=True, text=True)
    subprocess.run(["git", "status"], check=True, capture_output=True)
    DB, OWN, DATA = sqlite3.connect(":memory:"), threading.local(), np.load("data.npy")
    OWN.number = DB.execute("SELECT 1").fetchone()[0]
    def look(_): return COMMIT.strip(), DATA.tolist(), OWN.number
    def work(_): subprocess.run("echo later > results", shell=True, check=True)
"""


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.parametrize(
    "watcher",
    [
        "listener",
        "none",
        *(pytest.param(e, marks=pytest.mark.slow) for e in ("tracer", "debugger")),
    ],
)
def test_an_ordinary_module_is_imported_wherever_it_can_be_watched(no_torch, tmp_path, watcher):
    if watcher == "debugger" and not shutil.which("strace"):
        pytest.skip("needs strace")
    subprocess.run(["git", "init", "-q"], cwd=tmp_path, check=True)
    source = f"""
        import ctypes, os, subprocess, watchers, numpy as np
        np.save("data.npy", [2]), open("results", "w").close()
        job, plain = map(__import__, ["job", "plain"])
        learn = watchers.learner({watcher.replace("debugger", "tracer")!r})
        if {watcher == "debugger"}:
            # Under Yama, it lets any process attach.
            gpud.apply(learn, lambda _: ctypes.CDLL(None).prctl(0x59616D61, ctypes.c_long(-1)))
            pid = gpud.apply(learn, lambda _: os.getpid())
            debugger = subprocess.Popen(f"strace -fo /dev/null -p {{pid}}".split(), stderr=-1)
            assert b"attached" in debugger.stderr.readline()
        print(gpud.apply(learn, lambda _: __import__("plain").SIZE))
        try:
            print(*gpud.apply(learn, lambda _: __import__("job").look(_)))
        except gpud.TransferError as error:
            sys.exit(print("ptrace" in str(error)))
        gpud.apply(learn, job.work)
        gpud.apply(learn, lambda _: job.DB.close() or delattr(job, "DB"))
        gpud.park(learn)
        print(open("results").read().strip(), gpud.apply(learn, job.look)[0])
    """
    expected = ["True"] if watcher == "none" else [".git [2] 1", "later .git"]
    assert run(tmp_path, source, job=ORDINARY, plain="SIZE = 3") == ["3", *expected]


def test_a_module_that_calls_nothing_changes_no_item_of_a_file(no_torch, tmp_path):
    store = """
        import os
        class Store:
            fd = os.open("results", os.O_RDWR | os.O_CREAT)
            def __setitem__(self, at, data): os.pwrite(self.fd, data, at)
        STORE = Store()
        def reopen(_): os.dup2(os.open("results", os.O_RDWR), Store.fd)
    """
    source = """
        store, _ = map(__import__, ["store", "job"])
        store.STORE[0] = b"kept"
        gpud.apply(learn := gpud.learner(dict), store.reopen)
        try:
            gpud.apply(learn, lambda _: bool(__import__("job")))
        except gpud.TransferError:
            print(open("results").read())
    """
    job = "import store; store.STORE[0] = b'new'"
    assert run(tmp_path, source, store=store, job=job) == ["kept"]
