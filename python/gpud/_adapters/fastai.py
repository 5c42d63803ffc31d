"""Adapts fastai and fastcore: `L` lists, `defaults`, and data loaders that have no device."""

from __future__ import annotations

import os
import sys
from typing import Any

from gpud._adapters import Adapter
from gpud._adapters.protocols import Pickler

#: What a `Learner` notes during a pass over its data.
_OF_A_PASS = frozenset(
    {"epoch", "n_epoch", "iter", "n_iter", "train_iter", "pct_train", "final_record"}
    | {"dl", "xb", "yb", "pred", "loss", "loss_grad"}
)
#: fastai's own kinds of these begin each pass afresh.
_RESETTING = frozenset({"Callback", "Metric", "DataLoader", "RandTransform"})


def _is_exactly(obj: object, module: str, name: str) -> bool:
    return type(obj) is getattr(sys.modules.get(module), name, None)


class Fastai(Adapter):
    module = "fastcore.basics"

    def elements(self, obj: Any) -> list[Any] | None:
        # Only `L` itself: its subclasses, such as TfmdLists, are whole data sets.
        if _is_exactly(obj, "fastcore.foundation", "L") and isinstance(obj.items, list):
            return obj.items
        return None

    def is_scratch(self, obj: Any, name: str) -> bool:
        own = [each for each in type(obj).__mro__ if each.__module__.startswith("fastai.")]
        names = {each.__name__ for each in own}
        if "Learner" in names:
            return name in _OF_A_PASS
        return not names.isdisjoint(_RESETTING) and (own[0] is type(obj) or "Metric" in names)

    def reduce(self, obj: Any, pickler: Pickler) -> Any:
        loaders = getattr(sys.modules.get("fastai.data.core"), "DataLoaders", None)
        is_hidden = pickler.keep_devices and "GPUD_VISIBLE_DEVICES" in os.environ
        is_loaders = is_hidden and loaders is not None and isinstance(obj, loaders)
        if is_loaders and getattr(obj, "device", None) is None:
            return *object.__reduce_ex__(obj, 2)[:3], None, None, _fill_and_place
        return NotImplemented

    def settings(self) -> dict[str, Any]:
        defaults = getattr(sys.modules.get(self.module), "defaults", None)
        # Lists are copied, so that `defaults.callbacks.append(...)` shows as a change.
        return {
            k: list(v) if type(v) is list else v
            for k, v in getattr(defaults, "__dict__", {}).items()
        }

    def apply_settings(self, changed: dict[str, Any]) -> None:
        vars(sys.modules[self.module].defaults).update(changed)


def _fill_and_place(loaders: Any, state: dict[str, Any]) -> None:
    """Restores the loaders and moves them to the worker's GPU, as `gpud.hide_gpus` promises."""
    vars(loaders).update(state)
    device = sys.modules["fastai.torch_core"].default_device()
    if device.type != "cpu":
        loaders.to(device)


ADAPTER = Fastai()
