"""Runs seeded random programs twice, in this process alone and spread over workers, and compares.

It is run as a script, so that its globals and definitions travel as a notebook's do.
"""

import argparse
import collections
import random

import gpud
import numpy as np


class Record:
    __slots__ = ("__dict__", "slot")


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


def is_array(value):
    return hasattr(value, "nonzero")


def view_of(array, dice):
    """Another object on the same memory."""
    ways = [lambda: array[:], lambda: array[len(array) // 2 :], lambda: array[::2]]
    if not isinstance(array, np.ndarray):
        ways += [array.detach, array.numpy]
    return dice.choice(ways)()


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
        if is_array(each):
            return (
                [(int(at), each[at].item()) for at in each.nonzero()[0]]
                if isinstance(each, np.ndarray)
                else each.tolist()
            )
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
    if is_array(target):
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
        if what < 0.1 and (arrays := list(filter(is_array, every))):
            view = view_of(dice.choice(arrays), dice)
            kept.append(view) if dice.random() < 0.5 else (c := view)
        elif what < 0.6:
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
    """Yields what it sees after each step."""
    global a, b, c, count, rng
    dice = random.Random(seed)
    a, b, c, count, rng = [], {}, Record(), 0, np.random.default_rng(seed)
    learners = [gpud.learner(list) if is_spread else [] for _ in range(2)]
    held = [dice.choice(KINDS)() for _ in range(3)]
    for _ in range(STEPS):
        where, learner, own = dice.random(), dice.choice(learners), dice.getrandbits(32)
        arguments = dice.sample(held, dice.randrange(3))
        if where < 0.35:
            yield step([], own, *arguments)
        elif where < 0.4:
            yield (gpud.isolated(step) if is_spread else step)([], own, *arguments)
        elif where < 0.43:
            if is_spread:
                gpud.park(learner)
        elif where < 0.5:
            held.append(dice.choice(KINDS)())
        else:
            yield (
                gpud.apply(learner, step, own, *arguments)
                if is_spread
                else step(learner, own, *arguments)
            )
        yield picture(a, b, c, count, *held)


def is_run_whole(seed):
    """False if it is refused, as it may be for a view that has travelled before its array."""
    local = list(run(seed, False))
    try:
        for at, (one, other) in enumerate(zip(local, run(seed, True), strict=True)):
            assert one == other, (seed, at, one, other)
    except gpud.Conflict as error:
        assert "overlaps another" in str(error), seed
        return False
    return True


STEPS = 40
if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("seeds", type=int, nargs="+", help="the arguments of a range")
    parser.add_argument("--tensors", action="store_true")
    options = parser.parse_args()
    if options.tensors:
        import torch

        KINDS += (lambda: torch.zeros(6),) * 6
    whole = list(map(is_run_whole, range(*options.seeds)))
    assert sum(whole) >= 0.75 * len(whole), whole
    print("alike")
