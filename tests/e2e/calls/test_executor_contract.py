"""`gpud.Executor` does what the users of `ProcessPoolExecutor` expect."""

import concurrent.futures
import gc
import os
import sys
import threading
import weakref
from concurrent.futures import BrokenExecutor

import gpud
import pytest
from support import eventually, script
from workloads import Box

pytestmark = pytest.mark.usefixtures("no_torch")


def test_the_initializer_sets_up_each_worker():
    source = """
        model = None
        def load(size):
            global model
            model = size
        def score(x): return model * x
        with gpud.Executor(2, None, load, (10,), max_tasks_per_child=3) as pool:
            print(pool.submit(score, x=2).result(), *pool.map(score, range(3), chunksize=2), model)
    """
    assert script(source) == "20 0 10 20 None\n"


def test_a_failed_initializer_breaks_the_executor():
    with gpud.Executor(1, initializer=int, initargs=["x"]) as pool:
        error = pool.submit(int).exception()
        assert isinstance(error, BrokenExecutor)
        with pytest.raises(BrokenExecutor):
            pool.submit(int)


def test_bad_arguments_raise_the_standard_errors():
    for kind, options in [
        (TypeError, {"initializer": 1}),
        (TypeError, {"max_tasks_per_child": "1"}),
        (ValueError, {"max_tasks_per_child": 0}),
    ]:
        with pytest.raises(kind):
            gpud.Executor(1, **options)
    with pytest.raises(ValueError, match="chunksize"):
        gpud.Executor(1).map(int, [1], chunksize=0)


def test_a_failure_belongs_to_its_future():
    with gpud.Executor(2) as pool:
        futures = [
            pool.submit(str, threading.Lock()),
            pool.submit(threading.Lock),
            pool.submit(sys.exit, 1),
            pool.submit(dict, self=1, fn=2, seed=3),
        ]
        kinds = [type(each.exception()) for each in futures[:3]]
        assert kinds == [gpud.TransferError, gpud.TransferError, SystemExit]
        assert futures[3].result() == {"self": 1, "fn": 2, "seed": 3}
    for argument in (1, threading.Lock()):
        with pytest.raises(RuntimeError, match="shutdown"):
            pool.submit(str, argument)


def test_map_takes_chunks_a_timeout_and_isolated_functions(fifo):
    with gpud.Executor(2) as pool:
        assert list(pool.map(pow, range(5), [2] * 9, chunksize=3)) == [0, 1, 4, 9, 16]
        pids = list(pool.map(gpud.isolated(lambda _: os.getpid()), range(5), chunksize=3))
        assert [pids.count(each) for each in pids] == [3, 3, 3, 2, 2]
        results = pool.map(divmod, [1, 1], [1, 0])
        assert next(results) == (1, 0)
        with pytest.raises(ZeroDivisionError):
            next(results)
        for result in pool.map(lambda n: Box(n=n), range(2), chunksize=2):
            reference = weakref.ref(result)
            del result
            eventually(lambda seen=reference: gc.collect() >= 0 and seen() is None)
        with pytest.raises(concurrent.futures.TimeoutError):
            next(pool.map(lambda path: path.read_text(), [fifo], timeout=0))
        pool.terminate_workers()
