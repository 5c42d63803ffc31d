"""Tells other processes of every result of one cache, so that the first for each key stands.

A plain entry, whose key and result are small built-in constants, simply travels. Any other is told
of by a `Fact`, under its key's name. `misses` looks there before it lets a new result stand.
"""

from __future__ import annotations

import contextlib
import gc
import io
import itertools
import operator
import os
import pickle
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

from gpud._links import kinds
from gpud._links.kinds import Way
from gpud._mirror import cached, checksums, holders, key_names, packed_edits, variables
from gpud._mirror.cached import FEW, Again, Cache, Key
from gpud._mirror.variables import ABSENT, ATOMS, Edit
from gpud._pickling import anatomy, caches, old_names
from gpud._system import sources

_FRAMES = frozenset({tuple, frozenset})
#: A constant that is deeper, or that has a part of more bytes, is not plain.
_DEEPEST, _LARGEST = 8, 8192


class Fact(NamedTuple):
    """What the first process to compute a result has got."""

    #: The result itself, in a tuple of one, if that is plain.
    value: tuple[Any, ...] = ()
    #: For any other. None if no result that is computed again can stand for it.
    checksum: bytes | None = None
    #: It names the result where that is itself an argument of a cached function.
    tag: bytes = b""
    #: The pickled changes that have been made to it since, while the client lacks it.
    changes: bytes = b""
    #: Whether it tells of a change that cannot travel, after which even the client's must go.
    outdates: bool = False

    def agrees(self, other: Fact) -> bool:
        if self.value or other.value:
            return variables.is_same(self.value, other.value)
        return self.checksum == other.checksum and (bool(self.checksum) or self.tag == other.tag)

    def edits(self) -> list[Edit]:
        return list(map(Edit._make, old_names.loads(self.changes))) if self.changes else []


class Mark(NamedTuple):
    """How far a cache had come at one time."""

    clears: int
    #: How often the entries have been put in anew.
    refills: int
    #: How many entries there are. If they are evicted, how often they have been used.
    reach: int
    #: How often a fact has been replaced, and how many there are. If entries are evicted, a copy.
    facts: Any


