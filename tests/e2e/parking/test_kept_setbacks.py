"""A kept learner that comes back older than its clients know is never passed off as current."""

import os
import threading
import time
from pathlib import Path

import gpud
import pytest
from administration import configure
from disks import kept_folder, kill_everything, reboot
from gpud._client.parking import Parking
from kept import keep, learner, names, park, restart
from support import PATIENCE, cli, eventually, script, status, wait_for_exit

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
def test_a_learner_that_recovers_comes_back_at_its_last_snapshot(serve):
    daemon = serve()
    net = gpud.learner(list, name="net", keep=True, recover=0)
    net.append("recovered")
    eventually(lambda: (info := gpud.info(net)).disk.time == info.recovery.snapshot_time)
    reboot(daemon)
    with pytest.raises(gpud.WorkerDied, match="it was running when"):
        net[0]
    assert gpud.park(net) and net[0] == "recovered"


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
