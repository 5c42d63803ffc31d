"""A reload of systemd can cut containers off their GPUs, so the system's installer avoids it.

A real `systemd --user` of root's plays the system's, in namespaces with their own /etc and /run.
"""

import json
import os
import pty

import pytest
from administration import UserManager, needs_root
from support import PATIENCE

pytestmark = needs_root

SERVICE = "/etc/systemd/system/gpud-supervisor.service"
RECORD = "/usr/local/libexec/gpud-supervisor/installed.json"

BOOT = """
set -e
mount -t cgroup2 none /sys/fs/cgroup
for place in /run /usr/local /var/lib; do mount -t tmpfs -o mode=755 none $place; done
mkdir -p /run/systemd/system "$XDG_RUNTIME_DIR" /run/etc/systemd/system
cp -L /etc/passwd /etc/group /run/etc
mount --bind /run/etc /etc
cp "$4" /run/gpud
cp /usr/bin/systemctl /run/systemctl
printf '#!/bin/sh\\necho "$*" >> /run/calls\\nexec /run/systemctl --user "$@"\\n' > /run/wrapper
chmod +x /run/wrapper
mount --bind /run/wrapper /usr/bin/systemctl
SYSTEMD_UNIT_PATH=/etc/systemd/system: "$5" --user
"""
CONTAINER = "mount -t tmpfs none /dev && touch /dev/$0 && echo up && exec sleep infinity"


class Host(UserManager):
    uid, boot = 0, BOOT

    def gpud(self, *words, **options):
        return self.run("/run/gpud", *words, **options)

    def reloads(self):
        return self.path("/run/calls").read_text().count("daemon-reload")

    def start_container(self, device):
        """It ends with the host."""
        container = self.start("unshare", "--mount", "sh", "-c", CONTAINER, device)
        assert container.stdout.readline() == "up\n"

    def install_older_unit(self):
        self.gpud("install")
        record = json.loads(self.path(RECORD).read_text())
        older = self.path(SERVICE).read_text().replace("GPU supervisor", "of old")
        record["texts"]["gpud-supervisor.service"] = older
        self.path(SERVICE).write_text(older)
        self.path(RECORD).write_text(json.dumps(record))
        self.run("/run/systemctl", "--user", "daemon-reload")
        assert self.show("Description") == "gpud of old"

    def install_at_terminal(self, answer):
        ours, theirs = pty.openpty()
        with open(ours, "r+b", buffering=0) as terminal:
            process = self.start("/run/gpud", "install", stdin=theirs, stderr=theirs)
            os.close(theirs)
            shown = b""
            while b"[y/N]" not in shown:
                shown += terminal.read(4096)
            terminal.write(answer)
            process.communicate(timeout=PATIENCE)
        return process.returncode


@pytest.fixture
def host(folder):
    with Host(folder).running() as host:
        yield host


def test_unchanged_units_need_no_reload(host):
    host.start_container("nvidiactl")
    pids = set()
    for _ in range(2):
        assert "is serving on /run/gpud-supervisor/gpud.sock" in host.gpud("install")
        pids.add(host.show("MainPID"))
    assert len(pids - {"0"}) == 2
    host.gpud("uninstall")
    assert (host.show("ActiveState"), host.path(SERVICE).exists()) == ("inactive", False)
    assert host.reloads() == 0


def test_a_changed_unit_is_reloaded_when_no_container_has_a_gpu(host):
    host.install_older_unit()
    host.start_container("null")
    host.gpud("install")
    assert (host.reloads(), host.show("Description")) == (1, "gpud GPU supervisor")


@pytest.mark.parametrize("consent", ["flag", "terminal"])
def test_a_reload_beside_a_container_with_a_gpu_needs_consent(host, consent):
    host.install_older_unit()
    host.start_container("nvidiactl")
    before = host.path(SERVICE).read_text(), host.show("MainPID")
    if consent == "flag":
        refusal = host.gpud("install", succeeds=False)
        assert "off their GPUs" in refusal and "(pid " in refusal and "--allow-reload" in refusal
    else:
        assert host.install_at_terminal(b"\n") == 1
    assert (host.path(SERVICE).read_text(), host.show("MainPID")) == before
    assert host.reloads() == 0

    if consent == "flag":
        host.gpud("install", "--allow-reload")
    else:
        assert host.install_at_terminal(b"y\n") == 0
    assert (host.reloads(), host.show("Description")) == (1, "gpud GPU supervisor")
