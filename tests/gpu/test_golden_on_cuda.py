"""A learner that the last release parked on a GPU comes back on one."""

import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "compat"))
import stored


def cli(*args):
    return subprocess.check_output([sys.executable, "-m", "gpud", *args], text=True)


@pytest.fixture
def golden_trainer(client, socket, monkeypatch):
    """Parked, in a daemon of its own, which the next client starts."""
    monkeypatch.setenv("GPUD_SOCKET", own := f"{socket}-golden")
    try:
        client("import gpud; gpud.learner(list, name='trainer', keep=True).purge()")
        daemon = json.loads(cli("status", "--json"))["daemon"]["pid"]
        with open(os.pidfd_open(daemon)) as pidfd:
            os.kill(daemon, signal.SIGTERM)
            select.select([pidfd], [], [])
        stored.replace_snapshots(own, {"trainer": stored.read_snapshot("trainer-cuda")})
        yield "trainer"
    finally:
        cli("stop", "--force")


@pytest.mark.skipif(
    sys.version_info[:2] != stored.PYTHON,
    reason=f"{stored.OTHER_PYTHON}, and the simulator cannot change that",
)
def test_training_goes_on_from_a_released_snapshot(client, golden_trainer):
    # A client that has imported torch would send its own random state.
    source = f"""
        import gpud, json
        learn = gpud.attach({golden_trainer!r})
        devices = gpud.apply(learn, lambda own: [str(p.device) for p in own.model.parameters()])
        print(json.dumps([devices, learn.train(3)]))
    """
    devices, losses = json.loads(client(source))
    trainer = stored.GOLDEN.with_name("trainer.py").read_text()
    unbroken = client(
        f"{trainer}\nimport gpud\nprint(gpud.learner(Trainer, 'cuda', seed=1).train(6))"
    )
    assert devices == ["cuda:0"] * 4
    assert losses == pytest.approx(json.loads(unbroken)[3:], rel=1e-9)
