"""Decides which results of a cached function are followed as parts of its module.

A few small results are, from the start. Any other is watched from its birth, which is when the
function returns it, and is followed once it changes. Until then it costs no transfer, since the
other process can compute its own, and gets a checksum to compare that with. A result whose birth
was not seen is always followed.
"""

from __future__ import annotations

import contextlib
import gc
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from gpud._links import kinds
from gpud._links.kinds import Way
from gpud._links.link import changeable, children
from gpud._mirror import cached, checksums, stamps, variables
from gpud._mirror.cached import Again, Cache, Key
from gpud._mirror.variables import ABSENT, MOST_PARTS, Edit, Path
from gpud._mirror.watch import Watch
from gpud._pickling import caches
from gpud._system import sources

#: A cache of more is a table, whose results cost less to compute again than to send.
FEW = 32
#: Of a table's constants, only the latest get checksums at each call. A hot one has millions.
_MOST_SUMMED = 1000


class Birth(NamedTuple):
    result: Any
    #: The `Look` at it as the function returned it. None if its changes are of no interest.
    look: Any
    again: Again
    #: The changes that an isolated call had made to it by then.
    earlier: list[Edit]
    #: The name of its key and its checksum, if another process could compute it.
    summed: tuple[bytes, Any] | None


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
        #: By the id of the cache's own key: that key, and any name and checksum for a constant.
        self._constants: dict[int, tuple[Any, tuple[bytes, Any] | None]] = {}

    def add(
        self,
        result: Any,
        again: Again,
        earlier: Iterable[Edit] = (),
        is_watched: bool = True,
        key: Key | None = None,
    ) -> None:
        # An odd object must not fail the user's call. With no birth, it is simply sent.
        with cached.lock, contextlib.suppress(Exception):
            if not self.knows(result):
                edits = [_without_copy(result, each) for each in earlier]
                look = self.look(result) if is_watched else None
                summed = self._summed(key, result) if key and not again else None
                birth = Birth(result, look, again, edits, summed)
                self._fresh[id(result)] = birth
                if is_watched:
                    self._watch.include(birth.look.watch)
                    self._read_values(birth.look)

    def _summed(self, key: Key, result: Any) -> tuple[bytes, Any] | None:
        if cached.has_stranger(key) or _is_of_the_process(self._cache.function, result):
            return None
        return checksums.name_of(key), checksums.of(result)

    def sums(self, chosen: dict[Key, Any]) -> dict[bytes, Any]:
        """The checksums of the results that another process would compute again."""
        function = self._cache.function
        with cached.lock:
            keys, values = (each[-_MOST_SUMMED:] for each in caches.keys_and_results(function))
            known, self._constants = self._constants, {}
            for pair in zip(keys, values, strict=True):
                if (found := known.get(id(pair[0]))) is None:
                    entries = [] if any_can_change([pair[1]]) else cached.keyed(function, [pair])
                    unsent = (self._summed(k, pair[1]) for k, _ in entries if k not in chosen)
                    found = pair[0], next(unsent, None)
                self._constants[id(pair[0])] = found
            births = itertools.chain(self._fresh.values(), self.followed.values())
            every = *(e.summed for e in births), *(e for _, e in self._constants.values())
            return dict(filter(None, every))

    def knows(self, result: object) -> bool:
        return id(result) in self._fresh or id(result) in self.followed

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

    def chosen(self) -> dict[Key, Any]:
        """The results that are followed, from the least recently used on."""
        function = self._cache.function
        with cached.lock:
            keys, values = caches.keys_and_results(function)
            is_table = len(keys) > FEW
            if self._fresh or self.followed:
                self._keep(set(map(id, values)))
                self.follow([e.result for e in self._fresh.values() if e.again and e.look])
                self.find_changed()
                are_old = [id(each) not in self._fresh for each in values]
                keys, values = (list(itertools.compress(e, are_old)) for e in (keys, values))
            if is_table and not any_can_change(values):
                return {}
            pairs = list(zip(keys, values, strict=True))
            found = {}
            for key, (_, _, result) in cached.keyed(function, pairs):
                if any_can_change([result]):
                    if not cached.has_stranger(key):
                        found[key] = result
                    elif id(result) in self.followed:
                        self._cache.strays.add(key)
                elif not is_table and is_sent_at_once(function, key, result):
                    found[key] = result
            return found


