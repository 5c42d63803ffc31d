"""Builds the guest's two disks: Debian, which is cached, and the gpud under test."""

import compileall
import hashlib
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

import cloudpickle
import gpud
from support import GPUD

HERE = Path(__file__).parent
#: The cloud kernel has NVMe and ext4 built in, so it needs no initrd and no module.
PACKAGES = "systemd,systemd-sysv,udev,dbus,dbus-user-session,libpam-systemd,python3,linux-image-cloud-amd64"  # noqa: E501
SETUP = """
set -e
useradd --create-home --shell /bin/bash --uid 1000 alice
useradd --create-home --shell /bin/bash --uid 1001 bob
echo guest > /etc/hostname
systemd-machine-id-setup
cat > /etc/systemd/system/agent.service <<END
[Unit]
After=systemd-logind.service systemd-user-sessions.service
[Service]
ExecStartPre=mount /dev/nvme0n2 /opt
ExecStart=python3 -IS /opt/agent.py
[Install]
WantedBy=multi-user.target
END
systemctl enable agent
systemctl mask systemd-udevd systemd-udev-trigger systemd-udevd-control.socket \
    systemd-udevd-kernel.socket getty.target timers.target e2scrub_reap ldconfig
rm -rf /lib/modules /var/cache/apt /var/lib/apt/lists /usr/share/doc /usr/share/locale
"""


def run(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def suite():
    """The guest runs a binary that was built here, so its C library must be no older."""
    host = platform.freedesktop_os_release()
    return host.get("VERSION_CODENAME", "sid") if host["ID"] == "debian" else "stable"


def mirror():
    """That of this machine's apt, or none for debootstrap's own."""
    if not shutil.which("apt-get"):
        return []
    ours = ["Label: Debian", f"Codename: {suite()}"]
    return run("apt-get", "indextargets", "--format", "$(REPO_URI)", *ours).split()[:1]


def make_disk(folder, disk, size):
    run("mkfs.ext4", "-q", "-d", folder, disk, size)


def debian():
    """The folder with `kernel` and `disk`."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gpud-vm")
    built = cache / f"{suite()}-{hashlib.sha256((PACKAGES + SETUP).encode()).hexdigest()[:12]}"
    if not built.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            root, result = Path(scratch, "root"), Path(scratch, "result")
            # debootstrap's mounts end with this namespace, even if it is interrupted.
            bootstrap = ["unshare", "--mount", "debootstrap", "--variant=minbase"]
            run(*bootstrap, f"--include={PACKAGES}", suite(), root, *mirror())
            run("chroot", root, "sh", "-c", SETUP)
            result.mkdir()
            shutil.copy(next(root.glob("boot/vmlinuz-*")), result / "kernel")
            make_disk(root, result / "disk", "2G")
            result.rename(built)
    return built


def payload(folder, released):
    """The guest's /opt. `new` and `old` are installations, as pip would leave them."""
    opt = folder / "opt"
    releases = {"new": (Path(GPUD), Path(gpud.__file__).parent)}
    if released:
        releases["old"] = released / "gpud", released / "python/gpud"
    for name, (binary, package) in releases.items():
        for each in (package, Path(cloudpickle.__file__).parent):
            shutil.copytree(each, opt / name / "site" / each.name)
        shutil.copy(HERE / "guest_work.py", opt / name / "site")
        (opt / name / "bin").mkdir()
        shutil.copy(binary, opt / name / "bin/gpud")
    shutil.copy(HERE / "agent.py", opt)
    compileall.compile_dir(opt, ddir="/opt", quiet=1, force=True)
    run("chmod", "-R", "a+rX,go-w", opt)
    make_disk(opt, folder / "payload", "512M")
    shutil.rmtree(opt)
    return folder / "payload"
