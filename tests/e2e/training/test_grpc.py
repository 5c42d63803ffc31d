"""Handles, sessions, health and reflection, as a plain grpcio client sees them."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import os
import re
import subprocess
import threading
from pathlib import Path

import gpud
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from support import GPUD, ROOT, cli, status
from training import api, daemon, module_daemon, report, stubs

MIB = 1 << 20


@pytest.mark.parametrize("size", [0, MIB, 9 * MIB + 1])
def test_a_handle_comes_back_as_it_went(api, size):
    Path("blob").write_bytes(data := os.urandom(size))
    for handle in (api.put("blob"), cli("put", "blob").stdout.strip()):
        chunks = api.stub.DownloadHandle(api.pb.HandleRequest(handle=handle))
        assert b"".join(chunk.data for chunk in chunks) == data
        assert subprocess.check_output([GPUD, "get", handle, "-o", "-"]) == data


@pytest.mark.skipif(psutil.virtual_memory().available < 8 << 30, reason="needs 8 GiB of memory")
@pytest.mark.timeout(300)
@pytest.mark.slow
def test_nothing_breaks_at_4_gib(api):
    block, count = os.urandom(MIB - 8), 4097

    def piece(number):
        return number.to_bytes(8, "little") + block

    handle = api.stub.UploadHandle(
        api.pb.UploadRequest(session=api.session, data=piece(number), last=number == count - 1)
        for number in range(count)
    )
    chunks = api.stub.DownloadHandle(api.pb.HandleRequest(handle=handle.id))
    assert handle.nbytes == count * MIB > 4 << 30
    assert [chunk.data == piece(number) for number, chunk in enumerate(chunks)] == [True] * count


def test_a_broken_upload_makes_no_handle(api):
    piece, sent, done = api.pb.UploadRequest, threading.Event(), threading.Event()
    with api.fails("INVALID_ARGUMENT", "before its last piece"):
        api.stub.UploadHandle(iter([piece(session=api.session, data=b"half")]))
    with api.fails("INVALID_ARGUMENT", "after its last piece"):
        api.stub.UploadHandle(iter([piece(session=api.session, last=True), piece(data=b"more")]))
    with api.fails("NOT_FOUND", "no session"):
        api.stub.UploadHandle(iter([piece(session="s-0", last=True)]))

    def stalled():
        yield piece(session=api.session, data=b"half")
        sent.set()
        done.wait()

    call = api.stub.UploadHandle.future(stalled())
    sent.wait()
    call.cancel()
    done.set()
    assert report("handles") == []


def test_shared_values_are_in_the_same_list(api):
    Path("blob").write_bytes(b"bytes")
    shared, uploaded = gpud.share(bytes(10)), api.put("blob")
    listed = api.stub.ListHandles(api.pb.ListHandlesRequest()).handles
    assert {each.id for each in listed} == {shared.id, uploaded}


def test_a_lease_runs_only_while_the_session_is_unused(api, watch):
    def detached(lease):
        request = api.pb.OpenSessionRequest(tie="TIE_DETACHED", lease_seconds=lease)
        return api.stub.OpenSession(request).id

    events, busy, finish = watch(), detached(2), threading.Event()

    def slowly():
        yield api.pb.UploadRequest(session=busy)
        finish.wait()
        yield api.pb.UploadRequest(last=True)

    call = api.stub.UploadHandle.future(slowly())
    # One that was opened later, with a longer lease, ends first.
    later = detached(2.5)
    events.wait("session ended", id=later)
    finish.set()
    events.wait("handle released", id=call.result().id)
    events.wait("session ended", id=busy)
    with api.fails("INVALID_ARGUMENT", "a lease cannot last"):
        detached(float("nan"))


def test_health_and_reflection(api):
    health = health_pb2_grpc.HealthStub(api.channel)
    for service in ("", "gpud.v1.Gpud"):
        answer = health.Check(health_pb2.HealthCheckRequest(service=service))
        assert answer.status == health_pb2.HealthCheckResponse.SERVING
    reflection = ProtoReflectionDescriptorDatabase(api.channel)
    assert "gpud.v1.Gpud" in reflection.get_services()
    (service,) = reflection.FindFileContainingSymbol("gpud.v1.Gpud").service
    assert "Train" in [method.name for method in service.method]


def test_every_part_of_the_schema_has_a_comment():
    lines = (ROOT / "proto/gpud/v1/gpud.proto").read_text().splitlines()
    declaration = re.compile(r"\s*(message|enum|rpc|service) |[^/]* = \d+;")
    declared = [at for at, line in enumerate(lines) if declaration.match(line)]
    assert len(declared) > 200
    assert [lines[at] for at in declared if "//" not in lines[at - 1]] == []
