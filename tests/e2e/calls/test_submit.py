"""`gpud.submit`, while its client lives."""

import asyncio
import concurrent.futures
import gc
import os
import re
import signal
import threading
import time
import weakref

import gpud
import pytest
from long_runs import Trainer, release
from support import PATIENCE, cli, eventually, finish, script, start_script


@pytest.fixture
def learn(no_torch):
    return gpud.learner(Trainer)


def test_calls_run_in_order_and_an_ordinary_call_keeps_its_place(learn, fifo, background, capsys):
    first = gpud.submit(learn.fit, "a", fifo)
    # Naming a method for the first time must not wait for the running call.
    rest = [gpud.submit(learn.save), gpud.submit(lambda own, n: own.fit(n), learn, n="b")]
    assert isinstance(first, concurrent.futures.Future)
    assert (first.running(), rest[0].running()) == (True, False)
    ordinary = background(learn.fit, "c")
    with pytest.raises(concurrent.futures.TimeoutError):
        first.result(0.01)
    release(fifo)
    assert [each.result() for each in (first, *rest, ordinary)] == ["a", ["a"], "b", "c"]
    assert (learn.log, gpud.wait(learn)) == (["a", "b", "c"], "b")
    assert capsys.readouterr().out.split()[1::2] == list("aabbcc")


def test_many_short_calls_all_run_once_and_in_order(learn):
    def add(own, item):
        own.log.append(item["n"])
        return len(own.log)

    futures, item = [], {}
    for n in range(300):
        item["n"] = n
        futures.append(gpud.submit(add, learn, item if n % 2 else dict(item)))
        # Some arrive just as the worker runs out of calls.
        time.sleep(n % 5 / 5000)
    assert [each.result() for each in futures] == list(range(1, 301))
    assert learn.log == list(range(300))


@pytest.mark.slow
def test_the_arguments_of_queued_calls_are_not_searched_for_a_leak(learn, fifo):
    import numpy as np

    def censuses(_):
        from gpud._memory import watch

        return [each._censuses for each in watch.current._growth]

    gpud.submit(learn.fit, "a", fifo)
    for n in range(80):
        gpud.submit(lambda _, batch: time.sleep(0.005), learn, np.full(100_000, n))
    release(fifo)
    assert gpud.apply(learn, censuses) == [0]


def test_arguments_and_globals_are_as_at_submit_and_changes_come_back(no_torch, fifo):
    script(
        """
        import numpy as np
        from long_runs import Trainer, release

        RATE, SEEN, TABLE = 1, [], {"mine": 0}

        class Own(Trainer):
            def step(self, batch, history):
                SEEN.append(RATE)
                TABLE["theirs"] = TABLE["mine"]
                history.append(float(batch.sum()))
                return RATE, float(batch.sum())

        learn, batch, history = gpud.learner(Own), np.zeros(4), []
        futures = [gpud.submit(learn.fit, "gate", sys.argv[1])]
        for RATE in (2, 3, 4):
            batch[:], TABLE["mine"] = RATE, RATE
            futures.append(gpud.submit(learn.step, batch, history))
        RATE, batch[:] = 5, 5
        release(sys.argv[1])
        assert [each.result() for each in futures[1:]] == [(2, 8), (3, 12), (4, 16)]
        assert (SEEN, history, TABLE) == ([2, 3, 4], [8, 12, 16], {"mine": 4, "theirs": 4})
        assert learn.step(batch, history) == (5, 20) and SEEN == [2, 3, 4, 5]
        """,
        fifo,
    )


def test_what_the_worker_could_not_load_fails_its_calls_and_is_sent_again(no_torch, fifo):
    script(
        """
        from long_runs import Trainer, release

        class Unloadable:
            def __reduce__(self):
                return int, ("no number",)

        RATE = 1
        learn = gpud.learner(Trainer)
        assert gpud.apply(learn, read := lambda _, *more: RATE) == 1
        gpud.submit(learn.fit, "gate", sys.argv[1])
        bad_argument, fine = gpud.submit(read, learn, Unloadable()), gpud.submit(read, learn)
        RATE = Unloadable()
        bad_global, stale = gpud.submit(read, learn), gpud.submit(read, learn)
        release(sys.argv[1])
        errors = [type(each.exception()) for each in (bad_argument, bad_global, stale)]
        assert (errors, fine.result()) == ([ValueError, ValueError, gpud.TransferError], 1)
        RATE = 2
        assert gpud.submit(read, learn).result() == 2
        """,
        fifo,
    )


