"""Runs the user's function that makes data, and loads batches of what it returns."""

from __future__ import annotations

import contextlib
import copy
import hashlib
import importlib
import itertools
import json
import os
import re
import sys
import traceback
import weakref
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, IterableDataset

from gpud._system import origins, sources
from gpud._system.errors import InvalidRequest
from gpud._system.out_of_memory import is_out_of_memory
from gpud._training import batches, generators, randomness
from gpud._training.inference import BATCH_SIZE
from gpud._training.source import Source
from gpud._wire import faults
from gpud._wire.job import File

_KINDS = "a Dataset, an IterableDataset, a DataLoader or a list of examples"
_FRAME = re.compile(r'^  File "(.*)", line (\d+), in (.*)\n(?:    (.*)\n)?(?:    .*\n)*', re.M)


class Loader:
    """The data of one call. Leaving its block ends its processes and forgets its modules."""

    def __init__(
        self, file: File, function: Mapping[str, Any], request: Mapping[str, Any], purpose: str
    ) -> None:
        """`purpose` is "train", "validate", "evaluate" or "predict"."""
        self._file, self._function, self._request, self._purpose = file, function, request, purpose
        self._entry: str = function["entry"] or "data"
        self._module = "gpud_validation" if purpose == "validate" else "gpud_data"
        self._iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self.title = f"{self._entry}() in {file.name}"
        #: Digests of how the function is called, and of that together with its source.
        self.call = _digest(self._entry, function["args"])
        self.code = _digest(self.call, bytes(file.map()).hex())

    def __enter__(self) -> Loader:
        self._before = set(sys.modules)
        self._cwd = os.open(".", os.O_PATH)
        sys.path[:0] = self._function["import_path"]
        importlib.invalidate_caches()
        return self

    def __exit__(self, *exception: object) -> None:
        self._end_processes()
        self._step_out()
        os.close(self._cwd)

    def _step_out(self) -> None:
        os.fchdir(self._cwd)
        folders = tuple(os.path.join(each, "") for each in self._function["import_path"])
        # The next call must see what the user has corrected, also in the files beside the source.
        for name in set(sys.modules) - self._before:
            path = str(getattr(sys.modules[name], "__dict__", {}).get("__file__"))
            is_beside = path.startswith(folders) and path.endswith(".py")
            if name == self._module or (is_beside and not origins.is_library(path)):
                del sys.modules[name]
        for folder in self._function["import_path"]:
            with contextlib.suppress(ValueError):
                sys.path.remove(folder)

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        """Inside this block the process is as after the call, so no snapshot has the data."""
        modules, path, cwd = dict(sys.modules), list(sys.path), os.getcwd()
        self._step_out()
        # The thread that pins batches goes on unpickling them, and may need their classes.
        if self._loader.pin_memory and self._loader.num_workers:
            sys.modules.update(modules)
        try:
            yield
        finally:
            sys.modules.update(modules)
            sys.path[:] = path
            os.chdir(cwd)

    def make(self) -> None:
        """Runs the source and the function anew."""
        self._end_processes()
        function = self._function
        try:
            os.chdir(function["cwd"] or ".")
        except OSError as error:
            hint = "run the command in a directory that the learner can enter"
            raise InvalidRequest(f"cannot work in {function['cwd']}: {error}", hint) from None
        folder = next(iter(function["import_path"]), None)
        with _edits_seen(function["import_path"]):
            source = Source.read(self._file, self._module, folder)
            hint = f"name a function that returns {_KINDS}"
            made = source.call(self._entry, function["args"], hint)
        self._loader = self._given(made) if isinstance(made, DataLoader) else self._around(made)
        if self._purpose == "predict":
            self._loader = self._in_order(self._loader)
        loader = self._loader
        # No other way of starting a process could import the source.
        if loader.num_workers:
            loader.multiprocessing_context = "fork"
        self.generators = [*generators.GLOBAL, *generators.held_by(loader, source.globals)]
        self.is_iterable = isinstance(loader.dataset, IterableDataset)
        self.is_persistent = bool(loader.persistent_workers and loader.num_workers)
        #: How many batches an epoch has. For an IterableDataset it is at best an estimate.
        self.length: int | None = None
        with contextlib.suppress(TypeError, NotImplementedError):
            self.length = len(loader)
        #: What must stay the same for a place in the data to mean the same.
        self.shape = [self.length, loader.batch_size, [type(g).__name__ for g in self.generators]]
        if self.is_iterable and (function["workers"] or 0) > 1 and loader.num_workers > 1:
            self._check_shared_out()

    def batches(self, skip: int = 0) -> Generator[Any, None, None]:
        """An epoch's batches. Those that it skips are None, if it can do without loading them."""
        return self._read(self._loader, skip)

    def _read(self, loader: DataLoader[Any], skip: int = 0) -> Generator[Any, None, None]:
        try:
            iterator = iter(loader)
            if hasattr(iterator, "_shutdown_workers"):
                self._iterators.add(iterator)
            # A process's or a stream's state depends on all that it has loaded.
            if not (loader.num_workers or self.is_iterable):
                yield from (
                    None for _ in itertools.islice(getattr(iterator, "_sampler_iter", ()), skip)
                )
            yield from iterator
        except (Exception, SystemExit) as error:
            if is_out_of_memory(error):
                raise
            traceback.print_exception(error)
            raise InvalidRequest(
                f"loading the data of {self.title} failed: {_explain(error)}",
                "correct the data or its code; the learner is intact, and its log has the "
                "whole traceback",
            ) from error

    def no_examples(self) -> InvalidRequest:
        return InvalidRequest(
            f"{self.title} gave no batch",
            "return some examples; an IterableDataset must begin again in each `__iter__`",
        )

    def _end_processes(self) -> None:
        for iterator in list(self._iterators):
            iterator._shutdown_workers()

    def _around(self, examples: Any) -> DataLoader[Any]:
        is_iterable = isinstance(examples, IterableDataset)
        if not is_iterable:
            self._check_indexed(examples)
        request, workers = self._request, self._function["workers"] or 0
        is_training = self._purpose == "train"
        return DataLoader(
            examples,
            request.get("batch_size") or BATCH_SIZE,
            shuffle=is_training and not is_iterable and request.get("shuffle") is not False,
            # Several processes would mix up a stream's order, or each repeat all of it.
            num_workers=min(workers, 1) if is_iterable and not is_training else workers,
            drop_last=is_training and request.get("drop_last", False),
        )

    def _check_indexed(self, examples: Any) -> None:
        is_indexed = hasattr(examples, "__getitem__") and hasattr(examples, "__len__")
        is_other = isinstance(examples, tuple | Mapping | str | bytes) or hasattr(examples, "iloc")
        if is_other or not is_indexed:
            hint = f"return {_KINDS}"
            if isinstance(examples, tuple):
                hint += "; for arrays, return list(zip(x, y))"
            elif isinstance(examples, Iterator):
                hint += "; to stream, yield the examples from an IterableDataset's `__iter__`"
            raise InvalidRequest(f"{self.title} returned {type(examples).__name__}", hint)
        if not len(examples):
            raise self.no_examples()

    def _given(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        """The user's own loader, which the request must not contradict."""
        request, workers = self._request, self._function["workers"]
        is_shuffled = "Random" in type(loader.sampler).__name__
        contradictions = {
            "batch size": request.get("batch_size") not in (None, loader.batch_size),
            "shuffle": request.get("shuffle") is False and is_shuffled,
            "drop_last": request.get("drop_last") and not loader.drop_last,
        }
        for setting, differs in contradictions.items():
            if differs and self._purpose != "validate":
                raise InvalidRequest(
                    f"{self.title} returned a DataLoader whose {setting} is not the request's",
                    "set it in the DataLoader alone, or return the data set",
                )
        if workers is not None:
            loader.num_workers = workers
            loader.prefetch_factor = (loader.prefetch_factor or 2) if workers else None
        return loader

    def _in_order(self, loader: DataLoader[Any]) -> DataLoader[Any]:
        """The same loader, with every example once and in the data set's order."""
        changes: dict[str, Any] = {"drop_last": False, "in_order": True}
        rows: Any = loader.sampler
        if isinstance(loader.dataset, IterableDataset):
            changes["num_workers"] = min(loader.num_workers, 1)
        elif type(rows) in (torch_data.RandomSampler, torch_data.WeightedRandomSampler):
            rows = range(len(loader.dataset))  # type: ignore[arg-type]
        elif type(rows) is torch_data.SubsetRandomSampler:
            rows = rows.indices
        is_plain = "num_workers" in changes or type(rows) is torch_data.SequentialSampler
        has_own_batches = loader.batch_size is None and loader.batch_sampler is not None
        if has_own_batches or not (is_plain or hasattr(rows, "__getitem__")):
            raise InvalidRequest(
                f"the sampler of {self.title} may not keep the data's order",
                "for predictions, return the data set, or a DataLoader without a sampler",
            )
        if loader.batch_size is not None:
            changes["batch_sampler"] = torch_data.BatchSampler(rows, loader.batch_size, False)
        loader = copy.copy(loader)
        vars(loader).update(changes, sampler=rows)
        return loader

    def _check_shared_out(self) -> None:
        """Refuses a stream of which every process would load all, as it does unless told not to."""
        trial = copy.copy(self._loader)
        own_start = trial.worker_init_fn

        def start(number: int) -> None:
            randomness.seed(0)
            if own_start:
                own_start(number)

        vars(trial).update(num_workers=2, persistent_workers=False, worker_init_fn=start)
        before = generators.states(self.generators)
        with contextlib.closing(self._read(trial)) as loaded:
            first = [batches.digest(each) for each in itertools.islice(loaded, 2)]
        generators.restore(self.generators, before)
        if len(first) == 2 and first[0] == first[1]:
            raise InvalidRequest(
                f"each worker would load the same examples of {self.title}",
                "use one worker, or give each its share in `__iter__`, by the `id` and "
                "`num_workers` of torch.utils.data.get_worker_info()",
            )


@contextlib.contextmanager
def from_origin(origin: list[Any], device: torch.device, keeps_draws: bool) -> Iterator[None]:
    """Every function starts from one random state, so a `random_split` is the same in each call."""
    with contextlib.nullcontext() if keeps_draws else randomness.preserved(device):
        generators.restore(generators.GLOBAL, origin)
        yield


@contextlib.contextmanager
def _edits_seen(folders: list[str]) -> Iterator[None]:
    """If the user has edited a file that the model imported, the data gets modules of its own."""
    starts = tuple(os.path.join(each, "") for each in folders)
    known = {
        name: source
        for name, source in sources.imported.items()
        if name in sys.modules and source.file.startswith(starts)
    }
    # Otherwise they share them, so that a class is the same for both.
    is_edited = any(map(_is_edited, known.values()))
    hidden = {name: sys.modules.pop(name) for name in known if is_edited}
    try:
        yield
    finally:
        sys.modules.update(hidden)
        sources.imported.update(known)


def _is_edited(source: sources.Source) -> bool:
    try:
        return Path(source.file).read_bytes() != source.text
    except OSError:
        return False


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def _explain(error: BaseException) -> str:
    """As `faults.explain`, also for a loader's process, whose traceback comes as text."""
    text = str(error)
    if "DataLoader worker" not in text or not (frames := list(_FRAME.finditer(text))):
        return faults.explain(error)
    own = [each for each in frames if not origins.is_library(each[1])]
    places = (f"{each[1]}, line {each[2]}, in {each[3]}: {each[4] or ''}" for each in own[-3:])
    return "\n".join([text[frames[-1].end() :].strip()[:600], *places])
