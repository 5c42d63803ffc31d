"""Tells the user when a cell sets a variable that the preloaded libraries have read already."""

from __future__ import annotations

import os
import sys

_LIBRARIES = ("numpy", "torch")
_READ_AT_IMPORT = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "TORCH_LOGS")


class Preloaded:
    def __init__(self) -> None:
        """Make it before any of the user's code has run."""
        self._libraries = " and ".join(each for each in _LIBRARIES if each in sys.modules)
        self._before: dict[str, str | None] = {}

    def before_cell(self) -> None:
        if self._libraries:
            self._before = {name: os.environ.get(name) for name in _READ_AT_IMPORT}

    def after_cell(self) -> None:
        if changed := [name for name, was in self._before.items() if os.environ.get(name) != was]:
            print(
                f"gpud: {self._libraries} will not see {', '.join(changed)}, having been imported "
                "before the first cell. Set it where Jupyter starts, or set `GPUD_PRELOAD=` there.",
                file=sys.stderr,
            )
