"""Saves and loads a learner: its state_dict and, under "gpud.", its training state.

Files outlive a release, so a change to what is stored needs a new format, with this one still read.
"""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import IO, Any

import torch

from gpud._system.errors import InvalidRequest
from gpud._training import attributes, formats, randomness, safetensors, writing
from gpud._training.learner import Learner, Place
from gpud._training.schedules import Schedule
from gpud._wire.faults import listing
from gpud._wire.job import File

_FORMAT = 1
_OWN = "gpud."
_OTHER_MODEL = "use the source and entry point that these weights came from"
_OR_A_PART = ", or load the parts that match, as with --partial-weights"
#: The learner's attributes that are stored as they are. A file of the first release has none.
_PLAIN = ("origin", "bookmark", "best")
#: What torch.compile and DataParallel put before every name.
_WRAPPERS = ("module.", "_orig_mod.")


def export(learner: Learner, with_optimizer: bool, kind: str, file: IO[bytes]) -> None:
    tensors, metadata = dict(learner.model.state_dict()), {"format": "pt"}
    if with_optimizer:
        own = {f"random.{name}": each for name, each in randomness.save(learner.device).items()}
        own["shuffler"] = learner.shuffler
        for name, parameter in learner.model.named_parameters():
            state = learner.optimizer.state.get(parameter, {}) if learner.optimizer else {}
            own |= {f"optimizer.{name}.{k}": v for k, v in state.items() if v is not None}
        changed, parts = (
            attributes.changed(learner.model, learner.built) if learner.built else ({}, [])
        )
        own |= {f"attributes.{number}": each for number, each in enumerate(parts)}
        tensors |= {_OWN + name: tensor for name, tensor in own.items()}
        place = asdict(learner.place)
        facts = {
            "format": _FORMAT,
            "settings": asdict(learner.settings),
            # Apart from the place, so that a release that does not know it can read the rest.
            "data": place.pop("data"),
            "place": place,
            "scaler": learner.scaler and learner.scaler.state_dict(),
            "entry": learner.entry,
            "attributes": changed,
            "prefers_own_loss": learner.prefers_own_loss,
            "schedule": learner.schedule and asdict(learner.schedule),
        }
        metadata["gpud"] = json.dumps(facts | {name: getattr(learner, name) for name in _PLAIN})
    writing.write_named(file, tensors, kind, metadata)


class Checkpoint:
    def __init__(self, file: File, is_partial: bool) -> None:
        self.name, self._is_partial = file.name, is_partial
        self._tensors, self._metadata = formats.read_weights(file)
        self._facts: dict[str, Any] = (
            {} if is_partial else json.loads(self._metadata.get("gpud", "{}"))
        )
        if self._facts and self._facts.get("format") != _FORMAT:
            raise InvalidRequest(
                f"the optimiser state in {self.name} has format {self._facts.get('format')}, "
                f"and this release reads {_FORMAT}",
                "upgrade gpud for the learner's interpreter",
            )
        #: The exported learner's settings. Empty if the file has only weights.
        self.settings: dict[str, Any] = self._facts.get("settings", {})
        self.prefers_own_loss: bool = self._facts.get("prefers_own_loss", not self._facts)

    def args_of(self, entry: str) -> dict[str, str]:
        """The arguments that the exported learner's model had, if this entry built it."""
        saved, args = self._facts.get("entry") or (None, {})
        return dict(args) if saved == entry else {}

    def load_into(self, learner: Learner) -> dict[str, list[str]] | None:
        """For a partial load, returns the JSON form of `Unmatched`."""
        unmatched = self._load_weights(learner.model)
        if self._facts:
            self._load_training(learner)
        return unmatched if self._is_partial else None

    def _load_training(self, learner: Learner) -> None:
        for name in _PLAIN:
            setattr(learner, name, self._facts.get(name))
        if schedule := self._facts.get("schedule"):
            learner.schedule = Schedule(**schedule)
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
        changed = self._facts.get("attributes", {})
        attributes.restore(learner.model, changed, self._under("attributes."), learner.device)
        randomness.restore(self._under("random."), learner.device)

    def _under(self, prefix: str) -> dict[str, torch.Tensor]:
        prefix = _OWN + prefix
        return {k.removeprefix(prefix): v for k, v in self._tensors.items() if k.startswith(prefix)}

    def _load_weights(self, model: torch.nn.Module) -> dict[str, list[str]]:
        wanted = model.state_dict(keep_vars=True)
        weights = {k: v for k, v in self._tensors.items() if not k.startswith(_OWN)}
        for prefix in _WRAPPERS * 2:
            if not weights.keys() & wanted and all(name.startswith(prefix) for name in weights):
                weights = {name.removeprefix(prefix): each for name, each in weights.items()}
        # The safetensors library stores tied weights under only one of their names.
        present = {id(wanted[name]): tensor for name, tensor in weights.items() if name in wanted}
        weights = {k: present[id(v)] for k, v in wanted.items() if id(v) in present} | weights
        missing = [name for name in wanted if name not in weights]
        unused = [name for name in weights if name not in wanted]
        misfits = {
            k: why for k in wanted if k in weights and (why := _misfit(weights[k], wanted[k]))
        }
        fitting = {k: v for k, v in weights.items() if k in wanted and k not in misfits}
        problems = [f"it lacks {listing(missing, 4)}"] if missing else []
        problems += [f"the model has no {listing(unused, 4)}"] if unused else []
        problems = problems or [f'"{name}" has {why}' for name, why in misfits.items()][:1]
        if problems and not (self._is_partial and fitting):
            message = f"{self.name} does not fit the model: {', and '.join(problems)}"
            is_hopeless = self._is_partial or not fitting
            raise InvalidRequest(message, _OTHER_MODEL + ("" if is_hopeless else _OR_A_PART))
        model.load_state_dict(fitting, strict=not self._is_partial)
        return {"missing": missing, "mismatched": list(misfits), "unused": unused}


def _misfit(theirs: object, ours: object) -> str | None:
    if not isinstance(ours, torch.Tensor):  # a module's extra state
        return None
    if not isinstance(theirs, torch.Tensor):
        return f"the type {type(theirs).__name__}"
    if theirs.dtype is safetensors.PACKED and ours.dtype is not safetensors.PACKED:
        return f"the type F4, which cannot be converted to {ours.dtype}"
    if not torch.nn.parameter.is_lazy(ours) and ours.shape != theirs.shape:
        return f"the shape {tuple(theirs.shape)}, not {tuple(ours.shape)}"
    return None
