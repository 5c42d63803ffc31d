"""Inside a scheduler's job, whose variables are set by hand. tests/cluster has the real ones."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import GPUD, HERE, PATIENCE, Gpus, cli, eventually, wait_for_exit

SLURM = {"SLURM_JOB_ID": "7", "SLURMD_NODENAME": "node"}
#: Each makes a shell into the first process of a job.
TASK = "export SLURM_TASK_PID=$$; exec sh"
RAY_WORKER = "export RAY_RAYLET_PID=$$; sh; exit"
SHOW_GPUS = "sh -c 'echo \"[$GPUD_GPUS]\"'"
KEEP = """
import gpud, os, workloads
gpud.apply(gpud.learner(workloads.Box, name="kept", keep=True), lambda _: workloads.fork_child())
"""


class Job:
    """A shell that takes one command at a time."""

    def __init__(self, begin, env):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        command = ["sh", "-c", begin]
        self.shell = subprocess.Popen(command, env=env, text=True, start_new_session=True, **pipes)

    def run(self, command, succeeds=True):
        print(f"{{ {command}\n}} </dev/null; echo @@$?", file=self.shell.stdin, flush=True)
        output = ""
        while "@@" not in output:
            line = self.shell.stdout.readline()
            assert line, output
            output += line
        output, _, code = output.rpartition("@@")
        assert (int(code) == 0) == succeeds, output
        return output.strip()

    def python(self, source):
        return self.run(f"{sys.executable} - <<'END'\n{source}\nEND")

    def daemon(self, before=""):
        return json.loads(self.run(f"{before} $GPUD status --json"))["daemon"]

    def end(self):
        self.shell.communicate(timeout=PATIENCE)


@pytest.fixture
def home(folder):
    """Every place where a daemon would put a file."""
    (folder / "home").mkdir()
    return folder / "home"


@pytest.fixture
def start(gpus, home):
    """Starts jobs from a shell that has a daemon of its own, on a node with four GPUs."""
    jobs = []

    def start(begin=TASK, scheduler=SLURM, **variables):
        env = os.environ | dict.fromkeys(("HOME", "TMPDIR", "XDG_RUNTIME_DIR"), str(home))
        env |= {"GPUD": GPUD} | gpus.env
        env["PYTHONPATH"] = os.pathsep.join([str(HERE), *filter(None, sys.path)])
        jobs.append(Job(begin, env | scheduler | variables))
        return jobs[-1]

    yield start
    for job in jobs:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(job.shell.pid, signal.SIGKILL)
        job.shell.wait()


def sockets(daemon):
    return [row for row in Path("/proc/net/unix").read_text().split() if daemon["socket"] in row]


def family(daemon):
    process = psutil.Process(daemon["pid"])
    return [process, *process.children(recursive=True)]


def test_each_task_has_a_daemon_of_its_own_and_its_commands_share_it(start, shared_daemon):
    first, second = start(), start()
    daemon = first.daemon()
    assert daemon["socket"].startswith("@gpud-supervisor-slurm-7-")
    assert len({daemon["pid"], second.daemon()["pid"], shared_daemon.pid}) == 3
    first.python(KEEP)
    assert "kept" in first.run("$GPUD status")
    assert "kept" not in second.run("$GPUD status")
    assert first.daemon("$GPUD run --") == daemon
    assert "kept" in cli("status", "--socket", daemon["socket"]).stdout
    # An orphan, as after `nohup ... &` in a script that has exited.
    orphan = "sh -c '(while kill -0 $$ 2>&-; do sleep 0.01; done; exec $GPUD status) &' | cat"
    assert "kept" in first.run(orphan)


def test_a_socket_that_the_job_itself_names_is_used(start, shared_daemon, folder):
    job = start()
    assert job.daemon("GPUD_JOB=off")["pid"] == shared_daemon.pid
    (folder / "link").symlink_to(shared_daemon.socket)
    assert job.daemon(f"GPUD_SOCKET={folder}/link")["pid"] == shared_daemon.pid


def test_a_salloc_shell_is_not_in_the_job(start, shared_daemon):
    assert start(scheduler={"SLURM_JOB_ID": "7"}).daemon()["pid"] == shared_daemon.pid


def test_a_job_gets_only_its_own_gpus(start):
    job = start(CUDA_VISIBLE_DEVICES="2,3")
    both = f"[{Gpus.uuid(2)},{Gpus.uuid(3)}]"
    assert job.run(f"$GPUD run --gpus 2 -- {SHOW_GPUS}") == both
    assert job.run(f"env -u CUDA_VISIBLE_DEVICES $GPUD run --gpus 2 -- {SHOW_GPUS}") == both
    assert job.run(f"CUDA_VISIBLE_DEVICES=3 $GPUD run -- {SHOW_GPUS}") == f"[{Gpus.uuid(3)}]"
    nested = f"$GPUD run --device cuda:1 -- $GPUD run -- {SHOW_GPUS}"
    assert job.run(nested) == f"[{Gpus.uuid(3)}]"
    assert "no GPU" in job.run(f"$GPUD run --device {Gpus.uuid(0)} -- true", succeeds=False)
    for other in ("0", "2,1", Gpus.uuid(0)):
        refusal = job.run(f"CUDA_VISIBLE_DEVICES={other} $GPUD run -- true", succeeds=False)
        assert 'outside Slurm job 7, which has "2,3"' in refusal


def test_a_job_with_no_gpu_runs_on_the_cpu(start):
    job = start()
    assert job.run(f"$GPUD run -- {SHOW_GPUS}") == "[]"
    assert "0 visible" in job.run("$GPUD run --device cuda -- true", succeeds=False)
    assert "--gpus" in job.run("CUDA_VISIBLE_DEVICES=0 $GPUD run -- true", succeeds=False)
    assert start(GPUD_JOB_GPUS="1").run(f"$GPUD run -- {SHOW_GPUS}") == f"[{Gpus.uuid(1)}]"


def test_a_ray_worker_inside_slurm_follows_the_gpus_of_each_task(start):
    job = start(f"export SLURM_TASK_PID=$$; {RAY_WORKER}")
    assert job.daemon()["socket"].startswith("@gpud-supervisor-ray-")
    for gpu in (1, 2):
        seen = job.run(f"CUDA_VISIBLE_DEVICES={gpu} $GPUD run -- {SHOW_GPUS}")
        assert seen == f"[{Gpus.uuid(gpu)}]"
    assert job.run(f"$GPUD run -- {SHOW_GPUS}") == "[]"


def test_a_job_submitted_from_a_worker_is_another_job(start):
    outer = start(RAY_WORKER, {}).daemon()
    assert outer["socket"].startswith("@gpud-supervisor-ray-")
    inner = start(RAY_RAYLET_PID=str(outer["pid"]), GPUD_SOCKET=outer["socket"]).daemon()
    assert inner["socket"].startswith("@gpud-supervisor-slurm-7-")


def test_workers_stay_in_the_jobs_cgroup_and_see_its_variables(start):
    job = start(SLURM_ARRAY_TASK_ID="3")
    show = "sh -c 'echo $SLURM_JOB_ID $SLURM_ARRAY_TASK_ID; cat /proc/self/cgroup'"
    assert job.run(f"$GPUD run -- {show}") == job.run(show)
    assert job.daemon()["no_cgroup_reason"] == "workers stay in the cgroup of Slurm job 7"


def test_a_sweep_in_a_job_runs_one_task_for_each_of_its_gpus(start):
    source = "from gpud._client.executor import default_workers; print(default_workers(None, 1))"
    assert start(CUDA_VISIBLE_DEVICES="2,3").python(source) == "2"
    assert start().python(source) == "1"


def test_a_warning_signal_to_the_whole_job_harms_nothing(start):
    job = start()
    job.python(KEEP)
    daemon = job.daemon()
    for each in family(daemon):
        each.send_signal(signal.SIGUSR1)
    assert job.python("import gpud; print(gpud.apply(gpud.attach('kept'), bool))") == "True"
    assert job.daemon() == daemon


def test_a_learner_in_a_job_outlives_its_daemon(start):
    job = start()
    job.python(KEEP)
    before = json.loads(job.run("$GPUD status --json"))
    os.kill(before["daemon"]["pid"], signal.SIGKILL)
    wait_for_exit(before["daemon"]["pid"])
    found = job.python("import gpud; print(gpud.info(gpud.attach('kept')).pid)")
    assert int(found) == before["learners"][0]["pid"]


@pytest.mark.parametrize(
    "ending", ["exit", "kill the group", "terminate all", "kill all", "kill the daemon first"]
)
def test_a_job_leaves_nothing_however_it_ends(start, home, ending):
    job = start(RAY_WORKER, {}) if ending == "kill the group" else start()
    job.python(KEEP)
    job.run(f"$GPUD put {__file__}")
    daemon = job.daemon()
    processes = family(daemon)
    assert {"gpud-holder", "gpud-keeper"} < {each.name() for each in processes}
    assert sockets(daemon)
    if ending == "kill the daemon first":
        processes[0].kill()
        wait_for_exit(daemon["pid"])
    if ending.endswith("all"):
        for each in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill() if ending == "kill all" else each.terminate()
    elif ending == "kill the group":
        os.killpg(job.shell.pid, signal.SIGKILL)
    else:
        job.end()
    wait_for_exit(*(each.pid for each in processes))
    eventually(lambda: not sockets(daemon))
    assert list(home.iterdir()) == []
    refusal = cli("status", "--socket", daemon["socket"], check=False).stderr
    assert "ends with it" in refusal


def test_only_a_job_serves_on_an_abstract_socket():
    refusal = cli("serve", "--socket", "@gpud-test", check=False).stderr
    assert "a job's own daemon" in refusal
