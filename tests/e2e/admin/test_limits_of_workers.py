"""Workers that print without end or write garbage, beside a learner that must not notice."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import contextlib
import os
import random
import socket
import stat

import gpud
import psutil
import pytest
from flooding import MIB
from gpud._wire import channel
from limited import api, command, connect, open_site, peak_memory, site
from support import cli, eventually, names, start_script
from training import stubs
from workloads import Box

pytestmark = pytest.mark.timeout(120)


def keeper_of(pid):
    return psutil.Process(pid).parent()


def test_endless_output_keeps_256_kib_and_waits_for_no_watcher(site, api):
    learner = command(api, "/bin/sh", "-c", "yes | head -c 300000000; echo end >&2; sleep 999")
    watcher = api.stub.ReadLogs(api.pb.ReadLogsRequest(learner=learner.id, follow=True))
    next(watcher)
    site.serves_others()
    eventually(lambda: "sleep" in names(psutil.Process(learner.pid).children()).values())
    kept = list(api.stub.ReadLogs(api.pb.ReadLogsRequest(learner=learner.id)))
    assert (kept[0].after_gap, kept[-1].data) == (True, b"end\n")
    assert 256 << 10 <= sum(len(output.data) for output in kept) <= 288 << 10
    assert any(output.after_gap for output in watcher)
    assert peak_memory(keeper_of(learner.pid).pid) < 24 * MIB
    site.grew_by_less_than(32)


@pytest.mark.parametrize("hurries", [False, True])
def test_a_worker_that_prints_to_a_stopped_client_grows_nothing(site, fifo, hurries):
    source = """
        import os, select, signal
        from gpud._runtime import streams
        from workloads import Box, announce

        def shout(_, client, fifo, hurries):
            os.kill(client, signal.SIGSTOP)
            os.set_blocking(1, False)
            for _ in range(4000):
                if hurries:
                    streams._keeper.sock.send(b'{"op":"flush","ticket":0}')
                if select.select([], [1], [], 0)[1]:
                    os.write(1, bytes(65536))
            announce(fifo)

        gpud.apply(gpud.learner(Box()), shout, os.getpid(), sys.argv[1], sys.argv[2] == "True")
    """
    with start_script(source, fifo, hurries) as client:
        try:
            worker = int(fifo.read_text())
            site.serves_others()
            assert peak_memory(keeper_of(worker).pid) < 32 * MIB
        finally:
            client.kill()
    site.grew_by_less_than(16)


def own_sockets():
    found = []
    for number in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            found += [number] * stat.S_ISSOCK(os.fstat(number).st_mode)
    return found


def scribble(number, seed):
    """Random datagrams, near misses and descriptors, until the socket takes no more."""
    noise = random.Random(seed)
    near_misses = [b"*", b"{", b"[" * 30_000, b'{"op":"ready"}', b'{"op":"flush"}', bytes(60_000)]
    with socket.socket(fileno=os.dup(number)) as sock, contextlib.suppress(OSError):
        for _ in range(200):
            data = noise.choice([noise.randbytes(noise.randint(1, 40)), noise.choice(near_misses)])
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, bytes(4 * noise.randint(0, 20)))
            sock.sendmsg([data], [rights], socket.MSG_DONTWAIT)


def test_garbage_on_any_of_a_workers_sockets_harms_that_learner_at_most(site):
    before = psutil.Process(site.pid).num_fds()
    # To the daemon, the keeper and the client.
    for which in range(3):
        learn = gpud.learner(Box(value=1))
        sockets = gpud.apply(learn, lambda _: own_sockets())
        assert len(sockets) == 3
        for seed in range(3):
            with contextlib.suppress(Exception):
                gpud.apply(learn, lambda _, *args: scribble(*args), sockets[which], seed)
        site.serves_others()
        assert gpud.destroy(learn).outcome == "verified"
    eventually(lambda: psutil.Process(site.pid).num_fds() <= before + 4)
    site.grew_by_less_than(16)


def garble_jobs(_):
    channel.send = lambda sock, *args, **options: sock.send(b"\xff{")


def test_garbage_on_a_jobs_channel_fails_that_job(site):
    learn = gpud.learner(Box(value=1))
    gpud.apply(learn, garble_jobs)
    failed = cli("memory", gpud.info(learn).id, check=False)
    assert "cannot understand the worker" in failed.stderr
    assert learn.value == 1
    site.serves_others()
