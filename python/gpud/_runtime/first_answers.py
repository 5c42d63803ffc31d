"""Answers a repeated run's HTTP requests as the caller's import was answered, and sends none.

All of the module's code runs, so whatever it does with an answer, such as keeping a cookie or
configuring a library, it does here too. Its connections are real, and serve the later calls.
"""

from __future__ import annotations

import collections
import contextlib
import io
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

from gpud._mirror import first_answers
from gpud._mirror.first_answers import Answer
from gpud._runtime import asking
from gpud._runtime.second_run import Run, Stopped, frames
from gpud._system import http_messages
from gpud._system.errors import Error

#: These read an answer without first waiting for the socket, to which nothing will come.
_CLIENTS = ("http.client", "httpcore")
_TRANSPORTS = ("asyncio.selector_events", "asyncio.sslproto")


class Unanswered(Exception):
    """The caller has no answer to a request. It says how to name that."""


class _Answers:
    """Those of one module."""

    def __init__(self, module: str, answers: list[Answer] | None) -> None:
        self.module, self.was_seen = module, answers is not None
        self.by_key = collections.defaultdict[bytes, list[Answer]](list)
        for each in answers or ():
            self.by_key[each.key].append(each)
        #: By key, the name of each request that has been made.
        self.asked = collections.defaultdict[bytes, list[str]](list)
        #: By number, the data that has been given.
        self.used: dict[int, bytes] = {}
        #: How many connections have been tried and have carried no request.
        self.in_vain = 0
        self.lock = threading.Lock()

    def next(self, run: Run, key: bytes, name: str) -> tuple[bytes, OSError | bool]:
        with self.lock:
            if (turn := len(self.asked[key])) >= len(self.by_key[key]):
                raise Unanswered(name)
            self.asked[key].append(name)
            answer = self.by_key[key][turn]
            data = self._fetch(run, answer, name) if answer.data is None else answer.data
            self.used[answer.number] = data
            return data, answer.ending

    def _fetch(self, run: Run, answer: Answer, name: str) -> bytes:
        data, question = None, (first_answers.data_of, self.module, answer.number, answer.checksum)
        untraced = run.tracing.following(False) if run.tracing else contextlib.nullcontext()
        with contextlib.suppress(Error), untraced:  # the client may have gone
            data = asking.ask_in_an_import(*question) if asking.caller else None
        if data is None:
            raise Unanswered(f"{name}, whose answer the client is not there to give")
        return bytes(data)

    def check_turns(self) -> None:
        """Where it has asked less often than the caller, it may have had another turn's answer."""
        for key, names in self.asked.items():
            answers = self.by_key[key]
            if 0 < len(names) < len(answers) and len({each.checksum for each in answers}) > 1:
                raise Stopped(f"{names[0]}, which has had several answers")

    def check_reach(self) -> None:
        """It may have caught the error of a connection, and gone on without an answer."""
        if self.in_vain > 0 and len(self.used) < sum(map(len, self.by_key.values())):
            raise Stopped("a request to a server that it cannot reach now")


class _Exchange:
    def __init__(self, answers: _Answers, name: str) -> None:
        self.answers, self.name, self.request = answers, name, b""
        #: None until the request is whole.
        self.answer: io.BytesIO | None = None
        self.ending: OSError | bool = False

    def is_over(self) -> bool:
        if self.answer is None or self.answer.tell() < len(data := self.answer.getvalue()):
            return False
        return bool(self.ending) or http_messages.is_whole(self.request, data)


#: By the file of each module that is running.
_answers: dict[str | None, _Answers] = {}
#: By module: what its latest run here was given, with the data only of what it used.
of_last_run: dict[str, list[Answer] | None] = {}
#: By connection, its latest exchange, if that was not sent.
_latest: weakref.WeakKeyDictionary[Any, _Exchange] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def given(module: str, file: str, answers: list[Answer] | None) -> Iterator[None]:
    """Runs around a module's run, so that the threads which that waits for have them too."""
    _answers[file] = own = _Answers(module, answers)
    try:
        yield
        of_last_run[module] = answers and [e._replace(data=own.used.get(e.number)) for e in answers]
    finally:
        _answers.pop(file, None)
        for connection, exchange in list(_latest.items()):
            if exchange.answers is own:
                del _latest[connection]


