"""`import gpud` and `import torch` start the first learner's fork server, and disturb nothing.

Only the name of torch matters here, so most tests put a small package in its place.
"""

import json
import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import gpud
import psutil
import pytest
from support import GPUD, PATIENCE, Daemon, cli, eventually, wait_for_exit
from training import Api, stubs  # noqa: F401

LEARN = """
import os, psutil
learn = gpud.learner(dict)
print(gpud.info(learn).cold_reason or psutil.Process(gpud.info(learn).pid).parent().ppid())
"""
#: Each helper's start is noted, by the binary that the clients are given.
NOTING = '#!/bin/sh\n[ "$1" = warm ] && echo >> "$0.asked"\nexec {} "$@"\n'


class Site:
    """Programs that share a socket, on which no daemon runs at first."""

    def __init__(self, folder, socket):
        self.folder, self.socket, self.log = folder, socket, Path(f"{socket}.log")
        (library := folder / "site-packages").mkdir()
        for name in "torch", "timm":
            (library / name).mkdir()
            (library / name / "__init__.py").write_text("import torch")
        (library / "timm/layers.py").touch()
        self.binary = folder / "gpud"
        self.binary.write_text(NOTING.format(GPUD))
        self.binary.chmod(0o755)
        self.env = {"GPUD_BINARY": str(self.binary), "PYTHONPATH": str(library)}
        self._clients = []

    def start(self, source, **env):
        (program := self.folder / "program.py").write_text(textwrap.dedent(source))
        command, env = [sys.executable, "-u", program], os.environ | self.env | env
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        self._clients.append(subprocess.Popen(command, env=env, text=True, **pipes))
        return self._clients[-1]

    def run(self, source, **env):
        """It returns only once nothing has the program's pipes open."""
        return self.finish(self.start(source, **env))

    def finish(self, client):
        out, err = client.communicate("\n", timeout=PATIENCE)
        assert (client.returncode, err) == (0, "")
        return out

    def asked(self):
        noted = Path(f"{self.binary}.asked")
        return len(noted.read_text()) if noted.exists() else 0

    def daemon(self):
        """Found without a connection, which would claim it."""
        eventually(lambda: self.log.exists() and "serving" in self.log.read_text())
        return psutil.Process(self._logged("serving")[-1])

    def servers(self, count=1):
        """The pids of those that have become ready, once there are so many."""
        self.daemon()
        eventually(lambda: len(self._logged("fork server ready")) >= count)
        return self._logged("fork server ready")

    def _logged(self, event):
        lines = [line for line in self.log.read_text().splitlines() if event in line]
        return [int(line.partition("pid=")[2].split()[0]) for line in lines]

    def close(self):
        for client in self._clients:
            client.kill()
            client.communicate()


@pytest.fixture
def site(on_demand, folder, monkeypatch):
    """With its small torch, which no adapter could work with, servers preload nothing."""
    monkeypatch.delenv("GPUD_WARM")
    site = Site(folder, on_demand)
    yield site
    site.close()


FORGET_TORCH = "import sys; del sys.modules['torch'], torch\n"


@pytest.mark.parametrize("imports", ["gpud, torch", "torch, gpud"])
def test_the_first_learner_gets_the_server_that_the_imports_started(site, imports):
    client = site.start(f"import {imports}\n{FORGET_TORCH}input()\ngpud.hide_gpus()\n{LEARN}")
    daemon, (server,) = site.daemon(), site.servers()
    assert site.finish(client) == f"{server}\n"
    assert daemon.is_running() and site.servers() == [server] and site.asked() == 1


def test_the_program_is_left_with_no_child_thread_or_descriptor_and_has_no_session(site):
    client = site.start("""
        import os, psutil, gpud
        os.set_inheritable(kept := os.dup(1), True)
        before = os.listdir("/proc/self/fd")
        import torch
        assert os.listdir("/proc/self/fd") == before and psutil.Process().num_threads() == 1
        assert type(torch.__spec__) is type(os.__spec__)
        try:
            os.wait()
        except ChildProcessError:
            input()
        else:
            print("a child")
    """)
    site.servers()
    report = json.loads(cli("status", "--json").stdout)
    assert (report["sessions"], report["learners"]) == ([], [])
    assert site.finish(client) == ""


def test_a_later_import_replaces_the_guess_and_stop_ends_it(site):
    source = "import gpud, os, torch\ninput()\nos.environ['TZ'] = 'EST'\nimport timm.layers\n"
    client = site.start(source)
    (first,) = site.servers()
    site.finish(client)
    second = site.servers(2)[1]
    wait_for_exit(first)
    assert site.asked() == 2
    assert cli("stop").stdout == "the daemon has stopped\n"
    wait_for_exit(second)


