"""Waits for sockets and signals on one thread. asyncio would take 4 MiB more."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable
from typing import Any

import zmq


class Loop:
    def __init__(self) -> None:
        self.context: zmq.Context[Any] = zmq.Context()
        self._poller = zmq.Poller()
        self._readers: dict[object, Callable[[], object]] = {}
        self._on_signal: dict[int, Callable[[], object]] = {}
        self._periodic: tuple[float, Callable[[], object]] | None = None
        self._is_running = self._is_current = True
        self._signals, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(writer)
        self.watch(self._signals, self._hear_signals)

    def watch(self, source: Any, read: Callable[[], object]) -> None:
        """`source` is a ZeroMQ socket or a descriptor's number."""
        self._readers[source] = read
        self._poller.register(source, zmq.POLLIN)

    def forget(self, source: Any) -> None:
        if self._readers.pop(source, None) is not None:
            self._poller.unregister(source)
            self._is_current = False

    def on_signal(self, number: int, action: Callable[[], object]) -> None:
        self._on_signal[number] = action
        signal.signal(number, lambda *_: None)

    def every(self, seconds: float, action: Callable[[], object]) -> None:
        self._periodic = seconds, action

    def stop(self) -> None:
        self._is_running = False

    def run(self) -> None:
        due = 0.0
        while self._is_running:
            if self._periodic is not None and time.monotonic() >= due:
                due = time.monotonic() + self._periodic[0]
                self._periodic[1]()
                continue
            self._is_current = True
            for source, _ in self._poller.poll(self._periodic and int(self._periodic[0] * 1000)):
                # A descriptor that has been closed may already be another socket's.
                if self._is_current:
                    self._readers[source]()

    def _hear_signals(self) -> None:
        for number in os.read(self._signals, 64):
            self._on_signal[number]()
