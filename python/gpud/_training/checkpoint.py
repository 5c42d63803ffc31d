"""Saves and loads a learner as safetensors: its state_dict and, under "gpud.", its training state.

Files outlive a release, so a change to what is stored needs a new format, with this one still read.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

import torch

from gpud._system.errors import InvalidRequest
from gpud._training import formats, randomness, safetensors
from gpud._training.learner import Learner, Place
from gpud._wire.faults import listing
from gpud._wire.job import File

_FORMAT = 1
_OWN = "gpud."
_OTHER_MODEL = "use the source and entry point that these weights came from"


def export(learner: Learner, with_optimizer: bool) -> Iterator[bytes | memoryview]:
    tensors, metadata = dict(learner.model.state_dict()), {"format": "pt"}
    if with_optimizer:
        own = {f"random.{name}": each for name, each in randomness.save(learner.device).items()}
        own["shuffler"] = learner.shuffler
        for name, parameter in learner.model.named_parameters():
            state = learner.optimizer.state.get(parameter, {}) if learner.optimizer else {}
            own |= {f"optimizer.{name}.{k}": v for k, v in state.items() if v is not None}
        tensors |= {_OWN + name: tensor for name, tensor in own.items()}
        place = asdict(learner.place)
        facts = {
            "format": _FORMAT,
            "settings": asdict(learner.settings),
            # Apart from the place, so that a release that does not know it can read the rest.
            "data": place.pop("data"),
            "place": place,
            "scaler": learner.scaler and learner.scaler.state_dict(),
        }
        metadata["gpud"] = json.dumps(facts)
    return safetensors.write(tensors, metadata)


class Checkpoint:
    def __init__(self, file: File) -> None:
        self.name = file.name
        self._tensors, self._metadata = formats.read_weights(file)
        self._facts: dict[str, Any] = json.loads(self._metadata.get("gpud", "{}"))
        if self._facts and self._facts.get("format") != _FORMAT:
            raise InvalidRequest(
                f"the optimiser state in {self.name} has format {self._facts.get('format')}, "
                f"and this release reads {_FORMAT}",
                "upgrade gpud for the learner's interpreter",
            )
        #: The exported learner's settings. Empty if the file has only weights.
        self.settings: dict[str, Any] = self._facts.get("settings", {})

    def load_into(self, learner: Learner) -> None:
        self._load_weights(learner.model)
        if not self._facts:
            return
        learner.place = Place(**self._facts["place"], data=self._facts.get("data"))
        learner.shuffler = self._tensors[f"{_OWN}shuffler"].clone()
        if learner.optimizer:
            names = {name: at for at, (name, _) in enumerate(learner.model.named_parameters())}
            state: dict[int, dict[str, torch.Tensor]] = {}
            for key, tensor in self._under("optimizer.").items():
                name, _, field = key.rpartition(".")
                state.setdefault(names[name], {})[field] = tensor.clone()
            learner.optimizer.load_state_dict(learner.optimizer.state_dict() | {"state": state})
        if learner.scaler and self._facts["scaler"]:
            learner.scaler.load_state_dict(self._facts["scaler"])
        randomness.restore(self._under("random."), learner.device)

    def _under(self, prefix: str) -> dict[str, torch.Tensor]:
        prefix = _OWN + prefix
        return {k.removeprefix(prefix): v for k, v in self._tensors.items() if k.startswith(prefix)}

    def _load_weights(self, model: torch.nn.Module) -> None:
        weights = {k: v for k, v in self._tensors.items() if not k.startswith(_OWN)}
        wanted = model.state_dict(keep_vars=True)
        # The safetensors library stores tied weights under only one of their names.
        present = {id(wanted[name]): tensor for name, tensor in weights.items() if name in wanted}
        weights = {k: present[id(v)] for k, v in wanted.items() if id(v) in present} | weights
        problems = []
        if missing := [name for name in wanted if name not in weights]:
            problems.append(f"it lacks {listing(missing, 4)}")
        if extra := [name for name in weights if name not in wanted]:
            problems.append(f"the model has no {listing(extra, 4)}")
        for name in wanted if not problems else ():
            ours, theirs = wanted[name], tuple(weights[name].shape)
            if weights[name].dtype is safetensors.PACKED and ours.dtype is not safetensors.PACKED:
                problems = [f'"{name}" has the type F4, which cannot be converted to {ours.dtype}']
                break
            if not torch.nn.parameter.is_lazy(ours) and ours.shape != theirs:
                problems = [f'"{name}" has the shape {theirs}, not {tuple(ours.shape)}']
                break
        if problems:
            message = f"{self.name} does not fit the model: {', and '.join(problems)}"
            raise InvalidRequest(message, _OTHER_MODEL)
        model.load_state_dict(weights)
