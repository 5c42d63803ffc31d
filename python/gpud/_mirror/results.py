"""Decides which results of a cached function are followed as parts of its module.

A few small results are, from the start. Any other that can change is watched from its birth, which
is when the function returns it, and is followed once it changes. Until then it costs no transfer,
since the other process can compute its own, and `ledger` tells it what that must be. A result whose
birth was not seen is always followed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from gpud._links import kinds
from gpud._links.kinds import Way
from gpud._links.link import changeable, children
from gpud._mirror import cached, ledger, stamps, variables
from gpud._mirror.cached import FEW, Again, Cache, Key
from gpud._mirror.ledger import any_can_change
from gpud._mirror.variables import ABSENT, MOST_PARTS, Edit, Path
from gpud._mirror.watch import Watch
from gpud._pickling import caches, classes
from gpud._system import sources


class Birth(NamedTuple):
    result: Any
    #: The `Look` at it as the function returned it. None if its changes are of no interest.
    look: Any
    again: Again
    #: The changes that an isolated call had made to it by then.
    earlier: list[Edit]


class Births:
    def __init__(self, cache: Cache, look: Callable[[Any], Any]) -> None:
        self._cache = cache
        #: Makes a `Look`.
        self.look = look
        #: Goes up when more results are to be followed.
        self.count = 0
        self.clear()

    def clear(self) -> None:
        #: By the id of the result: those that are as they were born, and those that are followed.
        self._fresh: dict[int, Birth] = {}
        self.followed: dict[int, Birth] = {}
        self._watch = Watch()

    def add(
        self,
        result: Any,
        again: Again,
        earlier: Iterable[Edit] = (),
        is_watched: bool = True,
    ) -> None:
        # An odd object must not fail the user's call. With no birth, it is simply sent.
        with cached.lock, contextlib.suppress(Exception):
            if not self.knows(result):
                edits = [_without_copy(result, each) for each in earlier]
                look = self.look(result) if is_watched else None
                birth = Birth(result, look, again, edits)
                self._fresh[id(result)] = birth
                if is_watched:
                    self._watch.include(birth.look.watch)
                    self._read_values(birth.look)

    def knows(self, result: object) -> bool:
        return id(result) in self._fresh or id(result) in self.followed

    def has_changed(self, result: object) -> bool:
        """For one that is followed: whether it may differ from what the function returned."""
        birth = self.followed.get(id(result))
        return birth is None or birth.look is None or bool(birth.look.watch.has_changed())

    def _read_values(self, look: Any) -> None:
        """In an isolated call, a move to a GPU must not pass for a change."""
        if cached.is_in_worker() and not look.skips_models:
            [each.fingerprint for each in look.watch.others if type(each) is stamps.Stamp]

    def forget_evicted(self) -> None:
        """Call it before each miss. It waits for a tenth to go, since it reads the whole cache."""
        if len(self._fresh) + len(self.followed) > 1.1 * self._cache.function.cache_info().currsize:
            self._keep(set(map(id, caches.keys_and_results(self._cache.function)[1])))

    def _keep(self, ids: set[int]) -> None:
        with cached.lock:
            self.followed = {at: each for at, each in self.followed.items() if at in ids}
            if not ids.issuperset(self._fresh):
                self._fresh = {at: each for at, each in self._fresh.items() if at in ids}
                self._watch_fresh()

    def _watch_fresh(self) -> None:
        self._watch = Watch(each.look.watch for each in self._fresh.values() if each.look)

    def follow(self, results: list[Any]) -> None:
        with cached.lock:
            if found := {id(e): self._fresh.pop(id(e)) for e in results if id(e) in self._fresh}:
                self.followed |= found
                self.count += 1
                self._watch_fresh()

    def find_changed(self) -> None:
        with cached.lock:
            if self._watch.has_changed():
                watched = (each for each in self._fresh.values() if each.look)
                self.follow([each.result for each in watched if each.look.watch.has_changed()])

    def _watch_strangers(self, pairs: list[tuple[Any, Any]]) -> None:
        """No path leads to such a result, so it cannot be sent for want of a birth."""
        has_name = ledger.of(self._cache).has_name
        watched = {at for at, each in (self._fresh | self.followed).items() if each.look}
        unseen = [(k, e) for k, e in pairs if id(e) not in watched and has_name(k)]
        for key, (_, _, result) in cached.keyed(self._cache.function, unseen):
            if cached.has_stranger(key) and any_can_change([result]):
                self._fresh.pop(id(result), None)
                self.add(result, Again.ALIKE)

    def chosen(self) -> dict[Key, Any]:
        """The results that are followed, from the least recently used on."""
        function = self._cache.function
        with cached.lock:
            is_table = function.cache_info().currsize > FEW
            if is_table and not ledger.of(self._cache).has_objects:
                return {}
            pairs = ledger.of(self._cache).odd_pairs()
            self._watch_strangers(pairs)
            if self._fresh or self.followed:
                self._keep({id(result) for _, result in pairs})
                self.follow([e.result for e in self._fresh.values() if e.again and e.look])
                self.find_changed()
                pairs = [each for each in pairs if id(each[1]) not in self._fresh]
            found = {}
            for (own_key, result), (key, _) in zip(
                pairs, cached.keyed(function, pairs), strict=True
            ):
                if any_can_change([result]):
                    if not cached.has_stranger(key):
                        found[key] = result
                    elif id(result) in self.followed:
                        # No path leads to it, so its changes cannot travel as edits.
                        ledger.of(self._cache).outdate_others(own_key)
                        del self.followed[id(result)]
                        self.add(result, Again.ALIKE)
                elif not is_table and is_sent_at_once(function, key, result):
                    found[key] = result
            return found


def _without_copy(result: Any, edit: Edit) -> Edit:
    """The result has the edit's value too, and the two would take twice the memory."""
    if edit.how not in ("set", "write") or (part := variables.look_up(result, edit.path)) is ABSENT:
        return edit
    return edit._replace(value=part if edit.how == "set" else stamps.content_of(part))


