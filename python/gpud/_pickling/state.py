"""Holds what a worker knows of its learner besides the user's objects. Snapshots save all of it.

It is in this layer because loading a definition already adds to it.
"""

from __future__ import annotations

import gc
import weakref
from typing import Any

from gpud._pickling import finalisers


class State:
    def __init__(self) -> None:
        #: The learner's own object, once it has been made.
        self.root: list[object] = []
        #: The notebook's named functions, by the client's token for each. One that is sent again is
        #: the same object here, because plain pickle insists that its name leads back to it.
        self.functions: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
        #: For each class from a client, that client's token. It is sent back there without members.
        self.homes: weakref.WeakKeyDictionary[type, bytes] = weakref.WeakKeyDictionary()
        #: For each client, by its token: the `Namespace` that has its functions' globals.
        self.namespaces: dict[bytes, Any] = {}
        #: The patches that clients have made to libraries, by key.
        self.patches: dict[object, Any] = {}
        #: How callers have set up each logger.
        self.loggers: dict[str, tuple[int, bool, bool]] = {}
        #: The arguments of each `context.defer` that is waiting for its library's import.
        self.deferred: dict[object, tuple[Any, ...]] = {}
        #: How many `%%gpud` cells have run, the names they assigned, and the names they were given.
        self.cells = 0
        self.assigned: set[str] = set()
        self.given: set[str] = set()
        #: How submitted work has ended: see `_runtime.outcomes`.
        self.outcomes: dict[str, Any] = {}

    def save(self) -> dict[str, Any]:
        """The state, under a snapshot's keys. `_snapshot` saves patches and loggers itself."""
        return {
            "root": list(self.root),
            "cells": (self.cells, self.assigned, self.given),
            "deferred": list(self.deferred.values()),
            "outcomes": dict(self.outcomes),
        }

    def save_definitions(self, reached: dict[int, Any]) -> dict[str, Any]:
        """What is known of the definitions and copies that the snapshot holds, `reached` by id."""
        return {
            "tokens": {token: f for token, f in self.functions.items() if id(f) in reached},
            "homes": [(cls, home) for cls, home in self.homes.items() if id(cls) in reached],
            "disarmed": list(filter(gc.is_finalized, reached.values())),
        }

    def restore(self, saved: dict[str, Any], definitions: dict[str, Any]) -> None:
        self.root[:] = saved["root"]
        self.cells, self.assigned, self.given = saved["cells"]
        self.outcomes = saved.get("outcomes", {})
        self.functions.update(definitions["tokens"])
        self.homes.update(definitions["homes"])
        for each in definitions.get("disarmed", ()):
            finalisers.disarm(each)


state = State()
