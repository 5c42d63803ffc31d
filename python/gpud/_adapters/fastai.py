"""fastai and fastcore: `L`, `defaults`, and data loaders that were built without a GPU in sight."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, Any

from gpud._adapters import Adapter

if TYPE_CHECKING:
    from gpud._wire.pickling import Pickler


def _is_exactly(obj: object, module: str, name: str) -> bool:
    return type(obj) is getattr(sys.modules.get(module), name, None)


class Fastai(Adapter):
    module = "fastcore.basics"

    def elements(self, obj: Any) -> list[Any] | None:
        # Its subclasses, such as TfmdLists, are whole data sets.
        if _is_exactly(obj, "fastcore.foundation", "L") and isinstance(obj.items, list):
            return obj.items
        return None

    def reduce(self, obj: Any, pickler: Pickler) -> Any:
        loaders = getattr(sys.modules.get("fastai.data.core"), "DataLoaders", None)
        is_hidden = pickler.keep_devices and "GPUD_VISIBLE_DEVICES" in os.environ
        if is_hidden and loaders is not None and isinstance(obj, loaders):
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
    """They would have been on the GPU, had the notebook been allowed to see it."""
    vars(loaders).update(state)
    device = sys.modules["fastai.torch_core"].default_device()
    if device.type != "cpu":
        loaders.to(device)


ADAPTER = Fastai()
