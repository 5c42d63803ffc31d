"""A worker's import repeats no request, whoever sends it and whichever program follows it."""

import contextlib
import http.server
import re
import shutil
import socket
import ssl
import subprocess
import sys
import threading

import pytest
import second_runs

run = second_runs.run


class Recorder(http.server.BaseHTTPRequestHandler):
    """Each answer has the count of requests for its path, so a second one would show."""

    protocol_version = "HTTP/1.1"

    def answer(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(self.path)
        body = str(self.server.seen.count(self.path)).encode()
        body *= 300_000 if "large" in self.path else 1
        if "dropped" in self.path:
            self.close_connection = True
            return
        self.send_response(200)
        self.send_header("Set-Cookie", f"user={self.path}; Path=/")
        if "cookie" in self.path:
            body = self.headers["Cookie"].encode()
        if "chunked" in self.path:
            self.send_header("Transfer-Encoding", "chunked")
            body = b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body)
        elif "endless" in self.path:
            self.send_header("Connection", "close")
        else:
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(body * (self.command != "HEAD"))

    do_GET = do_HEAD = do_POST = do_DELETE = do_put = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def server(scheme, tmp_path):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Recorder) as found:
        found.seen, found.url = [], f"{scheme}://127.0.0.1:{found.server_port}"
        if scheme == "https":
            if not shutil.which("openssl"):
                pytest.skip("needs openssl")
            make = "openssl req -x509 -nodes -subj /CN=test -keyout pem -out pem -newkey ed25519"
            subprocess.run(make.split(), cwd=tmp_path, check=True, capture_output=True)
            (context := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tmp_path / "pem")
            found.socket = context.wrap_socket(found.socket, server_side=True)
        threading.Thread(target=found.serve_forever, args=[0.01]).start()
        yield found
        found.shutdown()


REQUESTS = """
import concurrent.futures, ctypes, http.client, os, socket, ssl, subprocess, sys, threading
import urllib.request
def open_(end="", method="GET", data=None):
    request = urllib.request.Request(f"{URL}/{__name__}{end}", data, method=method)
    return urllib.request.urlopen(request, context=ssl._create_unverified_context())
def ask(*given):
    with open_(*given) as answer: return answer.read().decode()
def keep(value):
    # gpud cannot give the worker the client's value in place of this one.
    global got
    got = lambda: value
def or_else(*given):
    try: return ask(*given)
    except OSError as error: return type(error).__name__
def kept_alive():
    global LINE
    secure = {"context": ssl._create_unverified_context()} if "https" in URL else {}
    kind = http.client.HTTPSConnection if secure else http.client.HTTPConnection
    LINE = kind(*ADDRESS, **secure)
    return [again(each) for each in ("", "/chunked", "")]
def again(end): return LINE.request("GET", f"/{__name__}{end}") or LINE.getresponse().read()
def retry():
    while True:
        try: return ask(f"?{os.getpid()}")
        except Exception: pass
def swallow():
    try: ask(f"?{os.getpid()}")
    except: pass
def in_a_thread(job): (thread := threading.Thread(target=job)).start(), thread.join()
def first_time():
    is_first = not os.path.exists(__name__)
    return open(__name__, "a").close() or is_first
def natively():
    with socket.create_connection(ADDRESS) as own:
        line = f"GET /{__name__} HTTP/1.0\\r\\n\\r\\n".encode()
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
def by_asyncio(end):
    import asyncio
    async def get():
        secure = ssl._create_unverified_context() if "https" in URL else None
        reader, writer = await asyncio.open_connection(*ADDRESS, ssl=secure)
        writer.write(f"GET /{__name__}{end} HTTP/1.0\\r\\n\\r\\n".encode())
        whole = reader.readuntil(b"\\n0\\r\\n\\r\\n") if "chunked" in end else reader.read()
        return (await whole).split(b"\\r\\n\\r\\n")[1]
    return asyncio.run(get())
def buffered():
    file = socket.create_connection(ADDRESS).makefile("wb")
    file.write(b"put /buffered HTTP/1.0\\n\\n")
    # What has failed to be flushed is tried again when the file is closed.
    sys.left = file
    file.flush(), socket.socket(fileno=os.dup(file.fileno())).recv(1)
def with_itself():
    with socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname()) as own, server.accept()[0] as other:
            own.send(b"?"), by_libc(own, b"?"), other.send(b"!"), by_libc(other, b"!")
def command():
    code = f"import urllib.request as r; r.urlopen('{URL}/{__name__}')"
    return [sys.executable, "-ISc", code]
"""
#: By module, what it makes of its answers.
ANSWERED = {
    "reading": "ask(), ask(), ask('', 'HEAD'), ask('/chunked'), ask('/endless')",
    "changing": "ask('', 'POST', b'a'), ask('', 'POST', b'b'), ask('', 'DELETE')",
    "large": "len(text := ask()), set(text), open_('/status').status",
    "failing": "or_else('/dropped')",
    "alive": "kept_alive()",
    "pooled": "list(concurrent.futures.ThreadPoolExecutor().map(ask, '123'))",
    "looping": "by_asyncio('/chunked'), 'https' in URL or by_asyncio('/endless')",
    "nesting": "ask(), __import__('nested').got(), ask()",
    "evaluated": "eval('ask()', {'ask': ask})",
}


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_request_gets_the_answer_that_the_clients_got(run, server):
    start = f"URL, ADDRESS = {server.url!r}, {server.server_address}{REQUESTS}"
    source = f"""
        for name in {list(ANSWERED)}:
            here = __import__(name).got()
            __import__("reading").ask("/between")
            print((there := gpud.apply(learn, lambda _: __import__(name).got())) == here or there)
            __import__("reading").ask("/between")
        print(gpud.apply(learn, lambda _: __import__("alive").again("")))
        import socket
        print(socket.socket.recv)
    """
    modules = {name: f"{start}keep(({line}))" for name, line in ANSWERED.items()}
    *same, later, method = run(source, nested=f"{start}keep(ask())", **modules)
    assert (same, later) == (["True"] * len(ANSWERED), "b'3'")
    assert "_socket.socket" in method
    marks = [at for at, path in enumerate(server.seen) if path == "/reading/between"]
    assert marks[1::2] == [at + 1 for at in marks[::2]]


