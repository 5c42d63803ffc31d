"""Makes `learn.cbs.append(cb)` and `learn.opt.hypers[0]["lr"] = x` reach the worker.

A list, dict, set, tensor, array or table that is read from a proxy arrives as an ordinary copy. It
is remembered for as long as the user holds it, and a change to it is sent ahead of the next call.
"""

from __future__ import annotations

import collections
import operator
import sys
from dataclasses import dataclass
from typing import Any

from gpud import _adapters
from gpud._remote import edits
from gpud._remote.edits import Edit, Step
from gpud._remote.proxy import Lease, Proxy
from gpud._system.errors import Error

#: Of one value, only this many containers and tensors are followed.
_MOST_PARTS = 2000
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})


@dataclass
class _Copy:
    value: Any
    owner: Lease
    path: tuple[Step, ...]
    before: Any
    #: Whether no call has been made since this copy was read.
    is_fresh: bool = True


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


class ReadCopies:
    """The copies that have been read from one learner. Its connection's lock guards them."""

    def __init__(self) -> None:
        #: Containers come before their elements.
        self._copies: list[_Copy] = []
        self._unsent: list[tuple[Edit, Lease]] = []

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
        found, refused = [], None
        for copy in reversed(self._copies):
            if (difference := _difference(copy)) is not None:
                if copy.is_fresh or _contents(copy.value) is not None:
                    found.append((Edit(copy.owner.key, copy.path, *difference), copy.owner))
                else:
                    refused = copy.path
                copy.before = _snapshot(copy.value)
            copy.is_fresh = False
        for edit, owner in found:
            if edit.how == "rearrange":
                self._refollow(owner, edit.path)
        if refused is not None:
            self._unsent += found
            raise Error(
                f"you changed a copy of {edits.describe(refused)} from before an earlier call",
                "the worker's value is as it was; read it again to change it, or copy it first",
            )
        found, self._unsent = self._unsent + found, []
        self.forget_dropped()
        return found

    def put_back(self, unsent: list[tuple[Edit, Lease]]) -> None:
        self._unsent = unsent + self._unsent

    def forget_dropped(self) -> None:
        """Lets go of the unchanged copies that no one else holds, and of the proxies in them."""
        pending, self._copies = collections.deque(self._copies), []
        while pending:
            copy = pending.popleft()
            # Lists and dicts allow no weak references, so count: `copy` and the argument make two.
            if sys.getrefcount(copy.value) > 2 or _difference(copy) is not None:
                self._copies.append(copy)

    def _refollow(self, owner: Lease, path: tuple[Step, ...]) -> None:
        inside = [c for c in self._copies if c.owner is owner and c.path[: len(path)] == path]
        self._copies = [c for c in self._copies if all(c is not other for other in inside)]
        self.follow(inside[0].value, owner, path)
