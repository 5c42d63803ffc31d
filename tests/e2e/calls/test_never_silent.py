"""Where a worker cannot do as local code does, it raises: it never goes on with another result."""

import textwrap

import pytest
from support import script

REFUSED = """
import os
def refused(call, *args, kind=gpud.TransferError):
    try:
        call(*args)
    except kind as error:
        return str(error)
    return ""
def load(name): return refused(gpud.apply, learn, lambda _: bool(__import__(name)))
"""


def run(folder, source, **modules):
    for name, text in modules.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(text))
    return script(REFUSED + textwrap.dedent(source), cwd=folder).splitlines()


def test_an_import_spares_another_modules_memmap(no_torch, tmp_path):
    store = """
        import numpy as np
        OUT = np.memmap("out", mode="w+", shape=3)
        def put(_, at): OUT[at] = 7
    """
    source = """
        store, _ = map(__import__, ["store", "job"])
        # As in conda's Pythons.
        gpud.apply(learn := gpud.learner(dict), lambda _: bool(vars(os).pop("memfd_create", 0)))
        gpud.apply(learn, store.put, 0)
        print(repr(load("job")), gpud.apply(learn, store.put, 1), store.OUT)
    """
    job = "import store\nstore.OUT[:] = 1"
    assert run(tmp_path, source, store=store, job=job) == ["'' None [7 7 1]"]


def test_a_modules_learner_is_made_once(no_torch, tmp_path):
    service = """
        import gpud, os
        BEFORE, MADE = os.urandom(8), []
        class Model:
            def __init__(self): self.first = BEFORE; print("made"), MADE.append(1)
            def later(self): return AFTER
        # This bounds the harm if each worker does make the learner again.
        if len(os.listdir("marks")) < 3:
            open(f"marks/{os.getpid()}", "w").close()
            learn = gpud.learner(Model)
        AFTER = os.urandom(8)
        def use(): return learn.later()
    """
    eager = "import gpud\nRESULT = gpud.isolated(print)('ran')"
    source = """
        os.mkdir("marks")
        service, _ = map(__import__, ["service", "eager"])
        learn = service.learn
        print(learn.first == service.BEFORE, learn.later() == service.AFTER, service.MADE)
        print("service.py" in refused(gpud.apply, learn, lambda _: service.use()))
        print("eager.py" in load("eager"))
    """
    found = run(tmp_path, source, service=service, eager=eager)
    assert found == ["made", "ran", "True True [1]", "True", "True"]


def test_a_destroy_during_an_import_leaves_no_drafts(no_torch, tmp_path):
    job = """
        import os, sys, time
        draft = open("log", "w")
        if "gpud._worker.entry" in sys.modules:
            os.symlink(os.readlink(f"/proc/self/fd/{draft.fileno()}"), "draft")
            time.sleep(20)
    """
    source = """
        import threading, time
        assert __import__("job")
        learn = gpud.learner(dict)
        assert not os.path.lexists("draft")
        call = lambda: refused(gpud.apply, learn, lambda _: __import__("job"), kind=gpud.Error)
        (thread := threading.Thread(target=call)).start()
        while thread.is_alive() and not os.path.exists("draft"): time.sleep(0.01)
        gpud.destroy(learn), thread.join()
        print(os.path.exists(os.path.dirname(os.path.dirname(os.readlink("draft")))))
    """
    assert run(tmp_path, source, job=job) == ["False"]


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_write_to_an_array_that_came_after_its_view_raises(tmp_path, library):
    source = f"""
        from {library} import zeros
        def write(kept, whole, at):
            whole[at] += 1
            return float(kept[-1].sum())
        def attempt(*args):
            return bool(refused(gpud.apply, learn, write, *args, kind=gpud.Conflict))
        learn, table = gpud.learner(list), zeros((4, 2))
        learn.append(view := table[:2, 0])
        print(attempt(table, (3, 0)), attempt(table, (0, 1)), attempt(table, (0, 0)))
        learn.append(table := zeros((4, 2))), learn.append(view := table[:2, 0])
        print(gpud.apply(learn, write, table, (0, 0)), float(view.sum()))
    """
    assert run(tmp_path, source) == ["False False True", "1.0 1.0"]


