"""A replaced learner finishes its work, and does nothing that could harm the new one."""

import atexit
import os
import socket
import threading
import weakref
from pathlib import Path

import gpud
import pytest
from support import cli, status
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
