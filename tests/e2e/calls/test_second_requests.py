"""A worker's import repeats no request, whoever sends it and whichever program follows it."""

import contextlib
import http.server
import os
import shutil
import socket
import ssl
import subprocess
import textwrap
import threading

import pytest
from support import script

START = """
import os, watchers
learn = watchers.learner(os.environ.setdefault("WATCHER", sys.argv[1]))
def load(name):
    try:
        gpud.apply(learn, lambda _: bool(__import__(name)))
    except gpud.TransferError as error:
        return str(error)
    return ""
"""


@pytest.fixture(params=["tracer", pytest.param("listener", marks=pytest.mark.slow)])
def run(request, no_torch, tmp_path):
    def run(source, **modules):
        for name, text in modules.items():
            (tmp_path / f"{name}.py").write_text(textwrap.dedent(text))
        return script(START + textwrap.dedent(source), request.param, cwd=tmp_path).splitlines()

    return run


class Recorder(http.server.BaseHTTPRequestHandler):
    def answer(self):
        self.server.seen.append(self.path)
        self.send_response(200)
        self.end_headers()

    do_GET = do_POST = do_DELETE = do_put = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.HTTPServer(("127.0.0.1", 0), Recorder) as found:
        found.seen = []
        yield found
        found.shutdown()


REQUESTS = """
import asyncio, concurrent.futures, ctypes, os, socket, ssl, subprocess, sys, urllib.request
def ask(method, end=""):
    request = urllib.request.Request(f"{URL}/{__name__}{end}", method=method)
    return urllib.request.urlopen(request, context=ssl._create_unverified_context()).status
def retry():
    while True:
        try: return ask("POST")
        except Exception: pass
def natively():
    with socket.create_connection(ADDRESS) as own:
        line = f"POST /{__name__} HTTP/1.0\\r\\n\\r\\n".encode()
        # As libpq does, it waits for an answer even if that has failed.
        ctypes.CDLL(None).send(own.fileno(), line, len(line), 0), own.recv(1)
def unknown(send, start=b"put "):
    with socket.create_connection(ADDRESS) as own:
        send(own, start + f"/{__name__} HTTP/1.0\\r\\n\\r\\n".encode()), own.recv(1)
def by_libc(own, line): ctypes.CDLL(None).write(own.fileno(), line, len(line))
def by_sendfile(own, line):
    os.write(file := os.open(".", os.O_TMPFILE | os.O_RDWR), line)
    os.sendfile(own.fileno(), file, 0, len(line))
def encrypted():
    # As a native library does, it drives OpenSSL past Python's methods.
    with socket.create_connection(ADDRESS) as own:
        inner = ssl._create_unverified_context()._wrap_socket(own, False)
        inner.do_handshake(), inner.write(f"POST /{__name__} HTTP/1.0\\r\\n\\r\\n".encode())
        inner.read(1)
async def by_asyncio():
    reader, writer = await asyncio.open_connection(*ADDRESS, ssl=ssl._create_unverified_context())
    writer.write(f"GET /{__name__} HTTP/1.0\\r\\n\\r\\n".encode()), await reader.read(1)
def with_itself():
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as own, server.accept()[0] as other:
            own.send(b"?"), by_libc(own, b"?"), other.send(b"!"), by_libc(other, b"!")
def command():
    code = f"import urllib.request as r; r.urlopen('{URL}/{__name__}', b'')"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
"""
#: By module: its last line, and whether its import is refused.
ASKERS = {
    "reading": ("ask('GET')", False),
    "signing_in": ("ask('POST', '/token')", False),
    "posting": ("ask('POST')", True),
    "deleting": ("ask('DELETE')", True),
    "retrying": ("retry()", True),
    "pooled": ("concurrent.futures.ThreadPoolExecutor().submit(ask, 'POST').result()", True),
}


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_no_request_that_changes_a_server_is_repeated(run, tmp_path, server, scheme):
    askers, address = dict(ASKERS), server.server_address
    if scheme == "http":
        askers["native"] = "natively()", True
        askers["unknown"] = "unknown(socket.socket.sendall)", True
        askers["unknown_native"] = "unknown(by_libc)", True
        askers["in_parts"] = "unknown(lambda own, line: own.sendmsg([line[:2], line[2:]]))", True
        askers["native_reading"] = "unknown(by_libc, b'GET '), with_itself()", False
        askers["from_a_file"] = "unknown(by_sendfile)", True
        askers["commanding"] = "command()", True
    elif not shutil.which("openssl"):
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        pytest.skip("needs openssl")
    else:
        askers["encrypting"] = "encrypted()", True
        askers["asynchronous"] = "asyncio.run(by_asyncio())", False
        make = "openssl req -x509 -nodes -subj /CN=test -keyout pem -out pem -newkey ed25519"
        subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
        (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tmp_path / "pem")
        server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    start = f"URL, ADDRESS = '{scheme}://127.0.0.1:{address[1]}', {address}{REQUESTS}"
    source = f"""
        for name in {list(askers)}:
            __import__(name)
            print(name + ".py again" in (said := load(name)) and "__main__" in said)
        print(gpud.apply(learn, lambda _: __import__("reading").ask("POST", "/later")))
    """
    found = run(source, **{name: start + last for name, (last, _) in askers.items()})
    assert found == [*(str(is_refused) for _, is_refused in askers.values()), "200"]
    counts = [sum(path.split("/")[1] == name for path in server.seen[:-1]) for name in askers]
    assert counts == [2 - is_refused for _, is_refused in askers.values()]


