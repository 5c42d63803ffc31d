"""Notices when the worker changes its copy of something that the caller still has.

`trainer.fit(model)` trains a copy and leaves the caller's `model` as it was, so the user is warned.
"""

from __future__ import annotations

import contextlib
import inspect
import time
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from gpud._mirror.fingerprints import fingerprint, is_fixed
from gpud._system import origins

#: Checking more parts than this takes longer than a short call, so it is done only at intervals.
_FEW_PARTS = 50
_INTERVAL_SECONDS = 0.05


class _Watch:
    def __init__(self, name: str, get: Callable[[], object]) -> None:
        self.name, self.get = name, get
        self._before = fingerprint(get(), modes=False).parts
        # A model is one part, which lists its parameters.
        self.size = sum(len(each) if type(each) is list else 1 for each in self._before)

    def has_changed(self) -> bool:
        value = self.get()
        return value is not None and fingerprint(value, modes=False).parts != self._before


class SentCopies:
    def __init__(self) -> None:
        #: The ids of handles' values in this call. Writes to those are meant to be private.
        self.private: set[int] = set()
        self._arguments: list[_Watch] = []
        self._lasting: dict[str, _Watch] = {}
        self._looked = 0.0
        #: The globals that are handles' values, with the id of each.
        self._shared: dict[str, int] = {}

    def unchanged_globals(self) -> list[str]:
        """The globals that are still as the caller sent them."""
        main = origins.main()
        return [
            name
            for name, watch in self._lasting.items()
            if name in main and watch.get() is main[name] and not watch.has_changed()
        ]

    def shared_globals(self) -> list[str]:
        """The globals that are still the values of the caller's handles."""
        main = origins.main()
        return [name for name, own in self._shared.items() if id(main.get(name)) == own]

    def watch_global(self, name: str) -> None:
        self._lasting[name] = _Watch(name, lambda: origins.main().get(name))

    def watch_call(
        self,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        is_own: Callable[[object], bool],
    ) -> None:
        if not args and not kwargs and type(function) is types.MethodType:
            return
        for name, value in _inputs(function, args, kwargs):
            if not is_fixed(value) and id(value) not in self.private and not is_own(value):
                self._arguments.append(_Watch(name, lambda value=value: value))  # type: ignore[misc]

    def changed(self) -> list[str]:
        """After a call: the names of the copies that differ. Each is named once."""
        if self.private:
            main = list(origins.main().items())
            self._shared.update({name: id(v) for name, v in main if id(v) in self.private})
            self.private.clear()
        if not self._arguments and not self._lasting:
            return []
        names = []
        while self._arguments:
            watch = self._arguments.pop()
            if watch.has_changed():
                names.append(watch.name)
                continue
            # The learner may have kept the argument, such as a callback, and may change it later.
            with contextlib.suppress(TypeError):
                watch.get = weakref.ref(watch.get())
                self._lasting[watch.name] = watch
        is_cheap = sum(watch.size for watch in self._lasting.values()) <= _FEW_PARTS
        if self._lasting and (is_cheap or time.monotonic() - self._looked > _INTERVAL_SECONDS):
            names += [name for name, watch in self._lasting.items() if watch.has_changed()]
            self._lasting = {
                n: w for n, w in self._lasting.items() if n not in names and w.get() is not None
            }
            self._looked = time.monotonic()
        return names


def _inputs(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Iterator[tuple[str, object]]:
    if args:
        maker: Any = function
        code = getattr(maker.__init__ if isinstance(function, type) else function, "__code__", None)
        names = code.co_varnames[: code.co_argcount] if isinstance(code, types.CodeType) else ()
        names = names[not inspect.isfunction(function) :]
        for index, each in enumerate(args):
            yield names[index] if index < len(names) else f"args[{index}]", each
    yield from kwargs.items()
    if inspect.isfunction(function):
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):
                yield name, cell.cell_contents
