"""Pickles a call, with the changes that the worker must apply first. It sends nothing."""

from __future__ import annotations

import functools
import types
from collections.abc import Iterator
from typing import Any

from gpud._mirror import notebook
from gpud._mirror.context import Context
from gpud._mirror.fingerprints import is_fixed
from gpud._mirror.namespace import PendingDefinitions
from gpud._pickling import diagnosis
from gpud._pickling.pickling import Pickler, pack_plain
from gpud._remote.objects import Objects
from gpud._system import origins
from gpud._system.errors import Error, TransferError, warn
from gpud._wire.payload import Payload

_UNSENDABLE = "create it inside the worker instead, or leave it out of what is sent"
#: The operations that are taken to draw no random numbers.
_READS = ("root", "attribute", "fetch", "share")


def label_of(model: object) -> str:
    if hasattr(type(model), "_gpud_plain_"):
        model = vars(model)["__wrapped__"]
    model = model.func if isinstance(model, functools.partial) else model
    is_named = isinstance(model, type | types.FunctionType | types.MethodType)
    return str(getattr(model, "__name__", "")) if is_named else type(model).__name__


class Request:
    def __init__(
        self, context: Context, destination: object, title: str, follows: bool, *message: Any
    ) -> None:
        self._context, self._destination = context, destination
        self._title, self._message = title, message
        self._edits = context.copies.take_edits()
        self._patches = context.patches.news(notebook.cell())
        self._members = context.namespace.changed_members()
        try:
            definitions = self._pack_call()
        except BaseException:
            self.abandon()
            raise
        self._set_preludes(context.news(title, follows, message[0] not in _READS), definitions)

    def rebuild(self) -> None:
        """Pickles the call again for a restored worker, which has lost its unused globals."""
        self._set_preludes(self._news, self._pack_call())

    def _pack_call(self) -> list[Payload]:
        """Pickles the call, and returns the definitions that must be sent before it."""
        self._pending = PendingDefinitions(self._context.namespace)
        #: The objects that stay here and that the worker gets proxies for, by id.
        self.lent: dict[int, object] = {}
        self._handles: list[object] = []
        definitions, message = self._definitions(self._title), self._message
        self._pending.next_message()
        self.payload = pack_plain(message) or self._pack(message, lambda: _named(message[1:]))
        return definitions

    def _set_preludes(self, news: list[dict[str, Any]], definitions: list[Payload]) -> None:
        self._news, sent = news, self._pending.globals
        if sent and (names := [name for name in sent if not is_fixed(sent[name].value)]):
            news = [*news, {"watch": names}]
        #: The messages to send before the call, in the order in which the worker must load them.
        self.preludes = [*map(_pack_news, news), *definitions]

    def arrived(self, was_loaded: bool) -> None:
        self._context.delivered()
        self._pending.commit(was_loaded)

    def abandon(self) -> None:
        """Puts back the changes of a request that no worker has begun, for the next call."""
        self._context.copies.put_back(self._edits)
        self._context.namespace.put_back(self._members)
        if self._patches:
            self._context.patches.forget()

    def _definitions(self, title: str) -> list[Payload]:
        """Pickles each change apart, so that one that cannot be sent does not block later calls."""
        namespace, packed = self._context.namespace, []
        changed = namespace.changed_globals()
        if not (changed or self._patches or self._members or self._edits):
            return []
        parts: list[tuple[str, dict[str, Any]]] = [
            *((p.name, {"patch": p._replace(function=None)}) for p in self._patches),
            *((p.name, {"patch": p}) for p in self._members),
            *((name, {"globals": {name: value}}) for name, value in changed.items()),
        ]
        for name, part in parts:
            try:
                packed.append(self._pack(part, lambda: [(name, origins.main().get(name))]))  # noqa: B023
            except Error as error:
                namespace.stop_following(name)
                warn(f"your change to `{name}` does not reach {title}: {error}")
            else:
                if "globals" in part:
                    self._pending.add(name, changed[name])
        if self._edits:
            edits = [edit for edit, _ in self._edits]
            try:
                packed.append(
                    self._pack({"edits": edits}, lambda: [("your change", edits[0].what)])
                )
            except TransferError:
                self._edits = []
                raise
        return packed

    def _pack(self, value: object, parts: Any) -> Payload:
        pickler = diagnosis.pickle_or_explain(value, self._pickler, parts, _UNSENDABLE)
        diagnosis.warn_of_large_captures(pickler, lambda part: self._pickler().pickle(part))
        self._handles += pickler.handles
        return pickler.parts.pack()

    def _pickler(self) -> Pickler:
        pickler = Pickler()
        pickler.destination, pickler.keep_devices = self._destination, True
        pickler.define, pickler.lend = self._pending.define, functools.partial(_lend, self.lent)
        return pickler


def _pack_news(news: dict[str, Any]) -> Payload:
    return Pickler().pickle(news).pack()


def _lend(lent: dict[int, object], value: object) -> Any:
    lent[id(value)] = value
    return Objects([]).reference(value)


def _named(arguments: tuple[Any, ...]) -> Iterator[tuple[str, object]]:
    for each in arguments:
        if type(each) is tuple:
            yield from ((f"args[{index}]", value) for index, value in enumerate(each))
        elif type(each) is dict:
            yield from ((str(name), value) for name, value in each.items())
        else:
            yield label_of(each), each
