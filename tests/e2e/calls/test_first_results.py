"""Locally there is one cache, and its first result for a key stands. So it does with workers."""

import pytest
from test_module_objects import compare
from test_never_silent import run

#: Each function gives what the file `now` says, which the programs change after every call.
STORE = """
import dataclasses, functools, pathlib, sqlite3, sys
def now(): return int(pathlib.Path("now").read_text())
def logged(function):
    def wrapper(*given): return function(*given)
    return wrapper
@functools.cache
def number(n, scale=1): return now()
@functools.lru_cache(5000, typed=True)
def recent(n, scale=1): return now(), n
@functools.cache
def is_odd(n): return now() % 2 == 1
@functools.cache
def deep(n): return (deep(n - 1) if n else 0) + now()
@functools.cache
def of(*objects): return now()
@functools.cache
def rows(n): return [now()] * 2000
@functools.cache
def chain(n): return [now()] * 2000 if n % 300 == 0 else chain(n - 1)
@logged
@functools.cache
def wrapped(n): return now()
@functools.cache
def connection(n): return sqlite3.connect(":memory:")
class Loader:
    def __init__(self): self.own = functools.cache(self.read)
    def read(self, n): return now()
    @functools.cache
    def __getitem__(self, n): return now()
    @functools.cache
    def deep(self, n): return (self.deep(n - 1) if n else 0) + now()
    @property
    @functools.cache
    def size(self): return now()
    @staticmethod
    @functools.cache
    def static(n): return now()
LOADERS = {"a": [Loader()]}
@functools.cache
def loader(): return Loader()
number("import"), rows("import"), is_odd("import")
"""
START = """
import itertools, pathlib
ticks = itertools.count(1)
def tick(): pathlib.Path("now").write_text(str(next(ticks)))
tick()
"""
IN_TURNS = """
import dataclasses, decimal
tick()
@dataclasses.dataclass(frozen=True)
class Point: x: int
def here(f): return f()
def show(f, *calls): print([(call(f), tick())[0] for call in calls])
turns = (here, there, alone), (there, alone, here), (alone, here, there)
"""
PROGRAM = """
show(lambda: (number("import"), rows("import")[0], is_odd("import")), there, alone, here)
mine, other = Loader(), Loader()
for n, calls in enumerate(turns):
    many = range(n * 1500, n * 1500 + 1500)
    def tables(): return [sum(map(hash, map(f, many))) for f in (number, recent, is_odd)]
    def shapes(): return number(-1, scale=n), recent(1.0, scale=n), deep(n * 200 + 200), wrapped(n)
    def values(): return of(Point(n)), of(decimal.Decimal(n), Point), of(frozenset("abc"), n)
    def objects(): return mine[n], mine.size, mine.own(n), LOADERS["a"][0][n], loader()[n]
    def methods(): return mine.deep(n * 200 + 200), Loader.static(n), connection(n) is not None
    show(lambda: (tables(), shapes(), values(), objects(), methods()), *calls)
    show(lambda: (of(n, 1), mine[-n - 1]), calls[0])
    show(lambda: (of(n, 1.0), other[-n - 1]), calls[1])
    n or (there(lambda: connection.cache_clear()), park())
def used():
    made = Loader()
    return made[0] and made
moved, kept = alone(used), []
there(lambda: kept.append(used())), tick(), alone(lambda: LOADERS.update(b=used())), tick()
show(lambda: (moved[0], kept[0][0], LOADERS["b"][0]), here, there)
chain(0), tick()
show(lambda: chain(280)[0], there, here)
"""


@pytest.mark.usefixtures("no_torch")
@pytest.mark.parametrize(
    "start", ["from store import *", pytest.param(STORE, id="cell", marks=pytest.mark.slow)]
)
def test_whoever_comes_later_gets_the_first_result(tmp_path, start):
    compare(tmp_path, START + start + IN_TURNS + PROGRAM, store=STORE)