def test_a_write_here_to_a_kept_array_during_its_call_arrives_later(no_torch, tmp_path):
    source = """
        import numpy, threading
        learn, first, second = gpud.learner(list), numpy.zeros(999), numpy.zeros(999)
        def keep(kept, array):
            kept.append(array), os.mkdir("begun")
            while not os.path.exists("written"): os.sched_yield()
        def write():
            while not os.path.exists("begun"): os.sched_yield()
            first.fill(1), os.mkdir("written")
        (thread := threading.Thread(target=write)).start()
        gpud.apply(learn, keep, first), thread.join()
        back = gpud.ref(lambda: second.fill(2))
        gpud.apply(learn, lambda kept, array, back: kept.append(array) or back(), second, back)
        print(gpud.apply(learn, lambda kept: [int(each[0]) for each in kept]))
    """
    assert run(tmp_path, source) == ["[1, 2]"]


WAITING = """
import ctypes, io, threading, time, types, control, numpy
def pause(): time.sleep(0.01)
COUNT, DONE = 0, False
def deepest(): return DONE
def deeper(): return deepest()
class Stopper:
    def __init__(self): self.seen = {"stop": False}
    def __call__(self): return self.seen["stop"]
def count(state):
    while state.count < 3: pause()
def items(state):
    own = state.items
    for _ in range(10**12):
        size = len(own)
        if size: break
        pause()
def popped(state):
    while True:
        try: return state.items.pop()
        except IndexError: time.sleep(0.01)
def deep(state):
    while not deeper(): pause()
def called(state):
    stopper = state.stopper
    while not stopper(): pause()
def in_module(state):
    while not control.JOBS: pause()
def of_global(state):
    for _ in range(2):
        while COUNT < 1: pause()
def element(state):
    while not state.array[0]: pause()
def large(state):
    while not state.large[-1]: pause()
def native(state):
    while not state.native.value: pause()
def written(state):
    while not state.text.getvalue(): pause()
def of_module(state):
    while not control.NATIVE.value: pause()
def drawing(state):
    for _ in range(250):
        if state.draws.random() > 1 or pause(): break
def harmless(state):
    end = time.monotonic() + 2
    while time.monotonic() < end + state.other: state.count, len(state.items), pause()
def training(state):
    # An early stop, where a step only logs what a monitor measures.
    for COUNT in range(250):
        if step(state) < COUNT: break
def counting(state):
    COUNT = 0
    while COUNT < 250: COUNT += 1; state.count, time.sleep(0.01)
def step(state):
    str([state.items, state.peak]), pause()
    return 1000
CHANGES = {
    count: "state.count = 3", items: "state.items.append(1)", popped: "state.items.append(1)",
    deep: "global DONE; DONE = True", called: "state.stopper.seen['stop'] = True",
    in_module: "control.JOBS.append(1)", of_global: "global COUNT; COUNT += 1",
    element: "state.array[0] = 1", large: "state.large[-1] = 1",
    native: "state.native.value = 1", of_module: "control.NATIVE.value = 1",
    drawing: "state.draws.random()", written: "state.text.write('go')",
    harmless: "state.count = 3; state.items.append(1)", counting: "state.count = 3",
    training: "state.items.append(1); state.peak = 0.5",
}
def attempt(loop):
    state = types.SimpleNamespace(count=0, other=0, items=[], stopper=Stopper())
    state.array, state.large, state.peak = numpy.zeros(1), numpy.zeros(150_000), None
    state.native, state.draws = ctypes.c_int(), numpy.random.default_rng()
    state.text = io.StringIO()
    learn, begun = gpud.learner(dict), threading.Event()
    def call(): gpud.apply(learn, lambda _, state: (control, begun.set(), loop(state)), state)
    def later(): begun.wait(), everyone.wait(), exec(CHANGES[loop], globals(), {"state": state})
    threading.Thread(target=later).start()
    if "never see" not in refused(call, kind=gpud.Conflict):
        print(loop.__name__ + "\\n", end="")
everyone = threading.Barrier(len(CHANGES))
threads = [threading.Thread(target=attempt, args=[each], daemon=True) for each in CHANGES]
[each.start() for each in threads]
deadline = time.monotonic() + 40
[each.join(deadline - time.monotonic()) for each in threads]
print([loop.__name__ for loop, thread in zip(CHANGES, threads) if thread.is_alive()])
gpud.destroy_all()
"""


