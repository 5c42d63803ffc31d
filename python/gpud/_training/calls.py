"""Performs each typed job: build, train, evaluate, predict and export."""

from __future__ import annotations

import io
import sys
import zipfile
from collections.abc import Callable
from typing import Any

import torch

from gpud._system import memfds, memory
from gpud._system.datagrams import Fd
from gpud._system.errors import DaemonError, InvalidRequest
from gpud._training import checkpoint, data, formats, inference, loop, randomness
from gpud._training.checkpoint import Checkpoint
from gpud._training.feed import Examples, Inputs
from gpud._training.learner import Learner, Settings
from gpud._training.source import Source
from gpud._wire.faults import listing
from gpud._wire.job import Job

_UNSET = (None, "unspecified")


def perform(root: list[object], job: Job) -> tuple[object, Fd | None]:
    """The job's result, and the file that it made."""
    if job.kind == "build":
        root[:] = [_build(job)]
        return None, None
    learner, request = next(iter(root), None), job.request
    if not isinstance(learner, Learner):
        raise DaemonError(
            "this learner was not made from a model's source",
            "call it from the Python program that made it, or make one with `gpud create`",
        )
    batch_size = request.get("batch_size") or inference.BATCH_SIZE

    def examples(which: str) -> Examples:
        return Examples(learner, *data.read_examples(request[which], job.files))

    match job.kind:
        case "train":
            training, validation = (
                examples("data"),
                request["validation"] and examples("validation"),
            )
            loop.train(learner, job, training, validation, batch_size)
            return None, None
        case "evaluate":
            return examples("data").evaluate(batch_size, job.check), None
        case "predict":
            column = data.read_inputs(request["data"], job.files)
            return None, memfds.write(_as_file(predict(learner, column, batch_size, job.check)))
        case "export":
            return None, memfds.write(checkpoint.export(learner, request["optimizer_state"]))
    hint = "upgrade gpud for the learner's interpreter"
    raise DaemonError(f"this worker does not know the job {job.kind}", hint)


def predict(
    learner: Learner,
    column: data.Column,
    batch_size: int,
    check: Callable[[], None],
    is_marked: bool = False,
) -> Any:
    inputs = Inputs(learner, column)
    batches = ((inputs.take(rows), len(rows)) for rows in inputs.in_order(batch_size, check))
    with randomness.preserved(learner.device):
        return inference.predict(learner.model, batches, len(column), learner.forward, is_marked)


def _as_file(outputs: object) -> list[bytes | memoryview]:
    """An .npy of one tensor, or an .npz of several, named by their keys and positions."""
    if isinstance(outputs, torch.Tensor):
        return formats.write_npy(outputs)
    named = [(".".join(map(str, place)), each) for place, each in inference.outputs_in(outputs)]
    if len(dict(named)) < len(named):
        message = f"the model's outputs have no distinct names: {listing(n for n, _ in named)}"
        raise InvalidRequest(message, "use keys without dots")
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, tensor in named:
            memory.require(2 * tensor.nbytes)
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                for part in formats.write_npy(tensor):
                    member.write(part)
    return [file.getbuffer()]


def _build(job: Job) -> Learner:
    model = job.request
    sys.path[:0] = model["import_path"]
    saved = Checkpoint(job.files[model["weights"]]) if model["weights"] else None
    settings = _settings(model, saved)
    if model["seed"] is not None:
        # The source may draw numbers as it runs, before the entry point is called.
        randomness.seed(model["seed"])
    source = Source(job.files[model["source"]])
    learner = Learner(source, model["entry"] or "build", settings, model["seed"])
    if saved:
        saved.load_into(learner)
    return learner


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
