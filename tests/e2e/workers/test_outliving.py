"""Submitted calls and detached commands go on without their client, and wait for a later one."""

import json
import os
import pty
import select
import signal
import subprocess
import sys

import gpud
import pytest
from administration import configure
from disks import kept_folder, kill_everything, reboot, signal_all
from long_runs import Trainer, release
from support import (
    GPUD,
    PATIENCE,
    cli,
    eventually,
    finish,
    script,
    start_script,
    status,
    wait_for_exit,
)

KEPT = """
    import logging
    from long_runs import Trainer

    logging.basicConfig()
    learn = gpud.learner(Trainer, name="run", keep=True, replace=True)
"""


@pytest.fixture
def kept(no_torch):
    """Removes what a test leaves on the shared daemon."""
    yield
    cli("destroy", "run", check=False)


def start_wait(name):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([GPUD, "wait", name], text=True, **pipes)


def restart(daemon, sent=signal.SIGKILL):
    daemon.process.send_signal(sent)
    daemon.process.wait(PATIENCE)
    daemon.start()


@pytest.mark.parametrize("end", ["pass", "import os; os.kill(os.getpid(), 9)"])
def test_a_kept_learners_calls_go_on_when_the_client_exits_or_is_killed(kept, fifo, end, capsys):
    source = f"""{KEPT}
    gpud.submit(learn.fit, "a", sys.argv[1])
    gpud.submit(learn.fit, gpud.share("b"))
    gpud.submit(learn.fit, "cancelled").cancel()
    gpud.submit(learn.parts)
    {end}
    """
    start_script(source, fifo).communicate(timeout=PATIENCE)
    learn = gpud.attach("run")
    interrupted = start_wait("run")
    assert interrupted.stdout.readline() == "begin a\n"
    interrupted.send_signal(signal.SIGINT)
    interrupted.communicate()
    waiter = start_wait("run")
    assert waiter.stdout.readline() == "begin a\n"
    release(fifo)
    assert finish(waiter).startswith("end a\nbegin b\nend b\n{'log': ['a', 'b'], 'other': <")

    result = gpud.wait(learn)
    assert (result["log"], result["other"].save(), result["self"] is learn) == (["a", "b"], [], 1)
    assert capsys.readouterr().out == "begin a\nend a\nbegin b\nend b\n"
    with pytest.raises(gpud.DaemonError, match="handed out already"):
        gpud.wait(learn)


def test_a_call_that_needs_its_client_is_refused_or_fails_clearly(kept, fifo):
    source = f"""{KEPT}
    RATE = 3
    try:
        gpud.submit(learn.fit, (n for n in range(3)))
        sys.exit("a generator was taken")
    except gpud.TransferError as error:
        assert "generator that stays in this process" in str(error)
    learn.source = (n for n in range(3))

    def try_all(own):
        name, found = "".join(reversed("ETAR")), []
        for need in (lambda: next(own.source), input, lambda: globals()[name]):
            try:
                need()
            except Exception as error:
                found.append(str(error))
        return found, eval("len" + "('ab')")

    gpud.submit(learn.fit, "a", sys.argv[1])
    gpud.submit(try_all, learn)
    """
    script(source, fifo)
    release(fifo)
    (generator, prompt, computed), built_in = gpud.wait("run")
    assert "has gone" in generator and "no standard input" in prompt
    assert ('gpud.push(learn, "RATE")' in computed, built_in) == (True, 2)


def test_a_module_that_is_first_imported_later_is_the_clients_or_an_error(kept, fifo, tmp_path):
    for name, made in {
        "fixed": "np.arange(3.0)",
        "drawn": "np.random.default_rng().random(3)",
    }.items():
        (tmp_path / f"{name}.py").write_text(f"import numpy as np\nMEAN = {made}\n")
    source = f"""{KEPT}
    import drawn as _d, fixed as _f

    # An import that is never used would be repeated at once, for its side effect.
    assert len(_d.MEAN) == len(_f.MEAN)

    def use():
        from fixed import MEAN

        try:
            import drawn
        except gpud.TransferError as error:
            return MEAN.tolist(), str(error)
        return MEAN.tolist(), str(drawn.MEAN)

    gpud.submit(learn.fit, "a", sys.argv[1])
    gpud.submit(lambda _: use(), learn)
    """
    script(source, fifo, cwd=tmp_path)
    release(fifo)
    mean, error = gpud.wait("run")
    assert mean == [0, 1, 2] and "imports drawn" in error


