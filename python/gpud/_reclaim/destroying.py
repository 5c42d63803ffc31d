"""Destroys an ordinary object: frees what it holds, and says what was freed and what was kept."""

from __future__ import annotations

import collections
import contextlib
import sys
import time
from typing import TYPE_CHECKING, Any

from gpud._memory import inspection
from gpud._reclaim.methods import GET_THE_KERNEL
from gpud._reclaim.remains import DestroyedObject
from gpud._runtime import wishes
from gpud._system import grant, overhead, receipt
from gpud._system.errors import InvalidRequest
from gpud._system.receipt import DeviceReceipt, Receipt
from gpud._system.units import format_bytes

if TYPE_CHECKING:
    from gpud._reclaim.freeing import Storage

_STILL_HELD = "native code, a CUDA graph or another library's array may still use it"
#: The storages that each of this cell's remarks is about.
_remarked: dict[str, list[Storage]] = {}


def destroy(obj: object) -> Receipt:
    began = time.monotonic()
    found: list[Storage] | None = None
    if issubclass(type(obj), DestroyedObject):
        found = []
    elif "torch" in sys.modules:
        from gpud._reclaim import freeing

        found = freeing.free(obj)
    if found is None:
        raise InvalidRequest(
            f"this {inspection.name_of(type(obj))} holds no tensors to destroy",
            "pass a torch model, optimiser or tensor, an object that has one, or a learner's proxy",
        )
    if "torch" in sys.modules:
        with contextlib.suppress(RuntimeError):
            sys.modules["torch"].cuda.empty_cache()
    overhead.trim()
    # The host's memory is of interest only if none is a GPU's.
    found = [each for each in found if each.device != "cpu"] or found
    kept = _kept(found)
    if wishes.current is not None:
        wishes.current.park = True
        _remark(wishes.current.remarks, kept)
    return _receipt(found, tuple(kept), time.monotonic() - began)


def _kept(found: list[Storage]) -> dict[str, list[Storage]]:
    """A sentence for each reason, largest first, with the storages that it is about."""
    groups = collections.defaultdict(list)
    for each in found:
        if each.reason is not None and each.nbytes and not each.is_freed():
            groups[each.device, each.reason].append(each)
    sizes = collections.Counter({k: sum(s.nbytes for s in group) for k, group in groups.items()})
    return {
        f"kept {format_bytes(nbytes)} on {device}, since {reason}": groups[device, reason]
        for (device, reason), nbytes in sizes.most_common()
    }


def _remark(remarks: list[str], kept: dict[str, list[Storage]]) -> None:
    """They are shown when the cell ends, so those about what has been freed since are withdrawn."""
    for sentence, storages in list(_remarked.items()):
        if sentence not in remarks or any(each.is_freed() for each in storages):
            del _remarked[sentence]
    _remarked.update(kept)
    remarks[:] = _remarked


def _receipt(found: list[Storage], kept: tuple[str, ...], seconds: float) -> Receipt:
    freed, left = collections.Counter[str](), collections.Counter[str]()
    for each in found:
        if each.is_freed():
            freed[each.device] += each.nbytes
        elif each.is_doomed:
            left[each.device] += each.nbytes

    def figures(freed_bytes: int, left_bytes: int) -> tuple[Any, ...]:
        outcome = ("not freed", _STILL_HELD) if left_bytes else ("verified", None)
        return *outcome, freed_bytes, left_bytes, 0, seconds

    devices = [
        DeviceReceipt(*figures(freed[each], left[each]), each, _id_of(each))  # type: ignore[call-arg]
        for each in sorted({each.device for each in found})
    ]
    return Receipt(  # type: ignore[misc]
        *figures(freed.total(), left.total()),
        devices=tuple(devices),
        own_bytes=0 if wishes.current else receipt.context_bytes(),
        own_hint=receipt.PARKING_FREES_IT
        if grant.is_in_a_learner()
        else f"it stays until the process ends. To free it in a notebook, {GET_THE_KERNEL}",
        kept=kept,
    )


def _id_of(device: str) -> str:
    if not device.startswith("cuda"):
        return device
    # An old torch does not say.
    uuid = getattr(sys.modules["torch"].cuda.get_device_properties(device), "uuid", None)
    return device if uuid is None else f"GPU-{uuid}"
