"""Each stated limit, and clients that misbehave, beside a learner that must not notice.

daemon/src/ledger/tests/limits.rs has the counts of learners, handles and queued requests.
"""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import contextlib
import itertools
import os
import random
import resource
import subprocess
import sys
import time

import gpud
import pytest
from flooding import MIB, descriptor_channel, dial, is_hung_up
from limited import FULL, api, command, connect, needs_root, open_site, refusal, site
from support import cli, eventually, status
from training import stubs
from workloads import Box

pytestmark = pytest.mark.timeout(120)


def test_a_long_message_is_refused_by_its_stated_length(site, api):
    api.stub.Hello(api.pb.HelloRequest(version="x" * (4 * MIB - 8)))
    with api.fails("OUT_OF_RANGE", "a message of 5.0 MiB is too large: the most is 4.0 MiB"):
        api.stub.Hello(api.pb.HelloRequest(version="x" * 5 * MIB))
    with api.fails("OUT_OF_RANGE", "the most is 64.0 MiB"):
        api.stub.UploadHandle(iter([api.pb.UploadRequest(data=bytes(65 * MIB))]))
    # The refusal does not wait for the message.
    assert site.raw().call("Hello", 100, claims=(1 << 32) - 1).answers(100) == 100
    site.grew_by_less_than(32)
    piece = api.pb.UploadRequest(session=api.session, data=bytes(64 * MIB), last=True)
    assert api.stub.UploadHandle(iter([piece])).nbytes == 64 * MIB


def test_names_and_environments_are_refused_before_anything_is_replaced(site, api, monkeypatch):
    kept = gpud.learner(Box(value=1), name="é" * 128)
    for name in ("é" * 129, "x" * MIB, " ", "two\nlines"):
        with pytest.raises(
            gpud.InvalidRequest, match=r"128 printable|the most is 1\.0 MiB"
        ) as caught:
            gpud.learner(Box(), name=name)
        assert len(str(caught.value)) < 1000
    assert len(command(api, "/bin/true", label="x" * 9999).label) == 200

    env = {f"PART{number}": "x" * 100_000 for number in range(10)}
    assert command(api, "/bin/true", env=env).pid
    for name, value in (env | {"CULPRIT": "x" * 100_001}).items():
        os.environ[name] = value
    try:
        with pytest.raises(gpud.InvalidRequest, match=r"(?s)the most is 1\.0 MiB.*CULPRIT"):
            gpud.learner(Box(), name="é" * 128)
    finally:
        for name in (*env, "CULPRIT"):
            del os.environ[name]
    assert kept.value == 1


def test_a_user_has_1024_sessions(site, api):
    request = api.pb.OpenSessionRequest()
    for _ in range(1024 - len(status()["sessions"])):
        last = api.stub.OpenSession(request).id
    assert refusal(api, "OpenSession", request) == "you have 1024 sessions, which is the most"
    api.stub.CloseSession(api.pb.CloseSessionRequest(session=last))
    assert refusal(api, "OpenSession", request) is None


def test_a_process_has_256_connections_however_they_stall(site, connect):
    for number in range(255):
        site.hold(dial(site.socket)).send([b"", b"P", b"F"][number % 3])
    assert site.raw().call("Hello").answers(1) == 0
    with pytest.raises(Exception, match="this process has 256 connections to the daemon"):
        connect(site)
    # Past those that are told so, connections are closed unheard.
    excess = [site.hold(dial(site.socket)) for _ in range(500)]
    assert is_hung_up(excess[-1])
    site.serves_others()
    site.grew_by_less_than(32)


HOARDER = """
import socket, sys
held = [socket.socket(socket.AF_UNIX) for _ in range(256)]
[sock.connect(sys.argv[1]) for sock in held]
print(flush=True), sys.stdin.read()
"""


def test_a_user_has_2048_connections(site):
    if resource.prlimit(site.pid, resource.RLIMIT_NOFILE)[0] < 4096:
        pytest.skip("the limit on open files is too low")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    for _ in range(8):
        hoarder = subprocess.Popen([sys.executable, "-Sc", HOARDER, site.socket], **pipes)
        assert site.held.enter_context(hoarder).stdout.readline()
    assert "you have 2048 connections" in cli("status", check=False).stderr
    assert gpud.info(site.bystander).pid
    site.grew_by_less_than(64)


