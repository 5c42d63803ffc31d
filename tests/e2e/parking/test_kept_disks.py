"""What is kept survives a disk that is full, hung or damaged, and stays its owner's alone."""

import os
from pathlib import Path

import gpud
import pytest
import users
from administration import NOBODY, configure, needs_root, reload
from disks import filled, frozen, kept_folder, kill_everything, reboot, small_disk
from kept import first_item, get, has_record, keep, learner, names, park, put, shut_down
from support import cli, eventually, finish, status

MIB = 1 << 20


@pytest.fixture
def disk(folder, monkeypatch):
    with small_disk(folder / "disk", 16) as disk:
        monkeypatch.setenv("XDG_STATE_HOME", str(disk))
        yield disk


def test_a_damaged_or_newer_file_is_reported_and_never_deleted(serve, folder):
    daemon = serve()
    keep("net", bytes(MIB))
    park("net")
    flipped, cut, garbled, newer, whole = (put(folder, b"%d" % n * 100) for n in range(5))
    place, net = kept_folder(), learner("net")["id"]
    kill_everything(daemon)
    edits = {
        f"{net}.a": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        f"{flipped}.a": lambda data: b"x" + data[1:],
        f"{cut}.a": lambda data: data[:50],
        f"{garbled}.current": lambda data: data.replace(b"upload", b"uplaod"),
        f"{newer}.current": lambda data: data.replace(b"gpud-kept 1", b"gpud-kept 2"),
    }
    for name, edit in edits.items():
        (place / name).chmod(0o600)
        (place / name).write_bytes(edit((place / name).read_bytes()))
    leftovers = [place / f"{whole}.b", place / "h-0000000000.a", place / f"{whole}.draft"]
    for path in [*leftovers, place / "notes.a"]:
        path.touch()

    daemon.start()
    shown = cli("status").stdout
    assert f"{cut}.a: it has 50 bytes of 100" in shown
    assert f"{garbled}.current: it is damaged" in shown
    assert f"{newer}.current: its format is 2, and this release reads 1" in shown
    assert "checksum is wrong" in cli("get", flipped, "-o", "-", check=False).stderr
    with pytest.raises(gpud.DaemonError, match=f"{net}.a is damaged"):
        gpud.attach("net")[0]
    assert learner("net")["state"] == "parked" and get(folder, whole) == b"4" * 100
    assert not any(map(Path.exists, leftovers))
    daemon.stop()
    assert {each.stem for each in place.iterdir()} == {cut, garbled, newer, "lock", "notes"}
    assert len(list(place.glob("h-*"))) == 6


def test_a_quota_of_disk_is_a_clear_error_and_frees_that_of_memory(serve, folder):
    # A snapshot also has a few MiB for the test modules that pytest has imported.
    rules = '[quota]\nhandle_bytes = "42M"\ndisk_bytes = "{}"'
    daemon = serve("--config", configure(folder, rules.format("36M")))
    first, second = keep("first", bytes(24 * MIB)), keep("second", bytes(24 * MIB))
    # Its old file does not count against its new one.
    for _ in range(2):
        len(first)
        park("first")
    gpud.share(bytes(30 * MIB)).release()

    (folder / "big").write_bytes(bytes(18 * MIB))
    assert "cannot keep the upload: it needs" in cli("put", folder / "big", check=False).stderr
    with pytest.raises(gpud.DaemonError, match=r"a reboot would lose it: .* quota of 36") as error:
        gpud.park(second)
    assert error.value.reason == "storage full" and status()["handles"] == []
    assert "not on disk yet" in (shown := cli("status").stdout) and "a reboot would lose" in shown
    with pytest.raises(gpud.Error, match="your quota is"):
        gpud.share(bytes(30 * MIB))

    configure(folder, rules.format("unlimited"))
    reload(daemon)
    eventually(lambda: learner("second")["disk"]["saved"])
    assert len(second[0]) == 24 * MIB


@pytest.mark.slow
def test_a_full_disk_loses_nothing_and_passes_off_no_older_state(disk, serve):
    daemon = serve()
    net = keep("net", "old")
    keep("waits", "in memory")
    park("net")
    with filled(disk):
        assert "a reboot would lose it" in cli("park", "waits", check=False).stderr
    eventually(lambda: learner("waits")["disk"]["saved"])
    with filled(disk):
        net[0] = "new"
        assert "a reboot would lose it" in cli("park", "net", check=False).stderr
        assert net[0] == "new"
        reboot(daemon)
        assert "has lost all since then" in learner("net")["setback"]
        with pytest.raises(gpud.DaemonError, match="has lost all since then"):
            gpud.attach("net")[0]
        assert (first_item("net"), first_item("waits")) == ("old", "in memory")