class Ledger:
    def __init__(self, cache: Cache) -> None:
        self._cache, self._function = cache, cache.function
        self._most: int | None = cache.function.cache_info().maxsize
        self.evicts = self._most is not None
        #: Goes up with each change to the facts.
        self.version = 0
        self._replaced = 0
        self._scanned: Mark | None = None
        self._is_new = True
        self.clear()

    def clear(self) -> None:
        #: By name. Only a cache that evicts ever loses one.
        self._facts: dict[Any, Fact] = {}
        #: The names of the results that only other processes have, from the oldest on.
        self.theirs: dict[Any, None] = {}
        #: The keys of the entries that are not plain, with their names, and the reverse.
        self._names: dict[Any, Any] = {}
        self._keys: dict[Any, Any] = {}
        self._by_result: dict[int, Any] = {}
        #: The results that the client lacks, and to which a worker has made new changes.
        self._changed: set[Key] = set()
        #: By the id of an object that only this worker has, the keys that have it.
        self._nameless: dict[int, set[Any]] = {}
        self._has_flags = False
        #: Whether any result can change.
        self.has_objects = False
        self._scanned = None

    def fact(self, name: Any) -> Fact | None:
        """For a miss."""
        with cached.lock:
            if self._most is not None and name in self._keys:
                self._forget(name)
            return self._facts.get(name)

    def result(self, name: Any) -> Any:
        if name not in self._keys:
            return ABSENT
        return caches.table_of(self._function).get(self._keys[name], ABSENT)

    def tag_of(self, obj: object) -> bytes | None:
        name = self._by_result.get(id(obj))
        return self._facts[name].tag if name in self._facts and self.result(name) is obj else None

    def odd_pairs(self) -> list[tuple[Any, Any]]:
        """The entries that are not plain, from the least recently used on."""
        table = caches.table_of(self._function) if self._names else {}
        keys = list(filter(self._names.__contains__, list(table)))
        return [(key, table[key]) for key in keys if key in table]

    def note_birth(self, key: Any, name: Any, result: Any) -> None:
        """For a result that the function has just returned, before anything changes it."""
        if name in self.theirs or not self._are_plain([key], [result]):
            with cached.lock:
                if self._most is not None and len(self._names) > 1.1 * self._most:
                    self._drop_missing()
                self._note(key, name, result, is_own=True)

    def note_taken(self, key: Any, name: Any) -> None:
        """The same for another process's plain result."""
        with cached.lock:
            self._names[key], self._keys[name] = name, key
            self.theirs.pop(name, None)

    def note_changed(self, key: Key) -> None:
        self._changed.add(key)
        self.version += 1

    def outdate_others(self, key: Any) -> None:
        """For a result that has changed here: no other process's stands for it any more."""
        if (name := self._names.get(key)) is not None:
            self._set(name, Fact(tag=os.urandom(8), outdates=True))

    def _note(self, key: Any, name: Any, result: Any, is_own: bool) -> None:
        is_plain = are_constants([result])
        self.has_objects = self.has_objects or (not is_plain and any_can_change([result]))
        if name is None or is_of_the_process(self._function, result):
            self._names[key] = None
            return
        self._names[key], self._keys[name] = name, key
        self.theirs.pop(name, None)
        if not is_plain:
            self._by_result[id(result)] = name
        if (fact := self._facts.get(name)) is None:
            if is_own:
                self._set(name, fact_of(result))
        elif fact.changes and not cached.is_in_worker():
            # From now on they go out as changes to the client's result.
            self._set(name, fact._replace(changes=b""))

    def _set(self, name: Any, fact: Fact) -> None:
        self._replaced += name in self._facts
        self._facts[name] = fact
        self.version += 1

    def _forget(self, name: Any) -> None:
        self._names.pop(self._keys.pop(name, None), None)
        self.theirs.pop(name, None)
        self._facts.pop(name, None)
        self.version += 1

    def _drop_missing(self) -> None:
        table = caches.table_of(self._function)
        for key in self._names.keys() - table.keys():
            if (name := self._names.pop(key)) is not None and self._most is not None:
                self._forget(name)
            elif self._keys.pop(name, None) is not None and name in self._facts:
                self.theirs[name] = None
                self._cache.stand_between()
        kept = ((at, keys & table.keys()) for at, keys in self._nameless.items())
        self._nameless = {at: keys for at, keys in kept if keys}
        self._by_result = {at: e for at, e in self._by_result.items() if e in self._keys}

    def _are_plain(self, keys: list[Any], results: list[Any]) -> bool:
        if not (are_constants(results) and are_constants(keys, is_key=True)):
            return False
        is_few = self._function.cache_info().currsize <= FEW
        return not is_few or not any(
            is_flag(each) or is_of_the_process(self._function, each) for each in results
        )

    def scan(self) -> Mark:
        """Takes note of the entries that have come or gone since last time."""
        with cached.lock:
            before, now = self._scanned, self._mark()
            if before is None or before[:3] != now[:3]:
                if self._names and (self._most is not None or not _goes_on(before, now)):
                    self._drop_missing()
                self._sort(*self._without_odd(*self._entries(before, now)))
            if shared := self.newly_shared():
                self._name_again(shared)
            while self._changed:
                self._tell_of_changes(self._changed.pop())
            self._is_new = False
            facts = dict(self._facts) if self.evicts else (self._replaced, len(self._facts))
            self._scanned = now._replace(facts=facts)
            return self._scanned

    def _sort(self, keys: list[Any], results: list[Any]) -> None:
        if self._are_plain(keys, results):
            return
        if len(keys) > FEW and self._sort_a_methods(keys, results):
            return
        if len(keys) > 1:
            # By parts, so that most of a table is sorted in loops that run in C.
            step = 1 if len(keys) <= 256 else 256
            for at in range(0, len(keys), step):
                self._sort(keys[at : at + step], results[at : at + step])
            return
        self._note(keys[0], self._name(keys[0]), results[0], is_own=not self._is_given())

    def _is_given(self) -> bool:
        """What a worker starts with, other than by an import, is from a snapshot or a client."""
        return self._is_new and cached.is_in_worker() and sources.repeating.modules is None

    def _sort_a_methods(self, keys: list[Any], results: list[Any]) -> bool:
        """Takes them all at once, if only their first argument is not plain, and is the same."""
        if set(map(type, keys)) != {tuple} or not all(keys) or not are_constants(results):
            return False
        owner, rests = keys[0][0], [each[1:] for each in keys]
        if not all(each[0] is owner for each in keys) or are_constants([owner], is_key=True):
            return False
        if not are_constants(rests, is_key=True):
            return False
        try:
            start = (key_names.of(owner),)
        except (key_names.Nameless, RecursionError) as error:
            self._note_nameless(error, keys)
            self._names.update(dict.fromkeys(keys))
            return True
        names = [start + each for each in rests]
        self._names.update(zip(keys, names, strict=True))
        self._keys.update(zip(names, keys, strict=True))
        for name in self.theirs.keys() & names:
            del self.theirs[name]
        if not self._is_given():
            pairs = zip(names, results, strict=True)
            self._facts |= {k: Fact((v,)) for k, v in pairs if k not in self._facts}
            self.version += 1
        return True

    def _name(self, key: Any) -> Any:
        try:
            return key_names.of(key)
        except (key_names.Nameless, RecursionError) as error:
            self._note_nameless(error, [key])
        return None

    def _note_nameless(self, error: Exception, keys: list[Any]) -> None:
        for at in error.args if isinstance(error, key_names.Nameless) else ():
            self._nameless.setdefault(at, set()).update(keys)

    def newly_shared(self) -> set[int]:
        return key_names.shared_among(self._nameless.keys()) if self._nameless else set()

    def has_name(self, key: Any) -> bool:
        return self._names.get(key) is not None

    def _name_again(self, ids: set[int]) -> None:
        table = caches.table_of(self._function)
        for key in table.keys() & set().union(*map(self._nameless.pop, ids)):
            self._note(key, self._name(key), table[key], is_own=True)

    def _tell_of_changes(self, key: Key) -> None:
        lacking, name = self._cache.lacking.get(key), None
        with contextlib.suppress(KeyError):
            name = key_names.or_none(caches.key_for(self._function, *cached.arguments_of(key)))
        if lacking is None or name not in self.theirs:
            return
        fact = self._facts[name]._replace(checksum=None, changes=b"")
        if lacking.again is not Again.UNCHANGED:
            with contextlib.suppress(Exception):
                pickler, edits = packed_edits.make_pickler({}), lacking.edits.values()
                changes = b"".join(pickler.pickle(list(map(tuple, edits))).stream) if edits else b""
                fact = self._facts[name]._replace(changes=changes)
        if fact != self._facts[name]:
            self._set(name, fact)

    def _mark(self) -> Mark:
        hits, misses, _, size = self._function.cache_info()
        count = size if self._most is None else hits + misses
        return Mark(self._cache.clears, self._cache.refills, count, None)

    def _entries(self, old: Mark | None, new: Mark) -> tuple[list[Any], list[Any]]:
        """The keys and the results that have come, or been used, between two marks."""
        start = old.reach if old and _goes_on(old, new) else None
        if self._most is None:
            return _between(caches.table_of(self._function), start or 0, new.reach)
        uses = None if start is None else self._mark().reach - start
        if start == new.reach:
            return [], []
        keys, results = caches.keys_and_results(self._function)
        return (keys, results) if uses is None else (keys[-uses:], results[-uses:])

    def _without_odd(self, keys: list[Any], results: list[Any]) -> tuple[list[Any], list[Any]]:
        if not self._names:
            return keys, results
        kept = list(map(operator.not_, map(self._names.__contains__, keys)))
        return list(itertools.compress(keys, kept)), list(itertools.compress(results, kept))

    def news(self, old: Mark | None, new: Mark, with_entries: bool = True) -> bytes:
        """What a process that is at the old mark must `take`. Nothing if there is no news."""
        with cached.lock:
            if new.clears != self._cache.clears:
                return b""
            new = new if new.refills == self._cache.refills else self.scan()
            old = old if old and old.clears == new.clears else None
            entries = self._entries(old, new) if with_entries else ([], [])
            keys, results = self._without_odd(*entries)
            if self._most is not None:
                keys, results = _only_plain(keys, results)
            facts, gone = self._facts_between(old, new)
        news = keys, results, [(name, *fact) for name, fact in facts], gone
        return dumps((*news, key_names.proxies.are_keys)) if any(news) else b""

    def _facts_between(self, old: Mark | None, new: Mark) -> tuple[list[Any], list[Any]]:
        """The new facts with their names, and the names of those that have been evicted."""
        if self._most is not None:
            before = old.facts if old else {}
            facts = [each for each in new.facts.items() if before.get(each[0]) is not each[1]]
            return facts, list(before.keys() - new.facts.keys())
        start = old.facts[1] if old and old.facts[0] == new.facts[0] else 0
        return list(zip(*_between(self._facts, start, new.facts[1]), strict=True)), []

    def take(self, news: tuple[Any, ...]) -> None:
        """Where two calls side by side have each computed a result, the client's first stands.

        If the cache evicts, the later one does, since the first may have gone by then.
        """
        keys, results, facts, gone, are_proxies_keys = news
        if are_proxies_keys:
            key_names.proxies.note_keys()
        yields = cached.is_in_worker() or self._most is not None
        with cached.lock:
            self.scan()
            for name in self.theirs.keys() & gone:
                self._forget(name)
            self._take_entries(dict(zip(keys, results, strict=True)), yields)
            table, rivals = caches.table_of(self._function) if facts else {}, []
            for name, *fields in facts:
                fact, key = Fact(*fields), self._keys.get(name, name)
                is_here = key in table
                is_plain = is_here and key not in self._names
                own = Fact((table[key],)) if is_plain else self._facts.get(name)
                if own is not None and own.agrees(fact):
                    if cached.is_in_worker() and not is_plain and own != fact:
                        self._set(name, fact)
                elif own is None or yields or fact.outdates:
                    self._set(name, fact)
                    if own and is_here and not self._is_a_variables(table[key]):
                        rivals.append(key)
                        self._names.pop(self._keys.pop(name, None), None)
                    elif is_here:
                        continue
                    self.theirs[name] = None
                    self._has_flags |= bool(fact.value)
            if rivals:
                self._cache.discard(rivals)
            while self._most is not None and len(self.theirs) > self._most:
                self._forget(next(iter(self.theirs)))
            if self.theirs:
                self._cache.stand_between()

    def _take_entries(self, entries: dict[Any, Any], yields: bool) -> None:
        if not yields:
            table = caches.table_of(self._function)
            for key in (entries.keys() & table.keys()) | (entries.keys() & self.theirs.keys()):
                del entries[key]
        for key in entries.keys() & self._names.keys():
            self._keys.pop(self._names.pop(key), None)
        for key in entries.keys() & self.theirs.keys():
            del self.theirs[key]
        if entries:
            self._cache.update(entries)

    def _is_a_variables(self, result: object) -> bool:
        """Whether a worker's import has put it in a variable, which gets the client's values."""
        if sources.repeating.modules is None or not any_can_change([result]):
            return False
        home = self._function.__wrapped__.__globals__
        held = [each for name, each in list(home.items()) if variables.is_public(name)]
        return id(result) in holders.parts_of(held)

    def take_flags(self) -> bool:
        """For a table or a recursive function, whose flags are answers and no signs of work.

        Returns whether the cache has new entries.
        """
        if not self._has_flags:
            return False
        with cached.lock:
            self._has_flags = False
            known = ((name, self._facts[name].value) for name in self.theirs)
            flags = {k: v[0] for k, v in known if v and are_constants([k], is_key=True)}
            self._take_entries(flags, yields=True)
            return bool(flags)


