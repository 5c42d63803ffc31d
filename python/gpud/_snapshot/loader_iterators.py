"""Saves the iterator of a `DataLoader` that has processes, part of the way through an epoch.

People keep one after `next(batches)`, and each `tqdm.auto` bar over a loader has one. It is saved
with the batches that its processes have prepared, and new processes go on with the rest.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from gpud._snapshot import loaders

_data: Any = torch.utils.data
Iterator: Any = _data.dataloader._MultiProcessingDataLoaderIter
# fmt: off
_OF_THE_PROCESSES = frozenset({
    "_data_queue", "_index_queues", "_pin_memory_thread", "_pin_memory_thread_done_event",
    "_shutdown", "_worker_pids_set", "_worker_result_queue", "_workers", "_workers_done_event",
})
# fmt: on


def state_of(iterator: Any) -> dict[str, Any]:
    """The attributes of one that has been shut down. `start` gives it processes."""
    if _is_running(iterator):
        if iterator._dataset_kind != _data.dataloader._DatasetKind.Map:
            raise TypeError("its processes are part of the way through an iterable data set")
        if not loaders.has_exact_copies(iterator, iterator._dataset, iterator._collate_fn):
            raise TypeError("its processes have copies of the data set that differ from it")
        # This is how torch itself keeps a batch that has come before its turn.
        while iterator._tasks_outstanding:
            number, batch = iterator._get_data()
            iterator._tasks_outstanding -= 1
            iterator._task_info[number] += (batch,)
    return _lasting(iterator) | {"_shutdown": True}


def read(saved: Iterable[Any]) -> list[tuple[Any, ...]]:
    """The arguments of `start` for each running iterator among these objects."""
    owners = [each for each in saved if issubclass(type(each), _data.DataLoader)]
    return [
        (
            each,
            loaders.states(each),
            each._workers[0]._start_method,
            [owner for owner in owners if vars(owner).get("_iterator") is each],
        )
        for each in saved
        if type(each) is Iterator and _is_running(each)
    ]


def start(iterator: Any, states: list[Any], start_method: str | None, owners: list[Any]) -> None:
    """`owners` has its loader, if that keeps it for the next epoch."""
    saved = _lasting(iterator)
    # With nothing to sample, the start fetches no batch.
    nothing = {"batch_sampler": ()} if saved["_auto_collation"] else {"batch_size": None}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        idle = _data.DataLoader(
            saved["_dataset"],
            **nothing,
            sampler=None if saved["_auto_collation"] else (),
            num_workers=saved["_num_workers"],
            collate_fn=saved["_collate_fn"],
            pin_memory=saved.pop("_pin_memory"),
            worker_init_fn=functools.partial(loaders.begin, states, saved["_worker_init_fn"]),
            multiprocessing_context=start_method,
            persistent_workers=saved["_persistent_workers"],
        )
        Iterator.__init__(iterator, idle)
    vars(iterator).update(saved)
    loaders.set_states(iterator, states)
    for owner in owners:
        owner._iterator = iterator


def _is_running(iterator: Any) -> bool:
    return not vars(iterator).get("_shutdown", True)


def _lasting(iterator: Any) -> dict[str, Any]:
    return {name: each for name, each in vars(iterator).items() if name not in _OF_THE_PROCESSES}
