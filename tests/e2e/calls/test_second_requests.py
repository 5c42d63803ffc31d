"""A worker's import repeats no request, whoever sends it and whichever program follows it."""

import contextlib
import http.server
import shutil
import socket
import ssl
import subprocess
import threading

import pytest
import second_runs

run = second_runs.run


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
