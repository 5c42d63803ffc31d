"""A worker's import hands no work to an older thread or process, and leaves none behind."""

import os
import textwrap

import pytest
import second_runs

run = second_runs.run


HELPERS = """
import asyncio, logging, logging.handlers, queue, threading, time, types
QUEUE, SIMPLE, EVENT, RECORDS = queue.Queue(), queue.SimpleQueue(), threading.Event(), queue.Queue()
JOBS, TABLE, STATE, PENDING, SETTINGS = [], {}, types.SimpleNamespace(job=None), None, {}
LOOP, DONE = asyncio.new_event_loop(), threading.Semaphore(0)
def write(name):
    with open("written", "a") as file: print(name, file=file)
    DONE.release()
def serve(jobs):
    while True: write(jobs.get())
def wait():
    while EVENT.wait(): EVENT.clear(), write("event")
def take(): return JOBS.pop() if JOBS else TABLE.pop(0, None) or STATE.job or PENDING
def poll():
    global PENDING
    while True:
        if name := take():
            STATE.job = PENDING = None
            write(name)
        time.sleep(0.002)
def give(name):
    global PENDING
    PENDING = name
def start_polling(_=None): threading.Thread(target=poll, daemon=True).start()
for target, *args in (serve, QUEUE), (serve, SIMPLE), (wait,), (LOOP.run_forever,):
    threading.Thread(target=target, args=args, daemon=True).start()
(LOG := logging.Logger("log")).addHandler(logging.handlers.QueueHandler(RECORDS))
logging.handlers.QueueListener(RECORDS).start()
"""
#: By module, a line that has an older thread write the module's name.
HAND_OFFS = {
    "queued": "helpers.QUEUE.put(__name__)",
    "simple": "helpers.SIMPLE.put(__name__)",
    "event": "helpers.EVENT.set()",
    "looped": "helpers.LOOP.call_soon_threadsafe(helpers.write, __name__)",
    "listed": "helpers.JOBS.append(__name__)",
    "keyed": "helpers.TABLE[0] = __name__",
    "assigned": "helpers.STATE.job = __name__",
    "variable": "helpers.PENDING = __name__",
    "given": "helpers.give(__name__)",
    "relayed": "threading.Thread(target=helpers.QUEUE.put, args=[__name__]).start()",
}


def test_no_work_is_handed_to_an_older_thread(run, tmp_path):
    source = f"""
        helpers = __import__("helpers")
        print(repr(load("helpers")))
        helpers.start_polling(), gpud.apply(learn, helpers.start_polling)
        for name in {list(HAND_OFFS)}:
            __import__(name), helpers.DONE.acquire()
            print(name + ".py again" in (said := load(name)) and "__main__" in said or said)
        __import__("ordinary"), print(repr(load("ordinary")))
    """
    ordinary = """
        import helpers
        helpers.LOG.warning("loaded"), print(end="")
        helpers.SETTINGS["size"] = len(helpers.JOBS) + helpers.QUEUE.qsize()
    """
    modules = {name: f"import helpers, threading\n{line}" for name, line in HAND_OFFS.items()}
    found = run(source, helpers=HELPERS, ordinary=ordinary, **modules)
    assert found == ["''", *["True"] * len(HAND_OFFS), "''"]
    assert (tmp_path / "written").read_text().split() == list(HAND_OFFS)


@pytest.mark.slow
def test_a_process_that_does_not_finish_is_refused(run):
    job = """
        import multiprocessing, time
        fork = multiprocessing.get_context("fork")
        fork.Process(target=time.sleep, args=[99], daemon=True).start()
    """
    assert run('__import__("job"), print("again" in load("job"))', job=job) == ["True"]


def test_a_thread_that_only_waits_for_work_or_logs_stays(run, tmp_path):
    patient = """
        import logging, queue, threading, time
        class Writer:
            def __init__(self):
                self.jobs, self.stop = queue.Queue(), threading.Event()
                threading.Thread(target=self.run, daemon=True).start()
            def run(self):
                while not self.stop.is_set():
                    try:
                        job = self.jobs.get(timeout=0.01)
                    except queue.Empty:
                        continue
                    with open("written", "a") as file: file.write(job)
                    self.jobs.task_done()
        def report(): logging.debug(f"{time.process_time():.1f} s")
        def watch():
            while True: report(), time.sleep(0.01)
        WRITER, LOADED = Writer(), []
        threading.Thread(target=watch, daemon=True).start()
        threading.Thread(target=lambda: time.sleep(0.05) or LOADED.clear()).start()
        def give(_): WRITER.jobs.put("job"), WRITER.jobs.join()
    """
    run('gpud.apply(learn, __import__("patient").give)', patient=patient)
    assert (tmp_path / "written").read_text() == "job"