def test_cancelling_stops_one_call_whether_it_is_queued_or_running(learn, fifo):
    running, kept = gpud.submit(learn.fit, "a", fifo), gpud.submit(learn.fit, "b")
    queued, last = gpud.submit(learn.fit, "c"), gpud.submit(learn.save)
    assert queued.cancel() and running.cancel() and running.cancelled()
    assert not concurrent.futures.wait([running, kept, queued, last], PATIENCE).not_done
    assert (last.result(), last.cancel()) == (["b"], False)

    everything = [gpud.submit(learn.fit, "d", fifo), gpud.submit(learn.fit, "e")]
    gpud.cancel(learn)
    with pytest.raises(concurrent.futures.CancelledError):
        gpud.wait(learn)
    assert all(each.cancelled() for each in everything)
    assert gpud.submit(learn.save).result() == ["b"]


def test_a_future_is_awaited_and_giving_that_up_leaves_the_call(learn, fifo):
    async def main():
        future = gpud.submit(learn.fit, "a", fifo)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(future, 0.01)
        release(fifo)
        return await future

    assert asyncio.run(main()) == "a"


def test_an_awaited_call_may_raise_anything_and_only_a_task_that_waits_sees_it(learn, fifo):
    async def main():
        with pytest.raises(RuntimeError, match="StopIteration"):
            await asyncio.wait_for(gpud.submit(lambda _: next(iter(())), learn), PATIENCE)
        gpud.submit(learn.fit, "a", fifo)
        failed, last = gpud.submit(learn.fail), gpud.submit(learn.save)
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(failed, 0.01)
        release(fifo)
        await last
        return failed

    failed = asyncio.run(main())
    with pytest.raises(KeyError, match="diverged"):
        gpud.wait(learn)
    assert failed.done()


def test_an_error_goes_to_its_future_and_to_a_wait_until_it_is_seen(learn, capsys):
    with pytest.raises(gpud.DaemonError, match="nothing has been submitted"):
        gpud.wait(learn)
    failed, after = gpud.submit(learn.fail), gpud.submit(learn.parts)
    with pytest.raises(KeyError, match="diverged"):
        gpud.wait(learn)
    assert "in the worker" in str(failed.exception().__cause__)
    assert after.result()["self"] is learn and after.result()["other"].save() == []

    unseen = gpud.submit(learn.fail)
    concurrent.futures.wait([unseen])
    del unseen
    told = []
    eventually(lambda: told.append(capsys.readouterr().err) or "no one has asked" in "".join(told))


def test_a_result_that_has_been_seen_is_not_kept_alive(learn):
    def make(own):
        own.made = weakref.ref(made := Trainer())
        return made

    assert gpud.submit(make, learn).result().save() == []
    eventually(lambda: gpud.apply(learn, lambda own: own.made() is None))


def test_a_callback_may_call_the_learner_and_a_ref_may_not(learn, background):
    after = concurrent.futures.Future()
    gpud.submit(learn.fit, "a").add_done_callback(lambda _: after.set_result(learn.save()))
    assert after.result(PATIENCE) == ["a"]
    stop = threading.Event()
    waiting = gpud.submit(lambda _, event: event.wait(), learn, stop)
    stop.set()
    assert waiting.result(PATIENCE)
    with pytest.raises(gpud.Error, match="inside a call"):
        gpud.submit(lambda _, f: f(), learn, gpud.ref(lambda: learn.save())).result(PATIENCE)


def test_a_callback_may_wait_for_later_calls(learn, fifo):
    seen = concurrent.futures.Future()
    first, second = gpud.submit(learn.fit, "a", fifo), gpud.submit(learn.fit, "b")
    first.add_done_callback(lambda _: seen.set_result((second.result(), gpud.wait(learn))))
    release(fifo)
    assert seen.result(PATIENCE) == ("b", "b")


