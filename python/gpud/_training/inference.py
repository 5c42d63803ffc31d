"""Runs a model over batches without training it, and joins the outputs."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from gpud._adapters.torch import marks
from gpud._system import grant, memory, proc
from gpud._system.errors import HostMemoryError, InvalidRequest
from gpud._system.units import format_bytes
from gpud._training.choices import PRECISIONS
from gpud._training.modes import evaluating
from gpud._training.nests import Place, like, parts_of, walk

BATCH_SIZE = 32
#: Outputs of unknown number are kept in pieces that grow to this, which `free` really gives back.
_PIECE_BYTES = 64 << 20
_PREDICTIONS = "in eval mode, return just the predictions: a tensor, or a tuple or dict of tensors"
_NO_CACHE = "turn the cache off, as in gpud.predict(learn, dict(batch, use_cache=False))"


def autocast(device: torch.device, precision: str) -> contextlib.AbstractContextManager[object]:
    name = PRECISIONS[precision]
    return torch.autocast(device.type, getattr(torch, name)) if name else contextlib.nullcontext()


def predict(
    model: torch.nn.Module,
    batches: Iterable[tuple[Any, int]],
    examples: int | None,
    forward: Callable[[Any], object],
    is_marked: bool,
) -> Any:
    """The outputs for all batches, joined on the CPU, in the form in which the model gives them.

    Each batch is on the model's device, and comes with its length. `examples` is their sum, if
    that is known. If `is_marked`, each output remembers the GPU that it came from.
    """
    joiner = Joiner(examples)
    with evaluating(model):
        for batch, length in batches:
            joiner.add(forward(batch), length)
            # Free it now, or the next batch would need memory beside it.
            del batch
    if (whole := joiner.whole(is_marked)) is None:
        raise InvalidRequest("the data holds no examples", "pass at least one")
    return whole


class Joiner:
    """Joins the tensors of batches on the CPU, and keeps the form in which they come."""

    def __init__(self, examples: int | None) -> None:
        self._examples = examples
        self._joined: dict[Place, _Joined] = {}
        self._form = _form_of(None)

    def add(self, outputs: object, length: int) -> None:
        found = dict(outputs_in(outputs))
        if not found:
            raise InvalidRequest("the model returned no tensor", _PREDICTIONS)
        if not self._joined:
            self._joined = {place: _Joined(place, self._examples) for place in found}
            self._form = _form_of(outputs)
        if found.keys() != self._joined.keys():
            message = "the model returned different outputs for different batches"
            raise InvalidRequest(message, "return the same tuple or dict for every batch")
        for place in found:
            self._joined[place].add(found[place], length)

    def whole(self, is_marked: bool) -> Any:
        """None if nothing was added."""
        joined = self._joined
        return self._form({place: joined.pop(place).whole(is_marked) for place in list(joined)})


class _Joined:
    """One of a model's outputs, for all examples so far."""

    def __init__(self, place: Place, examples: int | None) -> None:
        self._place, self._examples = place, examples
        self._pieces: list[torch.Tensor] = []
        self._at = 0
        self._gpu: str | None = None

    def add(self, outputs: torch.Tensor, length: int) -> None:
        outputs = with_batch_axis(outputs.as_subclass(torch.Tensor), length, self._place)
        if self._pieces and outputs.shape[1:] != self._pieces[0].shape[1:]:
            shapes = f"{tuple(self._pieces[0].shape[1:])} and then {tuple(outputs.shape[1:])}"
            message = f"the model's outputs for one example had the shape {shapes}"
            raise InvalidRequest(
                message + _where(self._place), "return the same shape for every example"
            )
        if self._pieces and outputs.dtype != self._pieces[0].dtype:
            message = f"the model's outputs were {self._pieces[0].dtype} and then {outputs.dtype}"
            raise InvalidRequest(
                message + _where(self._place), "return the same type for every batch"
            )
        self._gpu = str(outputs.device) if outputs.is_cuda else None
        if not self._pieces or self._at + length > len(self._pieces[-1]):
            self._pieces[-1:] = [each[: self._at] for each in self._pieces[-1:]]
            row_bytes = outputs[0].numel() * outputs.element_size()
            so_far = min(sum(map(len, self._pieces)), _PIECE_BYTES // max(row_bytes, 1))
            rows, self._at = self._examples or max(length, so_far), 0
            # Joining the pieces takes room for one more.
            _require_room(rows * row_bytes * (1 if self._examples else 2))
            shape = (rows, *outputs.shape[1:])
            self._pieces.append(torch.empty(shape, dtype=outputs.dtype, device="cpu"))
        self._pieces[-1][self._at : self._at + length] = outputs
        self._at += length

    def whole(self, is_marked: bool) -> torch.Tensor:
        pieces, self._pieces = self._pieces, []
        whole = pieces[-1] = pieces[-1][: self._at]
        if len(pieces) > 1:
            # New memory counts only once it is written, and each piece is freed as that happens.
            whole = whole.new_empty((end := sum(map(len, pieces)), *whole.shape[1:]))
            while pieces:
                start = end - len(pieces[-1])
                whole[start:end], end = pieces.pop(), start
        marks.mark(whole, self._gpu if is_marked else None)
        return whole


def _require_room(nbytes: int) -> None:
    """The daemon would end a learner on the CPU that goes over its limit, and its weights too."""
    memory.require(nbytes)
    for limit in [] if grant.gpus() else grant.limits():
        held = 0
        # As the daemon counts it. Some sandboxes lack the file.
        with contextlib.suppress(OSError):
            held = min(proc.sizes("self/smaps_rollup", "Private_Dirty", "Pss_Anon"))
        if held + nbytes > limit:
            raise HostMemoryError(
                f"the outputs do not fit in the learner's limit of {format_bytes(limit)}",
                "pass the data in parts, or give the learner more memory",
            )


def outputs_in(value: object) -> Iterator[tuple[Place, torch.Tensor]]:
    for place, leaf in walk(value):
        if not isinstance(leaf, torch.Tensor):
            message = f"the model returned {type(leaf).__name__}{_where(place)}, not a tensor"
            is_cache = type(leaf).__name__.endswith("Cache")
            raise InvalidRequest(message, _NO_CACHE if is_cache else _PREDICTIONS)
        yield place, leaf


def _form_of(value: object, place: Place = ()) -> Callable[[Mapping[Place, Any]], Any]:
    """A function that builds a value like this one from other tensors. It keeps no tensor alive."""
    if (parts := parts_of(value)) is None:
        return lambda tensors: tensors.get(place)
    cls: Any = type(value)
    forms = {key: _form_of(part, (*place, key)) for key, part in parts.items()}

    def fill(tensors: Mapping[Place, Any]) -> Any:
        filled = {key: form(tensors) for key, form in forms.items()}
        if issubclass(cls, tuple | list):
            return like(cls, list(filled.values()))
        if dataclasses.is_dataclass(cls):
            with contextlib.suppress(TypeError):
                return cls(**filled)  # type: ignore[operator]
        return collections.OrderedDict(filled) if cls is collections.OrderedDict else filled

    return fill


def _where(place: Place) -> str:
    return f" in output{''.join(f'[{key!r}]' for key in place)}" if place else ""


def with_batch_axis(outputs: torch.Tensor, examples: int, place: Place = ()) -> torch.Tensor:
    """Checks the first axis, and puts back one that `squeeze()` took from a batch of one."""
    if outputs.shape[:1] == (examples,):
        return outputs
    if examples == 1:
        return outputs[None]
    raise InvalidRequest(
        f"the model returned the shape {tuple(outputs.shape)}{_where(place)} "
        f"for a batch of {examples}",
        "return one output for each example, along the first axis",
    )