def _without_copy(result: Any, edit: Edit) -> Edit:
    """The result has the edit's value too, and the two would take twice the memory."""
    if edit.how not in ("set", "write") or (part := variables.look_up(result, edit.path)) is ABSENT:
        return edit
    return edit._replace(value=part if edit.how == "set" else stamps.content_of(part))


def any_can_change(level: list[Any]) -> bool:
    """In loops that run in C, since a table may have millions."""
    while level:
        ways = {cls: kinds.of(cls).way for cls in set(map(type, level))}
        if not set(ways.values()) <= {Way.CONSTANT, Way.FRAME}:
            return True
        frames = {cls for cls, way in ways.items() if way is Way.FRAME}
        level = gc.get_referents(*[e for e in level if type(e) in frames]) if frames else []
    return False


def is_sent_at_once(function: Any, key: Key, result: Any) -> bool:
    """For one of a cache's few results."""
    is_named = variables.is_atom(key) and not cached.has_stranger(key)
    return is_named and not _is_of_the_process(function, result) and _is_small(result)


def _is_of_the_process(function: Any, result: Any) -> bool:
    # A flag says what this process has done or found.
    is_flag = result is None or type(result).__name__ in ("bool", "device", "dtype")
    return is_flag or variables.is_per_process(function.__name__, result)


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
    """If the path leads into a result, follows that although it has not changed here."""
    for at, step in enumerate(path):
        owner = variables.look_up(module, path[:at]) if type(step) is tuple else None
        if cached.is_followed(owner) and (births := cached.of(owner).births) is not None:
            births.follow([variables.look_up(owner, (step,))])


def _first_births(cache: Cache, look: Callable[[Any], Any]) -> Births:
    births = Births(cache, look)
    cache.stand_between()
    if cached.is_in_worker() and sources.repeating.modules is None:
        # They come from a snapshot, and the client may never have had them.
        known = cached.keyed(cache.function, caches.pairs_in(cache.function))
        for key, (_, _, result) in known:
            is_followed = len(known) <= FEW and is_sent_at_once(cache.function, key, result)
            if any_can_change([result]) and not is_followed:
                births.add(result, Again.ALIKE)
    return births


class History:
    """What has been done to a cache by one time. It tells whether more has been done since."""

    def __init__(self, function: Any, look: Callable[[Any], Any]) -> None:
        self._cache = cache = cached.of(function)
        if cache.births is None:
            cache.births = _first_births(cache, look)
        self._births: Births = cache.births
        self._births.look, counts = look, cache.counts()
        #: The results to follow. `Look` takes them, so that they are not kept alive from here.
        self.chosen = self._births.chosen()
        followed = self._births.followed
        #: For those of them that were not followed from the start: the first sight of each, what
        #: the function would give again, and the earlier changes.
        self.born = {
            (key,): (birth.look.sight, birth.again, birth.earlier)
            for key, result in self.chosen.items()
            if (birth := followed.get(id(result)))
        }
        self.clears, self.strays = cache.clears, frozenset(cache.strays)
        _, _, most, size = function.cache_info()
        self.is_table, self._is_full = size > FEW, size == most
        self.sums = self._births.sums(self.chosen)
        #: The keys, if their order decides which result goes next.
        self.order = list(self.chosen) if most is not None and most <= FEW else []
        self._marks = counts, *self._read()[1:]

    def sums_since(self, old: History) -> dict[bytes, Any]:
        """The new checksums, and None for each result that has been evicted."""
        before = old.sums if old.clears == self.clears else {}
        evicted = dict.fromkeys(before.keys() - self.sums.keys() if self._is_full else ())
        return evicted | dict(self.sums.items() - before.items())

    def _read(self) -> tuple[object, ...]:
        ids = [id(e) for _, e in caches.pairs_in(self._cache.function)] if self.order else None
        return self._cache.counts(), self._births.count, len(self._cache.strays), ids

    def has_changed(self) -> bool:
        self._births.find_changed()
        return self._read() != self._marks