SENDERS = """
import ctypes, logging.handlers, multiprocessing.connection, os, socket, subprocess, sys, threading
import gpud, pool
from socket import AF_INET, AF_UNIX, SOCK_DGRAM, SOCK_STREAM
NAME = __name__.encode()
def to(address, kind=SOCK_DGRAM):
    own = socket.socket(AF_UNIX if type(address) is str else AF_INET, kind)
    own.connect(address)
    return own
def natively(own): ctypes.CDLL(None).send(own.fileno(), NAME, len(NAME), 0)
def log():
    record = logging.makeLogRecord({"msg": __name__, "levelname": "INFO"})
    logging.handlers.SysLogHandler(UDP).emit(record)
def with_itself():
    path = f"own{os.getpid()}"
    for family, address in (AF_INET, ("127.0.0.1", 0)), (AF_UNIX, path):
        (server := socket.socket(family, SOCK_DGRAM)).bind(address)
        (own := to(server.getsockname())).send(b"?"), natively(to(server.getsockname()))
    # The listener cannot tell where a child's connection leads.
    if os.environ["WATCHER"] == "tracer":
        with multiprocessing.Manager() as manager: manager.list().append(1)
    (pair := socket.socketpair())[0].send(b"?"), natively(pair[1])
    to(UDP).send(b"<14>" + NAME)
def command(family, kind, address):
    code = f"import _socket; (s := _socket.socket({family}, {kind})).connect({address!r})"
    subprocess.run([sys.executable, "-ISc", f"{code}; s.send({NAME})"], check=True, stderr=-3)
def with_gpud():
    from gpud._runtime import handles
    handles.address and handles.connect(handles.address).close()
    gpud.status(), to(UDP).send(b"<14>" + NAME)
"""
#: By module: its last line, and whether its import is refused.
DATAGRAMS = {
    "udp": ("socket.socket(AF_INET, SOCK_DGRAM).sendto(NAME, UDP)", True),
    "udp_message": ("socket.socket(AF_INET, SOCK_DGRAM).sendmsg([NAME], [], 0, UDP)", True),
    "udp_native": ("natively(to(UDP))", True),
    "unix": ("to('stream', SOCK_STREAM).sendall(NAME)", True),
    "unix_native": ("natively(to('stream', SOCK_STREAM))", True),
    "abstract": ("to(ABSTRACT).send(NAME)", True),
    "abstract_native": ("natively(to(ABSTRACT))", True),
    "older_native": ("natively(pool.OLDER)", True),
    "udp_command": ("command(2, 2, UDP)", True),
    "unix_command": ("command(1, 1, 'stream')", True),
    "old_pool_native": ("pool.POOL.submit(natively, to(UDP))", True),
    "unawaited": ("threading.Thread(target=natively, args=[to(UDP)]).start()", True),
    "old_pool": ("pool.POOL.submit(lambda: to(UDP).send(NAME)).result()", True),
    "logs": ("log()", False),
    "alone": ("with_itself()", False),
    "asking_gpud": ("with_gpud()", False),
}


