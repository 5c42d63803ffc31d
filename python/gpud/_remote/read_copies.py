"""Makes `learn.cbs.append(cb)` and `learn.opt.hypers[0]["lr"] = x` reach the worker.

A list, dict, set, tensor, array or table that is read from a proxy arrives as an ordinary copy. It
is remembered for as long as the user holds it, and a change to it is sent ahead of the next call.

A user may hold thousands, such as one loss for each step, and they must not slow later calls. So
beyond a few, a call checks only those changes that it would have to send, and checks them in bulk.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import operator
import sys
import time
from dataclasses import dataclass
from typing import Any

from gpud import _adapters
from gpud._remote import edits
from gpud._remote.edits import Edit, Step
from gpud._remote.proxy import Lease, Proxy
from gpud._remote.settled import Settled
from gpud._system.errors import Error

#: Of one value, only this many containers and tensors are followed.
_MOST_PARTS = 2000
#: Up to this many copies are all looked at before every call.
_FEW_COPIES = 64
#: With more, looking at all of them takes at most this share of the time.
_SHARE_OF_TIME = 0.02
#: Many copies from one place are a log. Changes are sent only from this many at each end of it.
_ENDS_OF_A_LOG = 4
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


@dataclass
class _Copy:
    value: Any
    owner: Lease
    path: tuple[Step, ...]
    before: Any
    #: Whether no call has been made since this copy was read.
    is_fresh: bool = True
    #: Whether a change to it has been sent.
    is_edited: bool = False
    #: Whether it is in the middle of a log, so that a change to it is refused.
    is_logged: bool = False


def _contents(value: Any) -> Any:
    """The list, dict or set that holds a mutable container's elements, else None."""
    if isinstance(value, list | dict | set | collections.deque):
        return value
    if isinstance(value, collections.UserDict | collections.UserList):
        return value.data
    adapter = _adapters.for_type(type(value))
    return adapter and adapter.elements(value)


def _snapshot(value: Any) -> Any:
    if (contents := _contents(value)) is not None:
        return dict(contents) if isinstance(contents, dict) else list(contents)
    adapter = _adapters.for_type(type(value))
    return adapter and adapter.snapshot(value)


def _same(now: Any, before: Any) -> bool:
    return len(now) == len(before) and all(map(operator.is_, now, before))


def _difference(copy: _Copy) -> tuple[str, Any] | None:
    now, before = _contents(copy.value), copy.before
    if now is None:
        adapter = _adapters.for_type(type(copy.value))
        assert adapter is not None
        how = adapter.edit_since(copy.value, before)
        return None if how is None else (how, copy.value)
    if isinstance(now, dict):
        if _same(now, before) and _same(now.values(), before.values()):
            return None
        assigned = {k: v for k, v in now.items() if k not in before or before[k] is not v}
        return "update", ([key for key in before if key not in now], assigned)
    if _same(now, before):
        return None
    if isinstance(now, set):
        return "update", (set(before) - now, now - set(before))
    if _same(list(now)[: len(before)], before):
        return "extend", list(now)[len(before) :]
    places = {id(each): at for at, each in enumerate(before) if type(each) not in _SCALARS}
    recipe = [(True, places[id(each)]) if id(each) in places else (False, each) for each in now]
    return "rearrange", (len(before), recipe)


def _is_held(copy: _Copy) -> bool:
    # Lists and dicts allow no weak references, so count: `copy` and the argument make two.
    return sys.getrefcount(copy.value) > 2


def _mark_logs(copies: list[_Copy]) -> None:
    logs = collections.defaultdict(list)
    for copy in filter(_is_held, copies):
        # An index such as a slice has no hash.
        with contextlib.suppress(TypeError):
            logs[copy.owner, copy.path].append(copy)
    for log in logs.values():
        for copy in log[_ENDS_OF_A_LOG:-_ENDS_OF_A_LOG]:
            copy.is_logged = not copy.is_edited