def test_a_framework_is_imported_as_it_would_be_without_gpud(site, monkeypatch):
    monkeypatch.delenv("GPUD_PRELOAD")
    library = site.folder / "site-packages"
    (library / "timm/old.py").write_text("import warnings; warnings.warn('old', stacklevel=2)")
    (library / "timm/broken.py").write_text("1 / 0")
    for name in "optuna", "numpy", "lazy":
        (library / f"{name}.py").write_text("print('loaded')")
    source = """
        import gpud, importlib.util, sys, traceback, warnings

        for name in "optuna", "numpy", "lazy":
            spec = importlib.util.find_spec(name)
            spec.loader = importlib.util.LazyLoader(spec.loader)
            sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(sys.modules[name])
        del spec

        class Proxy:
            __class__ = property(lambda self: print("touched"))

        sys.modules["proxy"] = Proxy()
        import torch
        del sys.modules["proxy"]
        with warnings.catch_warnings(record=True) as caught:
            import timm.old
        print([each.filename == __file__ for each in caught])
        try:
            import timm.broken
        except ZeroDivisionError as error:
            print(len(traceback.extract_tb(error.__traceback__)))
    """
    assert site.run(source) == "[True]\n2\n"
    site.daemon()


@pytest.mark.parametrize("package, part", [("timm", "layers"), ("fastai", "learner")])
def test_threads_that_import_one_package_do_not_block_each_other(site, package, part):
    """A finder has the interpreter's import lock, and so must not wait for another's import."""
    library = site.folder / "site-packages"
    (library / package).mkdir(exist_ok=True)
    waits = "import __main__ as m, {0}\nm.began.set()\nm.may_end.wait({1})\nimport colorsys"
    (library / package / "__init__.py").write_text(waits.format(package, 0.5))
    (library / package / f"{part}.py").write_text("class Learner: pass")
    (library / "optuna.py").write_text("import __main__ as m\nm.other.start()\nm.began.wait()")
    site.run(f"""
        import faulthandler, gpud, threading
        faulthandler.dump_traceback_later({PATIENCE / 2}, exit=True)
        began, may_end = threading.Event(), threading.Event()
        other = threading.Thread(target=__import__, args=["{package}"])
        import optuna
        import {package}.{part}
        may_end.set()
    """)


def test_nothing_is_started_where_it_is_not_wanted(site):
    site.run("""
        import ctypes, importlib.util, multiprocessing, os, signal, sys
        import gpud

        def again():
            sys.modules.pop("torch", None)
            import torch

        if __name__ == "__main__":
            assert importlib.util.find_spec("torch")
            for how in "fork", "spawn":
                (child := multiprocessing.get_context(how).Process(target=again)).start()
                child.join()
                assert child.exitcode == 0
            if os.fork() == 0:
                again()
                os._exit(0)
            os.wait()
            os.environ["GPUD_WARM"] = "off"
            again()
            del os.environ["GPUD_WARM"]
            python, sys.executable = sys.executable, "/bin/true"  # as in a frozen application
            again()
            sys.executable = python
            signal.signal(signal.SIGCHLD, print)
            again()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            ctypes.CDLL(None).prctl(36, 1, 0, 0, 0)  # it adopts orphans
            again()
        else:
            import torch
    """)
    site.run("import sys; sys.modules['torch'] = None; import gpud")
    assert site.asked() == 0


#: The helper that goes on is the one that reads the request.
HAS_READ = """
import os, subprocess, sys
with open(os.memfd_create("request"), "w+b", 0) as request:
    request.write(b"?"), request.seek(0)
    command = [{!r}, "warm", "--protocol", "1"]
    subprocess.run(command, stdin=request, capture_output=True, env={}, check=True)
    print(request.tell() > 0)
"""


def test_nothing_is_started_in_a_learner_or_a_job(site):
    def has_read(**env):
        return HAS_READ.format(str(GPUD), env)

    job = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "node"}
    assert site.run(has_read() + has_read(**job)) == "True\nFalse\n"
    source = f"""
        import gpud, subprocess, sys
        child = [sys.executable, "-c", {"import gpud, torch" + has_read()!r}]
        print(gpud.isolated(lambda: subprocess.check_output(child, text=True))(), end="")
        import torch
    """
    assert site.run(source) == "False\n" and site.asked() == 0