def test_output_is_bounded_and_an_unseen_error_is_not_hidden_by_a_later_call(kept, fifo, capsys):
    source = f"""{KEPT}
    gpud.submit(learn.fit, "a", sys.argv[1])
    gpud.submit(lambda _: print("x" * (20 << 20)), learn)
    gpud.submit(learn.fail)
    gpud.submit(lambda _: 1 / 0, learn)
    gpud.submit(learn.fit, "b")
    """
    script(source, fifo)
    release(fifo)
    eventually(lambda: status()["learners"][0]["state"] == "ready")
    with pytest.raises(KeyError, match="diverged"):
        gpud.wait("run")
    out, err = capsys.readouterr()
    assert "<lambda> has failed too" in err and "ZeroDivisionError" in err
    assert out.endswith("x\nbegin b\nend b\n") and 200 << 10 < len(out) < 300 << 10
    assert err.startswith("[gpud: some output is no longer kept]\nWARNING:trainer:about to fail\n")
    told = cli("wait", "run", check=False)
    assert told.returncode == 1 and "KeyError: 'diverged'" in told.stderr
    # New work starts afresh.
    assert gpud.submit(gpud.attach("run").save).result() == ["a", "b"]
    assert cli("wait", "run").stdout == "['a', 'b']\n"


def test_work_is_not_idle_and_its_result_outlasts_a_parking_and_a_reboot(serve, folder, fifo):
    daemon = serve("--config", configure(folder, '[idle]\ntimeout = "500ms"'))
    source = f"""{KEPT}
    gpud.submit(learn.fit, "a", sys.argv[1])
    gpud.submit(learn.fit, "b", sys.argv[1])
    """
    script(source, fifo)
    waiter = start_wait("run")
    assert waiter.stdout.readline() == "begin a\n"
    (holder,) = daemon.holders()
    restart(daemon)
    cli("run", "--detach", "--name", "job", "sleep", 600)
    eventually(lambda: status()["learners"][0]["work"]["seconds"] > 1.6)
    release(fifo)
    assert [waiter.stdout.readline() for _ in "ab"] == ["end a\n", "begin b\n"]
    waiter.kill()
    waiter.communicate()
    assert status()["learners"][0]["parkings"] == 0
    release(fifo)
    eventually(lambda: status()["learners"][0]["disk"]["saved"])
    job = status()["learners"][1]["id"]
    eventually(lambda: any(kept_folder().rglob(f"{job}*")))
    # It is a child of the first daemon, so a reboot of this one's processes would miss it.
    holder.suspend()
    kill_everything(daemon)
    holder.kill()
    wait_for_exit(holder.pid)
    daemon.start()
    lost = cli("wait", "job", check=False)
    assert lost.returncode == 1 and "it was running when" in lost.stderr
    assert script("print(gpud.wait('run'))") == "begin a\nend a\nbegin b\nend b\nb\n"


def test_a_later_waiter_hears_that_the_worker_died(serve, fifo, capsys):
    daemon = serve("--idle-exit", "1s")
    with gpud.share(None):
        script(f"{KEPT}\n    gpud.submit(learn.crash, sys.argv[1])", fifo)
    release(fifo)
    eventually(lambda: not status()["learners"])
    restart(daemon, signal.SIGTERM)
    with pytest.raises(subprocess.TimeoutExpired):
        daemon.process.wait(1.3)
    other = gpud.learner(Trainer)
    with pytest.raises(gpud.WorkerDied, match="SIGABRT"):
        gpud.wait("run")
    assert capsys.readouterr().out == "last words\n"
    with pytest.raises(gpud.WorkerDied, match="SIGABRT"):
        gpud.attach("run")
    told = cli("wait", "run", check=False)
    assert (told.returncode, told.stdout) == (1, "last words\n") and "SIGABRT" in told.stderr
    assert other.save() == []


def test_a_learner_that_recovers_keeps_its_finished_calls_and_no_wait_hides_the_crash(kept, fifo):
    learn = gpud.learner(Trainer, name="run", keep=True, recover=0)
    futures = [gpud.submit(learn.fit, "a"), gpud.submit(learn.crash, fifo), gpud.submit(learn.save)]
    release(fifo)
    assert [type(each.exception(PATIENCE)) for each in futures[1:]] == [gpud.WorkerDied] * 2
    for _ in "parked", "running":
        told = cli("wait", "run", check=False)
        assert (told.returncode, told.stdout.endswith("last words\n")) == (1, True)
        with pytest.raises(gpud.WorkerDied, match="back at"):
            gpud.wait(learn)
        assert learn.log == ["a"]
    gpud.submit(learn.fit, "b")
    assert gpud.wait(learn) == "b"


def test_what_a_snapshot_says_of_its_work_is_not_taken_for_the_latest(kept):
    learn = gpud.learner(Trainer, name="run", keep=True, recover=0)
    # The snapshot is taken before the error has been seen.
    assert gpud.submit(learn.fail).exception(PATIENCE)
    with pytest.raises(gpud.WorkerDied):
        learn.crash(os.devnull)
    with pytest.raises(gpud.DaemonError, match=r"gone back .* fail failed: KeyError"):
        gpud.wait(learn)
    gpud.submit(learn.fit, "a")
    assert gpud.wait(learn) == "a"


