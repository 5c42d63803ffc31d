"""Pickles a call, with the changes that the worker must apply first. It sends nothing."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Iterator
from pickle import dumps
from typing import Any

from gpud._client.handle import Handle
from gpud._links import absent, addresses
from gpud._links.client_side import Sharing, turn
from gpud._links.direct import Direct
from gpud._links.link import changeable
from gpud._links.outgoing import Outgoing
from gpud._mirror import entries, notebook
from gpud._mirror.context import Context
from gpud._mirror.patches import Patch
from gpud._pickling import diagnosis, functions
from gpud._pickling.pickling import Pickler, pack_plain
from gpud._remote import twins, weak_proxies
from gpud._remote.objects import Objects
from gpud._remote.protocols import READS, is_factory
from gpud._system import origins
from gpud._system.errors import TransferError, without_hint
from gpud._wire import payload
from gpud._wire.payload import Payload
from gpud._wire.tray import Tray

_UNSENDABLE = "create it inside the worker instead, or leave it out of what is sent"


def label_of(model: object) -> str:
    if hasattr(type(model), "_gpud_plain_"):
        model = vars(model)["__wrapped__"]
    model = model.func if isinstance(model, functools.partial) else model
    is_named = isinstance(model, type | types.FunctionType | types.MethodType)
    return str(getattr(model, "__name__", "")) if is_named else type(model).__name__


class Request:
    def __init__(
        self,
        context: Context,
        destination: object,
        title: str,
        follows: bool,
        *message: Any,
        get_tray: Callable[[], Tray | None] | None = None,
    ) -> None:
        """Only a call that is waited for may use a tray, since the next fills it again."""
        self._get_tray = get_tray
        self._context, self._destination = context, destination
        self._title, self._message = title, message
        self._edits = context.copies.take_edits()
        self._patches = context.patches.news(notebook.cell())
        self._members = context.side.members.take_changes()
        try:
            ahead = self._pack_call()
            self._news = context.news(title, follows, message[0] not in READS)
        except BaseException:
            self.abandon()
            raise
        #: The messages to send before the call, in the order in which the worker must load them.
        self.preludes = [*map(_pack_news, self._news), *ahead]

    def rebuild(self) -> None:
        """Pickles the call again for a restored worker, which has lost its unused globals."""
        self._context.side.discard_sent()
        self._context.patches.aliases.passed.put_back()
        ahead = self._pack_call()
        self.preludes = [*map(_pack_news, self._news), *ahead]

    def _pack_call(self) -> list[Payload]:
        """Pickles the call, and returns the changes that must be sent before it."""
        #: The objects that stay here and that the worker gets proxies for, by id.
        self._lent: set[int] = set()
        #: Each of those, once for every proxy of it.
        self.loans: list[object] = []
        self._handles: list[object] = []
        #: The tray that has the call's arrays.
        self.tray: Tray | None = None
        side, message = self._context.side, self._message
        side.overtaken = set()
        has_changes = self._patches or self._members or self._edits or not side.is_as_told()
        ahead = self._pack_ahead(self._outgoing()) if has_changes else []
        arguments = _arguments(message)
        objects = changeable(arguments)
        plain = None if side.pulled[0] or objects else pack_plain(message)
        if plain and side.links.by_id and addresses.are_in(plain, side.links.by_id):
            plain = None
        copied, passed = None, self._context.patches.aliases.passed
        if message[0] == "create" and not is_factory(message[1]):
            copied, *arguments = arguments
        elif objects:
            for each in passed.among(objects):
                ahead.append(self._outgoing().join(each.value, each.paths, each.finding))
            for value, placing in self._context.patches.aliases.results.among(objects):
                placed = {"placed": placing}
                ahead.append(self._outgoing().ahead(placed, [value], self._pickle_call))
        for each in passed.newly_named():
            ahead.append(self._outgoing().ahead(each.placing(), [each.value], self._pickle_call))
        self.payload = (
            plain
            or self._pack_direct(arguments)
            or self._outgoing().call(message, arguments, copied, self._pickle_call)
        )
        side.expect_writes(is_sure=False)
        return ahead

    def _pack_direct(self, arguments: list[Any]) -> bytes | None:
        side, message = self._context.side, self._message
        if message[0] != "method" or side.sharing is not Sharing.LASTING or side.pulled[0]:
            return None
        direct = Direct(side, _reduce_handle)
        if packed := self._get_tray and direct.pack(message, arguments, self._get_tray):
            self.tray = direct.tray
        return packed

    def _outgoing(self) -> Outgoing:
        context = self._context
        return Outgoing(context.side, self._pickler, self._lent, context.patches.aliases.stand_in)

    def pack_global(self, name: str) -> tuple[Payload, list[object]]:
        """The answer to a running call that asks for a global, and the objects that it lends."""
        pickle, lent = functools.partial(self._pickle, tuple), len(self.loans)
        with turn:
            packed = self._outgoing().asked_for(name, pickle)
        return packed or Pickler().pickle(None).pack(), self.loans[lent:]

    def handle_ids(self) -> set[str]:
        return {each.id for each in self._handles if isinstance(each, Handle)}

    def abandon(self) -> None:
        """Puts back the changes of a request that no worker has begun, for the next call."""
        self._context.side.discard_sent()
        self._context.patches.aliases.passed.put_back()
        self._context.copies.put_back(self._edits)
        for cls, name, _ in self._members:
            self._context.side.members.put_back(cls, name)
        if self._patches:
            self._context.patches.forget()

    def _pack_ahead(self, outgoing: Outgoing) -> list[Payload]:
        """Pickles each change apart, so that one that cannot be sent does not block later calls."""
        packed = outgoing.changes(functools.partial(self._pickle, self._named_globals))
        patches = [each._replace(function=None) for each in self._patches]
        for cls, name, value in self._members:
            sent = weak_proxies.as_sent(cls, name, value, self._context.side)
            patches.append(Patch("assign", cls, name, sent))
        for patch in patches:
            pickle = functools.partial(self._pickle, lambda: [(patch.name, patch.value)])  # noqa: B023
            try:
                packed.append(outgoing.ahead({"patch": patch}, [patch.value], pickle))
            except TransferError as error:
                why = without_hint(error)
                stand_in = patch.with_value(absent.for_unsendable(patch.value, why, patch.name))
                packed.append(outgoing.ahead({"patch": stand_in}, [], pickle))
        for number in sorted({edit.round for edit, _ in self._edits}):
            edits = [edit for edit, _ in self._edits if edit.round == number]
            pickle = functools.partial(self._pickle, lambda: [("your change", edits[0].what)])  # noqa: B023
            try:
                packed.append(outgoing.ahead({"edits": edits}, [e.what for e in edits], pickle))
            except TransferError:
                self._edits = []
                raise
        return packed

    def _named_globals(self) -> list[tuple[str, object]]:
        side, main = self._context.side, origins.main()
        return [(name, main[name]) for name in side.pushed or side.globals.changed()]

    def _pickle_call(self, value: object, make_pickler: Callable[[], Pickler]) -> Pickler:
        return self._pickle(lambda: _named(self._message[1:]), value, make_pickler)

    def _pickle(self, parts: Any, value: object, make_pickler: Callable[[], Pickler]) -> Pickler:
        pickler = diagnosis.pickle_or_explain(value, make_pickler, parts, _UNSENDABLE)
        diagnosis.warn_of_large_captures(pickler, lambda part: self._pickler().pickle(part))
        self._handles += pickler.handles
        self._context.patches.copied.add(functions.with_copies(pickler).values())
        return pickler

    def _pickler(self) -> Pickler:
        pickler = Pickler()
        pickler.destination, pickler.keep_devices = self._destination, True
        pickler.imported = self._context.patches.copied.imported
        pickler.lend = functools.partial(_lend, self._lent, self.loans)
        if self._context.side.sharing is not Sharing.NONE:
            pickler.twin, pickler.share_cache = twins.reduce, entries.reduce
        return pickler


def _arguments(message: tuple[Any, ...]) -> list[Any]:
    """A call's function and arguments. The dict of its keywords is no object of the user's."""
    _, *found = message
    return [*found[:-1], *found[-1].values()] if found and type(found[-1]) is dict else found


def _reduce_handle(obj: object) -> tuple[Any, ...] | None:
    return obj._plain_reduce() if type(obj) is Handle else None


def _pack_news(news: dict[str, Any]) -> Payload:
    if news.keys() == {"states"}:
        # They are of built-in types, and come with every call of a program that draws.
        return payload.pack([dumps(news, 5)], [])
    return Pickler().pickle(news).pack()


def _lend(lent: set[int], loans: list[object], value: object) -> Any:
    lent.add(id(value))
    loans.append(value)
    return Objects([]).reference(value)


def _named(arguments: tuple[Any, ...]) -> Iterator[tuple[str, object]]:
    for each in arguments:
        if type(each) is tuple:
            yield from ((f"args[{index}]", value) for index, value in enumerate(each))
        elif type(each) is dict:
            yield from ((str(name), value) for name, value in each.items())
        else:
            yield label_of(each), each
