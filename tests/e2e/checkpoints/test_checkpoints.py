"""A checkpoint is a whole learner in a file, which is itself whole or absent."""

import json
import os
import resource
import signal
import struct
import subprocess
import sys
import threading
import zlib
from pathlib import Path

import gpud
import pytest
from gpud._system import whole_files
from support import PATIENCE, cli, finish, script, start_script, wait_for_exit
from workloads import MIB, Box


@pytest.fixture(autouse=True)
def here(no_torch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


WALKER = """
import random
open("imports", "a").write("x")
STRIDE = 3

class Walker:
    def __init__(self, table):
        self.table, self.place, self.log = table, 0, open("walk.log", "w")

    def walk(self, steps):
        for _ in range(steps):
            self.place += STRIDE * random.random() + int(self.table[-1])
            print(self.place, file=self.log, flush=True)
        return self.place
"""


def test_it_goes_on_exactly_under_another_daemon_directory_and_interpreter(serve, tmp_path):
    (first := tmp_path / "first").mkdir()
    (first / "walker.py").write_text(WALKER)
    source = """
        import numpy, walker
        table = gpud.share(numpy.ones(20 << 20, numpy.uint8))
        learn = gpud.learner(walker.Walker, table, seed=1)
        learn.walk(2)
        pid = gpud.info(learn).pid
        gpud.checkpoint(learn, "../run.gpud")
        assert gpud.info(learn).pid == pid
        print(learn.walk(3))
    """
    unbroken = script(source, cwd=first)
    log = (first / "walk.log").read_text()
    first.rename(tmp_path / "gone")
    (tmp_path / "env").symlink_to(sys.prefix)
    serve()
    source = """
        learn = gpud.restore("run.gpud")
        print(learn.walk(3))
        gpud.park(learn)
        paths = gpud.apply(learn, lambda own: sys.path)
        assert not any(each.startswith(sys.argv[1]) for each in paths), paths
    """
    assert script(source, f"{sys.prefix}/lib", python=tmp_path / "env/bin/python") == unbroken
    # Its log is written again as it was, and its module does not run again.
    assert [each.name for each in first.iterdir()] == ["walk.log"]
    assert (first / "walk.log").read_text() == log
    assert not Path("imports").exists()


def test_a_restore_takes_a_learners_options_and_replaces_only_once_it_has_loaded():
    learn = gpud.learner(Box, kwargs={"value": 1}, name="box")
    learn.started = gpud.ref(print)
    with pytest.raises(gpud.TransferError, match=r"learner\.started .* stayed in its client"):
        gpud.checkpoint(learn, "box.gpud")
    del learn.started
    gpud.park(learn)
    cli("checkpoint", gpud.info(learn).id, "box.gpud")
    learn.value = 2
    data = bytearray(Path("box.gpud").read_bytes())
    data[-200] ^= 1
    Path("bad.gpud").write_bytes(data)
    with pytest.raises(gpud.InvalidRequest, match="damaged"):
        gpud.restore("bad.gpud", name="box")
    again = gpud.restore(Path("box.gpud"), name="box", memory="1GiB", recover=0)
    info = gpud.info(again)
    assert (again.value, info.label, info.limit_bytes) == (1, "Box", 1 << 30)
    assert info.recovery.snapshot_time and gpud.info(learn).cause == "a new learner took its name"
    assert gpud.attach("box") is again


def test_a_global_that_the_learner_has_made_its_own_stays_so_when_it_is_restored():
    source = """
        count = 0

        class Counter:
            def add(self):
                global count
                count += 1
                return count

        learn = gpud.learner(Counter)
        learn.add(), learn.add()
        gpud.checkpoint(learn, "counter.gpud")
    """
    script(source)
    assert script("count = 50; print(gpud.restore('counter.gpud').add())") == "3\n"


def test_each_kind_of_bad_file_is_named():
    script("gpud.checkpoint(gpud.learner(bytearray, b'x' * (16 << 20)), 'good')")
    good = Path("good").read_bytes()

    def flipped(at):
        return good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]

    later = b"gpudpark\x09".ljust(48, b"\0")
    files = {
        "not a checkpoint": [b"", b"PK\3\4" + good[4:]],
        "damaged: it ends within its header": [good[:5], good[:30]],
        "damaged: it is cut short": [good[:100], good[:-1]],
        "damaged: its header fails": [flipped(8), flipped(33)],
        "damaged: the block at byte 0": [flipped(60)],
        "damaged: the block at byte 8388608": [flipped(9 * MIB)],
        "damaged: the block at byte 16777216": [flipped(len(good) - 200), flipped(len(good) - 1)],
        "has format 9.*\n.*install the release": [later + struct.pack("<I", zlib.crc32(later))],
    }
    for message, contents in files.items():
        for content in contents:
            Path("bad").write_bytes(content)
            with pytest.raises(gpud.InvalidRequest, match=message):
                gpud.restore("bad")
    os.mkfifo("pipe")
    paths = {"missing": "cannot read", ".": "not a checkpoint", "pipe": "not a checkpoint"}
    for path, message in (paths | {"": "cannot be", "a\0": "cannot be", 5: "takes a path"}).items():
        with pytest.raises(gpud.InvalidRequest, match=message):
            gpud.restore(path)


