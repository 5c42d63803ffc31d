"""Takes from an object all that goes with it, wherever else that is referred to."""

from __future__ import annotations

import contextlib
import gc
import inspect
import traceback
import types
from typing import Any, NamedTuple

from torch.multiprocessing.reductions import StorageWeakRef

from gpud._memory import heap, inspection
from gpud._reclaim import dead_tensors, hooks, names, remains
from gpud._reclaim.census import Census, base_of, is_on_gpu, storages_of, walking
from gpud._reclaim.ownership import Ownership
from gpud._reclaim.walk import Kind, Walker, reach
from gpud._system import origins
from gpud._system.errors import InvalidRequest

_FATE = "has been destroyed"
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Storage(NamedTuple):
    reference: StorageWeakRef
    device: str
    nbytes: int
    is_doomed: bool
    #: Why a storage of the object's stays.
    reason: str | None

    def is_freed(self) -> bool:
        return bool(self.reference.expired())  # type: ignore[no-untyped-call,unused-ignore]


def free(obj: object) -> list[Storage] | None:
    """Returns the storages that there were before. None if the object holds no tensors."""
    with walking() as walker:
        found = _part_from_the_rest(obj, walker)
    if found is None:
        return None
    storages, tensors, fixed = found
    # Once the garbage has gone, a tensor that native code still holds has been exported.
    gc.collect()
    with walking():
        dead_tensors.kill(tensors, _FATE, fixed)
    return storages


def _part_from_the_rest(
    obj: object, walker: Walker
) -> tuple[list[Storage], list[Any], set[int]] | None:
    owned = Ownership(obj, walker)
    if owned.is_empty():
        return None
    _refuse_if_unclear(obj, owned, walker)
    objects, tensors, doomed = owned.decide()
    _refuse_if_running(objects)
    census = Census(walker)
    weights = set(map(id, tensors))
    for optimizer in census.instances(lambda cls: heap.classify(cls) == heap.OPTIMIZER):
        tensors += (state := owned.state_of(optimizer, weights))
        doomed |= {s._cdata for each in state if base_of(each) is None for s in storages_of(each)}
    tensors = list({id(t): t for t in (*tensors, *_views(doomed, census, walker))}.values())

    own = {storage._cdata for each in owned.tensors for storage in storages_of(each)} - doomed
    storages = {
        each._cdata: Storage(
            StorageWeakRef(each),  # type: ignore[no-untyped-call,unused-ignore]
            str(each.device),
            each.nbytes(),
            each._cdata in doomed,
            owned.reasons.get(each._cdata) if each._cdata in own else None,
        )
        for tensor in (*owned.tensors, *tensors, *census.saved_above(tensors))
        for each in storages_of(tensor)
    }
    # Nothing says which addresses a CUDA graph has recorded.
    is_recorded, is_exported = any(map(owned.is_in_use, census.cuda_graphs())), census.exported()
    fixed = {
        id(each)
        for each in filter(is_on_gpu, tensors)
        if is_recorded or any(map(is_exported, storages_of(each)))
    }
    dead_tensors.cut_graphs(census, tensors, _FATE)
    _clear_tracebacks(census, set(map(id, (*objects, *tensors))))
    hooks.remove(census, walker, set(map(id, objects)))
    remains.empty(objects)
    return list(storages.values()), tensors, fixed


def _views(doomed: set[int], census: Census, walker: Walker) -> list[Any]:
    found: list[Any] = []
    lent: list[Any] = []
    for tensor in census.tensors:
        if mine := [each for each in storages_of(tensor) if each._cdata in doomed]:
            (found if mine[0].resizable() else lent).append(tensor)
    if lent:
        # A numpy array lives on a tensor of its own, which is the one that no walk finds.
        variables = [*(each.value for each in names.of_the_user()), *origins.main().values()]
        seen = set(map(id, reach(variables, walker.holdings)))
        found += (each for each in lent if id(each) in seen or base_of(each) is not None)
    return found


def _refuse_if_unclear(obj: object, owned: Ownership, walker: Walker) -> None:
    """A function or a list of models has no memory of its own, and could mean too much."""
    if inspection.module_of(type(obj)) not in ("builtins", "collections"):
        return
    if owned.has_models() or walker.kind(obj) is not Kind.CONTAINER:
        raise InvalidRequest(
            f"this {inspection.name_of(type(obj))} only refers to models or tensors, "
            "so nothing was destroyed",
            "pass the model itself, or several in turn: for model in models: gpud.destroy(model)",
        )


def _refuse_if_running(objects: list[Any]) -> None:
    """An operator that is running would go on reading the freed memory."""
    doomed = set(map(id, objects))
    for name, frames in names.other_threads():
        if any(id(inspection.variables(each).get("self")) in doomed for each in frames):
            raise InvalidRequest(
                f"the thread {name!r} is running this object, so nothing was destroyed",
                "stop that thread and join it, and then destroy the object",
            )


def _clear_tracebacks(census: Census, doomed: set[int]) -> None:
    """The frames of a call that has failed hold its activations."""
    for trace in census.instances(lambda cls: cls is types.TracebackType):
        if not doomed.isdisjoint(map(id, gc.get_referents(trace.tb_frame))):
            for frame, _ in traceback.walk_tb(trace):
                # This raises for a frame that is still running.
                with contextlib.suppress(RuntimeError):
                    _clear(frame)


def _clear(frame: types.FrameType) -> None:
    if frame.f_code.co_flags & _RESUMABLE:
        return
    # A call of a module that has hooks keeps its arguments in a closure, which outlasts this.
    is_call = frame.f_code.co_name == "_call_impl"
    cells = [each for each in gc.get_referents(frame) if is_call and type(each) is types.CellType]
    frame.clear()
    for cell in cells:
        cell.cell_contents = None
    # Before Python 3.13 a frame keeps a copy of its variables until it is asked for them again.
    inspection.variables(frame)