@pytest.mark.parametrize(
    "env", [{"GPUD_BINARY": "/nowhere"}, {"GPUD_PRELOAD": "missing"}, {"GPUD_SOCKET": "/no/where"}]
)
def test_the_import_says_nothing_of_a_failure(site, env):
    assert site.run("import torch, gpud", **env) == ""


@pytest.mark.parametrize("change", ["variable", "limit", "rights", "config", "by hand"])
def test_an_import_does_not_decide_the_daemons_settings(site, change, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(site.folder))
    (site.folder / "gpud-supervisor").mkdir(0o700)
    changes = {
        "variable": "os.environ['GPUD_NO_CGROUP'] = '1'",
        "limit": "os.nice(1)",
        "rights": "os.umask(os.umask(0) ^ 0o004)",
        "config": f"open('{site.folder}/gpud-supervisor/config.toml', 'w').close()",
    }
    last = f"{changes[change]}\ngpud.status()" if change in changes else ""
    client = site.start(f"import gpud, os, torch\ninput()\n{last}")
    first = site.daemon()
    site.servers()
    site.finish(client)
    if change == "by hand":
        Daemon(site.socket).stop()
    wait_for_exit(first.pid)


def test_a_daemon_does_not_make_way_once_any_client_has_a_session(site, stubs, monkeypatch):  # noqa: F811
    monkeypatch.syspath_prepend(stubs)
    site.run("import gpud, torch")
    first = site.daemon()
    api = Api(site.socket)
    site.run("import gpud; gpud.status()", GPUD_NO_CGROUP="1")
    sessions = api.stub.GetStatus(api.pb.GetStatusRequest()).sessions
    assert len(sessions) == 1 and site.daemon() == first


def test_serve_by_hand_wins_against_a_daemon_that_is_still_starting(site):
    site.run("import gpud, torch")
    first = site.daemon()
    # As while it starts: it has the lock, and nothing listens yet.
    site.socket.unlink()
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(site.socket))
    with subprocess.Popen([GPUD, "serve"], stderr=subprocess.PIPE, text=True) as own:
        try:
            with pytest.raises(subprocess.TimeoutExpired):
                own.wait(0.5)
            site.socket.unlink()
            assert any(" serving " in line for line in own.stderr)
            wait_for_exit(first.pid)
        finally:
            own.terminate()
            site.socket.unlink(missing_ok=True)


@pytest.mark.slow
def test_an_import_does_not_bring_back_a_kept_learner(site):
    site.run("import gpud; gpud.learner(dict, name='kept', keep=True)")
    (daemon := site.daemon()).terminate()
    wait_for_exit(daemon.pid)
    site.run("import gpud, torch")
    command = [str(GPUD), "warm"]
    helpers = [
        e for e in psutil.process_iter(["cmdline"]) if (e.info["cmdline"] or [])[:2] == command
    ]
    psutil.wait_procs(helpers, timeout=PATIENCE)
    assert site.asked() == 1 and not site.socket.exists()


def test_a_guess_leaves_a_running_daemon_and_its_servers_alone(site, monkeypatch):
    with gpud.learner(dict) as learn:
        daemon, used = site.daemon(), psutil.Process(gpud.info(learn).pid).parent().parent()
    site.run("import gpud, torch", TZ="EST")
    site.servers(2)
    assert site.run(f"import gpud\n{LEARN}", GPUD_NO_CGROUP="1", PYTHONPATH="").strip().isdigit()
    assert used.is_running() and daemon.is_running()


@pytest.mark.slow
def test_the_real_torch_is_imported_once(site, monkeypatch):
    monkeypatch.delenv("GPUD_PRELOAD")
    del site.env["PYTHONPATH"]
    client = site.start(f"import gpud, torch\ninput()\ntorch.optim.SGD([torch.ones(1)]){LEARN}")
    (server,) = site.servers()
    assert site.finish(client) == f"{server}\n"


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_an_unused_server_exits_and_so_does_a_daemon_that_was_started_for_it(site):
    own = Daemon(site.folder / "own")
    site.run("import gpud, torch", GPUD_SOCKET=str(own.socket))
    site.run("import gpud, torch")
    site.servers()
    eventually(lambda: "fork server ready" in Path(f"{own.socket}.test-log").read_text())
    going = [site.daemon(), *site.daemon().children(recursive=True)]
    going += set(own.descendants()) - set(own.holders())
    assert psutil.wait_procs(going, timeout=6 * 60)[1] == []
    assert own.process.poll() is None
    own.stop()
