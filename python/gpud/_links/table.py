"""Holds one side's links to one other process, and finds those whose objects have changed."""

from __future__ import annotations

import collections
import copy
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from gpud._adapters.layouts import Layout
from gpud._links import changes, kinds
from gpud._links.bundles import Bundle
from gpud._links.changes import Change
from gpud._links.digests import Digest, digest
from gpud._links.kinds import CONTAINERS, Way
from gpud._links.link import (
    HAS_GLOBALS,
    INERT,
    MISSING,
    MODEL,
    UNKNOWN,
    Link,
    Mark,
    attributes_of,
    changeable,
    children,
    items_of,
)
from gpud._pickling import anatomy
from gpud._remote import places
from gpud._remote.places import Spans

_BUNDLED = 128


class Difference(NamedTuple):
    """How an object differs from what its link has noted, with the state to note instead."""

    link: Link
    change: Change
    attributes: dict[Any, Any]
    items: Any
    content: object


def unbundle(link: Link) -> None:
    if link.bundle is not None:
        link.bundle.reset()


def _layout_as_base(link: Link) -> Layout | None:
    # The other side may have moved or trained a weight.
    layout = None if link.role & (MODEL | INERT) else places.layout_of(link.obj)
    return layout if layout and layout.is_gapless() else None


class Links:
    def __init__(self) -> None:
        self.by_number: dict[int, Link] = {}
        self.by_id: dict[int, Link] = {}
        #: By id, the links that an object has besides that one: one for each further copy of it.
        self._repeats: dict[int, list[Link]] = {}
        #: The links of the arrays that a view can be sent as a part of.
        self.spans: Spans[Link] = Spans(_layout_as_base)
        #: The links of arrays that are data, by number, with the newest last.
        self.arrays: dict[int, Link] = {}
        self._newest = 0
        #: In a worker: the numbers of those whose values the client has sent, and it has not taken.
        self.refused: set[int] = set()
        #: In a worker, by number: the tables of hooks for which a handle may exist.
        self._pinned: dict[int, object] = {}
        #: The links of functions with copied globals, by the id of those and by number.
        self._by_globals: dict[int, dict[int, Link]] = {}
        #: The links that `scan` looks at one by one, those that it has yet to sort, and the rest.
        self._single: dict[int, Link] = {}
        self._unsorted: dict[int, Link] = {}
        self._bundles: list[Bundle] = []

    def add(self, links: Iterable[Link]) -> None:
        for link in links:
            self.by_number[link.number] = self.by_id[id(link.obj)] = link
            if link.number > self._newest:
                self._newest = link.number
            if link.kind.array and not link.role & (MODEL | INERT):
                self.arrays[link.number] = link
            if link.kind.array:
                self.spans.add(link)
            elif link.role & HAS_GLOBALS and link.kind.way is Way.FUNCTION:
                self._by_globals.setdefault(id(link.obj.__globals__), {})[link.number] = link

    def function_of(self, variables: dict[str, Any]) -> Any:
        """A linked function that has these globals, or None."""
        return next((each.obj for each in self._by_globals.get(id(variables), {}).values()), None)

    def add_repeat(self, link: Link) -> None:
        self.by_number[link.number] = link
        self._repeats.setdefault(id(link.obj), []).append(link)

    @property
    def has_repeats(self) -> bool:
        return bool(self._repeats)

    def _forget_id(self, link: Link) -> None:
        if (repeats := self._repeats.get(key := id(link.obj))) is None:
            self.by_id.pop(key, None)
        elif link in repeats:
            repeats.remove(link)
        else:
            self.by_id[key] = repeats.pop()
        if repeats == []:
            del self._repeats[key]

    def drop(self, link: Link) -> None:
        if self.by_number.pop(link.number, None) is not None:
            self._forget_id(link)
            self.spans.discard(link)
            if link.lodging is not None:
                link.lodging.end(link)
            self.arrays.pop(link.number, None)
            self._pinned.pop(link.number, None)
            if link.role & HAS_GLOBALS and link.kind.way is Way.FUNCTION:
                del self._by_globals[key := id(link.obj.__globals__)][link.number]
                self._by_globals[key] or self._by_globals.pop(key)
            self.unwatch(link)
            # A bundle may hold the link for a while yet.
            link.obj = link.items = link.content = link.original = None
            link.attributes = {}

    def pin_tables(self, links: Iterable[Link]) -> None:
        """Keeps and watches tables of hooks while they have handles, which hold them only weakly.

        The client's copy lives on, and `handle.remove()` must still reach it.
        """
        for link in links:
            if type(link.obj) is collections.OrderedDict and weakref.getweakrefcount(link.obj):
                self._pinned[link.number] = link.obj
                self.watch([link])

    def relink(self, link: Link, obj: object) -> None:
        self._forget_id(link)
        link.obj, self.by_id[id(obj)] = obj, link
        unbundle(link)

    def watch(self, links: Iterable[Link]) -> None:
        """Has `scan` look at these from now on."""
        for link in links:
            if not link.role & INERT and not self.is_watched(link):
                self._unsorted[link.number] = link

    def unwatch(self, link: Link) -> None:
        self._single.pop(link.number, None)
        self._unsorted.pop(link.number, None)
        unbundle(link)
        link.bundle = None

    def is_watched(self, link: Link) -> bool:
        number = link.number
        return link.bundle is not None or number in self._single or number in self._unsorted

    def note_content(self, link: Link) -> None:
        """Notes what `Link.note_parts` does not. The object's parts must have their links."""
        if type(link.obj) in CONTAINERS or link.role & INERT:
            return
        way = link.kind.way
        link.is_closed = way is Way.CLOSED or (
            way is Way.OPEN and bool(self._hidden(link, self.by_id))
        )
        link.content = self.content_of(link)

    def note(self, difference: Difference) -> None:
        """Notes that the other side has been sent a difference, and its new parts' links."""
        self.note_as_sent(self.as_sent(difference))

    def as_sent(self, difference: Difference) -> Difference:
        """Call it once the new parts have their links, since the others make up the content."""
        link = difference.link
        if not (link.is_closed and link.kind.way is Way.OPEN):
            return difference
        then = copy.copy(link)
        then.attributes, then.items = difference.attributes, difference.items
        return difference._replace(content=self.content_of(then))

    def note_as_sent(self, difference: Difference) -> None:
        link = difference.link
        link.attributes, link.items = difference.attributes, difference.items
        link.content = difference.content
        unbundle(link)

    def _hidden(self, link: Link, linked: dict[int, Link]) -> list[Any]:
        """An instance's parts that did not travel as they are, and so have no links."""
        items = link.items.values() if type(link.items) is dict else link.items
        parts = changeable(
            [*link.attributes.values(), *(items if type(items) is not Mark and items else ())]
        )
        return [e for e in parts if id(e) not in linked and type(e) is not types.FunctionType]

    def content_of(self, link: Link, linked: dict[int, Link] | None = None) -> object:
        """A digest leaves out the parts that are `linked`, which by default are all with links."""
        if link.kind.array is None and not link.is_closed:
            return None
        if link.kind.array is not None and (stamp := link.kind.array.stamp(link.obj)) is not None:
            return stamp
        linked = self.by_id if linked is None else linked
        of_parts = link.kind.way is Way.OPEN and digest(self._hidden(link, linked), linked)
        if (found := of_parts or digest(link.obj, linked)) is not None:
            found.newest = self._newest
        return found

    def has_new_values(self, link: Link) -> bool:
        """Whether its content has changed since it was noted. It errs less than `compare` does."""
        before, now = link.content, self.content_of(link)
        if type(before) is Digest and now != before and before.newest != self._newest:
            # One of its parts may only have got a link since.
            older = {key: e for key, e in self.by_id.items() if e.number <= before.newest}
            if self.content_of(link, older) == before:
                return False
        if (array := link.kind.array) and array.are_alike(before, now):
            return False
        return self._has_new_content(link, now)

    def compare(self, link: Link, as_new: bool = False) -> Difference | None:
        """With `as_new`, the difference from nothing, which makes the other copy like this one."""
        obj, kind = link.obj, link.kind
        if link.role & INERT:
            return None
        if type(obj) in CONTAINERS and not as_new and changes.are_same(obj, link.items):
            return None
        attributes, items, content = attributes_of(link), items_of(link), self.content_of(link)
        has_content = content is not None and (as_new or self._has_new_content(link, content))
        if has_content and kind.array is None:
            change = Change(link.number, {}, None, [], obj)
        else:
            before = dict.fromkeys(link.attributes, UNKNOWN) if as_new else link.attributes
            assigned = changes.assignments(attributes, before)
            how, members = changes.of_items(kind.base, items, UNKNOWN if as_new else link.items)
            values = kind.array.values(obj) if has_content and kind.array else None
            if not assigned and how is None and values is None:
                return None
            move = None
            if kind.array and values is not None and not as_new:
                move = kind.array.move_between(link.content, content)
            change = Change(link.number, assigned, how, members, values, move)
        return Difference(link, change, attributes, items, content)

    def has_content(self, link: Link, content: Any) -> bool:
        """Whether the object is like this copy already."""
        if link.kind.array is not None:
            return link.kind.array.have_same_values(link.obj, content)
        return digest(content, self.by_id) == digest(link.obj, self.by_id) is not None

    def _has_new_content(self, link: Link, content: object) -> bool:
        if content == link.content:
            return False
        # A pickle that is never the same twice says nothing of the object.
        return type(content) is not Digest or content == self.content_of(link)

    def scan(self) -> list[Difference]:
        """The differences of the watched links."""
        if self._pinned:
            self._pinned = {n: e for n, e in self._pinned.items() if weakref.getweakrefcount(e)}
        if len(self._unsorted) >= _BUNDLED // 4:
            self._sort()
        found = []
        for bundle in self._bundles:
            if bundle.stamp is None or bundle.stamp != bundle.read():
                self._take_out_changed(bundle)
        if self._bundles and not all(bundle.links for bundle in self._bundles):
            self._bundles = [bundle for bundle in self._bundles if bundle.links]
        for link in (*self._single.values(), *self._unsorted.values()):
            if (difference := self.compare(link)) is not None:
                found.append(difference)
        return found

    def _sort(self) -> None:
        last = {bundle.array: bundle for bundle in self._bundles}
        for link in self._unsorted.values():
            array, is_open = link.kind.array, link.kind.way is Way.OPEN and not link.is_closed
            if not (array.is_small(link.obj) if array else is_open):
                self._single[link.number] = link
                continue
            if array not in last or len(last[array].links) >= _BUNDLED:
                last[array] = Bundle(array)
                self._bundles.append(last[array])
            link.bundle = last[array]
            link.bundle.links.append(link)
            link.bundle.reset()
        self._unsorted = {}

    def _take_out_changed(self, bundle: Bundle) -> None:
        """What has changed once is likely to change again, so it is looked at by itself."""
        for link in bundle.links if bundle.array else ():
            if link.bundle is bundle and not link.kind.array.is_small(link.obj):  # type: ignore[union-attr]
                link.bundle, self._single[link.number] = None, link
        bundle.sort()
        # Read first, so that a change which another thread makes meanwhile shows next time.
        stamp = bundle.read() if bundle.links else None
        for link in bundle.links:
            if self.compare(link) is not None:
                link.bundle, self._single[link.number], stamp = None, link, None
        bundle.stamp = stamp

    def completed(self, whole: list[Change]) -> list[Change]:
        """Whole states, with the removal of the attributes that this side has added."""
        found = []
        for change in whole:
            if (link := self.by_number.get(change.number)) is not None:
                own = attributes_of(link) if change.attributes else {}
                removals = {name: MISSING for name in own if name not in link.attributes}
                found.append(change._replace(attributes=removals | change.attributes))
        return found

    def apply(self, incoming: list[Change], replace: Callable[[Any, Any], bool]) -> list[str]:
        """Makes the other side's changes. Returns a sentence for each that could not be made.

        `replace` puts a new object in place of an old one wherever this table does not reach, and
        says whether it could.
        """
        failures, settled = [], []
        for change in incoming:
            if (link := self.by_number.get(change.number)) is None:
                continue
            unbundle(link)
            if change.content is not None or self.content_of(link) == link.content:
                settled.append(link)
            try:
                content = change.content
                if content is not None and not changes.apply_content(link, content, change.move):
                    self._replace(link, content, replace)
                changes.apply_parts(link, change)
            except Exception as error:
                failures.append(f"a {type(link.obj).__name__} cannot be changed in place: {error}")
            if link.kind.array or change.content is not None:
                link.note_parts()
        # Last, since arrays may share their memory.
        for link in settled:
            link.content = self.content_of(link)
        return failures

    def _replace(self, link: Link, new: object, elsewhere: Callable[[Any, Any], bool]) -> None:
        old = link.obj
        is_replaced = elsewhere(old, new)
        self.relink(link, new)
        for holder in self.by_number.values():
            if holder.kind.way in (Way.OPEN, Way.FUNCTION) and not holder.role & INERT:
                items: Any = {} if holder.kind.base is set else items_of(holder) or {}
                pairs = items.items() if type(items) is dict else enumerate(items)
                places = [each for key, value in pairs if value is old for each in (key, new)]
                names = {name: new for name, value in holder.attributes.items() if value is old}
                if places or names:
                    how = changes.ASSIGN if places else None
                    changes.apply_parts(holder, Change(holder.number, names, how, places, None))
                    unbundle(holder)
        if not is_replaced:
            raise TypeError("it has no way to take a new state")

    def reach(self, roots: Iterable[Any], more: dict[int, Link] | None = None) -> list[Link]:
        """The links, of this table and of `more`, that these objects lead to."""
        found, seen = [], set()
        pending = changeable(roots)
        for obj in pending:
            if id(obj) not in seen:
                seen.add(id(obj))
                link = self.by_id.get(id(obj)) or (more and more.get(id(obj)))
                if link and not link.role & INERT:
                    found.append(link)
                    pending += changeable(children(obj, link.kind))
                elif not link and type(obj) in CONTAINERS:
                    pending += changeable(children(obj, kinds.of(type(obj))))
        return found

    def follow_conversions(self, holders: Iterable[Link]) -> dict[int, Any]:
        """`model.cuda()` replaces a model's buffers. Each new one takes the old one's link.

        Returns the new ones, by the ids of the old.
        """
        found = {}
        for holder in holders:
            if type(holder.obj) in anatomy.MAPPINGS and type(holder.items) is dict:
                for key, old in holder.items.items():
                    link, new = self.by_id.get(id(old)), holder.obj.get(key, old)
                    array = link and id(new) not in self.by_id and link.kind.array
                    if link and array and array.is_conversion(old, new):
                        self.relink(link, new)
                        holder.items[key] = found[id(old)] = new
                        unbundle(holder)
        return found

    def lag(self, difference: Difference) -> tuple[int, list[Any], bool | list[str], bool]:
        """A link's number, and which parts differ: attributes by name, the items, the content."""
        number, attributes, how, items, content, _ = difference.change
        keys = items[::2] if how == changes.ASSIGN and type(difference.items) is dict else []
        named = keys if all(type(each) is str for each in keys) else []
        return number, list(attributes), named or how is not None, content is not None

    def set_lag(self, link: Link, names: list[Any], items: bool | list[str], content: bool) -> None:
        """After a restore: has those parts differ again."""
        link.attributes = link.attributes | dict.fromkeys(names, UNKNOWN)
        if isinstance(items, list):
            link.items = link.items | dict.fromkeys(items, UNKNOWN)
        elif items:
            link.items = UNKNOWN
        link.content = MISSING if content else link.content
