"""Things that a learner holds. Each function makes one, and returns a function that uses it.

The tests call that function on either side of a parking, and compare with a run that has none. They
run this file as `__main__`, so that its classes travel by value, as a notebook's do.
"""

import abc
import argparse
import array
import collections
import concurrent.futures
import contextvars
import csv
import dataclasses
import decimal
import enum
import functools
import importlib.util
import io
import itertools
import locale
import logging
import mmap
import multiprocessing
import operator
import os
import pathlib
import queue
import random
import re
import signal
import socket
import sqlite3
import sys
import tempfile
import threading
import time
import traceback
import types
import typing
import weakref

KINDS = {}


def kind(make):
    KINDS[make.__name__] = make
    return make


class Thing:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@kind
def state_that_pickling_drops(folder):
    class Forgetful:
        def __getstate__(self):
            return {}

        def __reduce__(self):
            return dict, ()

    own = Forgetful()
    own.history = [1]
    return lambda: (type(own).__name__, own.history.append(2), list(own.history))


@kind
def state_beside_what_only_its_class_can_rebuild(folder):
    class Reader:
        def __init__(self):
            self.count = 0
            self.__setstate__({})

        def __getstate__(self):
            return {"count": 0}

        def __setstate__(self, state):
            self.started = (each for each in range(2))
            next(self.started)

    def use(own=Reader()):  # noqa: B008
        own.count += 1
        return own.count, type(own.started).__name__

    return use


@kind
def state_beside_a_descriptor(folder):
    class Reader:
        def __init__(self):
            self.fd, self.reads = os.open(os.devnull, os.O_RDONLY), 0

        def __reduce__(self):
            return Reader, ()

    def use(own=Reader()):  # noqa: B008
        own.reads += 1
        return own.reads, os.read(own.fd, 1)

    return use


@kind
def containers_with_their_own_methods(folder):
    class Counting(dict):
        def __setitem__(self, key, value):
            self.writes += 1
            super().__setitem__(key, value)

    class Attributes(dict):
        def __init__(self):
            self.__dict__ = self

    class Forwarding:
        def __getattr__(self, name):
            return getattr(self.inner, name)

    counting, named, forwarding = Counting(), Attributes(), Forwarding()
    counting.writes, forwarding.inner = 0, [4, 4]
    recent, groups = collections.deque(maxlen=2), collections.defaultdict(lambda: [0])
    ordered = collections.OrderedDict(a=1, b=2)
    keys = ordered.keys()

    def use():
        counting[len(counting)] = named[f"n{len(named)}"] = 1
        recent.append(len(counting))
        ordered.move_to_end(next(iter(ordered)))
        groups[len(groups)].append(1)
        return repr((counting.writes, vars(named), forwarding.count(4), recent, keys, [*groups]))

    return use


@kind
def keys_in_a_cycle(folder):
    class Node:
        def __init__(self, name):
            self.name, self.peers, self.costs = [name], set(), {}

        def __hash__(self):
            return hash(self.name[0])

    nodes = [Node(name) for name in "abc"]
    for one, other in itertools.permutations(nodes, 2):
        one.peers.add(other)
        one.costs[other] = other.name
    return lambda: [(b in a.peers, a.costs[b]) for a, b in itertools.permutations(nodes, 2)]


@kind
def the_order_of_sets(folder):
    # Of numbers, since this process and its workers may hash strings differently.
    draw = random.Random(0).sample
    small = [set(draw(range(999), 6)) for _ in range(40)]
    large, frozen = set(draw(range(10**6), 1000)), frozenset(draw(range(999), 50))

    def use():
        large.difference_update(list(large)[::3])
        large.update(draw(range(10**6), 50))
        return large.pop(), list(large), list(frozen), [list(each) for each in small]

    return use


@kind
def a_log_whose_class_would_open_it_again(folder):
    class Log:
        def __init__(self):
            self.file = open(folder / "log", "w")  # noqa: SIM115

        def __reduce__(self):
            self.file.close()
            return Log, ()

        def __del__(self):
            self.file.close()

    log = Log()
    return lambda: (print("x", file=log.file, flush=True), (folder / "log").read_text())


@kind
def a_signal_handler(folder):
    seen = []
    signal.signal(signal.SIGALRM, lambda *_: seen.append(1))
    return lambda: (signal.raise_signal(signal.SIGALRM), len(seen))


