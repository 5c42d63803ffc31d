"""Notices `zero_grad()` on a module's model that a learner has trained, as for a global's."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator

from gpud._links import kinds
from gpud._links.stale import Gradients
from gpud._mirror import variables
from gpud._mirror.own_modules import OwnModule
from gpud._mirror.variables import Edit, Path


def note(gradients: Gradients, own: OwnModule, path: Path) -> None:
    """Notes that the model at this path has become the learner's own."""
    if (sight := own.now.at(path)) is not None:
        for at, part in ((path, sight), *sight.walk(path)):
            is_weight = kinds.of(type(part.obj)).array and kinds.is_model(part.obj)
            if is_weight and part.obj.requires_grad and not part.is_skipped:
                gradients.in_modules.setdefault((own.name, at), (weakref.ref(part.obj), None))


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