#: By module, a line whose request the worker has no answer to.
UNANSWERED = {
    "different": "ask(f'?{os.getpid()}')",
    "other_body": "ask('', 'POST', b'%d' % os.getpid())",
    "retrying": "retry()",
    "swallowing": "swallow()",
    "threaded": "in_a_thread(swallow)",
    "large_unread": "LEFT = open_()",
    "more": "first_time() or ask(), ask()",
}
PLAIN = {
    "native": "natively()",
    "unknown": "unknown(socket.socket.sendall)",
    "unknown_native": "unknown(by_libc)",
    "raw": "unknown(socket.socket.sendall, b'GET ')",
    "buffered": "buffered()",
    "in_parts": "unknown(lambda own, line: own.sendmsg([line[:2], line[2:]]))",
    "from_a_file": "unknown(by_sendfile)",
    "commanding": "subprocess.call(command(), stderr=subprocess.DEVNULL)",
}
ENCRYPTED = {"encrypting": "encrypted()", "looping": "by_asyncio(f'?{os.getpid()}')"}


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_any_other_request_is_refused(run, server, scheme):
    askers = UNANSWERED | PLAIN if scheme == "http" else ENCRYPTED
    start = f"URL, ADDRESS = {server.url!r}, {server.server_address}{REQUESTS}"
    source = f"""
        for name in {[*askers, "fewer"]}:
            __import__(name)
            print(name + ".py again" in (said := load(name)) and "__main__" in said or said)
        __import__("alone"), print(repr(load("alone")))
        gpud.apply(learn, lambda _: bool(vars(sys).pop("left", None)))
    """
    lines = askers | {"fewer": "first_time() and ask(), ask()", "alone": "with_itself()"}
    found = run(source, **{name: start + last for name, last in lines.items()})
    assert found == [*["True"] * (len(askers) + 1), "''"]
    assert [re.split("[/?]", each)[1] for each in server.seen] == [*askers, "fewer", "fewer"]


