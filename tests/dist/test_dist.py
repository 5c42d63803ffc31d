"""What `make dist` has built works on machines that are unlike the one that built it."""

import os
import platform
import re
import shutil
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from userland import GLIBC, SYSROOTS, Userland, run, sysroot

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
RELEASE = ROOT / "dist/release"
OWN = platform.machine()
(OTHER,) = SYSROOTS.keys() - {OWN}

pytestmark = pytest.mark.skipif(not RELEASE.exists(), reason="`make test-dist` runs these")


def wheel(arch):
    (found,) = RELEASE.glob(f"gpud-*-py3-none-manylinux_{GLIBC.replace('.', '_')}_{arch}.whl")
    return found


def contents(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def binary(arch):
    (found,) = (data for name, data in contents(wheel(arch)).items() if name.endswith("scripts/gpud"))
    return found


def installed_files(path):
    """Those that are the same for every build."""
    files = contents(path).items()
    return {name: data for name, data in files if not re.search(r"dist-info/|scripts/gpud$", name)}


@pytest.mark.parametrize("arch", SYSROOTS)
def test_a_binary_needs_no_newer_glibc_than_its_wheel_says(arch):
    needed = max(map(int, re.findall(rb"GLIBC_2\.(\d+)", binary(arch))))
    assert needed <= int(GLIBC.partition(".")[2])


def test_the_wheels_differ_only_in_their_binary():
    assert installed_files(wheel(OWN)) == installed_files(wheel(OTHER))


def test_a_package_index_would_take_them():
    run(sys.executable, "-m", "twine", "check", "--strict", *RELEASE.iterdir())


def test_the_wheel_installs_and_runs_a_learner_in_an_old_userland(tmp_path):
    old = Userland(tmp_path / "root")
    asking = "import os; print(os.confstr('CS_GNU_LIBC_VERSION'))"
    assert old.run("python", "-c", asking).strip() == f"glibc {GLIBC}"
    run(sys.executable, "-m", "pip", "download", "--dest", old.root / "work", wheel(OWN))
    shutil.copy(HERE / "a_learner.py", old.root / "work")
    install = "-m", "pip", "install", "--no-index", "--find-links", "/work"
    old.run("python", *install, f"/work/{wheel(OWN).name}")
    try:
        assert "verified" in old.run("python", "/work/a_learner.py")
        report = old.run("gpud", "doctor", "--report")
        assert f"glibc {GLIBC}" in report and report.endswith("ok: probe\n")
    finally:
        old.run("gpud", "stop", "--force")


def test_the_other_processors_binary_runs_under_emulation(tmp_path, tmp_path_factory):
    programs = {arch: tmp_path / arch for arch in SYSROOTS}
    for arch, path in programs.items():
        path.write_bytes(binary(arch))
        path.chmod(0o755)
    glibc = sysroot(tmp_path / "glibc", OTHER)
    emulated = f"qemu-{OTHER}", "-L", glibc, "-E", f"LD_LIBRARY_PATH={glibc}/lib64", programs[OTHER]
    assert run(*emulated, "--version") == run(programs[OWN], "--version")

    # Emulation does not pass to a child, so the daemon is this processor's.
    socket = "--socket", tmp_path_factory.mktemp("s") / "s"
    run(programs[OWN], "status", *socket)
    try:
        handle = run(*emulated, "put", HERE / "a_learner.py", *socket).strip()
        assert run(*emulated, "get", handle, "-o", "-", *socket) == (HERE / "a_learner.py").read_text()
    finally:
        run(programs[OWN], "stop", "--force", *socket)


def test_the_source_distribution_builds_the_same_package(tmp_path):
    (archive,) = RELEASE.glob("gpud-*.tar.gz")
    with tarfile.open(archive) as tar:
        (top,) = {name.partition("/")[0] for name in tar.getnames()}
    # With today's dates, or cargo would take the last run's crates for these.
    run("tar", "--extract", "--touch", "--file", archive, "--directory", tmp_path)
    target = Path(ROOT, os.environ.get("CARGO_TARGET_DIR", "target"), "sdist")
    quickly = "--config-settings", "maturin.build-args=--profile dev"
    build = "-m", "pip", "wheel", "--no-deps", *quickly, "--wheel-dir", tmp_path, tmp_path / top
    run(sys.executable, *build, env=os.environ | {"CARGO_TARGET_DIR": str(target)})
    (built,) = tmp_path.glob("gpud-*.whl")
    assert installed_files(built) == installed_files(wheel(OWN))
