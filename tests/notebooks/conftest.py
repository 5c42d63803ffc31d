import pytest
from fixtures import *  # noqa: F403
from fixtures import short_folder
from support import Daemon

# isort: split
# `support` has put it on the path.
from simulator import TorchGpus


@pytest.fixture(scope="session")
def simulated_machine():
    """The environment of a process that has simulated GPUs, and a daemon that sees them."""
    with short_folder() as folder:
        # A notebook on the gpud kernel sees one GPU, and Lightning prints those that it sees.
        gpus = TorchGpus(folder / "gpus", count=1)
        daemon = Daemon(folder / "s", env=gpus.env)
        yield gpus.env | {"GPUD_SOCKET": str(daemon.socket)}
        daemon.stop()


@pytest.fixture(params=["cpu", "simulated"])
def device(request, own_session, monkeypatch):
    if request.param == "simulated":
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        for name, value in request.getfixturevalue("simulated_machine").items():
            monkeypatch.setenv(name, value)
    return request.param


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.getreports("passed"):
        for _, (real, refused) in report.user_properties:
            terminalreporter.write_line(f"{report.head_line}: {real} parkings, {refused} refused")
