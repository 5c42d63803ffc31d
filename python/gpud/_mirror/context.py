"""Gathers the caller's state that one worker needs, and sends each part only when it changes."""

from __future__ import annotations

import hashlib
import itertools
import pickle
import threading
import warnings
from typing import Any

from gpud._links.client_side import ClientSide, Sharing
from gpud._links.outgoing import PROCESS
from gpud._mirror import notebook, randomness, settings
from gpud._mirror.aliases import Aliases
from gpud._mirror.environment import Environment, portable_filters
from gpud._mirror.imports import Imports
from gpud._mirror.modules import Modules
from gpud._pickling.pickling import dumps
from gpud._system.errors import TransferError

Seeds = dict[str, int]

#: Held by the one call that is drawing from this process's generators.
_turn = threading.RLock()
_overlaps = itertools.count(1)
#: The ids of the contexts whose calls are under way, and of the one that began last.
_calling: set[int] = set()
_latest_call = 0
#: The name of the thread that shows output between calls. It draws no random numbers.
OUTPUT_THREAD = "gpud-output"


def derive_seeds() -> Seeds:
    """Seeds for a call that runs beside others. Drawing them makes a seeded program repeatable."""
    return {name: generator.draw() for name, generator in randomness.generators().items()}


def _overlap_seeds() -> Seeds:
    """Seeds that leave the generators as they are, since another call is drawing from them."""
    overlap, seeds = next(_overlaps), {}
    for name, generator in randomness.generators().items():
        digest = hashlib.blake2b(pickle.dumps((generator.get(), overlap)), digest_size=7).digest()
        seeds[name] = int.from_bytes(digest, "little")
    return seeds


def _has_other_threads() -> bool:
    return sum(thread.name != OUTPUT_THREAD for thread in threading.enumerate()) > 1


def _pack_settings(module: str, changed: dict[str, Any], title: str) -> bytes:
    """Pickles them apart, so that a worker can keep them until it imports the library."""
    try:
        return dumps(changed)
    except Exception as error:
        if len(changed) > 1:
            for name, value in changed.items():
                _pack_settings(module, {name: value}, title)
        raise TransferError(
            f"the setting {', '.join(changed)} of {module} cannot be sent to {title}: {error}",
            "put it back as it was, and set it in the function that you send",
        ) from error


