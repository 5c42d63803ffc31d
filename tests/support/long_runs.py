"""A learner whose calls wait at a gate, for the tests of submitted work."""

import logging
import os
from pathlib import Path


class Trainer:
    def __init__(self):
        self.log = []

    def fit(self, label, gate=None):
        print(f"begin {label}")
        if gate is not None:
            Path(gate).read_text()
        self.log.append(label)
        print(f"end {label}")
        return label

    def save(self):
        return list(self.log)

    def fail(self):
        logging.getLogger("trainer").warning("about to fail")
        raise KeyError("diverged")

    def crash(self, gate):
        print("last words")
        Path(gate).read_text()
        os.abort()

    def parts(self):
        return {"log": list(self.log), "other": Trainer(), "self": self}


def release(gate):
    """Waits until a call is at the gate, and lets it through."""
    Path(gate).write_text("go")
