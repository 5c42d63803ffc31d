"""A notebook goes on in the next worker as it would have in the first, or keeps its worker."""

import os
import signal
import sqlite3

import front_end
import gpud
import parked_notebooks
import pytest
from administration import configure
from support import cli, eventually, wait_for_exit

#: Each is a cell that changes something, and one that shows it.
STATE = [
    ("x = [1]; x", "_, Out[1] is x, _1 is x, In[1]"),
    ("__version__ = '2'; n: int = 1", "__version__, __annotations__"),
    ("def f():\n    return 1 / 0", "import inspect; inspect.getsource(f)"),
    ("from __future__ import annotations", "def g(a: Undefined): pass"),
    ("from math import *", "floor(pi)"),
    ("%precision 2\n%xmode minimal\n%alias greet echo hello", "%greet\n3.14159"),
    ("%config InteractiveShell.ast_node_interactivity = 'all'", "1\n2"),
    ("%mkdir inner\n%cd -q inner\n%env NAME=value", "!echo $NAME ${{PWD##*/}}"),
    ("%%bash\necho once", "%%bash\necho again"),
    ("%macro again 1\n%store x", "%who_ls Macro"),
    (
        "from IPython.core.magic import register_line_magic\n"
        "@register_line_magic\ndef shout(line): return line.upper()",
        "%shout hey",
    ),
    (
        "ip, runs = get_ipython(), []\n"
        "ip.events.register('pre_run_cell', lambda _: runs.append(1))",
        "ip is get_ipython(), len(runs)",
    ),
    (
        "class Point: pass\n"
        "ip.display_formatter.formatters['text/plain'].for_type(Point, lambda *a: a[1].text('.'));",
        "Point()",
    ),
    (
        "import logging, sys\nlogging.basicConfig(stream=sys.stdout, level='INFO')",
        "logging.info('logged')",
    ),
    ("import decimal, random\ndecimal.getcontext().prec = 3", "decimal.Decimal(1) / 3"),
    ("random.seed(1)", "random.random()"),
    ("import contextvars\nv = contextvars.ContextVar('v')\nv.set(4);", "v.get()"),
    ("import asyncio\nloop = asyncio.get_event_loop()", "loop is asyncio.get_running_loop()"),
    ("shown = display('first', display_id='d')", "shown.update('second')"),
    ("%%capture caught\nprint('quiet')", "caught.stdout"),
    ("%%writefile script.py\ndef ran(): return n\nn = 9", "%run script.py\nran()"),
    ("pass", "ran(), __session__ != ''"),
    ("%xmode plain\n%time pass\nspare = 1\ndel __doc__", "%xdel spare\n%tb\n'__doc__' in dir()"),
    ("%whos", "%history -n 1-3"),
]


def test_the_shell_and_the_variables_are_those_of_a_plain_kernel(no_torch, tmp_path):
    shown = {}
    for name in ("python3", "gpud"):
        (folder := tmp_path / name).mkdir()
        with front_end.starter(folder) as start:
            kernel = start(name=name)
            for change, _ in STATE[:-1]:
                kernel(change)
            # A restored notebook must be as good to park as the first.
            for number in range(2 * (name == "gpud")):
                kernel.park()
                kernel.run(f"{number};", silent=True)
            shown[name] = [kernel.run(show) for _, show in STATE]
    for (_, show), plain, ours in zip(STATE, shown["python3"], shown["gpud"], strict=True):
        assert plain.content["status"] == "ok", show
        counts = [each.content["execution_count"] for each in (plain, ours)]
        assert (ours.text, counts[1]) == (plain.text, counts[0]), show


