"""What has changed in imported modules comes back with a parked learner."""

from support import script

LIBRARY = """
import itertools
DEFAULT = object()
REGISTRY, HISTORY, RATE, DOOMED = {"first": 1}, [], 0.1, 1
LOG = open("library.log", "w")
numbers = itertools.count()
connection, is_connected = None, False

class State:
    shared = {}
    def __init__(self):
        self.__dict__ = self.shared

class Model:
    made = 0
    def __init__(self, option=DEFAULT, seen=[]):
        Model.made += 1
        REGISTRY[type(self)] = self
        seen.append(1)
        self.option, self.state, self.seen = option, State(), seen

def counter():
    count = 0
    def add():
        nonlocal count
        count += 1
        return count
    return add
add = counter()
"""

CLIENT = """
def make():
    import library
    del library.DOOMED, library.REGISTRY["first"]
    library.RATE = 0.5
    library.State().step = 0
    return library.Model()
def use(own):
    import library
    own.state.step += 1
    library.HISTORY.append(next(library.numbers))
    print("step", file=library.LOG, flush=True)
    return (
        own.option is library.DEFAULT, library.REGISTRY == {library.Model: own}, library.RATE,
        hasattr(library, "DOOMED"), library.State().step, library.Model.made, library.add(),
        list(library.HISTORY), own.seen is library.Model.__init__.__defaults__[1],
        open("library.log").read().split(),
    )
def connect(_):
    import library, socket
    library.connection, library.is_connected = socket.socket(socket.AF_UNIX), True
learn = gpud.learner(make)
gpud.apply(learn, use)
gpud.park(learn)
print(gpud.apply(learn, use))
gpud.apply(learn, connect)
try:
    gpud.park(learn)
    print(gpud.apply(learn, lambda _: sys.modules["library"].is_connected))
except gpud.TransferError as error:
    print(str(error).partition(":")[0])
"""
EXPECTED = "(True, True, 0.5, False, 2, 1, 2, [0, 1], True, ['step', 'step'])"


def run_with_library_in(folder, cwd, source=LIBRARY):
    folder.mkdir(exist_ok=True)
    (folder / "library.py").write_text(source)
    return script(f"sys.path.append({str(folder)!r})\n{CLIENT}", cwd=cwd).splitlines()


def test_a_librarys_state_comes_back_except_what_it_must_make_again(no_torch, tmp_path):
    assert run_with_library_in(tmp_path / "site-packages", tmp_path) == [EXPECTED, "False"]


PRELOADED = """
import collections, contextvars, functools, itertools, random, threading
class Box:
    def __init__(self, **attributes):
        vars(self).update(attributes)
class Other(Box):
    pass
class Slots:
    __slots__ = "a", "b"
def plain(x=1, *, y=2):
    return x, y
def swapped():
    return "old"
def wrapped(seen=[]):
    return seen
def cell(held=1):
    return lambda: held
cell, partial = cell(), functools.partial(plain, y=3)
deep = Box(inner=Box(rate=0.1, rows=[[1], []], tags={"a"}), renamed={"a": None}, kind=Box())
slots, local, variable = Slots(), threading.local(), contextvars.ContextVar("variable")
slots.a = None
large = {n: [n] for n in range(300)}
numbers, dice, queue = itertools.count(), random.Random(0), collections.deque([1, 2])
again = Box(numbers=numbers)
moved = Box(first=Box(marker=object()), second=None)
replaced = Box(marker=object())
"""

#: It is imported later than the fork server's modules, and changes where their objects are.
PLUGIN = """
import library
old, library.replaced = library.replaced, library.Box(marker=object())
inner, library.wrapped = library.wrapped, lambda: inner()
library.deep.plugins = []
"""

CHANGES = """
def change():
    import library as l, plugin
    l.plain.__defaults__, l.plain.__kwdefaults__["y"], l.plain.note = (4,), 5, "note"
    l.swapped.__code__ = (lambda: "new").__code__
    l.cell.__closure__[0].cell_contents = 6
    l.partial.keywords["y"] = 7
    for l.deep.inner.rate in (n / 10 for n in range(2, 9)):
        pass
    l.deep.inner.rows[1].append(l.deep.inner.rows[0].pop())
    l.deep.inner.tags.add("b"), l.deep.plugins.append("added"), l.wrapped().append(8)
    l.deep.renamed["b"] = l.deep.renamed.pop("a")
    l.deep.kind.__class__, l.Box.size = l.Other, 9
    l.slots.b = None
    del l.slots.a
    l.local.value = 10
    l.variable.set(11), l.large[299].append(12), next(l.numbers), l.dice.random(), l.queue.rotate()
    l.moved.first, l.moved.second = None, l.moved.first
    return l.Box(markers=[l.moved.second.marker, plugin.old.marker, l.replaced.marker])
def read(own):
    import library as l, plugin
    return repr((
        l.plain(), l.plain.note, l.swapped(), l.cell(), l.partial(), vars(l.deep.inner),
        l.deep.plugins, l.wrapped(), l.deep.renamed, type(l.deep.kind), l.Other.size,
        hasattr(l.slots, "a"), l.slots.b, l.local.value, l.variable.get(), l.large[299], l.numbers,
        l.numbers is l.again.numbers, hash(l.dice.getstate()[1]), l.queue, l.moved.first,
        own.markers == [l.moved.second.marker, plugin.old.marker, l.replaced.marker],
    ))
def is_quick(_):
    return bool(sys.modules["gpud._snapshot.baseline"]._inherited)
learn = gpud.learner(change)
print(gpud.apply(learn, is_quick))
for _ in range(2):
    print(gpud.apply(learn, read))
    gpud.park(learn)
print(gpud.apply(learn, read))
"""