def test_a_flood_of_requests_is_refused_while_another_process_is_served(site, api, background):
    def flood():
        raw, hello = site.raw(), api.pb.HelloRequest()
        began = time.monotonic()
        for sent in itertools.count(2000, 2000):
            raw.call("Nothing", 2000).answers(2000)
            if (seconds := time.monotonic() - began) > 10 and sent / seconds < 1500:
                pytest.skip("this machine is too slow to exceed the rate")
            for call in [api.stub.Hello.future(hello) for _ in range(50)]:
                if call.exception():
                    return call.code().name, call.details()

    flooding = background(flood)
    site.serves_others()
    assert flooding.result() == (FULL, "this process makes more than 1000 requests a second")
    site.serves_others()
    site.grew_by_less_than(64)


def test_unfinished_requests_hold_256_mib_at_most(site, api):
    raw = site.raw().call("Hello", 1000, claims=4 * MIB)
    assert raw.answers(936) == 936
    why = refusal(api, "Hello", api.pb.HelloRequest(version="1"))
    assert why == "you have 256 MiB of requests under way, which is the most"
    site.grew_by_less_than(64)
    raw.close()
    eventually(lambda: refusal(api, "Hello", api.pb.HelloRequest(version="1")) is None)


def test_requests_count_for_as_long_as_they_wait(site, api):
    request = api.pb.LearnerRequest(learner=gpud.info(site.bystander).id, reason="x" * 4_000_000)
    waits = []
    while not any(wait.done() for wait in waits):
        assert len(waits) < 100
        waits.append(api.stub.WatchLearner(request))
        with contextlib.suppress(api.grpc.RpcError):
            next(waits[-1])
    assert (len(waits), waits[-1].code().name) == (256 * MIB // 4_000_000 + 1, FULL)
    site.serves_others()


def test_replies_that_are_never_read_hold_256_mib_at_most(site, api):
    piece = api.pb.UploadRequest(session=api.session, label="\N{SNAKE}" * 200, last=True)
    for _ in range(400):
        api.stub.UploadHandle(iter([piece]))
    raw = site.raw().call("ListHandles", 2000)
    raw.answers(2000)
    why = eventually(lambda: refusal(api, "ListHandles", api.pb.ListHandlesRequest()))
    assert why == "you have 256 MiB of replies to read, which is the most"
    site.serves_others()
    site.grew_by_less_than(350)
    raw.close()
    eventually(lambda: refusal(api, "ListHandles", api.pb.ListHandlesRequest()) is None)


def test_streams_that_are_never_read_are_counted_and_wait(site, api):
    handle = api.pb.HandleRequest(handle=(shared := gpud.share(bytes(64 * MIB))).id)
    raw = site.raw().call("WatchEvents", 300)
    assert raw.answers(300) == 300 - 256
    with api.fails(FULL, "you have 256 streams open"):
        next(api.stub.DownloadHandle(handle))
    site.serves_others()
    raw.close()
    eventually(lambda: site.raw().call("WatchEvents").answers(1) == 0)
    stalled = [api.stub.DownloadHandle(handle) for _ in range(8)]
    assert all(next(download).data for download in stalled)
    site.serves_others()
    site.grew_by_less_than(64)
    del shared


@needs_root
def test_a_user_who_never_reads_is_cut_off_and_another_is_served(open_site, folder):
    folder.chmod(0o755)
    (folder / "config").write_text("access.allow_other_namespaces = true")
    site = open_site("--system", "--config", folder / "config")

    def hog():
        os.seteuid(61001)
        try:
            return site.raw()
        finally:
            os.seteuid(0)

    for _ in range(4):
        assert hog().call("Hello", 4096).answers(4096) == 0
    assert hog().call("Hello").answers(1) == 1
    site.serves_others()
    # Refusals that fit the socket need no reader, but each connection's peak stays allocated.
    with pytest.raises(ConnectionError):
        hogs = [hog().call("Hello", 4096) for _ in range(60)]
        eventually(lambda: any(each.sock.send(b"") for each in hogs))
    site.serves_others()
    site.grew_by_less_than(256)


def test_garbage_ends_only_its_own_connection(site):
    noise = random.Random(8)
    for start in (b"", b"P", b"GET / HTTP/1.1\r\n", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n") * 10:
        with dial(site.socket) as sock:
            sock.send(start + b"\xff" + noise.randbytes(1000))
            assert is_hung_up(sock)
    for datagram in (b"*", b"{", b"[" * 30_000, b'{"op":"open_handle"}', noise.randbytes(50_000)):
        with descriptor_channel(site.socket) as channel:
            channel.send(datagram)
            assert is_hung_up(channel)
    site.serves_others()
    site.grew_by_less_than(16)


def test_a_loop_that_passes_a_handle_is_not_taken_for_a_flood(site):
    handle = gpud.share(1)
    with descriptor_channel(site.socket) as channel:
        for _ in range(40_000):
            channel.send(b'{"op":"open_handle","handle":"%s"}' % handle.id.encode())
            assert channel.recv(MIB).startswith(b'{"Ok"')
