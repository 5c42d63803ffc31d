"""Holds what gpud knows about PyTorch."""

import sys
from typing import NoReturn

# Before any module here: importing torch applies a caller's settings, which needs them whole.
import torch  # noqa: F401

from gpud._adapters import Adapter
from gpud._system.errors import UPGRADED


class _Refusing(Adapter):
    """For a process of the first release that imports torch after an upgrade, and looks here."""

    def settings(self, *_: object) -> NoReturn:
        raise sys.modules["gpud"].DaemonError(*UPGRADED)

    reduce = is_data = apply_settings = settings  # type: ignore[assignment]


ADAPTER = _Refusing()