@kind
def a_long_chain(folder):
    head = None
    for number in range(5000):
        head = Thing(number=number, rest=head)

    def use():
        total, link = 0, head
        while link:
            total, link = total + link.number, link.rest
        return total

    return use


@kind
def tables_by_id(folder):
    parts = [Thing(), Thing()]
    names = {id(each): str(at) for at, each in enumerate(parts)}
    return lambda: [names[id(each)] for each in parts]


@kind
def many_records(folder):
    Pair = collections.namedtuple("Pair", "a b")

    @dataclasses.dataclass(frozen=True)
    class Row:
        label: int
        ids: list

    rows = [Row(n, [Pair(n, "x")]) for n in range(100)]
    again, places, ends = rows[7].ids, {id(rows[3]): "third"}, []
    weakref.finalize(rows[-2], ends.append, "ended")

    def use():
        again.append(rows.pop().label)
        return repr(rows[7]), places[id(rows[3])], list(ends)

    return use


@kind
def weak_references(folder):
    part = Thing(use=lambda: 1)
    values, keys = weakref.WeakValueDictionary(a=part), weakref.WeakKeyDictionary({part: 1})
    members, proxy, dead = weakref.WeakSet([part]), weakref.proxy(part), weakref.ref(Thing())
    doomed = [Thing(), Thing()]
    values.update(b=doomed[0], c=doomed[1])
    ends = []
    for at, each in enumerate(doomed):
        weakref.finalize(each, ends.append, at)
    del each

    def use():
        doomed.pop()
        found = values["a"] is part, keys[part], part in members, proxy.use(), dead()
        return found, sorted(values), list(ends)

    return use


@kind
def closures_that_share_a_variable(folder):
    count = 0

    def add():
        nonlocal count
        count += 1

    return lambda: (add(), count)


@kind
def cached_results(folder):
    @functools.lru_cache(maxsize=4)
    def bounded(name, size=0):
        return [name]

    @functools.cache
    def unbounded(name):
        return [name]

    class Corpus:
        @functools.cached_property
        def words(self):
            return []

    def use(corpus=Corpus()):  # noqa: B008
        found = bounded("a"), bounded("b", size=1), unbounded(3), corpus.words
        return [(each.append(0), len(each)) for each in found]

    return use


@kind
def classes(folder):
    class Slotted:
        __slots__ = ("__hidden", "rate")

    class Head(abc.ABC):
        known: typing.ClassVar = []

        def __init_subclass__(cls, *, task):
            cls.known.append(task)

        @abc.abstractmethod
        def size(self): ...

    class Boxes(Head, task="boxes"):
        def size(self):
            return super().size() or 4

    class Colour(enum.Enum):
        RED = CRIMSON = 1

        def __init__(self, number):
            self.width = number * 2

    @dataclasses.dataclass(frozen=True)
    class Run:
        name: str
        colour: Colour = Colour.RED

    Pair = collections.namedtuple("Pair", "a b")
    Epoch, unset = typing.NewType("Epoch", int), object()
    slotted, runs = Slotted(), {Run("a"): Pair(unset, Boxes())}
    slotted.rate = 1

    def use():
        required = [f.name for f in dataclasses.fields(Run) if f.default is dataclasses.MISSING]
        pair = runs[Run("a", Colour(1))]
        abstract = sorted(Head.__abstractmethods__), isinstance(pair.b, Head), Head.known
        found = hasattr(slotted, "__dict__"), slotted.rate, pair.a is unset, pair.b.size()
        return required, abstract, found, Epoch(1), Epoch.__name__, Colour.CRIMSON.width

    return use


@kind
def what_other_classes_know_of_a_class(folder):
    base = collections.abc.Sized.register(type("Base", (), {}))
    later = [type(name, (base,), {}) for name in "abc"][::-1]
    return lambda: (
        [later.index(each) for each in base.__subclasses__()],
        issubclass(base, collections.abc.Sized),
    )


@kind
def a_class_that_holds_what_is_built_from_it(folder):
    class Model:
        def size(self):
            return self.getter({Model: 3})

    schema = {"class": Model}

    class Validator:
        def __init__(self, schema):
            self.schema, self.cls = schema, schema["class"]

        def __del__(self):
            pass

        def __reduce__(self):
            return Validator, (self.schema,)

    Model.validator, Model.getter = Validator(schema), operator.itemgetter(Model)
    return lambda: (Model().size(), Model.validator.cls is Model)


