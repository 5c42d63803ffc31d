"""A worker has its caller's surroundings, and a forked one behaves as a new process would."""

import os
import random
import subprocess
import sys
import venv
from pathlib import Path

import cloudpickle
import gpud
import numpy as np
import psutil
import pytest
import torch
from support import GPUD, eventually, script, wait_for_exit
from workloads import Box


def fork_server(learn):
    assert gpud.info(learn).cold_reason is None
    return psutil.Process(gpud.info(learn).pid).parent().parent()


@pytest.fixture
def preload(serve, tmp_path, monkeypatch):
    """Makes fork servers import a module with the given source."""
    serve()
    monkeypatch.syspath_prepend(tmp_path)

    def write(source):
        (tmp_path / "heavy.py").write_text(source)
        monkeypatch.setenv("GPUD_PRELOAD", "heavy")

    return write


def test_a_warm_worker_is_forked_with_torch_and_its_optimisers_imported():
    def first_step():
        before = set(sys.modules)
        import torch

        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        return sorted(set(sys.modules) - before)

    first, second = gpud.learner(Box), gpud.learner(Box)
    assert fork_server(first) == fork_server(second)
    assert second.run(first_step) == []


def test_unseeded_workers_draw_different_numbers():
    draw = gpud.isolated(lambda: (torch.rand(1).item(), np.random.rand(), random.random()))
    assert [len(set(stream)) for stream in zip(*(draw() for _ in range(4)), strict=True)] == [4] * 3


def test_workers_are_unaffected_by_the_state_of_the_notebook():
    out = script("""
        import logging, threading, torch
        torch.ones(1 << 22).sum()
        torch.cuda.is_available()
        taken, done = threading.Event(), threading.Event()
        def hold():
            with logging._lock:
                taken.set(), done.wait()
        threading.Thread(target=hold).start(), taken.wait()
        def work():
            logging.getLogger("fresh")
            return torch.ones(1 << 22).sum().item(), torch.cuda._is_in_bad_fork()
        print(gpud.isolated(work)())
        done.set()
    """)
    assert out == "(4194304.0, False)\n"


def test_the_callers_directory_path_and_environment_follow_it(tmp_path, monkeypatch):
    def look():
        import made_later

        return os.getcwd(), made_later.VALUE, os.environb.get(b"ADDED"), os.environ.get("DROPPED")

    monkeypatch.setenv("DROPPED", "1")
    earlier = gpud.learner(Box)
    earlier.run(lambda: os.environ.update(OWN="kept"))
    place = tmp_path / os.fsdecode(b"not utf-8 \xff")
    place.mkdir()
    (place / "made_later.py").write_text("VALUE = 7")
    monkeypatch.chdir(place)
    monkeypatch.syspath_prepend(place)
    monkeypatch.setenv("ADDED", os.fsdecode(b"\xfe" + b"x" * 100_000))
    monkeypatch.setenv("LARGE", "y" * 100_000)
    monkeypatch.delenv("DROPPED")
    expected = (str(place), 7, b"\xfe" + b"x" * 100_000, None)
    assert gpud.isolated(look)() == earlier.run(look) == expected
    assert earlier.run(os.getenv, "OWN") == "kept"


def test_the_callers_umask_cpus_and_interpreter_flags_follow_it(no_torch):
    source = """
        import os
        os.umask(0o027)
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        look = lambda: (oct(os.umask(0)), len(os.sched_getaffinity(0)), sys.flags.optimize)
        print(gpud.isolated(look)())
    """
    assert script(source, env=os.environ | {"PYTHONOPTIMIZE": "1"}) == "('0o27', 1, 1)\n"


