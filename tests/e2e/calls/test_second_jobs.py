"""A worker's import lets a library keep house, and leaves no job with an older child."""

import textwrap

import pytest
from support import script

pytestmark = pytest.mark.slow

START = """
import os, time, watchers
sys.path.append(os.path.abspath("site-packages"))
learn = watchers.learner(sys.argv[1])
def load(name):
    try:
        gpud.apply(learn, lambda _: bool(__import__(name)))
    except gpud.TransferError as error:
        return "refused" if name + ".py again" in str(error) else str(error)
    return "passed"
"""
LIBRARY = """
import asyncio, functools, logging, sched, threading, time
def start(target, *given): threading.Thread(target=target, args=given, daemon=True).start()
def every(job, *given):
    def again(): job(*given), plan.enter(0.05, 0, again)
    (plan := sched.scheduler()).enter(0.05, 0, again), start(plan.run)
class Periodic:
    def __init__(self): self.log = logging.getLogger("library"); start(self.run)
    def run(self):
        while True: time.sleep(0.05), self.tick()
    def tick(self): pass
@functools.cache
def loop():
    start((found := asyncio.new_event_loop()).run_forever)
    return found
def answer(): return asyncio.run_coroutine_threadsafe(asyncio.sleep(0.01, 42), loop()).result(20)
"""
ALARM = "import signal; signal.signal(14, lambda *_: None), signal.setitimer(0, 600)"
TIMER = "import threading; (LATE := threading.Timer(600, int)).daemon = True; LATE.start()"


@pytest.fixture
def run(no_torch, tmp_path):
    def run(source, watcher="tracer", **modules):
        (installed := tmp_path / "site-packages").mkdir()
        (installed / "library.py").write_text(LIBRARY)
        for name, text in modules.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        return script(START + textwrap.dedent(source), watcher, cwd=tmp_path).splitlines()

    return run


@pytest.mark.parametrize("job", [ALARM, TIMER], ids=["alarm", "timer"])
def test_an_alarm_or_a_timer_is_refused(run, job):
    assert run('__import__("job"), print(load("job"))', job=job) == ["refused"]


def test_a_librarys_housekeeping_stays(run):
    ordinary = """
        import asyncio, concurrent.futures, library, logging, multiprocessing.pool, os, time
        class Format(logging.Formatter):
            def format(self, record): return os.path.basename(record.pathname)
        def prepare(): os.getpid()
        def report(): logging.debug(time.process_time())
        async def short(): await asyncio.sleep(0.05), prepare()
        (HANDLER := logging.StreamHandler()).setFormatter(Format())
        logging.getLogger("library").addHandler(HANDLER)
        library.Periodic(), library.every(report)
        library.loop().call_soon_threadsafe(library.loop().call_later, 600, time.time)
        asyncio.run_coroutine_threadsafe(short(), library.loop())
        (THREADS := multiprocessing.pool.ThreadPool(2, prepare)).apply(prepare)
        (POOL := concurrent.futures.ThreadPoolExecutor(2, initializer=prepare)).submit(prepare)
    """
    assert run('__import__("ordinary"), print(load("ordinary"))', ordinary=ordinary) == ["passed"]


def test_a_module_cannot_hide_the_refusal_of_another(run):
    optional = """
        try: import job
        except Exception: job = None
    """
    source = '__import__("optional"), print("job.py again" in load("optional"))'
    assert run(source, optional=optional, job=ALARM) == ["True"]


def test_a_stopped_thread_takes_no_lock_of_logging_with_it(run):
    source = """
        import logging, threading
        from gpud._runtime import settling
        def work(log):
            try:
                while True: log.warning("busy"), sum(range(300))
            finally: print("went on")
        for _ in range(3):
            (log := logging.Logger("log")).addHandler(handler := logging.FileHandler(os.devnull))
            (thread := threading.Thread(target=work, args=[log], daemon=True)).start()
            time.sleep(0.03), settling._stop(thread), time.sleep(0.03)
            if not handler.lock.acquire(timeout=5): os._exit(1)
            handler.lock.release()
    """
    assert run(source) == []


def test_a_thread_may_wake_the_import_that_is_still_starting_it(run):
    first = """
        import threading
        BEGUN = threading.Event()
        (THREAD := threading.Thread(target=__import__, args=["second"])).start()
        assert BEGUN.wait(10)
    """
    source = """
        def slow_down(_):
            import threading
            start = threading.Thread.start
            threading.Thread.start = lambda self: start(self) or time.sleep(0.5)
        __import__("first").THREAD.join(), gpud.apply(learn, slow_down), print(load("first"))
    """
    second = "import sys; sys.modules['first'].BEGUN.set()"
    assert run(source, first=first, second=second) == ["passed"]


