"""Bad input gets an error that names the cause and the remedy, and loses and leaves nothing."""

import os
import sys
import threading

import gpud
import psutil
import pytest
from gpud._client import session
from support import cli, eventually, is_gone, names, status
from workloads import Box


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tpu"}, 'unknown device "tpu"\nhint: use "cpu", "cuda"'),
        ({"device": "cuda:x"}, 'unknown device "cuda:x"'),
        ({"device": ""}, 'unknown device ""'),
        ({"device": "cuda:0"}, 'there is no GPU "cuda:0": '),
        ({"gpus": 2}, "cannot give the learner 2 GPUs: "),
        ({"gpus": -1}, "gpus=-1 is not a number of GPUs\nhint: "),
        ({"gpus": "2"}, "gpus='2' is not a number of GPUs"),
        ({"name": ""}, "cannot be a learner's name\nhint: use 1 to 128"),
        ({"name": "\x1b[2J"}, "cannot be a learner's name"),
        ({"name": 3}, "name=3 is not a string\nhint: write name='3'"),
    ],
)
def test_a_bad_option_is_refused_before_the_old_learner_is_touched(options, message):
    old = gpud.learner(Box, name="net")
    with pytest.raises(gpud.InvalidRequest, match=message):
        gpud.learner(Box, **({"name": "net"} | options))
    with pytest.raises(gpud.TransferError):
        gpud.learner(Box(guards=[threading.Lock()]), name="net")
    assert old.echo(1) == 1
    assert len(status()["learners"]) == 1


def test_a_factory_that_raises_keeps_its_exception_and_leaves_no_worker():
    def make():
        raise LookupError(os.getpid())

    with pytest.raises(LookupError) as caught:
        gpud.learner(make)
    assert is_gone(caught.value.args[0])
    with pytest.raises(gpud.InvalidRequest, match=r"(?s)returned None.*gpud\.isolated"):
        gpud.learner(lambda: None)
    assert status()["learners"] == []


def test_misused_functions_say_what_to_write():
    with pytest.raises(gpud.InvalidRequest, match="takes no arguments"):
        gpud.learner(Box(), 1)
    with pytest.raises(gpud.InvalidRequest, match="takes a proxy, and this Box is a local object"):
        gpud.fetch(Box())
    with pytest.raises(gpud.InvalidRequest, match=r"@gpud.isolated\(device='cpu'\)"):
        gpud.isolated("cpu")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "the interpreter '.*' is missing, .*\nhint: restore that environment"),
        (
            "#!/no/such/loader",
            "cannot run .*python: No such file.*\nhint: check that the interpreter",
        ),
        (
            "#!/bin/sh\necho no libpython >&2; exit 127",
            "exited with code 127\nno libpython\nhint: ",
        ),
    ],
    ids=["missing", "cannot be run", "fails at once"],
)
def test_a_bad_interpreter_is_named(serve, tmp_path, monkeypatch, content, message):
    daemon = serve()
    python = tmp_path / "python"
    if content:
        python.write_text(content)
        python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    with pytest.raises(gpud.Error, match=message):
        gpud.learner(Box)
    monkeypatch.undo()
    eventually(lambda: list(names(daemon.descendants()).values()) == ["gpud-holder"])


def test_a_socket_path_that_is_too_long_is_named(shared_daemon, monkeypatch, tmp_path):
    before = psutil.Process().children()
    monkeypatch.setenv("GPUD_SOCKET", str(tmp_path / ("x" * 120)))
    with pytest.raises(
        gpud.InvalidRequest, match=r"too long: \d+ bytes, and Linux allows 107\nhint: "
    ):
        gpud.learner(Box)
    assert "is too long" in cli("serve", check=False).stderr
    assert (psutil.Process().children(), list(tmp_path.iterdir())) == (before, [])
    monkeypatch.setenv("GPUD_SOCKET", str(shared_daemon.socket))
    assert gpud.learner(Box).echo(1) == 1


def test_the_longest_socket_path_works(folder, monkeypatch, no_torch):
    deep = folder / ("d" * (107 - len(f"{folder}//s")))
    deep.mkdir()
    monkeypatch.setenv("GPUD_SOCKET", str(deep / "s"))
    assert gpud.isolated(lambda: 1)() == 1
    cli("stop")


def test_a_client_of_a_later_protocol_is_refused(monkeypatch):
    before = psutil.Process().children()
    monkeypatch.setattr(session, "PROTOCOL", 99)
    with pytest.raises(
        gpud.DaemonError, match=r"protocol 99\).*incompatible\nhint: run `gpud stop`"
    ):
        gpud.learner(Box)
    assert psutil.Process().children() == before


def test_an_unknown_preload_is_named(monkeypatch):
    monkeypatch.setenv("GPUD_PRELOAD", "json, troch")
    with pytest.raises(gpud.InvalidRequest, match="GPUD_PRELOAD names troch,"):
        gpud.learner(Box)


def test_serve_overwrites_no_file_and_no_daemon(folder, shared_daemon):
    (folder / "notes").write_text("precious")
    assert "is not a socket" in cli("serve", "--socket", folder / "notes", check=False).stderr
    assert (folder / "notes").read_text() == "precious"
    assert "already serving" in cli("serve", check=False).stderr
    assert status()["daemon"]["pid"] == shared_daemon.pid
    assert (
        "no daemon is listening" in cli("status", "--socket", folder / "no/s", check=False).stderr
    )
