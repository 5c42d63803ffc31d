"""What a worker's import leaves running repeats nothing, and still does the worker's own work."""

import concurrent.futures
import shutil
import socket
import ssl
import subprocess
import textwrap
import threading

import grpc
import pytest
import second_runs

run = second_runs.run

LIBRARY = """
import asyncio, concurrent.futures, logging, os, queue, sched, socket, threading, time
import atexit, weakref
def at_exit(job, *given): atexit.register(job, *given)
def start(target, *given): threading.Thread(target=target, args=given, daemon=True).start()
def write(name):
    with open("written", "a") as file: print(name, os.getpid(), file=file)
def when_told(job, *given):
    while not os.path.exists("go"): time.sleep(0.3)
    try: job(*given)
    except OSError: pass
def beat(name): start(when_told, write, name)
def later(job, *given): start(when_told, job, *given)
def weakly(job, reference=weakref.ref): later(lambda found=reference(job): found()())
def consume(jobs):
    while True: jobs.get()()
def loop():
    start((found := asyncio.new_event_loop()).run_forever)
    return found
"""
REGISTRY = """
import library
JOBS = []
library.later(lambda: [job() for job in JOBS])
"""
JOB = """
import asyncio, concurrent.futures, library, multiprocessing, os, queue, threading, time
def write(): library.write(__name__)
def stubborn():
    try: library.when_told(int)
    finally: write()
def idle(jobs):
    while not os.path.exists("go"):
        try: jobs.get(timeout=0.3)
        except queue.Empty: pass
    write()
async def wait():
    while not os.path.exists("go"): await asyncio.sleep(0.3)
    write()
def beside(target, *given): threading.Thread(target=target, args=given).start()
"""
#: By module, a line that has the module's name written once there is a file `go`.
JOBS = {
    "given_data": "library.beat(__name__)",
    "weak": "library.weakly(write)",
    "sleeping": "beside(stubborn)",
    "relayed": "library.start(library.consume, Q := queue.Queue()), library.later(Q.put, write)",
}
MORE_JOBS = {
    "registered": "import registry; registry.JOBS.append(write)",
    "awaited": "asyncio.run_coroutine_threadsafe(wait(), library.loop())",
    "idling": "beside(idle, queue.Queue())",
    "pooled": "concurrent.futures.ThreadPoolExecutor().submit(stubborn)",
    "submitted": "(P := concurrent.futures.ThreadPoolExecutor(1)).submit(int).result()\n"
    "library.later(P.submit, write)",
    "woken": "library.later((E := threading.Event()).set), beside(lambda: (E.wait(), write()))",
    "simple": "library.start(library.consume, Q := queue.SimpleQueue())\n"
    "library.later(Q.put, write)",
    "looped": "library.later(library.loop().call_soon_threadsafe, write)",
    "held_up": "library.start(lambda: __import__(__name__).stubborn())",
    "started": "library.later(library.start, write)",
    "commanded": "library.later(os.system, f'echo {__name__} $PPID >> written')",
    "kept_open": "library.later(os.write, os.open('written', os.O_WRONLY | os.O_APPEND),"
    "f'{__name__} {os.getpid()}\\n'.encode())",
    "forked": "multiprocessing.get_context('fork').Process("
    "target=lambda: (library.beat(__name__), threading.Event().wait()), daemon=True).start()",
}
START = """
import time
sys.path.append(os.path.abspath("site-packages"))
open("written", "w").close()
def wait_for_refusals(names):
    while names:
        try: learn.get("state"), time.sleep(0.005)
        except gpud.TransferError as error:
            assert "__main__" in str(error), error
            names = [each for each in names if f"/{each}.py again" not in str(error)]
def traced(_):
    statuses = (open(f"/proc/{e}/status").read() for e in os.listdir("/proc/self/task"))
    return sum("TracerPid:\\t0" not in each for each in statuses)
def wait_for_lines(count):
    while len(lines := open("written").readlines()) < count: time.sleep(0.01)
    return lines
"""


@pytest.fixture
def late(run, tmp_path):
    (installed := tmp_path / "site-packages").mkdir()
    (installed / "library.py").write_text(LIBRARY)
    (installed / "registry.py").write_text(REGISTRY)
    return lambda source, **modules: run(START + textwrap.dedent(source), **modules)


