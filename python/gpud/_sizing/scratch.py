"""Estimates the memory that a kernel uses within one operator, where no trace can see it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

#: How many tensors as large as its input each of these makes before it reduces them.
_REDUCTIONS = {
    "aten::logsumexp": 1,
    "aten::mse_loss": 1,
    "aten::smooth_l1_loss": 1,
    "aten::huber_loss": 1,
    "aten::binary_cross_entropy_with_logits": 2,
}


def scratch_bytes(operator: str, args: Sequence[Any], result: Any) -> int:
    """What the operator holds at its peak, beyond its inputs and its results."""
    if operator in _REDUCTIONS:
        return max(0, _REDUCTIONS[operator] * _size(args[0]) - _size(result))
    if operator == "aten::convolution":
        return _convolution(args[0], args[1], result, args[3:9], None)
    if operator == "aten::convolution_backward":
        return _convolution(args[1], args[2], args[0], args[4:10], args[10])
    if operator == "aten::native_batch_norm_backward" and args[1].device.type == "cpu":
        # This kernel allocates the input's gradient twice.
        return _size(args[1]) if args[-1][0] else 0
    return 0


def _convolution(
    inputs: torch.Tensor,
    weight: torch.Tensor,
    outputs: torch.Tensor,
    settings: Sequence[Any],
    gradients: Sequence[bool] | None,
) -> int:
    """The bytes of the copies that oneDNN and cuDNN make in a layout of their own."""
    x, w, y = _size(inputs), _size(weight), _size(outputs)
    is_channels_last = any(not t.is_contiguous() and t.stride(1) == 1 for t in (inputs, weight))
    is_strided, is_transposed, groups = max(settings[0]) > 1, settings[3], settings[5]
    if inputs.device.type == "cuda":
        if not torch.backends.cudnn.enabled:
            return 0
        # Tensor cores take only channels-last, in half precision or TF32.
        is_tf32 = inputs.dtype == torch.float32 and _has_tf32()
        converts = (inputs.element_size() == 2 or is_tf32) and groups == 1
        return x + w + y if converts and not is_channels_last else 0
    backend = torch._C._select_conv_backend(inputs, weight, None, *settings, None)  # type: ignore[attr-defined,unused-ignore]
    # The backend for oneDNN's transposed convolution has no name in Python.
    if not backend.name.startswith(("Mkldnn", "?") if is_transposed else "Mkldnn"):
        return 0
    if is_channels_last:
        return w
    # An image's few channels are read in place.
    copy = x if inputs.shape[1] > 3 else 0
    if gradients is None:
        return max(copy + w, 2 * y if is_strided and is_transposed else y)
    dx, dw = x * gradients[0], w * gradients[1]
    for_inputs = max(y + w + x, (3 if is_strided and not is_transposed else 2) * x) if dx else 0
    for_weight = dx + max(y + copy + w, 2 * w) if dw else 0
    is_tiny = any(a < b for a, b in zip(inputs.shape[2:], weight.shape[2:], strict=False))
    if dw and is_tiny and torch.backends.cpu.get_cpu_capability() == "AVX2":
        # An image smaller than the kernel takes a general path, with buffers for every thread.
        for_weight = dx + w + 4 * w * torch.get_num_threads()
    return max(0, max(for_inputs, for_weight) - dx - dw)


def _has_tf32() -> bool:
    cudnn: Any = torch.backends.cudnn
    # Once the newer setting has been used, reading the older one is an error.
    precision = getattr(getattr(cudnn, "conv", None), "fp32_precision", None)
    is_allowed = cudnn.allow_tf32 if precision is None else precision == "tf32"
    return bool(is_allowed) and torch.cuda.get_device_capability()[0] >= 8


def _size(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()
