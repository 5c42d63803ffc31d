"""The daemon parks idle learners."""

import contextlib
import os
import socket
import threading
from pathlib import Path

import gpud
import pytest
from administration import configure, reload
from support import cli, eventually
from workloads import GIB, Box, SavedItsOwnWay, announce, fork_child, take_gpu, take_host


def test_only_the_idle_learner_is_parked_and_its_next_call_just_works(
    gpus, folder, fifo, background, capsys
):
    gpus.serve("--config", configure(folder, '[idle]\ntimeout = "1500ms"'))
    idle, silent, chatty = (gpud.learner(Box, kwargs={"n": n}) for n in range(3))
    idle.run(take_gpu, GIB)
    call = background(silent.run, lambda: Path(fifo).read_text())

    def is_parked():
        chatty.echo(1)
        return gpud.status().learners[0].state == "parked"

    eventually(is_parked)
    before = gpud.status()
    assert [each.parkings for each in before.learners] == [1, 0, 0]
    assert before.devices[0].used_bytes == 0
    assert before.learners[0].parking.receipt.freed_bytes == GIB
    assert idle.n == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert "parked after" in line and "idle" in line
    announce(fifo)
    assert call.result() == str(os.getpid())


def test_a_waiter_has_an_idle_learner_parked_which_comes_back_on_another_gpu(gpus, folder):
    gpus.set("count", 2)
    gpus.serve("--config", configure(folder, '[idle]\ntimeout_when_wanted = "100ms"'))
    idle = gpud.learner(Box, kwargs={"n": 7}, memory="10G")
    bystander = gpud.learner(Box, memory="2G")
    assert [gpud.info(each).devices[0] for each in (idle, bystander)] == ["cuda:0", "cuda:1"]
    newcomer = gpud.learner(Box, device="cuda:0", exclusive=True)
    assert "was waiting for its memory" in gpud.info(idle).parking.message
    assert (idle.n, gpud.info(idle).devices[0]) == (7, "cuda:1")
    assert gpud.info(bystander).parkings == gpud.info(newcomer).parkings == 0


def start_thread():
    threading.Thread(target=threading.Event().wait, name="logger", daemon=True).start()


def test_a_learner_that_would_lose_something_is_flagged_and_left_alone(serve, folder, watch):
    daemon = serve("--config", configure(folder, ""))
    events = watch()
    threaded, parent = gpud.learner(Box, name="threaded"), gpud.learner(Box)
    serving = gpud.learner(lambda: Box(server=socket.socket(socket.AF_UNIX)))
    threaded.run(start_thread)
    parent.run(fork_child)
    configure(folder, '[idle]\ntimeout = "100ms"')
    reload(daemon)
    for learn, why in [(threaded, "logger"), (parent, "process"), (serving, "learner.server")]:
        assert why in eventually(lambda: gpud.info(learn).not_parked_reason)  # noqa: B023
    assert "idle, but not parked: threaded" in cli("status").stdout

    configure(folder, '[idle]\ntimeout = "100ms"\npark_with_loss = true')
    reload(daemon)
    events.learner("parked", name="threaded")
    assert threaded.echo(1) == 1 and serving.echo(2) == 2
    assert gpud.info(serving).parkings == 0


class SlowToPickle(SavedItsOwnWay):
    """Its pickling takes far more than its limit, until the daemon has measured that."""

    def __getstate__(self):
        working_memory = b"x" * (200 << 20)
        with open(self.fifo) as go_on:
            return {"read": go_on.read(), "took": len(working_memory)}


def test_the_memory_that_a_snapshot_takes_is_not_held_against_a_limit(
    serve, fifo, watch, background
):
    serve()
    events = watch()
    learn = gpud.learner(SlowToPickle, memory="150M")
    learn.fifo = fifo
    parking = background(gpud.park, learn)
    with open(fifo, "w"):
        witness = gpud.learner(Box, name="witness", memory="150M")
        with contextlib.suppress(gpud.MemoryLimitExceeded):
            witness.run(take_host, 200 << 20)
        events.learner("ended", name="witness")
    assert parking.result().outcome == "verified" and learn.took == 200 << 20


class FailsLoudly(SavedItsOwnWay):
    def __getstate__(self):
        return self.trigger

    def __setstate__(self, trigger):
        if trigger.exists():
            os.write(2, "█".encode() * 9000 + b"the end")
            os._exit(3)


def test_long_last_words_keep_their_error(serve, tmp_path):
    serve()
    learn = gpud.learner(FailsLoudly)
    learn.trigger = tmp_path / "trigger"
    gpud.park(learn)
    (tmp_path / "trigger").touch()
    with pytest.raises(gpud.Error, match=r"(?s)could not be restored.*code 3.*█the end"):
        gpud.apply(learn, id)