def test_every_kind_of_change_to_a_preloaded_library_comes_back(monkeypatch, tmp_path):
    monkeypatch.setenv("GPUD_PRELOAD", "library")
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "library.py").write_text(PRELOADED)
    (folder / "plugin.py").write_text(PLUGIN)
    is_quick, before, *after = script(f"sys.path.append({str(folder)!r})\n{CHANGES}").splitlines()
    assert (is_quick, after) == ("True", [before] * 2)


def test_the_state_of_the_users_module_comes_back_or_parking_is_refused(no_torch, tmp_path):
    refusal = "library.connection cannot be saved"
    assert run_with_library_in(tmp_path / "project", tmp_path) == [EXPECTED, refusal]


def test_a_module_that_was_edited_or_deleted_keeps_its_code(no_torch, tmp_path):
    for name in "edited", "deleted":
        (tmp_path / f"{name}.py").write_text("W = 3\nclass Net:\n def size(self): return W + 1\n")
    out = script(
        """
        import os, importlib
        def make():
            return [importlib.import_module(name).Net() for name in ("edited", "deleted")]
        learn = gpud.learner(make)
        open("edited.py", "w").write("W = 64\\nclass Net:\\n def size(self): return W * 1000\\n")
        os.remove("deleted.py")
        gpud.park(learn)
        print(gpud.apply(learn, lambda own: [each.size() for each in own]))
        """,
        cwd=tmp_path,
    )
    assert out == "[4, 4]\n"


TOP_LEVEL = """
import json, os, shutil
shutil.rmtree("results", ignore_errors=True)
os.mkdir("results")
RATES = json.load(open("rates.json"))
"""


def park_with_results(source, folder):
    (folder / "rates.json").write_text("[0.1]")
    (folder / "job.py").write_text(source)
    return script(
        """
        import importlib, os
        learn = gpud.learner(lambda: [importlib.import_module("job").RATES])
        open("results/best", "w").close()
        os.remove("rates.json")
        try:
            gpud.park(learn)
        except gpud.TransferError as error:
            print(str(error).splitlines()[0])
        print(learn[0], os.listdir("results"))
        """,
        cwd=folder,
    ).splitlines()


def test_the_users_module_does_not_run_again(no_torch, tmp_path):
    generic = "import typing\nT = typing.TypeVar('T')\nclass Batch(typing.Generic[T]): pass\n"
    assert park_with_results(TOP_LEVEL + generic, tmp_path) == ["[0.1] ['best']"]


def test_one_that_must_be_imported_again_removes_nothing(no_torch, tmp_path):
    source = TOP_LEVEL + "import ctypes\nLENGTH = ctypes.CDLL(None).strlen\n"
    source = source.replace('json.load(open("rates.json"))', "[0.1]")
    assert park_with_results(source, tmp_path) == ["[0.1] ['best']"]


def test_one_that_is_imported_again_keeps_its_state(no_torch, tmp_path):
    source = LIBRARY + "import ctypes\nLENGTH = ctypes.CDLL(None).strlen\n"
    refusal = "library.connection cannot be saved"
    assert run_with_library_in(tmp_path / "project", tmp_path, source) == [EXPECTED, refusal]


def test_a_native_library_keeps_its_own_handle_however_low_that_is(no_torch, tmp_path):
    (folder := tmp_path / "site-packages").mkdir()
    source = "import ctypes, os\nC = ctypes.CDLL(None)\nC._handle = 16 * os.getpid()\n"
    (folder / "native.py").write_text(source)
    output = script(f"""
        import os
        sys.path.append({str(folder)!r})
        learn = gpud.learner(lambda: [__import__("native").__name__])
        gpud.park(learn)
        print(gpud.apply(learn, lambda _: __import__("native").C._handle == 16 * os.getpid()))
    """)
    assert output == "True\n"


def test_a_modules_exit_hook_runs_once_however_the_module_comes_back(no_torch, tmp_path):
    hook = "import atexit\natexit.register(lambda: print('ended', file=open('notes', 'a')))\n"
    (tmp_path / "hooked.py").write_text(hook)
    (tmp_path / "native.py").write_text("import ctypes\nLENGTH = ctypes.CDLL(None).strlen\n")
    script(
        """
        learn = gpud.learner(list)
        for name in "hooked", "native":
            gpud.apply(learn, lambda _, name: bool(__import__(name)), name)
            gpud.park(learn)
        """,
        cwd=tmp_path,
    )
    assert (tmp_path / "notes").read_text() == "ended\n"


def test_one_that_would_lose_a_row_when_imported_again_stops_the_parking(no_torch, tmp_path):
    source = TOP_LEVEL + (
        "import ctypes, sqlite3\nLENGTH = ctypes.CDLL(None).strlen\n"
        "sqlite3.connect('db').executescript('DROP TABLE IF EXISTS t; CREATE TABLE t (n)')\n"
    )
    source = source.replace('json.load(open("rates.json"))', "[0.1]")
    refusal, after = park_with_results(source, tmp_path)
    assert refusal.startswith("importing job again fails, since a statement on the table t of")
    assert after == "[0.1] ['best']"
