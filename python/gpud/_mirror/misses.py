"""Computes a cached function's result, unless another process has: the first result stands.

A process takes the first one if that is plain. Otherwise it computes its own, and compares the
whole of it. If the two differ, a worker takes the client's, and what cannot be had raises.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from gpud._adapters.protocols import loading
from gpud._mirror import (
    cached,
    key_names,
    ledger,
    own_modules,
    packed_edits,
    randomness,
    results,
    variables,
)
from gpud._mirror.cached import FEW, Again, Cache, Key, Lacking
from gpud._mirror.ledger import Fact
from gpud._mirror.packed_edits import Packed, Unsent
from gpud._mirror.variables import ABSENT, Edit, Path
from gpud._pickling import caches
from gpud._system.errors import Conflict, Error, TransferError

#: In a worker: gives the client that is calling, if one is.
find_caller: Callable[[], Any] = lambda: None  # noqa: E731
#: By cache and thread, how many calls of its function are under way.
_running: dict[tuple[int, int], int] = {}
#: A function that calls itself more deeply is recursive. A loader may call itself for a base model.
_MOST_NESTED = 4
#: How much more of the limit on recursion a call takes while gpud stands between, at most.
_OWN_FRAMES = 10
_last_caller: Callable[[], Any] = lambda: None  # noqa: E731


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


def _caller() -> Any:
    """Results are also named just after a call, while its client still waits."""
    global _last_caller
    if (caller := find_caller() or _fork.caller) is not None:
        _last_caller = weakref.ref(caller)
    return _last_caller()


def _on_miss(cache: Cache, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
    run, book = (id(cache), threading.get_ident()), ledger.of(cache)
    _caller()
    depth = _running.get(run, 0)
    is_hot = depth >= _MOST_NESTED or cache.function.cache_info().currsize >= FEW
    if is_hot and book.take_flags():
        return cache.function(*given, **named)
    if depth >= _MOST_NESTED and not (cache.lacking or book.theirs):
        # A recursive function runs at full speed, and at its own depth.
        cache.stand_between(False)
        return cache.compute(*given, **named)
    _running[run] = depth + 1
    try:
        with _room_for_own_frames() if depth else contextlib.nullcontext():
            return _result(cache, given, named)
    finally:
        _running.update({run: depth}) if depth else _running.pop(run)


@contextlib.contextmanager
def _room_for_own_frames() -> Iterator[None]:
    with cached.lock:
        sys.setrecursionlimit(sys.getrecursionlimit() + _OWN_FRAMES)
    try:
        yield
    finally:
        with cached.lock, contextlib.suppress(RecursionError):
            sys.setrecursionlimit(sys.getrecursionlimit() - _OWN_FRAMES)


def _result(cache: Cache, given: tuple[Any, ...], named: dict[str, Any]) -> Any:
    births, book = cache.births, ledger.of(cache)
    if births is not None:
        births.forget_evicted()
    own_key = caches.key_for(cache.function, given, named)
    has_proxy = not cached.is_in_worker() and key_names.proxies.introduce((*given, *named.values()))
    name = _name_of_key(cache, own_key, given, named)
    fact = None if name is None else book.fact(name)
    if fact and fact.value and not (ledger.is_flag(*fact.value) or cache.lacking or book.evicts):
        book.note_taken(own_key, name)
        return fact.value[0]
    key = cached.key_of(given, named) if cache.lacking else None
    lacking = cache.lacking.get(key) if key else None
    again, edits = Again.ALIKE, list[Edit]()
    if key and lacking and lacking.again and (result := _theirs(key, lacking)) is not ABSENT:
        cache.lacking.pop(key, None)
    elif fact is not None:
        result, is_taken = _as_the_first(cache, name, fact, given, named)
        lacking = cache.lacking.pop(key, None) if key else None
        edits = [] if is_taken else list(lacking.edits.values()) if lacking else fact.edits()
    else:
        marks = _marks()
        result = cache.compute(*given, **named)
        again = Again.ALIKE if marks == _marks() else Again.ANOTHER
        lacking = cache.lacking.pop(key, None) if key else None
        edits = list(lacking.edits.values()) if lacking else []
    if name is not None:
        book.note_birth(own_key, name, result)
    # In the client, a learner's changes come after the birth, so that other workers get them too.
    if cached.is_in_worker():
        result, edits = _changed(result, edits), []
    if not ledger.any_can_change([result]):
        # A hot table runs at full speed from here on.
        is_hot = cache.function.cache_info().currsize >= FEW
        if is_hot and not (cache.lacking or book.theirs or has_proxy):
            cache.stand_between(False)
    elif births is not None:
        cache.stand_between()
        if name is None:
            # No one else can ask for it if only this worker has the object, such as its data set.
            births.add(result, Again.ALIKE, is_watched=False)
        else:
            _watch(cache, cached.key_of(given, named), result, again)
    return _changed(result, edits)


def _name_of_key(cache: Cache, key: Any, given: Any, named: Any) -> Any:
    """None if no other process can have such a key."""
    try:
        return key_names.of(key)
    except key_names.Unasked:
        if ledger.of(cache).theirs:
            raise _not_calling(_call(cache, given, named)) from None
    except (key_names.Nameless, RecursionError):
        pass
    return None


def _as_the_first(cache: Cache, name: Any, fact: Fact, given: Any, named: Any) -> tuple[Any, bool]:
    """The result that another process has got, and whether it has the changes made since."""
    if fact.value and not (ledger.is_flag(*fact.value) and len(ledger.of(cache).theirs) <= FEW):
        return fact.value[0], True
    failure = None
    if fact.value or fact.checksum:
        try:
            with _without_drawing():
                result = cache.compute(*given, **named)
        except OSError as error:  # its file may have gone since
            failure = error
        else:
            if fact.value or fact.agrees(ledger.fact_of(result)):
                return fact.value[0] if fact.value else result, False
            del result
    if fact.value:
        return fact.value[0], True
    call = _call(cache, given, named)
    if cached.is_in_worker():
        token = cache.entries.token if cache.home[0] == "__main__" else None
        with contextlib.suppress(TransferError):
            result = _ask(call, cache.home[0], _pack_named, *cache.home, token, ledger.dumps(name))
            if result is not ABSENT and type(result) is not Unsent:
                return result, True
    raise _differs(call, is_changed=fact.checksum is None) from failure


def _differs(call: str, is_changed: bool) -> Conflict:
    how = "has been changed there" if is_changed else "comes out differently here"
    function = call.partition("(")[0]
    return Conflict(
        f"another process has cached {call}, which {how}, and gpud cannot get that one",
        f"run `{function}.cache_clear()` and then `{call}` in your own process, whose result "
        "workers take; to give each learner its own, keep it in the learner and not in a cache",
    )


def _call(cache: Cache, given: Any, named: Any) -> str:
    return _title(*cache.home) + cached.text_of(cached.key_of(given, named))


def _title(module: str, path: Path) -> str:
    return variables.name_of(module, path).removeprefix("__main__.").replace(".__func__", "")


@contextlib.contextmanager
def _without_drawing() -> Iterator[None]:
    """Local code would find the result in the cache, and draw no numbers."""
    before = [(each, each.mark(), each.get()) for each in randomness.generators().values()]
    try:
        yield
    finally:
        for generator, mark, state in before:
            if generator.mark() != mark:
                generator.set(state)


def _marks() -> list[object]:
    return [each.mark() for each in randomness.generators().values()]


def _watch(cache: Cache, key: Key, result: Any, again: Again) -> None:
    if cached.has_stranger(key):
        cache.births.add(result, Again.ALIKE)
    elif cache.function.cache_info().currsize >= FEW or not results.is_sent_at_once(
        cache.function, key, result
    ):
        cache.births.add(result, again)


def _theirs(key: Key, lacking: Lacking) -> Any:
    """The client's result, or ABSENT if this process may compute one."""
    call = _name(key, lacking)
    found = ABSENT
    if cached.is_in_worker():
        found = _ask(call, lacking.module, _pack, lacking.module, (*lacking.path, (key,)))
    elif lacking.again is Again.UNCHANGED:
        raise _differs(call, is_changed=True)
    if isinstance(found, Unsent) and lacking.again is Again.UNCHANGED:
        found._refuse()
    return ABSENT if type(found) is Unsent else found