@pytest.mark.parametrize("keep", [False, True])
def test_an_exit_waits_for_a_callback_that_is_due(no_torch, fifo, keep):
    source = f"""
        import time
        from long_runs import Trainer, release

        learn = gpud.learner(Trainer, name="called-back", keep={keep})
        future = gpud.submit(learn.fit, "a", sys.argv[1])
        future.add_done_callback(lambda done: time.sleep(0.5) or print(*learn.save()))
        release(sys.argv[1])
        future.result()
        """
    try:
        assert script(source, fifo) == "begin a\nend a\na\n"
    finally:
        cli("destroy", "called-back", check=False)


def test_no_call_fails_for_its_functions_module_or_its_results_repr(learn):
    assert gpud.submit(eval("lambda _: 10**5000", {}), learn).result() == 10**5000


def test_what_cannot_be_submitted_is_refused(learn):
    for arguments in ((print, 1), (3,), (gpud.fetch, learn)):
        with pytest.raises(gpud.InvalidRequest):
            gpud.submit(*arguments)
    with pytest.raises(gpud.TransferError):
        gpud.submit(learn.fit, threading.Condition())
    with pytest.raises(EOFError, match="no standard input"):
        gpud.submit(lambda _: input(), learn).result()
    with pytest.raises(gpud.NoSuchLearner):
        gpud.wait("nobody")


def test_every_future_hears_of_a_crash_or_a_destroy(learn, fifo):
    futures = [gpud.submit(learn.crash, fifo), gpud.submit(learn.save)]
    release(fifo)
    assert [type(each.exception(PATIENCE)) for each in futures] == [gpud.WorkerDied] * 2
    with pytest.raises(gpud.WorkerDied):
        gpud.wait(learn)
    other = gpud.learner(Trainer)
    future = gpud.submit(other.fit, "a", fifo)
    other.destroy()
    assert type(future.exception(PATIENCE)) is gpud.LearnerDestroyed


def test_a_learner_that_is_not_kept_finishes_its_calls_before_it_ends(no_torch, fifo, watch):
    events, learn = watch(), gpud.learner(Trainer)
    id, future = gpud.info(learn).id, gpud.submit(learn.fit, "a", fifo)
    del learn
    gc.collect()
    release(fifo)
    assert future.result(PATIENCE) == "a"
    events.learner("ended", id=id)

    source = """
        import time
        from long_runs import Trainer

        with gpud.learner(Trainer) as learn:
            future = gpud.submit(lambda own: time.sleep(0.1) or own.fit("a"), learn)
        assert future.done()
        learn = gpud.learner(Trainer)
        gpud.submit(learn.fit, "b", sys.argv[1])
        gpud.submit(learn.fit, "c")
        """
    client = start_script(source, fifo)
    # A normal end kills a plain call after 2 s.
    assert "waiting for the calls" in client.stderr.readline()
    release(fifo)
    assert finish(client).split()[1::2] == list("aabbcc")


def test_ctrl_c_stops_a_wait_and_not_the_work(learn, fifo):
    future = gpud.submit(learn.fit, "a", fifo)
    for wait in (future.result, lambda: gpud.wait(learn), learn.save):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            wait()
    release(fifo)
    assert (future.result(), learn.log) == ("a", ["a"])


@pytest.mark.parametrize(
    ("library", "shown"), [("tqdm", "epoch: +30% 3/10"), ("fastprogress", "0/2, 3/10")]
)
def test_the_status_shows_what_runs_and_its_bar(learn, fifo, library, shown):
    def train(own):
        if library == "tqdm":
            from tqdm import tqdm

            steps = tqdm(range(10), "epoch", mininterval=0, miniters=1)
        else:
            from fastprogress import master_bar, progress_bar

            next(iter(epochs := master_bar(range(2))))
            steps = progress_bar(range(10), parent=epochs)
        for step in steps:
            if step == 3:
                own.fit("\x1b[2Jthird", fifo)

    assert gpud.info(learn).work is None
    future = gpud.submit(train, learn)
    eventually(lambda: "third" in (gpud.info(learn).work.last_line or ""))
    work = gpud.info(learn).work
    assert (work.title, work.submitted, 0 < work.seconds < PATIENCE) == ("train", True, True)
    assert re.search(f"train for 0:00:\\d+: {shown}", repr(gpud.status()))
    assert re.search(f"running: .*: train for \\d+s: {shown}", cli("status").stdout)
    release(fifo)
    future.result()
    # The hooks on the libraries must not stand in the way of a snapshot.
    gpud.park(learn)
    assert len(learn.log) == 1
