"""Crashes cost one learner, and exceptions cost nothing."""

import dataclasses
import errno
import json
import os
import signal
import subprocess
import sys
import threading
import traceback
import types
import weakref

import gpud
import pytest
import torch
from support import is_gone
from workloads import Box, CrashesWhenPickled, CrashesWhenUnpickled, crash, crash_while_sending

STAGES = {
    "unpickling": lambda learn, how: learn.echo(CrashesWhenUnpickled(how)),
    "running": lambda learn, how: learn.run(crash, how),
    "pickling": lambda learn, how: learn.run(CrashesWhenPickled, how),
    "sending": lambda learn, how: learn.run(crash_while_sending, how),
}
DEATHS = {
    "segfault": ("killed by SIGSEGV", signal.SIGSEGV, None),
    "exit": ("exited with code 0", None, 0),
    "kill": ("killed by SIGKILL", signal.SIGKILL, None),
    "run out": ("OOM killer", signal.SIGKILL, None),
}


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("how", DEATHS)
def test_a_crash_is_named_with_the_tail_of_stderr(stage, how, request, serve, capsys):
    # A daemon of its own, so that no other has seen the OOM killer at work.
    serve()
    if how == "run out":
        request.getfixturevalue("small_cgroup")
    bystander, learn = gpud.learner(Box), gpud.learner(Box)
    with pytest.raises(gpud.WorkerDied) as caught:
        STAGES[stage](learn, how)
    error, (words, sent, code) = caught.value, DEATHS[how]
    assert words in error.cause
    assert (error.signal, error.exit_code, error.out_of_memory) == (sent, code, how == "run out")
    assert ("OOM" in str(error)) == (how == "run out")
    assert f"about to {how}" in str(error)
    assert f"about to {how}" in capsys.readouterr().err
    assert error.receipt.verified
    with pytest.raises(gpud.WorkerDied, match=words):
        learn.echo(1)
    assert bystander.echo(1) == 1


def test_a_segfault_shows_where_python_was():
    def crash_among_many_modules():
        import sklearn.ensemble  # noqa: F401

        crash("segfault")

    with pytest.raises(gpud.WorkerDied, match=r'workloads.py", line \d+ in crash'):
        gpud.isolated(crash_among_many_modules)()


def caught_from(function, kind):
    learn = gpud.learner(Box)
    with pytest.raises(kind) as caught:
        learn.run(function)
    assert learn.echo("alive") == "alive"
    return caught.value


def raising(make):
    def fail():
        raise make()

    return fail


def test_an_exception_with_required_arguments_keeps_its_type():
    class Diverged(ArithmeticError):
        def __init__(self, step, loss):
            super().__init__(f"loss {loss} at step {step}")
            self.step = step

    error = caught_from(raising(lambda: Diverged(7, 1e9)), Diverged)
    assert (str(error), error.step) == ("loss 1000000000.0 at step 7", 7)


def test_an_exception_holding_a_lock_keeps_its_type_and_its_other_parts():
    class Busy(Exception):
        def __init__(self):
            super().__init__("busy")
            self.locks, self.count = [threading.Lock()], 3

    error = caught_from(raising(Busy), Busy)
    assert (str(error), error.count) == ("busy", 3)
    assert "lock" in error.locks


def test_exceptions_with_fields_of_their_own_arrive_whole():
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    missing = caught_from(lambda: open("/no/such"), FileNotFoundError)  # noqa: SIM115
    assert (missing.errno, missing.filename) == (errno.ENOENT, "/no/such")
    assert caught_from(lambda: json.loads("[1,"), json.JSONDecodeError).pos == 3
    assert caught_from(lambda: b"\xff".decode(), UnicodeDecodeError).object == b"\xff"
    assert caught_from(lambda: compile("1 +", "f", "eval"), SyntaxError).filename == "f"
    assert caught_from(lambda: __import__("nope"), ModuleNotFoundError).name == "nope"
    assert caught_from(raising(lambda: Frozen(4)), Frozen).code == 4
    failed = caught_from(lambda: subprocess.run("false", check=True), subprocess.CalledProcessError)
    assert (failed.returncode, failed.cmd) == (1, "false")
    assert caught_from(lambda: sys.exit(3), SystemExit).code == 3


