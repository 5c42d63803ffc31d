"""A learner with `recover` is back at its last snapshot after a crash, and says so."""

import os
import signal
import socket
import threading

import gpud
import pytest
from support import cli, eventually, script, wait_for_exit
from workloads import MIB, Box, crash, take_host

pytestmark = pytest.mark.usefixtures("no_torch")


def kill(learn):
    os.kill(pid := gpud.info(learn).pid, signal.SIGKILL)
    wait_for_exit(pid)


def test_every_call_is_kept_and_every_crash_is_reported_once(tmp_path):
    def count_and_crash(own):
        own.count += 100
        with open(tmp_path / "runs", "a") as runs:
            runs.write("x")
        crash("segfault")

    learn = gpud.learner(Box, kwargs={"count": 0}, recover=0)
    learn.count = 1
    with pytest.raises(gpud.WorkerDied, match=r"SIGSEGV\n.*snapshot, which is \d+s old") as died:
        gpud.apply(learn, count_and_crash)
    assert 0 <= died.value.snapshot_age < 60 and died.value.signal == signal.SIGSEGV
    assert (learn.count, (tmp_path / "runs").read_text()) == (1, "x")

    learn.count = 2
    kill(learn)
    with pytest.raises(gpud.WorkerDied, match="SIGKILL"):
        learn.count = 3
    assert learn.count == 2
    # A parking's snapshot serves too.
    gpud.park(learn)
    with pytest.raises(gpud.WorkerDied, match="exited with code 0"):
        learn.run(crash, "exit")
    assert (learn.count, gpud.info(learn).recovery.crashes) == (2, 3)
    assert learn.destroy().outcome == "verified"
    with pytest.raises(gpud.LearnerDestroyed):
        learn.echo(1)


def test_proxies_find_their_objects_or_say_that_they_are_newer_than_the_snapshot():
    learn = gpud.learner(lambda: Box(part=Box(n=1), parts=[Box(n=2)]), recover="1h")
    taken = gpud.info(learn).recovery.snapshot_time
    part, (item,), newer = learn.part, learn.parts, learn.run(Box)
    part.n = 10
    assert gpud.info(learn).recovery.snapshot_time == taken
    for _ in range(2):
        with pytest.raises(gpud.WorkerDied):
            learn.run(crash, "kill")
        others = learn.run(lambda: [Box() for _ in range(50)])
        assert (part.n, item.n, learn.part is part, len(others)) == (1, 2, True, 50)
        with pytest.raises(gpud.Error, match="not in the snapshot"):
            newer.echo(1)


def test_what_the_client_shares_is_as_the_client_has_it(tmp_path):
    (tmp_path / "settings.py").write_text("rate = 1\nfatal = False\nseen = []")
    source = """
        import os, random, settings
        from workloads import crash

        history, config, scale = [], {"a": 1, "gone": 0}, 1

        class Trainer:
            bonus = 0

            def __init__(self):
                self.history, self.steps = history, 0

            def step(self):
                self.steps += 1
                self.history.append(self.steps)
                settings.seen.append(self.steps)
                if settings.fatal:
                    crash("kill")
                shared = config, scale, late, settings.rate, len(settings.seen), self.bonus
                return self.steps, *shared, os.environ.get("NAME"), os.getcwd(), random.random()

        learn = gpud.learner(Trainer, recover="1h")
        late = "late"
        learn.step()
        config["a"], scale, settings.rate, Trainer.bonus = 2, 5, 7, 9
        del config["gone"]
        os.environ["NAME"] = "value"
        os.chdir("/")
        learn.step()
        settings.fatal = True
        try:
            learn.step()
        except gpud.WorkerDied:
            settings.fatal = False
        random.seed(3)
        found = learn.step()
        expected = 1, {"a": 2}, 5, "late", 7, 3, 9, "value", "/", random.Random(3).random()
        assert found == expected, found
        assert history == settings.seen == [1, 2, 1], (history, settings.seen)
        assert gpud.apply(learn, lambda own: list(own.history)) == history
    """
    script(source, cwd=tmp_path)


def test_a_learner_that_cannot_be_saved_says_so():
    with pytest.raises(gpud.TransferError, match=r"learner\.server cannot be(.|\n)*leave out `rec"):
        gpud.learner(lambda: Box(server=socket.socket(socket.AF_UNIX)), recover="5m")
    for bad in ("soon", -1, True):
        with pytest.raises(gpud.InvalidRequest, match="not a duration"):
            gpud.learner(Box, recover=bad)
    learn = gpud.learner(Box, kwargs={"n": 1}, recover=0)
    # A loop that is under way in the client is no obstacle.
    numbers = learn.run(lambda: (n for n in range(3)))
    assert next(numbers) == 0
    with pytest.warns(gpud.Warning, match="without the running thread 'idler'"):
        learn.run(lambda: threading.Thread(target=signal.pause, name="idler", daemon=True).start())
    with pytest.warns(gpud.Warning, match=r"keeps its older snapshot.*learner\.server"):
        gpud.apply(learn, lambda own: vars(own).update(server=socket.socket(socket.AF_UNIX), n=2))
    assert "learner.server" in repr(gpud.status()) and "learner.server" in cli("status").stdout
    lacks = r"old and lacks the running thread 'idler', and all later work.*learner\.server"
    with pytest.raises(gpud.WorkerDied, match=lacks):
        learn.run(crash, "kill")
    assert learn.n == 1
    with pytest.raises(gpud.Error, match="not in the snapshot"):
        next(numbers)


