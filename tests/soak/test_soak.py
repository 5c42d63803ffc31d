"""A short soak. `make soak` runs the long one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("mode", ["system", "user"])
def test_a_short_soak_harms_no_one_and_leaves_nothing(mode):
    """As root, the first has cgroups and the second has none."""
    if mode == "system" and os.geteuid() != 0:
        pytest.skip("needs root")
    command = [sys.executable, Path(__file__).with_name("soak.py"), mode]
    done = subprocess.run(
        [*command, "--lifecycles=200", "--seed=1"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr


def test_kills_during_writes_and_a_full_disk_lose_nothing_that_was_saved():
    command = [sys.executable, Path(__file__).with_name("soak.py"), "disk", "--kills=2", "--seed=1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