@pytest.mark.slow
def test_every_wait_tells_of_a_power_cut_and_of_a_shutdown(serve, fifo):
    def wait():
        return cli("wait", "run", check=False).stderr

    def park():
        cli("park", "run")
        eventually(lambda: status()["learners"][0]["disk"]["saved"])

    daemon = serve()
    script(f"{KEPT}\n    gpud.submit(learn.fit, 'a')")
    park()
    script("gpud.submit(gpud.attach('run').fit, 'lost').result()")
    reboot(daemon)
    assert "it is back at its snapshot" in wait()
    assert "before that snapshot, fit returned 'a'" in wait()
    park()
    reboot(daemon)
    assert "before that snapshot, fit returned 'a'" in wait()

    source = """
        learn = gpud.attach("run")
        for arguments in ["b"], ["c", sys.argv[1]], ["d"]:
            gpud.submit(learn.fit, *arguments)
        """
    script(source, fifo)
    eventually(lambda: status()["learners"][0]["work"]["last_line"] == "begin c")
    processes = daemon.descendants()
    daemon.process.send_signal(signal.SIGPWR)
    assert daemon.process.wait(PATIENCE) == 0
    signal_all(processes, signal.SIGKILL)
    wait_for_exit(*(each.pid for each in processes))
    daemon.start()
    told = cli("wait", "run", check=False)
    assert (told.returncode, told.stdout) == (1, "begin b\nend b\nbegin c\n")
    assert "fit was cancelled" in told.stderr
    assert script("print(*gpud.attach('run').log)") == "a b\n"


def test_a_log_file_goes_on_when_its_client_has_gone(kept, fifo, tmp_path):
    source = f"""{KEPT}
    class Loud(logging.Formatter):
        def format(self, record):
            return super().format(record).upper()

    handler = logging.FileHandler("train.log", "w", delay=True)
    handler.setFormatter(Loud("%(name)s %(message)s"))
    handler.addFilter(lambda record: record.msg != "unwanted")
    logging.root.addHandler(handler)

    def log(_, text):
        logging.warning("unwanted")
        logging.getLogger("net").warning("%s", text)

    gpud.submit(log, learn, "first").result()
    logging.warning("own")
    gpud.submit(learn.fit, "a", sys.argv[1])
    gpud.submit(log, learn, "later")
    """
    script(source, fifo, cwd=tmp_path)
    release(fifo)
    gpud.wait("run")
    assert (tmp_path / "train.log").read_text() == "NET FIRST\nROOT OWN\nNET LATER\n"


def test_a_wait_on_a_terminal_shows_the_progress_below_the_output(kept, fifo):
    def train(own):
        from tqdm import tqdm

        with open(os.devnull, "w") as hidden:
            for step in tqdm(range(10), "epoch", mininterval=0, miniters=1, file=hidden):
                if step == 3:
                    own.fit("a", fifo)

    gpud.submit(train, gpud.learner(Trainer, name="run", keep=True))
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm"}
    waiter = subprocess.Popen([GPUD, "wait", "run"], stdout=theirs, stderr=theirs, env=env)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:

        def read_until(text):
            shown = b""
            while text not in shown:
                assert select.select([terminal], [], [], PATIENCE)[0], shown
                shown += terminal.read(4096)
            return shown

        assert b"begin a\r\n" in read_until(b"3/10")
        release(fifo)
        assert read_until(b"end a").partition(b"end a")[0].endswith(b"\x1b[2K")
        assert waiter.wait(PATIENCE) == 0


def test_a_client_exits_cleanly_while_its_kept_learner_prints(kept, monkeypatch):
    source = f"""{KEPT}
    import io, time
    sys.stdout = io.TextIOWrapper(open(1, "wb", closefd=False))
    gpud.submit(lambda _: any(print("x" * 5000) for _ in iter(int, 1)), learn)
    time.sleep(0.05)
    """
    script(source)
    assert "cancelled <lambda>" in cli("cancel", "run").stdout
    assert "was cancelled" in cli("wait", "run", check=False).stderr


def test_a_detached_command_is_followed_or_found_later_with_its_status(serve, fifo):
    daemon = serve()
    code = f"import sys; print('step 1', flush=True); open({str(fifo)!r}).read(); sys.exit('bad')"
    assert cli("run", "--detach", "--name", "job", sys.executable, "-c", code).stdout == "job\n"
    taken = cli("run", "--detach", "--name", "job", "true", check=False)
    assert taken.returncode == 1 and "another --name" in taken.stderr
    waiter = start_wait("job")
    assert waiter.stdout.readline() == "step 1\n"
    assert status()["learners"][0]["work"]["last_line"] == "step 1"
    assert "gpud destroy" in cli("cancel", "job", check=False).stderr
    restart(daemon)
    release(fifo)
    assert (waiter.communicate(timeout=PATIENCE), waiter.returncode) == (("", "bad\n"), 1)

    name = cli("run", "--detach", "sh", "-c", "echo out; echo err >&2; exit 7").stdout.strip()
    eventually(lambda: not status()["learners"])
    restart(daemon)
    assert name in cli("wait", "forgotten", check=False).stderr
    assert ((log := cli("logs", name)).stdout, log.stderr) == ("out\n", "err\n")
    told = cli("wait", name, check=False)
    assert (told.returncode, told.stdout, told.stderr) == (7, "out\n", "err\n")
    assert json.loads(cli("wait", name, "--json", check=False).stdout)["end"]["exit_code"] == 7
