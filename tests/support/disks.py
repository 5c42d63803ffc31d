"""Small disks that can fill up or hang, and the end of all of a daemon's processes at once."""

import contextlib
import fcntl
import os
import shutil
import signal
import struct
import subprocess
from pathlib import Path

import psutil
import pytest
from support import eventually, status, wait_for_exit

#: From the kernel's ext4.h.
_SHUT_DOWN, _WITHOUT_FLUSHING = 0x8004587D, 2
_LOOP_MAJOR = 7


def signal_all(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def kill_everything(daemon):
    """As a power cut does: none of them gets to see another's end."""
    victims = [psutil.Process(daemon.pid)]
    victims[0].suspend()
    victims += daemon.descendants()
    signal_all(victims, signal.SIGSTOP)
    signal_all(victims, signal.SIGKILL)
    daemon.process.wait()
    wait_for_exit(*(victim.pid for victim in victims))


def reboot(daemon):
    kill_everything(daemon)
    daemon.start()


def kept_folder():
    return Path(status()["daemon"]["disk_directory"])


def can_mount():
    has_tools = all(map(shutil.which, ["mkfs.ext4", "fsfreeze", "losetup"]))
    find_loop = ["losetup", "--find"]
    return (
        has_tools
        and os.geteuid() == 0
        and not subprocess.run(find_loop, capture_output=True).returncode
    )


def _check_is_ours(disk):
    """Freezing or shutting down any other file system would stop the machine."""
    assert os.path.ismount(disk) and disk.with_suffix(".img").exists()
    assert os.major(disk.stat().st_dev) == _LOOP_MAJOR


def _mount(place):
    subprocess.run(["mount", "-o", "loop", place.with_suffix(".img"), place], check=True)


@contextlib.contextmanager
def small_disk(place, mebibytes):
    """Mounts a new ext4 file system at `place`."""
    if not can_mount():
        pytest.skip("needs root, a loop device, e2fsprogs and util-linux")
    image = place.with_suffix(".img")
    place.mkdir()
    subprocess.run(
        ["mkfs.ext4", "-q", "-m0", image, f"{mebibytes}M"], check=True, capture_output=True
    )
    _mount(place)
    try:
        yield place
    finally:
        subprocess.run(["umount", "--lazy", place], check=True)


def cut_power(disk):
    """What has not reached the device is lost, and it takes nothing more until `mount_again`."""
    _check_is_ours(disk)
    fd = os.open(disk, os.O_RDONLY)
    try:
        fcntl.ioctl(fd, _SHUT_DOWN, struct.pack("I", _WITHOUT_FLUSHING))
    finally:
        os.close(fd)


def mount_again(disk):
    # A killed process's last thread may still have a file open.
    eventually(lambda: not subprocess.run(["umount", disk], capture_output=True).returncode)
    _mount(disk)


@contextlib.contextmanager
def frozen(disk):
    """Every write to it hangs meanwhile."""
    _check_is_ours(disk)
    subprocess.run(["fsfreeze", "--freeze", disk], check=True)
    try:
        yield
    finally:
        subprocess.run(["fsfreeze", "--unfreeze", disk], check=True)


@contextlib.contextmanager
def filled(disk):
    _check_is_ours(disk)
    with contextlib.suppress(OSError), open(disk / "filler", "wb", buffering=0) as filler:
        for size in (1 << 20, 1 << 10):
            with contextlib.suppress(OSError):
                while True:
                    filler.write(bytes(size))
    try:
        yield
    finally:
        (disk / "filler").unlink(missing_ok=True)
