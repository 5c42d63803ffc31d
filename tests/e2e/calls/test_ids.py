"""An `id` or a pointer that is kept as a number is right or refused, and other numbers stay."""

import os
import resource
import subprocess
import sys
from pathlib import Path

import cloudpickle
import gpud
import pytest
from support import GPUD, script

DEBIANS = "/usr/bin/python3"
HAS_LOW_HEAP = "import os, sys; sys.exit(sys.version_info < (3, 10) or id(os.PathLike) >= 1 << 40)"


@pytest.fixture
def debians(no_torch, tmp_path, monkeypatch):
    """The system's Python with nothing but gpud, if that is not position-independent."""
    if not os.path.exists(DEBIANS) or subprocess.run([DEBIANS, "-c", HAS_LOW_HEAP]).returncode:
        pytest.skip(f"{DEBIANS} is missing, too old or position-independent")
    (site := tmp_path / "site-packages").mkdir()
    for package in gpud, cloudpickle:
        (site / package.__name__).symlink_to(Path(package.__file__).parent)
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.setenv("GPUD_BINARY", str(GPUD))
    return DEBIANS


@pytest.fixture(params=["own", "debians"])
def python(request, no_torch):
    return sys.executable if request.param == "own" else request.getfixturevalue("debians")


CALLS = """
    class Thing:
        def __init__(self, **attributes):
            vars(self).update(attributes)

        def __hash__(self):
            return id(self)

        def run(self, function, *args):
            return function(self, *args)

    def outcome(function, *args):
        try:
            return function(*args)
        except gpud.TransferError as error:
            assert "keep the object and not its id" in str(error), error
            return "refused"

    def check(name, function, *args):
        assert function(Thing(), *args) is True
        print(name, outcome(learn.run, function, *args))

    learn = gpud.learner(Thing)
    # Any of these may be the address of a class, here or there.
    near = [id(Thing) + step for step in range(-4096, 4096, 8)]
    numbers = [*near, *range(0, 1 << 31, 1 << 16), 1_800_000_000_000]
    Counted = type("Counted", (), {"numbers": numbers})
    assert learn.run(lambda _, each: (type(each).numbers, Thing), Counted()) == (numbers, Thing)

    a, b, c, d, e, f = (Thing() for _ in range(6))
    check("table", lambda _, x, table: id(x) in table, a, {id(a)})
    check("attribute", lambda _, x: x.key == id(x.part), Thing(part=b, key=id(b)))
    check("later key", lambda _, x, table: id(x) in table, c, {"first": 0, id(c): 1})
    check("tuple key", lambda _, x, table: (id(x), 0) in table, d, {(id(d), 0): 1})
    check("both", lambda _, x, table, key: id(x) == key, e, [id(e)], id(e))
    check("text", lambda _, x, text: id(x) > 0, g := Thing(), f"{g} {id(g)} {id(g):#x}")

    # A table is translated however it is sent, so parameter groups work.
    def grouped():
        parts = [Thing(), [], Thing()]
        return Thing(parts=parts, head={id(each) for each in parts[:2]})

    def groups(_, x):
        return [id(each) in x.head for each in x.parts] == [True, True, False]

    print("created", gpud.apply(gpud.learner(grouped()), lambda x: groups(None, x)))
    print("fetched table", groups(None, gpud.fetch(learn.run(lambda _: grouped()))))
    print("shared table", learn.run(groups, gpud.share(grouped())))
    print("executor", gpud.Executor().submit(groups, None, grouped()).result())

    # Keys stay as they are if something else has them too, or if they may be passed back.
    graph = gpud.learner(Thing(nodes={id(a): a, id(b): b}, edges=[(id(a), id(b))]))
    print("graph", graph.run(lambda self: all(n in self.nodes for n in self.edges[0])))
    keys = learn.run(lambda self: vars(self).setdefault("sets", {id(s := {1}): s}))
    print("key", learn.run(lambda self, key: key in self.sets, *keys))

    # As a mere name, an id is the same in every call.
    learn.run(lambda self, key, x: setattr(self, "cache", {key: x, x: 1}), id(f), f)
    print("name", learn.run(lambda self, key: self.cache[self.cache[key]], id(f)))

    learn.kept = kept = Thing()
    learn.matches = lambda key, kept=kept: id(kept) == key
    print("later call", outcome(learn.matches, id(kept)))

    learn.run(lambda self: setattr(self, "made", Thing(key=id(part := Thing()), part=part)))
    made = gpud.fetch(learn.made)
    print("fetched", outcome(lambda: made.key == id(made.part)))
    shared = gpud.share(Thing(part=b, key=id(b)))
    print("shared", outcome(learn.run, lambda _, x: x.key == id(x.part), shared))
    # A proxy's key is no id.
    print("proxy", outcome(lambda: id(learn.made) > 0))

    learn.held = Thing(part=(part := Thing()), key=id(part))
    learn.run(lambda self: vars(self).update(named=(x := Thing()), name=f"part {id(x)}"))
    gpud.park(learn)
    print("logged", outcome(learn.run, lambda self: id(self.named) > 0))
    print("parked", outcome(learn.run, lambda self: self.held.key == id(self.held.part)))
"""