@pytest.mark.parametrize(
    "jobs", [JOBS, pytest.param(MORE_JOBS, marks=pytest.mark.slow)], ids=["some", "others"]
)
def test_what_an_import_starts_acts_only_in_the_caller(late, jobs):
    source = f"""
        learn["state"] = 1
        for name in {list(jobs)}: __import__(name), print(load(name), end="")
        open("go", "w").close(), wait_for_refusals({list(jobs)})
        print(*sorted(each.split()[0] for each in wait_for_lines({len(jobs)})), learn.get("state"))
    """
    found = late(source, **{name: JOB + line for name, line in jobs.items()})
    assert found == [" ".join([*sorted(jobs), "1"])]


ORDINARY = """
import asyncio, concurrent.futures, library, logging, os, queue, threading, time
from library import write
def serve():
    while True:
        try: job = JOBS.get(timeout=0.05)
        except queue.Empty: continue
        write(job), JOBS.task_done()
def watch():
    while True: LOG.warning("%s", os.getpid()), print(end=""), time.sleep(0.1)
async def tick():
    while True: await asyncio.sleep(0.3)
async def write_soon(): await asyncio.sleep(0.001), write("loop")
JOBS, PLAIN, DONE = queue.Queue(), queue.Queue(), threading.Event()
(LOG := logging.Logger("log")).addHandler(logging.FileHandler("log"))
library.start(serve), library.start(watch), library.start(library.consume, PLAIN)
asyncio.run_coroutine_threadsafe(tick(), LOOP := library.loop())
(POOL := concurrent.futures.ThreadPoolExecutor(1)).submit(int)
def logged(): return open("log").read().split().count(str(os.getpid()))
def work(_):
    for _ in range(2): JOBS.put("timed"), JOBS.join(), time.sleep(0.1)
    PLAIN.put(lambda: (write("plain"), DONE.set())), DONE.wait()
    POOL.submit(write, "pool").result()
    asyncio.run_coroutine_threadsafe(write_soon(), LOOP).result()
    (own := threading.Thread(target=write, args=["own"])).start(), own.join()
    os.system("echo command >> written")
    before = logged()
    while logged() == before: time.sleep(0.01)
"""


def test_the_workers_own_work_is_done_beside_a_late_thread(late):
    source = """
        gpud.apply(learn, __import__("ordinary").work), learn.clear(), learn.clear()
        print(*(each.split()[0] for each in open("written")))
    """
    assert late(source, ordinary=ORDINARY) == ["timed timed plain pool loop own command"]


@pytest.mark.slow
def test_work_that_is_stopped_is_reported_each_time(late):
    batches = """
        import library, threading, time
        def flush():
            while True:
                try: PENDING and library.write(PENDING.pop())
                except OSError: TRIED.release()
                time.sleep(0.01)
        def give(_): PENDING.append("job"), TRIED.acquire()
        PENDING, TRIED = [], threading.Semaphore(0)
        library.start(flush)
    """
    source = """
        for _ in range(2):
            gpud.apply(learn, __import__("batches").give)
            try: learn.clear()
            except gpud.TransferError as error: print("written" in str(error), learn.clear())
    """
    assert late(source, batches=batches) == ["True None"] * 2


@pytest.mark.slow
def test_a_thread_that_has_done_the_workers_work_does_none_for_a_late_thread(late):
    job = """
        import library, threading
        def serve():
            while DUE.acquire():
                try: library.write("job")
                finally: DONE.release()
        def give(_): DUE.release(), DONE.acquire()
        DUE, DONE = threading.Semaphore(0), threading.Semaphore(0)
        library.start(serve), library.later(DUE.release)
    """
    source = """
        gpud.apply(learn, __import__("job").give)
        before = len(open("written").readlines())
        open("go", "w").close(), wait_for_refusals(["job"])
        print(len(wait_for_lines(before + 1)) - before)
    """
    assert late(source, job=job) == ["1"]


