"""Clients park and store while the disk fills up, and gpud is killed in the middle of its writes.

Whatever was reported as saved must come back, nothing that has ended may, and no older state may
pass for the last. As root the disk is a small ext4 that also loses its unwritten pages, as at a
power cut. Otherwise it is a folder, and a quota stands in for a full disk.
"""

import collections
import contextlib
import json
import random
import shutil
import signal
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import disks
import psutil
from administration import configure
from disk_client import payload
from site_under_test import Site
from support import eventually

CLIENTS = ["first", "second", "third"]


@dataclass
class Known:
    """What a client has been told of one learner or handle."""

    #: The versions that it was last seen to have, that it may have, and that was saved.
    certain: int = 0
    possible: int = 0
    saved: int | None = None
    #: Whether a status has said that it lost work, since it was last read.
    was_set_back: bool = False
    #: For a handle, what its bytes are made from.
    key: int | None = None
    is_ending: bool = False
    has_ended: bool = False


class DiskSoak:
    def __init__(self, site, disk, chance):
        self.site, self.disk, self.chance = site, disk, chance
        self.known, self.counts = collections.defaultdict(Known), collections.Counter()
        self.reports = (site.folder / "reports").open()
        self.place = Path(site.status()["daemon"]["disk_directory"])

    def listen(self):
        for event, subject, value in map(json.loads, self.reports):
            self.counts[event] += 1
            known = self.known[subject]
            if event == "found":
                is_told = value >= known.certain or known.was_set_back
                assert is_told, f"{subject} went back to {value} in silence: {known}"
                assert (known.saved or 0) <= value <= known.possible, f"{subject}: {value}, {known}"
                known.certain, known.possible, known.was_set_back = value, value, False
            elif event == "changing":
                known.possible = value
            elif event == "changed":
                known.certain = value
            elif event == "saved":
                known.saved = value
            elif event == "stored":
                known.saved, known.key = 0, value
            elif event == "ending":
                known.is_ending = True
            elif event == "ended":
                known.has_ended = True

    def wait_for(self, event, count):
        def has_come():
            self.listen()
            for name, client in self.site.clients.items():
                log = self.site.folder / f"{name}.log"
                assert client.poll() is None, f"{name} failed:\n{log.read_text()[-3000:]}"
            return self.counts[event] >= wanted

        wanted = self.counts[event] + count
        eventually(has_come)

    def start_clients(self):
        reports, script = self.site.reports.fileno(), Path(__file__).with_name("disk_client.py")
        for name in CLIENTS:
            command = [sys.executable, script, name, str(self.chance.random()), str(reports)]
            self.site.clients[name] = self.site.spawn(command, f"{name}.log", pass_fds=[reports])
        self.wait_for("found", len(CLIENTS))

    def is_writing(self):
        """Whether the daemon has a record or bytes open for writing."""
        with contextlib.suppress(psutil.Error, OSError):
            files = psutil.Process(self.site.daemon.pid).open_files()
            return any(
                each.mode != "r" and each.path.endswith((".a", ".b", ".draft")) for each in files
            )

    def stop_during_a_write(self):
        daemon, deadline = psutil.Process(self.site.daemon.pid), time.monotonic() + 3
        while time.monotonic() < deadline:
            if self.is_writing():
                daemon.suspend()
                if self.is_writing():
                    self.counts["kills during a write"] += 1
                    return
                daemon.resume()
            time.sleep(0.001)
        daemon.suspend()

    @contextlib.contextmanager
    def full_disk(self):
        if self.disk:
            with disks.filled(self.disk):
                yield
            return
        configure(self.site.folder, '[quota]\ndisk_bytes = "1M"')
        self.site.daemon.send_signal(signal.SIGHUP)
        yield
        configure(self.site.folder, "")

    def strike(self, fault):
        self.stop_during_a_write()
        clients = [psutil.Process(each.pid) for each in self.site.clients.values()]
        victims = self.site.processes()
        if fault == "daemon":
            commands = [child for client in clients for child in client.children(recursive=True)]
            victims = [*clients, *commands, psutil.Process(self.site.daemon.pid)]
        disks.signal_all(victims, signal.SIGSTOP)
        if fault == "power":
            disks.cut_power(self.disk)
        disks.signal_all(victims, signal.SIGKILL)
        for process in (self.site.daemon, *self.site.clients.values()):
            process.wait()
        if fault != "daemon":
            self.site.close()
        if fault == "power":
            disks.mount_again(self.disk)
        self.site.clients.clear()
        self.counts[f"lost {fault}"] += 1
        self.listen()

    def check(self):
        now = self.site.status()
        present = {each["id"]: each for each in now["learners"] + now["handles"]}
        listed = {each["id"] for each in now["lost"]}
        assert now["disk_warnings"] == [], now["disk_warnings"]
        for id, known in list(self.known.items()):
            if known.has_ended:
                assert id not in present and id not in listed, f"{id} has come back"
            elif id not in present:
                assert known.saved is None or known.is_ending, f"{id} is lost: {known}"
                del self.known[id]
            elif known.key is not None:
                assert self.site.cli("get", id, "-o", "-") == payload(known.key), f"{id} differs"
            elif present[id].get("setback"):
                known.was_set_back = True
                self.counts["set back"] += 1

    def run(self, kills):
        faults = ["daemon", "everything"] + ["power"] * 2 * bool(self.disk)
        for number in range(kills):
            self.start_clients()
            self.wait_for("saved", self.chance.randrange(1, 5))
            is_full = number % 3 == 1
            with self.full_disk() if is_full else contextlib.nullcontext():
                if is_full:
                    self.wait_for("refused", 2)
                self.strike(faults[-1 - number % len(faults)])
                if self.chance.random() < 0.5:
                    self.restart()
            if self.site.daemon.poll() is not None:
                self.restart()
            else:
                self.site.daemon.send_signal(signal.SIGHUP)
        # Each learner is read once more.
        self.start_clients()
        disks.signal_all(
            [psutil.Process(c.pid) for c in self.site.clients.values()], signal.SIGKILL
        )
        self.site.cli("stop", "--force")
        assert not self.place.exists(), f"files are left: {list(self.place.iterdir())}"

    def restart(self):
        self.site.start_daemon()
        self.check()


def soak(kills, seed):
    folder = Path(tempfile.mkdtemp(prefix="gpud-soak-", dir="/var/tmp"))
    print(f"kills during writes, seed {seed}; logs in {folder} unless it passes", flush=True)
    began, site = time.monotonic(), Site(folder, "no-cgroup", seed, with_torch=False)
    site.env |= {"GPUD_PRELOAD": "disk_client", "UPLOADS": str(folder)}
    with contextlib.ExitStack() as stack:
        disk = None
        if disks.can_mount():
            disk = stack.enter_context(disks.small_disk(Path(site.env["XDG_STATE_HOME"]), 64))
        stack.callback(site.close)
        run = DiskSoak(site, disk, random.Random(seed))
        stack.callback(run.reports.close)
        run.run(kills)
    shutil.rmtree(folder)
    assert run.counts["kills during a write"], "no kill came during a write"
    print(f"  passed: {kills} kills in {time.monotonic() - began:.0f} s, {dict(run.counts)}")