def is_sent_at_once(function: Any, key: Key, result: Any) -> bool:
    """For one of a cache's few results."""
    is_named = variables.is_atom(key) and not cached.has_stranger(key)
    is_told = ledger.are_constants([result]) or ledger.is_of_the_process(function, result)
    return is_named and not is_told and _is_small(result)


def _is_small(value: Any) -> bool:
    pending, seen = changeable([value]), set[int]()
    for obj in pending:
        kind = kinds.of(type(obj))
        is_heavy = kind.is_sealed or (kind.way is Way.CLOSED and not stamps.is_generator(obj))
        is_large = kind.base and kind.base.__len__(obj) > MOST_PARTS
        if is_heavy or is_large or len(seen) > MOST_PARTS or kinds.is_model(obj):
            return False
        if kind.array is not None and not kind.array.is_small(obj):
            return False
        if id(obj) not in seen and kind.way is not Way.CLOSED:
            seen.add(id(obj))
            pending += changeable(children(obj, kind))
    return True


def follow_at(module: Any, path: Path) -> None:
    """For a model that a learner has changed, if the path leads into a result.

    This process's result is followed, although it has not changed here. If there is none, no other
    can stand for the learner's.
    """
    for at, step in enumerate(path):
        owner = variables.look_up(module, path[:at]) if type(step) is tuple else None
        if cached.is_followed(owner) and (births := cached.of(owner).births) is not None:
            if (result := variables.look_up(owner, (step,))) is ABSENT:
                cached.of(owner).note_lacking(step[0], module.__name__, path[:at], Again.UNCHANGED)
            else:
                births.follow([result])


def _first_births(cache: Cache, look: Callable[[Any], Any]) -> Births:
    births = Births(cache, look)
    cache.stand_between()
    if cached.is_in_worker() and sources.repeating.modules is None:
        # They come from a snapshot, and the client may never have had them.
        is_few = cache.function.cache_info().currsize <= FEW
        for key, (_, _, result) in cached.keyed(cache.function, ledger.of(cache).odd_pairs()):
            is_followed = is_few and is_sent_at_once(cache.function, key, result)
            if any_can_change([result]) and not is_followed:
                births.add(result, Again.ALIKE)
    return births


class History:
    """What has been done to a cache by one time. It tells whether more has been done since."""

    def __init__(self, function: Any, look: Callable[[Any], Any], module: str) -> None:
        self._cache = cache = cached.of(function)
        counts, self._ledger = cache.counts(), ledger.of(cache)
        self.mark, version = self._ledger.scan(), self._ledger.version
        #: The ledger's news goes only with the function's own module, and not with one that has
        #: imported it, whose edits may wait until they are out of date.
        self._tells = classes.home_of(function, function.__qualname__) in (None, module)
        self._news: tuple[object, bytes] = (), b""
        if cache.births is None:
            cache.births = _first_births(cache, look)
        self._births: Births = cache.births
        self._births.look = look
        #: The results to follow. `Look` takes them, so that they are not kept alive from here.
        self.chosen = self._births.chosen()
        if self._ledger.version != version:
            self.mark, version = self._ledger.scan(), self._ledger.version
        followed = self._births.followed
        #: For those of them that were not followed from the start: the first sight of each, what
        #: the function would give again, and the earlier changes.
        self.born = {
            (key,): (birth.look.sight, birth.again, birth.earlier)
            for key, result in self.chosen.items()
            if (birth := followed.get(id(result)))
        }
        self.clears = cache.clears
        _, _, most, size = function.cache_info()
        self.is_table = size > FEW
        is_ordered = most is not None and most <= FEW
        every = cached.keyed(function, caches.pairs_in(function)) if is_ordered else []
        #: The keys, if their order decides which result goes next.
        self.order = [key for key, _ in every if not cached.has_stranger(key)]
        self._marks = counts, version, *self._read()[2:]

    def news_since(self, old: History | None) -> bytes:
        """The ledger's. Workers mostly need the same, so the latest is kept."""
        mark = old.mark if old else None
        if self._tells and self._news[0] is not mark:
            self._news = mark, self._ledger.news(mark, self.mark)
        return self._news[1]

    def _read(self) -> tuple[object, ...]:
        ids = [id(e) for _, e in caches.pairs_in(self._cache.function)] if self.order else None
        cache = self._cache
        return cache.counts(), self._ledger.version, self._births.count, ids

    def has_changed(self) -> bool:
        self._births.find_changed()
        return self._read() != self._marks or bool(self._ledger.newly_shared())
