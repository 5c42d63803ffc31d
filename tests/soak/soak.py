"""Sixteen clients use gpud while its processes are killed or stopped and its driver misbehaves.

The seed fixes each client's operations and the sequence of faults, but not how they interleave.
The daemon is killed only in the first half, so that the second can show one daemon's memory flat.

Meanwhile clients, workers, keepers, fork servers, the holder and the daemon are killed or stopped,
one at a time, and the simulated driver hangs, frees late or loses a device. At the end no process,
descriptor, cgroup or reservation may be left, and the daemon's memory may not have risen by 3 MiB
since 60% of the lives. Every reply is compared with that of a twin in the client.

The figures in docs/guarantees.md are from `cgroup --seed 11`, from `no-cgroup`, `user` and `system`
with `--seed 12`, and from `cgroup --seed 13 --torch --lifecycles 200`.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import re
import shutil
import sys
import tempfile
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "support"))

import disk_soak
import psutil
from chaos import Chaos
from site_under_test import Site
from support import PATIENCE, eventually

CLIENTS = 16
#: The allocator's high-water mark moves with the load. A leak of 1 KiB a life passes this.
GROWTH_BYTES = 3 << 20
MODES = {
    "cgroup": "workers in cgroups",
    "no-cgroup": "keepers alone",
    "user": "daemon and clients as a non-root user",
    "system": "a root daemon for four users",
    "disk": "kills during writes to a disk that fills up",
}


def settles(what, observe, expected):
    try:
        eventually(lambda: observe() == expected)
    except AssertionError:
        raise AssertionError(f"{what}: {observe()}, and not {expected}") from None


def check_clients(site):
    for slot, client in site.clients.items():
        log = site.folder / f"client-{slot}.log"
        assert not client.poll(), f"client {slot} failed:\n{log.read_text()[-3000:]}"


def private_bytes(site):
    memory = psutil.Process(site.daemon.pid).memory_info()
    return memory.rss - memory.shared


def descriptors(site):
    """How many of each kind the daemon and the holder have."""
    kinds = collections.Counter()
    for name, pid in [("daemon", site.daemon.pid), *(("holder", h.pid) for h in site.holders())]:
        for link in Path(f"/proc/{pid}/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                kinds[name, re.sub(r"\d+", "N", os.readlink(link))] += 1
    return kinds


def churn(site, chaos, lifecycles):
    """Returns the reports of the lives, and the last daemon's memory over time."""
    lives, memory, shown = [], [], 0
    with (site.folder / "reports").open() as reports:
        while len(lives) < lifecycles:
            chaos.strike(len(lives), may_kill_daemon=len(lives) < lifecycles / 2)
            time.sleep(chaos.chance.uniform(0, 0.5))
            lives += map(json.loads, reports)
            check_clients(site)
            assert site.daemon.poll() is None, "the daemon died by itself"
            if len(lives) >= lifecycles * 0.6:
                memory.append(private_bytes(site))
            if len(lives) - shown >= 1000:
                print(f"  {len(lives)} lives", flush=True)
                shown = len(lives)
        for client in site.clients.values():
            client.stdin.close()
        for client in site.clients.values():
            client.wait(PATIENCE * 2)
        check_clients(site)
        return lives + list(map(json.loads, reports)), memory


def check_nothing_is_left(site, at_start):
    def held():
        now = site.status()
        amounts = ("reserved_bytes", "unreclaimed_bytes")
        owed = [each[key] for each in now["devices"] for key in amounts]
        used = [each["used_bytes"] for each in now["devices"] if each["id"] != "cpu"]
        return now["learners"], now["handles"], now["sessions"], sum(owed), sum(used)

    settles("learners, handles, sessions, reserved and used bytes", held, ([], [], [], 0, 0))
    for server in site.fork_servers():
        server.kill()

    def strays():
        own = {site.daemon.pid, *(each.pid for each in site.holders())}
        return site.matching(lambda process: process.pid not in own)

    settles("processes", strays, [])
    # The first count may include a connection that was closing, so only gains count.
    settles("descriptors gained", lambda: dict(descriptors(site) - at_start), {})
    # Under systemd, a system daemon's workers are in scopes, which systemd removes.
    if (root := site.status()["daemon"]["cgroup"]) and not root.endswith("user.slice"):
        settles("cgroups", lambda: [each for each in Path(root).iterdir() if each.is_dir()], [])
    site.cli("stop", "--force")
    settles("processes after the stop", site.processes, [])
    assert not (root and os.path.exists(root)), f"{root} is left"


def soak(mode, lifecycles, seed, with_torch):
    folder, began = Path(tempfile.mkdtemp(prefix="gpud-soak-")), time.monotonic()
    print(f"{MODES[mode]}, seed {seed}; logs in {folder} unless it passes", flush=True)
    site = Site(folder, mode, seed, with_torch)
    try:
        has_cgroups = site.status()["daemon"]["cgroup"] is not None
        assert has_cgroups or mode != "cgroup", "this user has no writable cgroup"
        at_start, chaos = descriptors(site), Chaos(site, random.Random(seed))
        for slot in range(CLIENTS):
            site.start_client(slot)
        lives, memory = churn(site, chaos, lifecycles)
        harmed = [each for each in lives if each["ended"] and each["id"] not in chaos.victims]
        assert not harmed, f"{len(harmed)} learners ended for no fault of theirs: {harmed[:3]}"
        early, late = memory[: len(memory) // 2 + 1], memory[len(memory) // 2 :]
        assert min(late) - max(early) < GROWTH_BYTES, f"the daemon grew: {memory}"
        check_nothing_is_left(site, at_start)
    finally:
        site.close()
    shutil.rmtree(folder)
    totals = {key: sum(each[key] for each in lives) for key in ("calls", "parkings", "retries")}
    outcomes = collections.Counter(each.get("outcome", "dropped") for each in lives)
    print(f"  passed: {len(lives)} lives in {time.monotonic() - began:.0f} s, {totals}")
    print(f"  cgroups: {has_cgroups}; receipts: {dict(outcomes)}")
    print(f"  {chaos.counts.total()} faults: {dict(chaos.counts)}")
    print(f"  the daemon's private memory: {memory[0] >> 10} KiB, then {memory[-1] >> 10} KiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "modes", nargs="*", help=f"of {', '.join(MODES)}; default: all that can run"
    )
    parser.add_argument("--lifecycles", type=int, default=10_000, help="for each mode")
    parser.add_argument("--kills", type=int, default=100, help="for the disk")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument(
        "--torch", action="store_true", help="train with PyTorch; slower, and not as other users"
    )
    options = parser.parse_args()
    if unknown := set(options.modes) - set(MODES):
        parser.error(f"unknown mode {unknown.pop()!r}")
    for mode in options.modes or (MODES if os.geteuid() == 0 else ["user", "disk"]):
        if mode == "disk":
            disk_soak.soak(options.kills, options.seed)
        else:
            soak(mode, options.lifecycles, options.seed, options.torch)


if __name__ == "__main__":
    main()
