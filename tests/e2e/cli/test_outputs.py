"""Where `-o` writes, for each command that has it, and the exit status of a stopped training."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import os
import shlex
import subprocess
from pathlib import Path
from subprocess import PIPE

import pytest
from support import GPUD, PATIENCE, cli
from training import daemon, digits, module_daemon, train


@pytest.fixture
def net(digits):
    cli("create", "net", "--model", "model.py")


def shell(line):
    line = line.replace("gpud", shlex.quote(str(GPUD)), 1)
    return subprocess.run(["bash", "-c", line], capture_output=True, text=True, timeout=PATIENCE)


def test_every_command_appends_to_a_descriptor_and_spares_a_read_only_file(net):
    handle = cli("put", "model.py").stdout.strip()
    os.symlink("/dev/stdout", "link")
    Path("locked").write_text("precious")
    Path("locked").chmod(0o444)
    for command in (f"get {handle}", "export net", "predict net --data test.npz"):
        cli(*command.split(), "-o", "plain")
        for redirect in ("/dev/stdout >>", "/dev/stderr 2>>", "/dev/fd/7 7>>", "link >>"):
            Path("log").write_text("old")
            assert shell(f"gpud {command} -o {redirect} log").returncode == 0
            assert Path("log").read_bytes() == b"old" + Path("plain").read_bytes(), redirect
        refused = cli(*command.split(), "-o", "locked", check=False)
        assert (refused.returncode, Path("locked").read_text()) == (1, "precious")
        assert "cannot write locked: it is read-only" in refused.stderr


def test_a_descriptor_is_written_at_its_position_or_refused():
    Path("blob").write_text("b")
    get = f"gpud get {cli('put', 'blob').stdout.strip()} -o"
    shell(f"{{ printf a >&3; {get} /proc/self/fd/3; printf c >&3; }} 3> out")
    assert Path("out").read_text() == "abc"
    shell(f"exec 3> out; printf a >&3; {get} /proc/$$/fd/3; printf c >&3")
    assert Path("out").read_text() == "abc"
    with open("ours", "a") as ours, open("ours") as reading:
        ours.write("a"), ours.flush()
        shell(f"{get} /proc/{os.getpid()}/fd/{ours.fileno()}")
        refused = shell(f"{get} /proc/{os.getpid()}/fd/{reading.fileno()}")
        assert (reading.read(), "Bad file descriptor" in refused.stderr) == ("ab", True)
    # The low numbers are then those of the command's own descriptors.
    for wrong in ("/dev/stdin < out", "/dev/fd/3", "/dev/fd/4", "/dev/fd/99", "/dev/fd/-1"):
        assert "Bad file descriptor" in shell(f"{get} {wrong}").stderr, wrong
    assert "both use standard output" in shell(f"{get} /dev/stdout --json").stderr
    assert Path("out").read_text() == "abc"


def test_links_are_written_through_and_an_owner_is_kept():
    Path("blob").write_text("new")
    handle = cli("put", "blob").stdout.strip()
    os.mkdir("runs")
    os.symlink("later", "runs/latest")
    os.symlink("loop", "loop")
    cli("get", handle, "-o", "runs/latest")
    assert Path("runs/later").read_text() == "new"
    assert "symbolic links" in cli("get", handle, "-o", "loop", check=False).stderr
    if os.getuid() == 0:
        os.chown("runs/later", 61001, 61002)
        cli("get", handle, "-o", "runs/latest")
        assert (os.stat("runs/later").st_uid, os.stat("runs/later").st_gid) == (61001, 61002)


def test_a_finished_training_needs_no_reader(net):
    done = shell("set -o pipefail; gpud train net --data train.npz --steps 3 | true")
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("stop", ["reader", "signal", "destroy", "daemon"])
def test_a_stopped_training_never_exits_with_0(net, daemon, stop):
    command = [GPUD, "train", "net", "--data", "train.npz", "--steps", "1000000000", "--json"]
    with subprocess.Popen(command, stdout=PIPE, stderr=PIPE, text=True) as training:
        assert training.stdout.readline()
        if stop == "reader":
            training.stdout.close()
        elif stop == "signal":
            training.terminate()
        elif stop == "destroy":
            cli("destroy", "net")
        else:
            daemon.process.terminate()
            daemon.process.wait()
            daemon.start()
        said = training.communicate(timeout=PATIENCE)[1]
    assert training.returncode != 0
    assert stop != "reader" or "training was stopped near step" in said
    assert stop == "destroy" or train("net", "--data", "train.npz", "--steps", 1)[0]["step"] > 1
