"""Configs, logs and a contained systemd, for the tests of what an admin does."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

import gpud
import psutil
import pytest
from support import GPUD, PATIENCE, eventually, names

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


def configure(folder, text):
    """Writable by its owner alone, whatever the umask is."""
    path = folder / "config.toml"
    path.write_text(text)
    path.chmod(0o644)
    return path


def log(daemon):
    return Path(f"{daemon.socket}.test-log").read_text()


def reload(daemon):
    """Returns the line in which the daemon says how that went."""
    start = len(log(daemon))
    daemon.process.send_signal(signal.SIGHUP)
    verdict = r"(reloaded the config|keeping the old config).*\n"
    return eventually(lambda: re.search(verdict, log(daemon)[start:]))[0]


def as_nobody(*args, **options):
    with open(GPUD) as binary:
        command = [f"/proc/self/fd/{binary.fileno()}", *map(str, args)]
        options |= {"user": NOBODY, "group": NOBODY, "pass_fds": [binary.fileno()], "cwd": "/"}
        return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


BOOT = """
set -e
mount -t cgroup2 none /sys/fs/cgroup
mount -t tmpfs -o mode=755 none /run
mkdir -p /run/systemd/system "$XDG_RUNTIME_DIR" /run/package/gpud /run/site
chown "$1" "$XDG_RUNTIME_DIR"
mount --bind -o ro "$2" /run/package/gpud
mount --bind -o ro "$3" /run/site
cp "$4" /run/gpud
setpriv --reuid "$1" --regid "$1" --clear-groups "$5" --user
"""


class UserManager:
    """A real `systemd --user` for `nobody`, with its own /run, pids, network and cgroups."""

    uid, boot = NOBODY, BOOT

    def __init__(self, home):
        self.home = home
        self.systemd = shutil.which("systemd", path="/usr/lib/systemd:/lib/systemd")
        if not (self.systemd and all(map(shutil.which, ["unshare", "nsenter", "setpriv"]))):
            pytest.skip("needs systemd and util-linux")
        self.spaces = ["--mount", "--pid", "--net", "--cgroup"]
        if subprocess.run(["unshare", *self.spaces, "true"], capture_output=True).returncode:
            pytest.skip("cannot make namespaces")
        self.env = {
            "HOME": str(home),
            "PATH": "/usr/bin:/bin",
            "XDG_RUNTIME_DIR": f"/run/user/{self.uid}",
            "PYTHONPATH": "/run/package:/run/site",
            "GPUD_BINARY": "/run/gpud",
            "GPUD_WARM": "off",
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
        }

    @contextlib.contextmanager
    def running(self):
        with own_cgroup() as cgroup:
            for path in (self.home, cgroup, *cgroup.glob("cgroup.*")):
                os.chown(path, self.uid, self.uid)
            join = ["sh", "-c", 'echo $$ > "$0/cgroup.procs" && exec "$@"', cgroup]
            unshare = ["unshare", *self.spaces, "--fork", "--kill-child", "--mount-proc"]
            lent = [Path(gpud.__file__).parent, sysconfig.get_path("purelib"), GPUD, self.systemd]
            command = [*join, *unshare, "sh", "-c", self.boot, "boot", str(self.uid), *lent]
            outer = subprocess.Popen(command, env=self.env, umask=0o022)
            try:
                (self.init,) = eventually(psutil.Process(outer.pid).children)
                private = self.path(f"{self.env['XDG_RUNTIME_DIR']}/systemd/private")
                eventually(lambda: outer.poll() is not None or (self.is_up() and private.exists()))
                assert outer.poll() is None
                yield self
            finally:
                # The end of its first process ends everything in the pid namespace.
                outer.kill()
                outer.wait()

    def is_up(self):
        return "systemd" in names(self.init.children()).values()

    def path(self, inside):
        return Path(f"/proc/{self.init.pid}/root{inside}")

    def start(self, *command, **streams):
        ids = ["--setuid", str(self.uid), "--setgid", str(self.uid)]
        enter = ["nsenter", "--target", str(self.init.pid), *self.spaces, *ids]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
        return subprocess.Popen([*enter, *map(str, command)], env=self.env, text=True, **pipes)

    def run(self, *command, succeeds=True):
        process = self.start(*command)
        output = "".join(process.communicate(timeout=PATIENCE))
        assert (process.returncode == 0) == succeeds, output
        return output

    def systemctl(self, *words, **options):
        return self.run("systemctl", "--user", *words, **options)

    def show(self, name):
        return self.systemctl("show", "--value", "-p", name, "gpud-supervisor.service").strip()

    def python(self):
        """One that `nobody` can run, and that suits this environment's packages."""
        for python in (os.path.realpath(sys.executable), "/usr/bin/python3"):
            ask = self.start(python, "-c", "import sys; print(sys.implementation.cache_tag)")
            if ask.communicate()[0].strip() == sys.implementation.cache_tag:
                return python
        pytest.skip("no Python of this version can be run by another user")


@contextlib.contextmanager
def own_cgroup():
    mounts = [each.mountpoint for each in psutil.disk_partitions(True) if each.fstype == "cgroup2"]
    own = Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip()
    try:
        cgroup = Path(mounts[0], own, f"gpud-test-systemd-{os.getpid()}")
        cgroup.mkdir()
    except (IndexError, OSError) as error:
        pytest.skip(f"cannot make a cgroup: {error}")
    try:
        yield cgroup
    finally:
        eventually(lambda: "populated 0" in (cgroup / "cgroup.events").read_text())
        for directory, _, _ in os.walk(cgroup, topdown=False):
            os.rmdir(directory)
