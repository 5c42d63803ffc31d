"""Runs seeded random programs twice, in this process alone and spread over workers, and compares.

It is run as a script, so that its globals and definitions travel as a notebook's do.
"""

import collections
import random
import sys

import gpud
import numpy as np


class Record:
    __slots__ = ("__dict__", "slot")


NAMES = "a", "b", "c"
a = b = c = None
count = 0
rng = None
KINDS = (
    *(list, dict, set, collections.deque, collections.OrderedDict, Record, bytearray),
    lambda: np.zeros(3),
    lambda: np.zeros(1 << 17),
    lambda: ([], {}),
    lambda: [[n] for n in range(40)],
    lambda: [np.zeros(2) for _ in range(40)],
)


def parts(value):
    if isinstance(value, Record):
        return [getattr(value, name, None) for name in ("slot", *"wxyz")]
    if isinstance(value, dict):
        return list(value.values())
    return list(value) if isinstance(value, list | tuple | collections.deque) else []


def objects(*roots):
    """Every mutable object that these lead to, in an order that is the same in any process."""
    found, pending = {}, list(roots)
    for each in pending:
        if id(each) not in found and not isinstance(each, int | float | None):
            found[id(each)] = each
            pending += parts(each)
    # Only a tuple's identity can be lost, and it means nothing.
    return [each for each in found.values() if type(each) is not tuple]


def picture(*roots):
    """Their contents, and which of their parts are one and the same."""
    every = objects(*roots)
    numbers = {id(each): f"#{at}" for at, each in enumerate(every)}

    def own(each):
        if isinstance(each, np.ndarray):
            return [(int(at), each[at].item()) for at in each.nonzero()[0]]
        if isinstance(each, set):
            return sorted(each)
        return list(each) if isinstance(each, dict | bytearray) else []

    def named(values):
        return [named(e) if type(e) is tuple else numbers.get(id(e), e) for e in values]

    return named(roots), [(type(e).__name__, own(e), named(parts(e))) for e in every]


def change(target, dice, every):
    number = dice.randrange(1, 100)
    value = dice.choice([number, dice.choice(KINDS)(), dice.choice(every)])
    key, remove = dice.choice("wxyz"), dice.random() < 0.3
    if isinstance(target, np.ndarray):
        target[dice.randrange(len(target))] += number
    elif isinstance(target, bytearray):
        target.append(number)
    elif isinstance(target, set):
        target ^= {number % 5}
    elif isinstance(target, Record):
        key = dice.choice([key, "slot"])
        delattr(target, key) if remove and hasattr(target, key) else setattr(target, key, value)
    elif isinstance(target, dict):
        if remove or dice.random() < 0.3:
            target.pop(key, None)
        if not remove:
            target[key] = value
    else:
        at = dice.randrange(len(target) + 1)
        if at == len(target):
            target.append(value)
        elif remove:
            del target[at]
        else:
            dice.choice([target.insert, target.__setitem__])(at, value)


def step(kept, seed, *arguments):
    global a, b, c, count
    dice = random.Random(seed)
    for _ in range(dice.randrange(4)):
        every = objects(a, b, c, *kept, *arguments)
        what = dice.random()
        if what < 0.6:
            change(dice.choice(every[: dice.choice([6, 1000])]), dice, every)
        elif what < 0.7:
            count += int(rng.integers(100))
        elif what < 0.8:
            new = dice.choice(KINDS)()
            a, b, c = dice.choice([(new, b, c), (a, new, c), (b, c, a)])
        elif what < 0.9:
            kept += arguments
        else:
            del kept[:1]
    return picture(a, b, c, count, *kept, *arguments)


def run(seed, is_spread):
    global a, b, c, count, rng
    dice, seen = random.Random(seed), []
    a, b, c, count, rng = [], {}, Record(), 0, np.random.default_rng(seed)
    learners = [gpud.learner(list) if is_spread else [] for _ in range(2)]
    held = [dice.choice(KINDS)() for _ in range(3)]
    for _ in range(STEPS):
        where, learner, own = dice.random(), dice.choice(learners), dice.getrandbits(32)
        arguments = dice.sample(held, dice.randrange(3))
        if where < 0.35:
            seen.append(step([], own, *arguments))
        elif where < 0.4:
            seen.append((gpud.isolated(step) if is_spread else step)([], own, *arguments))
        elif where < 0.43:
            if is_spread:
                gpud.park(learner)
        elif where < 0.5:
            held.append(dice.choice(KINDS)())
        else:
            seen.append(
                gpud.apply(learner, step, own, *arguments)
                if is_spread
                else step(learner, own, *arguments)
            )
        seen.append(picture(a, b, c, count, *held))
    return seen


STEPS = 40
if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        local, spread = run(seed, False), run(seed, True)
        for at, (one, other) in enumerate(zip(local, spread, strict=True)):
            assert one == other, (seed, at, one, other)
    print("alike")
