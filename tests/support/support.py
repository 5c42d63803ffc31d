"""Daemons, clients and observations for the end-to-end tests."""

import contextlib
import ctypes
import fcntl
import functools
import json
import os
import select
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import gpud
import psutil
from gpud._client.binary import find_binary

sys.path.append(str(Path(__file__).parents[1] / "sim"))
from simulator import Gpus as Gpus

GPUD = find_binary()
HERE = Path(__file__).parent
ROOT = HERE.parents[1]
#: Only a failing test waits this long.
PATIENCE = 90


def cli(*args, check=True, **options):
    command = [GPUD, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def status():
    return json.loads(cli("status", "--json").stdout)


def start_script(source, *args, python=sys.executable, **options):
    """A client of its own, in which definitions belong to `__main__`, as in a notebook."""
    code = f"import sys; sys.path.append({str(HERE)!r})\nimport gpud\n{textwrap.dedent(source)}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    command = [python, "-u", "-c", code, *map(str, args)]
    return subprocess.Popen(command, text=True, start_new_session=True, **(pipes | options))


def finish(process):
    out, err = process.communicate(timeout=PATIENCE)
    assert process.returncode == 0, f"{out}\n{err}"
    return out


def script(source, *args, **options):
    return finish(start_script(source, *args, **options))


@functools.cache
def blank_bytes():
    """The size of an empty learner's snapshot, which has the code of this process's own modules."""
    with gpud.learner(dict, device="cpu") as blank:
        return gpud.park(blank).snapshot_bytes


def is_gone(pid):
    """Reaped, and not merely dead."""
    return not os.path.exists(f"/proc/{pid}")


def pidfd_open(pid):
    """conda's Pythons have no `os.pidfd_open`. The call has one number on every processor."""
    if (fd := ctypes.CDLL(None, use_errno=True).syscall(434, pid, 0)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd


def wait_for_exit(*pids):
    for pid in pids:
        with contextlib.suppress(ProcessLookupError), open(pidfd_open(pid)) as pidfd:
            assert select.select([pidfd], [], [], PATIENCE)[0], f"{pid} is still running"


def eventually(condition):
    """For the few states whose arrival nothing announces."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.01)
    return result


def names(processes):
    """The name of each process, without those that have gone since they were listed."""
    found = {}
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found[process] = process.name()
    return found


def is_unlocked(path):
    with open(path) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


class Events:
    """The daemon's public event stream."""

    def __init__(self):
        command = [GPUD, "events", "--json"]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        self.wait("watching")

    def wait(self, kind, **wanted):
        """The subject of the next event of this kind whose subject has these fields."""
        for line in self.process.stdout:
            event = json.loads(line)
            subject = event["learner"] or event["handle"] or event["session"] or {}
            if event["kind"] == kind and wanted.items() <= subject.items():
                return subject
        raise AssertionError(f"the stream ended before {kind} {wanted}")

    def learner(self, state, **wanted):
        return self.wait("learner changed", state=state, **wanted)

    def close(self):
        self.process.kill()
        self.process.communicate()


class Daemon:
    """`gpud serve` in the foreground."""

    def __init__(self, socket, *flags, env=None, wrapper=()):
        self.socket = socket
        self._command = [*wrapper, GPUD, "serve", "--socket", str(socket), *flags]
        self._env = os.environ | (env or {})
        self.start()

    def start(self):
        log = Path(f"{self.socket}.test-log")
        with log.open("w") as file:
            self.process = subprocess.Popen(self._command, env=self._env, stderr=file)
        eventually(lambda: "serving" in log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, log.read_text()
        self.pid = self.process.pid

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)

    def holders(self):
        return [each for each, name in names(self.descendants()).items() if name == "gpud-holder"]

    def stop(self):
        """Also checks that the daemon leaves no process behind."""
        if self.process.poll() is not None:
            self.start()
        before = self.descendants()
        cli("stop", "--force", "--socket", self.socket, check=False)
        assert self.process.wait(PATIENCE) == 0
        assert [each for each in before if each.is_running()] == []
