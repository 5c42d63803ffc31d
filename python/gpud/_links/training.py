"""Tells, in a worker, when a client's model has been trained, and so has become the learner's.

Until then, what a call does to a global model goes back as for any other object: its mode, its
device, its gradients. From then on only its plain attributes do, such as `training`, since the
weights would have to be copied after every step.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import Any

from gpud._links import kinds
from gpud._links.changes import ASSIGN, Change
from gpud._links.kinds import CONTAINERS, Way
from gpud._links.link import GLOBAL, MISSING, MODEL, OWN, TRAINED, UNKNOWN, Link
from gpud._links.table import Difference, Links
from gpud._pickling.anatomy import ATOMS

#: The least time between looks for training, for each array. A step of training takes longer, and
#: a look far less.
_SECONDS_PER_ARRAY = 2e-5


class Models:
    def __init__(self, links: Links, tell: Callable[[str, int], None]) -> None:
        self._links = links
        #: The links of models' parts, by number.
        self.parts: dict[int, Link] = {}
        #: For the arrays among them that are not known to be trained: the outline of each.
        self.outlines: dict[int, object] = {}
        self._due = 0.0
        #: The trained weights of whose gradients the client has not been told.
        self._without_gradients: dict[int, Link] = {}
        self._tell = tell

    def note(self, link: Link) -> None:
        """Notes a link that the two sides agree on just now."""
        if not link.role & MODEL:
            return
        self.parts[link.number] = link
        if link.kind.array is not None and not link.role & TRAINED:
            self.outlines[link.number] = link.kind.array.outline(link.obj)
            # A weight's old memory shows whether it has only been moved.
            link.original = link.kind.array.alias(link.obj) if link.role & GLOBAL else None
        elif link.kind.array is not None:
            self._await_gradient(link)
        is_wanted = type(link.obj) not in CONTAINERS or not link.role & TRAINED or _has_plain(link)
        if link.role & GLOBAL and link.kind.way is Way.OPEN and is_wanted:
            self._links.watch([link])

    def follow(self, links: Iterable[Link]) -> None:
        """Notes that a global leads to these."""
        for link in links:
            if link.role & MODEL and not link.role & GLOBAL:
                link.role |= GLOBAL
                # It may have been changed since it arrived as an argument.
                before = self.outlines.get(link.number)
                self.note(link)
                if link.kind.array is not None:
                    self.outlines[link.number] = before

    def agree(self, links: Iterable[Link]) -> None:
        """Notes that the two sides have been made alike."""
        for link in links:
            if link.role & TRAINED and link.kind.array is not None:
                self._without_gradients.pop(link.number, None)
                self._tell("fresh", link.number)
            link.role &= ~TRAINED
            self.note(link)

    def forget(self, numbers: Iterable[int]) -> None:
        for number in numbers if self.parts else ():
            self.parts.pop(number, None)
            self.outlines.pop(number, None)
            self._without_gradients.pop(number, None)

    def _await_gradient(self, link: Link) -> None:
        if kinds.is_model(link.obj):
            self._without_gradients[link.number] = link

    def clear_gradients(self, cleared: dict[int, str]) -> None:
        for number, how in cleared.items():
            if (link := self.parts.get(number)) and link.kind.array is not None:
                link.kind.array.clear_gradient(link.obj, how)
                self.note(link)

    def tell_of_gradients(self) -> None:
        for number, link in list(self._without_gradients.items()):
            if link.kind.array is not None and link.kind.array.has_gradient(link.obj):
                del self._without_gradients[number]
                self._tell("gradients", number)

    def touched(self) -> list[Link]:
        """The arrays of global models that look changed. Reading their values would be slow."""
        links = (self.parts[number] for number in self.outlines)
        return [each for each in links if each.role & GLOBAL and self._is_touched(each)]

    def _is_touched(self, link: Link) -> bool:
        assert link.kind.array is not None
        return link.kind.array.outline(link.obj) != self.outlines[link.number]

    def sift(
        self, differences: list[Difference], by_name: Callable[[], dict[str, set[int]]]
    ) -> tuple[list[Difference], list[str]]:
        """The differences that go back, and the globals that are now seen to be trained."""
        fresh = {e.link.number for e in differences if e.link.role & (MODEL | TRAINED) == MODEL}
        names = []
        if fresh:
            trained = {number for number, link in self.parts.items() if link.role & TRAINED}
            newly = {each.link.number for each in differences if _is_training(each)} & fresh
            for name, reached in by_name().items() if trained or newly else ():
                if reached & fresh and reached & (trained | newly):
                    names += [name] * bool(reached & newly)
                    self._mark_trained(reached)
        kept = (_switches(e, self._links) if e.link.role & TRAINED else e for e in differences)
        return [each for each in kept if each is not None], names

    def _mark_trained(self, numbers: set[int]) -> None:
        for link in filter(None, map(self.parts.get, numbers)):
            if link.kind.array is not None:
                self._await_gradient(link)
                self._tell("outdated", link.number)
            elif link.kind.adapter and link.kind.adapter.is_optimizer(link.obj):
                self._tell("optimizers", link.number)
            link.role |= TRAINED
            link.original = None
            self.outlines.pop(link.number, None)
            if link.kind.base is not None and not _has_plain(link):
                self._links.unwatch(link)

    def is_argument_newly_trained(self) -> bool:
        """Whether the learner has begun to train a model that was passed, and is no global."""
        if not self.outlines or (began := time.perf_counter()) < self._due:
            return False
        passed = [
            link for link in map(self.parts.__getitem__, self.outlines) if not link.role & GLOBAL
        ]
        found = [each for each in passed if _writes(each) > _writes_in(self.outlines[each.number])]
        for link in found:
            if not link.role & OWN:
                self._tell("outdated", link.number)
        for link in passed if found else ():
            del self.outlines[link.number]
        self._due = began + len(self.outlines) * _SECONDS_PER_ARRAY
        return bool(found)


def _writes(link: Link) -> int:
    assert link.kind.array is not None
    return link.kind.array.writes(link.obj)


def _writes_in(outline: object) -> int:
    return outline[0] if type(outline) is tuple else 0


def _is_training(difference: Difference) -> bool:
    return difference.change.content is not None and kinds.is_model(difference.link.obj)


def _is_plain(link: Link, name: object, value: object) -> bool:
    return type(value) in ATOMS or type(link.attributes.get(name, MISSING)) in ATOMS


def _is_clients_state(links: Links, old: object, new: object) -> bool:
    """Whether a tensor such as `model.hidden` has replaced the client's. Later ones stay here."""
    link = links.by_id.get(id(old))
    are_data = all(kinds.of(type(e)).array and not kinds.is_model(e) for e in (old, new))
    return link is not None and link.number > 0 and are_data


