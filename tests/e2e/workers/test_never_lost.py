"""Ordinary acts withdraw, keep, park or refuse. Only a destroy loses a learner."""

import os
import signal
import threading

import gpud
import pytest
from gpud._client import session
from gpud._mirror.environment import Environment
from support import PATIENCE, cli, eventually, finish, is_gone, script, start_script, status
from workloads import GIB, Box, announce, crash, sleep_for_ever, take_gpu


def states():
    return [(each["name"], each["state"]) for each in status()["learners"]]


@pytest.fixture
def daemon(serve):
    return serve()


def test_a_waiting_call_is_withdrawn_at_once_and_never_runs(daemon, fifo, background):
    learn = gpud.learner(Box, name="week", keep=True)
    source = """
        run = gpud.attach("week").run
        print("attached"); input()
        for _ in range(2):
            try:
                print("calling")
                run(lambda: open(sys.argv[1] + ".ran", "w"))
            except KeyboardInterrupt:
                print("withdrawn")
        input()
        print(run(lambda: "next"))
    """
    other = start_script(source, fifo)
    assert other.stdout.readline() == "attached\n"
    running = background(learn.run, lambda: (announce(fifo), fifo.read_text(), "trained")[2])
    fifo.read_text()
    print(file=other.stdin, flush=True)
    for _ in range(2):
        assert other.stdout.readline() == "calling\n"
        eventually(lambda: is_asleep(other.pid))
        other.send_signal(signal.SIGINT)
        assert other.stdout.readline() == "withdrawn\n"
    fifo.write_text("")
    assert (running.result(PATIENCE), learn.echo(1)) == ("trained", 1)
    assert other.communicate("\n")[0] == "next\n"
    assert not os.path.exists(f"{fifo}.ran")


def is_asleep(pid):
    with open(f"/proc/{pid}/stat") as stat:
        return stat.read().rpartition(")")[2].split()[0] == "S"


def test_a_learner_goes_on_after_two_interrupts(daemon, fifo):
    source = """
        from workloads import *
        def stubborn(box, fifo):
            try:
                sleep_for_ever(fifo)
            except KeyboardInterrupt:
                announce(fifo)
                open(fifo).read()
            box.weights = "trained"
        learn = gpud.learner(Box)
        try:
            gpud.apply(learn, stubborn, sys.argv[1])
        except KeyboardInterrupt:
            print("free")
        print(learn.weights)
    """
    client = start_script(source, fifo)
    for _ in range(2):
        fifo.read_text()
        eventually(lambda: is_asleep(client.pid))
        client.send_signal(signal.SIGINT)
    assert client.stdout.readline() == "free\n"
    fifo.write_text("")
    assert finish(client) == "trained\n"


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("can_park", [True, False])
def test_a_replacement_that_fails_leaves_the_old_learner(daemon, keep, can_park):
    options = {"name": "net", "keep": keep, "replace": keep}
    old = gpud.learner(lambda: Box(steps=7), **options)
    if not can_park:
        old.run(lambda: threading.Thread(target=sleep_for_ever, daemon=True).start())
    with pytest.raises(TypeError, match="positional"):
        gpud.learner(Box, "typo", **options)
    with pytest.raises(gpud.WorkerDied):
        gpud.learner(crash, "kill", **options)
    assert states() == [("net", "parked" if can_park else "ready")]
    assert (old.steps, gpud.attach("net").steps) == (7, 7)

    new = gpud.learner(lambda: Box(steps=0), **options)
    assert [each["id"] for each in status()["learners"]] == [gpud.info(new).id]
    with pytest.raises(gpud.LearnerDestroyed, match="a new learner took its name"):
        old.echo(1)


def test_a_client_that_dies_while_it_builds_a_replacement_leaves_the_old_one(daemon, fifo, watch):
    gpud.learner(lambda: Box(steps=7), name="net", keep=True)
    source = """
        from workloads import sleep_for_ever
        gpud.learner(sleep_for_ever, sys.argv[1], name="net", keep=True, replace=True)
    """
    client, events = start_script(source, fifo), watch()
    worker = int(fifo.read_text())
    assert script("print(gpud.attach('net').steps)") == "7\n"
    client.kill()
    client.communicate()
    events.learner("ended", pid=worker)
    assert (states(), gpud.attach("net").steps) == ([("net", "ready")], 7)