def _ask(call: str, module: str, pack: Callable[..., Any], *arguments: Any) -> Any:
    """In a worker: the result that `pack` finds in the client."""
    packed, caller = None, find_caller() or _fork.caller
    # The client may have gone.
    with contextlib.suppress(Error):
        packed = caller and caller.call("ask", pack, *arguments)
    if packed is None:
        raise _not_calling(call)
    outer, loading.receiver = loading.receiver, caller
    try:
        return packed_edits.load(module, packed).value if packed else ABSENT
    finally:
        loading.receiver = outer


def _not_calling(call: str) -> TransferError:
    return TransferError(
        f"the result of {call} may be in the caller, which is not calling",
        f"call `{call}` in an ordinary call first",
    )


def _pack(module: str, path: Path) -> Packed | tuple[()]:
    """In the client. Nothing if it has no such result by now."""
    own = own_modules.known.get(module)
    return _packed(module, path, variables.look_up(own.module, path) if own else ABSENT)


def _pack_named(module: str, path: Path, token: Any, name: bytes) -> Packed | tuple[()]:
    """The same by the name of its key. `token` names a function that was sent whole."""
    function = caches.by_token.get(token) or variables.look_up(sys.modules.get(module), path)
    if not cached.is_followed(function):
        return ()
    (book := ledger.of(cached.of(function))).scan()
    return _packed(module, path, book.result(pickle.loads(name)))


