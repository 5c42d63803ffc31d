"""Builds random graphs of objects, and describes them without any of gpud's code."""

import collections
import functools
import random
import weakref

import numpy as np
import torch


class Plain:
    def hook(self, grad):
        return grad * 2


class Slotted:
    __slots__ = ("__weakref__", "a", "b", "c")


class Named:
    def __hash__(self):
        return hash(self.name[0])


class Forgetful(dict):
    def __getstate__(self):
        return None

    def __setitem__(self, key, value):
        raise AssertionError("a restore must not call this")


class Guarded(list):
    def __getattr__(self, name):
        return getattr(self.missing, name) if name != "missing" else None


class Weight(torch.nn.Parameter):
    pass


CONTAINERS = [list, dict, set, collections.OrderedDict, collections.deque, Forgetful, Guarded]
INSTANCES = [Plain, Slotted, Named, torch.nn.Module]


def build(seed):
    rng = random.Random(seed)
    objects = [rng.choice(CONTAINERS + INSTANCES)() for _ in range(rng.randint(2, 14))]
    for number, each in enumerate(objects):
        if type(each) is Named:
            each.name = [number]
    objects.append(owner := Plain())
    base, array = torch.arange(12.0) + seed, np.arange(12.0)
    objects.append(raw := bytearray(4))
    makers = [
        lambda: np.frombuffer(raw, np.uint8)[rng.randrange(3) :],
        lambda: tuple(rng.sample(objects, 2)),
        lambda: base[rng.randrange(6) :: rng.randint(1, 3)],
        lambda: base.view(3, 4).t(),
        lambda: base[rng.randrange(6) :].numpy(),
        lambda: array[rng.randrange(6) :: rng.choice([-2, 1, 2])],
        lambda: torch.from_numpy(array[rng.randrange(6) :]),
        lambda: Weight(torch.ones(2)),
        lambda: owner.hook,
        lambda: functools.partial(max, rng.choice(objects)),
        lambda: weakref.ref(rng.choice([each for each in objects if type(each) in INSTANCES])),
        lambda: (lambda held: lambda: held)(rng.choice(objects)),
        lambda: rng.choice([seed, "text", b"bytes", 0.5, None, 1 << 70]),
    ]
    objects += (rng.choice(makers)() for _ in range(rng.randint(2, 12)))
    for number in range(len(objects) * 3):
        link(rng.choice(objects), rng.choice(objects), rng.choice("abc"), number, owner)
    # The order decides where a restore enters each cycle.
    rng.shuffle(objects)
    return objects


def link(holder, part, name, number, owner):
    cls = type(holder)
    key = part if type(part) in INSTANCES else number
    if cls in (list, collections.deque, Guarded):
        holder.append(part)
    elif cls is set:
        holder.add(key)
    elif issubclass(cls, dict):
        (dict if cls is Forgetful else cls).__setitem__(holder, key, part)
    if cls is Weight:
        holder.register_hook(owner.hook)
    if cls in (*INSTANCES, Forgetful, Guarded, Weight):
        object.__setattr__(holder, name, part)


def describe(objects):
    """Each object's class and parts, and then what writing to each tensor and array changes."""
    numbers = {id(each): at for at, each in reversed(list(enumerate(objects)))}

    def name(part):
        return repr(part) if type(part) in (int, str, bytes, float) else numbers[id(part)]

    found = []
    for each in objects:
        cls, parts = type(each), []
        if cls is set:
            parts = sorted((str(name(key)), key in each) for key in each)
        elif issubclass(cls, dict):
            parts = [(name(key), name(each[key])) for key in each]
        elif issubclass(cls, list | tuple | collections.deque):
            parts = list(map(name, each))
        elif cls is bytearray:
            each[-1] += 1
        elif cls is functools.partial:
            parts = name(each.args[0])
        elif hasattr(cls, "__func__"):
            parts = name(each.__self__)
        elif cls is weakref.ref or cls is type(describe):
            parts = name(each())
        elif cls is Weight:
            parts = torch.autograd.grad(each.sum(), each)[0].tolist()
        own = {n: name(object.__getattribute__(each, n)) for n in "abc" if has(each, n)}
        found.append((cls.__name__, parts, own))
    arrays = [each for each in objects if type(each) in (torch.Tensor, np.ndarray)]
    for each in arrays:
        each += 1
        found.append([other.tolist() for other in arrays])
    return found


def has(obj, name):
    try:
        object.__getattribute__(obj, name)
    except AttributeError:
        return False
    return True


class Graphs:
    def __init__(self, seeds):
        self.graphs = list(map(build, seeds))

    def describe(self):
        return [repr(describe(each)) for each in self.graphs]
