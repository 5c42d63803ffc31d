"""gpud under a real Slurm, a real Ray and in a container. They run only with GPUD_TEST_CLUSTER=1.

Each gets a machine made of namespaces, whose network has nothing but loopback.
"""

import os
import shutil
import subprocess

import pytest


@pytest.fixture(scope="session", autouse=True)
def asked_for():
    if os.environ.get("GPUD_TEST_CLUSTER") != "1":
        pytest.skip("slow; run `make test-cluster`, or set GPUD_TEST_CLUSTER=1")
    if os.geteuid() != 0 or not all(map(shutil.which, ["unshare", "nsenter", "setpriv", "ip"])):
        pytest.skip("needs root, util-linux and iproute2")
    if subprocess.run(["unshare", "--net", "--pid", "--mount", "true"]).returncode:
        pytest.skip("cannot make namespaces")
