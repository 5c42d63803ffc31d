"""Reservations, the queue, limits and quotas, on four simulated GPUs of 16 GiB."""

import os
import signal
import subprocess
import sys

import gpud
import pytest
from administration import configure, reload
from support import GPUD, cli, eventually, is_gone, start_script, status
from workloads import GIB, MIB, Box, fork_child, take_gpu, take_host


def gpu_of(learn):
    return gpud.info(learn).devices[0]


def queue():
    waiting = [each for each in status()["learners"] if each["wait"]]
    return [each["name"] for each in sorted(waiting, key=lambda each: each["wait"]["position"])]


def test_a_request_is_placed_by_reserved_and_measured_bytes(gpus):
    gpus.serve()
    stranger = take_gpu(12 * GIB, gpu=0)
    reserved = gpud.learner(Box, memory="75%", device="cuda:1")
    unreserved = gpud.learner(Box, device="cuda:2")
    unreserved.run(take_gpu, 12 * GIB)
    placed = gpud.learner(Box, memory="8 gb")
    assert gpu_of(placed) == "cuda:3"
    assert [each.reserved_bytes // GIB for each in gpud.status().devices] == [0, 12, 0, 8, 0]
    assert "0 B of 12.0 GiB" in cli("status").stdout

    with pytest.raises(gpud.NotAdmitted, match=r"no room within 0s.*other processes \(12.0 GiB\)"):
        gpud.learner(Box, memory="9G", device="cuda:0", queue_timeout=0)
    with pytest.raises(gpud.NotAdmitted, match="no room within 50ms"):
        gpud.isolated(print, exclusive=True, queue_timeout="50ms")()
    os.close(stranger)
    alone = gpud.learner(Box, exclusive=True)
    assert gpu_of(alone) == "cuda:0"
    with pytest.raises(gpud.NotAdmitted, match=r"\(exclusive\)"):
        gpud.learner(Box, device="cuda:0", queue_timeout=0)
    assert gpud.info(reserved).limit_bytes == 12 * GIB


def test_what_can_never_fit_is_refused_at_once_and_replaces_nothing(gpus):
    gpus.serve()
    learn = gpud.learner(Box, name="net")
    with pytest.raises(gpud.NotAdmitted, match=r"17.0 GiB can never fit: cuda:\d has 16.0 GiB"):
        gpud.learner(Box, name="net", memory="17G")
    for memory, why in [("8", "no unit"), ("7,5G", "comma"), (8, "cannot run in 8 B")]:
        with pytest.raises(gpud.InvalidRequest, match=why):
            gpud.learner(Box, name="net", memory=memory)
    refused = cli("run", "--queue-timeout", "30", "true", check=False)
    assert "could be seconds or minutes" in refused.stderr
    assert learn.echo(1) == 1


def test_a_large_request_is_not_starved_and_a_dead_waiter_is_dropped(gpus, watch, background):
    gpus.set("count", 2)
    gpus.serve()
    events = watch()
    small = [gpud.learner(Box, name=f"small {n}", memory="4G") for n in range(2)]
    large = start_script("""
        from workloads import Box
        print(gpud.info(gpud.learner(Box, name="large", gpus=2, memory="100%")).devices)
        """)
    said = large.stderr.readline()
    assert "number 1 in the queue" in said and '"small 0" (4.0 GiB)' in said
    command = [GPUD, "run", "--name", "dies", "--memory", "1G", "true"]
    dies = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    assert "number 2 in the queue" in dies.stderr.readline()
    later = background(gpud.learner, Box, name="later", memory="1G")
    eventually(lambda: queue() == ["large", "dies", "later"])
    assert "queued 3: later" in cli("status").stdout

    dies.send_signal(signal.SIGINT)
    assert dies.wait() == -signal.SIGINT
    events.learner("ended", name="dies")
    small[0].destroy()
    assert queue() == ["large", "later"]
    small[1].destroy()
    assert large.communicate()[0].count("cuda:") == 2
    events.learner("ended", name="large")
    events.learner("starting", name="later")
    assert later.result().echo(1) == 1


def test_of_two_that_race_for_the_last_room_one_wins(gpus, background):
    gpus.set("count", 1)
    gpus.serve()
    racers = [background(gpud.learner, Box, memory="9G", queue_timeout=0) for _ in range(2)]
    outcomes = sorted(type(each.exception()).__name__ for each in racers)
    assert outcomes == ["NoneType", "NotAdmitted"]


def test_a_reservation_is_released_only_when_the_memory_is_back(gpus, background):
    gpus.set("count", 1)
    gpus.serve("--reclaim-timeout", "200ms")
    first = gpud.learner(Box, memory="10G")
    first.run(take_gpu, GIB)
    gpus.set("late")
    assert first.destroy().outcome == "not freed"
    second = background(gpud.learner, Box, name="second", memory="10G")
    eventually(queue)
    assert "not freed yet" in cli("status").stdout
    gpus.clear("late")
    assert second.result().echo(1) == 1


def test_only_the_tree_that_exceeds_its_limit_is_ended(gpus, watch):
    gpus.serve()
    events = watch()
    modest, greedy = (gpud.learner(Box, memory="3GiB", device="cuda:0") for _ in range(2))
    modest.run(take_gpu, 3 * GIB)
    greedy.run(take_gpu, 2 * GIB)
    child = greedy.run(fork_child, lambda: take_gpu(3 * GIB))
    events.learner("ended")
    with pytest.raises(gpud.MemoryLimitExceeded, match=r"5.0 GiB.*limit is 3.0 GiB") as caught:
        greedy.echo(1)
    assert (caught.value.used_bytes, caught.value.limit_bytes) == (5 * GIB, 3 * GIB)
    assert caught.value.receipt.outcome == "verified" and is_gone(child)
    assert modest.echo(1) == 1


def test_a_limit_holds_on_cpu_and_for_a_command(serve):
    serve()
    with pytest.raises(gpud.MemoryLimitExceeded, match=r"on cpu, and its limit is 100.0 MiB"):
        gpud.isolated(lambda: take_host(200 * MIB) or signal.pause(), memory="100M")()
    code = "import signal; held = b'x' * (200 << 20); signal.pause()"
    done = cli("run", "--memory", "100M", sys.executable, "-c", code, check=False)
    assert done.returncode == 137 and "its limit is 100.0 MiB" in done.stderr


def test_quotas_cover_device_memory_learners_and_handles(gpus, folder, watch):
    quota = '[quota]\ndevice_memory = "10G"\nlearners = 2\nhandle_bytes = "3M"\n'
    daemon = gpus.serve("--config", configure(folder, quota))
    events = watch()
    with pytest.raises(gpud.NotAdmitted, match=r"takes 12.0 GiB.*quota is 10.0 GiB"):
        gpud.learner(Box, gpus=2, memory="6G")
    reserved = gpud.learner(Box, name="net", memory="6G")
    with pytest.raises(gpud.NotAdmitted, match=r"hold 6.0 GiB of your quota"):
        gpud.learner(Box, memory="6G", queue_timeout=0)
    unreserved = gpud.learner(Box)
    with pytest.raises(gpud.NotAdmitted, match="quota of learners is 2"):
        gpud.learner(Box)
    reserved = gpud.learner(Box, name="net", memory="6G")
    unreserved.run(take_gpu, 5 * GIB)
    events.learner("ended", id=gpud.info(unreserved).id)
    with pytest.raises(gpud.MemoryLimitExceeded, match=r"held 11.0 GiB.*quota is 10.0 GiB"):
        unreserved.echo(1)

    kept = gpud.share(bytes(2 * MIB))
    with pytest.raises(gpud.HostMemoryError, match=r"your quota is 3.0 MiB"):
        gpud.share(bytes(2 * MIB))
    (folder / "blob").write_bytes(bytes(2 * MIB))
    assert "your quota is 3.0 MiB" in cli("put", folder / "blob", check=False).stderr
    configure(folder, '[admission]\ndefault_memory = "25%"')
    reload(daemon)
    assert gpud.info(gpud.learner(Box)).limit_bytes == 4 * GIB
    assert reserved.run(len, kept) + reserved.run(len, gpud.share(bytes(2 * MIB))) == 4 * MIB


def test_reservations_waiters_and_a_drain_outlast_the_daemon(gpus, background):
    gpus.set("count", 1)
    daemon = gpus.serve()
    holder = gpud.learner(Box, memory="10G")
    waiters = [background(gpud.learner, Box, memory="7G") for _ in range(2)]
    eventually(lambda: len(queue()) == 2)
    daemon.process.kill()
    daemon.process.wait()
    daemon.start()
    eventually(lambda: len(queue()) == 2)
    holder.destroy()
    learn, other = (waiter.result() for waiter in waiters)
    other.destroy()

    assert "still running: 1" in cli("drain", "--reason", "new drivers").stdout
    daemon.process.terminate()
    daemon.process.wait()
    daemon.start()
    with pytest.raises(gpud.NotAdmitted, match="admission is stopped: new drivers"):
        gpud.learner(Box)
    assert learn.echo(1) == 1 and "admission is stopped" in cli("status").stdout
    cli("drain", "--cancel")
    assert gpud.learner(Box).echo(2) == 2


def test_a_gpu_that_is_split_by_mig_is_not_offered(gpus):
    gpus.set("mig")
    gpus.serve()
    assert gpu_of(gpud.learner(Box)) == "cuda:1"
    with pytest.raises(gpud.DaemonError, match="split by MIG"):
        gpud.learner(Box, device="cuda:0")