def test_a_large_result_that_only_a_worker_has_had_is_compared_whole(no_torch, tmp_path):
    files = """
        import argparse, datetime, functools, pathlib, random
        def now(): return int(pathlib.Path("now").read_text())
        KINDS = {
            "list": lambda: [now()],
            "date": lambda: datetime.date(2000, 1, now()),
            "order": lambda: dict.fromkeys(sorted("ab", reverse=now() == 1)),
            "closure": lambda: (lambda n: lambda: n)(now()),
            "private": lambda: argparse.Namespace(_n=now()),
            "text": lambda: "x" * 9000 + str(now()),
            "same": lambda: {"a", "b", ("c", 1)},
        }
        @functools.cache
        def load(kind): return [KINDS[kind](), [0] * 2000]
        def use(kind): return len(load(kind))
    """
    source = """
        import files, pathlib
        def conflict(*call): return "files.load.cache_clear()" in refused(*call, kind=gpud.Conflict)
        def each(_): return [conflict(files.use, kind) for kind in files.KINDS]
        pathlib.Path("now").write_text("1"), gpud.isolated(each)(0)
        pathlib.Path("now").write_text("2")
        print(gpud.isolated(each)(0), each(0), sep="\\n")
        files.load.cache_clear()
        print(any(each(0)), pathlib.Path("now").write_text("3"), any(gpud.isolated(each)(0)))
    """
    assert run(tmp_path, source, files=files) == [*[str([True] * 6 + [False])] * 2, "False 1 False"]


def test_calls_side_by_side_go_on_with_one_result(no_torch, tmp_path):
    racing = """
        import functools, os, threading
        @functools.cache
        def first(n): return own.barrier.wait(60) * 0 + os.getpid()
        own = threading.local()
        def race(_, barrier): own.barrier = barrier; first(0)
    """
    source = """
        import racing, threading
        from concurrent.futures import ThreadPoolExecutor
        learners, barrier = [gpud.learner(dict), gpud.learner(dict)], threading.Barrier(2)
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda each: gpud.apply(each, racing.race, gpud.ref(barrier)), learners))
        print([gpud.apply(each, lambda _: racing.first(0)) == racing.first(0) for each in learners])
    """
    assert run(tmp_path, source, racing=racing) == ["[True, True]"]


MODELS = """
import functools, pathlib, torch
SPARSE = lambda: torch.eye(3).to_sparse_csr()
@functools.cache
def fresh(name): return torch.nn.Linear(2, 1)
@functools.cache
def loaded(name):
    if name == "a": return torch.compile(loaded("base")), torch.Generator(), SPARSE()
    model = torch.nn.Linear(2, 1)
    model.load_state_dict({"weight": torch.ones(1, 2), "bias": torch.ones(1)})
    return model
@functools.cache
def table(name): return torch.ones(9000, dtype=getattr(torch, pathlib.Path("type").read_text()))
def train(name):
    loaded(name)(torch.ones(2)).sum().backward()
    torch.optim.SGD(loaded(name).parameters(), 0.1).step()
"""


@pytest.mark.slow
@pytest.mark.parametrize("start", ["from models import *", pytest.param(MODELS, id="cell")])
def test_a_model_that_a_learner_has_made_is_matched_or_refused(tmp_path, start):
    source = """
learn = gpud.learner(dict)
def there(f): return gpud.apply(learn, lambda _: f() and None)
def conflict(f): return "cache_clear" in refused(f, kind=gpud.Conflict)
def both(f): return conflict(lambda: gpud.isolated(lambda: [f()] and None)()), conflict(f)
there(lambda: (fresh("a"), loaded("a"), train("trained")))
torch.manual_seed(0), (expected := torch.rand(1)), torch.manual_seed(0)
print(both(lambda: loaded("a")), bool(torch.rand(1) == expected))
print(both(lambda: fresh("a")), both(lambda: loaded("trained")))
pathlib.Path("type").write_text("half"), table("mine"), there(lambda: [table("theirs")])
pathlib.Path("type").write_text("float")
print(gpud.apply(learn, lambda _: table("mine").dtype), both(lambda: [table("theirs")]))
"""
    assert run(tmp_path, start + source, models=MODELS) == [
        "(False, False) True",
        "(True, True) (True, True)",
        "torch.float16 (True, True)",
    ]


