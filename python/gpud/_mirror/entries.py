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
from gpud._mirror import cached, holders, ledger, results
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
#: The one that has the latest `History`. The other side is sent its ledger's news.
_NEWS = "news"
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
        return bool(name == _NEWS)

    def news(self, now: Any, before: Any) -> Any:
        return now.news_since(before)

    def held(self) -> list[Any]:
        return [result for _, result in ledger.of(self._cache).odd_pairs()]

    def members(self) -> dict[Any, Any]:
        if (old := self._history) is None or old.has_changed():
            look = functools.partial(Look, module="__main__", skips_models=is_in_learner())
            new = self._history = results.History(self._function, look, "__main__")
            found: dict[Any, Any] = {_CLEARS: new.clears, _NEWS: new}
            if new.is_table and old and old.clears == new.clears:
                # It still has the constants that were followed while they were few.
                found |= {k: v for k, v in self._members.items() if _is_constant(k, v)}
            chosen, new.chosen = new.chosen, {}
            found |= {key: self._member(result) for key, result in chosen.items()}
            self._members = found
        return self._members

    def _member(self, result: object) -> object:
        if not self._stays(result):
            return result
        return Again.UNCHANGED if self._cache.births.has_changed(result) else Again.ANOTHER

    def _stays(self, result: object) -> bool:
        """Whether it holds a model that this learner has made."""
        return is_in_learner() and self.side is not None and self.side.owners.holds_model(result)

    def assign(self, name: Any, value: Any) -> None:
        cache = self._cache
        if name == _CLEARS:
            if value != cache.clears:
                cache.clear()
                cache.clears = value
        elif name == _NEWS:
            self.take_news(value)
        elif type(value) is Again:
            self._note_lacking(name, value)
        elif type(self._members.get(name)) is Again and name in cache.results():
            return
        # What cannot be sent is computed again.
        elif value is MISSING or type(value) is Absent:
            cache.remove(name)
        elif cache.results().get(name, MISSING) is not value:
            cache.put(name, value)

    def take_news(self, news: bytes) -> None:
        self._cache.home = "__main__", (self._function.__qualname__,)
        if news:
            self._cache.note_theirs(*self._cache.home, pickle.loads(news))

    def _note_lacking(self, key: Key, again: Again) -> None:
        title = self._function.__qualname__
        if (own := self._cache.results().get(key, MISSING)) is MISSING:
            self._cache.note_lacking(key, "__main__", (title,), again)
        elif holders.holds_model(own):
            warn(
                f"a learner has changed the model {title}{cached.text_of(key)}, which is its own "
                "from now on, and yours stays as it was; read it from the learner, as with "
                "gpud.apply and gpud.fetch"
            )


def _is_constant(name: Any, value: object) -> bool:
    return name not in (_CLEARS, _NEWS) and not changeable([value])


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
    make, attributes = caches.outside_of(function)
    attributes[caches.TOKEN] = entries.token
    book, is_few = ledger.of(cached.of(function)), function.cache_info().currsize <= cached.FEW
    mark = book.scan()
    pairs = caches.pairs_in(function) if is_few else book.odd_pairs()
    found = list(caches.with_arguments(function, pairs))
    # A result that cannot be sent is computed again. Trying each of a table's would be slow.
    groups = [[each] for each in found] if len(found) <= cached.FEW else [found]
    news = book.news(None, mark, with_entries=not is_few)
    state = attributes, list(map(Optional, groups)), mark.clears, news
    return _new, (entries.token, *make), state, None, None, _fill


def _new(token: tuple[bytes, int], make: Any, arguments: Any) -> Any:
    return caches.by_token.get(token) or make(*arguments)


def _fill(function: Any, state: tuple[Any, ...]) -> None:
    attributes, groups, clears, news = state
    if caches.TOKEN not in vars(function):
        caches.fill(function, attributes, [e for kept in groups for group in kept for e in group])
        cached.of(function).clears = clears
        _of(function).take_news(news)
    entries = _of(function)
    entries.side = side = arrivals.side()
    side.call.is_news = True
    side.call.tables.append(entries)


def restore(sides: Iterable[Any]) -> None:
    for side, (token, function) in itertools.product(sides, list(caches.by_token.items())):
        if token[0] == side.home:
            _of(function).side = side
            side.members.note(_of(function))
