"""Containers and batch jobs of one user, which share the directory of that user's socket."""

import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from administration import configure, needs_root
from support import GPUD, Gpus, cli, eventually, status, wait_for_exit
from test_jobs import KEEP, SLURM, TASK, family, home, sockets, start  # noqa: F401

# ruff: noqa: F811

BATCH = {
    "pbs": {"PBS_JOBID": "12[3].server"},
    "lsf": {"LSB_JOBID": "12"},
    "sge": {"JOB_ID": "12", "SGE_JOB_SPOOL_DIR": "/spool/12.1"},
}


@pytest.mark.parametrize("scheduler", BATCH)
def test_each_batch_job_has_a_daemon_that_ends_with_it(start, home, scheduler, monkeypatch):
    monkeypatch.delenv("GPUD_SOCKET")
    first, second = (start("exec sh", BATCH[scheduler]) for _ in range(2))
    daemon = first.daemon()
    assert daemon["socket"].startswith(f"@gpud-supervisor-{scheduler}-12-")
    assert daemon["no_cgroup_reason"].endswith(f"cgroup of {scheduler.upper()} job 12")
    first.python(KEEP)
    assert "kept" in first.run("$GPUD status")
    assert "kept" not in second.run("$GPUD status")
    assert first.daemon("$GPUD run --") == daemon
    processes = family(daemon)
    first.end()
    wait_for_exit(*(each.pid for each in processes))
    eventually(lambda: not sockets(daemon))
    files = [each.name for each in home.rglob("*") if not each.is_dir()]
    assert files == ["sitecustomize.py"], "only what every `gpud run` shares"


def test_a_batch_job_has_the_gpus_that_cuda_would_show_it(start):
    job = start("exec sh", BATCH["pbs"], CUDA_VISIBLE_DEVICES=Gpus.uuid(2))
    assert job.run("$GPUD run -- printenv GPUD_GPUS") == Gpus.uuid(2)
    everything = start("exec sh", BATCH["lsf"], GPUD_SOCKET="")
    assert everything.run("$GPUD run --gpus 4 -- printenv GPUD_GPUS") == ",".join(
        map(Gpus.uuid, range(4))
    )


def test_jobs_that_were_given_no_gpu_keep_to_a_common_daemon(start, shared_daemon):
    job = start("exec sh", BATCH["sge"])
    assert job.daemon()["pid"] == job.daemon("$GPUD run --")["pid"] == shared_daemon.pid


def test_a_workers_calls_go_to_the_daemon_that_its_job_named(start, shared_daemon):
    job = start("exec sh", BATCH["pbs"], GPUD_SOCKET="")
    job.run(f"export GPUD_SOCKET={shared_daemon.socket}")
    nested = "import gpud, support; print(gpud.isolated(support.status)()['daemon']['pid'])"
    assert job.python(nested) == str(shared_daemon.pid)


def test_variables_from_elsewhere_do_not_mislead(start, shared_daemon):
    assert start("exec sh", {"JOB_ID": "12"}).daemon()["pid"] == shared_daemon.pid
    assert "-slurm-7-" in start(TASK, SLURM | BATCH["pbs"]).daemon()["socket"]
    outer = start("exec sh", BATCH["pbs"], GPUD_SOCKET="").daemon()["socket"]
    assert "-pbs-13-" in start("exec sh", {"PBS_JOBID": "13"}, GPUD_SOCKET=outer).daemon()["socket"]


@pytest.fixture
def enter(start, on_demand, folder):
    """Starts a shell in which `folder/own/name` reads differently, as a container's files do."""
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("cannot make namespaces")
    (folder / "own").mkdir()
    (folder / "own/name").write_text("host")

    def enter(name, flags=""):
        shell = start(f"exec unshare --mount {flags} sh", {}, XDG_RUNTIME_DIR=str(folder))
        if name != "host":
            shell.run(f"mount -t tmpfs none {folder}/own && printf {name} > {folder}/own/name")
        shell.seen = lambda **options: shell.run(f"$GPUD run -- cat {folder}/own/name", **options)
        return shell

    yield enter
    for socket in on_demand.parent.glob("mounts-*.sock"):
        cli("stop", "--force", "--socket", socket, check=False)


@needs_root
@pytest.mark.parametrize("flags", ["", "--pid --fork --mount-proc"])
def test_workers_see_the_files_of_their_own_container(enter, folder, flags):
    shells = {name: enter(name, flags) for name in ("first", "second", "third")}
    # All at once, so that they race for the usual socket.
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda shell: shell.seen(), shells.values())) == list(shells)
    assert cli("run", "--", "cat", folder / "own/name").stdout == "host"
    daemons = [shell.daemon() for shell in shells.values()]
    assert len({each["socket"] for each in [*daemons, status()["daemon"]]}) == 4
    assert [shell.daemon() for shell in shells.values()] == daemons
    for shell in shells.values():
        shell.run("$GPUD stop")


@needs_root
def test_a_namespace_with_the_same_mounts_shares_the_daemon(enter):
    daemon, login = status()["daemon"], enter("host")
    assert (login.seen(), login.daemon()["pid"]) == ("host", daemon["pid"])


@needs_root
def test_such_a_namespace_finds_its_learners_after_a_crash(enter):
    daemon, login = status()["daemon"], enter("host")
    login.python(KEEP)
    os.kill(daemon["pid"], signal.SIGKILL)
    wait_for_exit(daemon["pid"])
    assert "kept" in login.run("$GPUD status")


@needs_root
def test_a_read_only_runtime_directory_is_passed_over(enter, serve, folder):
    daemon = serve("--config", configure(folder, "[access]\nallow_other_namespaces = true"))
    shell, runtime = enter("host"), folder / "own"
    shell.run(f"mount -t tmpfs -o ro none {runtime}")
    command = f"XDG_RUNTIME_DIR={runtime} $GPUD run --socket {daemon.socket} -- echo ran"
    assert shell.run(command) == "ran"


@needs_root
def test_a_container_keeps_its_daemon_through_a_crash_and_the_hosts_exit(enter):
    status()
    shell = enter("inner")
    shell.python(KEEP)
    daemon = shell.daemon()
    cli("stop")
    os.kill(daemon["pid"], signal.SIGKILL)
    wait_for_exit(daemon["pid"])
    assert shell.python("import gpud; print(gpud.apply(gpud.attach('kept'), bool))") == "True"
    assert json.loads(cli("status", "--json").stdout)["learners"] == []


@needs_root
@pytest.mark.parametrize("is_allowed", [False, True])
def test_a_named_daemon_elsewhere_starts_workers_only_if_allowed(enter, serve, folder, is_allowed):
    config = configure(folder, f"[access]\nallow_other_namespaces = {str(is_allowed).lower()}")
    daemon, shell = serve("--config", config), enter("inner")
    assert shell.daemon()["pid"] == daemon.pid
    seen = shell.seen(succeeds=is_allowed)
    assert seen == "host" if is_allowed else "would not see your files" in seen
    assert shell.run(f"env -u GPUD_SOCKET {GPUD} run -- cat {folder}/own/name") == "inner"
