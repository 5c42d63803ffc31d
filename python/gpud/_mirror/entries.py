"""Shares the results of a cached function that is sent whole, as one of a notebook's is.

They are followed as the members of a class are. `results` says which of the new ones must travel.
"""

from __future__ import annotations

import functools
import itertools
import pickle
from collections.abc import Callable, Iterable
from typing import Any

from gpud._links import arrivals
from gpud._links.absent import Absent
from gpud._links.link import MISSING, changeable
from gpud._links.members import SENT, Table
from gpud._links.outgoing import PROCESS
from gpud._mirror import cached, holders, results
from gpud._mirror.cached import Again, Key
from gpud._mirror.sights import Look
from gpud._pickling import caches
from gpud._pickling.pickling import Pickler
from gpud._pickling.way import Optional
from gpud._system.errors import warn

#: In a worker: whether it is a learner, whose models are its own.
is_in_learner: Callable[[], bool] = lambda: False  # noqa: E731
#: The member that says how often the cache has been cleared.
_CLEARS = "clears"
#: Those with the pickled checksums of the client's results, and of a worker's.
_SUMS = "the caller's sums", "a worker's sums"
_numbers = itertools.count()


class Entries(Table):
    """A member is a result. Or it is an `Again`, for a result that cannot go to the other side."""

    def __init__(self, function: Any, token: tuple[bytes, int]) -> None:
        self._function, self.token, self._cache = function, token, cached.of(function)
        #: In a worker, the `WorkerSide` for the function's client.
        self.side: Any = None
        self._history: results.History | None = None
        self._members: dict[Any, Any] = {}

    def _gpud_reduce_(self, pickler: object) -> Any:
        return _find, (self.token,)

    def is_message(self, name: Any) -> bool:
        return bool(name == _SUMS[not cached.is_in_worker()])

    def held(self) -> list[Any]:
        return caches.keys_and_results(self._function)[1]

    def members(self) -> dict[Any, Any]:
        if (old := self._history) is None or old.has_changed():
            look = functools.partial(Look, module="__main__", skips_models=is_in_learner())
            new = self._history = results.History(self._function, look)
            found: dict[Any, Any] = {_CLEARS: new.clears}
            if new.is_table and old and old.clears == new.clears:
                # It still has the constants that were followed while they were few.
                found |= {k: v for k, v in self._members.items() if not changeable([v])}
            name, is_same = _SUMS[cached.is_in_worker()], old and old.sums == new.sums
            found[name] = self._members[name] if is_same else pickle.dumps(new.sums)
            found |= {k: Again.ANOTHER if self._stays(v) else v for k, v in new.chosen.items()}
            self._members = found | dict.fromkeys(new.strays, Again.UNCHANGED)
        return self._members

    def _stays(self, result: object) -> bool:
        """Whether it holds a model that this learner has made."""
        return is_in_learner() and self.side is not None and self.side.owners.holds_model(result)

    def assign(self, name: Any, value: Any) -> None:
        cache = self._cache
        if name == _CLEARS:
            if value != cache.clears:
                cache.clear()
                cache.clears = value
        elif name in _SUMS:
            if self._function.cache_info().maxsize is not None:
                # Any other has been evicted.
                cache.theirs = {}
            cache.note_theirs("__main__", (self._function.__qualname__,), pickle.loads(value))
        elif type(value) is Again:
            self._note_lacking(name, value)
        elif self._members.get(name) is Again.ANOTHER and name in cache.results():
            return
        # What cannot be sent is computed again.
        elif value is MISSING or type(value) is Absent:
            cache.remove(name)
        elif cache.results().get(name, MISSING) is not value:
            cache.put(name, value)

    def _note_lacking(self, key: Key, again: Again) -> None:
        title = self._function.__qualname__
        if (own := self._cache.results().get(key, MISSING)) is MISSING:
            if key not in self._cache.strays:
                self._cache.note_lacking(key, "__main__", (title,), again)
        elif holders.holds_model(own):
            warn(
                f"a learner has changed the model {title}{cached.text_of(key)}, which is its own "
                "from now on, and yours stays as it was; read it from the learner, as with "
                "gpud.apply and gpud.fetch"
            )


def _of(function: Any) -> Entries:
    if (cache := cached.of(function)).entries is None:
        token = vars(function).get(caches.TOKEN) or (PROCESS, next(_numbers))
        cache.entries, caches.by_token[token] = Entries(function, token), function
    found: Entries = cache.entries
    return found


def _find(token: tuple[bytes, int]) -> Table:
    """The worker may have let go of it."""
    return Table() if (function := caches.by_token.get(token)) is None else _of(function)


def reduce(function: Any, pickler: Pickler) -> Any:
    """For a call. None if it is not the user's."""
    if not cached.is_followed(function):
        return None
    pickler.scratch.setdefault(SENT, []).append(entries := _of(function))
    make, attributes, found = caches.parts_of(function)
    attributes[caches.TOKEN] = entries.token
    # A result that cannot be sent is computed again. Trying each of a table's would be slow.
    groups = [[each] for each in found] if len(found) <= results.FEW else [found]
    state = attributes, list(map(Optional, groups)), cached.of(function).clears
    return _new, (entries.token, *make), state, None, None, _fill


def _new(token: tuple[bytes, int], make: Any, arguments: Any) -> Any:
    return caches.by_token.get(token) or make(*arguments)


def _fill(function: Any, state: tuple[Any, ...]) -> None:
    attributes, groups, clears = state
    if caches.TOKEN not in vars(function):
        caches.fill(function, attributes, [e for kept in groups for group in kept for e in group])
        cached.of(function).clears = clears
    entries = _of(function)
    entries.side = side = arrivals.side()
    side.call.is_news = True
    side.call.tables.append(entries)


def restore(sides: Iterable[Any]) -> None:
    for side, (token, function) in itertools.product(sides, list(caches.by_token.items())):
        if token[0] == side.home:
            _of(function).side = side
            side.members.note(_of(function))