def test_an_exception_from_a_module_that_only_the_worker_has_is_wrapped():
    def fail():
        module = sys.modules["only_there"] = types.ModuleType("only_there")
        exec("class Odd(KeyError): pass", vars(module))
        raise module.Odd("strange")

    error = caught_from(fail, gpud.RemoteError)
    assert isinstance(error, KeyError)
    assert (error.type_name, error.message) == ("only_there.Odd", "'strange'")
    assert 'raise module.Odd("strange")' in error.traceback


def test_a_chain_keeps_its_causes_and_shows_the_workers_lines():
    def fail():
        try:
            {}["missing"]
        except KeyError as cause:
            raise ValueError("outer") from cause

    error = caught_from(fail, ValueError)
    assert isinstance(error.__cause__, KeyError)
    shown = "".join(traceback.format_exception(error))
    assert '{}["missing"]' in shown
    assert 'raise ValueError("outer") from cause' in shown


def test_a_kept_out_of_memory_error_keeps_no_tensor():
    def step(box):
        batch = torch.ones(1 << 20)
        cycle = [batch]
        cycle.append(cycle)
        box.batch = weakref.ref(batch)
        raise torch.cuda.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    learn = gpud.learner(Box)
    with pytest.raises(torch.cuda.OutOfMemoryError) as kept:
        gpud.apply(learn, step)
    assert gpud.apply(learn, lambda box: box.batch() is None)
    assert "2.00 GiB" in str(kept.value)


@pytest.mark.parametrize("sticky", [True, False])
def test_only_an_error_that_ruins_the_context_ends_the_learner(sticky):
    def step():
        # The driver's part, played in the worker; tests/gpu has the real thing.
        def synchronize():
            if sticky:
                raise RuntimeError("CUDA error: the same again")

        torch.cuda.is_initialized, torch.cuda.synchronize = lambda: True, synchronize
        raise RuntimeError("CUDA error: device-side assert triggered\nmore advice")

    bystander, learn = gpud.learner(Box), gpud.learner(Box)
    pid = gpud.info(learn).pid
    with pytest.raises(RuntimeError, match="device-side assert triggered"):
        learn.run(step)
    assert is_gone(pid) == sticky
    if sticky:
        with pytest.raises(gpud.WorkerDied, match=r"ruined by an error: CUDA error: device-side"):
            learn.echo(1)
        learn = gpud.learner(Box)
    assert (learn.echo(1), bystander.echo(2)) == (1, 2)


def test_a_result_that_cannot_be_sent_is_named_and_costs_nothing():
    learn = gpud.learner(lambda: Box(parts={"guard": threading.Lock()}))
    with pytest.raises(gpud.TransferError, match=r"cannot send Box.parts\['guard'\]"):
        gpud.fetch(learn)
    assert learn.echo(1) == 1


def test_a_child_that_returns_into_gpud_does_not_answer_calls():
    def fork_and_return():
        if child := os.fork():
            return os.waitpid(child, 0)[1]
        return "from the child"

    learn = gpud.learner(Box)
    assert learn.run(fork_and_return) == 0
    assert learn.run(os.getpid) == gpud.info(learn).pid


def test_an_error_that_passes_through_a_generator_leaves_it_running():
    def stream():
        try:
            raise KeyError
        except KeyError as error:
            yield error
        yield "more"

    def consume(box):
        raise next(box.stream)

    learn = gpud.learner(lambda: Box(stream=stream()))
    with pytest.raises(KeyError):
        gpud.apply(learn, consume)
    assert next(learn.stream) == "more"