def test_nothing_is_repeated_over_udp_or_a_unix_socket(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with (
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_UNIX) as unix,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as abstract,
    ):
        udp.bind(("127.0.0.1", 0)), unix.bind("stream"), unix.listen(), abstract.bind("")
        start = f"UDP, ABSTRACT = {udp.getsockname(), abstract.getsockname().decode()}{SENDERS}"
        source = f"""
            __import__("pool")
            gpud.apply(learn, lambda _: bool(__import__("pool")))
            for name in {list(DATAGRAMS)}:
                __import__(name)
                print(name + ".py again" in (said := load(name)) or said)
        """
        pool = f"""
            import concurrent.futures, socket
            (POOL := concurrent.futures.ThreadPoolExecutor(1)).submit(int)
            (OLDER := socket.socket(socket.AF_UNIX, 2)).connect({abstract.getsockname()})
        """
        modules = {name: start + last for name, (last, _) in DATAGRAMS.items()}
        found, seen = run(source, pool=pool, **modules), []
        for server in udp, unix, abstract:
            server.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                while True:
                    data = (unix.accept()[0] if server is unix else server).recv(99)
                    seen.append(data.decode().strip("\0").rpartition(">")[2])
    assert found == ["True" * is_refused for _, is_refused in DATAGRAMS.values()]
    assert [seen.count(name) for name in DATAGRAMS] == [2 - no for _, no in DATAGRAMS.values()]


STATEMENTS = """
import ctypes, socket, struct
def ask(text):
    with socket.create_connection(ADDRESS) as own:
        query = b"Q" + struct.pack(">I", len(text) + 5) + text + b"\\0"
        ctypes.CDLL(None).send(own.fileno(), query, len(query), 0)
"""


@pytest.mark.parametrize("run", ["tracer", "listener"], indirect=True)
def test_a_select_is_repeated_only_if_it_is_known_to_be_pure(run):
    texts = {"counting": b"SELECT count(*) FROM runs", "drawing": b"SELECT nextval('runs')"}
    with socket.create_server(("127.0.0.1", 0)) as server:
        start = f"ADDRESS = {server.getsockname()}{STATEMENTS}"
        source = """
            for name in "counting", "drawing":
                __import__(name), print("nextval()" in load(name))
        """
        found = run(source, **{name: f"{start}ask({text})" for name, text in texts.items()})
        seen = [server.accept()[0].recv(99)[5:-1] for _ in range(4)]
    assert (found, seen) == (["False", "True"], [texts["counting"]] * 2 + [texts["drawing"], b""])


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


LATE = """
import multiprocessing, os, queue, threading, time
from concurrent.futures import ThreadPoolExecutor
def write():
    with open("written", "a") as file: print(__name__, os.getpid(), file=file)
def later():
    while not os.path.exists("go"): time.sleep(0.01)
    write()
def stubborn():
    try:
        while not os.path.exists("go"):
            try: time.sleep(0.01)
            except: pass
    finally: write()
def taking(jobs):
    while True:
        try: job = jobs.get(timeout=0.01)
        except queue.Empty: continue
        return job()
def idling(jobs=queue.Queue()):
    while True:
        try: jobs.get(timeout=0.01)
        except queue.Empty:
            if os.path.exists("go"): return write()
"""
#: By module, a line that has something write the module's name once there is a file `go`.
LATECOMERS = {
    "sleeping": "(LATE := threading.Thread(target=later)).start()",
    "stubborn": "(LATE := threading.Thread(target=stubborn)).start()",
    "idling": "(LATE := threading.Thread(target=idling, daemon=True)).start()",
    "given": "(Q := queue.Queue()).put(later), threading.Thread(target=taking, args=[Q]).start()",
    "timed": "(LATE := threading.Timer(3, later)).start()",
    "pooled": "ThreadPoolExecutor().submit(later)",
    "failing": "threading.Thread(target=later).start(); assert str(os.getpid()) == os.getenv('P')",
    "forked": "multiprocessing.get_context('fork').Process(target=later).start()",
}