@kind
def values_of_the_standard_library(folder):
    match, view = re.search(r"(?P<n>\d+)", "epoch 12"), memoryview(data := bytearray(b"abc"))[1:]
    # From Python 3.14 a cycle hides its place, and is refused.
    cycle = itertools.cycle("abc") if sys.version_info < (3, 14) else iter("abc" * 9)
    numbers = random.Random(1)
    pairs, fresh = zip("abc", itertools.count(), strict=False), (n for n in range(3))
    parser, error = argparse.ArgumentParser(), KeyError("gone")
    error.detail = Thing(n=1)
    values = decimal.Decimal("1.5"), pathlib.Path("a"), array.array("f", [1]), range(3), ...
    space, frozen = types.SimpleNamespace(a=[1]), types.MappingProxyType(table := {})

    def use():
        data[1] += 1
        table[len(table)] = 1
        moving = numbers.random(), next(cycle), next(pairs), len(table) > 1 and list(fresh)
        kept = values, space, frozen, parser.parse_args([])
        return match["n"], bytes(view), moving, repr(kept), error.detail.n

    return use


@kind
def locks_queues_and_pools(folder):
    class Local(threading.local):
        pass

    shared = multiprocessing.Event()
    shared.set()
    held, again, event = threading.Lock(), threading.RLock(), threading.Event()
    tasks, simple, local = queue.Queue(), queue.SimpleQueue(), Local()
    pool, variable = concurrent.futures.ThreadPoolExecutor(1), contextvars.ContextVar("step")
    held.acquire()
    event.set()
    local.count = 0

    def use():
        with again:
            local.count += 1
        variable.set(variable.get(0) + 1)
        tasks.put(1)
        simple.put(1)
        sizes = tasks.qsize(), simple.qsize(), local.count, variable.get()
        return held.locked(), event.is_set(), shared.wait(), sizes, pool.submit(abs, -1).result()

    return use


@kind
def open_files(folder):
    (folder / "lines").write_text("".join(f"é{n}\n" for n in range(9000)), "utf-8")
    lines, binary = open(folder / "lines", encoding="utf-8"), open(folder / "lines", "rb")  # noqa: SIM115
    log, table = open(folder / "log", "a+"), open(folder / "table", "w", newline="")  # noqa: SIM115
    cells = csv.reader(lines, delimiter="é")
    rows, text = csv.DictWriter(table, ["a"]), io.StringIO()
    unnamed = tempfile.TemporaryFile()  # noqa: SIM115
    with open(folder / "lines") as closed:
        pass

    def use():
        for file, data in (log, "a"), (text, "b"), (unnamed, b"c"):
            file.write(data)
        rows.writerow({"a": "x,y"})
        table.flush()
        log.seek(0)
        written = log.read(), text.getvalue(), unnamed.tell(), (folder / "table").read_bytes()
        return (
            next(cells),
            cells.line_num,
            binary.read(3),
            written,
            closed.closed,
            os.path.basename(log.name),
        )

    return use


@kind
def temporary_files(folder):
    directory = tempfile.TemporaryDirectory(dir=folder)
    named = tempfile.NamedTemporaryFile(dir=folder)  # noqa: SIM115
    uses = itertools.count()

    def use():
        found = os.path.exists(directory.name), os.path.exists(named.name)
        if next(uses):
            directory.cleanup()
            named.close()
        return found, os.path.exists(directory.name), os.path.exists(named.name)

    return use


@kind
def a_mapped_file(folder):
    (folder / "mapped").write_bytes(bytes(10))
    with open(folder / "mapped", "r+b") as file:
        shared = mmap.mmap(file.fileno(), 0)
        private = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def use():
        private.write(b"p")
        shared.write(b"s")
        return private[:], (folder / "mapped").read_bytes()

    return use


@kind
def a_logger_with_a_file(folder):
    logger = logging.getLogger(f"kinds.{folder.name}")
    logger.addHandler(logging.FileHandler(folder / "events", "w"))
    logger.propagate = False

    def use():
        logging.getLogger(f"kinds.{folder.name}").error("step")
        return (folder / "events").read_text(), logger is logging.getLogger(logger.name)

    return use


@kind
def shims_in_the_standard_library(folder):
    collections.Mapping = collections.abc.Mapping
    return lambda: collections.Mapping.__name__


@kind
def standard_streams(folder):
    out, write = sys.stdout, sys.stderr.write
    return lambda: (out is sys.stdout, write.__self__ is sys.stderr)


