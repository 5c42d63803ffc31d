import importlib.util
import os
import re
import textwrap

import pytest
from machine import machine
from slurm_node import slurm
from support import GPUD, ROOT, Gpus, eventually

RAY = ["python", "-m", "ray.scripts.scripts"]
NODE = ["--node-ip-address=127.0.0.1", "--num-cpus=2", "--object-store-memory=100000000"]
HEAD = ["--head", "--port=6379", "--include-dashboard=false"]
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_TOKEN": os.urandom(32).hex(),
    "RAY_ADDRESS": "127.0.0.1:6379",
    # A busy machine is slow to reuse a worker, and to start Ray's own processes.
    "RAY_idle_worker_killing_time_threshold_ms": "200000",
    "RAY_raylet_start_wait_time_s": "200",
    "RAY_agent_register_timeout_ms": "200000",
    "RAY_worker_register_timeout_seconds": "200",
}
DRIVER = f"""
import json, os, pathlib, subprocess, sys, time, gpud, ray, workloads
ray.init(runtime_env={{"env_vars": {{"GPUD_PRELOAD": ""}}}})

def look():
    return os.environ["GPUD_GPUS"], os.environ["GPUD_SOCKET"]

def report():
    gpu, socket = gpud.isolated(look)()
    status = json.loads(subprocess.check_output([{GPUD!r}, "status", "--json"]))
    assert status["daemon"]["socket"] == socket
    return dict(gpu=gpu, socket=socket, pid=os.getpid(), given=ray.get_gpu_ids())

def uuids(report):
    return [f"GPU-{{each}}{Gpus.uuid(0)[5:]}" for each in report["given"]] or [""]

@ray.remote(num_gpus=1)
class Actor:
    def report(self):
        return report()

    def hold(self):
        self.learner = gpud.learner(workloads.Box, name="kept", keep=True)
        gpud.apply(self.learner, lambda _: (workloads.take_gpu(1 << 30), workloads.fork_child()))
        return os.getpid()
"""


@pytest.fixture(scope="module", autouse=True)
def installed():
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs Ray: pip install ray")


@pytest.fixture(scope="module")
def cluster():
    """Two nodes on one machine, with GPUs 0 and 1, and 2 and 3."""
    with machine() as node:
        node.env |= SETTINGS | {"RAY_TMPDIR": str(node.folder)}
        for role, gpus in ((HEAD, "0,1"), (["--address=127.0.0.1:6379"], "2,3")):
            shell = {"CUDA_VISIBLE_DEVICES": gpus, "GPUD_SOCKET": str(node.home / "gpud.sock")}
            start = " ".join([*RAY, "start", *role, *NODE, "--num-gpus=2"])
            node.run("sh", "-c", f"{start} >log 2>&1 || ! cat log", env=shell)
        yield node


@pytest.fixture
def node(cluster):
    yield cluster
    cluster.wait_until_clean()


def driver(source):
    return "python", "-u", "-c", DRIVER + textwrap.dedent(source)


def test_the_ray_example_sweeps_two_nodes(node):
    output = node.run("python", ROOT / "examples/ray_sweep.py")
    trials = re.findall(r"loss (\S+) on (\S+) of node (\w+); (.*)", output)
    losses = [float(loss) for loss, *_ in trials]
    assert len(losses) == 6
    assert losses == sorted(losses, reverse=True)
    pairs = {(name, int(gpu[4]) // 2) for _, gpu, name, _ in trials}
    assert len(pairs) == len(dict(pairs)) == len(set(dict(pairs).values())) == 2
    assert all("verified" in receipt for *_, receipt in trials), output


def test_a_ray_worker_that_is_reused_follows_each_tasks_gpus(node):
    source = """
    here = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
        ray.get_runtime_context().get_node_id(), soft=False
    )
    task = ray.remote(max_calls=0, scheduling_strategy=here)(report)
    seen = [ray.get(task.options(num_gpus=count).remote()) for count in (1, 2, 0)]
    actor = Actor.options(scheduling_strategy=here).remote()
    seen.append(ray.get(actor.report.remote()))
    seen += [ray.get(task.options(num_gpus=count).remote()) for count in (1, 0, 0.5)]
    assert all(each["gpu"] in uuids(each) for each in seen), seen
    assert [len(each["given"]) for each in seen] == [1, 2, 0, 1, 1, 0, 1], seen
    daemons = {(each["pid"], each["socket"]) for each in seen}
    assert len(daemons) == len(dict(daemons)) == len({each["socket"] for each in seen}), seen
    assert len({(each["pid"], each["gpu"]) for each in seen}) > len(daemons), seen
    """
    node.run(*driver(source))


@pytest.mark.parametrize("ending", ["ray.kill(actor)", "del actor", "os.kill(pid, 9)"])
def test_a_ray_actor_leaves_nothing(node, ending):
    source = f"""
    actor = Actor.remote()
    pid = ray.get(actor.hold.remote())
    input("ready\\n")
    {ending}
    input()
    """
    process = node.start(*driver(source))
    assert "ready\n" in process.stdout, process.stderr.read()
    for role in ("serve", "holder", "keeper", "fork_server", "@gpud-supervisor-ray"):
        assert role in str(node.traces())
    print(file=process.stdin, flush=True)
    node.wait_until_clean()
    process.communicate("\n")
    assert process.returncode == 0


def test_cancelling_a_ray_task_ends_its_worker(node):
    source = """
    def sleep():
        gpud.isolated(workloads.sleep_for_ever)("fifo")

    os.mkfifo("fifo")
    for force in (False, True):
        task = ray.remote(num_gpus=1)(sleep).remote()
        worker = int(pathlib.Path("fifo").read_text())
        ray.cancel(task, force=force)
        while os.path.exists(f"/proc/{worker}"):
            time.sleep(0.05)
    """
    node.run(*driver(source))


def test_ray_inside_slurm_keeps_to_the_jobs_gpus_and_leaves_nothing():
    source = """
    actor = Actor.remote()
    seen = ray.get([actor.report.remote(), ray.remote(report).remote()])
    ray.get(actor.hold.remote())
    print("seen", *(f"[{each['gpu']}] {each['socket']}" for each in seen))
    time.sleep(600)
    """
    with slurm("linuxproc") as node:
        node.env |= SETTINGS | {"RAY_TMPDIR": str(node.folder)}
        other = node.start("srun", "--gpus=3", "sh", "-c", "echo ready; sleep 600")
        assert other.stdout.readline() == "ready\n"
        (node.folder / "driver.py").write_text(driver(source)[-1])
        start = " ".join([*RAY, "start", *HEAD, *NODE, "--num-gpus=1", "--block"])
        wait = "until grep -q 'runtime started' log; do sleep 0.1; done"
        script = f"PYTHONUNBUFFERED=1 {start} >log 2>&1 & {wait}; python -u driver.py"
        job = node.start("srun", "--gpus=1", "--job-name=ray", "sh", "-c", script)
        line = next((line for line in job.stdout if line.startswith("seen")), None)
        ray = r"@gpud-supervisor-ray-\S+"
        assert re.match(rf"seen \[{Gpus.uuid(3)}\] {ray} \[\] {ray}", line or job.stderr.read())
        node.run("scancel", "--name=ray")
        eventually(lambda: job.poll() is not None)
        node.wait_until_clean()
