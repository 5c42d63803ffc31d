"""Tracks the notebook's globals that one worker has been sent."""

from __future__ import annotations

import itertools
import operator
import traceback
from collections.abc import Callable, Container, Sequence
from typing import Any

from gpud._links.digests import Digest, digest
from gpud._links.link import MISSING, UNKNOWN
from gpud._links.messages import CHANGED, FIRST
from gpud._remote import weak_proxies
from gpud._remote.proxy import Method, Proxy
from gpud._system import origins

#: Given a name, its value and another call's: what it is to hold, or MISSING if the two conflict.
#: Set by `_mirror/rival_models.py`.
outcome: Callable[[str, object, object], object] = lambda *_: MISSING  # noqa: E731


class Globals:
    def __init__(self) -> None:
        #: By name: the value that was sent, MISSING if there was none, or UNKNOWN to send it again.
        self.agreed: dict[str, Any] = {}
        #: The values of names that the learner has made its own have no links. These stand in.
        self._digests: dict[str, Digest | None] = {}
        #: The names whose values an earlier connection sent, which may not have changed since.
        self._known: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self.agreed)

    def are_as_agreed(self) -> bool:
        """Whether each name has the very object that was sent, and none needs a digest."""
        if not self.agreed:
            return True
        now = map(origins.main().get, self.agreed, itertools.repeat(MISSING))
        return not self._digests and all(map(operator.is_, now, self.agreed.values()))

    def changed(self) -> list[str]:
        if not self.agreed:
            return []
        main = origins.main()
        for name, before in list(self._digests.items()):
            if main.get(name, MISSING) is self.agreed[name] and digest(main[name], {}) != before:
                self.agreed[name] = UNKNOWN
        return [name for name, value in self.agreed.items() if main.get(name, value) is not value]

    def take_deleted(self) -> list[str]:
        main = origins.main()
        names = [n for n, value in self.agreed.items() if value is not MISSING and n not in main]
        self.agreed.update(dict.fromkeys(names, MISSING))
        self._digests = {n: each for n, each in self._digests.items() if n not in names}
        return names

    def how_to_send(self, name: str, value: object) -> int | None:
        """None if the worker has this value."""
        if name not in self.agreed or name in self._known:
            return FIRST
        return None if self.agreed[name] is value else CHANGED

    def note(self, sent: dict[str, Any]) -> None:
        for name, value in sent.items():
            self._digests.pop(name, None)
            self._known.discard(name)
            self.agreed[name] = value
            # Holding a proxy would keep its learner alive, and sending one again costs nothing.
            if issubclass(type(value), Proxy | Method) and not weak_proxies.is_one(value):
                del self.agreed[name]

    def follow_report(
        self, own: Sequence[str], forgotten: Sequence[str], known: Sequence[str]
    ) -> None:
        for name in own:
            if self.agreed.get(name, UNKNOWN) is not UNKNOWN:
                self._digests[name] = digest(self.agreed[name], {})
        if forgotten:
            self.keep_only(self.agreed.keys() - forgotten)
        self._known.update(fresh := set(known) - self.agreed.keys())
        self.agreed.update(dict.fromkeys(fresh, UNKNOWN))

    def keep_only(self, names: Container[str]) -> None:
        self.agreed = {n: v for n, v in self.agreed.items() if n in names or v is MISSING}
        self._digests = {n: v for n, v in self._digests.items() if n in self.agreed}

    def send_again(self, names: Sequence[str]) -> None:
        self.agreed.update(
            {n: UNKNOWN for n in names if self.agreed.get(n, MISSING) is not MISSING}
        )

    def let_go(self) -> None:
        """A value that the user has deleted or replaced must not be kept alive from here."""
        main = origins.main()
        for name, value in self.agreed.items():
            if value is not MISSING and main.get(name, MISSING) is not value:
                self.agreed[name] = UNKNOWN

    def assign(self, values: dict[str, Any], pulled: Container[str], is_beside: bool) -> list[str]:
        """Binds what a call has assigned. Returns the names that were bound here meanwhile."""
        main, clashes = origins.main(), []
        for name, value in values.items():
            current = main.get(name, MISSING)
            if name in pulled or current is self.agreed.get(name, current):
                main[name] = value
                self.note({name: value})
            elif is_beside and (kept := outcome(name, current, value)) is not MISSING:
                main[name] = kept
            else:
                clashes.append(f"`{name}`")
        return clashes

    def rebind(self, old: object, new: object) -> bool:
        """Binds a new object in place of one that cannot change. False if `old` stays in use."""
        main = origins.main()
        for name in [name for name, value in main.items() if value is old]:
            main[name] = new
            if name in self.agreed:
                self.agreed[name] = new
        frames = (frame for frame, _ in traceback.walk_stack(None))
        callers = [e for e in frames if not e.f_code.co_filename.startswith(origins.PACKAGE)]
        return not any(value is old for each in callers for value in each.f_locals.values())
