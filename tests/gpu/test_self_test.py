"""The self-test of `gpud doctor --report` passes, and each of its checks can fail."""

import json
import subprocess
import sys

import pytest

CHECKS = ["probe", "torch", "destroy", "park", "cap", "limit"]
#: Each breaks one of gpud's promises, in the self-test's own process.
FAULTS = {
    "no limits": "api.learner = lambda *a, real=api.learner, **k: real(*a, **k | {'memory': None})",
    "lost state": "api.park = lambda it, real=api.park: (it.optimizer.state.clear(), real(it))[1]",
    "surviving child": "subjects.fork_a_loader = lambda _, pid=os.getpid(): pid",
}


def test_the_report_proves_destroy_park_and_limits(used_mib):
    before = used_mib()
    command = [sys.executable, "-m", "gpud", "doctor", "--report"]
    done = subprocess.run(command, capture_output=True, text=True, cwd="/")
    print(done.stdout)
    assert done.returncode == 0, done.stderr
    # In some containers the driver gives no learner's figure.
    endings = f"ok: {', '.join(CHECKS)}", f"unchecked: limit; ok: {', '.join(CHECKS[:-1])}"
    assert done.stdout.splitlines()[-1] in endings
    assert used_mib() <= before + 32


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "topic", "words"),
    [
        ("late memory", "destroy", "the receipt says not freed"),
        ("surviving child", "destroy", "outlived the destroy"),
        ("lost state", "park", "after a parking the losses were"),
        ("no limits", "cap", "torch took all of a 2.0 GiB limit"),
        ("no limits", "limit", "and was not ended"),
    ],
)
def test_each_check_can_fail(client, gpu, simulator, fault, topic, words):
    if fault == "late memory":
        simulator.set("late")
    row = json.loads(
        client(f"""
        import os, sys
        from gpud._client import api
        from gpud._self_test import __main__ as self_test, checks, subjects
        {FAULTS.get(fault, "")}
        checks._PATIENCE_SECONDS = 3
        self_test.CHECKS = {{{topic!r}: checks.CHECKS[{topic!r}]}}
        sys.argv[1:] = [{gpu!r}]
        self_test.main()
        """)
    )
    assert row["verdict"] == "failed" and words in row["text"], row