def of(cache: Cache) -> Ledger:
    if cache.ledger is None:
        with cached.lock:
            cache.ledger = cache.ledger or Ledger(cache)
    found: Ledger = cache.ledger
    return found


def _take(cache: Cache, news: Any) -> None:
    # An older release's snapshot has a dict of checksums, which were made in another way.
    if type(news) is tuple:
        of(cache).take(news)


def dumps(value: object) -> bytes:
    """For what holds names."""
    pickler = pickle.Pickler(file := io.BytesIO(), 5)
    pickler.dispatch_table = {object: lambda _: (caches.separator, ())}
    pickler.dump(value)
    return file.getvalue()


def fact_of(result: object) -> Fact:
    return (
        Fact((result,))
        if are_constants([result])
        else Fact((), checksums.of(result), key_names.tag_for(result))
    )


def _only_plain(keys: list[Any], results: list[Any]) -> tuple[list[Any], list[Any]]:
    """Another thread may have added an entry that no scan has seen."""
    if are_constants(results) and are_constants(keys, is_key=True):
        return keys, results
    pairs = zip(keys, results, strict=True)
    kept = [are_constants([result]) and are_constants([key], is_key=True) for key, result in pairs]
    return list(itertools.compress(keys, kept)), list(itertools.compress(results, kept))


