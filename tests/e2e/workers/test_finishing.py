"""At a normal end a worker finishes what the user started. Only a destroy cuts that short."""

import atexit
import gzip
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import shared_memory
from pathlib import Path

import gpud
import pytest
from gpud._runtime import cleanup
from support import GPUD, PATIENCE, cli, eventually, finish, is_gone, start_script, status
from workloads import MIB, Box, sleep_for_ever


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, no_torch):
    monkeypatch.chdir(tmp_path)


TRAINER = """
import atexit, ctypes, gzip, multiprocessing, subprocess, threading, time, weakref, zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

def save(name):
    time.sleep(0.2)
    Path(name).write_text("done")

class Trainer:
    def __init__(self):
        self.cycle, self.log, self.packed = self, open("log", "w"), gzip.open("packed", "wt")
        self.log.write("do"), self.packed.write("done")
        self.archive = zipfile.ZipFile("archive", "w")
        self.archive.writestr("part", "done")
        libc = ctypes.CDLL(None)
        libc.fopen.restype = ctypes.c_void_p
        libc.fputs(b"done", ctypes.c_void_p(libc.fopen(b"from-c", b"w")))
        threading.Thread(target=save, args=["thread"]).start()
        self.pool = ThreadPoolExecutor(1)
        self.pool.submit(save, "pool")
        multiprocessing.get_context("fork").Process(target=save, args=["child"]).start()
        subprocess.Popen("sleep 0.3; printf done > subprocess", shell=True)
        self.filter = subprocess.Popen("sort > filter", shell=True, stdin=subprocess.PIPE)
        self.filter.stdin.write(b"done")
        atexit.register(save, "hook")
        weakref.finalize(self, save, "finalizer")
    def __del__(self):
        self.log.write("ne")
        print("last words")

def train(fails):
    global kept
    kept = Trainer()
    if fails:
        raise KeyError
"""
ENDS = {
    "exit": "learn = gpud.learner(Trainer)",
    "exit by an exception": "learn = gpud.learner(Trainer); sys.excepthook = lambda *_: 0; 1 / 0",
    "exit of a pool's process": (
        "def work(): global learn; learn = gpud.learner(Trainer)\n"
        "multiprocessing.get_context('fork').Process(target=work).start()"
    ),
    "with": "with gpud.learner(Trainer): pass",
    "dropped": "gpud.learner(Trainer); gpud.learner(dict)",
    "isolated": "gpud.isolated(train)(False)",
    "isolated raises": "with suppress(KeyError): gpud.isolated(train)(True)",
    "factory raises": "with suppress(KeyError): gpud.learner(train, True)",
}


@pytest.mark.parametrize("end", ENDS)
def test_a_normal_end_finishes_every_kind_of_work(end):
    # The others must have finished without the help of the script's exit.
    last = "" if "exit" in end else "\nimport os; time.sleep(0.1); os._exit(0)"
    client = start_script(f"from contextlib import suppress\n{TRAINER}\n{ENDS[end]}{last}")
    out, err = client.communicate(timeout=PATIENCE)
    plain = [
        "log",
        "from-c",
        "thread",
        "pool",
        "child",
        "subprocess",
        "filter",
        "hook",
        "finalizer",
    ]
    found = {name: Path(name).exists() and Path(name).read_text().strip() for name in plain}
    assert found == dict.fromkeys(plain, "done"), err
    assert gzip.decompress(Path("packed").read_bytes()) == b"done"
    with zipfile.ZipFile("archive") as archive:
        assert archive.read("part") == b"done"
    assert (out, err) == ("last words\n", "")


def test_finalisers_run_only_once_the_result_has_loaded():
    class Result:
        def __init__(self):
            self.folder = tempfile.TemporaryDirectory(dir=os.getcwd())
            Path(self.folder.name, "weights").write_text("trained")

        def __reduce__(self):
            return Path.read_text, (Path(self.folder.name, "weights"),)

    assert gpud.isolated(Result)() == "trained"
    assert os.listdir() == []


def test_a_dropped_learners_finaliser_may_stop_its_thread(watch):
    class Trainer:
        def __init__(self):
            self.stop = threading.Event()
            threading.Thread(target=self.stop.wait).start()

        def __del__(self):
            self.stop.set()

    events = watch()
    events.learner("ended", id=gpud.info(gpud.learner(Trainer)).id)


def test_a_dropped_learner_can_still_call_back():
    heard = []
    gpud.learner(lambda tell: [atexit.register(tell, "bye")], gpud.ref(heard.append))
    eventually(lambda: heard == ["bye"])


