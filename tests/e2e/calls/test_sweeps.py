"""Many tasks, each in a fresh worker."""

import os
import signal
import threading

import gpud
import pytest
import torch
from support import eventually, finish, is_gone, script, start_script, status
from workloads import announce, crash, sleep_for_ever


def test_one_crash_fails_one_future():
    with gpud.Executor(2) as executor:
        futures = [
            executor.submit(crash, "segfault"),
            *(executor.submit(os.getpid) for _ in range(3)),
        ]
        assert list(executor.map(pow, [2, 3], [2, 2])) == [4, 9]
    assert isinstance(futures[0].exception(), gpud.WorkerDied)
    assert len({future.result() for future in futures[1:]}) == 3
    assert status()["learners"] == []
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(int)


def test_a_waiting_task_can_be_cancelled(fifo):
    with gpud.Executor(1) as executor:
        running, waiting = executor.submit(announce, fifo), executor.submit(crash, "exit")
        assert waiting.cancel()
        fifo.read_text()
    assert running.result() is None


def test_map_keeps_order_shows_progress_and_repeats_under_a_seed(capsys):
    fold = gpud.isolated(lambda n: (n, torch.rand(1).item()))
    sweeps = []
    for workers in (1, 3):
        torch.manual_seed(0)
        sweeps.append(fold.map(range(4), max_workers=workers))
    assert sweeps[0] == sweeps[1] != fold.map(range(4))
    assert [n for n, _ in sweeps[0]] == [0, 1, 2, 3]
    assert len({value for _, value in sweeps[0]}) == 4
    assert "4/4" in capsys.readouterr().err


def test_a_failure_ends_a_map_and_its_other_workers(fifo):
    def task(role):
        if role == "fail":
            raise LookupError(int(fifo.read_text()))
        sleep_for_ever(fifo if role == "announce" else None)

    with pytest.raises(LookupError) as raised:
        gpud.isolated(task).map(["announce", "fail", "follow"], max_workers=2)
    assert is_gone(raised.value.args[0])
    # The third may be withdrawn while its worker starts. That worker is ended in the background.
    eventually(lambda: status()["learners"] == [])


def test_ctrl_c_ends_a_sweep(fifo):
    source = """
        import workloads
        try:
            gpud.isolated(workloads.sleep_for_ever).map([sys.argv[1], None], progress=False)
        except KeyboardInterrupt:
            print(len(gpud.status().learners))
    """
    client = start_script(source, fifo)
    fifo.read_text()
    os.killpg(client.pid, signal.SIGINT)
    assert finish(client) == "0\n"


def test_an_isolated_functions_threads_and_hooks_finish(tmp_path):
    def train():
        import atexit

        threading.Timer(0.3, (tmp_path / "checkpoint").touch).start()
        atexit.register((tmp_path / "log").touch)

    gpud.isolated(train)()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["checkpoint", "log"]


def test_scikit_learn_runs_isolated_through_joblib():
    source = """
        import os, joblib, gpud.joblib
        from sklearn.datasets import load_iris
        from sklearn.model_selection import GridSearchCV, cross_val_score
        from sklearn.svm import SVC
        x, y = load_iris(return_X_y=True)
        search = lambda: GridSearchCV(SVC(), {"C": [0.01, 1]}, cv=2).fit(x, y).best_params_
        local = search()
        for jobs in (1, 2):
            with joblib.parallel_config("gpud", n_jobs=jobs):
                pids = cross_val_score(SVC(), x, y, scoring=lambda *_: os.getpid())
                print(len({*pids} - {os.getpid()}), search() == local)
    """
    assert script(source) == "5 True\n" * 2


@pytest.mark.parametrize(
    "sweep",
    ["gpud.isolated(len).map(items, max_workers=2)", "list(gpud.Executor(2).map(len, items))"],
)
def test_more_large_items_than_descriptors_are_swept(sweep, no_torch):
    source = f"""
        import resource
        gpud.status()
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        items = [bytes(40_000 + extra) for extra in range(100)]
        print({sweep} == list(map(len, items)))
    """
    assert script(source) == "True\n"


def test_joblib_may_dispatch_more_large_items_than_descriptors(monkeypatch):
    monkeypatch.setenv("GPUD_PRELOAD", "joblib")
    source = """
        import gpud.joblib, joblib, resource
        gpud.status()
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        parallel = joblib.Parallel(2, backend="gpud", pre_dispatch="all")
        print(sum(parallel(joblib.delayed(len)(bytes(40_000)) for _ in range(70))))
    """
    assert script(source) == "2800000\n"


def test_each_item_is_sent_as_it_was_when_it_was_yielded(no_torch):
    def settings():
        shared = {}
        for shared["rate"] in range(6):
            yield shared

    rates = gpud.isolated(lambda each: each["rate"]).map(settings(), max_workers=1)
    assert rates == list(range(6))


def test_a_callback_may_submit_many_large_tasks(no_torch):
    source = """
        import queue, resource
        gpud.status()
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        executor, later = gpud.Executor(1), queue.SimpleQueue()
        def submit_more(_):
            later.put([executor.submit(len, bytes(40_000)) for _ in range(20)])
        executor.submit(int).add_done_callback(submit_more)
        print({each.result() for each in later.get()})
    """
    assert script(source) == "{40000}\n"