def test_start_up_code_runs_once_and_history_is_one_session(no_torch, start_kernel, tmp_path):
    (startup := tmp_path / "ipython/profile_default/startup").mkdir(parents=True)
    (startup / "a.py").write_text("open('starts', 'a').write('x')\nfrom_startup = 5")
    kernel = start_kernel()
    kernel("1")
    kernel.park()
    assert kernel("from_startup") == "5"
    assert kernel("%who") == "Interactive namespace is empty."
    kernel.park()
    assert (tmp_path / "starts").read_text() == "x"
    history = sqlite3.connect(startup.parent / "history.sqlite")
    assert history.execute("SELECT session FROM sessions").fetchall() == [(1,)]
    lines = history.execute("SELECT session, line FROM history").fetchall()
    assert lines == [(1, 1), (1, 2), (1, 3)]


def test_autoreload_sees_an_edit_that_was_made_while_parked(kernel, tmp_path):
    source = "print('imported')\nclass Net:\n    def answer(self): return {}"
    (file := tmp_path / "net.py").write_text(source.format(1))
    kernel("%load_ext autoreload\n%autoreload 2")
    kernel("from net import Net\nnet = Net()")
    kernel.park()
    assert kernel("net.answer()") == "1"
    kernel.park()
    file.write_text(source.format(22))
    os.utime(file, (file.stat().st_atime, file.stat().st_mtime + 5))
    assert kernel("net.answer(), Net().answer()").endswith("(22, 22)")


def test_a_warning_is_not_repeated_until_the_filters_change(kernel, tmp_path):
    (tmp_path / "lib.py").write_text("import warnings\ndef old(): warnings.warn('it is old')")
    assert "is old" in kernel("from lib import *\nold()")
    kernel.park()
    assert kernel("old()") == ""
    kernel("with warnings.catch_warnings(): pass")
    kernel.park()
    assert "is old" in kernel("old()")


def test_a_notebook_shows_what_it_does_on_a_plain_kernel(tmp_path):
    """`make test-notebooks` has the others."""
    path = parked_notebooks.TUTORIALS / "torch_autograd.py"
    assert parked_notebooks.check(path, tmp_path) == (3, 1)


def test_figures_still_appear_once(kernel):
    plot = "plt.plot([1, 2]);"
    kernel("import matplotlib.pyplot as plt\n%config InlineBackend.figure_formats = ['svg']")
    (first,) = kernel.run(plot).of("display_data")
    kernel.park()
    (second,) = kernel.run(plot).of("display_data")
    assert first["data"].keys() == second["data"].keys() == {"text/plain", "image/svg+xml"}


def test_a_front_ends_questions_and_polls_do_not_wake_it(kernel):
    kernel("class Net:\n    'A net.'\n    def forward(self): pass\nnet = Net(); net.frozen = 1")
    kernel.run("print(len(dir()))", store_history=False)
    questions = [
        ("kernel_info_request", {}),
        ("comm_info_request", {}),
        ("history_request", {"hist_access_type": "tail", "n": 5, "raw": True, "output": False}),
        *(
            ("is_complete_request", {"code": code})
            for code in ("1", "if x:", "if x:\n    1", "(1,", "1 +* 2", "%time 1", "await f()")
        ),
    ]

    def answers():
        # The banner has a random tip.
        return [kernel.ask(kind, **content) | {"banner": ""} for kind, content in questions]

    awake = answers()
    kernel.park()
    assert answers() == awake
    completed = kernel.ask("complete_request", code="net.f", cursor_pos=5)
    assert (completed["matches"], completed["cursor_start"]) == (["forward", "frozen"], 4)
    assert "A net." in kernel.ask("inspect_request", code="net", cursor_pos=1)["data"]["text/plain"]
    assert kernel.ask("usage_request", "control")["kernel_memory"] == 0
    assert "parked" in kernel.run("print(len(dir()))", store_history=False).error
    opening = kernel.send("comm_open", {"comm_id": "c", "target_name": "unknown", "data": {}})
    assert kernel.outcome(opening, channel=None).of("comm_close")
    assert kernel.learner["state"] == "parked"
    # VS Code's start-up code looks like a poll, but is new.
    assert kernel.run("print(net.frozen)", store_history=False).text == "1"


