"""The holder keeps a daemon's state for the next daemon. These tests make it hard to reach."""

import json
import os
import subprocess
from pathlib import Path

import gpud
import pytest
from support import GPUD, PATIENCE, cli, eventually, status, wait_for_exit


def test_a_daemon_that_cannot_read_a_live_holder_leaves_it_to_the_next(serve):
    daemon = serve()
    handles = [gpud.share(number) for number in range(100)]
    daemon.process.terminate()
    daemon.process.wait()

    # Each handle is a descriptor, so this daemon runs out while the holder sends them.
    starved = ["prlimit", "--nofile=64", GPUD, "serve", "--socket", daemon.socket]
    done = subprocess.run(
        [*starved, "--idle-exit", "1s"], capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.returncode == 1 and "cannot reach the holder" in done.stderr

    daemon.start()
    assert gpud.isolated(sum)(handles) == sum(range(100))


def test_a_change_that_no_holder_can_record_is_undone_and_reported(serve, folder):
    daemon = serve()
    kept = gpud.share("kept")
    before = status()
    (folder / "blob").write_text("new")
    (holder,) = daemon.holders()
    # No new holder can listen while a directory has its socket's name.
    obstacle = Path(f"{daemon.socket}.hold")
    obstacle.unlink()
    obstacle.mkdir()
    holder.kill()
    wait_for_exit(holder.pid)
    eventually(lambda: "the holder died" in Path(f"{daemon.socket}.test-log").read_text())
    try:
        for command in (["put", folder / "blob"], ["drain"], ["run", "true"]):
            assert "so it is undone" in cli(*command, check=False).stderr
        with pytest.raises(gpud.DaemonError, match="so it is undone"):
            gpud.learner(list, name="net", keep=True)
        eventually(lambda: status()["learners"] == [])
        after = status()
    finally:
        obstacle.rmdir()
    assert after["handles"] == before["handles"]
    assert [each for each in after["sessions"] if not each["kept"]] == before["sessions"]
    assert after["daemon"]["drain_reason"] is None

    eventually(lambda: cli("put", folder / "blob", check=False).returncode == 0)
    daemon.process.kill()
    daemon.process.wait()
    daemon.start()
    assert len(json.loads(cli("handles", "--json").stdout)) == 2
    assert gpud.isolated(os.fspath)(kept) == "kept"