def test_the_snapshot_outlives_the_daemon_and_the_next_client_hears_of_the_crash(serve):
    daemon = serve()
    script("gpud.learner(list, name='kept', keep=True, recover=0, memory='200MiB').append(1)")
    learn = gpud.attach("kept")
    daemon.process.kill()
    daemon.process.wait()
    with pytest.warns(gpud.Warning, match="older snapshot for recovery: the daemon cannot be"):
        len(learn)
    daemon.start()
    learn.append(2)
    pid = gpud.info(learn).pid
    daemon.process.terminate()
    daemon.process.wait()
    os.kill(pid, signal.SIGKILL)
    daemon.start()
    eventually(lambda: gpud.info(learn).state == "parked")
    source = """
        try:
            gpud.attach("kept").append(3)
        except gpud.WorkerDied:
            print("told")
    """
    assert script(source) == "told\n"
    assert script("print(gpud.fetch(gpud.attach('kept')))") == "[1, 2]\n"
    with pytest.raises(gpud.WorkerDied):
        len(learn)
    with pytest.raises(gpud.MemoryLimitExceeded, match="back at its last snapshot"):
        gpud.apply(learn, lambda own: (take_host(300 * MIB), signal.pause()))
    assert gpud.fetch(learn) == [1, 2]


@pytest.mark.parametrize(
    "taken_by",
    ["a queued call", "a parking", pytest.param("another client", marks=pytest.mark.slow)],
)
def test_only_what_has_changed_since_the_very_snapshot_is_sent_again(tmp_path, taken_by):
    (tmp_path / "settings.py").write_text("rate = 1")
    source = """
        import os, subprocess, warnings, settings

        warnings.simplefilter("ignore")
        steps, history, taken_by = 0, [], sys.argv[1]

        class Trainer:
            bonus = 0

            def step(self, is_fatal=False):
                global steps
                if is_fatal:
                    os.kill(os.getpid(), 9)
                steps += 1
                history.append(steps)
                return steps, settings.rate, self.bonus

        is_queued = taken_by == "a queued call"
        learn = gpud.learner(Trainer, recover=0 if is_queued else "1h")
        if is_queued:
            os.mkfifo("gate")
            gpud.submit(lambda _: open("gate").read(), learn)
        steps, settings.rate, Trainer.bonus = 10, 2, 2
        gpud.submit(learn.step) if is_queued else learn.step()
        if taken_by == "a parking":
            gpud.park(learn)
        elif not is_queued:
            other = "import gpud, sys; it = gpud.attach(sys.argv[1]); gpud.park(it); it.seen = 1"
            subprocess.run([sys.executable, "-c", other, gpud.info(learn).id], check=True)
        # As they were at the first snapshot, which is the last that a reply has told of.
        settings.rate, Trainer.bonus = 1, 0
        try:
            if is_queued:
                future = gpud.submit(learn.step, True)
                open("gate", "w").close()
                future.result()
            learn.step(True)
        except gpud.WorkerDied:
            print("died")
        print(*learn.step(), history)
    """
    assert script(source, taken_by, cwd=tmp_path) == "died\n12 1 0 [11, 12]\n"


def test_a_snapshot_waits_for_a_thread_that_its_call_has_left_at_work():
    def make():
        threading.Timer(1, lambda: setattr(box, "is_done", True)).start()
        return (box := Box(is_done=False))

    learn = gpud.learner(make, recover="5m")
    with pytest.raises(gpud.WorkerDied):
        learn.run(crash, "kill")
    assert learn.is_done


def test_a_module_is_the_same_on_both_sides_after_a_crash_behind_a_submitted_call(tmp_path):
    (tmp_path / "settings.py").write_text("seen = []")
    source = """
        import os, settings

        def see(_, what):
            settings.seen.append(what)
            return list(settings.seen)

        learn = gpud.learner(dict, recover="1h")
        os.mkfifo("gate")
        gpud.submit(lambda own: see(own, open("gate").read()), learn)
        fatal = gpud.submit(lambda _: os.kill(os.getpid(), 9), learn)
        with open("gate", "w") as gate:
            gate.write("first")
        assert type(fatal.exception()) is gpud.WorkerDied
        for what in "second", "third":
            assert gpud.apply(learn, see, what) == settings.seen, settings.seen
        print(*settings.seen)
    """
    assert script(source, cwd=tmp_path) == "first second third\n"