def test_a_second_virtualenv_without_torch_gets_workers_of_its_own(tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    (site,) = (tmp_path / "bare").glob("lib/python*/site-packages")
    for package in (gpud, cloudpickle):
        (site / package.__name__).symlink_to(Path(package.__file__).parent)
    (tmp_path / "bare/bin/gpud").symlink_to(GPUD)
    source = """
        import importlib.util
        look = lambda *_: (sys.prefix, importlib.util.find_spec("torch"), "numpy" in sys.modules)
        learn = gpud.learner(dict)
        print(gpud.isolated(look)(), gpud.apply(learn, look), gpud.info(learn).cold_reason)
    """
    seen = (str(tmp_path / "bare"), None, False)
    assert script(source, python=tmp_path / "bare/bin/python") == f"{seen} {seen} None\n"


def test_the_package_imports_no_framework():
    assert script("print({'torch', 'numpy', 'grpc'} & set(sys.modules))") == "set()\n"


def test_loaders_and_pools_work_inside_a_worker():
    out = script("""
        import multiprocessing, torch
        from concurrent.futures import ProcessPoolExecutor
        class Squares(torch.utils.data.Dataset):
            def __len__(self): return 8
            def __getitem__(self, n): return n * n
        def prepare(): globals()["offset"] = 10
        def shift(n): return n + offset
        def double(n): return 2 * n
        @gpud.isolated
        def work():
            loader = torch.utils.data.DataLoader(Squares(), batch_size=4, num_workers=2)
            with multiprocessing.get_context("fork").Pool(2, prepare) as pool:
                shifted = pool.map(shift, [1, 2])
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                return [b.sum().item() for b in loader], shifted, pool.submit(double, 4).result()
        print(work())
    """)
    assert out == "([14, 126], [11, 12], 8)\n"


def test_a_forked_child_of_the_client_destroys_nothing_of_its_parents():
    out = script("""
        import gc, os
        learn, data = gpud.learner(dict, kwargs={"a": 1}), gpud.share("value")
        if os.fork() == 0:
            try:
                learn["a"]
            except gpud.Error as error:
                print("fork" in str(error), data.get(), gpud.isolated(lambda: "own")())
            del learn, data
            gc.collect()
            sys.exit()
        os.wait()
        print(learn["a"], data.get())
    """)
    assert out == "True value own\n1 value\n"


def test_a_variable_that_an_import_reads_gets_a_server_of_its_own(preload, monkeypatch):
    preload("import os\nMODE = os.environ.get('HEAVY_MODE')")
    first = gpud.learner(Box)
    monkeypatch.setenv("UNRELATED", "1")
    assert fork_server(gpud.learner(Box)) == fork_server(first)
    monkeypatch.setenv("HEAVY_MODE", "fast")
    assert gpud.isolated(lambda: sys.modules["heavy"].MODE)() == "fast"
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert fork_server(gpud.learner(Box)).environ()["OMP_NUM_THREADS"] == "1"


def test_a_stale_server_gives_way(preload):
    preload("VERSION = 1")
    old = gpud.learner(Box)
    server = fork_server(old)
    preload("VERSION = 22")
    cold = gpud.learner(lambda: Box(version=__import__("heavy").VERSION))
    assert cold.version == 22
    assert "heavy.py has changed" in gpud.info(cold).cold_reason
    wait_for_exit(server.pid)
    assert fork_server(gpud.learner(Box)) != server
    assert old.echo(1) == 1


def test_a_module_of_the_users_is_not_hidden_by_the_servers(tmp_path):
    (tmp_path / "sympy.py").write_text("OWN = True")
    source = """
        learn = gpud.learner(lambda: [__import__("sympy").OWN])
        print(learn[0], gpud.info(learn).cold_reason.endswith("the fork server's sympy"))
    """
    assert script(source, cwd=tmp_path) == "True True\n"


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("import torch; torch._C._cuda_getDeviceCount()", "an import initialised CUDA"),
        ("import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)", "an import initialised CUDA"),
        ("raise OSError('no licence')", "importing heavy failed: OSError('no licence')"),
        ("import os; os._exit(1)", "the fork server died while it was importing"),
    ],
    ids=["through torch", "through the driver", "import fails", "import crashes"],
)
def test_a_poisoned_server_gives_way_to_a_cold_start(gpus, tmp_path, monkeypatch, source, reason):
    daemon = gpus.serve()
    (tmp_path / "heavy.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("GPUD_PRELOAD", "heavy")
    if "libcuda" in source:
        monkeypatch.setenv("LD_LIBRARY_PATH", str(gpus.libraries))
    learn = gpud.learner(Box)
    assert gpud.info(learn).cold_reason == reason
    assert learn.run(lambda: "heavy" in sys.modules) is False
    assert learn.destroy().verified
    # The daemon keeps no pidfd of the server that has gone.
    search = ["grep", "-rqsP", r"^Pid:\t-1", f"/proc/{daemon.process.pid}/fdinfo"]
    eventually(lambda: subprocess.call(search) == 1)


def test_a_killed_server_harms_no_learner_and_is_replaced(either_daemon):
    learn = gpud.learner(Box)
    server = fork_server(learn)
    server.kill()
    wait_for_exit(server.pid)
    assert fork_server(gpud.learner(Box)) != server
    assert learn.echo(1) == 1
    assert learn.destroy().verified


def test_fork_servers_are_bounded_in_number(serve, monkeypatch):
    serve()
    servers = []
    for threads in range(1, 7):
        monkeypatch.setenv("OMP_NUM_THREADS", str(threads))
        servers.append(fork_server(gpud.learner(Box)))
    wait_for_exit(*(server.pid for server in servers[:2]))
    assert all(server.is_running() for server in servers[2:])


def test_a_workers_subprocesses_inherit_nothing_of_gpuds():
    def open_fds():
        listing = subprocess.run(["ls", "/proc/self/fd"], capture_output=True, close_fds=False)
        return listing.stdout.split()

    assert gpud.isolated(open_fds)() == [b"0", b"1", b"2", b"3"]


def test_pools_keep_their_initialisers_and_take_functions_that_arrive_later():
    out = script("""
        import multiprocessing
        offset = 0
        def prepare(value):
            global offset
            offset = value
        def shift(n): return n + offset
        class Owner:
            def __init__(self, method):
                self.pool = multiprocessing.get_context(method).Pool(1, prepare, (100,))
            def map(self, function): return self.pool.map(function, [1, 2])
        print([gpud.learner(Owner, method).map(shift) for method in ("fork", "spawn")])
    """)
    assert out == "[[101, 102], [101, 102]]\n"


def test_a_directory_that_is_made_again_is_entered_again(tmp_path, monkeypatch):
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path / "run")
    learn = gpud.learner(Box)
    (tmp_path / "run").rename(tmp_path / "old")
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path / "run")
    assert learn.run(os.getcwd) == str(tmp_path / "run")


