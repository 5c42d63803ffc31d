"""A machine made of namespaces: its own pids, mounts, name and cgroups, and only loopback."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from support import GPUD, HERE, Gpus, eventually

SPACES = ["--mount", "--pid", "--net", "--uts", "--cgroup"]
#: Only a failing test waits this long.
PATIENCE = 400
BOOT = """
set -e
ip link set lo up
# Slurm resolves no IPv4 address where 127.0.0.1 is the only one.
ip address add 127.0.0.2/8 dev lo
hostname localhost
mount -t tmpfs -o mode=755 none /run
mount -t tmpfs none /dev/shm
mount -t tmpfs -o mode=755 none /sys/fs/cgroup
{setup}
echo up
sleep infinity & wait
"""


class Machine:
    def __init__(self, folder):
        self.folder, self.home, self.gpus = folder, folder / "home", Gpus(folder / "gpus")
        self.home.mkdir()
        self.env = dict.fromkeys(("HOME", "XDG_RUNTIME_DIR"), str(self.home)) | {
            "PATH": f"{Path(sys.executable).parent}:/usr/sbin:/usr/bin:/sbin:/bin",
            "PYTHONPATH": os.pathsep.join([str(HERE), os.environ.get("PYTHONPATH", str(HERE))]),
            **self.gpus.env,
            "GPUD_BINARY": GPUD,
            "OMP_NUM_THREADS": "1",
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "torch"),
        }

    def start(self, *command, env=None, cwd=None):
        enter = ["nsenter", "--target", str(self.init.pid), *SPACES, f"--wd={cwd or self.folder}"]
        command = [*self.join, *enter, *map(str, command)]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(command, env=self.env | (env or {}), text=True, **pipes)

    def run(self, *command, **options):
        process = self.start(*command, **options)
        out, err = process.communicate(timeout=PATIENCE)
        assert process.returncode == 0, out + err
        return out

    def processes(self):
        """The names of all that run here, by their pids outside."""
        space, found = os.readlink(f"/proc/{self.init.pid}/ns/pid"), {}
        for each in psutil.process_iter():
            with contextlib.suppress(OSError, psutil.Error):
                if os.readlink(f"/proc/{each.pid}/ns/pid") == space and each.cmdline():
                    found[each.pid] = " ".join(each.cmdline())
        return found

    def traces(self):
        """The processes, sockets and files of gpud's."""
        roles = ("gpud serve", "gpud holder", "gpud keeper", "gpud bridge", "gpud._worker")
        running = [line for line in self.processes().values() if any(r in line for r in roles)]
        table = Path(f"/proc/{self.init.pid}/net/unix").read_text().split()
        root = Path(f"/proc/{self.init.pid}/root")
        places = (self.home, root / "run", root / "dev/shm", root / "sys/fs/cgroup")
        files = [path for place in places for path in place.rglob("*gpud*")]
        return running + [word for word in table if "gpud-supervisor" in word] + files

    def wait_until_clean(self):
        with contextlib.suppress(AssertionError):
            eventually(lambda: not self.traces())
        assert self.traces() == []


@contextlib.contextmanager
def machine(setup="", cgroups=()):
    """Its cgroup namespace has its roots in `cgroups`."""
    with tempfile.TemporaryDirectory(prefix="node-", dir="/tmp") as folder:
        node = Machine(Path(folder))
        joins = "".join(f"echo $$ > {each}/cgroup.procs; " for each in cgroups)
        node.join = ["sh", "-ec", joins + 'exec "$@"', "join"]
        unshare = ["unshare", *SPACES, "--fork", "--kill-child", "--mount-proc"]
        command = [*node.join, *unshare, "sh", "-c", BOOT.format(setup=setup)]
        with subprocess.Popen(command, env=node.env, stdout=subprocess.PIPE) as outer:
            try:
                assert outer.stdout.readline() == b"up\n"
                (node.init,) = psutil.Process(outer.pid).children()
                links = Path(f"/proc/{node.init.pid}/net/dev").read_text().splitlines()[2:]
                assert [row.split(":")[0].strip() for row in links] == ["lo"]
                yield node
            finally:
                # The end of its first process ends everything in the pid namespace.
                for first in psutil.Process(outer.pid).children():
                    first.kill()
