"""Makes a root folder with the oldest supported glibc and Python, from conda-forge's packages."""

import os
import platform
import subprocess

GLIBC, PYTHON = "2.28", "3.10"
SYSROOTS = {"x86_64": "sysroot_linux-64", "aarch64": "sysroot_linux-aarch64"}
#: The mounts end with their namespace.
ENTER = """
set -e
mount --rbind /proc "$0/proc"
mount --rbind /dev "$0/dev"
exec "$(PATH=$PATH:/usr/sbin command -v chroot)" "$0" "$@"
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def sysroot(prefix, arch, *packages):
    """Installs glibc for a processor, and these packages for this one. Returns glibc's root."""
    create = "micromamba", "create", "--yes", "--override-channels", "--channel", "conda-forge"
    run(*create, "--prefix", prefix, f"{SYSROOTS[arch]}={GLIBC}", *packages)
    return prefix / f"{arch}-conda-linux-gnu/sysroot"


class Userland:
    """It has glibc, Python and pip, and no shell, compiler or Rust."""

    def __init__(self, root):
        self.root = root
        # Python's files name its prefix, so that has the same path inside as outside.
        self._prefix = root.with_name("python")
        glibc = sysroot(self._prefix, platform.machine(), f"python={PYTHON}", "pip")
        (inside := root / self._prefix.relative_to("/")).parent.mkdir(parents=True)
        self._prefix.rename(inside)
        for name in "proc", "dev", "tmp", "work":
            (root / name).mkdir(exist_ok=True)
        for name in "lib", "lib64":
            (root / name).symlink_to(glibc / "lib64")

    def run(self, program, *arguments):
        """Runs a program of Python's `bin` folder."""
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        env = {"PATH": os.defpath, "HOME": "/work", "GPUD_SOCKET": "/work/s"}
        enter = "unshare", *as_root, "--mount", "sh", "-c", ENTER, self.root
        return run(*enter, self._prefix / "bin" / program, *arguments, env=env)
