"""Kept learners and handles are on the disk, and come back when every process has been killed."""

import json
import mmap
import os
import shutil
import signal
import stat
import tempfile
import threading
import time
from pathlib import Path

import gpud
import psutil
import pytest
import users
from administration import NOBODY, configure, needs_root, reload
from disks import filled, frozen, kept_folder, kill_everything, reboot, signal_all, small_disk
from gpud._client.parking import Parking
from support import PATIENCE, ROOT, Daemon, cli, eventually, finish, script, status, wait_for_exit

MIB = 1 << 20


def keep(name, *items):
    return gpud.learner(list, items, name=name, keep=True, device="cpu")


def learner(name):
    (found,) = [each for each in status()["learners"] if each["name"] == name]
    return found


def park(name):
    """Returns once the disk has it."""
    cli("park", name)
    eventually(lambda: learner(name)["disk"]["saved"])


def put(folder, data):
    (folder / "upload").write_bytes(data)
    handle = cli("put", folder / "upload").stdout.strip()
    eventually(lambda: all(each["disk"]["saved"] for each in status()["handles"]))
    return handle


def get(folder, handle):
    cli("get", handle, "-o", folder / "download")
    return (folder / "download").read_bytes()


def first_item(name):
    """As a new process sees it."""
    return script(f"print(gpud.attach({name!r})[0])").strip()


def names():
    return sorted(each["name"] for each in status()["learners"])


def losses():
    return {each["name"] or each["id"]: each["cause"] for each in status()["lost"]}


def has_record(name):
    return any(kept_folder().glob(f"{learner(name)['id']}.[cb][ue]*"))


def restart(daemon):
    daemon.process.terminate()
    daemon.process.wait()
    daemon.start()


def shut_down(daemon, *others):
    others += tuple(daemon.descendants())
    daemon.process.send_signal(signal.SIGPWR)
    assert daemon.process.wait(PATIENCE) == 0
    signal_all(others, signal.SIGKILL)
    wait_for_exit(*(each.pid for each in others))


def memfd_bytes(daemon):
    """What the daemon and its holder have in memfds."""
    sizes = {}
    for process in [psutil.Process(daemon.pid), *daemon.holders()]:
        for link in Path(f"/proc/{process.pid}/fd").iterdir():
            try:
                if os.readlink(link).startswith("/memfd:"):
                    sizes[link.stat().st_ino] = link.stat().st_size
            except FileNotFoundError:
                continue
    return sum(sizes.values())


