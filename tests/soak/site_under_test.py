"""The daemon, its clients and the simulated GPUs of one soak. All descend from this process."""

import contextlib
import ctypes
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import users
from administration import configure
from support import GPUD, PATIENCE, Gpus, eventually

_PR_SET_CHILD_SUBREAPER = 36
FIRST_UID = 61001


class Site:
    def __init__(self, folder, mode, seed, with_torch):
        # Whatever leaks is then still a descendant, and can be found.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self.folder, self.mode, self.seed, self.with_torch = folder, mode, seed, with_torch
        self.binary, self.python, path = GPUD, sys.executable, [Path(__file__).parent, users.HERE]
        self.gpus = Gpus(folder / "gpus")
        (folder / "run").mkdir()
        if mode in ("user", "system") and os.geteuid() == 0:
            (path := folder / "site").mkdir()
            shutil.copy(Path(__file__).with_name("soak_client.py"), path)
            self.python, self.binary, path = users.install(path), path / "gpud-binary", [path]
            folder.chmod(0o755)
            self.gpus.folder.chmod(0o777)
            os.chown(folder / "run", *[self.uid_of(None) or 0] * 2)
        self.script = path[0] / "soak_client.py"
        path += filter(None, [os.environ.get("PYTHONPATH")] * (self.python == sys.executable))
        self.env = {
            "PATH": os.environ["PATH"],
            "GPUD_WARM": "off",
            "PYTHONPATH": os.pathsep.join(map(str, path)),
            "GPUD_SOCKET": str(folder / "run/s"),
            "XDG_STATE_HOME": str(folder / "run/state"),
            "GPUD_BINARY": str(self.binary),
            "GPUD_PRELOAD": "soak_client,workloads" + ",torch" * with_torch,
            "CUDA_SIM": str(self.gpus.folder),
            "OMP_NUM_THREADS": "1",
        }
        self.config = configure(folder, '[idle]\ntimeout = "1s"\n')
        self.reports = (folder / "reports").open("a")
        self.clients, self.births = {}, 0
        self.start_daemon()

    def uid_of(self, client):
        if os.geteuid() != 0 or self.mode not in ("user", "system"):
            return None
        if self.mode == "user":
            return FIRST_UID
        return None if client is None else FIRST_UID + client % 4

    def spawn(self, command, log, client=None, env=None, **options):
        if uid := self.uid_of(client):
            options |= {"user": uid, "group": uid, "extra_groups": []}
        with (self.folder / log).open("a") as errors:
            env = self.env | (env or {})
            return subprocess.Popen(command, env=env, cwd="/", stderr=errors, **options)

    def start_daemon(self):
        flags = {"no-cgroup": ["--no-cgroup"], "system": ["--system"]}.get(self.mode, [])
        command = [self.binary, "serve", "--config", self.config, "--reclaim-timeout", "1s", *flags]
        self.daemon = self.spawn(command, "daemon.log", env=self.gpus.env)
        eventually(lambda: self.daemon.poll() is not None or self.status())
        assert self.daemon.poll() is None, (self.folder / "daemon.log").read_text()[-2000:]

    def start_client(self, slot):
        self.births += 1
        reports, kind = self.reports.fileno(), "torch" if self.with_torch else "plain"
        command = [self.python, self.script, f"{self.seed}/{self.births}", kind, str(reports)]
        self.clients[slot] = self.spawn(
            command, f"client-{slot}.log", slot, stdin=subprocess.PIPE, pass_fds=[reports]
        )

    def cli(self, *words):
        process = self.spawn([self.binary, *words], "cli.log", stdout=subprocess.PIPE)
        return process.communicate(timeout=PATIENCE)[0]

    def status(self):
        if os.path.exists(self.env["GPUD_SOCKET"]):
            return json.loads(self.cli("status", "--json") or "null")

    def processes(self):
        """The living descendants. Orphans that have died are reaped on the way."""
        own = {self.daemon.pid, *(client.pid for client in self.clients.values())}
        living = []
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, ChildProcessError):
                if process.status() != psutil.STATUS_ZOMBIE:
                    living.append(process)
                elif process.pid not in own:
                    os.waitpid(process.pid, os.WNOHANG)
        return living

    def matching(self, test):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                found += [process] * bool(test(process))
        return found

    def holders(self):
        return self.matching(lambda process: process.name() == "gpud-holder")

    def fork_servers(self):
        """Workers have the same command line, but a keeper for a parent."""
        return self.matching(
            lambda process: (
                process.ppid() == self.daemon.pid and "fork_server()" in " ".join(process.cmdline())
            )
        )

    def close(self):
        while living := self.processes():
            for process in living:
                with contextlib.suppress(psutil.Error):
                    process.kill()
