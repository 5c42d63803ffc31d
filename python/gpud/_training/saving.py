"""Writes the files of a training call: its checkpoints, and the weights that validate best."""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterator
from typing import Any, BinaryIO

import torch

from gpud._system.errors import DaemonError, InvalidRequest
from gpud._training import checkpoint
from gpud._training.evaluation import Evaluation
from gpud._training.learner import Learner
from gpud._training.recipe import Recipe
from gpud._wire.faults import listing

#: The daemon has refused the suffixes of other formats.
_FORMATS = {".pt": "pt", ".pth": "pt", ".npz": "npz"}


def check_paths(recipe: Recipe) -> None:
    paths = [path for path in (recipe.checkpoint, recipe.best) if path]
    if len(set(map(os.path.realpath, paths))) < len(paths):
        message = "the checkpoint and the best weights would be the same file"
        raise InvalidRequest(message, "give each its own")
    for path in paths:
        with _draft(path):
            pass


class Saver:
    def __init__(self, learner: Learner, recipe: Recipe, validation: Evaluation | None) -> None:
        self._learner, self._recipe = learner, recipe
        if not (recipe.best and validation):
            return
        ways = {"loss": -1, "min:loss": -1}
        if recipe.best_by not in ways and validation.try_one_batch():
            ways |= {"accuracy": 1, "max:accuracy": 1}
        ways |= {f"{w}:{m}": s for m in recipe.metrics for w, s in (("max", 1), ("min", -1))}
        if recipe.best_by not in ways:
            raise InvalidRequest(
                f'the best weights cannot be chosen by "{recipe.best_by}" here',
                f"use one of {listing(ways)}; --metric adds a function in the model's source",
            )
        self._sign, self._figure = ways[recipe.best_by], recipe.best_by.rpartition(":")[2]
        #: A score from an earlier call counts only if all of this is the same.
        self._contest = [recipe.best, self._figure, self._sign, validation.data.digest()]

    def keep_if_best(self, validation: dict[str, Any]) -> bool:
        path, best = self._recipe.best, self._learner.best
        if not path or (value := (validation | validation["metrics"]).get(self._figure)) is None:
            return False
        score, contest = self._sign * value, [*self._contest, validation["examples"]]
        if best and best["contest"] == contest and score <= best["score"] and os.path.exists(path):
            return False
        self._write(path, with_optimizer=False)
        self._learner.best = {"contest": contest, "score": score}
        return True

    def is_due(self, ends_epoch: bool, is_last: bool) -> bool:
        every = self._recipe.checkpoint_steps
        is_turn = self._learner.place.step % every == 0 if every else ends_epoch
        return bool(self._recipe.checkpoint) and (is_turn or is_last)

    def write_checkpoint(self) -> None:
        # A finite loss can have a gradient that is not, and only the next loss would show it.
        for name, parameter in self._learner.model.named_parameters():
            if not torch.nn.parameter.is_lazy(parameter) and _has_nan(parameter):
                raise DaemonError(
                    f'the parameter "{name}" has a NaN after step {self._learner.place.step}, '
                    "so no checkpoint was written",
                    "go on from the last one; --clip stops at such a gradient before its update",
                )
        self._write(str(self._recipe.checkpoint), with_optimizer=True)

    def _write(self, path: str, with_optimizer: bool) -> None:
        kind = _FORMATS.get(os.path.splitext(path)[1].lower(), "safetensors")
        with _draft(path) as file:
            checkpoint.export(self._learner, with_optimizer, kind, file)
            file.flush()
            os.fsync(file.fileno())
            os.replace(file.name, os.path.realpath(path))


def _has_nan(parameter: torch.Tensor) -> bool:
    return parameter.requires_grad and bool(parameter.isnan().any())


@contextlib.contextmanager
def _draft(path: str) -> Iterator[BinaryIO]:
    """A new file beside `path`, which is removed unless the block has renamed it."""
    real = os.path.realpath(path)
    name = os.path.join(os.path.dirname(real), f".gpud-{secrets.token_hex(6)}")
    try:
        old = os.stat(real) if os.path.lexists(real) else None
        if path.endswith("/") or (old and not stat.S_ISREG(old.st_mode)):
            raise OSError(errno.EINVAL, "it is not a plain file")
        # A rename ignores the file's own permissions, and `access` lets root write anything.
        if old and not (old.st_mode & 0o222 and os.access(real, os.W_OK)):
            raise OSError(errno.EACCES, "it is read-only")
        with open(name, "xb") as file:
            try:
                if old:
                    with contextlib.suppress(OSError):
                        os.fchown(file.fileno(), -1, old.st_gid)
                    os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
                yield file
            finally:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(name)
    except OSError as error:
        raise DaemonError(
            f"cannot write {path}: {error.strerror}",
            "name a file in a directory that exists, has room, and that you can write; "
            "the learner is intact",
        ) from None