@pytest.mark.parametrize(
    "names",
    [["sleeping"], pytest.param(list(LATECOMERS)[1:], marks=pytest.mark.slow)],
    ids=["one", "others"],
)
def test_what_an_import_starts_does_not_act_after_it(run, tmp_path, names):
    source = f"""
        import time
        os.environ["P"] = str(os.getpid())
        open("written", "w").close()
        for name in {names}:
            __import__(name)
            try: print(name + ".py again" in (said := load(name)) and "__main__" in said or said)
            except AssertionError: print(name == "failing")
        open("go", "w").close()
        while len(open("written").readlines()) < {len(names)}: time.sleep(0.01)
        # A worker's normal end waits for its threads and children.
        gpud.destroy(learn)
    """
    found = run(source, **{name: LATE + LATECOMERS[name] for name in names})
    assert found == ["True"] * len(names)
    assert sorted((tmp_path / "written").read_text().split()[::2]) == sorted(names)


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


def test_a_native_client_is_given_no_request(run):
    zmq = pytest.importorskip("zmq")
    with zmq.Context() as context, context.socket(zmq.PULL) as server:
        port = server.bind_to_random_port("tcp://127.0.0.1")
        client = f"""
            import zmq
            def connect(_=None):
                global OUT
                (OUT := zmq.Context.instance().socket(zmq.PUSH)).immediate = 1
                OUT.connect("tcp://127.0.0.1:{port}"), OUT.send(b"hello")
            def finish(_): OUT.send(b"end"), zmq.Context.instance().destroy()
        """
        source = """
            (client := __import__("client")).connect(), gpud.apply(learn, client.connect)
            for name in "job", "other", "ordinary", "own":
                __import__(name), print(name + ".py again" in load(name))
            gpud.apply(learn, client.finish), client.finish(None)
        """
        modules = {
            "job": "import client; client.OUT.send(b'job')",
            "other": "import client; client.OUT.poll(0)",
            "ordinary": "from client import OUT; int()",
            "own": "import zmq; OUT = zmq.Context.instance().socket(zmq.PUSH)\n"
            f"OUT.connect('tcp://127.0.0.1:{port}'), OUT.send(b'own')",
        }
        assert run(source, client=client, **modules) == ["True", "True", "False", "True"]
        found = sorted(server.recv().decode() for _ in range(6))
        assert (found, server.poll(0)) == (["end", "end", "hello", "hello", "job", "own"], 0)


COURIER = """
#include <pthread.h>
#include <unistd.h>
static int orders[2], answers[2], connection;
static void *serve(void *none) {
    for (char order; read(orders[0], &order, 1) == 1; write(answers[1], &order, 1))
        write(connection, &order, 1);
    return none;
}
void start(int given) {
    pthread_t thread;
    connection = given, pipe(orders), pipe(answers), pthread_create(&thread, 0, serve, 0);
}
void send_and_wait(char order) { write(orders[1], &order, 1), read(answers[0], &order, 1); }
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_an_older_native_thread_repeats_no_request(run, tmp_path):
    build = ["cc", "-w", "-shared", "-fPIC", "-pthread", "-xc", "-", "-o", tmp_path / "native.so"]
    subprocess.run(build, input=COURIER, text=True, check=True)
    with socket.socket(type=socket.SOCK_DGRAM) as server:
        server.bind(("127.0.0.1", 0))
        courier = f"""
            import ctypes, socket
            (OWN := socket.socket(type=socket.SOCK_DGRAM)).connect({server.getsockname()})
            (NATIVE := ctypes.CDLL("./native.so")).start(OWN.fileno())
        """
        source = 'for name in "courier", "job": __import__(name), print(bool(load(name)))'
        found = run(source, courier=courier, job="import courier; courier.NATIVE.send_and_wait(1)")
        assert (found, server.recv(9)) == (["False", "True"], b"\x01")
        with pytest.raises(BlockingIOError):
            server.recv(9, socket.MSG_DONTWAIT)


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
