"""`gpud doctor --report` works when things are broken, tells no secret, and harms nobody.

torch is hidden here. tests/gpu/test_self_test.py has the checks that need it.
"""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import gpud
import psutil
import pytest
from support import cli, eventually, script, status, wait_for_exit
from workloads import Box

GIB = 1 << 30
SECRET = "hunter2"


@pytest.fixture(autouse=True)
def hidden_torch(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError('torch', name='torch')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)


def report(*flags, **env):
    """Each check's verdict, and all of the text."""
    done = cli("doctor", "--report", "--json", *flags, check=False, env=os.environ | env)
    answer = json.loads(done.stdout)
    verdicts = {row["topic"]: row["verdict"] for row in answer["rows"] if row["verdict"]}
    assert answer["ok"] == (done.returncode == 0) == ("failed" not in verdicts.values())
    return verdicts, "\n".join(f"{row['topic']} {row['text']}" for row in answer["rows"])


def test_it_has_the_log_of_a_daemon_that_crashed_and_no_secret(on_demand, folder):
    gpud.learner(Box, name=SECRET, keep=True)
    cli("destroy", SECRET, "--reason", f'a "{SECRET}"\n{SECRET}')
    os.kill(crashed := status()["daemon"]["pid"], signal.SIGKILL)
    wait_for_exit(crashed)
    assert SECRET in Path(f"{on_demand}.log").read_text()
    secrets = dict.fromkeys(("HF_TOKEN", "GPUD_TOKEN", "CUDA_TOKEN"), SECRET)
    secrets["LD_LIBRARY_PATH"] = f"/home/{SECRET}/lib"
    (folder / "platform.py").write_text("raise SystemExit('a project file was run')")
    done = cli("doctor", "--report", env=os.environ | secrets | {"HOME": str(folder)}, cwd=folder)
    for words in (
        f"gpud    {gpud.__version__} at ",
        f"Linux {os.uname().release}, {os.uname().machine}, {os.confstr('CS_GNU_LIBC_VERSION')}, ",
        "python  {}.{}.".format(*sys.version_info),
        f"pid={crashed} ",
        "outcome=verified",
        " on ~/gpud-supervisor/gpud.sock",
        "env     CUDA_VISIBLE_DEVICES=\n",
        "\n\nok: probe\n",
    ):
        assert words in done.stdout
    assert SECRET not in done.stdout + done.stderr and str(folder) not in done.stdout
    # That report has started a daemon.
    assert f"pid={crashed} " in Path(f"{on_demand}.log").read_text()


@pytest.mark.parametrize("line", [f'timeout = "{SECRET}"', f"timeout = {SECRET}", f"{SECRET} = 1"])
def test_it_goes_on_without_a_daemon(on_demand, folder, line):
    (config := folder / "gpud-supervisor/config.toml").parent.mkdir(mode=0o700)
    config.write_text(f"[idle]\n{line}\n")
    os.mkfifo(f"{on_demand}.log")
    verdicts, text = report(XDG_CONFIG_HOME=str(folder))
    assert verdicts == {"config": "failed", "daemon": "failed"}
    assert "glibc" in text and "config.toml, line 2" in text and SECRET not in text
    assert report("--socket", "/" + "s" * 200)[0] == {"daemon": "failed"}


def test_it_says_that_a_drain_is_in_the_way_but_not_its_reason(on_demand):
    status()
    cli("drain", "--reason", SECRET)
    verdicts, text = report()
    assert verdicts == {"probe": "unchecked"} and "probe the daemon is drained" in text
    assert SECRET not in text


