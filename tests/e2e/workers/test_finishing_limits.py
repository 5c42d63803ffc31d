"""A normal end waits for work, kills only what would keep it for ever, and says what it killed."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import gpud
import pytest
from support import PATIENCE, cli, eventually, start_script, status


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, no_torch):
    monkeypatch.chdir(tmp_path)


def test_a_slow_writer_finishes_and_a_monitor_is_killed(capsys):
    def start():
        from gpud._worker import finishing

        finishing._OTHER_LIMITS = 1, 4
        script = "for n in 1 2 3 4 5 6; do sleep 0.3; printf $n >> slow; done"
        subprocess.Popen(script, shell=True)
        return subprocess.Popen("while sleep 0.2; do date > now; done", shell=True).pid

    pid = gpud.isolated(start)()
    assert Path("slow").read_text() == "123456"
    assert f"{pid} (sh) is still running after 4 s, and is killed" in capsys.readouterr().err


@pytest.mark.slow
def test_a_command_does_not_wait_for_ever_for_a_poller_that_has_a_pipe():
    poller = "import time\nwhile True: sum(range(50_000)), time.sleep(0.5)"
    done = cli("run", "--", "bash", "-c", 'echo | "$0" -c "$1" &', sys.executable, poller)
    assert "killed what the command left, which was idle for 30 s: the process" in done.stderr


def test_a_worker_that_is_killed_in_a_call_is_reported(fifo):
    source = """
        import threading, workloads
        learn = gpud.learner(workloads.Box)
        call = lambda: learn.run(workloads.sleep_for_ever, sys.argv[1])
        threading.excepthook = lambda _: None
        threading.Thread(target=call, daemon=True).start()
        open(sys.argv[1]).read()
    """
    err = start_script(source, fifo).communicate(timeout=PATIENCE)[1]
    assert "it was still in a call, so it was killed" in err


def test_a_normal_end_goes_on_through_a_restart_of_the_daemon(serve):
    daemon = serve()

    def start():
        def save():
            threading.main_thread().join()
            Path("finishing").touch()
            while not os.path.exists("restarted"):
                threading.Event().wait(0.01)
            # Longer than a call would be given.
            threading.Event().wait(3)
            Path("saved").touch()

        return [threading.Thread(target=save).start()]

    def restart():
        eventually(Path("finishing").exists)
        daemon.process.terminate(), daemon.process.wait(), daemon.start()
        Path("restarted").touch()

    restarting = threading.Thread(target=restart)
    with gpud.learner(start) as learn:
        restarting.start()
    restarting.join()
    assert (Path("saved").exists(), status()["learners"]) == (True, [])
    assert "destroyed" in gpud.info(learn).cause
