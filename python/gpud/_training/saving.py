"""Writes the files of a training call: its checkpoints, and the weights that validate best."""

from __future__ import annotations

import contextlib
import copy
import os
from typing import Any

import torch

from gpud._system.datagrams import Fd
from gpud._system.errors import InvalidRequest
from gpud._system.whole_files import Draft
from gpud._training import checkpoint
from gpud._training.evaluation import Evaluation
from gpud._training.learner import Learner
from gpud._training.recipe import Recipe
from gpud._wire.faults import listing
from gpud._wire.job import File

#: The daemon has refused the suffixes of other formats.
_FORMATS = {".pt": "pt", ".pth": "pt", ".npz": "npz"}


def check_paths(recipe: Recipe) -> None:
    paths = [path for path in (recipe.checkpoint, recipe.best) if path]
    if len(set(map(os.path.realpath, paths))) < len(paths):
        message = "the checkpoint and the best weights would be the same file"
        raise InvalidRequest(message, "give each its own")
    for path in paths:
        with Draft(path):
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
        self._validation = validation
        #: The score of the weights in the file, once this call knows it.
        self._best: float | None = None

    def keep_if_best(self, validation: dict[str, Any]) -> bool:
        if not (path := self._recipe.best) or (score := self._score(validation)) is None:
            return False
        if os.path.exists(path):
            if self._best is None and self._learner.best == {"path": path}:
                self._best = self._score_file(path)
            if self._best is not None and score <= self._best:
                return False
        self._write(path, with_optimizer=False)
        self._learner.best, self._best = {"path": path}, score
        return True

    def _score(self, validation: dict[str, Any]) -> float | None:
        """Higher is better."""
        value = (validation | validation["metrics"]).get(self._figure)
        return None if value is None else float(self._sign * value)

    def _score_file(self, path: str) -> float | None:
        """Validates an earlier call's weights afresh, since nothing shows if the data is the same.

        None if the file no longer has weights of this model.
        """
        model = self._learner.model
        present = model.state_dict()
        for name, value in present.items():
            is_tensor = isinstance(value, torch.Tensor)
            present[name] = value.to("cpu", copy=True) if is_tensor else copy.deepcopy(value)
        try:
            return self._score(self._validation.run()) if self._load(path) else None
        finally:
            model.load_state_dict(present)

    def _load(self, path: str) -> bool:
        try:
            with contextlib.closing(Fd(os.open(path, os.O_RDONLY))) as fd:
                saved = checkpoint.Checkpoint(File(path, fd), is_partial=True)
                return not any((saved.load_into(self._learner) or {}).values())
        except InvalidRequest:
            return False

    def is_due(self, ends_epoch: bool, is_last: bool) -> bool:
        every = self._recipe.checkpoint_steps
        is_turn = self._learner.place.step % every == 0 if every else ends_epoch
        return bool(self._recipe.checkpoint) and (is_turn or is_last)

    def write_checkpoint(self) -> None:
        self._write(str(self._recipe.checkpoint), with_optimizer=True)

    def _write(self, path: str, with_optimizer: bool) -> None:
        kind = _FORMATS.get(os.path.splitext(path)[1].lower(), "safetensors")
        with Draft(path) as draft, draft.explaining():
            with open(draft.fd.fileno(), "wb", closefd=False) as file:
                checkpoint.export(self._learner, with_optimizer, kind, file)
            draft.commit()