def _packed(module: str, path: Path, result: object) -> Packed | tuple[()]:
    if result is ABSENT:
        return ()
    pickler, edit = packed_edits.make_pickler({}), Edit(path, "set")
    pickler.keep_devices = True
    try:
        return packed_edits.pack(edit, b"".join(pickler.pickle(result).stream))
    except Exception as error:
        return packed_edits.pack(packed_edits.unsent(module, edit, error))


def _changed(result: Any, edits: list[Edit]) -> Any:
    """Makes to a new result the changes that another process has made to its own."""
    if not edits:
        return result
    holder = types.ModuleType("")
    vars(holder)["result"] = result
    for edit in edits:
        variables.apply(holder, edit._replace(path=("result", *edit.path)))
    return vars(holder)["result"]


def _name(key: Key, lacking: Lacking) -> str:
    return _title(lacking.module, lacking.path) + cached.text_of(key)


def save() -> list[tuple[Any, ...]]:
    """For a snapshot: the edits that tell a worker again what it lacks, each after its module.

    A function that was sent whole has its token there.
    """
    found: list[tuple[Any, ...]] = []
    for key, lacking in cached.all_lacking():
        path = *lacking.path, (key,)
        found.append((lacking.module, path, "lack", int(lacking.again)))
        found += [(lacking.module, (*path, *at), *rest) for at, *rest in lacking.edits.values()]
    for cache in cached.all_caches():
        if cache.ledger is not None and cache.home[0]:
            news = cache.ledger.news(None, cache.ledger.scan(), with_entries=False)
            token = cache.entries and cache.entries.token
            place = (token, cache.home[1]) if cache.home[0] == "__main__" else cache.home
            found += [(*place, "sums", news)] if news else []
    return found


def restore(saved: list[tuple[Any, ...]]) -> None:
    for module, *edit in saved:
        if (function := caches.by_token.get(module)) is not None:
            cached.of(function).note_theirs("__main__", edit[0], pickle.loads(edit[2]))
        elif module in sys.modules:
            variables.apply(sys.modules[module], Edit(*edit))


cached.on_miss, key_names.find_caller = _on_miss, _caller
os.register_at_fork(before=_fork.begin, after_in_parent=_fork.end, after_in_child=_fork.enter)
