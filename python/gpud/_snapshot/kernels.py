"""Saves the choices of kernels in `torch.backends`, besides those that travel with each call."""

from __future__ import annotations

from typing import Any

import torch

_ATTENTION = ("flash", "mem_efficient", "math", "cudnn", "overrideable", "fa3")
_OTHERS = (
    "cublas_allow_bf16_reduced_precision_reduction",
    "cublas_allow_fp16_accumulation",
    "cublas_allow_fp16_reduced_precision_reduction",
    "deterministic_fill_uninitialized_memory",
    "math_sdp_allow_fp16_bf16_reduction",
    "mkldnn_deterministic",
    "mkldnn_enabled",
    "nnpack_enabled",
    "qengine",
    "sdp_priority_order",
)
#: The setter for each getter in `torch._C`. Older versions lack some.
_SETTERS = {f"_get_{name}_sdp_enabled": f"_set_sdp_use_{name}" for name in _ATTENTION} | {
    f"_get_{name}": f"_set_{name}" for name in _OTHERS
}


def read() -> dict[str, Any]:
    return {name: getattr(torch._C, name)() for name in _SETTERS if hasattr(torch._C, name)}


def apply(saved: dict[str, Any]) -> None:
    for name, now in read().items():
        if (value := saved.get(name, now)) != now:
            getattr(torch._C, _SETTERS[name])(*(value if type(value) is tuple else (value,)))
