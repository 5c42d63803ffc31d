"""Workers have their caller's `nice` and `ulimit`s. Slices need a real systemd: see tests/vm."""

import json
import os
import resource
import signal

import gpud
import pytest
import users
from administration import needs_root
from support import GPUD, cli, finish, start_script
from users import User

LOOK = """
import json, os, resource, gpud
from resource import RLIMIT_NOFILE, RLIMIT_STACK

def look(_=None):
    return [os.nice(0), *resource.getrlimit(RLIMIT_NOFILE), resource.getrlimit(RLIMIT_STACK)[0]]
"""
CHANGES_ITS_OWN = """
gpud.status()
os.nice(3)
resource.setrlimit(RLIMIT_NOFILE, (300, 500))
resource.setrlimit(RLIMIT_STACK, (4 << 20, 4 << 20))
learn = gpud.learner(dict, name="net", keep=True)
assert gpud.info(learn).cold_reason is None
assert gpud.apply(learn, look) == look(), "as a child that it started now"
gpud.park(learn)
print(json.dumps(look()))
"""


@pytest.fixture(params=["own", pytest.param("system", marks=needs_root)])
def run(request, serve, folder, monkeypatch):
    """Runs Python source as a user of each kind of daemon."""
    if request.param == "own":
        serve()
        return lambda source: finish(start_script(LOOK + source))
    folder.chmod(0o755)
    (site := folder / "site").mkdir()
    user = User(61001, [], site, users.install(site), folder)
    monkeypatch.setenv("CUDA_SIM", "")
    monkeypatch.setattr("support.GPUD", str(user.binary))
    serve("--system")
    return lambda source: finish(user.script(LOOK + source))


def test_a_learner_keeps_its_creators_through_parking_and_others_keep_theirs(run):
    modest = json.loads(run(CHANGES_ITS_OWN))
    assert modest == [min(19, os.nice(0) + 3), 300, 500, 4 << 20]
    seen = "[gpud.apply(gpud.attach('net'), look), gpud.isolated(look)(), look()]"
    resumed, fresh, own = json.loads(run(f"print(json.dumps({seen}))"))
    assert resumed == modest
    assert fresh == own != modest


def test_a_command_has_those_of_gpud_run_and_not_of_its_parent(serve):
    serve()

    def give_up_some():
        os.nice(2)
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 400))

    show = "nice; ulimit -Sn; ulimit -Hn"
    seen = cli("run", "--", "sh", "-c", show, preexec_fn=give_up_some).stdout.split()
    assert seen == [str(min(19, os.nice(0) + 2)), "200", "400"]


def test_a_client_gains_nothing_by_tying_its_session_to_a_freer_process(serve, folder, monkeypatch):
    """The bridge's session is its parent's, which here has given up nothing."""
    serve()
    bridge = folder / "modest"
    bridge.write_text(f'#!/bin/sh\nulimit -n 200\nexec nice -n 2 {GPUD} "$@"\n')
    bridge.chmod(0o700)
    monkeypatch.setenv("GPUD_BINARY", str(bridge))
    seen = finish(start_script(LOOK + "print(gpud.isolated(look)()[:3])"))
    assert json.loads(seen) == [min(19, os.nice(0) + 2), 200, 200]


def test_a_limit_on_file_size_stops_the_command_and_not_its_keeper(serve, folder):
    serve()

    def small_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    command = f"seq 20000; exec head -c 60000 /dev/zero > {folder}/large"
    cli("run", "--detach", "--name", "x", "--", "sh", "-c", command, preexec_fn=small_files)
    assert cli("wait", "x", check=False).returncode == 128 + signal.SIGXFSZ


def test_a_parking_that_would_exhaust_the_users_memory_spares_the_learner(small_cgroup, serve):
    serve(wrapper=["sh", "-c", f'echo 0 > {small_cgroup}/cgroup.procs; exec "$@"', "sh"])

    # Of the 200 MiB, one runs short while it is pickled, and the other in the trial worker.
    for build in (lambda: [f"{n:1000}" for n in range(100_000)], lambda: [b"x" * (55 << 20)]):
        with gpud.learner(build) as learn:
            with pytest.raises(gpud.HostMemoryError, match="the learner is as it was"):
                gpud.park(learn)
            assert len(learn) > 0
