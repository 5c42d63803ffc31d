"""Reads and applies torch's global settings and random states, for a worker to match its caller."""

from __future__ import annotations

import contextlib
import ctypes
import os
import struct
import sys
from collections.abc import Callable
from typing import Any

import torch

from gpud._adapters import twister
from gpud._adapters.torch import version
from gpud._system import memory

_torch: Any = torch
_C: Any = torch._C
_cuda: Any = torch.cuda


def _precision() -> Any:
    try:
        return torch.get_float32_matmul_precision(), _C._get_cudnn_allow_tf32()
    except RuntimeError:
        # torch's older getters raise once the newer `fp32_precision` settings are in use.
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
    # Asking about a device by name costs as much as all other settings together.
    if not _C._is_any_autocast_enabled():
        return []
    if version.RELEASE < (2, 4):
        on_cpu = [("cpu", _C.get_autocast_cpu_dtype())] * _C.is_autocast_cpu_enabled()
        return on_cpu + [("cuda", _C.get_autocast_gpu_dtype())] * _C.is_autocast_enabled()
    on = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    return [(kind, torch.get_autocast_dtype(kind)) for kind in on]


def _default_device() -> Any:
    # Through the dict: an attribute that is missing costs an exception.
    return getattr(_torch._GLOBAL_DEVICE_CONTEXT.__dict__.get("device_context"), "device", None)


def _flushes_denormals() -> bool:
    """torch has no getter. It sets a flag of the processor, which Python's floats obey too."""
    return not sys.float_info.min / 2


def _flag(name: str) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    return getattr(_C, f"_get_{name}"), getattr(_C, f"_set_{name}")


def _switch(getter: str, setter: str) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    assign = getattr(_C, setter)
    return getattr(_C, getter), lambda value: assign(*(value if type(value) is tuple else (value,)))


_ATTENTION = ("flash", "mem_efficient", "math", "cudnn", "overrideable", "fa3")
_OTHER_KERNELS = (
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
#: The choices of kernels in `torch.backends`: the setter for each getter. Older versions lack some.
_KERNELS = {f"_get_{name}_sdp_enabled": f"_set_sdp_use_{name}" for name in _ATTENTION} | {
    f"_get_{name}": f"_set_{name}" for name in _OTHER_KERNELS
}

_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
    "precision": (_precision, _set_precision),
    "dtype": (torch.get_default_dtype, _torch.set_default_dtype),
    "device": (_default_device, _torch.set_default_device),
    "determinism": (
        _determinism,
        lambda on: torch.use_deterministic_algorithms(on[0], warn_only=on[1]),
    ),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "denormals": (_flushes_denormals, torch.set_flush_denormal),
    "anomaly": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    **{name: _flag(name) for name in ("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic")},
    **{get: _switch(get, assign) for get, assign in _KERNELS.items() if hasattr(_C, get)},
}

#: The `with` blocks that the caller is inside, entered here too until it has left them.
_blocks = contextlib.ExitStack()


_GETTERS = [
    *(get for get, _ in _SETTINGS.values()),
    *(torch.is_inference_mode_enabled, torch.is_grad_enabled, _autocast),
]
_read: tuple[list[Any], dict[str, Any]] = ([], {})


def read() -> dict[str, Any]:
    """The settings, as the same object while nothing changes, so the caller need not compare."""
    global _read
    if not _read[0]:
        version.require()
    now, (before, settings) = [get() for get in _GETTERS], _read
    if now != before:
        settings = dict(zip(_SETTINGS, now, strict=False), blocks=tuple(now[len(_SETTINGS) :]))
        # This comes back from a worker, and the blocks do not.
        settings["grad"] = torch.is_grad_enabled()
        _read = now, settings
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
            # autocast's cache would outlast the caller's block, and miss updates to the weights.
            _blocks.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
    elif "grad" in changed:
        _C._set_grad_enabled(changed["grad"])


#: The layout of a generator's state in `get_state`'s result, and in `at::CPUGeneratorImpl`.
_STATE = struct.Struct("@QiiQ624Qdddi4xf?3x")
_ENGINE = struct.Struct("@Qi?I624I4xf?d?")
_WORDS_AT, _HAS_FLOAT_NORMAL_AT = struct.calcsize("@Qi?I"), struct.calcsize("@Qi?I624I4xf")


