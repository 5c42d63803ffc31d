"""Takes an example from the data that `gpud batch-size --data` names."""

from __future__ import annotations

import itertools
import os
from typing import Any

import torch

from gpud._sizing.plan import NamedData
from gpud._system.datagrams import Fd
from gpud._system.errors import InvalidRequest
from gpud._training.nests import is_array, is_text, leaves, map_leaves
from gpud._wire.job import File

#: Examples can differ in size, so the largest among this many batches is taken.
_BATCHES = 8


def read(named: NamedData, needs_targets: bool) -> tuple[Any, Any]:
    """The example, and its target if that is apart."""
    # These need numpy, and sizing otherwise does not.
    from gpud._training import formats
    from gpud._training.loading import Loader

    file = File(os.path.basename(named.file), Fd(os.open(named.file, os.O_RDONLY)))
    if named.entry is None:
        inputs = formats.read_array(file, named.inputs or "x")
        has_targets = needs_targets and bytes(file.map()[:6]) != b"\x93NUMPY"
        targets = formats.read_array(file, named.targets or "y", False) if has_targets else None
        return inputs[0, ...], None if targets is None else targets[0, ...]
    folder = os.path.dirname(os.path.realpath(named.file))
    function = vars(named) | {"import_path": [folder], "cwd": ""}
    with Loader(file, function, {}, "train") as loader, torch.random.fork_rng([]):
        # Every worker of a search must take the same example.
        torch.default_generator.manual_seed(0)
        loader.make()
        examples = map(_first_example, itertools.islice(loader.batches(), _BATCHES))
        largest = max(examples, key=_size, default=None)
        if largest is None:
            raise loader.no_examples()
    return largest, None


def _first_example(batch: Any) -> Any:
    """It has the padding of its batch."""
    lengths = {len(each) for each in leaves(batch) if is_array(each) and each.ndim}
    if len(lengths) != 1:
        raise InvalidRequest(
            "the tensors of a batch do not all count its examples along their first axis",
            "give one example with --sample instead",
        )

    def first(value: Any) -> Any:
        if not is_array(value):
            return value[0] if isinstance(value, list | tuple) else value
        if isinstance(row := value[0, ...] if value.ndim else value, torch.Tensor):
            # As an array, a float takes the model's type, as it would in training.
            return row.numpy().copy() if row.dtype == torch.float64 else row.clone()
        return row.copy()

    return map_leaves(first, batch, lambda value: bool(value) and is_text(value))


def _size(example: Any) -> int:
    return sum(each.nbytes for each in leaves(example) if is_array(each))
