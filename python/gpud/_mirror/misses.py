"""Computes a cached function's result, or gets the one that the other process has."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from gpud._adapters.protocols import loading
from gpud._mirror import (
    cached,
    checksums,
    holders,
    own_modules,
    packed_edits,
    randomness,
    results,
    variables,
)
from gpud._mirror.cached import Again, Cache, Key, Lacking
from gpud._mirror.packed_edits import Packed, Unsent
from gpud._mirror.variables import ABSENT, Edit, Path
from gpud._pickling import caches
from gpud._system.errors import Conflict, Error, TransferError, warn

#: In a worker: gives the client that is calling, if one is.
find_caller: Callable[[], Any] = lambda: None  # noqa: E731
#: The caches whose functions are running, each with its thread.
_running: set[tuple[int, int]] = set()


class _Fork:
    """A data loader's process asks the client that was calling when it was forked."""

    is_child = False
    caller: Any = None

    def begin(self) -> None:
        self.caller = self.caller if self.is_child else find_caller()

    def end(self) -> None:
        self.caller = self.caller if self.is_child else None

    def enter(self) -> None:
        self.is_child = self.caller is not None


_fork = _Fork()


def _on_miss(cache: Cache, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
    run, births = (id(cache), threading.get_ident()), cache.births
    if run in _running and not cache.lacking:
        # These frames would count towards the limit on recursion.
        cache.stand_between(False)
        return cache.compute(*given, **named)
    if births is not None:
        births.forget_evicted()
    key = cached.key_of(given, named) if cache.lacking or cache.theirs else None
    lacking = cache.lacking.get(key) if key else None
    if key and lacking and lacking.again and (result := _theirs(key, lacking)) is not ABSENT:
        cache.lacking.pop(key, None)
        return result if births is None else _born(cache, given, named, result, Again.ALIKE)
    expected = cache.theirs.get(checksums.name_of(key)) if cache.theirs else None
    cache.in_vain = 0 if expected else cache.in_vain + 1
    marks = _marks()
    _running.add(run)
    try:
        result = cache.compute(*given, **named)
    except OSError:
        # Its file may have gone since.
        if not (key and expected) or (result := _from_caller(cache, key)) is ABSENT:
            raise
        expected = None
    finally:
        _running.discard(run)
        if cache.is_comparing():
            cache.stand_between()
    again = Again.ALIKE if marks == _marks() else Again.ANOTHER
    if key and expected and checksums.differ(expected, checksums.of(result)):
        result = _in_place_of_another(cache, key)
    if key and cache.theirs:
        cache.theirs.pop(checksums.name_of(key), None)
    # In the client, a learner's changes come after the birth, so that other workers get them too.
    if key and lacking and cached.is_in_worker():
        result = _like_theirs(cache, key, result)
    if births is not None:
        _born(cache, given, named, result, again)
    return _like_theirs(cache, key, result) if key else result


def _from_caller(cache: Cache, key: Key) -> Any:
    """The client's result with its changes, or ABSENT if it cannot be had."""
    token = cache.entries.token if cache.home[0] == "__main__" else None
    with contextlib.suppress(TransferError):
        if (result := _theirs(key, Lacking(*cache.home), token)) is not ABSENT:
            cache.lacking.pop(key, None)
        return result
    return ABSENT


def _in_place_of_another(cache: Cache, key: Key) -> Any:
    """For a function that has given another result here than in the process that called first."""
    if (result := _from_caller(cache, key)) is not ABSENT:
        return result
    name = _name(key, Lacking(*cache.home))
    other = "the caller" if cached.is_in_worker() else "a worker"
    raise Conflict(
        f"{name} gives another result here than the one that {other} has cached",
        f"have one process return its result to the other, or call "
        f"`{variables.name_of(*cache.home)}.cache_clear()` to compute it anew",
    )


def _marks() -> list[object]:
    return [each.mark() for each in randomness.generators().values()]


def _born(cache: Cache, given: Any, named: Any, result: Any, again: Again) -> Any:
    is_table = cache.function.cache_info().currsize >= results.FEW
    if not results.any_can_change([result]):
        # A hot table runs at full speed from here on.
        if is_table and not (cache.lacking or cache.is_comparing()):
            cache.stand_between(False)
    elif cached.has_stranger(key := cached.key_of(given, named)):
        # No one else can ask for it if only this worker has the object, such as its data set.
        own = cached.local_objects(key, given, named) if cached.is_in_worker() else ()
        cache.births.add(result, Again.ALIKE, is_watched=all(map(_is_linked, own)))
    elif is_table or not results.is_sent_at_once(cache.function, key, result):
        cache.births.add(result, again, key=key)
    return result


def _is_linked(obj: object) -> bool:
    return (caller := find_caller()) is not None and id(obj) in caller.side.links.by_id


def _theirs(key: Key, lacking: Lacking, token: Any = None) -> Any:
    """The client's result, or ABSENT if this process may compute one.

    `token` names a function that was sent whole.
    """
    path, name = (*lacking.path, (key,)), _name(key, lacking)
    if cached.has_stranger(key):
        raise Conflict(
            f"a result of {name} has been changed in another process, and gpud cannot tell "
            "whether it was the one for this object",
            "keep the value in the object, as with `@functools.cached_property`",
        )
    if not cached.is_in_worker():
        return ABSENT
    packed, caller = None, find_caller() or _fork.caller
    # The client may have gone.
    with contextlib.suppress(Error):
        packed = caller and caller.call("ask", _pack, lacking.module, path, token)
    if packed is None:
        raise TransferError(
            f"the result of {name} is in the caller, which is not calling",
            f"call `{name}` in an ordinary call first",
        )
    outer, loading.receiver = loading.receiver, caller
    try:
        found = packed_edits.load(lacking.module, packed).value if packed else ABSENT
    finally:
        loading.receiver = outer
    if type(found) is not Unsent:
        return found
    if lacking.again is Again.UNCHANGED:
        found._refuse()
    return ABSENT


def _pack(module: str, path: Path, token: Any = None) -> Packed | tuple[()]:
    """In the client. Nothing if it has no such result by now."""
    if token is not None:
        result = variables.look_up(caches.by_token.get(token), path[-1:])
    else:
        own = own_modules.known.get(module)
        result = variables.look_up(own.module, path) if own else ABSENT
    if result is ABSENT:
        return ()
    pickler, edit = packed_edits.make_pickler({}), Edit(path, "set")
    pickler.keep_devices = True
    try:
        return packed_edits.pack(edit, b"".join(pickler.pickle(result).stream))
    except Exception as error:
        return packed_edits.pack(packed_edits.unsent(module, edit, error))


def _like_theirs(cache: Cache, key: Key, result: Any) -> Any:
    """Makes to a new result the changes that the other process has made to its own."""
    if (lacking := cache.lacking.pop(key, None)) is None:
        return result
    holder = types.ModuleType(lacking.module)
    vars(holder)["result"] = result
    for edit in lacking.edits.values():
        variables.apply(holder, edit._replace(path=("result", *edit.path)))
    if lacking.again and not cached.is_in_worker() and holders.holds_model(result):
        warn(
            f"a learner has made the model {_name(key, lacking)}, which is its own, and this is "
            "another; read it from the learner, as with gpud.apply and gpud.fetch"
        )
    return vars(holder)["result"]


def _name(key: Key, lacking: Lacking) -> str:
    return variables.name_of(lacking.module, lacking.path) + cached.text_of(key)


def save() -> list[tuple[Any, ...]]:
    """For a snapshot: the edits that tell a worker again what it lacks, each after its module."""
    found: list[tuple[Any, ...]] = []
    for key, lacking in cached.all_lacking():
        path = *lacking.path, (key,)
        found.append((lacking.module, path, "lack", int(lacking.again)))
        found += [(lacking.module, (*path, *at), *rest) for at, *rest in lacking.edits.values()]
    for cache in cached.all_caches():
        if cache.theirs and cache.home[0] != "__main__":
            found.append((*cache.home, "sums", pickle.dumps(cache.theirs)))
    return found


def restore(saved: list[tuple[Any, ...]]) -> None:
    for module, *edit in saved:
        if module in sys.modules:
            variables.apply(sys.modules[module], Edit(*edit))


cached.on_miss = _on_miss
os.register_at_fork(before=_fork.begin, after_in_parent=_fork.end, after_in_child=_fork.enter)