def test_a_learners_threads_finish_before_the_clients_exit_hooks():
    client = start_script("""
        import atexit, pathlib, threading
        def save():
            threading.main_thread().join()
            pathlib.Path("checkpoint").write_text("saved")
        learn = gpud.learner(lambda: [threading.Thread(target=save).start()])
        atexit.register(lambda: print(pathlib.Path("checkpoint").read_text()))
    """)
    assert client.communicate(timeout=PATIENCE) == ("saved\n", "")


def test_a_receipt_counts_what_finalisers_freed():
    with gpud.learner(lambda: Box(weights=b"x" * (100 * MIB))) as learn:
        pass
    assert learn.destroy().freed_bytes >= 100 * MIB


def test_a_parked_learner_comes_back_only_if_it_has_finalisers():
    class Saver:
        def __del__(self):
            Path("saved").touch()

    with gpud.learner(Saver) as learn:
        gpud.park(learn)
        assert os.listdir() == []
    assert os.listdir() == ["saved"]
    with gpud.learner(lambda: [atexit.register(Path.touch, Path("hook"))]) as learn:
        gpud.park(learn)
        assert os.listdir() == ["saved"]
    assert sorted(os.listdir()) == ["hook", "saved"]
    with gpud.learner(Box) as learn:
        gpud.park(learn)
    assert learn.destroy().processes == 0


ENDLESS = """
import threading, workloads
def start():
    global log
    print("step", file=(log := open("log", "w")))
    threading.Thread(target=workloads.sleep_for_ever, name="saver").start()
"""


def test_a_long_wait_is_explained_and_ctrl_c_or_a_destroy_cuts_it_short():
    isolated = start_script(ENDLESS + "gpud.isolated(start)()")
    exiting = start_script(ENDLESS + "learn = gpud.learner(lambda: [start()], name='endless')")
    for client in (isolated, exiting):
        assert "waiting for the thread 'saver'" in client.stderr.readline()
    assert Path("log").read_text() == "step\n"
    isolated.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in isolated.communicate(timeout=PATIENCE)[1]
    cli("destroy", "endless")
    finish(exiting)
    assert status()["learners"] == []


def test_a_learner_that_is_finishing_is_still_held_to_its_limit():
    def start():
        def grow():
            threading.main_thread().join()
            ballast = b"x" * (300 * MIB)
            sleep_for_ever()
            return ballast

        return Box(started=threading.Thread(target=grow).start())

    with gpud.learner(start, memory="100MiB") as learn:
        pass
    with pytest.raises(gpud.MemoryLimitExceeded):
        learn.echo(1)


def test_a_destroy_runs_nothing():
    learn = gpud.learner(lambda: [atexit.register(Path("hook").touch)])
    learn.destroy()
    assert os.listdir() == []


def test_a_commands_filters_finish_and_its_other_processes_do_not():
    command = """
        exec > >(sleep 0.3; gzip > out.gz)
        seq 1000
        sleep 600 <&0 & echo $! > pid
        (echo early; sleep 600) | sort > sorted &
        until [ -e sorted ]; do sleep 0.01; done; sleep 0.1; exit 3
    """
    assert cli("run", "--", "bash", "-c", command, input="", check=False).returncode == 3
    assert len(gzip.decompress(Path("out.gz").read_bytes()).split()) == 1000
    assert Path("sorted").read_text() == "early\n"
    assert is_gone(int(Path("pid").read_text()))


def test_a_filter_that_has_not_started_when_its_command_exits_finishes():
    for n in range(10):
        cli("run", "--", "bash", "-c", f"exec > >(cat > {n}); echo done")
    assert [Path(str(n)).read_text() for n in range(10)] == ["done\n"] * 10


def test_ctrl_c_ends_a_filter_that_does_not(watch):
    command = [GPUD, "run", "--", "bash", "-c", "echo $$; exec > >(while :; do :; done)"]
    events = watch()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
        pid = int(run.stdout.readline())
        eventually(lambda: ") Z" in Path(f"/proc/{pid}/stat").read_text())
        run.send_signal(signal.SIGINT)
        assert run.wait(PATIENCE) == -signal.SIGINT
    assert events.learner("ended", pid=pid)["receipt"]["outcome"] == "verified"


SHARING = """
import multiprocessing, os, workloads
from multiprocessing.shared_memory import SharedMemory
def make():
    spawn = multiprocessing.get_context("spawn")
    child = spawn.Process(target=SharedMemory, args=[name + "-child", True, 8])
    child.start(), child.join()
    workloads.lock = spawn.Lock()
    memory = SharedMemory(name, True, 8)
    memory.buf[0] = 7
    return workloads.Box(memory=memory, semaphore=workloads.lock._semlock.name)
name = sys.argv[1]
"""