class Generator:
    """The CPU's and the first GPU's generators. Without CUDA, the GPU's state is only stored."""

    module = "torch"

    def __init__(self) -> None:
        #: The GPU's seed or state, as last set by the user or by a worker.
        self._gpu: int | bytes | None = None
        self._last_seeding: Any = None
        self._engine = _find_engine()

    def mark(self) -> object:
        if self._engine is None:
            return self.get()
        return self._engine.tobytes(), self._gpu_state()

    def get(self) -> Any:
        return state_bytes(torch.default_generator.get_state()), self._gpu_state()

    def set(self, state: Any) -> None:
        torch.default_generator.set_state(state_tensor(state[0]))
        self.set_on_device(state)

    def set_on_device(self, state: Any) -> None:
        gpu = state[1]
        if gpu is None or gpu == self._gpu_state():
            return
        # None of these initialises CUDA.
        if isinstance(gpu, int):
            torch.cuda.manual_seed_all(gpu)
        elif _cuda.is_initialized():
            torch.cuda.set_rng_state(state_tensor(gpu), 0)
        elif self._last_seeding is None or self._last_seeding[0] != self._apply_gpu_state:
            # Pending seeds run after the ordinary queue, so a state must queue as the latest seed.
            _cuda._lazy_call(self._apply_gpu_state, seed=True)
        self._gpu_state()
        self._gpu = gpu

    def _apply_gpu_state(self) -> None:
        """Sets the GPU's state. torch calls this when it initialises CUDA."""
        if isinstance(self._gpu, bytes):
            _cuda.default_generators[0].set_state(state_tensor(self._gpu))

    def seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def draw(self) -> int:
        return int(torch.randint(1 << 62, (), device="cpu"))

    def place(self) -> object:
        return None if self._engine is None else self._engine[:_WORDS_AT].tobytes()

    def divert(self) -> Callable[[], None]:
        if (engine := self._engine) is not None:
            words = engine[_WORDS_AT : _WORDS_AT + twister.STATE_BYTES]
            return twister.divert(words, engine[_HAS_FLOAT_NORMAL_AT:], engine[-1:])
        before = self.get()
        torch.default_generator.manual_seed(self.draw())
        return lambda: self.set(before)

    def remember_gpu_state(self) -> None:
        """For a process that is about to give CUDA up. A ruined context may not tell the state."""
        self._last_seeding = next(filter(None, _cuda._lazy_seed_tracker.get_calls()[::-1]), None)
        with contextlib.suppress(RuntimeError):
            self._gpu = self._gpu_state()

    def _gpu_state(self) -> int | bytes | None:
        if _cuda.is_initialized():
            return state_bytes(_cuda.default_generators[0].get_state())
        # torch.manual_seed leaves a closure, to be called when CUDA is initialised.
        calls = _cuda._lazy_seed_tracker.get_calls()
        if calls and (last := calls[-1] or calls[0]) and last is not self._last_seeding:
            self._last_seeding, seeding = last, last[0]
            cells = dict(zip(seeding.__code__.co_freevars, seeding.__closure__ or (), strict=True))
            self._gpu = cells["seed"].cell_contents if "seed" in cells else None
        return self._gpu


def _find_engine() -> memoryview | None:
    """A live view of the default generator's state, far cheaper to read than `get_state`.

    None unless a spare generator proves that this torch lays it out as expected.
    """
    # Give each field that `set_state` keeps a distinct value, the two cached normal numbers too.
    seed, words = 0x1122334455667788, range(1000, 1624)
    spare, shared = _torch.Generator(), _torch.default_generator
    try:
        spare.set_state(state_tensor(_STATE.pack(seed, 7, 1, 9, *words, 0, 0.25, 0, 1, 0.5, True)))
        # Through /proc, where reading past the end of an object cannot crash.
        with open("/proc/self/mem", "rb", buffering=0) as file:
            ours, theirs = (os.pread(file.fileno(), 4096, g._cdata) for g in (spare, shared))
        start = ours.index(seed.to_bytes(8, sys.byteorder))
        present = _STATE.unpack(state_bytes(shared.get_state()))
        is_as_expected = (
            _ENGINE.unpack_from(ours, start) == (seed, 7, True, 9, *words, 0.5, True, 0.25, True)
            and _ENGINE.unpack_from(theirs, start)[:-4] == present[:-6]
        )
    except Exception:
        return None
    return memory.view(shared._cdata + start, _ENGINE.size, shared) if is_as_expected else None


def state_bytes(state: torch.Tensor) -> bytes:
    return ctypes.string_at(state.data_ptr(), state.numel())


def state_tensor(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)


GENERATOR = Generator()
