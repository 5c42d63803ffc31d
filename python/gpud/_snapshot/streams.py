"""Saves CUDA streams and events. Their work is done by then, so they are restored as new ones."""

from __future__ import annotations

import contextlib
import time
from typing import Any

import torch

from gpud._adapters import Recipe, same
from gpud._adapters.protocols import Pickler
from gpud._snapshot import storages
from gpud._system import grant

_cuda: Any = torch.cuda
_torch: Any = torch
#: torch 2.3 has `torch.cuda.Event`, but no `torch.Event`.
EVENTS = (_cuda.Event, getattr(torch, "Event", _cuda.Event))


def reduce(obj: Any, pickler: Pickler) -> Any:
    if isinstance(obj, EVENTS):
        is_recorded = obj.device is not None and obj.device.type == "cuda"
        when = _when(obj, pickler) if is_recorded else None
        return _event, (str(obj.device) if is_recorded else None, when)
    if obj.device.type != "cuda":
        return NotImplemented
    # Several objects may stand for one stream, whose order of work they rely on.
    key = "stream", obj.device, obj.stream_id
    if key not in pickler.scratch:
        own = _cuda.Stream(
            stream_id=obj.stream_id, device_index=obj.device_index, device_type=obj.device_type
        )
        priority = None if own == _cuda.default_stream(obj.device) else 0
        with contextlib.suppress(RuntimeError):
            priority = priority if priority is None else own.priority
        pickler.scratch[key] = Recipe(_stream, (str(obj.device), priority))
    return same, (pickler.scratch[key],)


def _when(event: Any, pickler: Pickler) -> float | None:
    """When the event happened, in milliseconds of the host's clock. None if it was not timed."""
    if isinstance(event, _Event) and event.happened is not None:
        return event.happened
    key = "now", event.device, isinstance(event, _cuda.Event)
    if key not in pickler.scratch:
        torch.cuda.synchronize(event.device)
        now = (_cuda.Event if key[2] else _torch.Event)(enable_timing=True)
        now.record(_cuda.current_stream(event.device))
        now.synchronize()
        pickler.scratch[key] = now, _clock()
    now, clock = pickler.scratch[key]
    try:
        return float(clock - event.elapsed_time(now))
    except (RuntimeError, ValueError):
        return None


def _clock() -> float:
    return time.time() * 1000


def _stream(place: str, priority: int | None) -> Any:
    if not grant.gpus():
        return _Idle(_stream, place, priority)
    device = storages.device_for(place)
    return _cuda.default_stream(device) if priority is None else _cuda.Stream(device, priority)


def _event(place: str | None, when: float | None) -> Any:
    if not grant.gpus():
        return _IdleEvent(place, when)
    # torch does not say whether an event that has not been recorded is for timing.
    event = _Event(enable_timing=True)
    if place is not None:
        event.record(_cuda.default_stream(storages.device_for(place)))
        event.synchronize()
        event.happened, event.recorded = when, _clock()
    return event


class _Event(_cuda.Event):  # type: ignore[misc]
    """A restored event. Until it is recorded again, it keeps its time from before parking."""

    happened: float | None = None
    recorded = 0.0

    def record(self, stream: Any = None) -> None:
        self.happened = None
        super().record(stream)

    def elapsed_time(self, end_event: Any) -> float:
        if self.happened is None:
            return float(super().elapsed_time(end_event))
        if getattr(end_event, "happened", None) is not None:
            return float(end_event.happened - self.happened)
        return float(super().elapsed_time(end_event) + self.recorded - self.happened)


class _Idle:
    """A stream of a learner that is now on `cpu`, where nothing is ever left to wait for."""

    def __init__(self, make: Any, *arguments: Any) -> None:
        #: For when the learner has a GPU again.
        self.recipe = make, arguments

    def __reduce__(self) -> Any:
        return self.recipe

    def query(self) -> bool:
        return True

    def synchronize(self, *_: object) -> None:
        """Work on `cpu` is done when its call returns."""

    wait = wait_event = wait_stream = synchronize

    def record_event(self, event: _IdleEvent | None = None) -> _IdleEvent:
        event = event or _IdleEvent(None, None)
        event.record()
        return event


class _IdleEvent(_Idle):
    def __init__(self, place: str | None, when: float | None) -> None:
        super().__init__(_event, place, when)

    def record(self, stream: object = None) -> None:
        self.recipe = _event, (self.recipe[1][0] or "cuda:0", _clock())

    def elapsed_time(self, end_event: _IdleEvent) -> float:
        return float(end_event.recipe[1][1] - self.recipe[1][1])