def check(file: str) -> None:
    """Call it when a module's run has ended."""
    if (own := _answers.get(file)) is None:
        return
    own.check_turns()
    own.check_reach()
    for connection, exchange in list(_latest.items()):
        # A later read would wait for a server that has not been asked.
        is_open = not hasattr(connection, "fileno") or connection.fileno() >= 0
        if exchange.answers is own and is_open and not exchange.is_over():
            raise Stopped(f"{exchange.name}, whose answer it leaves unread")


def were_missed(run: Run) -> bool:
    """Whether the caller had imported the running module before gpud."""
    return run.module in _answers and not _answers[run.module].was_seen


def count_in_vain(run: Run, change: int) -> None:
    """One more when a connection is tried, and one fewer when it carries its first request."""
    if own := _answers.get(run.module):
        with own.lock:
            own.in_vain += change


def is_asking(connection: Any) -> bool:
    return connection in _latest and _latest[connection].answer is None


def begin(run: Run, connection: Any, name: str) -> None:
    """Keeps the request that comes next from being sent."""
    is_blocking = hasattr(connection, "gettimeout") and connection.gettimeout() != 0
    modules = (str(each.f_globals.get("__name__")) for each in frames())
    is_read_directly = is_blocking and any(each.startswith(_CLIENTS) for each in modules)
    if run.module not in _answers or not (is_read_directly or transport_in_use()):
        raise Unanswered(name)
    _latest[connection] = _Exchange(_answers[run.module], name)


def transport_in_use() -> Any:
    """The one of asyncio's that is being written to. An encrypted one writes to another."""
    writing = (each for each in frames() if each.f_code.co_name in ("write", "writelines"))
    found = [each for each in writing if each.f_globals.get("__name__") in _TRANSPORTS]
    return found[-1].f_locals["self"] if found else None


def _deliver(transport: Any, answer: bytes, is_whole: bool) -> None:
    """Does what the loop would once the socket had the answer."""
    import asyncio

    if isinstance(protocol := transport.get_protocol(), asyncio.BufferedProtocol):
        asyncio.protocols._feed_data_to_buffered_proto(protocol, answer)  # type: ignore[attr-defined]
    else:
        protocol.data_received(answer)
    if not is_whole:
        protocol.eof_received()
        transport.abort()


def add_to_request(run: Run, connection: Any, data: Any) -> None:
    exchange = _latest[connection]
    if len(exchange.request) + memoryview(data).nbytes > first_answers.LONGEST_REQUEST:
        raise Unanswered(exchange.name)
    exchange.request += bytes(data)
    if key := first_answers.key_of(exchange.request):
        answer, exchange.ending = exchange.answers.next(run, key, exchange.name)
        exchange.answer = io.BytesIO(answer)
        if transport := transport_in_use():
            is_whole = http_messages.is_whole(exchange.request, answer)
            if not answer or not (is_whole or exchange.ending is True):
                raise Unanswered(exchange.name)
            forget(connection)
            loop = sys.modules["asyncio"].get_running_loop()
            loop.call_soon(_deliver, transport, answer, is_whole)


def forget(connection: Any) -> None:
    """What is read there next comes from the server."""
    _latest.pop(connection, None)


def read(connection: Any, size: int) -> bytes | None:
    """None if the connection is to be read."""
    # A loop also reads while a request is being written.
    if (exchange := _latest.get(connection)) is None or connection.gettimeout() == 0:
        return None
    data = exchange.answer.read(size) if exchange.answer else b""
    if data or not size or exchange.ending is True:
        return data
    raise exchange.ending or Unanswered(exchange.name)
