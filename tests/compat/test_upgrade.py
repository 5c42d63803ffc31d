"""What was made under the last release goes on when this one is installed in its place.

The clients here do not import torch, so a worker keeps its own random state.
"""

import contextlib
import json
import os
import tempfile
from pathlib import Path

import pytest
import release
import typed
from support import HERE, PATIENCE, Gpus, eventually, finish

pytestmark = pytest.mark.skipif(
    os.environ.get("CI") != "true" and not release.is_in_history(),
    reason=f"the release is built from commit {release.COMMIT[:7]}, and there is no such history",
)

TRAINER = Path(__file__).with_name("trainer.py").read_text()
NOTEBOOK = Path(__file__).with_name("golden").joinpath("recipes/notebook.py").read_text()

#: Makes a kept trainer for each of NAMES, and stays, since a shared value ends with its process.
MAKER = """
    import json

    for name in NAMES:
        learn = gpud.learner(Trainer, name=name, keep=True, seed=1)
        learn.train(3)
        if name.startswith("parked"):
            learn.purge()
    handle = gpud.share({"weights": torch.arange(2000), "scale": lambda number: number * 3})
    with gpud.learner(Trainer, seed=1) as unbroken:
        print(json.dumps([unbroken.train(9)[3:], handle.id, handle.nbytes]))
    input()
"""

#: Has a live and a parked learner, and runs ACTION once it is told that it has been upgraded.
OLD_CLIENT = """
    import json

    class Counter:
        count = 0

        def add(self):
            self.count += 1
            return self.count

    live = gpud.learner(Counter, name=f"{NAME}-live", keep=True)
    parked = gpud.learner(Counter, name=f"{NAME}-parked", keep=True)
    live.add(), parked.add()
    parked.purge()
    print("ready")
    input()
    try:
        print(json.dumps({"result": eval(ACTION)}))
    except Exception as error:
        print(json.dumps({"error": str(error)}))
"""
ACTIONS = {
    "calls-live": "live.add()",
    "calls-parked": "parked.add()",
    "creates": "gpud.learner(Counter).add()",
}


#: Kept learners whose workers lack a part of the release's code, or hold what cannot be parked.
AWKWARD = """
    import threading

    def make(name):
        return gpud.learner(dict, name=name, keep=True)

    def use(module, table):
        table["ones"] = __import__(module).ones(3)

    for module in "numpy", "torch":
        (restored := make(f"restored-{module}")).purge()
        gpud.apply(restored, lambda table: use(module, table))
    gpud.apply(make("piped"), lambda table: table.update(pipe=open(__import__("os").pipe()[0])))
    gpud.apply(make("threaded"), lambda _: threading.Thread(target=threading.Event().wait).start())
"""

#: Imports numpy and torch, in its worker and then itself, only after the upgrade.
LATE_CLIENT = """
    learn = gpud.learner(dict, name="late", keep=True)
    print("ready")
    input()
    print(gpud.apply(learn, lambda _: __import__("numpy").ones(2)))
    def use_torch(table):
        return table.setdefault("ones", __import__("torch").ones(3))
    for step in lambda: gpud.apply(learn, use_torch), lambda: (__import__("torch"), len(learn)):
        try:
            step()
        except gpud.DaemonError as error:
            print("upgraded" in str(error))
"""


def first_line(process):
    return process.stdout.readline() or pytest.fail(process.stderr.read())


