"""Gives a random generator a stream of its own, in each of the calls that run side by side."""

from __future__ import annotations

import collections
import hashlib
import pickle
from typing import Any

#: By module and name, each generator's class, and how to seed one.
_SEEDERS = {
    ("random", "Random"): lambda each, seed: each.seed(seed),
    ("numpy.random.mtrand", "RandomState"): lambda each, seed: each.seed(seed % (1 << 32)),
    ("numpy.random.bit_generator", "BitGenerator"): lambda each, seed: setattr(
        each, "state", type(each)(seed).state
    ),
    ("torch._C", "Generator"): lambda each, seed: each.manual_seed(seed),
}
#: How many seeds have been made from each state.
_made: collections.Counter[bytes] = collections.Counter()


def _seeder(obj: object) -> Any:
    names = ((each.__module__, each.__name__) for each in type(obj).__mro__)
    return next(filter(None, map(_SEEDERS.get, names)), None)


def is_generator(obj: object) -> bool:
    return _seeder(obj) is not None


def next_seed(obj: Any) -> int | None:
    """None unless it is a generator. Seeds follow from its state, so a seeded program repeats."""
    if _seeder(obj) is None:
        return None
    state = obj.get_state().tolist() if hasattr(obj, "manual_seed") else obj
    key = hashlib.blake2b(pickle.dumps(state), digest_size=16).digest()
    _made[key] += 1
    return int.from_bytes(hashlib.blake2b(key + b"%d" % _made[key], digest_size=7).digest(), "big")


def reseed(obj: object, seed: int) -> None:
    _seeder(obj)(obj, seed)