CHILDREN = """
import multiprocessing, socket, subprocess
def serve(take):
    while True:
        name = take()
        with open("written", "a") as file: print(name, file=file)
        DONE.release()
def wait(): return EVENT.wait(), EVENT.clear() or "event"
fork = multiprocessing.get_context("fork")
QUEUE, SIMPLE, EVENT, DONE = fork.Queue(), fork.SimpleQueue(), fork.Event(), fork.Semaphore(0)
(OURS, theirs), PAIR, POOL = fork.Pipe(), socket.socketpair(), fork.Pool(1)
for take in QUEUE.get, SIMPLE.get, theirs.recv, lambda: wait()[1]:
    fork.Process(target=serve, args=[take], daemon=True).start()
def start(_=None):
    global CAT
    CAT = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
"""
#: By module, a line that has an older process write the module's name, or do other work.
ORDERS = {
    "queued": "children.QUEUE.put(__name__), children.DONE.acquire()",
    "simple": "children.SIMPLE.put(__name__), children.DONE.acquire()",
    "piped": "children.OURS.send(__name__), children.DONE.acquire()",
    "event": "children.EVENT.set(), children.DONE.acquire()",
    "pooled": "children.POOL.apply_async(int)",
    "buffered": "children.CAT.stdin.write(b'x')",
    "paired": "children.PAIR[0].send(b'x')",
    "direct": "os.write(children.CAT.stdin.fileno(), b'x')",
}


def test_no_work_is_handed_to_an_older_process(run, tmp_path):
    source = f"""
        children = __import__("children")
        children.start(), gpud.apply(learn, children.start)
        for name in {[*ORDERS, "ordinary"]}:
            __import__(name)
            print("hands to" in (said := load(name)) and name + ".py" in said or said)
    """
    ordinary = """
        import multiprocessing, subprocess
        print(end="", flush=True), subprocess.run(["cat"], input=b"x", capture_output=True)
        (OWN := multiprocessing.get_context("spawn").Queue()).put(1), OWN.get()
    """
    modules = {name: f"import children, os\n{line}" for name, line in ORDERS.items()}
    found = run(source, children=CHILDREN, ordinary=ordinary, **modules)
    assert found == [*["True"] * len(ORDERS), ""]
    assert (tmp_path / "written").read_text().split() == list(ORDERS)[:4]


@pytest.mark.parametrize("run", ["listener"], indirect=True)
def test_the_listener_reads_a_forked_child_and_waits_for_no_other(run):
    start = "import multiprocessing, os, subprocess, sys, tempfile\n"
    forking = """
        child = multiprocessing.get_context("fork").Process(target=tempfile.TemporaryDirectory)
        child.start(), child.join()
        assert child.exitcode == 0
    """
    # It stands for a library that waits for a child which has failed.
    waiting = """
        import time
        os.spawnlp(os.P_WAIT, "cp", "cp", __file__, copy := str(os.getpid()))
        while not os.path.exists(copy): time.sleep(0.01)
    """
    source = 'for name in "forking", "waiting": __import__(name), print("again" in load(name))'
    modules = {"forking": forking, "waiting": waiting}
    found = run(source, **{name: start + textwrap.dedent(text) for name, text in modules.items()})
    assert found == ["False", "True"]


@pytest.mark.slow
def test_a_command_does_not_outlast_the_import(run, tmp_path):
    os.mkfifo(tmp_path / "go")
    source = """
        __import__("job")
        open("go", "w").close()
        while not os.path.exists("results"): os.sched_yield()
        print("leave a command running" in load("job"))
        try: os.open("go", os.O_WRONLY | os.O_NONBLOCK)
        except OSError: print("nobody waits")
    """
    job = "import os; os.system('(read _ < go; echo >> results) > /dev/null 2>&1 &')"
    assert run(source, job=job) == ["True", "nobody waits"]