def test_it_leaves_those_on_a_gpu_alone_and_does_not_name_them(gpus, folder):
    gpus.set("count", 1)
    (config := folder / "config.toml").write_text('[idle]\ntimeout_when_wanted = "0.01s"\n')
    gpus.serve("--config", config)
    # Parking it would make room.
    neighbour = gpud.learner(Box, name=SECRET, memory="11GiB")
    verdicts, text = report(**gpus.env)
    assert verdicts == {"probe": "unchecked"} and "11.0 GiB reserved" in text
    assert SECRET not in text and gpud.info(neighbour).parkings == 0


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (("init_error", 18), {"driver": "failed", "probe": "failed"}),
        (("full",), {"probe": "failed"}),
        (("foreign", 11 * GIB), {"probe": "unchecked"}),
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in [
                (("late",), {"probe": "failed"}),
                (("hang",), {"driver": "failed", "probe": "failed"}),
                (("foreign", 8 * GIB), {"probe": "ok", "destroy": "ok", "limit": "ok"}),
                (("hide_pids",), {"probe": "ok", "destroy": "ok", "limit": "unchecked"}),
                (("no_memory",), {"probe": "ok", "destroy": "unchecked", "limit": "unchecked"}),
                (("numa",), {"probe": "ok", "destroy": "unchecked", "limit": "ok"}),
            ]
        ),
    ],
)
def test_its_verdicts_follow_the_machine(gpus, setting, expected):
    gpus.set("count", 1)
    gpus.set(*setting)
    gpus.serve("--reclaim-timeout", "1s")
    verdicts, text = report(**gpus.env)
    if expected["probe"] == "ok":
        expected = expected | dict.fromkeys(("torch", "park", "cap"), "unchecked")
    assert verdicts == expected, text
    assert status()["learners"] == []


@pytest.mark.slow
def test_a_total_that_hidden_neighbours_may_have_moved_fails_nothing(gpus):
    for setting in ("count", 1), ("hide_pids",), ("foreign", 8 * GIB), ("late",):
        gpus.set(*setting)
    gpus.serve()
    verdicts, text = report(**gpus.env)
    assert verdicts == {"probe": "unchecked"} and "not seen to come back" in text


@pytest.mark.slow
def test_a_broken_torch_fails_and_is_not_blamed_on_the_other_checks(gpus, tmp_path):
    (tmp_path / "torch.py").write_text("import its_dependency")
    gpus.serve()
    verdicts, text = report(**gpus.env)
    expected = {"torch": "failed", "park": "unchecked", "cap": "unchecked"}
    assert verdicts == expected | dict.fromkeys(("probe", "destroy", "limit"), "ok"), text
    assert "No module named 'its_dependency'" in text


@pytest.mark.slow
@pytest.mark.parametrize("kill", [os.killpg, os.kill], ids=["ctrl-c", "the doctor alone"])
def test_an_interrupted_report_leaves_nothing(gpus, tmp_path, kill):
    # The check of torch hangs, in a worker.
    (tmp_path / "torch.py").write_text(
        f"import time; open({str(tmp_path / 'began')!r}, 'w'); time.sleep(600)"
    )
    gpus.serve()
    command = [sys.executable, "-m", "gpud", "doctor", "--report"]
    env = os.environ | gpus.env | {"GPUD_PRELOAD": ""}
    with subprocess.Popen(command, env=env, start_new_session=True) as doctor:
        eventually((tmp_path / "began").exists)
        children = psutil.Process(doctor.pid).children(recursive=True)
        kill(doctor.pid, signal.SIGINT)
    for child in children:
        wait_for_exit(child.pid)
    eventually(lambda: status()["learners"] == [])


def test_a_receipt_that_the_driver_contradicts_fails(gpus):
    gpus.serve()
    source = f"""
        import dataclasses
        from gpud._self_test import judging
        judging._PATIENCE_SECONDS = 0.5
        gpu = judging.Gpu({gpus.uuid(0)!r}, is_shared=False, is_metered=True)
        receipt = gpud.Receipt(**dict.fromkeys(f.name for f in dataclasses.fields(gpud.Receipt))
            | {{"outcome": "verified", "freed_bytes": 1 << 30, "devices": ()}})
        try:
            gpu.check_return(receipt, 1 << 30, gpu.free_bytes())
        except judging.Failed as why:
            print(why)
    """
    assert "rose by 0 B, and the receipt says verified" in script(source, env=os.environ | gpus.env)