def _goes_on(old: Mark | None, new: Mark) -> bool:
    return old is not None and old[:2] == new[:2] and old.reach <= new.reach


def _between(table: dict[Any, Any], start: int, end: int) -> tuple[list[Any], list[Any]]:
    """The keys and the values at these positions. It reads from the end, where they mostly are."""
    size = len(table)
    span = max(size - end, 0), max(size - start, 0)
    with contextlib.suppress(RuntimeError):
        keys = list(itertools.islice(reversed(table), *span))
        values = list(itertools.islice(reversed(table.values()), *span))
        if len(table) == size:
            return keys[::-1], values[::-1]
    # Another thread has added one.
    return _between(table.copy(), start, end)


def _inside(frames: Iterable[Any]) -> list[Any]:
    """Each is read once, since memoised results often share their parts."""
    listed = list(frames)
    return gc.get_referents(*dict(zip(map(id, listed), listed, strict=True)).values())


def _of_types(level: list[Any], types: Any) -> Iterable[Any]:
    return itertools.compress(level, map(types.__contains__, map(type, level)))


def are_constants(level: list[Any], is_key: bool = False) -> bool:
    """Whether all are small and built in. In loops that run in C, since a table has millions."""
    for _ in range(_DEEPEST):
        types = set(map(type, level))
        if others := types - anatomy.ATOMS - _FRAMES:
            if is_key and others <= {object, type}:
                if not set(_of_types(level, others)) <= {caches.separator(), *anatomy.ATOMS}:
                    return False
            elif is_key or not others <= ATOMS:
                return False
        is_sized = not is_key and not types <= {float, bool, type(None)}
        if is_sized and max(map(sys.getsizeof, level)) > _LARGEST:
            return False
        if not types & _FRAMES:
            return True
        level = _inside(_of_types(level, _FRAMES))
    return False


def any_can_change(level: list[Any]) -> bool:
    while level:
        ways = {cls: kinds.of(cls).way for cls in set(map(type, level))}
        if not set(ways.values()) <= {Way.CONSTANT, Way.FRAME}:
            return True
        frames = {cls for cls, way in ways.items() if way is Way.FRAME}
        level = _inside(_of_types(level, frames)) if frames else []
    return False


def is_flag(result: object) -> bool:
    """It may say only that work has been done, which each process must do for itself."""
    return result is None or type(result) is bool


def is_of_the_process(function: Any, result: Any) -> bool:
    """As for a module's variable: a device, or a value that is named for one, a rank or a pid."""
    is_named = variables.is_per_process(function.__name__, result) and variables.is_plain(result)
    return type(result).__name__ == "device" or (is_named and function.cache_info().currsize <= FEW)


cached.on_news = _take
