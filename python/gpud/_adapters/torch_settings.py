"""torch's global settings and random generators, as they follow a caller into its worker."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable
from typing import Any

import torch

_torch: Any = torch
_C: Any = torch._C
_cuda: Any = torch.cuda


def _precision() -> Any:
    try:
        return torch.get_float32_matmul_precision(), _C._get_cudnn_allow_tf32()
    except RuntimeError:
        # torch refuses its older questions once the newer `fp32_precision` settings are in use.
        return {where: _C._get_fp32_precision_getter(*where) for where in _PRECISIONS}


def _set_precision(precision: Any) -> None:
    if isinstance(precision, dict):
        for where, value in precision.items():
            _C._set_fp32_precision_setter(*where, value)
    else:
        torch.set_float32_matmul_precision(precision[0])
        _C._set_cudnn_allow_tf32(precision[1])


_PRECISIONS = [("generic", "all"), *(("cuda", op) for op in ("all", "matmul", "conv", "rnn"))]


def _determinism() -> tuple[bool, bool]:
    return _C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()


def _autocast() -> Any:
    on = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    return [(kind, torch.get_autocast_dtype(kind)) for kind in on]


def _default_device() -> Any:
    return getattr(getattr(_torch._GLOBAL_DEVICE_CONTEXT, "device_context", None), "device", None)


def _flag(name: str) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    return getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}")


_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
    "precision": (_precision, _set_precision),
    "dtype": (torch.get_default_dtype, _torch.set_default_dtype),
    "device": (_default_device, _torch.set_default_device),
    "determinism": (
        _determinism,
        lambda on: torch.use_deterministic_algorithms(on[0], warn_only=on[1]),
    ),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "anomaly": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    **{name: _flag(name) for name in ("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic")},
}

#: The `with` blocks that the caller is inside, entered here too until it has left them.
_blocks = contextlib.ExitStack()


def read() -> dict[str, Any]:
    settings = {name: get() for name, (get, _) in _SETTINGS.items()}
    settings["blocks"] = (torch.is_inference_mode_enabled(), torch.is_grad_enabled(), _autocast())
    return settings


def apply(changed: dict[str, Any]) -> None:
    for name, (get, assign) in _SETTINGS.items():
        if name in changed and changed[name] != get():
            assign(changed[name])
    if "blocks" in changed:
        inference, grad, autocast = changed["blocks"]
        _blocks.close()
        if inference:
            _blocks.enter_context(torch.inference_mode())
        _blocks.enter_context(torch.set_grad_enabled(grad))
        for kind, dtype in autocast:
            # Its cache of cast weights would outlast the caller's block, and miss their updates.
            _blocks.enter_context(torch.autocast(kind, dtype, cache_enabled=False))


class Generator:
    """The CPU's generator and the first GPU's. A process without CUDA only passes the GPU's on."""

    module = "torch"

    def __init__(self) -> None:
        #: The GPU's seed or state, as last set by the user or by a worker.
        self._gpu: int | bytes | None = None
        self._last_seeding: object = None

    def mark(self) -> object:
        state = torch.default_generator.get_state()
        return ctypes.string_at(state.data_ptr(), state.numel()), self._gpu_state()

    get = mark

    def set(self, state: Any) -> None:
        cpu, gpu = state
        torch.default_generator.set_state(_tensor(cpu))
        if gpu is None or gpu == self._gpu_state():
            return
        # Both wait for CUDA to be initialised, and do not initialise it.
        if isinstance(gpu, int):
            torch.cuda.manual_seed_all(gpu)
        elif _cuda.is_initialized() or self._gpu is None:
            torch.cuda.set_rng_state(_tensor(gpu), 0)
        self._gpu_state()
        self._gpu = gpu

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def draw(self) -> int:
        return int(torch.randint(1 << 62, (), device="cpu"))

    def _gpu_state(self) -> int | bytes | None:
        if _cuda.is_initialized():
            return bytes(_cuda.default_generators[0].get_state().tolist())
        # torch.manual_seed leaves a closure, to be called when CUDA is initialised.
        calls = [call for call in _cuda._lazy_seed_tracker.get_calls() if call]
        if calls and calls[-1] is not self._last_seeding:
            self._last_seeding, seeding = calls[-1], calls[-1][0]
            cells = dict(zip(seeding.__code__.co_freevars, seeding.__closure__ or (), strict=True))
            self._gpu = cells["seed"].cell_contents if "seed" in cells else None
        return self._gpu


def _tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


GENERATOR = Generator()