def test_a_replacement_gets_the_old_ones_memory_or_is_told_how_to(gpus):
    gpus.serve()
    options = {"name": "net", "device": "cuda:0", "memory": "70%"}
    first = gpud.learner(Box, **options)
    first.run(take_gpu, 10 * GIB)
    old = gpud.learner(lambda: Box(fd=take_gpu(8 * GIB)), **options)
    old.run(lambda: threading.Thread(target=sleep_for_ever, daemon=True).start())
    with pytest.raises(gpud.NotAdmitted, match=rf"(?s)thread.*gpud destroy {gpud.info(old).id}"):
        gpud.learner(Box, **options)
    assert old.echo(1) == 1


def test_a_with_block_ends_only_a_learner_that_it_owns(daemon):
    with gpud.learner(lambda: [1, 2], name="kept", keep=True):
        pass
    assert script("with gpud.attach('kept') as learn: print(len(learn))") == "2\n"
    with gpud.learner(Box, name="own") as learn:
        with gpud.attach("own"):
            pass
        script("with gpud.attach(sys.argv[1]): pass", gpud.info(learn).id)
        assert learn.echo(1) == 1
    assert states() == [("kept", "ready")]


def test_a_forked_childs_exit_leaves_its_parents_learner(daemon):
    source = """
        import os
        with gpud.learner(dict) as learn:
            if not (child := os.fork()):
                sys.exit()
            os.waitpid(child, 0)
            print(len(learn))
    """
    assert script(source) == "0\n"


def test_stop_refuses_to_destroy_a_kept_learner_unless_it_is_forced(daemon):
    kept, other = gpud.learner(Box, name="week", keep=True), gpud.learner(Box)
    refusal = cli("stop", check=False)
    assert refusal.returncode == 1
    assert '"week"' in refusal.stderr and "gpud stop --force" in refusal.stderr
    assert (kept.echo(1), other.echo(2)) == (1, 2)
    pid = gpud.info(kept).pid
    cli("stop", "--force")
    assert is_gone(pid)


def test_sigint_leaves_learners_to_the_next_daemon(daemon):
    kept, other = gpud.learner(lambda: Box(steps=7), name="week", keep=True), gpud.learner(Box)
    gpud.park(kept)
    daemon.process.send_signal(signal.SIGINT)
    assert daemon.process.wait(PATIENCE) == 0
    daemon.start()
    assert (kept.steps, other.echo(1)) == (7, 1)


def test_an_interrupt_at_any_moment_of_a_creation_leaves_no_learner(daemon):
    client = start_script("""
        import random, signal, time
        gpud.learner(dict).destroy()
        began = time.monotonic()
        gpud.learner(dict).destroy()
        longest, errors = time.monotonic() - began, []
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        random.seed(0)
        for n in range(100):
            learn = None
            try:
                signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-4, longest))
                learn = gpud.learner(dict, name=f"net{n}" if n % 2 else None)
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt as error:
                errors.append(error)  # as a notebook keeps its last one
            if learn is not None:
                learn.destroy()
        print(len(errors) > 10)
        input()
    """)
    assert client.stdout.readline() == "True\n"
    eventually(lambda: not states())
    client.communicate("\n")


def test_a_create_that_is_repeated_makes_one_learner(daemon):
    request = Environment().request | {"request_id": "once"}
    first = session.current().ask("create", request=request)
    daemon.process.kill()
    daemon.process.wait()
    daemon.start()
    assert session.current().ask("create", request=request)["pid"] == first["pid"]
    assert len(states()) == 1
    with pytest.raises(gpud.InvalidRequest, match="1 to 128 bytes"):
        session.current().ask("create", request=request | {"request_id": ""})
