"""Performs each typed job: build, train, evaluate, predict and export."""

from __future__ import annotations

import contextlib
import copy
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from gpud._system import memfds
from gpud._system.datagrams import Fd
from gpud._system.errors import DaemonError, InvalidRequest
from gpud._training import (
    checkpoint,
    data,
    formats,
    generators,
    inference,
    loop,
    modes,
    randomness,
    results,
    saving,
    writing,
)
from gpud._training.checkpoint import Checkpoint
from gpud._training.evaluation import Evaluation
from gpud._training.feed import Examples, Inputs
from gpud._training.learner import Learner, Settings
from gpud._training.loaded import Loaded
from gpud._training.loading import Loader
from gpud._training.nests import map_leaves
from gpud._training.order import Order, RowOrder
from gpud._training.recipe import Recipe
from gpud._training.resuming import LoaderOrder
from gpud._training.source import Source
from gpud._wire.job import Job

_UNSET = (None, "unspecified")


def perform(root: list[object], job: Job) -> tuple[object, Fd | None]:
    """The job's result, and the file that it made."""
    if job.kind == "build":
        built, unmatched = _build(job)
        root[:] = [built]
        return unmatched, None
    learner, request = next(iter(root), None), job.request
    if not isinstance(learner, Learner):
        raise DaemonError(
            "this learner was not made from a model's source",
            "call it from the Python program that made it, or make one with `gpud create`",
        )
    kind = request.get("format", "unspecified")
    match job.kind:
        case "train":
            _train(learner, job)
            return None, None
        case "evaluate":
            with _examples(learner, job, "evaluate") as examples:
                metrics = request.get("metrics", ())
                return Evaluation(learner, examples, metrics, job.check).run(), None
        case "predict":
            return None, writing.predictions(_predict(learner, job, kind), kind, job.check)
        case "export":
            with memfds.writing() as memfd:
                file: Any = writing.Sink(memfd)
                checkpoint.export(learner, request["optimizer_state"], kind, file)
            return None, memfd
    hint = "upgrade gpud for the learner's interpreter"
    raise DaemonError(f"this worker does not know the job {job.kind}", hint)


@contextlib.contextmanager
def _examples(learner: Learner, job: Job, purpose: str) -> Iterator[Examples | Loaded]:
    named = job.request["validation" if purpose == "validate" else "data"]
    if named.get("function"):
        with _loaded(learner, job, named, purpose) as loaded:
            yield loaded
    else:
        batch_size = job.request["batch_size"] or inference.BATCH_SIZE
        yield Examples(learner, *data.read_examples(named, job.files), batch_size)


@contextlib.contextmanager
def _loaded(learner: Learner, job: Job, named: dict[str, Any], purpose: str) -> Iterator[Loaded]:
    with Loader(job.files[named["handle"]], named["function"], job.request, purpose) as loader:
        yield Loaded(learner, loader, named, purpose == "train" and not learner.place.step)


def _train(learner: Learner, job: Job) -> None:
    recipe = Recipe.of(job.request)
    saving.check_paths(recipe)
    with _undone_without_a_step(learner), contextlib.ExitStack() as stack:
        examples, validation = stack.enter_context(_examples(learner, job, "train")), None
        if job.request["validation"]:
            held_out = stack.enter_context(_examples(learner, job, "validate"))
            validation = Evaluation(learner, held_out, recipe.metrics, job.check)
            # A lazy layer would draw its weights before its time.
            is_lazy = any(map(torch.nn.parameter.is_lazy, learner.model.parameters()))
            if isinstance(held_out, Loaded) and not is_lazy:
                # Its faults must show before an epoch is spent. Arrays have been checked whole.
                validation.try_one_batch()
        order: Order
        if isinstance(examples, Loaded):
            order = LoaderOrder(learner, examples, recipe.restart, job.check)
        else:
            order = RowOrder(learner, examples, job.request, recipe.restart)
        stack.callback(order.close)
        loop.train(learner, job, recipe, examples, order, validation)