@pytest.mark.slow
def test_the_workers_end_waits_only_for_its_own_work(late, tmp_path):
    job = """
        import concurrent.futures, library, queue, threading, time
        def loop():
            while not STOP.wait(0.01): pass
        STOP, JOBS = threading.Event(), queue.Queue()
        threading.Thread(target=loop).start(), concurrent.futures.ThreadPoolExecutor().submit(loop)
        def finish(): JOBS.get() and (time.sleep(0.5), library.write("last"))
        threading.Thread(target=finish).start()
        def give(_): JOBS.put(True)
    """
    source = 'gpud.apply(learn, (job := __import__("job")).give), job.STOP.set(), job.JOBS.put(0)'
    late(source, job=job)
    assert (tmp_path / "written").read_text().startswith("last")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_an_encrypted_heartbeat_is_sent_only_by_the_caller(late, tmp_path):
    make = "openssl req -x509 -nodes -subj /CN=test -keyout pem -out pem -newkey ed25519"
    subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
    (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tmp_path / "pem")
    # A client that closes with a ticket unread would reset the connection.
    context.num_tickets, seen = 0, []

    def serve():
        for own in [context.wrap_socket(server.accept()[0], True) for _ in range(2)]:
            with own:
                seen.append(own.recv(10))

    with socket.create_server(("127.0.0.1", 0)) as server:
        (serving := threading.Thread(target=serve, daemon=True)).start()
        job = f"""
            import library, socket, ssl
            own = socket.create_connection({server.getsockname()})
            OWN = ssl._create_unverified_context().wrap_socket(own)
            library.later(OWN.sendall, b"POST /beat HTTP/1.0\\r\\n\\r\\n")
        """
        source = """
            __import__("job"), load("job"), open("go", "w").close(), wait_for_refusals(["job"])
            [each.join() for each in __import__("threading").enumerate() if "told" in each.name]
        """
        late(source, job=job), serving.join()
    assert seen == [b"POST /beat", b""]


COUNTING = """
import library, time, types
N, STATS, SEEN, LAST = 0, types.SimpleNamespace(n={"a": 0}), [], None
def by_name():
    global N
    N += 1
def by_item():
    STATS.n["a"] = STATS.n["a"] + 1
def by_method(seen=SEEN):
    seen.append(1)
def harmless():
    global LAST
    own = []
    own.append(1)
    LAST = "set"
def count():
    for job in harmless, by_name, by_item, by_method:
        try: job()
        except OSError: pass
    DONE.set()
DONE = library.threading.Event()
library.later(count)
def wait(_): DONE.wait()
def read(_): return N, STATS.n["a"], SEEN, LAST
"""


def test_a_thread_adds_to_shared_variables_only_in_the_caller(late):
    source = """
        job = __import__("job")
        gpud.apply(learn, lambda _: (job.read(0), open("go", "w").close(), job.wait(0))[2])
        job.wait(0), wait_for_refusals(["job"])
        print(gpud.apply(learn, job.read), job.read(0))
    """
    assert late(source, job=COUNTING) == ["(1, 1, [1], 'set') (1, 1, [1], 'set')"]


DUTIES = """
import atexit, library, os, signal, weakref
def say(text): os.system(f"echo {text} >> written")
class Plain:
    def __del__(self, system=os.system): system("echo del >> written")
class Buffering:
    def __init__(self): self.file, self.rows = open("rows", "a"), []
    def __del__(self): self.file.writelines(self.rows), self.file.close()
PLAIN, BUFFERING = Plain(), Buffering()
weakref.finalize(PLAIN, os.system, "echo finalize >> written")
CLOSE = weakref.finalize(PLAIN, say, "called")
CLOSE.atexit = False
library.at_exit(say, "hook")
signal.signal(signal.SIGINT, lambda *_: (say("ctrl-c"), signal.default_int_handler(0, None)))
def work(_, caller):
    BUFFERING.file.write("row"), CLOSE()
    os.kill(caller, signal.SIGINT), library.threading.Event().wait()
"""


def test_finalisers_and_the_handler_of_ctrl_c_run_once(late, tmp_path):
    source = """
        try: gpud.apply(learn, __import__("job").work, os.getpid())
        except KeyboardInterrupt: learn.clear()
    """
    late(source, job=DUTIES)
    found = sorted((tmp_path / "written").read_text().split())
    assert found == ["called", "ctrl-c", "del", "finalize", "hook"]
    assert (tmp_path / "rows").read_text() == "row"


