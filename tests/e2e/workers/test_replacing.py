"""A replaced learner finishes its work, and does nothing that could harm the new one."""

import atexit
import gzip
import os
import signal
import socket
import threading
import weakref
import zipfile
from pathlib import Path

import gpud
import pytest
from support import PATIENCE, cli, eventually, start_script, status
from workloads import Box, sleep_for_ever


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, no_torch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("can_park", [True, False])
def test_a_replaced_learners_files_are_flushed_first_and_its_finalisers_never_run(can_park):
    class Old:
        def __init__(self):
            self.log = open("log", "w")  # noqa: SIM115
            self.log.write("step")
            atexit.register(Path("hook").touch)
            weakref.finalize(self, Path("finalizer").touch)
            if not can_park:
                threading.Thread(target=sleep_for_ever, daemon=True).start()

        def __del__(self):
            Path("del").touch()

    old = gpud.learner(Old, name="net")
    new = gpud.learner(lambda: [Path("log").read_text()], name="net")
    assert (new[0], os.listdir()) == ("step", ["log"])
    assert (gpud.info(old).state, gpud.info(old).parkings) == ("ended", can_park)


def test_a_replaced_learner_that_is_finishing_has_no_name_and_is_shown(serve, fifo, watch, capsys):
    def start():
        log = open("log", "w")  # noqa: SIM115
        threading.Thread(target=lambda: log.write(fifo.read_text())).start()
        return [log]

    daemon = serve()
    id = gpud.info(gpud.learner(start, name="net", keep=True)).id
    gpud.learner(Box, name="net", keep=True, replace=True).destroy()
    assert f"`gpud destroy {id}`" in capsys.readouterr().err
    daemon.process.terminate(), daemon.process.wait(), daemon.start()
    assert f"finishing: net ({id}): a new learner took its name" in cli("status").stdout
    assert "no learner has the name" in cli("destroy", "net", check=False).stderr
    assert "would destroy kept learners" in cli("stop", check=False).stderr
    events = watch()
    fifo.write_text("saved")
    assert events.learner("ended", id=id)["end"]["cause"] == "replaced"
    assert (Path("log").read_text(), status()["learners"]) == ("saved", [])


def test_a_replacement_that_needs_the_old_ones_address_is_told_how_to_get_it():
    def listen():
        server = socket.socket(socket.AF_UNIX)
        server.bind("address")
        return [server]

    old = gpud.learner(listen, name="net")
    with pytest.raises(OSError, match="in use") as raised:
        gpud.learner(listen, name="net")
    assert any(f"gpud destroy {gpud.info(old).id}" in note for note in raised.value.__notes__)


def test_what_the_old_learner_writes_during_the_build_is_flushed(fifo):
    def start():
        def work():
            log.write(fifo.read_text())
            Path("written").touch()

        log = open("log", "w")  # noqa: SIM115
        threading.Thread(target=work, daemon=True).start()
        return [log]

    def build():
        fifo.write_text("result")
        eventually(Path("written").exists)
        return []

    old = gpud.learner(start, name="net")
    gpud.learner(build, name="net")
    assert (gpud.info(old).state, Path("log").read_text()) == ("ended", "result")


@pytest.mark.parametrize("can_park", [True, False])
def test_a_replaced_learners_archives_are_completed_unless_the_new_one_has_them(can_park):
    def start():
        archives = [zipfile.ZipFile(name, "w") for name in ("own", "taken")]
        for each in archives:
            each.writestr("part", "old")
        packed = None if can_park else gzip.open("packed", "wt")  # noqa: SIM115
        return [archives, packed, packed and packed.write("old")]

    old = gpud.learner(start, name="net")
    gpud.learner(lambda: [Path("taken").write_text("new")], name="net")
    assert (gpud.info(old).parkings, Path("taken").read_bytes()) == (can_park, b"new")
    with zipfile.ZipFile("own") as archive:
        assert archive.read("part") == b"old"
    assert can_park or gzip.decompress(Path("packed").read_bytes()) == b"old"


def test_a_failed_replacements_hooks_leave_the_old_learners_work_alone():
    def start(rate):
        atexit.register(Path("checkpoint").write_text, rate)
        return [float(rate)]

    with gpud.learner(start, "0.1", name="net") as old:
        with pytest.raises(ValueError, match="typo"):
            gpud.learner(start, "typo", name="net")
        assert (old[0], os.listdir()) == (0.1, [])
    assert Path("checkpoint").read_text() == "0.1"


def test_ctrl_c_while_the_old_learner_finishes_keeps_the_new_one():
    client = start_script("""
        import threading, workloads
        old = gpud.learner(
            lambda: [threading.Thread(target=workloads.sleep_for_ever).start()], name="net"
        )
        print(gpud.info(old).id)
        try:
            gpud.learner(lambda: ["new"], name="net")
        except KeyboardInterrupt:
            old.destroy()
        import gc; gc.collect()
        print(gpud.attach(gpud.status().learners[0].id)[0])
    """)
    id = client.stdout.readline().strip()
    eventually(lambda: f"finishing: net ({id})" in cli("status").stdout)
    client.send_signal(signal.SIGINT)
    out, err = client.communicate(timeout=PATIENCE)
    assert (out, "'net' has been built; gpud.attach('l-" in err) == ("new\n", True)


def test_a_replacement_says_that_it_has_cut_a_call_short(capsys):
    def call():
        with pytest.raises(gpud.LearnerDestroyed):
            old.run(sleep_for_ever)

    old = gpud.learner(Box, name="net")
    (caller := threading.Thread(target=call)).start()
    eventually(lambda: gpud.info(old).state == "busy")
    gpud.learner(Box, name="net")
    caller.join()
    assert "it was still in a call" in capsys.readouterr().err
