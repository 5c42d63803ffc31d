"""Stops Lightning from starting its further ranks by running the caller's script again.

Each such rank would repeat the script from the top, and so make learners of its own. Those can
share a GPU, wait for ever behind this learner, or train on another fold than it does.
"""

from __future__ import annotations

import functools
import shlex
import sys
from typing import Any

from gpud._system import import_hooks
from gpud._system.errors import InvalidRequest

_PACKAGES = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")


def install() -> None:
    for package in _PACKAGES:
        module = f"{package}.strategies.launchers.subprocess_script"
        import_hooks.when_imported(module, functools.partial(_guard, module))


def _guard(module: str) -> None:
    launcher: Any = getattr(sys.modules[module], "_SubprocessScriptLauncher", None)
    if (start := getattr(launcher, "_call_children_scripts", None)) is None:
        return

    # Refuse before Lightning sets the ranks' variables, which would mislead a second attempt.
    def start_unless_several(self: Any) -> None:
        if self.num_processes > 1:
            raise InvalidRequest(
                f"Lightning would run your script again for each of its {self.num_processes} "
                "ranks, and each run would make a learner of its own",
                'pass strategy="ddp_fork" to keep the ranks in this learner, or take the learner '
                f"out of the script and start it with `gpud run --gpus {self.num_processes} -- "
                f"python {shlex.join(sys.argv)}`",
            )
        start(self)

    launcher._call_children_scripts = start_unless_several