CLIENT = """
import grpc, library, os
CHANNEL = grpc.insecure_channel(os.environ["SERVER"], [("grpc.enable_http_proxy", 0)])
ASK = CHANNEL.unary_unary("/s/echo")
def ask(_): return ASK(b"a") + ASK.future(b"b").result()
def beat():
    try: ASK(b"beat")
    except grpc.RpcError: pass
    DONE.set()
DONE = library.threading.Event()
library.later(beat)
"""


@pytest.mark.parametrize("run", ["tracer"], indirect=True)
def test_a_grpc_channel_works_for_the_worker_alone(late, monkeypatch):
    seen = []
    echo = grpc.unary_unary_rpc_method_handler(lambda text, _: seen.append(text) or text)
    handlers = [grpc.method_handlers_generic_handler("s", {"echo": echo})]
    server = grpc.server(concurrent.futures.ThreadPoolExecutor(2), handlers)
    monkeypatch.setenv("SERVER", f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}")
    source = """
        job = __import__("job")
        print(*(gpud.apply(learn, job.ask) for _ in range(3)))
        open("go", "w").close(), job.DONE.wait(), wait_for_refusals(["job"])
    """
    server.start()
    try:
        assert late(source, job=CLIENT) == ["b'ab' b'ab' b'ab'"]
    finally:
        server.stop(None).wait()
    assert seen == [b"a", b"b"] * 3 + [b"beat"]


DRIVER = """
#include <pthread.h>
#include <unistd.h>
static void *tick(void *none) { for (;;) usleep(100000); }
void start(void) { pthread_t thread; pthread_create(&thread, 0, tick, 0); }
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize("run", ["tracer"], indirect=True)
def test_a_drivers_thread_is_let_go_whatever_its_name(late, tmp_path):
    names = {"driver": "libnvidia-mock.so", "other": "libother.so"}
    for file in names.values():
        build = ["cc", "-shared", "-fPIC", "-pthread", "-xc", "-", "-o", tmp_path / file]
        subprocess.run(build, input=DRIVER, text=True, check=True)
    source = """
        for name in "driver", "other":
            __import__(name), load(name), print(gpud.apply(learn, traced))
    """
    modules = {k: f"import ctypes; ctypes.CDLL('./{v}').start()" for k, v in names.items()}
    assert late(source, **modules) == ["0", "1"]


WATCHING = """
import library, watchfiles
def watch():
    for _ in watchfiles.watch("watched"): library.write("seen")