class Context:
    def __init__(self, seeds: Seeds | None = None, sharing: Sharing = Sharing.LASTING) -> None:
        """With `seeds`, the worker has a random stream of its own."""
        self.environment = Environment()
        self.side = ClientSide(sharing)
        self.patches = Modules(Aliases(self.side))
        self.copies = self.side.copies
        self.stream = randomness.Stream()
        self._imports = Imports()
        self._seeds, self._is_private = seeds, seeds is not None
        self._follows: bool | None = False
        #: Whether a call is under way that draws from the caller's generators.
        self._has_lent_generators = False
        self._settings: dict[str, dict[str, Any]] = {}
        self._filters: list[Any] | None = None
        self._cell: object = None
        self._thread: int | None = None
        #: Changes that have been gathered and have not reached the worker.
        self._unsent: list[dict[str, Any]] = [{"home": PROCESS, "sharing": sharing.name}]

    def __del__(self, calling: set[int] = _calling) -> None:
        # A task that was cancelled never ends its call.
        calling.discard(id(self))

    def reserve_generators(self) -> bool:
        """Whether the next call draws from the caller's generators, which it must then release."""
        global _latest_call
        # The thread of a call that begins while no other is under way.
        self._thread = None if _calling else threading.get_ident()
        _calling.add(id(self))
        _latest_call = id(self)
        if (sharing := self.side.sharing) is not Sharing.LASTING:
            self.patches.is_beside = sharing is not Sharing.ONCE or self._thread is None
        return not self._is_private and _turn.acquire(blocking=False)

    def release_generators(self, follows: bool) -> None:
        _calling.discard(id(self))
        if follows:
            try:
                self._has_lent_generators = False
                self.stream.rejoin()
            finally:
                _turn.release()

    def begin_callback(self, states: dict[str, Any]) -> None:
        """Takes the generators back from a call, while it waits for an object that is here."""
        for name, state in states.items():
            self.stream.adopt(name, state)
        self.stream.rejoin()

    def end_callback(self) -> dict[str, Any]:
        """The "states" and "seeds" with which the call goes on."""
        return self._lend_generators(may_draw=True) if self._has_lent_generators else {}

    def news(self, title: str, follows: bool, may_draw: bool) -> list[dict[str, Any]]:
        """What the worker must apply before it can load a call. Kept until `delivered`."""
        # First, since it may raise.
        changed_settings = self._changed_settings(title)
        news = self.environment.changes()
        if news:
            self.environment.sent(news)
        if changes := self.patches.changes():
            news["modules"] = changes
        if modules := self._imports.news():
            news["imports"] = modules
        if plugins := self._imports.plugins():
            news["plugins"] = plugins
        if (cell := notebook.cell()) is not self._cell:
            news["cell"] = self._cell = cell
        if warnings.filters != self._filters:
            self._filters = list(warnings.filters)
            news["filters"] = portable_filters(self._filters)
        if changed_settings:
            news["settings"] = changed_settings
        self._add_randomness(news, follows, may_draw)
        if news:
            self._unsent.append(news)
        return self._unsent

    def delivered(self) -> None:
        self._unsent = []

    def mark(self) -> Any:
        """Notes what the worker has been told."""
        return self.patches.mark(), self.side.members.mark()

    def rewind(self, mark: Any) -> None:
        """For a worker that is back at that mark: the next call sends what it has forgotten."""
        self.patches.rewind(mark[0])
        self.side.members.rewind(mark[1])
        self.environment.forget()
        self.stream.marks.clear()
        self._imports, self._settings = Imports(), {}
        self._follows = self._filters = self._cell = None
        self._unsent = [{"home": PROCESS, "sharing": self.side.sharing.name}]

    def _changed_settings(self, title: str) -> dict[str, bytes]:
        found, read = {}, {}
        for module, library in settings.libraries().items():
            if (now := library.settings()) is not (before := self._settings.get(module)):
                read[module] = now
                if changed := settings.difference(now, before or {}):
                    found[module] = _pack_settings(module, changed, title)
        self._settings |= read
        return found

    def take_settings(self, changes: dict[str, Any]) -> None:
        """Makes here what a call has set, unless it is a task of a sweep or one of several."""
        thread = threading.current_thread()
        is_alone = thread.ident == self._thread and _latest_call == id(self)
        is_own = is_alone or thread is threading.main_thread()
        if is_own and self.side.sharing is not Sharing.NONE:
            self.environment.take(changes)
            for module, changed in changes.get("settings", {}).items():
                if module in self._settings:
                    settings.apply(module, changed)
                    self._settings[module] = self._settings[module] | changed

    def _add_randomness(self, news: dict[str, Any], follows: bool, may_draw: bool) -> None:
        # Drop an interrupted call's states. Resending them would rewind the worker's generators.
        if self._unsent and [each.pop("states") for each in self._unsent if "states" in each]:
            self.stream.marks.clear()
        if follows != self._follows:
            news["follows"] = self._follows = follows
        if follows:
            news |= self._lend_generators(may_draw)
        elif not self._is_private:
            news["seeds"] = _overlap_seeds()
            self.stream.marks.clear()
        elif self._seeds is not None:
            news["seeds"], self._seeds = self._seeds, None

    def _lend_generators(self, may_draw: bool) -> dict[str, Any]:
        self._has_lent_generators = True
        news: dict[str, Any] = {}
        if states := self.stream.news():
            news["states"] = states
        if may_draw and _has_other_threads() and (seeds := self.stream.divert()):
            news["seeds"] = seeds
        return news
