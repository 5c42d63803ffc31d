"""Keeps the answers that a module's import gets over HTTP, so that a worker's need not ask again.

No method shows whether a request has an effect: a `GET` may send a message, or take a job. So while
one of the user's modules is being imported, Python's sockets note what is asked and answered.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import hashlib
import os
import sys
import tempfile
import threading
import traceback
import types
import weakref
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

from gpud._system import http_messages, import_hooks, sources

#: The most that is kept of one module's answers. A longer request gets no answer either.
_MOST_BYTES, _MOST_ANSWERS, LONGEST_REQUEST = 256 << 20, 10_000, 1 << 20
#: This much stays in memory, and goes to each worker with the module's code. The rest waits in a
#: temporary file until a worker asks for it.
_SMALL_BYTES = 256 << 10
_NOT_YET = ("BlockingIOError", "SSLWantReadError", "SSLWantWriteError")


class Answer(NamedTuple):
    key: bytes
    #: None if the worker must ask for it, by its `number`.
    data: bytes | None
    number: int
    #: The same for answers that differ only in their headers.
    checksum: bytes
    #: What came after the data: an error, True for the connection's end, or False if not known.
    ending: OSError | bool


def key_of(request: bytes) -> bytes | None:
    """None until the request is whole. It is a hash, since a request may hold a password."""
    essence = http_messages.essence(request)
    return None if essence is None else hashlib.sha256(essence).digest()


class _Exchange:
    def __init__(self, record: _Record) -> None:
        self.record, self.request, self.key = record, b"", b""
        #: Where each piece of the answer begins and ends in the record. None if it is not kept.
        self.pieces: list[tuple[int, int]] | None = []
        self.ending: OSError | bool = False
        self.checksum = hashlib.sha256()
        #: The answer's start, until its headers have ended.
        self._head: bytes | None = b""

    def add_to_request(self, data: memoryview) -> None:
        if len(self.request) + len(data) > LONGEST_REQUEST:
            self.pieces = None
            return
        self.request += data
        if key := key_of(self.request):
            is_sent_again = (
                http_messages.is_download(self.request) or self.request[:8] == b"CONNECT "
            )
            if is_sent_again or len(self.record.exchanges) >= _MOST_ANSWERS:
                self.pieces = None
            else:
                self.record.exchanges.append(self)
            self.request, self.key = b"", key

    def add_to_answer(self, data: bytes) -> None:
        if not self.key or self.pieces is None or len(self._head or b"") > _SMALL_BYTES:
            self.pieces = None
            return
        body, size = data, len(data)
        if self._head is not None:
            self._head += data
            head, end, body = self._head.partition(http_messages.END_OF_HEAD)
            if end:
                self._head, size = None, max(size, http_messages.length_of_body(head) or 0)
                self.checksum.update(head.partition(b"\r\n")[0])
        self.checksum.update(body)
        self.ending = not data
        if (start := self.record.write(data, size)) is None:
            self.record.free(self.pieces)
            self.pieces = None
        elif self.pieces and self.pieces[-1][1] == start:
            self.pieces[-1] = self.pieces[-1][0], start + len(data)
        else:
            self.pieces.append((start, start + len(data)))


class _Record:
    """What one import of a module has asked."""

    def __init__(self) -> None:
        self.exchanges: list[_Exchange] = []
        self.thread = threading.get_ident()
        #: For an import that began before gpud's, since only this shows when that has ended.
        self.spec: Any = None
        #: The first bytes, until there is a file. A forked child shares that, so nothing seeks.
        self._memory = bytearray()
        self._file: IO[bytes] | None = None
        self._size = 0

    def write(self, data: bytes, expected: int) -> int | None:
        """Gives the data's place, unless there is no room for all that is expected."""
        with _lock, contextlib.suppress(OSError):
            if (start := self._size) + expected > _MOST_BYTES:
                return None
            if self._file is None and start + len(data) <= _SMALL_BYTES:
                self._memory[start:] = data
            elif os.pwrite(self._opened(), data, start) < len(data):
                return None
            self._size += len(data)
            return start
        return None

    def _opened(self) -> int:
        if self._file is None:
            # Without a folder, `tempfile` would settle on one before the program has chosen it.
            folder = tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp"
            file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
            weakref.finalize(self, file.close).atexit = False
            if file.write(self._memory) != len(self._memory):
                raise OSError("the disk is full")
            self._file, self._memory = file, bytearray()
        return self._file.fileno()

    def free(self, pieces: list[tuple[int, int]]) -> None:
        """Gives back the room of an answer that is not kept, unless another comes after it."""
        with _lock, contextlib.suppress(OSError):
            if pieces and pieces[-1][1] == self._size:
                self._size = pieces[-1][0]
                if self._file is not None:
                    self._file.truncate(self._size)

    def read(self, pieces: list[tuple[int, int]]) -> bytes:
        with _lock:
            if (file := self._file) is None:
                return b"".join(self._memory[start:end] for start, end in pieces)
        return b"".join(os.pread(file.fileno(), end - start, start) for start, end in pieces)


_lock = threading.RLock()
#: By module, for its latest import.
_records: dict[str, _Record] = {}
#: Those of the imports in progress, with the innermost last.
_running: list[_Record] = []
#: By connection, its latest exchange.
_latest: weakref.WeakKeyDictionary[Any, _Exchange] = weakref.WeakKeyDictionary()