def test_an_id_in_a_call_is_right_or_refused(python):
    found = dict(line.rsplit(" ", 1) for line in script(CALLS, python=python).splitlines())
    refused = ["attribute", "later key", "tuple key", "both", "later call"]
    refused += ["fetched", "shared", "parked"]
    right = ["table", "text", "proxy", "logged", "created", "fetched table", "shared table"]
    expected = {"name": "1"} | dict.fromkeys([*right, "executor", "graph", "key"], "True")
    assert found == expected | dict.fromkeys(refused, "refused")


NATIVE = """
import ctypes
LIBC = ctypes.CDLL("libm.so.6")
LIBC.malloc.restype = ctypes.c_void_p
POINTER = LIBC.malloc(100)
ctypes.memset(POINTER, 7, 100)
class Unused: pass
"""

PARKING = """
    sys.path.append(sys.argv[1])

    class Keeper:
        def __init__(self):
            import native

            self.kinds = [type(f"Kind{n}", (), {}) for n in range(50)]
            self.text = "x" * int("1000")
            self.key, self.builtin = id(self.kinds[0]), id(int)
            self.table = {"first": 0, (id(self.text), 0): 1, **{id(k): k for k in self.kinds}}
            self.of_library = id(native.Unused)
            self.short, self.rows = [1, 2], [{f"key {n}": f"word {n}"} for n in range(40)]
            self.of_plain = self.plain_ids()
            self.numbers = [*range(0, 1 << 31, 1 << 16), *range(0x400000, 0x480000, 8)]

        def plain_ids(self):
            ((key, word),) = self.rows[7].items()
            return [id(each) for each in (self.short, self.rows, self.rows[7], key, word)]

        def check(self):
            import ctypes, native

            assert (self.key, self.builtin) == (id(self.kinds[0]), id(int))
            assert all(self.table[id(each)] is each for each in self.kinds)
            assert self.table[id(self.text), 0] and self.of_library == id(native.Unused)
            assert self.of_plain == self.plain_ids()
            assert ctypes.string_at(native.POINTER, 100) == bytes([7] * 100)
            assert native.LIBC.ilogb(ctypes.c_double(8)) == 3
            return self.numbers

        def heap(self):
            import ctypes, os, resource

            (sbrk := ctypes.CDLL(None).sbrk).restype = ctypes.c_size_t
            # Sizing sets such a limit. If the heap could not grow, malloc would return no memory.
            limits = resource.getrlimit(resource.RLIMIT_DATA)
            resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, limits[1]))
            before, blocks = sbrk(0), [bytes(10_000) for _ in range(2000)]
            resource.setrlimit(resource.RLIMIT_DATA, limits)
            assert not any("DATA_LIMIT" in name for name in os.environ)
            low = [c for c in object.__subclasses__() if c.__flags__ & 512 and id(c) < 1 << 44]
            is_python = os.path.samefile("/proc/self/exe", sys.executable)
            return sbrk(0) > before, low, limits, is_python

    learn = gpud.learner(Keeper)
    numbers = learn.check()
    print(learn.heap())
    gpud.park(learn)
    assert learn.check() == numbers
"""


def park(python, tmp_path, **options):
    (folder := tmp_path / "more" / "site-packages").mkdir(parents=True)
    (folder / "native.py").write_text(NATIVE)
    return script(PARKING, folder, python=python, **options)


def test_ids_and_pointers_are_right_after_a_parking(debians, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    assert park(debians, tmp_path) == f"(True, [], {limits}, True)\n"


@pytest.mark.slow
def test_and_in_this_python(no_torch, tmp_path):
    assert park(sys.executable, tmp_path).endswith("True)\n")


@pytest.mark.slow
def test_and_under_a_limit_on_data(debians, tmp_path):
    limits = 6 << 30, 8 << 30
    found = park(
        debians, tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, limits)
    )
    assert found == f"(True, [], {limits}, True)\n"
