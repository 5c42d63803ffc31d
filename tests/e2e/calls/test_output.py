"""What a worker prints appears live, in order, where the call was made, before it returns."""

import contextlib
import ctypes
import io
import logging
import os
import subprocess
import sys
import threading

import gpud
from support import eventually, finish, script, start_script
from workloads import MIB, Box


def test_every_kind_of_output_keeps_its_order():
    source = """
        import ctypes, logging, os, subprocess, warnings
        def talk(n):
            print("print", n, end="|")
            logging.getLogger("app").warning("log")
            os.write(1, b"fd1|")
            print("err", end="|", file=sys.stderr)
            ctypes.CDLL(None).printf(b"printf|")
            os.write(2, b"fd2|")
            print("again|", end="")
        learn = gpud.learner(dict)
        for n in range(200):
            gpud.apply(learn, lambda _: talk(n))
            print("returned")
        gpud.apply(learn, lambda _: warnings.warn("careful"))
        gpud.apply(learn, lambda _: subprocess.call(["echo", "child"]))
    """
    out = script(source, stderr=subprocess.STDOUT)
    expected = "".join(f"print {n}|log\nfd1|err|printf|fd2|again|returned\n" for n in range(200))
    assert out.startswith(expected)
    assert "UserWarning: careful" in out
    assert out.endswith("child\n")


def test_output_appears_while_the_call_is_running(fifo):
    source = "gpud.isolated(lambda f: print('so far', end='') or open(f).read())(sys.argv[1])"
    client = start_script(source, fifo)
    assert client.stdout.read(6) == "so far"
    fifo.write_text("go on")
    assert finish(client) == ""


def test_output_goes_to_the_callers_own_streams():
    learn = gpud.learner(Box)
    with contextlib.redirect_stdout(io.StringIO()) as out:
        learn.run(os.write, 1, b"caf\xc3")
        learn.run(os.write, 1, b"\xa9 \xff\xfe!")
    assert out.getvalue() == "café \ufffd\ufffd!"


def test_ten_megabytes_from_c_code_that_holds_the_gil(capsys):
    def flood():
        ctypes.PyDLL(None).puts(b"x" * (10 * MIB))

    gpud.isolated(flood)()
    out = capsys.readouterr().out
    assert (len(out), out.strip("x")) == (10 * MIB + 1, "\n")


def test_a_thread_that_prints_between_calls_is_shown_and_never_blocks(fifo, monkeypatch):
    def start():
        def talk():
            fifo.read_text()
            print("y" * MIB + "done")

        threading.Thread(target=talk).start()

    monkeypatch.setattr(sys, "stdout", io.StringIO())
    learn = gpud.learner(Box)
    learn.run(start)
    fifo.write_text("the call has returned")
    eventually(lambda: sys.stdout.getvalue().endswith("done\n"))
    assert len(sys.stdout.getvalue()) == MIB + 5


def test_log_records_reach_the_callers_handlers_at_the_callers_level(caplog):
    def train():
        logging.getLogger("app").debug("hidden")
        logging.getLogger("app").info("loss %.1f", 0.25, extra={"step": 3})

    caplog.set_level(logging.INFO)
    gpud.isolated(train)()
    assert [(r.name, r.getMessage(), r.step) for r in caplog.records] == [("app", "loss 0.2", 3)]


def test_a_later_change_of_level_follows(caplog):
    logger, learn = logging.getLogger("app.later"), gpud.learner(Box)
    learn.run(logger.debug, "hidden")
    logger.setLevel(logging.DEBUG)
    learn.run(logger.debug, "shown")
    assert caplog.messages == ["shown"]


def test_a_loggers_level_follows_when_it_is_unset_again(no_torch):
    logger = logging.getLogger("unset_again")
    with gpud.learner(dict) as learn:
        for level in (logging.DEBUG, logging.NOTSET):
            logger.setLevel(level)
            assert gpud.apply(learn, lambda _: logging.getLogger("unset_again").level) == level