@pytest.mark.slow
def test_a_learner_whose_disk_takes_no_change_does_not_run_and_can_be_fetched(serve):
    serve()
    net = keep("net", "rescued")
    park("net")
    # No rename can replace a directory with a file.
    (obstacle := kept_folder() / f"{learner('net')['id']}.behind").mkdir()
    with pytest.raises(gpud.NotAdmitted, match="its disk cannot note that it runs again"):
        net[0]
    assert gpud.fetch(net) == ["rescued"]
    obstacle.rmdir()
    assert net[0] == "rescued"


@pytest.mark.slow
def test_a_hung_disk_holds_up_no_destroy_and_nothing_destroyed_comes_back(disk, serve):
    daemon = serve()
    keep("destroyed")
    keep("slow", "written late")
    park("destroyed")
    place = kept_folder()
    with frozen(disk):
        assert "not on disk yet" in cli("park", "slow").stdout
        cli("destroy", "destroyed")
        assert names() == ["slow"] and any(place.glob("*.current"))
        # Its threads cannot end before the disk answers, but they do nothing more.
        daemon.process.kill()
    daemon.process.wait()
    daemon.start()
    assert names() == ["slow"]
    eventually(lambda: learner("slow")["disk"]["saved"])
    eventually(lambda: {each.stem for each in place.iterdir()} == {"lock", learner("slow")["id"]})


@needs_root
@pytest.mark.slow
def test_root_trusts_no_folder_or_record_that_a_user_can_write(serve, folder, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "state"))
    daemon = serve()
    mine, theirs = put(folder, b"root's"), put(folder, b"planted")
    place = kept_folder()
    kill_everything(daemon)
    os.chown(place / f"{theirs}.current", NOBODY, NOBODY)
    os.chown(folder / "state", NOBODY, NOBODY)
    daemon.start()
    assert status()["handles"] == [] and "root does not trust it" in cli("status").stdout
    cli("put", folder / "upload")
    assert "a reboot would lose" in cli("status").stdout

    # It needs no restart.
    os.chown(folder / "state", 0, 0)
    eventually(lambda: [each["disk"]["saved"] for each in status()["handles"]] == [True, True])
    assert get(folder, mine) == b"root's"
    assert "only the daemon's user can write" in cli("status").stdout


@needs_root
@pytest.mark.slow
def test_a_system_daemon_keeps_each_users_own_and_private(serve, folder, monkeypatch):
    folder.chmod(0o755)
    (site := folder / "site").mkdir()
    python = users.install(site)
    monkeypatch.setenv("CUDA_SIM", "")
    alice, bob = (users.User(uid, [], site, python, folder) for uid in (61001, 61002))
    daemon = serve("--system", "--no-cgroup", "--config", "/dev/null")
    source = """
        gpud.park(gpud.learner(list, [os.getuid()], name="net", keep=True))
        gpud.learner(list, name="running", keep=True)
    """
    finish(alice.script(source))
    eventually(lambda: learner("net")["disk"]["saved"] and has_record("running"))
    assert {each.stat().st_uid for each in kept_folder().iterdir()} == {0}
    reboot(daemon)
    source = 'print(gpud.apply(gpud.attach("net"), lambda items: (items, os.getuid())))'
    assert finish(alice.script(source)) == "([61001], 61001)\n"
    assert "it was running" in alice.cli("status") and "it was running" not in bob.cli("status")
    bob.cli("destroy", status()["lost"][0]["id"], succeeds=False)


@needs_root
@pytest.mark.slow
def test_a_user_of_a_system_daemon_leaves_half_the_room_until_a_shutdown(disk, serve, folder):
    daemon = serve("--system", "--no-cgroup", "--config", configure(folder, ""))
    put(folder, bytes(4 * MIB))
    assert "half of the disk's room" in cli("put", folder / "upload", check=False).stderr
    keep("net", "saved", bytes(3 * MIB))
    assert "half of the disk's room" in cli("park", "net", check=False).stderr
    shut_down(daemon)
    configure(folder, '[quota]\ndisk_bytes = "unlimited"')
    daemon.start()
    assert first_item("net") == "saved"
    put(folder, bytes(MIB))