def of(module: str) -> list[Answer] | None:
    """In the order of the requests. None if gpud has not seen the import."""
    _end()
    if (record := _records.get(module)) is None:
        return None
    found, lost, room = [], set(), _SMALL_BYTES
    for number, each in enumerate(list(record.exchanges)):
        # A later answer to the same request must not take a lost one's turn.
        if each.pieces is None or each.key in lost:
            lost.add(each.key)
            continue
        size = sum(end - start for start, end in each.pieces)
        data, room = (record.read(each.pieces), room - size) if size <= room else (None, room)
        found.append(Answer(each.key, data, number, each.checksum.digest(), each.ending))
    return found


def data_of(module: str, number: int, checksum: bytes) -> bytes | None:
    """None if the module has been reloaded since."""
    record = _records.get(module, _Record())
    for each in record.exchanges[number : number + 1]:
        if each.pieces is not None and each.checksum.digest() == checksum:
            return record.read(each.pieces)
    return None


def _sending(call: Any, connection: Any, data: Any, *rest: Any, **named: Any) -> Any:
    count = call(connection, data, *rest, **named)
    _end()
    if (running := _running[:]) and memoryview(data).nbytes:
        with memoryview(data) as view, view.cast("B") as flat, flat[:count] as sent:
            exchange = _latest.get(connection)
            if exchange is None or exchange.key or exchange.pieces is None:
                _latest.pop(connection, None)
                if not http_messages.REQUEST.match(sent):
                    return count
                # Any other thread may be working for the latest import.
                own = [each for each in running if each.thread == threading.get_ident()]
                exchange = _latest[connection] = _Exchange((own or running)[-1])
            exchange.add_to_request(sent)
    return count


def _receiving(at: int, call: Any, connection: Any, *given: Any, **named: Any) -> Any:
    """A method that is given a buffer has it at `at`, and returns a count."""
    if (exchange := _latest.get(connection)) is None:
        return call(connection, *given, **named)
    try:
        found = call(connection, *given, **named)
    except OSError as error:
        if type(error).__name__ not in _NOT_YET and exchange.ending is False:
            # The error itself would keep its frames alive.
            exchange.ending = type(error)(*error.args)
        raise
    if type(found) is bytes:
        exchange.add_to_answer(found)
    else:
        with memoryview(named["buffer"] if "buffer" in named else given[at]) as view:
            exchange.add_to_answer(view.cast("B")[:found].tobytes())
    return found


#: By module and class, the methods that all others go through.
_TAPS: dict[tuple[str, str], dict[str, Callable[..., Any]]] = {
    ("socket", "socket"): {
        **dict.fromkeys(("send", "sendall"), _sending),
        **dict.fromkeys(("recv", "recv_into"), functools.partial(_receiving, 0)),
    },
    ("ssl", "SSLSocket"): {"send": _sending, "read": functools.partial(_receiving, 1)},
    ("ssl", "SSLObject"): {"write": _sending, "read": functools.partial(_receiving, 1)},
}
#: By class and name: the tap that stands there, and what the class had, if anything.
_standing: dict[tuple[type, str], tuple[Any, Any]] = {}


def _tapped(tap: Callable[..., Any], call: Any) -> Any:
    def method(connection: Any, /, *given: Any, **named: Any) -> Any:
        return tap(call, connection, *given, **named)

    return method


def _put_up(module: str, name: str) -> None:
    with _lock:
        cls: Any = getattr(sys.modules[module], name, None)
        for method, tap in _TAPS[module, name].items() if _running and type(cls) is type else ():
            if (cls, method) not in _standing and hasattr(cls, method):
                _standing[cls, method] = _tapped(tap, getattr(cls, method)), vars(cls).get(method)
                setattr(cls, method, _standing[cls, method][0])


def _take_down() -> None:
    _latest.clear()
    while _standing:
        (cls, method), (tapped, before) = _standing.popitem()
        if vars(cls).get(method) is tapped:
            delattr(cls, method) if before is None else setattr(cls, method, before)


@contextlib.contextmanager
def recording(module: types.ModuleType) -> Iterator[None]:
    """Runs around the import of one of the user's modules."""
    name, record = module.__name__, _Record()
    earlier = _records.get(name)
    if sys.modules.get(name) is module:
        _records[name] = record
    try:
        _begin(record)
        yield
    except BaseException:
        # After a reload that fails, a worker still runs the earlier code.
        _records.pop(name, None)
        if earlier is not None:
            _records[name] = earlier
        raise
    finally:
        _end(record)


def record_importers() -> None:
    """Covers the modules that are importing gpud, where they can have asked nothing so far."""
    for frame, _ in reversed(list(traceback.walk_stack(sys._getframe()))):
        name, spec = str(frame.f_globals.get("__name__")), frame.f_globals.get("__spec__")
        is_running = frame.f_code.co_name == "<module>" and getattr(spec, "_initializing", False)
        if is_running and sources.is_users(name, sys.modules.get(name)):
            done = (e for e in dis.get_instructions(frame.f_code) if e.offset < frame.f_lasti)
            if not any("CALL" in each.opname and "INTRINSIC" not in each.opname for each in done):
                _records[name] = record = _Record()
                record.spec = spec
                _begin(record)


def _begin(record: _Record) -> None:
    with _lock:
        _running.append(record)
    for place in _TAPS:
        import_hooks.when_imported(place[0], functools.partial(_put_up, *place), place)


def _end(record: _Record | None = None) -> None:
    """Ends this recording, and any whose import is found to be over."""
    with _lock:
        others = (each for each in _running if each is not record)
        _running[:] = [each for each in others if getattr(each.spec, "_initializing", True)]
        if not _running:
            _take_down()


def _forget() -> None:
    """A forked child must not write to its parent's files."""
    global _lock
    _lock = threading.RLock()
    _running.clear()
    _take_down()


os.register_at_fork(after_in_child=_forget)
