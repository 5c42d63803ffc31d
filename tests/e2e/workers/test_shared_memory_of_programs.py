"""Named shared memory that other Python programs make under a learner."""

import os
import subprocess
import sys

import gpud
from support import GPUD, cli, eventually

PROGRAM = """
import multiprocessing, time
from multiprocessing import resource_tracker, shared_memory
made, kept = (shared_memory.SharedMemory(None, True, 8) for _ in range(2))
resource_tracker.unregister(kept._name, "shared_memory")
lock = multiprocessing.get_context("spawn").Lock()
print(made.name, "sem." + lock._semlock.name[1:], kept.name, flush=True)
time.sleep(600)
"""


def check_removed_by(destroy, line):
    *names, kept = line.split()
    assert set(names) <= set(os.listdir("/dev/shm"))
    destroy()
    os.remove(f"/dev/shm/{kept}")
    eventually(lambda: set(names).isdisjoint(os.listdir("/dev/shm")))


def test_a_destroy_removes_the_shared_memory_of_commands_and_subprocesses(gpus):
    gpus.serve()
    command = [sys.executable, "-c", PROGRAM]
    run = [GPUD, "run", "--name", "sharer", "--", *command]
    with subprocess.Popen(run, stdout=subprocess.PIPE, text=True) as process:
        check_removed_by(lambda: cli("destroy", "sharer"), process.stdout.readline())

    def start():
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    for device in "cuda", "cpu":
        learn = gpud.learner(start, device=device)
        check_removed_by(learn.destroy, gpud.apply(learn, lambda child: child.stdout.readline()))
