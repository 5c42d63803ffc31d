"""Fixtures and helpers for the tests that train through the CLI and gRPC."""

import contextlib
import fcntl
import importlib
import json
import os
import re
import runpy
import select
import struct
import subprocess
import sys
import tempfile
import termios
import time
from pathlib import Path

import pyte
import pytest
from support import GPUD, HERE, PATIENCE, ROOT, Daemon, cli

DIGITS = ROOT / "examples/digits"
#: Makes this interpreter the default one, wherever the binary is.
_ENV = {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_WAIT_POLICY": "passive",
}


@pytest.fixture(scope="module")
def module_daemon():
    """Apart from the shared one, since what the CLI makes outlives a test's session."""
    with tempfile.TemporaryDirectory(prefix="gpud-") as folder:
        daemon = Daemon(Path(folder, "s"), env=_ENV)
        yield daemon
        daemon.stop()


@pytest.fixture(autouse=True)
def daemon(own_session, module_daemon, monkeypatch, tmp_path):
    for name, value in (_ENV | {"GPUD_SOCKET": str(module_daemon.socket)}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    yield module_daemon
    socket = ("--socket", module_daemon.socket)
    cli("destroy", "--all", *socket)
    for handle in report("handles", *socket):
        cli("rm", handle["id"], *socket, check=False)


@pytest.fixture
def digits(tmp_path):
    runpy.run_path(DIGITS / "make_data.py")["main"](tmp_path)
    (tmp_path / "model.py").write_bytes((DIGITS / "model.py").read_bytes())


@pytest.fixture(scope="module")
def stubs(tmp_path_factory):
    """The folder of the modules that grpcio-tools generates from the schema."""
    folder = tmp_path_factory.mktemp("stubs")
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT}/proto/gpud/v1", "gpud.proto"]
    subprocess.run([*protoc, "--python_out=.", "--grpc_python_out=."], cwd=folder, check=True)
    return folder


class Api:
    """A plain grpcio client, with a session."""

    def __init__(self, socket):
        self.grpc, self.pb = importlib.import_module("grpc"), importlib.import_module("gpud_pb2")
        options = [("grpc.default_authority", "localhost")]
        self.channel = self.grpc.insecure_channel(f"unix:{socket}", options)
        self.stub = importlib.import_module("gpud_pb2_grpc").GpudStub(self.channel)
        self.session = self.stub.OpenSession(self.pb.OpenSessionRequest()).id

    def put(self, path, session=None):
        data, session = Path(path).read_bytes(), session or self.session
        piece = self.pb.UploadRequest(session=session, label=str(path), data=data, last=True)
        return self.stub.UploadHandle(iter([piece])).id

    def create(self, source, **model):
        model = self.pb.Model(source=self.put(source), **model)
        request = self.pb.CreateLearnerRequest(session=self.session, model=model)
        return self.stub.CreateLearner(request).id

    def train(self, learner, data, **options):
        request = self.pb.TrainRequest(learner=learner, data={"handle": data}, **options)
        return self.stub.Train(request, timeout=PATIENCE)

    @contextlib.contextmanager
    def fails(self, code, text):
        with pytest.raises(self.grpc.RpcError) as caught:
            yield caught
        assert (caught.value.code().name, text in caught.value.details()) == (code, True), (
            caught.value
        )


@pytest.fixture
def api(daemon, stubs, monkeypatch):
    monkeypatch.syspath_prepend(stubs)
    # grpcio's fork handlers can hang the `subprocess` calls of these tests.
    monkeypatch.setenv("GRPC_ENABLE_FORK_SUPPORT", "0")
    api = Api(daemon.socket)
    with api.channel:
        yield api
        api.stub.CloseSession(api.pb.CloseSessionRequest(session=api.session))


def report(*args):
    return json.loads(cli(*args, "--json").stdout)


def train(*args):
    """The report of each step."""
    return [json.loads(line) for line in cli("train", *args, "--json").stdout.splitlines()]


def losses(*args):
    return [step["loss"] for step in train(*args)]


_VARYING = {
    r"addmm: ": "",
    r"\b([hl])-[0-9a-f]{10}\b": r"\1-ID",
    r"in [\d.]+ s\b": "in T s",
    r"freed [\d.]+ \w+": "freed SIZE",
    r"loss \d[\d.e-]*": "loss X",
    r"accuracy [\d.]+%": "accuracy X%",
    r"at step \d+": "at step N",
    r"USER +SESSION": "USER  SESSION",
    r"(?m) +\S+ +kept( +yes)?$": r"  USER  kept\1",
}


class Transcript:
    """Commands with all that they print, compared with a file. UPDATE_SNAPSHOTS=1 rewrites it."""

    def __init__(self, name):
        self._path, self._text = HERE / "transcripts" / f"{name}.txt", ""

    def __call__(self, *args):
        done = cli(*args, check=False)
        errors = "".join(f"! {line}\n" for line in done.stderr.splitlines())
        status = f"[exit {done.returncode}]\n" if done.returncode else ""
        self._text += f"$ gpud {' '.join(map(str, args))}\n{done.stdout}{errors}{status}\n"
        return done.stdout.strip()

    def check(self):
        text = self._text.replace(os.getcwd(), ".")
        for pattern, replacement in _VARYING.items():
            text = re.sub(pattern, replacement, text)
        if os.environ.get("UPDATE_SNAPSHOTS"):
            self._path.write_text(text)
        assert text == self._path.read_text()


class Terminal:
    """A command on a pseudo-terminal, and the screen that a user would see."""

    def __init__(self, *args, **env):
        self._fd, theirs = os.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        command = ["setsid", "--ctty", GPUD, *map(str, args)]
        env = os.environ | {"TERM": "xterm"} | env
        self.process = subprocess.Popen(command, env=env, **streams)
        os.close(theirs)
        self._screen, self.raw = pyte.Screen(120, 24), b""
        self._stream = pyte.ByteStream(self._screen)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self._fd)

    def type(self, keys):
        os.write(self._fd, keys.encode())

    def expect(self, pattern):
        deadline = time.monotonic() + PATIENCE
        while not (found := re.search(pattern, text := "\n".join(self._screen.display))):
            assert time.monotonic() < deadline and self._read(), text
        return found

    def finish(self):
        while self._read():
            pass
        return self.process.wait(PATIENCE)

    def _read(self):
        with contextlib.suppress(OSError):
            if select.select([self._fd], [], [], PATIENCE)[0]:
                data = os.read(self._fd, 1 << 16)
                self.raw += data
                self._stream.feed(data)
                return bool(data)
        return False
