"""`gpud run`, `logs`, `top` and `completions`, and how commands treat files and pipes."""

# ruff: noqa: F401, F811  (fixtures are imported by name)

import os
import re
import resource
import runpy
import signal
import subprocess
import sys
from pathlib import Path
from subprocess import PIPE

import gpud
import psutil
import pytest
from support import GPUD, ROOT, cli, eventually, is_gone, status
from training import Terminal, Transcript, daemon, module_daemon, report
from workloads import Box

pytestmark = pytest.mark.usefixtures("no_torch")


def start(*args):
    return subprocess.Popen([GPUD, *args], stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True)


def test_help_and_usage_errors():
    gpud = Transcript("usage")
    gpud("-h")
    gpud("put", "missing.npz")
    gpud("get", "h-0123456789", "-o", ".")
    gpud("get", "h-0123456789", "-o", "-", "--json")
    gpud("logs", "nobody")
    gpud("top")
    gpud("run", "--", "no-such-program")
    gpud("run", "--device", "tpu", "--", "true")
    Path("plain.sh").write_text("true")
    gpud("run", "--", "./plain.sh")
    gpud.check()


def test_the_reference_is_the_binarys_help_and_each_command_has_an_example():
    reference = runpy.run_path(ROOT / "docs/reference/from_binary.py")
    for path, page in reference["pages"]().items():
        assert path.read_text() == page, "run `make reference`"
    helps = dict(reference["commands"]())
    assert {"gpud status", "gpud kernel install", "gpud completions"} < helps.keys()
    assert [name for name, text in helps.items() if "\nExamples:\n" not in text] == [
        "gpud kernel",
        "gpud config",
    ]


def test_completions_complete():
    script = cli("completions", "bash").stdout
    ask = 'COMP_WORDS=(gpud train --ep); COMP_CWORD=2; _gpud gpud --ep train; echo "$COMPREPLY"'
    assert subprocess.check_output(["bash"], input=f"{script}\n{ask}", text=True) == "--epochs\n"


def test_an_output_file_appears_whole_or_not_at_all():
    handle = cli("put", "-", input="x" * (3 << 20)).stdout.strip()
    Path("out").write_text("precious")
    Path("out").chmod(0o600)
    Path("link").symlink_to("out")

    def fill_the_disk():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    failed = cli("get", handle, "-o", "out", check=False, preexec_fn=fill_the_disk)
    assert (failed.returncode, "cannot write out" in failed.stderr) == (1, True)
    assert (sorted(os.listdir()), Path("out").read_text()) == (["link", "out"], "precious")
    cli("get", handle, "-o", "link")
    assert (Path("out").stat().st_size, Path("out").stat().st_mode & 0o777) == (3 << 20, 0o600)

    reader = start("get", handle, "-o", "-")
    reader.stdout.close()
    assert (reader.stderr.read(), reader.wait()) == ("", 0)


def test_names_of_files_cannot_steer_the_terminal():
    Path("\x1b[2J").write_text("")
    cli("put", "\x1b[2J")
    shown = cli("handles").stdout + cli("put", "\x1b[1J", check=False).stderr
    assert "\x1b" not in shown and "\\u{1b}[2J" in shown and "\\u{1b}[1J" in shown


def test_run_passes_streams_and_status_and_reclaims_the_tree(monkeypatch):
    monkeypatch.setenv("GREETING", "hello")
    script = 'cat; echo "$GREETING $PWD" >&2; (setsid sleep 600 & echo $! > pid); exit 7'
    done = cli("run", "--", "sh", "-c", script, input="line\n" * 10**5, check=False)
    assert (done.returncode, done.stderr) == (7, f"hello {os.getcwd()}\n")
    assert done.stdout == "line\n" * 10**5
    assert is_gone(int(Path("pid").read_text()))
    assert cli("run", "sh", "-c", "kill -SEGV $$", check=False).returncode == 128 + signal.SIGSEGV


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_run_passes_signals(number):
    code = (
        f"import os, signal; signal.signal({number:d}, lambda *_: os._exit(42)); print(); input()"
    )
    with start("run", "--", sys.executable, "-uc", code) as run:
        run.stdout.readline()
        run.send_signal(number)
        assert run.wait() == 42


