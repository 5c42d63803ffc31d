"""Keeps the link of an array that nothing holds, for as long as something else uses its memory.

Such a link is a lodger. A write through any view shows in the lodger's array, and a write to that
shows in the views, so they need no links of their own.
"""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, NamedTuple

from gpud._adapters import backing
from gpud._links.link import Link

#: Every learner's links may lodge on the same memory.
_lock = threading.RLock()
os.register_at_fork(after_in_child=_lock._at_fork_reinit)  # type: ignore[attr-defined]

#: For each of this process's tables, the ids of the objects that it has links for.
Linked = Sequence[Container[int]]


class _Holder:
    """A lodger's array, or an object on the way from that to the owner of its memory."""

    __slots__ = ("__weakref__", "backing", "below", "inward", "lodgers", "obj")

    def __init__(self, obj: Any) -> None:
        self.obj, self.backing = obj, backing.of(obj)
        #: The ids of what is beneath it.
        self.below: list[int] = []
        #: How many holders refer to it, and how many lodgers it is the array of.
        self.inward = self.lodgers = 0

    def references(self) -> int:
        return sys.getrefcount(self.obj)

    def has_strangers(self, linked: Linked, unheld: Container[int] = ()) -> bool:
        """Whether anything else refers to it. Python's references to the `unheld` are garbage."""
        key, others = id(self.obj), self.backing.native_references(self.obj) - self.inward
        if key not in unheld:
            others += self.references() - _ALONE - sum(key in each for each in linked)
        return others > 0


_ALONE = _Holder([]).references()


class _Memory:
    """The holders of one owner's memory."""

    def __init__(self) -> None:
        #: By id. The owner is first.
        self._holders: dict[int, _Holder] = {}
        #: The id of the holder that last showed the memory to be in use.
        self._witness = 0

    def enter(self, obj: Any) -> _Holder:
        if (holder := self._holders.get(id(obj))) is None:
            holder = _Holder(obj)
            for each in holder.backing.beneath(obj):
                self.enter(each).inward += 1
                holder.below.append(id(each))
            self._holders[id(obj)] = holder
            _all_holders[id(obj)] = holder
        return holder

    def leave(self, key: int) -> None:
        self._holders[key].lodgers -= 1
        self._forget_if_needless(key)

    def _forget_if_needless(self, key: int) -> None:
        if not ((holder := self._holders[key]).inward or holder.lodgers):
            del self._holders[key]
            for each in holder.below:
                self._holders[each].inward -= 1
                self._forget_if_needless(each)

    def is_used(self, linked: Linked, unheld: Container[int]) -> bool:
        witness = self._holders.get(self._witness)
        if witness is not None and witness.has_strangers(linked, unheld):
            return True
        for key, holder in self._holders.items():
            if holder.has_strangers(linked, unheld):
                self._witness = key
                return True
        return False

    def is_still_used(self, linked: Linked) -> bool:
        """Only a search can tell whether what refers to a lodger's own array is garbage."""
        if not self.is_used(linked, ()):
            return False
        witness = self._holders[self._witness]
        return witness.inward > 0 or not witness.lodgers


#: By the id of its owner.
_memories: weakref.WeakValueDictionary[int, _Memory] = weakref.WeakValueDictionary()
#: By the id of its object.
_all_holders: weakref.WeakValueDictionary[int, _Holder] = weakref.WeakValueDictionary()


def held(keys: Iterable[int]) -> Iterable[int]:
    """Those of these ids whose objects this module has a reference to."""
    return filter(_all_holders.__contains__, keys) if _all_holders else ()


class Lodging(NamedTuple):
    memory: _Memory
    #: The id of the link's array.
    key: int
    #: The numbers of its table's lodgers on that memory.
    numbers: set[int]

    def end(self, link: Link) -> None:
        with _lock:
            link.lodging = None
            self.numbers.discard(link.number)
            self.memory.leave(self.key)


class Lodgers:
    """Those of one table."""

    def __init__(self, by_number: dict[int, Link], is_original: Callable[[Link], bool]) -> None:
        """`is_original` tells a link whose array was made here from one that gpud has copied."""
        self._by_number, self._is_original = by_number, is_original
        self._numbers: dict[_Memory, set[int]] = {}

    def __bool__(self) -> bool:
        return bool(self._numbers)

    def admit(self, unheld: list[Link], linked: Linked) -> list[Link]:
        """Of these links of arrays that only links and garbage hold: those that must stay."""
        staying: list[Link] = []
        guests: dict[_Memory, list[Link]] = {}
        with _lock:
            for link in unheld:
                memory, is_known = self._memory_of(link)
                if not is_known and self._is_original(link):
                    # As for a tensor from DLPack. The link ends when its copy is no longer used.
                    staying.append(link)
                else:
                    guests.setdefault(memory, []).append(link)
                    self._lodge(link, memory)
            keys = {id(link.obj) for link in unheld}
            for memory, links in guests.items():
                if memory.is_used(linked, keys):
                    staying += links
                    continue
                for link in links:
                    link.lodging.end(link)
                self._numbers[memory] or self._numbers.pop(memory)
        return staying

    def _memory_of(self, link: Link) -> tuple[_Memory, bool]:
        """And whether every user of the memory is known to refer to its owner."""
        owner = backing.owner_of(link.obj)
        # One that has no holders left may be of an earlier owner, and is as good as new.
        if (memory := _memories.get(id(owner))) is None:
            memory = _memories[id(owner)] = _Memory()
        return memory, backing.of(owner).is_owner(owner)

    def _lodge(self, link: Link, memory: _Memory) -> None:
        memory.enter(link.obj).lodgers += 1
        if link.lodging is not None:
            link.lodging.end(link)
        link.lodging = Lodging(memory, id(link.obj), self._numbers.setdefault(memory, set()))
        link.lodging.numbers.add(link.number)

    def evict(self, linked: Linked) -> list[Link]:
        """The links whose memory no longer looks used. They are ordinary ones again."""
        found: list[Link] = []
        with _lock:
            for memory, numbers in list(self._numbers.items()):
                if not (numbers and memory.is_still_used(linked)):
                    found += (self._by_number[each] for each in self._numbers.pop(memory))
            for link in found:
                link.lodging.end(link)
        return found