@pytest.mark.parametrize("scheme", ["http"])
def test_a_module_that_was_imported_before_gpud(no_torch, tmp_path, server, monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    start = f"URL = {server.url!r}{REQUESTS}"
    (tmp_path / "early.py").write_text(f"{start}ask()")
    (tmp_path / "hub.py").write_text(f"{start}ask('/model/resolve/main/config.json')")
    (tmp_path / "first.py").write_text(f"import os, gpud\n{start}keep(ask())")
    source = """import early, hub, first, gpud, socket
learn = gpud.learner(dict)
print(gpud.apply(learn, lambda _: first.got()), "recv" in vars(socket.socket))
gpud.apply(learn, lambda _: bool(hub.URL))
gpud.apply(learn, lambda _: bool(early.URL))
"""
    ended = subprocess.run([sys.executable, "-c", source], cwd=tmp_path, capture_output=True)
    assert b"early.py again would repeat a GET to /early" in ended.stderr
    assert b"write `import gpud` above" in ended.stderr
    assert [each.split("/")[1] for each in server.seen] == ["early", "hub", "first", "hub"]
    assert ended.stdout == b"1 False\n"


@pytest.mark.parametrize("scheme", ["http"])
def test_a_module_that_makes_a_learner_and_one_that_is_reloaded(run, server):
    start = f"URL = {server.url!r}{REQUESTS}keep(ask())\n"
    maker = """
import gpud
def look(_): return got()
if not os.path.exists("made"):
    open("made", "w").close(), print(gpud.apply(gpud.learner(dict), look))
"""
    source = """
        import importlib, maker, again
        for _ in range(2):
            print(gpud.apply(learn, lambda _: again.got())), importlib.reload(again)
    """
    assert run(source, maker=start + maker, again=start) == ["1", "1", "2"]
    assert server.seen == ["/maker", *["/again"] * 3]


@pytest.mark.parametrize("scheme", ["http"])
def test_a_snapshot_has_the_answers_that_the_worker_has_used(run, server, tmp_path):
    start = f"URL = {server.url!r}{REQUESTS}"
    source = """
        __import__("large"), __import__("unused")
        look = lambda _: __import__("large").got()
        gpud.apply(learn, look), gpud.checkpoint(learn, "saved"), gpud.park(learn)
        print(gpud.apply(learn, look), gpud.apply(learn, lambda _: __import__("unused").got()))
    """
    found = run(source, large=start + "keep(len(ask()))", unused=start + "keep(ask())")
    assert (found, server.seen) == (["300000 1"], ["/large", "/unused"])
    saved = (tmp_path / "saved").read_bytes()
    assert (b"user=/large" in saved, b"user=/unused" in saved) == (True, False)


@pytest.mark.parametrize("scheme", ["http"])
def test_a_failed_reload_leaves_the_answers(run, server):
    source = """
        import importlib, again
        os.environ["FAILS"] = "1"
        try: importlib.reload(again)
        except ZeroDivisionError: del os.environ["FAILS"]
        print(again.got(), gpud.apply(learn, lambda _: again.got()))
    """
    last = "keep((ask(), 1 / ('FAILS' not in os.environ))[0])"
    assert run(source, again=f"URL = {server.url!r}{REQUESTS}{last}") == ["1 1"]


@pytest.mark.parametrize("scheme", ["http"])
def test_a_server_that_has_gone_since(run, server):
    start = f"URL = {server.url!r}{REQUESTS}"
    gone = f"""{start}
def serve():
    with listener, listener.accept()[0] as peer:
        peer.recv(9999), peer.send(b"HTTP/1.0 200 OK\\r\\n\\r\\nup")
listener = socket.create_server(("127.0.0.1", 0))
URL = f"http://127.0.0.1:{{listener.getsockname()[1]}}"
(thread := threading.Thread(target=serve)).start()
open("url", "w").write(URL)
"""
    source = """
        exec(open("gone.py").read(), serving := {})
        import asker, once
        serving["thread"].join()
        print("cannot reach" in load("asker"), repr(load("once")))
    """
    asker = f"{start}URL = open('url').read()\nkeep(or_else())"
    once = f"{start}first_time() and ask('/file'), ask()"
    assert run(source, gone=gone, asker=asker, once=once) == ["True ''"]


def test_a_module_that_looks_at_a_stopped_commands_status(run):
    lines = {
        "testing": "if os.system('rm results 2>&-'): pass",
        "catching": "try: subprocess.check_call(['rm', 'results'], stderr=-3)\nexcept: pass",
        "ignoring": "os.system('(echo > results) 2>&-')\nOK = os.system('true')",
        "probing": "HAS_IT = os.system('false > /dev/null') == 0",
    }
    source = f"""
        for name in {list(lines)}:
            open("results", "w").close(), __import__(name), open("results", "w").close()
            print(name + ".py again" in load(name), os.path.exists("results"))
    """
    found = run(source, **{name: f"import os, subprocess\n{e}" for name, e in lines.items()})
    assert found == ["True True", "True True", "False True", "False True"]


LIBRARIES = """
import functools, pandas, requests
SESSION = requests.Session()
SESSION.get(f"{URL}/login")
@functools.cache
def load(): return requests.get(f"{URL}/config").json()
CONFIG, table = load(), pandas.read_csv(f"{URL}/table", header=None)
table[0] *= 2
def look(_): return CONFIG, table[0].tolist(), SESSION.get(f"{URL}/cookie").text
"""


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["http"])
def test_requests_and_pandas(run, server):
    source = 'print(gpud.apply(learn, __import__("data").look))'
    assert run(source, data=f"URL = {server.url!r}{LIBRARIES}") == ["(1, [2], 'user=/login')"]
    assert server.seen == ["/login", "/config", "/table", "/cookie"]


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
    texts = {"counting": b"SELECT version()", "drawing": b"SELECT nextval('runs')"}
    with socket.create_server(("127.0.0.1", 0)) as server:
        start = f"ADDRESS = {server.getsockname()}{STATEMENTS}"
        source = """
            for name in "counting", "drawing":
                __import__(name), print("nextval()" in load(name))
        """
        found = run(source, **{name: f"{start}ask({text})" for name, text in texts.items()})
        seen = [server.accept()[0].recv(99)[5:-1] for _ in range(4)]
    assert (found, seen) == (["False", "True"], [texts["counting"]] * 2 + [texts["drawing"], b""])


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