library.start(watch)
"""


@pytest.mark.slow
def test_a_watcher_of_files_acts_only_in_the_caller(late):
    pytest.importorskip("watchfiles")
    source = """
        os.mkdir("watched"), __import__("job"), load("job")
        def touch():
            while True: open("watched/file", "w").close(), time.sleep(0.2)
        __import__("library").start(touch), wait_for_refusals(["job"])
        print({int(each.split()[1]) for each in wait_for_lines(1)} == {os.getpid()}, flush=True)
        os._exit(0)
    """
    assert late(source, job=WATCHING) == ["True"]


TIMER = """
#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <time.h>
#include <unistd.h>
static sem_t due, asked, done;
static void *serve(void *none) {
    for (struct timespec end = {time(0) + 600};;)
        if (!sem_timedwait(&asked, &end))
            write(open("written", O_WRONLY | O_APPEND), "asked\\n", 6), sem_post(&done);
}
void ask(void) { sem_post(&asked), sem_wait(&done); }
static void *act(void *none) {
    sem_wait(&due), write(open("written", O_WRONLY | O_APPEND), "native\\n", 7);
    return none;
}
static void *count(void *none) {
    while (access("go", F_OK)) usleep(10000);
    sem_post(&due);
    return none;
}
void start(void) {
    pthread_t thread;
    sem_init(&due, 0, 0), sem_init(&asked, 0, 0), sem_init(&done, 0, 0);
    pthread_create(&thread, 0, act, 0), pthread_create(&thread, 0, count, 0);
    pthread_create(&thread, 0, serve, 0);
}
"""


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_native_thread_acts_only_if_the_worker_asks(late, tmp_path, request):
    build = ["cc", "-w", "-shared", "-fPIC", "-pthread", "-xc", "-", "-o", tmp_path / "native.so"]
    subprocess.run(build, input=TIMER, text=True, check=True)
    source = """
        __import__("job"), load("job"), open("go", "w").close(), wait_for_refusals(["job"])
        wait_for_lines(1), gpud.apply(learn, lambda _: __import__("job").NATIVE.ask() and None)
        try: learn.clear(), learn.clear()
        except gpud.TransferError: print("refused")
        print(*open("written").read().split())
    """
    job = "import ctypes; (NATIVE := ctypes.CDLL('./native.so')).start()"
    # The listener does not see who has woken a thread.
    is_traced = request.node.callspec.params["run"] == "tracer"
    assert late(source, job=job) == (["native asked"] if is_traced else ["refused", "native"])


@pytest.mark.slow
def test_a_heartbeat_is_sent_only_by_the_caller(late):
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        job = f"""
            import library, socket
            library.later(socket.socket(type=2).sendto, b"beat", {server.getsockname()})
        """
        source = """
            __import__("job"), load("job"), open("go", "w").close(), wait_for_refusals(["job"])
            [each.join() for each in __import__("threading").enumerate() if "told" in each.name]
        """
        late(source, job=job)
        assert server.recv(9) == b"beat"
        with pytest.raises(BlockingIOError):
            server.recv(9, socket.MSG_DONTWAIT)


@pytest.mark.slow
def test_a_thread_that_may_write_to_a_mapped_file_is_refused(late):
    job = """
        import library, numpy as np
        COUNT = np.memmap("count", mode="r+", shape=(1,))
        def count(): COUNT[0] += 1
        library.later(count)
    """
    source = """
        open("count", "wb").write(bytes(1)), __import__("job")
        print(*("mapped file" in load("job") for _ in range(2)))
    """
    assert late(source, job=job) == ["True True"]


@pytest.mark.slow
@pytest.mark.parametrize("run", ["tracer"], indirect=True)
def test_the_tracer_stays_only_with_what_can_wake_by_itself(late):
    resting = """
        import concurrent.futures, library, queue, numpy as np
        np.ones((300, 300)) @ np.ones((300, 300))
        library.start(library.consume, queue.Queue()), library.loop()
        (POOL := concurrent.futures.ThreadPoolExecutor(1)).submit(int)
    """
    source = """
        for name in "resting", "job":
            __import__(name), load(name), print(gpud.apply(learn, traced))
    """
    assert late(source, resting=resting, job="import library; library.later(int)") == ["0", "1"]


@pytest.mark.slow
@pytest.mark.parametrize("run", ["tracer"], indirect=True)
def test_a_pool_of_processes_that_wakes_by_itself_does_the_workers_work(late):
    job = """
        import joblib, pathlib
        joblib.Parallel(2)(joblib.delayed(abs)(n) for n in range(4))
        def work(_):
            write = joblib.delayed(pathlib.Path("written").write_text)
            return joblib.Parallel(2)(write("x") for _ in range(6))
    """
    source = 'print(gpud.apply(learn, __import__("job").work), learn.clear())'
    assert late(source, job=job) == [f"{[1] * 6} None"]


@pytest.mark.slow
def test_progress_bars_and_event_writers_work_and_are_parked(late):
    pytest.importorskip("tensorboard")
    job = """
        import glob, io, os, tqdm
        from tensorboard.summary import Writer
        list(tqdm.tqdm(range(3), file=io.StringIO()))
        WRITER = Writer(f"runs{os.getpid()}")
        def size(): return sum(map(os.path.getsize, glob.glob("runs*/*")))
        def step(_):
            before = size()
            WRITER.add_scalar("loss", 1.0, 0), WRITER.flush()
            return size() > before
    """
    source = """
        print(gpud.apply(learn, step := __import__("job").step))
        gpud.park(learn), print(gpud.apply(learn, step), gpud.apply(learn, step))
    """
    assert late(source, job=job) == ["True", "True True"]
