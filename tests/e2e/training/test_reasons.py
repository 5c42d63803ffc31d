"""Errors with the same status code are told apart by a reason, and never by their text."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import contextlib
import os
import sys
from pathlib import Path

import pytest
from administration import configure
from support import cli
from training import Api, api, daemon, module_daemon, stubs


@contextlib.contextmanager
def fails_because(api, code, reason):
    with api.fails(code, "") as caught:
        yield
    details = dict(caught.value.trailing_metadata())["grpc-status-details-bin"]
    # An ErrorInfo begins with its reason, as field 1.
    assert bytes([0x0A, len(reason)]) + reason.encode() in details
    assert reason in api.pb.Reason.DESCRIPTOR.values_by_name


def test_quotas_and_limits_have_reasons_of_their_own(api, serve, folder):
    config = configure(folder, '[quota]\nlearners = 1\nhandle_bytes = "1K"')
    api = Api(serve("--config", config).socket)

    def create(*command, **options):
        request = api.pb.CreateLearnerRequest(session=api.session, command=command, **options)
        return api.stub.CreateLearner(request)

    with api.channel:
        Path("blob").write_bytes(bytes(2048))
        with fails_because(api, "RESOURCE_EXHAUSTED", "REASON_STORAGE_FULL"):
            api.put("blob")
        with fails_because(api, "FAILED_PRECONDITION", "REASON_CANNOT_RUN"):
            create(os.path.abspath("blob"))
        with fails_because(api, "FAILED_PRECONDITION", "REASON_UNSPECIFIED"):
            create(sys.executable, cwd="/cannot run here")
        create(sys.executable, "-c", "import signal; signal.pause()")
        with fails_because(api, "RESOURCE_EXHAUSTED", "REASON_NOT_ADMITTED"):
            create(sys.executable)
        with fails_because(api, "RESOURCE_EXHAUSTED", "REASON_OVERLOADED"):
            for _ in range(1024):
                api.stub.OpenSession(api.pb.OpenSessionRequest())


def test_a_workers_lack_of_memory_has_its_reason(api):
    Path("model.py").write_text("def build():\n    raise MemoryError\n")
    with fails_because(api, "RESOURCE_EXHAUSTED", "REASON_OUT_OF_MEMORY"):
        api.create("model.py")


def test_run_exits_with_126_only_if_the_command_cannot_be_executed(serve):
    serve()
    Path("script").write_text("not executable")
    assert cli("run", "./script", check=False).returncode == 126
    cli("drain", "--reason", "we cannot run jobs today")
    assert cli("run", sys.executable, check=False).returncode == 1
