"""The first Ctrl-C interrupts the call, and a second stops waiting for it. The learner is kept."""

import os
import signal

import pytest
from support import finish, is_gone, start_script, wait_for_exit

PRELUDE = """
import os, signal, time
from workloads import *
fifo = sys.argv[1]
learn, bystander = gpud.learner(Box), gpud.learner(Box)
"""


def interrupted(source, fifo):
    """Runs a client, and sends Ctrl-C to its process group once a worker announces itself."""
    client = start_script(PRELUDE + source, fifo)
    pid = int(fifo.read_text())
    os.killpg(client.pid, signal.SIGINT)
    return client, pid


def test_the_first_stops_the_call_and_keeps_the_weights(fifo):
    source = """
def fit(box):
    box.weights = "trained so far"
    try:
        sleep_for_ever(fifo)
    finally:
        print("cleaned up")
try:
    gpud.apply(learn, fit)
except KeyboardInterrupt:
    print(learn.weights, learn.echo(1), bystander.echo(2), gpud.info(learn).state, sep=", ")
"""
    assert finish(interrupted(source, fifo)[0]) == "cleaned up\ntrained so far, 1, 2, ready\n"


def test_code_that_handles_the_interrupt_returns_as_it_would_locally(fifo):
    source = """
def fit():
    try:
        sleep_for_ever(fifo)
    except KeyboardInterrupt:
        return "stopped early"
print(learn.run(fit))
"""
    assert finish(interrupted(source, fifo)[0]) == "stopped early\n"


def test_the_second_stops_waiting_and_keeps_a_learner_that_does_not_stop(fifo):
    source = """
def stubborn():
    try:
        sleep_for_ever(fifo)
    except KeyboardInterrupt:
        spin_in_c(fifo + "2")
try:
    learn.run(stubborn)
except KeyboardInterrupt:
    print(gpud.info(learn).state, bystander.echo(2))
"""
    second = fifo.with_name("fifo2")
    os.mkfifo(second)
    client, pid = interrupted(source, fifo)
    second.read_text()
    os.killpg(client.pid, signal.SIGINT)
    out, err = client.communicate()
    assert out == "busy 2\n"
    assert "interrupted twice" in err and "gpud destroy l-" in err
    assert is_gone(pid), "the call does not keep the script from exiting"


@pytest.mark.parametrize(
    "call", ["gpud.learner(sleep_for_ever, fifo)", "gpud.isolated(sleep_for_ever)(fifo)"]
)
def test_an_interrupted_start_leaves_no_worker(fifo, call):
    source = f"""
before = {{each.id for each in gpud.status().learners}}
try:
    {call}
except KeyboardInterrupt:
    print({{each.id for each in gpud.status().learners}} - before)
"""
    client, pid = interrupted(source, fifo)
    assert finish(client) == "set()\n"
    wait_for_exit(pid)


def test_interrupts_at_any_moment_of_a_transfer_never_cross_replies(fifo):
    source = """
import random
signal.signal(signal.SIGALRM, signal.default_int_handler)
random.seed(0)
data, stopped = gpud.share(b"h"), 0
for n in range(600):
    size = random.choice([1, 50_000, 4_000_000])
    try:
        signal.setitimer(signal.ITIMER_REAL, 10 ** random.uniform(-5, -2))
        assert learn.echo((n, bytes(size), data))[0] == n
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        stopped += 1
    assert learn.echo(-n) == -n
print(stopped > 100)
"""
    assert finish(start_script(PRELUDE + source, fifo)) == "True\n"


def test_another_exception_in_the_client_also_stops_the_call(fifo):
    source = """
def expire(*_): raise TimeoutError
signal.signal(signal.SIGINT, expire)
try:
    learn.run(sleep_for_ever, fifo)
except TimeoutError:
    print(learn.echo("next"))
"""
    assert finish(interrupted(source, fifo)[0]) == "next\n"


def test_the_first_also_stops_the_processes_that_the_call_waits_for(fifo):
    source = """
from concurrent.futures import ProcessPoolExecutor
def fit():
    with ProcessPoolExecutor(1) as pool:
        pool.submit(sleep_for_ever, fifo).result()
try:
    learn.run(fit)
except KeyboardInterrupt:
    print(learn.echo("kept"))
"""
    assert finish(interrupted(source, fifo)[0]) == "kept\n"


def test_random_numbers_go_on_from_where_an_interrupted_call_stopped(fifo):
    source = """
import random
random.seed(0); expected = [random.random() for _ in range(2)]
random.seed(0)
try:
    learn.run(lambda: (random.random(), sleep_for_ever(fifo)))
except KeyboardInterrupt:
    print(learn.run(lambda: random.random()) == expected[1])
"""
    assert finish(interrupted(source, fifo)[0]) == "True\n"