class Site(release.Installation):
    """What a user has made under the release. Each test has learners of its own in it."""

    def fill(self, trainers, typed_learners):
        self.start_daemon()
        maker = self.start_script(TRAINER, f"NAMES = {trainers}", MAKER)
        self.old_clients = {
            name: self.start_script(f"NAME, ACTION = {name, action}", OLD_CLIENT, GPUD_PRELOAD="")
            for name, action in ACTIONS.items()
        }
        typed.write_files(self.folder)
        self.file = self.cli("put", "data.npz").stdout.strip()
        for name in ("unbroken", *typed_learners):
            typed.create(self.cli, name, "absolute", "--device", "cpu")
            typed.train(self.cli, name)
            if name.startswith("parked"):
                self.cli("park", name)
        self.typed_steps = [typed.train(self.cli, "unbroken") for _ in range(2)]
        self.losses, *self.handle = json.loads(first_line(maker))
        for client in self.old_clients.values():
            first_line(client)

    def restart_daemon(self):
        self.end_daemon()
        self.start_daemon()

    def train(self, name):
        """Three more steps, from a new client."""
        return json.loads(self.script(f"print(gpud.attach({name!r}).train(3))"))

    def usage(self):
        (mine,) = self.json("usage")["users"] or [{"gpu_gib_hours": 0}]
        return mine["gpu_gib_hours"]

    def state(self, name):
        (learner,) = (each for each in self.json("status")["learners"] if each["name"] == name)
        return learner["state"]

    def check_handles(self):
        self.cli("get", self.file, "-o", "copy.npz")
        assert (self.folder / "copy.npz").read_bytes() == (self.folder / "data.npz").read_bytes()
        source = f"""
            def total(value):
                return value["scale"](int(value["weights"].sum()))
            print(gpud.isolated(total)(gpud.Handle(*{self.handle})))
        """
        assert int(self.script(source)) == 3 * sum(range(2000))


@contextlib.contextmanager
def new_site():
    with tempfile.TemporaryDirectory(prefix="gpud-") as folder:
        gpus = Gpus(Path(folder, "gpus"), count=1)
        with contextlib.closing(Site(Path(folder), gpus.env)) as site:
            yield site


@pytest.fixture(scope="module")
def restarted():
    """Upgraded, with this release's daemon."""
    with new_site() as site:
        site.fill(
            ["live", "parked", "asked-for-memory", "asked-to-park"],
            ["typed", "parked-typed", "typed-asked-to-park"],
        )
        take_gpu = f"""
            import sys
            sys.path.append({str(HERE)!r})
            from workloads import GIB, Box, take_gpu
            gpud.learner(Box, name="on-gpu", keep=True).run(take_gpu, GIB)
        """
        site.script(take_gpu, CUDA_VISIBLE_DEVICES="0", GPUD_PRELOAD="")
        site.script(NOTEBOOK, GPUD_PRELOAD="")
        site.script(AWKWARD, GPUD_PRELOAD="")
        site.late_client = site.start_script(LATE_CLIENT, GPUD_PRELOAD="")
        first_line(site.late_client)
        site.usage_before = eventually(site.usage)
        site.upgrade()
        site.restart_daemon()
        site.usage_after = site.usage()
        yield site


@pytest.fixture(scope="module")
def not_restarted():
    """Upgraded, with the release's daemon still running."""
    with new_site() as site:
        site.fill(["live", "parked"], ["typed", "parked-typed"])
        site.script(AWKWARD, GPUD_PRELOAD="")
        site.upgrade()
        yield site


@pytest.mark.parametrize("name", ["live", "parked"])
def test_a_learner_goes_on_exactly(restarted, name):
    assert restarted.train(name) == restarted.losses[:3]
    # This time the new client sends a function of its own.
    source = f"print(gpud.apply(gpud.attach({name!r}), lambda own: own.train(3)))"
    assert json.loads(restarted.script(source)) == restarted.losses[3:]


@pytest.mark.parametrize("name", ["typed", "parked-typed"])
def test_a_typed_learner_goes_on_exactly(restarted, name):
    clipped = "train", name, "--data", "data.npz", "--clip", 1
    if name == "typed":
        assert "`gpud park` it" in restarted.cli(*clipped, check=False).stderr
    assert typed.train(restarted.cli, name) == restarted.typed_steps[0]
    restarted.cli("park", name)
    assert typed.train(restarted.cli, name) == restarted.typed_steps[1]
    restarted.cli(*clipped)


def test_a_notebooks_parked_learner_comes_back_as_a_notebooks(restarted):
    """Its record names the module that its worker must import first."""
    source = """
        def shell(_):
            from IPython import get_ipython
            return type(get_ipython()).__name__
        learn = gpud.attach("cells")
        print(learn.add(4), gpud.apply(learn, shell))
    """
    assert restarted.script(source) == "15 ZMQInteractiveShell\n"


def test_handles_keep_their_values(restarted):
    restarted.check_handles()


def test_usage_is_kept_and_goes_on_growing(restarted):
    assert restarted.usage_after >= restarted.usage_before
    eventually(lambda: restarted.usage() > restarted.usage_after)


