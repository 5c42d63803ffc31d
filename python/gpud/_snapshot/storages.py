"""Saves and restores each tensor storage once and whole, so that views and tied weights survive."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from gpud._adapters.torch import version
from gpud._snapshot import archive, placement, regions
from gpud._snapshot.archive import SLICE_BYTES
from gpud._snapshot.regions import Span
from gpud._system import grant, memory

if TYPE_CHECKING:
    from gpud._snapshot.ways import Ways

_torch: Any = torch
#: The attribute in which a storage restored without a GPU keeps its place, for a later move.
_BEFORE = "_gpud_place"


def key(storage: Any) -> object:
    """Identifies a storage by its memory, which two tensors from one numpy array share."""
    is_real = storage.nbytes() and storage.device.type != "meta"
    return (storage.device, storage.data_ptr(), storage.nbytes()) if is_real else storage._cdata


def store(storage: Any, stays_on_host: bool, ways: Ways) -> Span:
    if stays_on_host:
        ways.on_host.add(key(storage))
    if (span := ways.storages.get(key(storage))) is None:
        is_host = storage.device.type == "cpu"
        address, content = (storage.data_ptr(), None) if is_host else (0, partial(_slices, storage))
        span = ways.regions.add(_load, storage, address, storage.nbytes(), content)
        ways.storages[key(storage)] = span
    return span


def places(stored: dict[object, Span], on_host: set[object]) -> dict[int, tuple[str, bool]]:
    """By the number of its span: the place of each storage, and whether it is pinned."""
    if has_cuda := _torch.cuda.is_initialized():
        # Work on other streams may still be writing.
        for device in {each.owner.device for each in stored.values()}:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
    table = {}
    for name, span in stored.items():
        storage = span.owner
        place = placement.of(str(storage.device))
        is_pinned = has_cuda and place == placement.HOST and _bytes(storage).is_pinned()
        if place == placement.FOLLOWS:
            place = getattr(storage, _BEFORE, placement.HOST if name in on_host else place)
        table[span.number] = place, is_pinned
    return table


def in_shared_memory(stored: Iterable[Span]) -> list[Span]:
    """They must load before the arrays that are views of them."""
    return [each for each in stored if not (each.content or each.file) and each.owner.is_shared()]


def _bytes(storage: Any) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _memory(tensor: torch.Tensor) -> memoryview:
    return memory.view(tensor.data_ptr(), tensor.numel(), tensor)


def _slices(storage: Any) -> Iterator[memoryview]:
    whole = _bytes(storage)
    for at in range(0, len(whole), SLICE_BYTES):
        yield _memory(whole[at : at + SLICE_BYTES].cpu())


def device_for(place: str) -> torch.device:
    device = torch.device(placement.device_for(place))
    if device.type == "cuda":
        hint = 'it is still parked, and gpud.move(learn, "cpu") brings it back without one'
        version.require_cuda(hint=hint)
    return device


def _load(number: int) -> Any:
    source = archive.current()
    place, is_pinned = source.index["storages"][number]
    if is_pinned and grant.gpus():
        # Pinning makes a context, and only this claims the GPU first.
        torch.cuda.init()  # type: ignore[no-untyped-call,unused-ignore]
    device, nbytes = device_for(place), source.spans[number].nbytes
    if not source.spans[number].is_alone or (source.is_trial and nbytes and device.type == "cpu"):
        whole = torch.frombuffer(regions.view(number), dtype=torch.uint8).to(device)
        whole = whole.pin_memory() if is_pinned and grant.gpus() else whole
    else:
        whole = _read(number, nbytes, device, is_pinned and bool(grant.gpus()))
    storage = whole.untyped_storage()
    if number in source.index.get("shared", ()) and whole.is_cpu and not source.is_trial:
        storage.share_memory_()
        piece, offset, _, is_alone = source.spans[number]
        if not (is_alone or offset):
            source.shared[piece] = _memory(_bytes(storage))
    if not grant.gpus() and place != placement.FOLLOWS:
        setattr(storage, _BEFORE, place)
    return storage


def _read(number: int, nbytes: int, device: torch.device, pin: bool) -> torch.Tensor:
    source = archive.current()
    if device.type == "cpu":
        memory.require(nbytes)
    whole = torch.empty(nbytes, dtype=torch.uint8, device=device, pin_memory=pin)
    for at in range(0, nbytes, SLICE_BYTES):
        part = whole[at : at + SLICE_BYTES]
        staged = part if part.is_cpu else torch.empty_like(part, device="cpu")
        source.read_into(_memory(staged), source.spans[number].piece, at)
        if staged is not part:
            part.copy_(staged)
    return whole