def test_other_libraries_are_refused_by_name_unless_they_are_allowed(tmp_path, monkeypatch):
    (site := tmp_path / "site-packages").mkdir()
    monkeypatch.setenv("PYTHONPATH", f"{site}:{os.environ.get('PYTHONPATH', '')}")
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    (site / "shapes.py").write_text("__version__ = '1.0'\nclass Square:\n    sides = 4")
    script("import shapes; gpud.checkpoint(gpud.learner(shapes.Square), 'square')")
    source = """
        for allowed in False, True:
            try:
                print(gpud.restore("square", any_libraries=allowed).sides)
            except gpud.DaemonError as error:
                print(str(error).splitlines()[0].partition("square ")[2])
    """
    (site / "shapes.py").write_text("__version__ = '2.0'\nclass Square:\n    sides = 'four'")
    assert script(source) == "was written with other libraries: shapes 1.0 (here 2.0)\nfour\n"
    (site / "shapes.py").unlink()
    refused, tried = script(source).splitlines()
    assert "shapes 1.0 (here it cannot be imported" in refused and "does not load" in tried


def test_an_older_file_survives_a_refusal_a_full_disk_and_a_kill():
    learn = gpud.learner(Box, kwargs={"value": 1})
    Path("folder").mkdir()
    Path("link").symlink_to("folder/run")
    gpud.checkpoint(learn, "link")
    (file := Path("folder/run")).chmod(0o640)
    before = file.read_bytes()

    def is_intact():
        return file.read_bytes() == before and os.listdir("folder") == ["run"]

    for path, why in {
        "no/run": "No such file",
        "folder": "not a regular",
        "/dev/null": "not a",
    }.items():
        with pytest.raises(gpud.DaemonError, match=f"cannot write .*: .*{why}"):
            gpud.checkpoint(learn, path)

    def limit(own, nbytes):
        own.data = os.urandom(24 * MIB)
        resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, -1))

    # The limit holds for memfds too, which take a few MiB for the imported test modules.
    gpud.apply(learn, limit, 16 * MIB)
    with pytest.raises(gpud.DaemonError, match=r"cannot write .*\n.*make room"):
        gpud.checkpoint(learn, file)
    gpud.apply(learn, limit, -1)
    learn.run(lambda: threading.Thread(target=signal.pause, name="idler", daemon=True).start())
    with pytest.raises(gpud.DaemonError, match="would lack the running thread 'idler'"):
        gpud.checkpoint(learn, file)
    assert is_intact()
    written = json.loads(
        cli("checkpoint", gpud.info(learn).id, "link", "--with-loss", "--json").stdout
    )
    assert written == {"path": str(file.resolve()), "nbytes": file.stat().st_size}
    assert Path("link").is_symlink() and file.stat().st_mode & 0o777 == 0o640
    before = file.read_bytes()

    learn.value = 2
    learn.run(lambda: setattr(os, "fsync", lambda _: os.kill(os.getpid(), signal.SIGKILL)))
    pid = gpud.info(learn).pid
    with pytest.raises(gpud.WorkerDied):
        gpud.checkpoint(learn, file, with_loss=True)
    wait_for_exit(pid)
    assert is_intact() and gpud.restore(file).value == 1


