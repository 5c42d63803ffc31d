"""Small disks that can fill up or hang, and the end of all of a daemon's processes at once."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest
from support import status, wait_for_exit


def kill_everything(daemon):
    """As a power cut does: none of them gets to see another's end."""
    victims = [psutil.Process(daemon.pid)]
    victims[0].suspend()
    victims += daemon.descendants()
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for victim in victims:
            with contextlib.suppress(psutil.NoSuchProcess):
                act(victim)
    daemon.process.wait()
    wait_for_exit(*(victim.pid for victim in victims))


def reboot(daemon):
    kill_everything(daemon)
    daemon.start()


def kept_folder():
    return Path(status()["daemon"]["disk_directory"])


@contextlib.contextmanager
def small_disk(place, mebibytes):
    """Mounts a new ext4 file system at `place`."""
    if os.geteuid() != 0 or not all(map(shutil.which, ["mkfs.ext4", "fsfreeze"])):
        pytest.skip("needs root, e2fsprogs and util-linux")
    image = place.with_suffix(".img")
    place.mkdir()
    subprocess.run(
        ["mkfs.ext4", "-q", "-m0", image, f"{mebibytes}M"], check=True, capture_output=True
    )
    if subprocess.run(["mount", "-o", "loop", image, place], capture_output=True).returncode:
        pytest.skip("cannot mount a loop device")
    try:
        yield place
    finally:
        subprocess.run(["umount", "--lazy", place], check=True)


@contextlib.contextmanager
def frozen(disk):
    """Every write to it hangs meanwhile."""
    assert os.path.ismount(disk)
    subprocess.run(["fsfreeze", "--freeze", disk], check=True)
    try:
        yield
    finally:
        subprocess.run(["fsfreeze", "--unfreeze", disk], check=True)


@contextlib.contextmanager
def filled(disk):
    assert os.path.ismount(disk)
    with contextlib.suppress(OSError), open(disk / "filler", "wb", buffering=0) as filler:
        for size in (1 << 20, 1 << 10):
            with contextlib.suppress(OSError):
                while True:
                    filler.write(bytes(size))
    try:
        yield
    finally:
        (disk / "filler").unlink(missing_ok=True)
