"""Random numbers that the client draws while a call is drawing from the same generators."""

import random
import sys
import threading

import cloudpickle
import gpud
import numpy
import pytest
import torch
from workloads import Box

cloudpickle.register_pickle_by_value(sys.modules[__name__])

DRAWS = {
    "random": lambda: random.random(),
    "gauss": lambda: random.gauss(0, 1),
    "numpy": lambda: numpy.random.rand(),
    "numpy normal": lambda: numpy.random.randn(),
    "torch": lambda: torch.rand((), dtype=torch.float64).item(),
    "torch normal": lambda: torch.randn(()).item(),
    "torch double normal": lambda: torch.randn((), dtype=torch.float64).item(),
}


def seed(number=0):
    random.seed(number), numpy.random.seed(number), torch.manual_seed(number)


def draw_all():
    return [draw() for draw in DRAWS.values()]


@pytest.fixture
def learn():
    return gpud.learner(Box)


@pytest.fixture
def idle_thread():
    done = threading.Event()
    threading.Thread(target=done.wait).start()
    yield
    done.set()


@pytest.fixture(params=["MT19937", "PCG64"])
def either_numpy_generator(request):
    before = numpy.random.get_bit_generator()
    numpy.random.set_bit_generator(getattr(numpy.random, request.param)())
    yield
    numpy.random.set_bit_generator(before)


def start_call(background, learn, fifo):
    """A call that draws, waits until the fifo is closed, and draws again."""
    call = background(learn.run, lambda: [*draw_all(), *fifo.read_text(), *draw_all()])
    return call, open(fifo, "w")


def test_no_number_is_drawn_twice(learn, background, fifo, either_numpy_generator):
    seed()
    # This leaves a normal number in each cache.
    drawn = draw_all()
    for _ in range(3):
        call, running = start_call(background, learn, fifo)
        with running:
            drawn += draw_all() + draw_all()
        drawn += call.result() + draw_all() + learn.run(draw_all)
    assert len(set(drawn)) == len(drawn)


def test_a_thread_that_never_stops_drawing_repeats_no_call(learn, background):
    calls = background(lambda: [learn.run(draw_all) for _ in range(50)])
    drawn = []
    while not calls.done():
        drawn.append(draw_all())
    for name in ("random", "numpy", "torch"):
        column = [row[list(DRAWS).index(name)] for row in drawn + calls.result()]
        assert len(set(column)) == len(column), name


def test_a_seed_that_is_set_during_a_call_holds(learn, background, fifo):
    seed(5)
    expected = draw_all() + draw_all()
    call, running = start_call(background, learn, fifo)
    with running:
        seed(5)
        drawn = draw_all()
    call.result()
    assert drawn + draw_all() == expected


def test_threads_that_do_not_draw_change_nothing(learn, background, idle_thread):
    seed()
    expected = [draw_all() for _ in range(5)]
    seed()
    drawn = [draw_all(), learn.run(draw_all), draw_all()]
    learn.echo(1)
    drawn.append(background(learn.run, draw_all).result())
    assert [*drawn, draw_all()] == expected


def test_calls_to_another_learner_do_not_disturb_a_seeded_call(learn, background, fifo):
    other = gpud.learner(Box)
    seed()
    expected = draw_all() + draw_all() + draw_all()
    seed()
    call, running = start_call(background, learn, fifo)
    with running:
        beside = [other.run(draw_all) for _ in range(2)]
    assert call.result() + draw_all() == expected
    assert len({*expected, *beside[0], *beside[1]}) == 5 * len(DRAWS)


def test_a_callback_draws_what_it_would_locally(learn, idle_thread):
    seed()
    expected = [draw_all() for _ in range(5)]
    seed()
    back = gpud.ref(draw_all)
    drawn = learn.run(lambda: [draw_all(), back(), back(), draw_all()])
    assert [*drawn, draw_all()] == expected
