"""Keeps learners and handles on the disk, and reads what the daemon says of them."""

import os
import signal
from pathlib import Path

import gpud
import psutil
from disks import kept_folder, signal_all
from support import PATIENCE, cli, eventually, script, status, wait_for_exit


def keep(name, *items):
    return gpud.learner(list, items, name=name, keep=True, device="cpu")


def learner(name):
    (found,) = [each for each in status()["learners"] if each["name"] == name]
    return found


def park(name):
    """Returns once the disk has it."""
    cli("park", name)
    eventually(lambda: learner(name)["disk"]["saved"])


def put(folder, data):
    (folder / "upload").write_bytes(data)
    handle = cli("put", folder / "upload").stdout.strip()
    eventually(lambda: all(each["disk"]["saved"] for each in status()["handles"]))
    return handle


def get(folder, handle):
    cli("get", handle, "-o", folder / "download")
    return (folder / "download").read_bytes()


def first_item(name):
    """As a new process sees it."""
    return script(f"print(gpud.attach({name!r})[0])").strip()


def names():
    return sorted(each["name"] for each in status()["learners"])


def losses():
    return {each["name"] or each["id"]: each["cause"] for each in status()["lost"]}


def has_record(name):
    return any(kept_folder().glob(f"{learner(name)['id']}.[cb][ue]*"))


def restart(daemon):
    daemon.process.terminate()
    daemon.process.wait()
    daemon.start()


def shut_down(daemon, *others):
    others += tuple(daemon.descendants())
    daemon.process.send_signal(signal.SIGPWR)
    assert daemon.process.wait(PATIENCE) == 0
    signal_all(others, signal.SIGKILL)
    wait_for_exit(*(each.pid for each in others))


def memfd_bytes(daemon):
    """What the daemon and its holder have in memfds."""
    sizes = {}
    for process in [psutil.Process(daemon.pid), *daemon.holders()]:
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            try:
                if os.readlink(link).startswith("/memfd:"):
                    sizes[link.stat().st_ino] = link.stat().st_size
            except FileNotFoundError:
                continue
    return sum(sizes.values())