def test_the_daemon_parks_an_idle_kernel_although_it_is_polled(serve, folder, start_kernel):
    serve("--config", configure(folder, '[idle]\ntimeout = "1s"'))
    kernel = start_kernel()
    kernel("x = 5")
    eventually(lambda: kernel.run("x", store_history=False).content["status"] == "error")
    assert kernel.learner["state"] == "parked"
    assert kernel("x") == "5"


def test_it_goes_on_through_a_restart_of_the_daemon(serve, start_kernel):
    daemon = serve()
    kernel = start_kernel()
    for cell in ("x = 1", "%gpud park"):
        kernel(cell)
        daemon.process.terminate()
        daemon.process.wait()
        daemon.start()
        assert kernel("x") == "1"


def test_an_interrupt_does_not_hide_a_crash(serve, start_kernel):
    daemon = serve()
    kernel = start_kernel()
    worker = kernel.learner["pid"]
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        cell = kernel.client.execute("import os; os._exit(1)")
        wait_for_exit(worker)
        for _ in range(2):
            kernel.ask("interrupt_request", "control")
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    assert kernel.outcome(cell).error.startswith("WorkerDied")
    assert kernel("1") == "1"


def test_it_goes_on_after_another_client_has_woken_it(kernel):
    kernel("x = 1")
    for _ in range(2):
        kernel.park()
        with pytest.raises(gpud.Error, match="is a notebook"):
            gpud.attach(kernel.learner["id"]).anything()
    assert kernel("x") == "1"
    with pytest.raises(gpud.Error, match="is a notebook"):
        gpud.attach(kernel.learner["id"]).anything()
    assert kernel("x") == "1"


def test_it_stays_in_a_folder_that_is_renamed_meanwhile(kernel, tmp_path):
    kernel("%mkdir old\n%cd -q old")
    kernel.park()
    (tmp_path / "old").rename(tmp_path / "new")
    kernel("open('here', 'w').close()")
    assert (tmp_path / "new/here").exists()


def test_a_variable_that_comes_too_late_for_a_preloaded_library_is_named(no_torch, start_kernel):
    kernel = start_kernel(env={"GPUD_PRELOAD": "numpy"})
    cell = "import os; os.environ['OMP_NUM_THREADS'] = '7'"
    assert "numpy will not see OMP_NUM_THREADS" in kernel(cell)
    assert kernel(cell) == ""


UNSAVEABLE = {
    "import socket\nthing = [socket.socket()]": "thing[0]",
    "def count():\n    yield 1\n    yield 2\nthing = count(); next(thing);": "thing",
    "thing = threading.Thread(target=threading.Event().wait, name='thing')\nthing.start()": "thing",
    "import asyncio\nthing = asyncio.create_task(asyncio.sleep(500))": "thing",
}


@pytest.mark.parametrize(("cell", "reason"), UNSAVEABLE.items(), ids=range(len(UNSAVEABLE)))
def test_what_cannot_be_saved_keeps_the_process_until_it_is_forced(kernel, cell, reason):
    kernel(f"import threading\nkept = 1\n{cell}\ndef use(): return thing")
    pid = kernel.learner["pid"]
    refusal = kernel("%gpud park")
    assert "keeps its process" in refusal and reason in refusal and "--force" in refusal
    assert (kernel("use() is thing"), kernel.learner["pid"]) == ("True", pid)
    receipt = kernel("%gpud park --force")
    assert "verified" in receipt and "Dropped: thing" in receipt
    assert kernel("kept, use.__name__, 'thing' in dir()") == "(1, 'use', False)"


LEFT_OVER = """
import multiprocessing, sqlite3, tarfile
with multiprocessing.Pool(1) as pool:
    pool.map(abs, [1])
for kind in ("gz", "bz2", "xz"):
    with tarfile.open(kind, f"w:{kind}") as globals()[kind]:
        pass
db = sqlite3.connect("db")
cursor = db.cursor()
db.close()
"""


