import json
import re
import shutil

import pytest
from slurm_node import slurm
from support import GPUD, ROOT, Gpus, eventually

QUICK = {"GPUD_PRELOAD": ""}
REPORT = """
import json, os, pathlib, gpud

def facts():
    names = ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_PROCID")
    return [pathlib.Path("/proc/self/cgroup").read_text(), *map(os.environ.get, names)]

def look():
    return facts(), os.environ["GPUD_GPUS"], os.environ.get("GPUD_SOCKET")

inside, gpu, socket = gpud.isolated(look)()
assert inside == facts(), (inside, facts())
given = os.environ.get("CUDA_VISIBLE_DEVICES")
print(json.dumps({"gpu": gpu, "given": given, "socket": socket, "cgroup": inside[0]}))
"""
HOLD = """
import gpud, workloads
learner = gpud.learner(workloads.Box, name="kept", keep=True)
gpud.apply(learner, lambda _: (workloads.take_gpu(1 << 30), workloads.fork_child()))
"""
WARNED = """
import signal, threading, gpud
warned = threading.Event()
signal.signal(signal.SIGUSR1, lambda *_: warned.set())
learner = gpud.learner(list, [1, 2])
print("ready")
warned.wait()
print("saved", gpud.share(learner).get())
"""


@pytest.fixture(scope="module", params=["cgroup", "linuxproc", "pgid"])
def cluster(request):
    with slurm(request.param) as node:
        (node.folder / "report.py").write_text(REPORT)
        (node.folder / "hold.py").write_text(HOLD)
        yield node


@pytest.fixture
def node(cluster):
    yield cluster
    cluster.run("scancel", "--user=root")
    eventually(lambda: not cluster.run("squeue", "--noheader"))
    cluster.wait_until_clean()


def reports(text):
    return [json.loads(line) for line in text.splitlines()]


def submit(node, script, *flags):
    return node.run("sbatch", "--parsable", *flags, "--wrap", script, env=QUICK).strip()


def wait_for_line(node, job, line):
    output = node.folder / f"slurm-{job}.out"
    eventually(lambda: output.exists() and line in output.read_text())
    return output.read_text()


def test_the_slurm_example_sweeps_an_array_on_the_gpus_of_each_element(node):
    for name in ("slurm_sweep.sbatch", "slurm_sweep.py"):
        shutil.copy(ROOT / "examples" / name, node.folder)
    job = node.run("sbatch", "--parsable", "--wait", "slurm_sweep.sbatch").strip()
    for element in (0, 1):
        output = (node.folder / f"slurm-{job}_{element}.out").read_text()
        losses, gpus = zip(*re.findall(r"loss (\S+) on (\S+)", output), strict=True)
        assert float(losses[0]) > float(losses[1]) > float(losses[2])
        assert gpus == (Gpus.uuid(element),) * 3


def test_slurm_tasks_on_one_node_each_keep_to_their_gpu_and_cgroup(node):
    wait_for_line(node, submit(node, "echo ready; sleep 600", "--gpus=2"), "ready")
    tasks = ["srun", "--ntasks=2", "--gpus-per-task=1", "python", "report.py"]
    found = reports(node.run(*tasks, env=QUICK))
    assert {each["gpu"] for each in found} == {Gpus.uuid(2), Gpus.uuid(3)}
    assert len({each["socket"] for each in found}) == 2
    if node.tracking == "cgroup":
        assert [each["given"] for each in found] == ["0", "0"]
        assert all("/step_0" in each["cgroup"] for each in found)
    else:
        assert {each["given"] for each in found} == {"2", "3"}


def test_slurm_steps_have_their_own_daemons_and_one_with_no_gpu_gets_none(node):
    script = "python report.py; python report.py; srun --gres=none python report.py"
    job = submit(node, script, "--gres=gpu:1", "--wait")
    first, second, step = reports((node.folder / f"slurm-{job}.out").read_text())
    assert first["socket"] == second["socket"] != step["socket"]
    assert (first["gpu"], step["gpu"]) == (Gpus.uuid(0), "")


def test_a_slurm_job_ignores_the_daemon_and_gpus_of_the_shell_that_submitted_it(node):
    shell = QUICK | {"GPUD_SOCKET": str(node.folder / "mine"), "CUDA_VISIBLE_DEVICES": "3"}
    node.run(GPUD, "status", env=shell)
    try:
        (job,) = reports(node.run("srun", "python", "report.py", env=shell))
        (login,) = reports(node.run("salloc", "python", "report.py", env=shell))
    finally:
        node.run(GPUD, "stop", env=shell)
    assert job["socket"].startswith("@gpud-supervisor-slurm-")
    assert job["gpu"] == ""
    assert login["socket"] == shell["GPUD_SOCKET"]


def test_a_container_in_a_slurm_job_has_its_own_daemon(node):
    inside = "unshare --pid --fork --mount-proc sh -c 'python report.py; python report.py'"
    job = submit(node, f"python report.py; {inside}", "--gpus=1", "--wait")
    host, first, second = reports((node.folder / f"slurm-{job}.out").read_text())
    assert host["socket"] != first["socket"] == second["socket"]
    assert first["gpu"] == Gpus.uuid(0)


def test_learners_survive_slurms_warning_signal(node):
    (node.folder / "warned.py").write_text(WARNED)
    job = submit(node, "srun python -u warned.py")
    wait_for_line(node, job, "ready")
    node.run("scancel", "--signal=USR1", job)
    eventually(lambda: not node.run("squeue", "--noheader"))
    assert (node.folder / f"slurm-{job}.out").read_text().endswith("saved [1, 2]\n")


@pytest.mark.parametrize("ending", ["exit", "scancel", "scancel --signal=KILL", "kill -KILL"])
def test_a_slurm_job_leaves_nothing(node, ending):
    go = node.folder / "go"
    go.unlink(missing_ok=True)
    wait = f"until [ -e {go} ]; do sleep 0.1; done"
    last = "kill -KILL $$" if ending == "kill -KILL" else "true"
    job = submit(node, f"python hold.py; {GPUD} status; echo ready; {wait}; {last}", "--gpus=1")
    assert "kept" in wait_for_line(node, job, "ready")
    for role in ("serve", "holder", "keeper", "fork_server", "@gpud-supervisor-slurm"):
        assert role in str(node.traces())
    node.run(*ending.split(), job) if "scancel" in ending else go.touch()
    node.wait_until_clean()
    eventually(lambda: not node.run("squeue", "--noheader"))
    assert node.run("find", "/sys/fs/cgroup", "-name", "job_*") == ""
    assert node.run("sinfo", "--noheader", "--format=%t").strip() == "idle"