@kind
def a_progress_bar(folder):
    import tqdm

    bar = tqdm.tqdm(total=5, file=io.StringIO(), mininterval=0, bar_format="{n}")
    return lambda: (bar.update(), bar.n, bar.fp.getvalue())


@kind
def code_from_a_string(folder):
    space, module = {}, types.ModuleType("unlisted")
    for variables in space, vars(module):
        exec("count = 0\ndef add():\n global count\n count += 1", variables)
    return lambda: (space["add"](), space["count"], module.add(), module.count)


@kind
def exceptions_that_were_raised(folder):
    class Diverged(Exception):
        def __init__(self, step, loss):
            super().__init__(f"{loss} at {step}")

    def fail():
        try:
            {}["loss"]
        except KeyError as error:
            raise Diverged(3, "nan") from error

    try:
        try:
            fail()
        except Diverged:
            int("x")
    except ValueError as error:
        last, frames = error, error.__traceback__
    last.__context__.__cause__.later = last

    def use():
        chain = [last, last.__context__, last.__context__.__cause__]
        lines = [[(f.name, f.lineno) for f in traceback.extract_tb(e.__traceback__)] for e in chain]
        hidden = [each.__suppress_context__ for each in chain]
        shown = "".join(traceback.format_exception(last))
        same = frames is last.__traceback__, chain[2].later is last
        return chain, lines, hidden, same, "direct cause" in shown

    return use


@kind
def iterators_over_dicts(folder):
    tables = [cls(a=1, b=2, c=3, d=4, e=5) for cls in (dict, collections.OrderedDict)]
    views = [view for table in tables for view in (table.keys(), table.values(), table.items())]
    walks = [start(view) for view in views for start in (iter, reversed)] + [iter({})]

    def use():
        for table in tables:
            table.update({key: value * 10 for key, value in table.items()})
        return [next(walk, None) for walk in walks]

    return use


@kind
def views_of_object_arrays(folder):
    import numpy

    table = numpy.empty((2, 3), object, order="F")
    table[0, 0], table[1, 1] = [1, 2], Thing()
    column, backwards = table[:, 2], table[::-1]
    table[1, 1].column, fixed = column, numpy.array(["a", None])
    fixed.flags.writeable = False

    def use():
        column[0] = str(column[0]) + "!"
        same = table[1, 1].column is column, backwards[1, 0] is table[0, 0]
        return table[0].tolist(), backwards[1, 2], same, table.strides, fixed, fixed.flags.writeable

    return use


@kind
def settings_of_the_standard_library(folder):
    context = decimal.getcontext()
    context.prec = 5
    csv.register_dialect("piped", delimiter="|")
    locale.setlocale(locale.LC_TIME, "C.UTF-8")
    socket.setdefaulttimeout(600)
    os.environ["TZ"] = "XYZ-3"
    time.tzset()
    sys.set_int_max_str_digits(9000)
    tempfile.tempdir = str(folder)
    sqlite3.register_adapter(Thing, lambda thing: thing.name)
    return lambda: (
        sys.get_int_max_str_digits(),
        tempfile.gettempdir() == str(folder),
        sqlite3.adapt(Thing(name="adapted")),
        decimal.Decimal(1) / 3,
        context is decimal.getcontext(),
        next(csv.reader(["a|b"], "piped")),
        locale.setlocale(locale.LC_TIME),
        socket.getdefaulttimeout(),
        time.localtime(0).tm_hour,
    )


@kind
def a_finder_of_modules(folder):
    class Finder:
        asked = 0

        def find_spec(self, name, path, target=None):
            self.asked += name == "no_such_module"

    sys.meta_path.append(finder := Finder())
    return lambda: (importlib.util.find_spec("no_such_module"), finder.asked)


@kind
def an_exception_that_disowned_a_socket(folder):
    try:
        try:
            raise OSError(socket.socket(socket.AF_UNIX))
        except OSError:
            raise ValueError("own") from None
    except ValueError as error:
        kept = error
    return lambda: traceback.format_exception(kept)[-1]


@kind
def a_set_with_nans(folder):
    members = {*range(0, 400, 7), *(float("nan") for _ in range(5))}
    order = repr(members)
    return lambda: repr(members) == order


@kind
def a_table_with_nullable_columns(folder):
    import pandas

    table = pandas.DataFrame({"a": [1, None], "b": [2, 3], "c": [4, 5]}, dtype="Int64")
    kept = table.drop(columns="c")
    return lambda: kept.sum().tolist()
