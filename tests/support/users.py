"""Unprivileged users of a root daemon. They need no account, only numbers."""

import contextlib
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import cloudpickle
import gpud
import pytest
from support import GPUD, HERE, PATIENCE

STAFF, ADMINS = 61100, 61101


def install(folder):
    """Copies gpud to where anyone can run it, and returns an interpreter that anyone can."""
    for package in (gpud, cloudpickle):
        shutil.copytree(Path(package.__file__).parent, folder / package.__name__)
    shutil.copy(HERE / "workloads.py", folder)
    shutil.copy(GPUD, folder / "gpud-binary")
    subprocess.run(["chmod", "-R", "a+rX", folder], check=True)
    for python in (os.path.realpath(sys.executable), "/usr/bin/python3"):
        with contextlib.suppress(OSError):
            code = "import sys; sys.exit(sys.version_info < (3, 10))"
            if subprocess.run([python, "-c", code], user=61001).returncode == 0:
                subprocess.run([python, "-m", "compileall", "-q", folder], check=True, umask=0o22)
                return python
    pytest.skip("no Python can be run by another user")


class User:
    def __init__(self, uid, groups, site, python, home):
        self.uid, self.groups, self.python = uid, groups, python
        self.binary, self.site, self.home = site / "gpud-binary", site, home / str(uid)
        self.home.mkdir(mode=0o700)
        os.chown(self.home, uid, uid)

    def start(self, *command, wrapper=()):
        env = {name: os.environ[name] for name in ("GPUD_SOCKET", "GPUD_WARM", "CUDA_SIM")}
        env |= {"PATH": "/usr/bin:/bin", "PYTHONPATH": str(self.site), "HOME": str(self.home)}
        env |= {"GPUD_BINARY": str(self.binary)}
        groups = f"--groups={','.join(map(str, self.groups))}" if self.groups else "--clear-groups"
        become = ["setpriv", f"--reuid={self.uid}", f"--regid={self.uid}", groups]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*wrapper, *become, *map(str, command)]
        return subprocess.Popen(command, env=env, cwd=self.home, umask=0o077, text=True, **pipes)

    def cli(self, *words, succeeds=True, **options):
        process = self.start(self.binary, *words, **options)
        output = "".join(process.communicate(timeout=PATIENCE))
        assert (process.returncode == 0) == succeeds, output
        return output

    def script(self, source):
        code = f"import os, sys, gpud\nfrom workloads import *\n{textwrap.dedent(source)}"
        return self.start(self.python, "-u", "-c", code)

    @contextlib.contextmanager
    def impersonated(self):
        """Connections that this process makes meanwhile are the user's."""
        groups = os.getgroups()
        os.setgroups(self.groups)
        os.setegid(self.uid)
        os.seteuid(self.uid)
        try:
            yield
        finally:
            os.seteuid(0)
            os.setegid(0)
            os.setgroups(groups)