class ReadCopies:
    """The copies that have been read from one learner. Its connection's lock guards them."""

    def __init__(self) -> None:
        #: Containers come before their elements.
        self._copies: list[_Copy] = []
        self._unsent: list[tuple[Edit, Lease]] = []
        #: The first this many copies are not looked at one by one before every call.
        self._settled_count = 0
        #: Those of them whose changes must be sent, which `_settled` watches.
        self._watched: list[_Copy] = []
        self._settled = Settled()
        #: How many may be watched before the logs among them are thinned.
        self._most_watched = 0
        #: When all copies are next looked at.
        self._due = 0.0

    def __bool__(self) -> bool:
        return bool(self._copies)

    def follow(self, value: object, owner: Lease, path: tuple[Step, ...]) -> None:
        pending = collections.deque([(value, path)])
        seen: set[int] = set()
        while pending and len(seen) < _MOST_PARTS:
            each, path = pending.popleft()
            if type(each) in _SCALARS or isinstance(each, Proxy) or id(each) in seen:
                continue
            seen.add(id(each))
            if (before := _snapshot(each)) is not None:
                self._copies.append(_Copy(each, owner, path, before))
            members = each if isinstance(each, tuple) else _contents(each)
            if members is not None and not isinstance(members, set):
                pairs = members.items() if isinstance(members, dict) else enumerate(members)
                pending.extend(
                    (v, (*path, ("item", k))) for k, v in pairs if type(v) not in _SCALARS
                )

    def take_edits(self) -> list[tuple[Edit, Lease]]:
        """The changes since last time, elements before the containers that may have moved them."""
        if not self._copies and not self._unsent:
            return []
        began = time.perf_counter()
        if began >= self._due or self._settled.has_changed():
            self._unsettle()
        is_thorough = not self._settled_count
        found, rearranged, refused = [], [], None
        for copy in reversed(self._copies[self._settled_count :]):
            if (difference := _difference(copy)) is not None:
                if copy.is_fresh or not (copy.is_logged or _contents(copy.value) is None):
                    found.append((Edit(copy.owner.key, copy.path, *difference), copy.owner))
                    copy.is_edited = True
                    rearranged += [copy] if difference[0] == "rearrange" else []
                else:
                    refused = copy.path
                copy.before = _snapshot(copy.value)
            copy.is_fresh = False
        while rearranged:
            self._refollow(rearranged.pop(0))
        self._unsent += found
        self._forget_from(self._settled_count)
        if len(self._copies) > _FEW_COPIES:
            self._settle()
            if is_thorough:
                self._due = began + (time.perf_counter() - began) / _SHARE_OF_TIME
        if refused is not None:
            raise Error(
                f"you changed a copy of {edits.describe(refused)} from before an earlier call",
                "the worker's value is as it was; read it again to change it, or copy it first",
            )
        found, self._unsent = self._unsent, []
        return found

    def put_back(self, unsent: list[tuple[Edit, Lease]]) -> None:
        self._unsent = unsent + self._unsent

    def forget_dropped(self) -> None:
        """Lets go of the unchanged copies that no one else holds, and of the proxies in them."""
        self._unsettle()
        self._forget_from(0)

    def _forget_from(self, start: int) -> None:
        pending = collections.deque(self._copies[start:])
        del self._copies[start:]
        while pending:
            copy = pending.popleft()
            if _is_held(copy) or _difference(copy) is not None:
                self._copies.append(copy)

    def _settle(self) -> None:
        # `_refollow` makes fresh copies, whose tensors the next call must still look at.
        new = [*itertools.takewhile(lambda c: not c.is_fresh, self._copies[self._settled_count :])]
        self._settled_count += len(new)
        new = [copy for copy in new if _contents(copy.value) is not None]
        if len(self._watched) + len(new) > self._most_watched:
            new, self._watched, self._settled = self._watched + new, [], Settled()
            _mark_logs(new)
            self._most_watched = 2 * sum(not copy.is_logged for copy in new) + _FEW_COPIES
        for copy in new:
            if not copy.is_logged:
                self._watched.append(copy)
                self._settled.add(_contents(copy.value), copy.before)

    def _unsettle(self) -> None:
        if self._settled_count:
            self._settled_count = self._most_watched = 0
            self._watched, self._settled = [], Settled()

    def _refollow(self, copy: _Copy) -> None:
        """Follows a list anew once its elements have moved."""
        self._unsettle()
        owner, path = copy.owner, copy.path
        self._copies = [
            each
            for each in self._copies
            if each.owner is not owner or each.path[: len(path)] != path
        ]
        self.follow(copy.value, owner, path)
