"""Takes a learner through its life, with nothing but the installed package."""

import os

import gpud


class Counter:
    def __init__(self, data):
        self.total = len(data)

    def add(self, amount):
        self.total += amount
        return self.total


learn = gpud.learner(Counter, gpud.share(bytes(1000)), device="cpu")
assert learn.add(1) == 1001
first = gpud.info(learn).pid
assert gpud.park(learn).verified
assert learn.add(1) == 1002
assert gpud.info(learn).pid not in (first, os.getpid())
print(learn.destroy())