def test_a_learner_of_a_magic_keeps_the_process(kernel):
    kernel("%%gpud inner\nx = 1")
    assert "would lose the learner 'inner'" in kernel("%gpud park")
    kernel("%gpud destroy inner")
    assert "verified" in kernel("%gpud park")


OUTDATED = """
import copy, gpud, torch
model, x = torch.nn.Linear(1, 1), torch.ones(1)
baseline = copy.deepcopy(model)
def train(_):
    model(x).backward(), torch.optim.SGD(model.parameters(), 1).step(), model.zero_grad()
with gpud.learner(dict) as learn:
    gpud.apply(learn, train)
del learn
"""


@pytest.mark.slow
def test_a_model_that_a_learner_has_trained_stays_outdated(kernel):
    kernel(OUTDATED)
    for _ in range(2):
        kernel.park()
        for use in "model.eval()(x)", "model.state_dict()":
            assert "a learner has trained this model" in str(kernel.run(use).error)
        kernel("baseline.eval()(x), baseline.state_dict()")
    kernel("model.load_state_dict(baseline.state_dict()); model(x)")


def test_what_has_been_closed_does_not_keep_the_process(kernel):
    uses = ["pool.map(abs, [1])", "gz.add('db')", "xz.fileobj.write(b'')", "cursor.execute('')"]
    kernel(LEFT_OVER)
    errors = [kernel.run(each).error for each in uses]
    kernel.park()
    assert [kernel.run(each).error for each in uses] == errors
    kernel("pool.terminate(); pool.join(); bz2.close(); db.close()")
    kernel("pool = multiprocessing.Pool(1)")
    assert "keeps its process" in kernel("%gpud park")


def test_a_result_that_cannot_be_saved_does_not_keep_the_process(kernel):
    kernel("import socket; socket.socket()")
    kernel("2")
    assert "verified" in kernel("%gpud park")
    assert kernel("Out") == "{2: 2}"


def test_what_tracebacks_and_completions_have_cached_is_not_saved(kernel):
    kernel.park()
    blank = kernel.learner["parking"]["snapshot_bytes"]
    assert kernel.run("import argparse; argparse.ArgumentParser().add_argument()").error
    assert kernel.ask("complete_request", code="argparse.Arg", cursor_pos=12)["matches"]
    kernel.park()
    assert kernel.learner["parking"]["snapshot_bytes"] < blank + 500_000


def test_a_crash_is_explained_and_the_last_snapshot_is_offered(kernel):
    assert "nothing to recover" in kernel("%gpud recover")
    kernel("import ctypes\nx = 'saved'\n%gpud park")
    kernel("x = 'later'")
    cell, behind = map(kernel.client.execute, ["ctypes.string_at(0)", "print(x)"])
    error = kernel.outcome(cell).error
    assert error.startswith("WorkerDied") and "SIGSEGV" in error and "in string_at" in error
    assert "`%gpud recover`" in error and "after cell [2]" in error
    assert kernel.outcome(behind).content["status"] == "aborted"
    assert kernel.run("x").error.startswith("NameError")
    kernel("%gpud recover")
    recovered = kernel.run("x")
    assert (recovered.text, recovered.content["execution_count"]) == ("'saved'", 7)


@pytest.mark.parametrize("how", ["killed", "destroyed", "destroyed while parked"])
def test_an_end_between_cells_stops_the_next_cell_and_says_why(kernel, tmp_path, how):
    if how == "killed":
        os.kill(kernel.learner["pid"], signal.SIGKILL)
    else:
        kernel.park() if "parked" in how else None
        cli("destroy", kernel.learner["id"], "--reason", "maintenance")
    error = kernel.run("open('ran', 'w')").error
    assert ("SIGKILL" if how == "killed" else "maintenance") in error
    assert not (tmp_path / "ran").exists()
    assert kernel("1") == "1"