@pytest.mark.parametrize(
    "end",
    [
        "pass",
        "os.kill(os.getpid(), 9)",
        "learn.run(workloads.crash, 'kill')",
        "gpud.park(learn); assert gpud.apply(learn, lambda box: box.memory.buf[0]) == 7",
        "gpud.park(learn); assert os.path.exists('/dev/shm/' + name); os.kill(os.getpid(), 9)",
    ],
)
def test_named_shared_memory_ends_with_its_learner_and_no_sooner(end):
    name = f"gpud-test-{os.getpid()}"
    report = "print(gpud.info(learn).id, learn.semaphore[1:]); input()"
    client = start_script(f"{SHARING}\nlearn = gpud.learner(make)\n{report}\n{end}", name)
    id, semaphore = client.stdout.readline().split()
    files = {name, f"{name}-child", f"sem.{semaphore}", f"gpud-{id}"}
    assert files <= set(os.listdir("/dev/shm"))
    err = client.communicate("\n", timeout=PATIENCE)[1]
    assert "AssertionError" not in err and "FileNotFoundError" not in err
    eventually(lambda: files.isdisjoint(os.listdir("/dev/shm")))


def test_shared_memory_ends_with_its_client_while_no_daemon_runs(serve):
    daemon, name = serve(), f"gpud-test-{os.getpid()}"
    client = start_script(f"{SHARING}\nlearn = gpud.learner(make); print(); input()", name)
    client.stdout.readline()
    for process in (daemon.process, client):
        assert name in os.listdir("/dev/shm")
        process.kill()
        process.communicate()
    eventually(lambda: name not in os.listdir("/dev/shm"))


def test_shared_memory_that_a_learner_only_opens_stays():
    memory = shared_memory.SharedMemory(create=True, size=8)
    gpud.learner(lambda opened: [opened], memory).destroy()
    memory.close()
    memory.unlink()


def test_torchs_named_shared_memory_goes_with_a_destroyed_worker(monkeypatch):
    def share():
        import torch

        torch.multiprocessing.set_sharing_strategy("file_system")
        return Box(tensor=torch.ones(8).share_memory_())

    # What the call sets comes back, and must not reach other tests.
    monkeypatch.setattr("torch.multiprocessing._sharing_strategy", "file_descriptor")
    monkeypatch.setenv("GPUD_PRELOAD", "torch")
    learn = gpud.learner(share)
    pattern = f"torch_{gpud.info(learn).pid}_*"
    assert list(Path("/dev/shm").glob(pattern))
    learn.destroy()
    assert not list(Path("/dev/shm").glob(pattern))


def test_a_commands_shared_memory_is_removed():
    code = "from multiprocessing.shared_memory import *; print(SharedMemory(None, True, 8).name)"
    name = cli("run", "--", sys.executable, "-c", code).stdout.strip()
    assert name and name not in os.listdir("/dev/shm")


def test_waiting_for_work_waits_for_what_python_would_and_changes_nothing():
    def look():
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        fork, go = multiprocessing.get_context("fork"), threading.Event()
        threads, processes = ThreadPoolExecutor(1, "pool"), ProcessPoolExecutor(1, fork)
        with fork.Manager(), threads, processes:
            processes.submit(int).result()
            threading.Thread(target=sleep_for_ever, daemon=True).start()
            cleanup.wait_for_work(lambda: None)
            task = threads.submit(go.wait)
            child = fork.Process(target=subprocess.run, args=[["sleep", "0.3"]], name="saver")
            child.start()
            work = sorted(cleanup.unfinished_work())
            cleanup.wait_for_work(go.set)
            return work, task.done(), child.is_alive(), threads.submit(int).result()

    work = ["the process 'saver'", "the thread 'pool_0'"]
    assert gpud.isolated(look)() == (work, True, False, 0)


def test_flushing_leaves_files_open():
    def write():
        with open("log", "w") as log, gzip.open("packed", "wt") as packed:
            log.write("step"), packed.write("step")
            cleanup.flush_files()
            return Path("log").read_text(), Path("packed").stat().st_size > 10, log.closed

    assert gpud.isolated(write)() == ("step", True, False)


def test_the_users_exit_hooks_can_pass_to_another_worker():
    def register():
        atexit.register(Path("hook").write_text, data="ran")
        atexit.unregister(atexit.register(Path("withdrawn").touch))
        return [pickle.dumps(cleanup.exit_hooks(()))]

    first = gpud.learner(register)
    hooks = first[0]
    first.destroy()
    gpud.isolated(lambda: cleanup.adopt_exit_hooks(pickle.loads(hooks)))()
    assert (os.listdir(), Path("hook").read_text()) == (["hook"], "ran")