def test_a_loop_that_waits_for_another_thread_is_interrupted(no_torch, tmp_path):
    *ended, left = run(
        tmp_path, WAITING, control="import ctypes; JOBS, NATIVE = [], ctypes.c_int()"
    )
    assert (sorted(ended), left) == (["counting", "drawing", "harmless", "training"], "[]")


def test_a_parking_drops_nothing_from_a_librarys_object_in_a_module(no_torch, tmp_path):
    state = """
        import ctypes, types
        # It cannot be saved, so a restore imports the module again.
        LENGTH = ctypes.CDLL(None).strlen
        box = types.SimpleNamespace(ids=None)
    """
    source = """
        import ctypes, socket, state
        learn = gpud.learner(dict)
        def put(_, make):
            state.box.ids = make()
        def started():
            next(found := (n for n in range(9)))
            return found
        for make in started, lambda: ctypes.pointer(ctypes.c_int(1)), socket.socket:
            gpud.apply(learn, put, make)
            print("box" in refused(gpud.park, learn))
    """
    assert run(tmp_path, source, state=state) == ["True", "True", "False"]


def test_a_number_that_a_client_has_freed_names_no_socket_after_a_parking(no_torch, tmp_path):
    source = """
        import stat, subprocess, sys
        first = "import gpud; kept = gpud.learner(list, name='freed', keep=True); input('-')"
        with subprocess.Popen([sys.executable, "-c", first], stdin=-1, stdout=-1) as other:
            other.stdout.read(1)
            learn = gpud.attach("freed")
            def count(_): return len(os.listdir("/proc/self/fd"))
            before = gpud.apply(learn, count)
            other.communicate(b"\\n")
        while gpud.apply(learn, count) == before: pass
        numbers = gpud.apply(learn, lambda _: [os.open(".", 0) for _ in range(4)])
        gpud.park(learn)
        print(gpud.apply(learn, lambda _: {stat.S_ISLNK(os.fstat(e).st_mode) for e in numbers}))
        learn.destroy()
    """
    assert run(tmp_path, source) == ["{True}"]


def test_what_a_library_makes_at_first_use_stops_no_call_and_no_parking(no_torch, tmp_path):
    helper = """
        import concurrent.futures, ctypes, jinja2
        POOL, LIBC = concurrent.futures.ThreadPoolExecutor(1), ctypes.CDLL(None)
        PAGES = jinja2.Environment(loader=jinja2.DictLoader({"a": "{{ x }}"}))
        EARLY = LIBC.atof
        def declare(_):
            LIBC.strtod.restype = EARLY.restype = ctypes.c_double
            LIBC.strtod.argtypes = [ctypes.c_char_p, ctypes.POINTER(ctypes.c_char_p)]
        def use(_):
            page = PAGES.get_template("a").render(x=POOL.submit(LIBC.abs, -1).result(20))
            return page, LIBC.strtod(b"2.5", None), EARLY(b"0.5")
    """
    source = """
        import helper
        gpud.apply(learn := gpud.learner(dict), helper.declare)
        print(*gpud.apply(learn, helper.use))
        gpud.park(learn)
        print(*gpud.apply(learn, helper.use))
    """
    assert run(tmp_path, source, helper=helper) == ["1 2.5 0.5"] * 2
