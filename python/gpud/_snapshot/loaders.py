"""Carries the random state of a `DataLoader`'s persistent processes over a parking.

Each process has generators and a copy of the data set. New ones get the same generators, but only
the learner's own copy of the data set, so a process whose copy differs cannot be replaced.
"""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import queue
import select
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from gpud._mirror import randomness
from gpud._runtime import cleanup
from gpud._snapshot.digests import digest
from gpud._system.errors import DaemonError

_data: Any = torch.utils.data
_PATIENCE_SECONDS, _POLL_SECONDS = 60, 0.1
#: A process's seed, and the states of its generators by module.
State = tuple[int, dict[str, Any]]


def running() -> list[Any]:
    """The iterators that have processes."""
    found = cleanup.instances(lambda kind: kind is _data.dataloader._MultiProcessingDataLoaderIter)
    return [each for each in found if not vars(each).get("_shutdown", True)]


def read(saved: Iterable[Any]) -> list[tuple[Any, list[State | None]]]:
    """Each loader among these objects that has persistent processes, with their states."""
    return [(each, states(each._iterator)) for each in _persistent(saved)]


def states(iterator: Any) -> list[State | None]:
    return _ask(iterator, _read_state)


def start(loader: Any, saved: list[tuple[Any, list[State | None]]]) -> None:
    """Starts a restored loader's processes. `saved` is from `read`."""
    states: list[Any] = next((states for each, states in saved if each is loader), [None])
    if None in states:
        loader._iterator = loader._get_iterator()
        return
    own = vars(loader)
    # With nothing to sample, the start fetches no batch and leaves the samplers as they are.
    idle: dict[str, Any] = {n: () for n in ("sampler", "batch_sampler") if own[n] is not None}
    idle["worker_init_fn"] = functools.partial(begin, states, loader.worker_init_fn)
    usual = {name: own[name] for name in idle}
    own.update(idle)
    loader._iterator = loader._get_iterator()
    own.update(usual)
    loader._iterator._index_sampler = loader._index_sampler
    set_states(loader._iterator, states)


def set_states(iterator: Any, states: list[State]) -> None:
    """After the user's `worker_init_fn`, which may seed the generators."""
    for indices, state in zip(iterator._index_queues, states, strict=True):
        indices.put(_Errand(_set_state, state))


def lost() -> Iterator[str]:
    """Describes the loaders whose new processes could give other batches than the present ones."""
    for loader in _persistent(cleanup.instances(lambda kind: _data.DataLoader in kind.__mro__)):
        if not has_exact_copies(loader._iterator, loader.dataset, loader.collate_fn):
            kind = type(loader.dataset).__name__
            yield f"the copies of a {kind} that a loader's persistent workers have"


def has_exact_copies(iterator: Any, dataset: Any, collate: Any) -> bool:
    theirs, own = _ask(iterator, _read_digest), digest((dataset, collate))
    return own is not None and set(theirs) == {own}


def _persistent(objects: Iterable[Any]) -> list[Any]:
    loaders = [each for each in objects if issubclass(type(each), _data.DataLoader)]
    iterators = set(map(id, running())) if loaders else set()
    return [each for each in loaders if id(vars(each).get("_iterator")) in iterators]


def _ask(iterator: Any, question: Callable[[], Any]) -> list[Any]:
    """Each process's answer, or None if it has died."""
    deadline, answers = time.monotonic() + _PATIENCE_SECONDS, []
    with contextlib.ExitStack() as stack:
        pipes = []
        for indices in iterator._index_queues:
            reader, writer = os.pipe()
            stack.callback(os.close, writer)
            pipes.append(stack.enter_context(open(reader, "rb")))
            address = f"/proc/{os.getpid()}/fd/{writer}", os.fstat(writer)
            indices.put(_Errand(_answer, question, *address))
        for process, pipe in zip(iterator._workers, pipes, strict=True):
            (poller := select.poll()).register(pipe, select.POLLIN)
            while not poller.poll(_POLL_SECONDS * 1000) and process.is_alive():
                if time.monotonic() > deadline:
                    raise DaemonError(
                        f"a loader's process {process.pid} is still at work after "
                        f"{_PATIENCE_SECONDS} s, and parking would end it",
                        "the learner is as it was; park it once that has finished",
                    )
            answers.append(pickle.load(pipe) if process.is_alive() else None)
    return answers


class _Errand:
    """A call that a process makes when it takes this from its queue, after its earlier batches."""

    def __init__(self, *call: Any) -> None:
        self._call = call

    def __reduce__(self) -> tuple[Any, ...]:
        return _run, self._call


# The rest runs in a loader's process.


def _run(function: Callable[..., None], *args: Any) -> None:
    function(*args)
    # torch's loop then goes on as if nothing had come.
    raise queue.Empty


def _answer(question: Callable[[], Any], path: str, pipe: os.stat_result) -> None:
    answer = pickle.dumps(question())
    # If the learner has stopped waiting, the path may name another of its files.
    with (
        contextlib.suppress(OSError),
        open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb") as out,
    ):
        if os.path.samestat(os.fstat(out.fileno()), pipe):
            os.set_blocking(out.fileno(), True)
            out.write(answer)


def _read_state() -> State:
    generators = randomness.generators()
    return _data.get_worker_info().seed, {name: each.get() for name, each in generators.items()}


def _set_state(state: State) -> None:
    for name, generator in randomness.generators().items():
        if name in state[1]:
            generator.set(state[1][name])


def _read_digest() -> bytes | None:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    loop = next(each for each in frames if each.f_code.co_name == "_worker_loop").f_locals
    return digest((loop["dataset"], loop["collate_fn"]))


def begin(states: list[State], users: Callable[[int], None] | None, number: int) -> None:
    object.__setattr__(_data.get_worker_info(), "seed", states[number][0])
    _set_state(states[number])
    if users is not None:
        users(number)
