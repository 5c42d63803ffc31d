"""No test's daemon may write kept learners into the real home directory, or start by an import."""

import os
import shutil
import tempfile

# Before any test imports gpud.
os.environ["GPUD_WARM"] = "off"


def pytest_configure(config):
    # /tmp is often in memory, which the daemon warns of.
    state = os.environ["XDG_STATE_HOME"] = tempfile.mkdtemp(prefix="gpud-state-", dir="/var/tmp")
    config.add_cleanup(lambda: shutil.rmtree(state, ignore_errors=True))
