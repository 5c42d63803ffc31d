"""Enters a torch function mode for the rest of a thread's life."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

_torch: Any = torch
_thread = threading.local()


def enter_for_good(mode: type[TorchFunctionMode]) -> None:
    """Puts the mode below those of any open `with` blocks, which pop theirs from the top."""
    stack = _torch.overrides._get_current_function_mode_stack()
    if any(type(each) is mode for each in stack):
        return
    # torch keeps the default device's mode at the very bottom.
    above = [each for each in stack if not isinstance(each, DeviceContext)]
    for _ in above:
        _torch._C._pop_torch_function_stack()
    for each in (mode(), *above):
        _torch._C._push_on_torch_function_stack(each)
    if threading.get_ident() != threading.main_thread().ident and not vars(_thread):
        _thread.leaving = _ModeCleanup()


class _ModeCleanup:
    """Pops a thread's modes as it ends. torch does so after the join, which aborts an exit."""

    def __init__(self) -> None:
        self._owner = threading.get_ident()

    def __del__(self, current: Any = threading.get_ident) -> None:
        while current() == self._owner and _torch._C._len_torch_function_stack():
            _torch._C._pop_torch_function_stack()