KEYS = """
import functools, pathlib, weakref
def now(): return int(pathlib.Path("now").read_text())
@functools.cache
def of(*objects): return now()
class Item:
    @functools.cache
    def at(self, n): return now() + n
class Word:
    def __init__(self, text): self.text, self.made = text, now()
    def __eq__(self, other): return self.text == other.text
    def __hash__(self): return hash(self.text)
class Owner:
    def __init__(self): self.parts, self.word = [Item() for _ in range(3)], Word("own")
ITEMS = [Item() for _ in range(1200)]
RECORDS = {n: {"item": Item()} for n in range(1200)}
"""
ODD_KEYS = """
from keys import *
import keys
owner = Owner() if learn is None else gpud.learner(Owner)
def apply(obj, f, *more): return f(obj, *more) if learn is None else gpud.apply(obj, f, *more)
def inside(f): return apply(owner, f)
def outside(f): return f(owner)
for n, calls in enumerate([(inside, outside), (outside, inside)]):
    show(lambda it: (of(it, n), of(it.parts[n]), of((it.parts[2], n)), of(it.word, n)), *calls)
learn is None or gpud.park(owner)
show(lambda it: (of(it, 2), of(it.parts[0])), outside, inside)
mine = Item()
lent = mine if learn is None else gpud.ref(mine)
print(of(mine), tick(), apply(owner, lambda _, it: (of(it), of(it, 1)), lent), tick(), of(mine, 1))
for n, calls in enumerate(turns):
    def table(): return sum(map(keys.ITEMS[n].at, range(300)))
    show(lambda: (table(), of(keys.RECORDS[n]["item"]), of(Word(str(n)))), *calls)
there(lambda: (keys.ITEMS.reverse(), of(keys.ITEMS[0]))), tick()
show(lambda: (of(keys.ITEMS[0]), keys.ITEMS[-1].at(0)), here, there)
"""


def test_an_argument_is_one_key_behind_a_proxy_and_in_a_large_value(no_torch, tmp_path):
    compare(tmp_path, START + IN_TURNS + ODD_KEYS, keys=KEYS)


def test_what_has_no_pickle_is_refused_only_if_it_gives_each_item_once(no_torch, tmp_path):
    odd = """
        import functools, sqlite3, weakref
        @functools.cache
        def numbers(): return (n for n in range(9))
        @functools.cache
        def tools():
            if False: unset = 1
            return sqlite3.connect(":memory:"), lambda: unset
        class Part: pass
        class Slotted: __slots__ = ("part",)
        @functools.lru_cache(1)
        def size(obj): return [0]
        def alive():
            found = []
            for _ in range(30):
                (obj := Slotted()).part = Part()
                found.append(weakref.ref(obj.part)), size(obj)
            return sum(each() is not None for each in found)
    """
    source = """
        import odd
        print(gpud.isolated(lambda: (next(odd.numbers()), len(odd.tools()), odd.alive() <= 4))())
        print("cache_clear" in refused(odd.numbers, kind=gpud.Conflict), len(odd.tools()))
    """
    assert run(tmp_path, source, odd=odd) == ["(0, 2, True)", "True 2"]


def test_a_changed_result_for_a_proxy_is_fetched_or_refused_and_spares_others(no_torch, tmp_path):
    counting = """
        import functools
        class Counter:
            @functools.cache
            def seen(self): return []
            def add(self): return self.seen().append(1) or len(self.seen())
    """
    source = """
        from counting import Counter
        one, other = gpud.learner(Counter), gpud.learner(Counter)
        for _ in range(2):
            Counter.seen(one).append(1)
            print(gpud.apply(one, lambda it: len(it.seen())))
        print(one.add(), other.add(), Counter().add(), one.add(), other.add())
        print("has been changed" in refused(Counter.seen, one, kind=gpud.Conflict))
    """
    assert run(tmp_path, source, counting=counting) == ["1", "2", "3 1 1 4 2", "True"]
