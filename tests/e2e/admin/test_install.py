"""`gpud install` and `gpud uninstall`, always under --root. test_systemd.py has the live ones."""

import filecmp
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from administration import NOBODY, as_nobody, needs_root
from support import GPUD, ROOT, cli

BINARY = "usr/local/libexec/gpud-supervisor/gpud"
RECORD = "usr/local/libexec/gpud-supervisor/installed.json"
CONFIG = "etc/gpud-supervisor/config.toml"
SERVICE = "etc/systemd/system/gpud-supervisor.service"
SOCKET = "etc/systemd/system/gpud-supervisor.socket"


def files(root):
    found = [each for each in root.rglob("*") if each.is_symlink() or each.is_file()]
    return sorted(str(each.relative_to(root)) for each in found)


def put(path, text):
    path.parent.mkdir(0o755, parents=True, exist_ok=True)
    path.write_text(text)


@needs_root
def test_install_writes_what_root_owns_and_uninstall_removes_it(folder):
    cli("install", "--root", folder, umask=0o077)
    links = [
        "etc/systemd/system/multi-user.target.wants/gpud-supervisor.service",
        "etc/systemd/system/sockets.target.wants/gpud-supervisor.socket",
    ]
    assert files(folder) == sorted([BINARY, RECORD, CONFIG, SERVICE, SOCKET, *links])
    assert [os.readlink(folder / each) for each in links] == [f"/{SERVICE}", f"/{SOCKET}"]
    for path in (each for each in folder.rglob("*") if not each.is_symlink()):
        mode = 0o755 if path.is_dir() or path.name == "gpud" else 0o644
        assert (path.stat().st_uid, path.stat().st_mode & 0o7777) == (0, mode), path
    assert filecmp.cmp(folder / BINARY, GPUD, shallow=False)
    assert f"ExecStart=/{BINARY} serve --system\n" in (folder / SERVICE).read_text()
    cli("config", "check", "--system", folder / CONFIG)

    cli("uninstall", "--root", folder)
    assert files(folder) == []
    assert cli("uninstall", "--root", folder).stdout.startswith("nothing is installed")


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
@pytest.mark.parametrize("scope", ["system", "user"])
def test_the_units_pass_verification(folder, scope):
    """systemd insists that the program exists, so the units point at this one."""
    units = []
    for unit in (ROOT / "systemd" / scope).iterdir():
        text = unit.read_text().replace(f"/{BINARY}", GPUD)
        units.append(folder / unit.name)
        units[-1].write_text(text.replace("%h/.local/libexec/gpud-supervisor/gpud", GPUD))

    def verify():
        command = ["systemd-analyze", "verify", f"--{scope}", "--recursive-errors=no", *units]
        env = os.environ | {"XDG_RUNTIME_DIR": str(folder), "HOME": str(folder)}
        return subprocess.run(command, capture_output=True, text=True, env=env)

    done = verify()
    assert (len(units), done.returncode, done.stderr) == (2, 0, "")
    units[0].write_text(units[0].read_text().replace("Description", "Descripton"))
    assert verify().returncode != 0


@needs_root
def test_an_upgrade_replaces_only_what_is_unedited(folder):
    cli("install", "--root", folder)
    record = json.loads((folder / RECORD).read_text())
    for name in (SERVICE, CONFIG):
        record["texts"][Path(name).name] = "# an older release's\n"
        put(folder / name, "# an older release's\n")
    put(folder / RECORD, json.dumps(record))
    cli("install", "--root", folder)
    assert "ExecStart" in (folder / SERVICE).read_text()
    assert "[quota]" in (folder / CONFIG).read_text()

    put(folder / CONFIG, "[quota]\nlearners = 1\n")
    assert f"kept {folder / CONFIG}" in cli("install", "--root", folder).stdout
    put(folder / SERVICE, "# edited\n")
    assert "systemctl edit" in cli("install", "--root", folder, check=False).stderr
    cli("uninstall", "--root", folder)
    assert files(folder) == [CONFIG, SERVICE]
    assert (folder / CONFIG).read_text() == "[quota]\nlearners = 1\n"


@needs_root
@pytest.mark.parametrize("name", [BINARY, RECORD, SERVICE, SOCKET])
def test_a_strangers_file_is_neither_overwritten_nor_removed(folder, name):
    put(folder / name, "not gpud's")
    done = cli("install", "--root", folder, check=False)
    assert (done.returncode, str(folder / name) in done.stderr) == (1, True)
    cli("uninstall", "--root", folder, check=False)
    assert (files(folder), (folder / name).read_text()) == ([name], "not gpud's")


@needs_root
@pytest.mark.parametrize("name", ["usr/local", "etc/systemd", CONFIG])
@pytest.mark.parametrize("spoil", [lambda p: p.chmod(0o775), lambda p: os.chown(p, NOBODY, 0)])
def test_root_is_never_pointed_at_what_a_user_can_write(folder, name, spoil):
    put(folder / CONFIG, "")
    if name != CONFIG:
        (folder / name).mkdir(0o755, parents=True)
    spoil(folder / name)
    assert f": {folder / name} " in cli("install", "--root", folder, check=False).stderr
    assert files(folder) == [CONFIG]


@needs_root
def test_a_link_in_an_image_stays_in_the_image(folder):
    image, outside = folder / "image", folder / "outside"
    (image / "usr").mkdir(0o755, parents=True)
    outside.mkdir()
    (image / "usr/local").symlink_to(outside)
    cli("install", "--root", image)
    assert files(outside) == []
    assert Path(f"{image}{outside}/libexec/gpud-supervisor/gpud").is_file()


@needs_root
def test_a_user_installs_only_for_themselves(folder):
    os.chown(folder, NOBODY, NOBODY)
    assert "only root can install" in as_nobody("install", "--root", folder).stderr
    done = as_nobody("install", "--user", "--root", folder, env={"HOME": "/home/a b"})
    assert done.returncode == 0, done.stderr
    assert all(each.startswith("home/a b/.") for each in files(folder))
    assert "home/a b/.local/libexec/gpud-supervisor/gpud" in files(folder)
    refusal = as_nobody("install", "--user", env={"HOME": str(folder / "live")}).stderr
    assert "cannot reach systemd" in refusal
    assert not (folder / "live").exists()
    assert "that exists" in cli("install", "--root", folder / "typo", check=False).stderr
