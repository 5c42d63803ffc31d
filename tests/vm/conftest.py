"""Each file of tests gets a freshly installed guest, and its tests share that."""

import os
import shutil
import sys

import image
import pytest
from guest import Guest
from support import ROOT

sys.path.append(str(ROOT / "tests/compat"))
from release import BUILT


@pytest.fixture(scope="session")
def disks(tmp_path_factory):
    tools = ["qemu-system-x86_64", "debootstrap", "mkfs.ext4", "setpriv"]
    if os.geteuid() != 0 or not all(map(shutil.which, tools)):
        pytest.exit("needs root, and Debian's qemu-system-x86, debootstrap and e2fsprogs", 1)
    folder = tmp_path_factory.mktemp("payload")
    yield image.debian(), image.payload(folder, BUILT if BUILT.exists() else None)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def guest(disks, tmp_path_factory):
    guest = Guest(tmp_path_factory.mktemp("guest"), *disks)
    try:
        guest.boot()
        yield guest
    finally:
        guest.cut_power()
        shutil.rmtree(guest.folder)


@pytest.fixture
def released():
    if not BUILT.exists():
        pytest.skip("run `make released`, in a clone with the whole history")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Shows the guest's journal with a failure."""
    report = yield
    guest = item.funcargs.get("guest")
    if report.failed and guest is not None and guest.qemu is not None:
        try:
            report.sections.append(("the guest's journal", guest.journal()))
        except (AssertionError, OSError, TypeError, ValueError):
            guest.cut_power()
    return report
