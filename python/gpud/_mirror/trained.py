"""Notices `zero_grad()` and other resets of a module's model that a learner has trained."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from typing import Any

from gpud._links import kinds
from gpud._links.stale import Gradients
from gpud._mirror import own_modules, variables
from gpud._mirror.own_modules import OwnModule
from gpud._mirror.variables import Edit, Path


def note(gradients: Gradients, own: OwnModule, path: Path) -> None:
    """Notes that the model at this path has become the learner's own."""
    if (sight := own.now.at(path)) is not None:
        for at, part in ((path, sight), *sight.walk(path)):
            array = kinds.of(type(part.obj)).array
            if (
                array
                and kinds.is_model(part.obj)
                and part.obj.requires_grad
                and not part.is_skipped
            ):
                array.set_outdated(part.obj, True)
                gradients.in_modules.setdefault((own.name, at), (weakref.ref(part.obj), None))
    weights = {id(find()) for find, _ in gradients.in_modules.values()}
    for each in list(own_modules.known.values()):
        for _, part in each.now.walk():
            adapter = kinds.of(type(part.obj)).adapter
            is_optimizer = adapter is not None and adapter.is_optimizer(part.obj)
            if is_optimizer and any(id(inner.obj) in weights for _, inner in part.walk()):
                gradients.optimizers[part.obj] = each.name


def without_state(gradients: Gradients) -> list[tuple[str, Any]]:
    """The optimisers on which `state.clear()` would not show, each with its module."""
    return [(name, each) for each, name in gradients.optimizers.items() if not each.state]


def expose_resets(optimizer: Any) -> None:
    adapter: Any = kinds.of(type(optimizer)).adapter
    adapter.expose_resets(optimizer)


def is_placeholder(edit: Edit) -> bool:
    """Whether `expose_resets` has made it. It would wipe the state in any other learner."""
    is_state = edit.path[-1] == "state" and edit.how != "set" and type(edit.value) is dict
    return (
        is_state
        and bool(edit.value)
        and all(kinds.is_model(k) and v == {} for k, v in edit.value.items())
    )


def hold(gradients: Gradients) -> None:
    """After a call, which may have given any of them a gradient."""
    for key, (find, held) in list(gradients.in_modules.items()):
        if held is None and (array := kinds.of(type(weight := find())).array):
            gradients.in_modules[key] = find, array.hold_gradient(weight)


def take_cleared(gradients: Gradients) -> Iterator[tuple[str, Edit]]:
    for (module, path), (find, held) in list(gradients.in_modules.items()):
        if how := held and held.clearing():
            weight = find()
            if variables.look_up(sys.modules.get(module), path) is not weight:
                del gradients.in_modules[module, path]
            else:
                gradients.in_modules[module, path] = find, None
                yield module, Edit(path, "clear", how)