def test_where_files_need_a_name_a_killed_writers_draft_is_removed_later(monkeypatch):
    # As on NFS, and as a kernel without the flag takes it.
    monkeypatch.setattr(whole_files, "_O_TMPFILE", os.O_DIRECTORY)
    with whole_files.Draft("run") as abandoned:
        (name,) = os.listdir()
        with whole_files.Draft("run") as second:
            os.write(second.fd.fileno(), b"whole")
            assert second.commit() == 5 and sorted(os.listdir()) == [name, "run"]
        # A kill lets go of the lock, and leaves the file.
        abandoned.fd.close()
        with whole_files.Draft("run"):
            assert name not in os.listdir()
    assert os.listdir() == ["run"] and Path("run").read_bytes() == b"whole"


def test_a_draft_keeps_the_files_group_and_replaces_none_that_is_read_only():
    (file := Path("run")).write_bytes(b"old")
    group = 4321 if os.geteuid() == 0 else max(os.getgroups(), default=os.getegid())
    os.chown(file, -1, group)
    with whole_files.Draft("run") as draft:
        draft.commit()
    assert file.stat().st_gid == group
    file.chmod(0o444)
    with pytest.raises(gpud.DaemonError, match="it is read-only"):
        whole_files.Draft("run")


def test_a_file_that_the_learner_reads_and_writes_is_never_overwritten():
    def make():
        import numpy

        return Box(replay=numpy.memmap("replay", numpy.uint8, "w+", shape=100))

    def write(own, value):
        own.replay[0] += value
        return int(own.replay[0])

    learn = gpud.learner(make)
    gpud.apply(learn, write, 1)
    gpud.checkpoint(learn, "run")
    gpud.apply(learn, write, 10)
    with pytest.raises(gpud.DaemonError, match=r"replay open.*no longer what it was\n.*move it"):
        gpud.restore("run")
    os.rename("replay", "later")
    assert gpud.apply(gpud.restore("run"), write, 1) == Path("replay").read_bytes()[0] == 2


def test_a_file_that_has_grown_is_unchanged_only_if_it_is_a_log():
    Path("input").write_text("one ")
    learn = gpud.learner(lambda: Box(input=open("input"), notes=open("notes", "w+")))  # noqa: SIM115
    gpud.checkpoint(learn, "run")
    Path("input").write_text("one two")
    Path("notes").write_text("later work")
    with pytest.raises(gpud.DaemonError, match=r"notes open.*no longer what it was"):
        gpud.restore("run")
    os.rename("notes", "later")
    assert gpud.apply(gpud.restore("run"), lambda own: own.input.read()) == "one "


ON_A_SMALL_DISK = """
import gpud, os, pytest, subprocess
from gpud._client.binary import find_binary

try:
    learn = gpud.learner(bytearray, b"old")
    gpud.checkpoint(learn, "small/run")
    free = os.statvfs("small").f_bavail
    learn.extend(os.urandom(4 << 20))
    with pytest.raises(gpud.DaemonError, match=r"No space left on device\\n.*make room"):
        gpud.checkpoint(learn, "small/run")
    assert os.listdir("small") == ["run"] and os.statvfs("small").f_bavail == free
    assert gpud.fetch(gpud.restore("small/run")) == b"old" and len(learn) == 3 + (4 << 20)
finally:
    subprocess.run([find_binary(), "stop", "--force"])
"""


@pytest.mark.slow
def test_an_older_file_survives_a_disk_that_is_really_full(folder):
    Path("small").mkdir()
    mount = "unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=2m none small && exec "$@"', "sh"
    if subprocess.run([*mount, "true"]).returncode:
        pytest.skip("cannot mount a tmpfs")
    # A daemon of its own starts on demand, and so has that mount.
    env = os.environ | {"GPUD_SOCKET": str(folder / "own")}
    command = *mount, sys.executable, "-c", ON_A_SMALL_DISK
    subprocess.run(command, env=env, check=True, timeout=PATIENCE)


@pytest.mark.slow
def test_ctrl_c_gives_a_checkpoint_up_and_keeps_the_learner(fifo):
    source = """
        import os
        from workloads import Box, announce

        def hold_up(own, fifo):
            import time
            truncate = os.ftruncate
            os.ftruncate = lambda *args: (announce(fifo), time.sleep(2), truncate(*args))

        learn = gpud.learner(Box, kwargs={"n": 1})
        gpud.apply(learn, hold_up, sys.argv[1])
        try:
            gpud.checkpoint(learn, "run")
        except KeyboardInterrupt:
            print(learn.n, os.listdir())
    """
    client = start_script(source, fifo)
    fifo.read_text()
    client.send_signal(signal.SIGINT)
    assert finish(client) == "1 ['fifo']\n"