def test_a_run_is_a_learner_that_ends_with_its_client_and_outlasts_the_daemon(daemon, watch):
    command = "run", "--name", "job", "--", "sh", "-c", "echo $$; read line; exit 5"
    with start(*command) as run:
        run.stdout.readline()
        assert "straight to the streams" in cli("logs", "job", check=False).stderr
        cli("destroy", "job")
        assert (run.stderr.read(), run.wait()) == (
            "gpud: the command ended: it was destroyed\n",
            137,
        )
    with start(*command) as run:
        pid, events = int(run.stdout.readline()), watch()
        run.kill()
        events.learner("ended", name="job")
        assert is_gone(pid)
    with start(*command) as run:
        run.stdout.readline()
        eventually(lambda: status()["learners"][0]["pid"])
        daemon.process.kill()
        daemon.process.wait()
        daemon.start()
        run.communicate("\n")
        assert run.returncode == 5


def test_run_keeps_a_terminal_a_terminal():
    code = "import os; print(os.getpid(), os.isatty(1)); print(input().upper()); input()"
    with Terminal("run", "--", sys.executable, "-c", code) as terminal:
        command = psutil.Process(int(terminal.expect(r"(\d+) True")[1]))
        terminal.type("\x1a")
        both = command, psutil.Process(terminal.process.pid)
        eventually(lambda: all(each.status() == "stopped" for each in both))
        terminal.process.send_signal(signal.SIGCONT)
        terminal.type("hello\n")
        terminal.expect("HELLO")
        terminal.type("\x03")
        terminal.expect(r"(?s)KeyboardInterrupt.*freed .* verified")
        assert terminal.finish() == -signal.SIGINT


def test_logs_copy_a_learners_output_and_never_hold_it_up(capfd):
    learn = gpud.learner(Box, name="net")
    learn.run(lambda: print("first") or print("oops", file=sys.stderr))
    done = cli("logs", "net")
    assert (done.stdout, done.stderr) == ("first\n", "oops\n")
    assert capfd.readouterr() == ("first\n", "oops\n")

    with start("logs", "-f", "net") as follower:
        assert follower.stdout.readline() == "first\n"
        learn.run(lambda: print("second"))
        assert follower.stdout.readline() == "second\n"
        # No one reads the follower's pipe now.
        learn.run(lambda: print("x" * (20 << 20), "last"))
        assert capfd.readouterr().out == f"second\n{'x' * (20 << 20)} last\n"
        late = cli("logs", "net")
        assert late.stdout.endswith("x last\n") and 256 << 10 <= len(late.stdout) < 300 << 10
        assert late.stderr == "[gpud: some output is no longer kept]\n"
        assert any(line.endswith("x last\n") for line in follower.stdout)
        learn.destroy()
        assert "no longer kept" in follower.stderr.read()
        assert follower.wait() == 0


def test_top_shows_learners_and_destroys_only_after_a_yes():
    first, second = gpud.learner(dict, name="first"), gpud.learner(type("\x1b[2J", (), {}))
    pids = gpud.info(first).pid, gpud.info(second).pid
    with Terminal("top", NO_COLOR="1") as top:
        top.expect(r"cpu .* [\d.]+ GiB / [\d.]+ GiB")
        top.expect(rf"> first +ready +[1-9]s +cpu +[\d.]+ [KM]iB +{pids[0]} .* \({os.getpid()}\)")
        top.type("d")
        top.expect(r"Destroy first \(l-\w+\)\?")
        top.type("n")
        top.expect("nothing was destroyed")
        top.type("j")
        top.expect(r"> \(\\u\{1b\}\[2J\)")
        top.type("dy")
        top.expect(r"freed .* verified")
        top.expect("Learners: 1;")
        top.type("q")
        assert top.finish() == 0
    assert list(map(is_gone, pids)) == [False, True]
    assert b"\x1b[?1049l" in top.raw and b"38;5" not in top.raw


def test_top_shows_gpus_and_unmanaged_processes(gpus):
    gpus.serve()
    with Terminal("top") as top:
        top.expect(r"(?s)cuda:0 .*cuda:3 .*cpu")
        gpus.set("foreign", 4 << 30)
        top.expect(r"5000000 +cuda:0 +4\.0 GiB +unknown")
        top.expect("[▁-█]{2}│")