def test_an_import_does_not_wait_for_a_thread_that_has_been_refused(run):
    helper = """
        import queue, threading
        threading.Thread(target=(JOBS := queue.Queue()).get, daemon=True).start()
    """
    job = """
        import helper, threading
        DONE = threading.Event()
        threading.Thread(target=lambda: (helper.JOBS.put(1), DONE.set())).start(), DONE.wait()
    """
    source = '__import__("helper"), load("helper"), __import__("job"), print(load("job"))'
    assert run(source, helper=helper, job=job) == ["refused"]


def test_a_retry_does_not_pass_with_a_stopped_thread(run):
    helper = """
        import queue, threading
        JOBS, DONE = queue.Queue(), queue.Queue()
        def serve():
            while True: DONE.put(JOBS.get()())
        (THREAD := threading.Thread(target=serve, daemon=True)).start()
    """
    job = """
        import mmap, os, time
        from package import helper
        MAP = mmap.mmap(os.open("mapped", os.O_RDWR), 1)
        def wait():
            while not os.path.exists("go"): time.sleep(0.01)
        helper.JOBS.put(wait)
    """
    source = """
        os.mkdir("package"), os.rename("helper.py", "package/helper.py")
        open("package/__init__.py", "w").close(), open("mapped", "w").write("x")
        __import__("job"), print(load("job"), load("job"))
        def ask(_):
            from package import helper
            return helper.JOBS.put(int) or helper.DONE.get(timeout=5)
        print(gpud.apply(learn, ask))
    """
    assert run(source, helper=helper, job=job) == ["refused refused", "0"]


CHILD = """
import logging.handlers, multiprocessing, os, select, socket, subprocess
def start(_=None):
    global ECHO, TEXT, OURS, FAST, BOTH, LOG, SHARED
    ECHO = subprocess.Popen(["tee", "-a", "written"], stdin=-1, stdout=-1)
    TEXT = subprocess.Popen(["tee", "-a", "written"], stdin=-1, stdout=-1, text=True)
    os.set_blocking(ECHO.stdin.fileno(), False)
    OURS, theirs = socket.socketpair()
    subprocess.Popen(["tee", "-a", "written"], stdin=theirs, stdout=theirs)
    (FAST := socket.socketpair())[0].setblocking(False)
    subprocess.Popen(["tee", "-a", "written"], stdin=FAST[1], stdout=FAST[1])
    os.set_blocking((BOTH := os.pipe())[1], False)
    subprocess.Popen(["tee", "-a", "written"], stdin=BOTH[0], stdout=FAST[1])
    SHARED = multiprocessing.get_context("spawn").Queue()
    (LOG := logging.Logger("log")).addHandler(logging.handlers.QueueHandler(SHARED))
def hear(): select.select(FAST[:1], [], []), FAST[0].recv(99)
def finish(_):
    ECHO.communicate(), TEXT.communicate()
"""
ORDER = """
import child, ctypes, subprocess
LIBC, LINE = ctypes.CDLL(None), __name__.encode() + b"\\n"
"""
#: By module, a line that has an older process write the module's name.
ORDERS = {
    "native": "LIBC.write(child.ECHO.stdin.fileno(), LINE, len(LINE)), child.ECHO.stdout.read(1)",
    "paired": "LIBC.send(child.OURS.fileno(), LINE, len(LINE), 0), child.OURS.recv(99)",
    "unblocked": "LIBC.send(child.FAST[0].fileno(), LINE, len(LINE), 0), child.hear()",
    "both_ends": "LIBC.write(child.BOTH[1], LINE, len(LINE)), child.hear()",
    "flushed": "print(__name__, file=child.TEXT.stdin, flush=True)",
    "printed": "print(__name__, file=child.TEXT.stdin)",
    "piped": "subprocess.run(['echo', __name__], stdout=child.ECHO.stdin, check=True)",
}


@pytest.mark.parametrize("watcher", ["tracer", "listener"])
def test_native_code_hands_no_work_to_an_older_process(run, tmp_path, watcher):
    source = f"""
        (child := __import__("child")).start(), gpud.apply(learn, child.start)
        for name in {[*ORDERS, "ordinary"]}:
            __import__(name), print(load(name))
        child.finish(None), gpud.apply(learn, child.finish)
    """
    ordinary = """
        import child, multiprocessing, subprocess
        print(end="", flush=True), subprocess.run(["cat"], input=b"x", capture_output=True)
        child.LOG.warning("loaded"), child.SHARED.get(timeout=5)
        (OWN := multiprocessing.get_context("spawn").Queue()).put(1), OWN.get()
    """
    modules = {name: ORDER + line for name, line in ORDERS.items()}
    found = run(source, watcher, child=CHILD, ordinary=ordinary, **modules)
    assert found == [*["refused"] * len(ORDERS), "passed"]
    assert sorted((tmp_path / "written").read_text().split()) == sorted(ORDERS)
