"""Saves and restores each tensor storage once and whole, so that views and tied weights survive."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from gpud._adapters.torch import version
from gpud._snapshot import archive, placement
from gpud._snapshot.archive import SLICE_BYTES, Piece
from gpud._system import grant, memory

if TYPE_CHECKING:
    from gpud._snapshot.pickler import SnapshotPickler

_torch: Any = torch
#: The attribute in which a storage restored without a GPU keeps its place, for a later move.
_BEFORE = "_gpud_place"


@dataclass(eq=False)
class _Stored:
    storage: Any
    number: int

    def __reduce__(self) -> Any:
        return _load, (self.number,)


def key(storage: Any) -> object:
    """Identifies a storage by its memory, which two tensors from one numpy array share."""
    is_real = storage.nbytes() and storage.device.type != "meta"
    return (storage.device, storage.data_ptr(), storage.nbytes()) if is_real else storage._cdata


def store(storage: Any, stays_on_host: bool, pickler: SnapshotPickler) -> object:
    if stays_on_host:
        pickler.on_host.add(key(storage))
    return pickler.storages.setdefault(key(storage), _Stored(storage, len(pickler.storages)))


def pieces(pickler: SnapshotPickler) -> tuple[list[tuple[str, bool]], list[Piece]]:
    """The place of each storage and whether it is pinned, and its bytes."""
    if has_cuda := _torch.cuda.is_initialized():
        # Work on other streams may still be writing.
        for device in {each.storage.device for each in pickler.storages.values()}:
            if device.type == "cuda":
                torch.cuda.synchronize(device)
    table, found = [], []
    for name, each in pickler.storages.items():
        storage = each.storage
        place = placement.of(str(storage.device))
        is_pinned = has_cuda and place == placement.HOST and _bytes(storage).is_pinned()
        if place == placement.FOLLOWS:
            place = getattr(storage, _BEFORE, placement.HOST if name in pickler.on_host else place)
        table.append((place, is_pinned))
        found.append(Piece(storage.nbytes(), _slices(storage)))
    return table, found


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
    source = archive.restoring
    assert source is not None
    place, is_pinned = source.index["storages"][number]
    device, nbytes = device_for(place), source.sizes[number]
    if device.type == "cpu":
        memory.require(nbytes)
    pin = is_pinned and bool(grant.gpus())
    whole = torch.empty(nbytes, dtype=torch.uint8, device=device, pin_memory=pin)
    for at in range(0, nbytes, SLICE_BYTES):
        part = whole[at : at + SLICE_BYTES]
        staged = part if part.is_cpu else torch.empty_like(part, device="cpu")
        source.read_into(_memory(staged), number, at)
        if staged is not part:
            part.copy_(staged)
    storage = whole.untyped_storage()
    if not grant.gpus() and place != placement.FOLLOWS:
        setattr(storage, _BEFORE, place)
    return storage