def _switches(difference: Difference, links: Links) -> Difference | None:
    link, change = difference.link, difference.change
    if type(link.obj) is list:
        return difference if all(type(each) in ATOMS for each in difference.items) else None
    # A reset here, as to None or 0, shows only if the client's copy has left that value too.
    found = {
        name: value
        for name, value in change.attributes.items()
        if type(value) is bool
        or (link.kind.array is None and value is not MISSING and _is_plain(link, name, value))
        or (link.kind.array is None and _is_clients_state(links, link.attributes.get(name), value))
    }
    filled = _filled(link, difference.items) if change.how is not None else {}
    if not (found or filled):
        return None
    flat = [each for pair in filled.items() for each in pair]
    change = Change(link.number, found, ASSIGN if filled else None, flat, None)
    items = link.items | filled if filled else link.items
    return Difference(link, change, link.attributes | found, items, link.content)


def _has_plain(link: Link) -> bool:
    """Whether it is a log, or a dict with a setting such as `lr` or with a buffer that is None."""
    if type(link.items) is dict:
        return any(type(each) in ATOMS or each is UNKNOWN for each in link.items.values())
    return type(link.obj) is list and all(type(each) in ATOMS for each in link.obj[:1])


def _filled(link: Link, items: Any) -> dict[Any, Any]:
    """The new values of those settings and buffers."""
    before = link.items if type(link.items) is dict else {}
    return {
        key: new
        for key, old in before.items()
        if (new := items.get(key, old)) is not old and (old is None or type(new) in ATOMS)
    }
