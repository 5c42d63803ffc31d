"""Fixtures for the tests of limits."""

import contextlib
import os
import re
import resource
from pathlib import Path

import gpud
import pytest
from flooding import MIB, Raw
from support import PATIENCE, cli, eventually, status
from training import Api
from workloads import Box

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
FULL = "RESOURCE_EXHAUSTED"


def cap_memory(pid):
    resource.prlimit(pid, resource.RLIMIT_DATA, (2048 * MIB, 2048 * MIB))


def peak_memory(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) << 10


class Site:
    """A daemon under a cap on memory, with a learner that runs throughout."""

    def __init__(self, daemon):
        self.pid, self.socket, self.held = daemon.pid, daemon.socket, contextlib.ExitStack()
        self.bystander = gpud.learner(Box(value=42))
        cap_memory(self.pid)
        self._peak = peak_memory(self.pid)

    def hold(self, connection):
        return self.held.enter_context(contextlib.closing(connection))

    def raw(self):
        return self.hold(Raw(self.socket))

    def serves_others(self):
        assert self.bystander.echo(1) == 1
        assert cli("run", "--", "echo", "served").stdout == "served\n"

    def grew_by_less_than(self, mib):
        growth = (peak_memory(self.pid) - self._peak) / MIB
        print(f"the daemon grew by {growth:.0f} MiB")
        assert growth < mib


@pytest.fixture
def open_site(serve):
    sites = []
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield lambda *flags, **options: sites.append(Site(serve(*flags, **options))) or sites[-1]
    for site in sites:
        site.held.close()
        assert eventually(lambda: cli("status", check=False).returncode == 0)
        assert (site.bystander.value, status()["daemon"]["pid"]) == (42, site.pid)
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.fixture
def site(open_site):
    return open_site()


@pytest.fixture
def connect(stubs, monkeypatch):
    monkeypatch.syspath_prepend(stubs)
    monkeypatch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")

    def connect(site):
        api = Api(site.socket)
        site.hold(api.channel)
        return api

    return connect


@pytest.fixture
def api(site, connect):
    return connect(site)


def refusal(api, method, request):
    try:
        getattr(api.stub, method)(request, timeout=PATIENCE)
    except api.grpc.RpcError as error:
        assert error.code().name == FULL, error
        return error.details()


def command(api, *words, **options):
    request = api.pb.CreateLearnerRequest(session=api.session, command=words, **options)
    return api.stub.CreateLearner(request)
