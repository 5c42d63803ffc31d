"""Kinds of object that are sent, in the form of `parked_kinds`. The tests run it as `__main__`."""

import argparse
import collections
import dataclasses
import enum
import functools
import os
import sqlite3
import threading
import types
import typing
import weakref

from parked_kinds import Thing, kind


class Outer:
    class Inner:
        pass


class _Missing:
    pass


MISSING = _Missing()
KEPT = []


@kind
def metaclasses_and_records(folder):
    class Counted(type):
        made = 0

        def __init__(cls, *args):
            Counted.made += 1

    class Stack(typing.Generic[typing.TypeVar("T")], metaclass=Counted):
        pass

    @dataclasses.dataclass(slots=True)
    class Run:
        name: str
        tags: list = dataclasses.field(default_factory=list)

    class Row(typing.NamedTuple):
        size: int = 2

    run = Run("a")
    return lambda: (Counted.made, Stack[int].__args__, hasattr(run, "__dict__"), Run("b"), Row())


@kind
def nested_names(folder):
    inner = Outer.Inner()
    return lambda: type(inner).__qualname__


@kind
def enums(folder):
    class Planet(enum.Enum):
        EARTH = HOME = (6, 2)

        def __init__(self, mass, radius):
            self.density = mass / radius

    class Mode(str, enum.Enum):
        OTHER = enum.auto()
        FAST = "fast"

        @classmethod
        def _missing_(cls, value):
            return cls.FAST

    class Step(enum.IntFlag):
        READ, WRITE = 1, 2

    both, chosen = Step.READ | Step.WRITE, {Planet.HOME: Mode.FAST}
    return lambda: (
        (Planet.HOME.density, list(Planet.__members__), chosen[Planet((6, 2))] is Mode("x")),
        (both is Step(3), Step.READ in both, Mode.FAST.upper(), list(Mode)),
    )


@kind
def sentinels_of_modules(folder):
    values = dataclasses.MISSING, functools._NOT_FOUND, MISSING
    parser = argparse.ArgumentParser()
    parser.add_argument("--rate", default=argparse.SUPPRESS)
    return lambda: (
        (values[0] is dataclasses.MISSING, values[1] is functools._NOT_FOUND, values[2] is MISSING),
        parser.parse_args([]),
    )


@kind
def what_a_class_drops(folder):
    class Data:
        def __init__(self):
            self.lock, self.seen, self.name = threading.Lock(), {"a": 1}, "data"

        def __getstate__(self):
            return {"name": self.name, "seen": {}}

    class Table:
        def __init__(self):
            self.connection, self.reads = sqlite3.connect(":memory:"), [1]

        def __getstate__(self):
            return {}

        def __setstate__(self, state):
            self.connection = sqlite3.connect(":memory:")

    data, table = Data(), Table()
    return lambda: (data.seen, data.lock.locked(), table.reads, table.connection.total_changes)


@kind
def subclasses_that_pickle_would_strip(folder):
    class Vocabulary(collections.Counter):
        def __init__(self, words, unknown):
            super().__init__(words)
            self.unknown = unknown

    class Size:
        def __new__(cls, width):
            made = super().__new__(cls)
            made.width = width
            return made

    words, size = Vocabulary("aab", "?"), Size(3)
    return lambda: (words.most_common(), words.unknown, size.width)


@kind
def references_to_an_owner(folder):
    owner, elsewhere = Thing(name="owner"), Thing(name="not sent")
    owner.part = Thing(back=weakref.ref(owner), proxy=weakref.proxy(owner))
    owner.far, owner.index = weakref.ref(elsewhere), weakref.WeakValueDictionary(a=owner.part)
    KEPT.append(elsewhere)
    return lambda: (
        owner.part.back() is owner,
        owner.part.proxy.name,
        owner.far().name,
        *owner.index,
    )


@kind
def a_module_without_a_name(folder):
    module = types.ModuleType("unlisted")
    exec("count = 0\ndef add():\n global count\n count += 1", vars(module))
    return lambda: (module.add(), module.count)


@kind
def single_dispatch(folder):
    show = functools.singledispatch(lambda value: "other")
    show.register(int, lambda value: "int")
    show(True)
    return lambda: (show(True), show("a"))


@kind
def a_log_to_append_to(folder):
    log = open(folder / "log", "a")  # noqa: SIM115
    return lambda: (print("x", file=log, flush=True), os.path.getsize(folder / "log"))


@kind
def arrays_that_overlap(folder):
    import numpy

    table, names = numpy.zeros((90, 90)), numpy.array(["a", None, "c"])
    parts = table[::-1, 2], table[3], table.reshape(-1).view("i8")[270:280], names[1:]
    windows = numpy.lib.stride_tricks.as_strided(numpy.zeros(4), (3, 2), (8, 8))

    def use():
        parts[0][:] += 1
        windows[0, 1] += 1
        names[1] = f"{names[1]}!"
        return parts[1][:4], parts[2].any(), parts[3], windows

    return use


@kind
def tables_that_share_until_a_write(folder):
    import pandas

    table = pandas.DataFrame({"a": [1.0, 2.0]})
    other = table[:]

    def use():
        other.iloc[0, 0] += 1
        return table.a.tolist(), other.a.tolist()

    return use