def test_a_python_without_memfd_support_works(serve, tmp_path, monkeypatch):
    """As conda's, which are built against an old C library."""
    (tmp_path / "sitecustomize.py").write_text(
        "import fcntl, os\n"
        "for module in (fcntl, os):\n"
        "    for name in dir(module):\n"
        "        if any(word in name for word in ('memfd', 'MFD_', 'SEAL', 'pidfd')):\n"
        "            delattr(module, name)\n"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    serve()
    source = """
        import os
        learn = gpud.learner(lambda data: bytearray(data), gpud.share(b"x" * 99999))
        gpud.park(learn)
        print(len(gpud.fetch(learn)), gpud.apply(learn, lambda _: hasattr(os, "memfd_create")))
        """
    assert script(source) == "99999 False\n"


def test_a_variable_that_the_imports_set_needs_no_second_fork_server(serve, tmp_path, monkeypatch):
    (tmp_path / "heavy.py").write_text(
        "import os\nos.environ.setdefault('HEAVY_CACHE', '/tmp')\nSERVER = os.getpid()"
    )
    monkeypatch.syspath_prepend(tmp_path)
    serve()
    monkeypatch.setenv("GPUD_PRELOAD", "heavy")
    ask = gpud.isolated(lambda: sys.modules["heavy"].SERVER)
    first = ask()
    monkeypatch.setenv("HEAVY_CACHE", "/tmp")
    assert ask() == first
    monkeypatch.setenv("HEAVY_CACHE", "/elsewhere")
    assert ask() != first
