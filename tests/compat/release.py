"""Installs the last release in a throw-away environment, and upgrades it in place."""

import json
import os
import re
import shutil
import subprocess
import sysconfig
import textwrap
import venv
from pathlib import Path

import gpud
from support import GPUD, PATIENCE, ROOT, eventually, finish

COMMIT = re.search(r"(?m)^RELEASE := (\w+)", (ROOT / "Makefile").read_text())[1]
#: Where `make released` leaves that commit's package and binary.
BUILT = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "released" / COMMIT


def is_in_history():
    command = ["git", "cat-file", "-e", f"{COMMIT}^{{commit}}"]
    has_git = shutil.which("git") is not None
    return has_git and subprocess.run(command, cwd=ROOT, capture_output=True).returncode == 0


class Installation:
    """An environment with the release's gpud and this one's other libraries, and its daemon."""

    def __init__(self, folder, env=None):
        advice = "run `make released`, in a clone with the whole history"
        assert (BUILT / "gpud").exists(), f"there is no {BUILT}/gpud; {advice}"
        self.folder, self.socket, prefix = folder, folder / "s", folder / "venv"
        venv.create(prefix, symlinks=True)
        self.python, self.binary = prefix / "bin/python", prefix / "bin/gpud"
        (self._site,) = prefix.glob("lib/python*/site-packages")
        for each in Path(sysconfig.get_path("platlib")).iterdir():
            # An editable gpud would come in through a .pth file.
            if not each.name.startswith(("gpud", "__pycache__")) and each.suffix != ".pth":
                (self._site / each.name).symlink_to(each)
        self._install(BUILT / "python/gpud", BUILT / "gpud")
        self.env = {
            k: v for k, v in os.environ.items() if not k.startswith(("GPUD_", "PYTHONPATH"))
        }
        self.env |= {
            "GPUD_SOCKET": str(self.socket),
            "CUDA_VISIBLE_DEVICES": "",
            "GPUD_WARM": "off",
        }
        # Tests compare results bit for bit, and the rounding of CPU kernels can depend on threads.
        self.env |= {"OMP_NUM_THREADS": "1", **(env or {})}
        self._daemon, self._clients = None, []

    def _install(self, package, binary):
        shutil.copytree(package, self._site / "gpud", ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(binary, self.binary)

    def upgrade(self):
        """Replaces the files, as pip does. Running processes are left as they are."""
        shutil.rmtree(self._site / "gpud")
        self.binary.unlink()
        self._install(Path(gpud.__file__).parent, GPUD)

    def start_daemon(self):
        log = self.folder / "daemon.log"
        with log.open("w") as file:
            self._daemon = subprocess.Popen([self.binary, "serve"], env=self.env, stderr=file)
        eventually(lambda: "serving" in log.read_text() or self._daemon.poll() is not None)
        assert self._daemon.poll() is None, log.read_text()

    def end_daemon(self):
        """Leaves everything for the next one to adopt."""
        self._daemon.terminate()
        assert self._daemon.wait(PATIENCE) == 0

    def close(self):
        for client in self._clients:
            if client.poll() is None:
                client.kill()
                client.communicate()
        if self._daemon.poll() is not None:
            self.start_daemon()
        # The last release has no `stop --force`.
        self.cli("destroy", "--all")
        self.cli("stop")
        self._daemon.wait(PATIENCE)

    def cli(self, *args, check=True):
        options = {"env": self.env, "cwd": self.folder, "timeout": PATIENCE}
        command = [self.binary, *map(str, args)]
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert not check or done.returncode == 0, done.stdout + done.stderr
        return done

    def json(self, *args):
        return json.loads(self.cli(*args, "--json").stdout)

    def start_script(self, *sources, **env):
        """A client of its own, in which definitions belong to `__main__`."""
        code = "\n".join(["import gpud", *map(textwrap.dedent, sources)])
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = {"env": self.env | env, "cwd": self.folder, "text": True}
        self._clients.append(subprocess.Popen([self.python, "-u", "-c", code], **pipes, **options))
        return self._clients[-1]

    def script(self, *sources, **env):
        return finish(self.start_script(*sources, **env))
