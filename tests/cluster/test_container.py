"""An unprivileged container: no root, no capability, read-only cgroups and 64 MB of /dev/shm."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import gpud
import pytest
from machine import machine
from support import GPUD

NOBODY = 65534
SETUP = f"""
mkdir -p /run/package/gpud /run/site
mount --bind -o ro {Path(gpud.__file__).parent} /run/package/gpud
mount --bind -o ro {sysconfig.get_path("purelib")} /run/site
cp {GPUD} /run/gpud
chmod -R a+rX /run/gpud
chmod a+rx /run/package
mount -o remount,size=64m /dev/shm
mount -t cgroup2 none /sys/fs/cgroup
mount -o remount,bind,ro /sys/fs/cgroup
"""
TRAIN = """
import json, os, shutil, subprocess, gpud, torch
from torch.utils.data import DataLoader, TensorDataset

assert os.getuid() != 0 and shutil.disk_usage("/dev/shm").total == 64 << 20

class Trainer:
    def __init__(self, data):
        self.loader = DataLoader(TensorDataset(data), 64, num_workers=2, persistent_workers=True)
        self.model = torch.nn.Linear(data.shape[1], 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-6)

    def epoch(self):
        total = 0
        for (batch,) in self.loader:
            self.optimizer.zero_grad()
            self.model(batch).square().mean().backward()
            self.optimizer.step()
            total += int(batch.sum())
        return total

data = gpud.share(torch.ones(8192, 16384))
assert data.nbytes >= 512 << 20
learner = gpud.learner(Trainer, data)
assert learner.epoch() == 8192 * 16384
receipt = learner.destroy()
assert receipt.verified and receipt.processes == 3, receipt
daemon = json.loads(subprocess.check_output(["/run/gpud", "status", "--json"]))["daemon"]
assert "not writable" in daemon["no_cgroup_reason"], daemon
assert os.listdir("/dev/shm") == []
"""


def python_for_nobody():
    """One that suits this environment's packages."""
    code = f"import sys; sys.exit(sys.implementation.cache_tag != {sys.implementation.cache_tag!r})"
    for python in (os.path.realpath(sys.executable), "/usr/bin/python3"):
        if subprocess.run(["sh", "-c", '"$0" -c "$1"', python, code], user=NOBODY).returncode == 0:
            return python
    pytest.skip("no Python of this version can be run by another user")


def test_an_unprivileged_container_trains_on_a_handle_larger_than_its_shared_memory():
    python = python_for_nobody()
    with machine(SETUP) as node:
        os.chown(node.folder, NOBODY, NOBODY)
        os.chown(node.home, NOBODY, NOBODY)
        for name in ("XDG_RUNTIME_DIR", "LD_LIBRARY_PATH", "TORCHINDUCTOR_CACHE_DIR"):
            del node.env[name]
        node.env |= {"PYTHONPATH": "/run/package:/run/site", "GPUD_BINARY": "/run/gpud"}
        become = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        become += ["--no-new-privs", "--bounding-set=-all"]
        # A container has a /tmp of its own, where the daemon goes without XDG_RUNTIME_DIR.
        private = f'cd /; mount --bind {node.home} /tmp; HOME=/tmp; exec "$@"'
        node.run("sh", "-ec", private, "sh", *become, python, "-c", TRAIN)
        assert (node.home / f"gpud-supervisor-{NOBODY}/gpud.sock").exists()