def test_an_old_worker_is_first_asked_what_holds_its_memory(restarted):
    assert "model" in restarted.cli("memory", "asked-for-memory").stdout
    assert restarted.train("asked-for-memory") == restarted.losses[:3]


def test_an_old_worker_is_first_asked_to_park(restarted):
    restarted.cli("park", "asked-to-park")
    assert restarted.state("asked-to-park") == "parked"
    assert restarted.train("asked-to-park") == restarted.losses[:3]


def test_an_old_typed_worker_is_first_asked_to_park(restarted):
    restarted.cli("park", "typed-asked-to-park")
    assert restarted.state("typed-asked-to-park") == "parked"
    assert typed.train(restarted.cli, "typed-asked-to-park") == restarted.typed_steps[0]


def total_of_ones(site, name):
    return site.script(f"print(gpud.apply(gpud.attach({name!r}), lambda t: int(t['ones'].sum())))")


def refusal_to_attach(site, name):
    _, error = site.start_script(f"gpud.attach({name!r})").communicate(timeout=PATIENCE)
    assert site.state(name) == "ready"
    return error


@pytest.mark.parametrize("module", ["numpy", "torch"])
def test_an_old_worker_that_has_only_part_of_its_code_for_parking_moves(restarted, module):
    assert total_of_ones(restarted, f"restored-{module}") == "3\n"


def test_old_processes_that_import_a_library_late_lose_nothing(restarted):
    restarted.late_client.stdin.write("\n")
    assert finish(restarted.late_client) == "[1. 1.]\nTrue\nTrue\n"
    assert total_of_ones(restarted, "late") == "3\n"


@pytest.mark.parametrize(
    ("name", "words"),
    [("piped", "install the release that made it"), ("threaded", "would lose the running thread")],
)
def test_an_old_worker_that_cannot_move_is_left_as_it_was(restarted, name, words):
    assert words in refusal_to_attach(restarted, name)


def check_old_client(site, action):
    """Lets it act. Returns what its two learners have then counted to."""
    site.old_clients[action].stdin.write("\n")
    outcome = json.loads(finish(site.old_clients[action]))
    counts = {"live": 1, "parked": 1}
    if action == "calls-live" or "result" in outcome:
        assert outcome == {"result": 1 if action == "creates" else 2}
        counts |= {each: 2 for each in counts if action == f"calls-{each}"}
    else:
        assert "upgrad" in outcome["error"].lower()
    return counts


def check_counters(site, action, counts):
    for each, count in counts.items():
        assert int(site.script(f"print(gpud.attach('{action}-{each}').add())")) == count + 1


@pytest.mark.parametrize("action", ACTIONS)
def test_an_old_client_works_or_is_told_of_the_upgrade(restarted, action):
    check_counters(restarted, action, check_old_client(restarted, action))


@pytest.mark.slow
def test_the_old_daemon_runs_on_and_loses_nothing(not_restarted):
    """Until it is restarted it may refuse, if it says why. Afterwards everything goes on."""
    site = not_restarted
    # For each learner, whether the old daemon let it train.
    has_trained = {}

    def works(failure):
        assert not failure or "restart" in failure.lower(), failure
        return not failure

    assert "restart the daemon" in refusal_to_attach(site, "threaded")
    clipped = site.cli("train", "typed", "--data", "data.npz", "--clip", 1, check=False)
    assert "would ignore a part of this request" in clipped.stderr
    counts = {action: check_old_client(site, action) for action in ACTIONS}
    for name in ("live", "parked"):
        client = site.start_script(f"print(gpud.attach({name!r}).train(3))")
        out, err = client.communicate(timeout=PATIENCE)
        has_trained[name] = works(client.returncode and err)
        if has_trained[name]:
            assert json.loads(out) == site.losses[:3]
    for name in ("typed", "parked-typed"):
        try:
            step, failure = typed.train(site.cli, name), None
        except AssertionError as error:
            failure = str(error)
        has_trained[name] = works(failure)
        if has_trained[name]:
            assert step == site.typed_steps[0]

    site.restart_daemon()
    for name in ("live", "parked"):
        assert site.train(name) == (site.losses[3:] if has_trained[name] else site.losses[:3])
    for name in ("typed", "parked-typed"):
        assert typed.train(site.cli, name) == site.typed_steps[1 if has_trained[name] else 0]
    for action in ACTIONS:
        check_counters(site, action, counts[action])
    site.check_handles()