@contextlib.contextmanager
def _undone_without_a_step(learner: Learner) -> Iterator[None]:
    """A call that is refused, or stopped before its first step, must not lose the place."""
    before = vars(learner) | {"place": copy.copy(learner.place)}
    state = randomness.save(learner.device)
    try:
        yield
    finally:
        if learner.place.step == before["place"].step:
            learner.__dict__ = before
            randomness.restore(state, learner.device)


def _predict(learner: Learner, job: Job, kind: str) -> Any:
    named = job.request["data"]
    if named.get("function"):
        with _loaded(learner, job, named, "predict") as loaded:
            return _joined(learner, loaded.outputs(job.check), None, kind)
    inputs = Inputs(learner, data.read_inputs(named, job.files), learner.forward)
    batches = inputs.in_order(job.request["batch_size"] or inference.BATCH_SIZE, job.check)
    outputs = ((learner.forward(inputs.take(rows)), len(rows)) for rows in batches)
    return _joined(learner, outputs, len(inputs.column), kind)


def _joined(
    learner: Learner, batches: Iterable[tuple[Any, int]], examples: int | None, kind: str
) -> Any:
    """All outputs, as a file of this format takes them. The first batch shows if it cannot."""
    joiner, is_first = inference.Joiner(examples), True
    with randomness.preserved(learner.device), modes.evaluating(learner.model):
        for outputs, length in batches:
            outputs = results.predictions(outputs, is_one_wanted=kind in ("npy", "csv"))
            if is_first:
                writing.name_outputs(outputs, kind)
            if kind not in ("safetensors", "pt"):
                outputs = map_leaves(_widened, outputs)
            joiner.add(outputs, length)
            outputs, is_first = None, False
    return joiner.whole(is_marked=False)


def _widened(value: Any) -> Any:
    """Done for each batch, since all at once would take a second copy."""
    return formats.widened(value) if isinstance(value, torch.Tensor) else value


def predict(
    learner: Learner,
    column: data.Column,
    batch_size: int,
    check: Callable[[], None],
    is_marked: bool = False,
) -> Any:
    inputs = Inputs(learner, column, learner.forward)
    batches = ((inputs.take(rows), len(rows)) for rows in inputs.in_order(batch_size, check))
    with randomness.preserved(learner.device):
        return inference.predict(learner.model, batches, len(column), learner.forward, is_marked)


def _build(job: Job) -> tuple[Learner, dict[str, list[str]] | None]:
    model = job.request
    sys.path[:0] = model["import_path"]
    weights, entry = model["weights"], model["entry"] or "build"
    saved = Checkpoint(job.files[weights], model.get("partial_weights", False)) if weights else None
    settings = _settings(model, saved)
    if model["seed"] is not None:
        # The source may draw numbers as it runs, before the entry point is called.
        randomness.seed(model["seed"])
    # Under an absolute path, a snapshot would take the source for a module that can be imported.
    folder = next((os.path.relpath(each) for each in model["import_path"] if each), None)
    source = Source.read(job.files[model["source"]], folder=folder)
    args = (saved.args_of(entry) if saved else {}) | model.get("args", {})
    learner = Learner(source, entry, args, settings, model["seed"])
    learner.prefers_own_loss = model["loss"] is None and (saved is None or saved.prefers_own_loss)
    unmatched = saved.load_into(learner) if saved else None
    learner.origin = learner.origin or generators.plain(generators.states(generators.GLOBAL))
    return learner, unmatched


def _settings(model: dict[str, Any], saved: Checkpoint | None) -> Settings:
    """What the request gives, else what the resumed learner had, else the default."""
    defaults = {"loss": "cross-entropy", "precision": "fp32", "optimizer": {"kind": "adam"}}
    settings: dict[str, Any] = defaults | (saved.settings if saved else {})
    given = {key: value for key, value in (model["optimizer"] or {}).items() if value not in _UNSET}
    kind = settings["optimizer"]["kind"]
    if saved and saved.settings and given.get("kind", kind) != kind:
        raise InvalidRequest(
            f"{saved.name} holds the state of the optimiser {kind}, not {given['kind']}",
            "leave the optimiser unset, or export the weights without optimiser state",
        )
    settings |= {key: model[key] for key in ("loss", "precision") if model[key] not in _UNSET}
    return Settings(**settings | {"optimizer": settings["optimizer"] | given})