def test_what_was_saved_comes_back_and_what_was_not_is_listed(serve, folder, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    daemon = serve()
    keep("parked", "a week", bytes(8 * MIB))
    keep("destroyed", 1)
    keep("running", 2)
    resumed = keep("resumed", "Monday")
    for name in ("parked", "destroyed", "resumed"):
        park(name)
    resumed[0] = "Friday"
    handle, released = put(folder, b"data"), put(folder, b"other")
    cli("rm", released)
    cli("destroy", "destroyed")
    unkept = gpud.learner(list, name="unkept")
    gpud.park(unkept)

    assert "parked: parked" in (shown := cli("status").stdout) and " of disk; " in shown
    eventually(lambda: memfd_bytes(daemon) < 4 * MIB)
    assert not learner("resumed")["disk"]["saved"] and learner("unkept")["disk"] is None
    files = [kept_folder(), *kept_folder().iterdir()]
    assert [each for each in files if stat.S_IMODE(each.stat().st_mode) & 0o077] == []
    before = learner("parked")

    # Twice, since neither a loss nor a setback may be forgotten before it is seen.
    reboot(daemon)
    reboot(daemon)
    assert names() == ["parked", "resumed"] and learner("parked")["id"] == before["id"]
    assert [each["id"] for each in status()["handles"]] == [handle]
    assert get(folder, handle) == b"data"
    assert first_item("parked") == "a week"

    assert "it was running when" in losses()["running"] and len(losses()) == 1
    assert "ended: running" in cli("status").stdout and "running has ended" in repr(gpud.status())
    with pytest.raises(gpud.NoSuchLearner, match="has ended: it was running when"):
        gpud.attach("running")
    cli("destroy", "running")

    with pytest.raises(gpud.DaemonError, match="has lost all since then: it was running") as told:
        gpud.attach("resumed")[0]
    assert told.value.reason == "set back"
    assert first_item("resumed") == "Monday"

    park("parked")
    park("resumed")
    reboot(daemon)
    assert losses() == {} and first_item("resumed") == "Monday"
    place = kept_folder()
    daemon.stop()
    assert not place.exists()


@pytest.mark.slow
def test_a_learner_that_recovers_comes_back_at_its_last_snapshot(serve):
    daemon = serve()
    net = gpud.learner(list, name="net", keep=True, recover=0)
    net.append("recovered")
    eventually(lambda: (info := gpud.info(net)).disk.time == info.recovery.snapshot_time)
    reboot(daemon)
    with pytest.raises(gpud.WorkerDied, match="it was running when"):
        net[0]
    assert gpud.park(net) and net[0] == "recovered"


SETBACK = """
    import contextlib

    def read(items):
        return RATE, TABLE, list(items)

    def hear(use):
        try:
            print(use(), flush=True)
        except gpud.Error as error:
            print(type(error).__name__, "gpud.attach" in error.hint, flush=True)

    RATE, TABLE = 1, [1]
    net = gpud.learner(list, name="net", keep=True, recover={recover})
    gpud.apply(net, lambda items: items.append(read))
    gpud.park(net)
    while not gpud.info(net).disk.saved:
        pass
    {pause}
    RATE, TABLE[0] = 2, 2
    use = lambda: gpud.apply(net, lambda items: items[0]([]))
    use()
    if {recover}:
        with contextlib.suppress(gpud.DaemonError):
            gpud.park(net)
        use()
    {pause}
    hear(use), hear(use), hear(use)
    net = gpud.attach("net")
    hear(use)
"""


@pytest.mark.slow
@pytest.mark.parametrize("recover", [None, "1h"])
def test_a_client_that_is_ahead_of_the_disk_is_refused_until_it_attaches_again(
    serve, folder, fifo, background, recover
):
    daemon = serve()
    pause = f"open({str(fifo)!r}).read(), open({str(fifo)!r} + '2').read()"
    os.mkfifo(go_on := Path(f"{fifo}2"))
    client = background(script, SETBACK.format(recover=repr(recover), pause=pause))
    fifo.write_text("")
    # The disk notes that it runs again, and can take no newer snapshot.
    place, id = kept_folder(), learner("net")["id"]
    (place / f"{id}.{'b' if (place / f'{id}.a').exists() else 'a'}").mkdir()
    go_on.write_text("")
    fifo.write_text("")
    reboot(daemon)
    go_on.write_text("")
    first = "WorkerDied False" if recover else "DaemonError True"
    refused = "DaemonError True"
    assert client.result(PATIENCE).splitlines() == [first, refused, refused, "(2, [2], [])"]


@pytest.mark.slow
@pytest.mark.parametrize("is_in_snapshot", [False, True])
def test_a_second_client_hears_of_a_setback_and_its_call_is_not_sent_again(
    serve, folder, fifo, background, monkeypatch, is_in_snapshot
):
    def once(_):
        with open(folder / "runs", "a") as runs:
            runs.write("ran\n")
        if (folder / "runs").read_text() == "ran\n":
            fifo.write_text("begun")
            time.sleep(1000)

    daemon = serve()
    script('gpud.learner(list, ["saved"], name="net", keep=True)')
    if is_in_snapshot:
        gpud.attach("net")
    park("net")
    net, is_told = gpud.attach("net"), threading.Event()
    # This client is slow to notice, so another is told first, and parks the learner again.
    wake = Parking.wake
    len(net)
    monkeypatch.setattr(Parking, "wake", lambda *args: (is_told.wait(PATIENCE), wake(*args))[1])
    call = background(gpud.apply, net, once)
    fifo.read_text()
    reboot(daemon)
    script("""
        try:
            gpud.attach("net")[0]
        except gpud.DaemonError:
            gpud.park(net := gpud.attach("net")), len(net), gpud.park(net)
    """)
    is_told.set()
    with pytest.raises(gpud.DaemonError, match="has gone back to an earlier snapshot") as told:
        call.result(PATIENCE)
    assert told.value.reason == "set back" and (folder / "runs").read_text() == "ran\n"
    assert gpud.attach("net")[0] == "saved"


def test_a_learner_comes_back_without_the_files_that_a_reboot_removes(serve):
    def make(place):
        (place / "table").write_bytes(b"t" * 17 * MIB)
        with open(place / "table", "rb") as table:
            mapped = mmap.mmap(table.fileno(), 0, access=mmap.ACCESS_READ)
        log, buffer = open(place / "log", "a"), open(place / "buffer", "w+b", 0)  # noqa: SIM115
        log.write("one\n"), log.flush(), buffer.write(b"state")
        return [mapped, log, buffer]

    def inspect(own):
        own[1].write("two\n"), own[1].flush(), own[2].seek(0)
        return own[0][-2:], own[2].read()

    daemon = serve()
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        net = gpud.learner(make, place := Path(name), name="net", keep=True)
        gpud.park(net)
        eventually(lambda: gpud.info(net).disk.saved)
        assert repr(gpud.park(net)).endswith("MiB of disk")
        kill_everything(daemon)
        (place / "table").unlink(), (place / "log").unlink()
        (place / "buffer").write_bytes(b"other")
        daemon.start()
        with pytest.raises(gpud.DaemonError, match=r"buffer open, .* move it aside"):
            gpud.apply(gpud.attach("net"), inspect)
        (place / "buffer").unlink()
        assert gpud.apply(gpud.attach("net"), inspect) == (b"tt", b"state")
        assert (place / "log").read_text() == "one\ntwo\n"


@pytest.mark.slow
def test_a_folder_that_a_restarted_daemon_cannot_open_brings_back_nothing_outdated(serve):
    daemon = serve()
    net = keep("net", "old")
    keep("destroyed")
    park("net"), park("destroyed")
    (lock := kept_folder() / "lock").unlink()
    lock.mkdir()
    restart(daemon)
    with pytest.raises(gpud.NotAdmitted, match="its disk cannot note that it runs again"):
        net[0] = "new"
    assert gpud.fetch(net) == ["old"]
    cli("destroy", "destroyed")
    lock.rmdir()
    eventually(lambda: status()["disk_warnings"] == [])
    assert names() == ["net"] and net[0] == "old"


@pytest.mark.slow
def test_files_from_before_the_disk_was_turned_off_are_not_passed_off_as_current(serve, folder):
    daemon = serve("--config", configure(folder, ""))
    net = keep("net", "old")
    park("net")
    place, (holder,) = kept_folder(), daemon.holders()
    configure(folder, "[disk]\nenabled = false")
    restart(daemon)
    assert f"{place} has files that are no longer kept up to date" in cli("status").stdout
    net[0] = "new"
    configure(folder, "")
    kill_everything(daemon)
    holder.kill()
    wait_for_exit(holder.pid)
    daemon.start()
    assert "has lost all since then" in learner("net")["setback"]


@pytest.mark.slow
def test_uses_of_a_handle_that_come_together_after_a_reboot_read_it_once(serve, folder, background):
    daemon = serve()
    handle = put(folder, bytes(size := 32 * MIB))
    reboot(daemon)
    get_it = ["get", handle, "-o", "/dev/null"]
    written = (process := psutil.Process(daemon.pid)).io_counters().write_chars
    for use in [background(cli, *get_it) for _ in range(4)]:
        use.result()
    # This counts what is written to a memfd, and not what is sent to a socket.
    assert process.io_counters().write_chars - written < 1.5 * size


@pytest.mark.slow
def test_files_that_were_cleaned_away_are_written_again_for_a_shutdown(serve, folder):
    daemon = serve()
    keep("net", "a week")
    park("net")
    handle = put(folder, b"data")
    shutil.rmtree(kept_folder())
    shut_down(daemon)
    daemon.start()
    assert (first_item("net"), get(folder, handle)) == ("a week", b"data")


@pytest.mark.slow
@pytest.mark.parametrize("is_submitted", [False, True])
def test_a_call_that_is_cut_off_by_a_setback_says_so(serve, fifo, background, is_submitted):
    daemon = serve()
    net = keep("net", "saved")
    park("net")
    start = gpud.submit if is_submitted else background
    call = start(gpud.apply, net, lambda _: (fifo.write_text("begun"), time.sleep(1000)))
    fifo.read_text()
    reboot(daemon)
    with pytest.raises(gpud.Error, match="has lost all since then"):
        call.result(PATIENCE)


def test_a_shutdown_parks_the_idle_and_a_restart_does_not(serve, fifo, background):
    def start_thread(_):
        threading.Thread(target=time.sleep, args=[1000], daemon=True).start()

    def hang(_):
        fifo.write_text("begun")
        time.sleep(1000)

    daemon = serve()
    keep("idle", "kept")
    gpud.apply(keep("threaded", "kept too"), start_thread)
    background(gpud.apply, keep("busy"), hang)
    fifo.read_text()
    gpud.submit(gpud.apply, keep("submitted", "cancelled"), hang)
    fifo.read_text()
    workers = psutil.Process(daemon.pid).children(recursive=True)
    restart(daemon)
    assert [each["state"] for each in status()["learners"]] == ["ready"] * 2 + ["busy"] * 2

    shut_down(daemon, *workers)
    daemon.start()
    assert "with loss allowed" in learner("threaded")["parking"]["message"]
    assert "which cancelled" in learner("submitted")["parking"]["message"]
    assert first_item("submitted") == "cancelled"
    assert (first_item("idle"), first_item("threaded")) == ("kept", "kept too")
    assert losses() == {
        "busy": "it could not be parked when the machine shut down: it was in a call"
    }
    keep("busy")
    assert losses() == {}


def test_a_daemon_on_demand_finds_its_own_after_its_socket_is_wiped(on_demand, folder, monkeypatch):
    keep("net", "mine")
    park("net")
    other = Daemon(folder / "other")
    assert json.loads(cli("status", "--json", "--socket", other.socket).stdout)["learners"] == []
    other.stop()

    daemon = psutil.Process(status()["daemon"]["pid"])
    signal_all(victims := [daemon, *daemon.children(recursive=True)], signal.SIGKILL)
    wait_for_exit(*(each.pid for each in victims))
    shutil.rmtree(on_demand.parent)
    assert "would destroy kept learners" in cli("stop", check=False).stderr
    assert first_item("net") == "mine"

    # The next daemon goes on with this folder, whatever its own environment says.
    place, pid = kept_folder(), status()["daemon"]["pid"]
    os.kill(pid, signal.SIGTERM)
    wait_for_exit(pid)
    monkeypatch.setenv("XDG_STATE_HOME", str(folder / "elsewhere"))
    assert kept_folder() == place and "move the files to" in cli("status").stdout
    park("net")
    os.kill(pid := status()["daemon"]["pid"], signal.SIGTERM)
    wait_for_exit(pid)
    moved = folder / "elsewhere/gpud-supervisor/kept" / place.parent.name / place.name
    moved.parent.mkdir(parents=True)
    shutil.move(place, moved)
    assert kept_folder() == moved and "move the files" not in cli("status").stdout
    assert first_item("net") == "mine"
    cli("stop", "--force")
    assert not moved.exists() and cli("stop").stdout == "no daemon is running\n"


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


def test_every_released_format_comes_back(serve, folder):
    daemon = serve()
    place = kept_folder()
    kill_everything(daemon)
    shutil.copytree(ROOT / "daemon/tests/kept/1", place)
    for path in place.iterdir():
        path.chmod(0o400)
    daemon.start()
    now = status()
    assert now["disk_warnings"] == []
    assert [(each["name"], each["state"]) for each in now["learners"]] == [("net", "parked")]
    assert [(each["label"], each["nbytes"]) for each in now["handles"]] == [("data.npz", 7)]
    assert losses() == {"running": "it was running when the machine went down"}


def test_what_was_kept_under_another_host_name_is_pointed_out_and_not_taken(serve, folder):
    daemon = serve()
    put(folder, b"theirs")
    place = kept_folder()
    kill_everything(daemon)
    (other := place.parent.with_name("other-host") / place.name).parent.mkdir(exist_ok=True)
    place.rename(other)
    daemon.start()
    assert status()["handles"] == [] and f"{other} has what was kept" in cli("status").stdout
    daemon.stop()
    assert any(other.glob("h-*.a"))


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


@pytest.fixture
def disk(folder, monkeypatch):
    with small_disk(folder / "disk", 16) as disk:
        monkeypatch.setenv("XDG_STATE_HOME", str(disk))
        yield disk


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
def test_a_killed_learner_leaves_no_file_unless_the_daemon_is_ended_with_it(serve):
    daemon = serve()
    for name in ("crashed", "shut down"):
        keep(name, "saved")
        park(name)
        first_item(name)
    place, crashed = kept_folder(), learner("crashed")
    os.kill(crashed["pid"], signal.SIGKILL)
    eventually(lambda: not any(place.glob(f"{crashed['id']}.*")))
    # As a shutdown does to a daemon that is no service: every process gets the signal.
    os.kill(learner("shut down")["pid"], signal.SIGTERM)
    eventually(lambda: names() == [])
    restart(daemon)
    assert names() == ["shut down"] and "has lost all since then" in learner("shut down")["setback"]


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


@pytest.mark.slow
def test_a_large_snapshot_that_is_not_kept_leaves_memory_and_no_file(serve):
    daemon = serve()
    large = gpud.learner(lambda: [os.urandom(40 * MIB)], name="large")
    checksum = gpud.apply(large, lambda items: sum(items[0][::4096]))
    gpud.park(large)
    assert memfd_bytes(daemon) > 40 * MIB
    eventually(lambda: memfd_bytes(daemon) < MIB)
    assert gpud.info(large).disk.offloaded and not gpud.info(large).disk.saved
    assert [each.name for each in kept_folder().iterdir()] == ["lock"]
    daemon.process.kill()
    daemon.process.wait()
    daemon.start()
    assert gpud.apply(large, lambda items: sum(items[0][::4096])) == checksum
    assert gpud.info(large).disk is None


@pytest.mark.slow
def test_a_worker_that_outlives_the_daemon_and_the_holder_is_listed_and_can_be_ended(serve):
    daemon = serve("--no-cgroup")
    net = keep("net", "alive")
    worker = gpud.info(net).pid
    eventually(lambda: has_record("net"))
    (holder,) = daemon.holders()
    daemon.process.send_signal(signal.SIGSTOP)
    holder.kill()
    daemon.process.kill()
    daemon.process.wait()
    wait_for_exit(holder.pid)
    daemon.start()
    assert "its worker ran on" in losses()["net"] and net[0] == "alive"
    cli("destroy", "net")
    wait_for_exit(worker)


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
