"""A Slurm cluster of one node with four simulated GPUs, whose config and state are temporary."""

import contextlib
import os
import shutil
import stat
from pathlib import Path

import pytest
from machine import machine
from support import eventually

CONTROLLERS = ("freezer", "devices", "cpuset", "cpuacct", "memory")
CONFIG = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
MailProg=/bin/true
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/{tracking}
TaskPlugin=task/{task}
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MessageTimeout=60
ReturnToService=2
GresTypes=gpu
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8 Gres=gpu:4
PartitionName=all Nodes=localhost Default=YES State=UP
"""


@contextlib.contextmanager
def own_cgroups():
    """One below this process's own in each version 1 hierarchy, for Slurm to see as the root."""
    rows = [line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines()]
    own = {controllers: path.lstrip("/") for _, controllers, path in rows}
    if not set(CONTROLLERS) <= set(own):
        pytest.skip("needs cgroup v1, with each controller in a hierarchy of its own")
    made = []
    try:
        for name in CONTROLLERS:
            group = Path("/sys/fs/cgroup", name, own[name], f"test-slurm-{os.getpid()}")
            group.mkdir()
            made.append(group)
            for file in ("cpuset.cpus", "cpuset.mems") if name == "cpuset" else ():
                (group / file).write_text((group.parent / file).read_text())
        yield made
    finally:
        for group in made:
            for directory, _, _ in os.walk(group, topdown=False):
                eventually(lambda at=directory: not Path(at, "cgroup.procs").read_text())
                os.rmdir(directory)


@contextlib.contextmanager
def slurm(tracking):
    """`tracking` is how Slurm knows a job's processes. With `cgroup` it also hides other GPUs."""
    if not shutil.which("slurmd", path="/usr/sbin") or not shutil.which("sbatch"):
        pytest.skip("needs Slurm: apt-get install slurmctld slurmd slurm-client")
    confines = tracking == "cgroup"
    mount = "mkdir /sys/fs/cgroup/{0}; mount -t cgroup -o {0} none /sys/fs/cgroup/{0}\n"
    setup = "".join(map(mount.format, CONTROLLERS)) if confines else ""
    with (
        own_cgroups() if confines else contextlib.nullcontext(()) as cgroups,
        machine(setup, cgroups) as node,
    ):
        folder, node.tracking = node.folder, tracking
        for index in range(4):
            # Major 60 is set aside for local use, and has no driver.
            os.mknod(node.gpus.folder / f"nvidia{index}", stat.S_IFCHR, os.makedev(60, index))
        task = "cgroup" if confines else "none"
        (folder / "slurm.conf").write_text(
            CONFIG.format(folder=folder, tracking=tracking, task=task)
        )
        (folder / "gres.conf").write_text(f"Name=gpu File={node.gpus.folder}/nvidia[0-3]\n")
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\nConstrainDevices=yes\n")
        for name in ("state", "spool"):
            (folder / name).mkdir()
        node.env["SLURM_CONF"] = str(folder / "slurm.conf")
        node.run("slurmctld")
        node.run("slurmd")
        try:
            eventually(lambda: node.run("sinfo", "--noheader", "--format=%t").strip() == "idle")
        except AssertionError:
            pytest.fail("".join(log.read_text() for log in folder.glob("slurm*.log")))
        yield node
