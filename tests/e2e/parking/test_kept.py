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
from disks import kept_folder, kill_everything, reboot, signal_all
from kept import (
    first_item,
    get,
    has_record,
    keep,
    learner,
    losses,
    memfd_bytes,
    names,
    park,
    put,
    restart,
    shut_down,
)
from support import ROOT, Daemon, cli, eventually, status, wait_for_exit

MIB = 1 << 20


def test_what_was_saved_comes_back_and_what_was_not_is_listed(serve, folder, monkeypatch):
    monkeypatch.setenv("TOKEN", "secret")
    daemon = serve()
    keep("parked", "a week", bytes(32 * MIB))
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
    # A snapshot that is not kept stays, and has the code of every test module that was collected.
    eventually(lambda: memfd_bytes(daemon) < 24 * MIB)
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
    with pytest.raises(gpud.DaemonError, match=r"parking would lose .*thread"):
        gpud.attach("threaded")[0]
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
