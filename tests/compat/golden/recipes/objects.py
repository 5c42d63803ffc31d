"""Parks a learner without torch, that has handles, proxies, patches and settings of its caller."""

import fractions
import os
import weakref

import fastcore.basics
import gpud

shared = gpud.share(["a global"])
fractions.Fraction.doubled = lambda self: self * 2
# The worker does not import fastcore, so this waits there as a pickle inside the snapshot.
fastcore.basics.defaults.greet = lambda name: f"hello, {name}"


class Objects:
    def __init__(self, data, tell):
        self.data, self.tell = data, tell
        self.itself = weakref.ref(self)
        self.error = FileNotFoundError(2, "no such file", "weights")
        self.error.epoch = 3
        # A library's function that cannot be imported by its name.
        self.encode = os.environ.encodekey
        # One of gpud's, for which the snapshot names the module that has its globals.
        self.isolate = gpud.isolated(seed=1)
        with open(os.devnull) as self.file:
            os.environ["GOLDEN"] = "set in the worker"

    def read_global(self):
        return shared


arguments = gpud.share(b"an argument"), gpud.ref([].append)
learn = gpud.learner(Objects, *arguments, name="objects", keep=True)
# The caller's state then has an object that only its proxy reaches.
proxy = gpud.apply(learn, lambda _: iter([1, 2]))
learn.purge()
