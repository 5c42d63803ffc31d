"""Saves torch's global state, and its objects whose real state is tied to a device or a process."""

from __future__ import annotations

import gc
import operator
import sys
import types
import zlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from gpud._adapters.torch import mixing, settings, tensors
from gpud._adapters.torch.settings import state_bytes, state_tensor
from gpud._pickling import anatomy, scripts
from gpud._snapshot import compiled, loader_iterators, loaders, placement, storages, streams
from gpud._system import grant
from gpud._system.errors import LearnerDestroyed

if TYPE_CHECKING:
    from gpud._snapshot.ways import Ways

_torch: Any = torch
_Handle: Any = torch.utils.hooks.RemovableHandle
_LOADERS_DATA = ("dataset", "sampler", "batch_sampler")
#: A search for a data set's tensors does not go through these.
_NOT_DATA = (type, types.ModuleType, types.FunctionType, types.MethodType, torch.optim.Optimizer)

#: Devices that came back without a GPU, by id, with the place that each stood for.
_before: dict[int, tuple[torch.device, str]] = {}
#: The same for a GPU's generators, each also with the seed and the state that it had there.
_visitors: dict[int, tuple[torch.Generator, str, int, bytes]] = {}
#: While restoring: the generators so far, and the loaders whose processes were running.
_generators: list[torch.Generator] = []
_loaders: list[Any] = []


def reduce(obj: Any, ways: Ways) -> Any:
    cls = type(obj)
    if cls is torch.device:
        return _device, (_before[id(obj)][1] if id(obj) in _before else placement.of(str(obj)),)
    if issubclass(cls, (torch.Stream, *streams.EVENTS)):
        return streams.reduce(obj, ways.usual)
    if cls is torch.Generator:
        seed, state = obj.initial_seed(), state_bytes(obj.get_state())
        if id(obj) in _visitors:
            return _visiting_generator, (*_visitors[id(obj)][1:], seed, state)
        place = placement.HOST if obj.device.type == "cpu" else str(obj.device)
        return _generator, (place, seed, state)
    if issubclass(cls, _torch._ops.OpOverload | _torch._ops.OpOverloadPacket):
        return operator.attrgetter(str(obj)), (torch.ops,)
    if issubclass(cls, getattr(torch.jit, "RecursiveScriptModule", ())):
        if ways.script_owners is None:
            ways.script_owners = scripts.owners()
        return scripts.reduce(obj, ways.script_owners)
    if issubclass(cls, torch.utils.data.Dataset | torch.utils.data.Sampler):
        _keep_on_host(obj, ways)
    if issubclass(cls, torch.optim.Optimizer):
        _keep_on_host(_step_counters(vars(obj)), ways)
    of_fastai = getattr(sys.modules.get("fastai.data.load"), "DataLoader", ())
    if issubclass(cls, (torch.utils.data.DataLoader, of_fastai)):
        # A loader's data set and samplers need not be of torch's classes, so search them here.
        _keep_on_host([vars(obj).get(name) for name in _LOADERS_DATA], ways)
        if vars(obj).get("_iterator") is not None:
            return _loader, (cls,), vars(obj) | {"_iterator": None}, None, None, _set_attributes
    if cls is loader_iterators.Iterator:
        own = loader_iterators.state_of(obj)
        _keep_on_host(own.get("_task_info"), ways)
        return object.__new__, (cls,), own, None, None, _set_attributes
    return NotImplemented


def _step_counters(optimizer: dict[str, Any]) -> list[Any]:
    return [
        optimizer.get("state", {}).get(each, {}).get("step")
        for group in optimizer.get("param_groups", ())
        if not (group.get("fused") or group.get("capturable"))
        for each in group["params"]
    ]


def _keep_on_host(value: object, ways: Ways) -> None:
    """In a learner on `cpu`, keeps the tensors in `value` on the host after a move to a GPU."""
    pending = [] if grant.gpus() else [value]
    while pending:
        each: Any = pending.pop()
        if issubclass(type(each), torch.Tensor):
            with _torch._C.DisableTorchFunctionSubclass():
                if tensors.is_dense(each) and not each.requires_grad:
                    ways.on_host.add(storages.key(each.untyped_storage()))
        elif gc.is_tracked(each) and id(each) not in ways.searched:
            ways.searched[id(each)] = each
            if _may_be_data(each):
                pending += anatomy.referents(each)


def _may_be_data(obj: Any) -> bool:
    if issubclass(type(obj), torch.nn.Module):
        # A module without parameters is taken for a transform, and any other for a model.
        try:
            return next(torch.nn.Module.parameters(obj), None) is None
        except LearnerDestroyed:
            return False
    return not issubclass(type(obj), _NOT_DATA)


def _set_attributes(obj: object, state: dict[str, Any]) -> None:
    vars(obj).update(state)


def _device(place: str) -> torch.device:
    device = torch.device(placement.device_for(place))
    if not grant.gpus() and place != placement.FOLLOWS:
        _before[id(device)] = (device, place)
    return device


def _generator(place: str, seed: int, state: bytes) -> torch.Generator:
    generator = torch.Generator(storages.device_for(place)).manual_seed(seed)
    if place == placement.HOST or generator.device.type != "cpu":
        generator.set_state(state_tensor(state))
    else:
        generator.manual_seed(_seed_on_host(seed, state))
        _visitors[id(generator)] = generator, place, seed, state
    _generators.append(generator)
    return generator


def _seed_on_host(seed: int, state: bytes) -> int:
    """A GPU's state means nothing to the CPU's algorithm. It ends with a count of draws."""
    return zlib.crc32(state) if any(state[-8:]) else seed


def _visiting_generator(
    place: str, seed: int, state: bytes, host_seed: int, host_state: bytes
) -> torch.Generator:
    """A GPU's generator that was last on the host. It repeats no draws on either."""
    generator = _generator(place, seed, state)
    is_used = host_state != state_bytes(torch.Generator().manual_seed(host_seed).get_state())
    if generator.device.type == "cpu":
        generator.set_state(state_tensor(host_state))
    elif is_used or host_seed != _seed_on_host(seed, state):
        generator.manual_seed(zlib.crc32(host_state) if is_used else host_seed)
    return generator


def _optimizer(cls: Any) -> object:
    """Snapshots of format 1 name this."""
    optimizer = object.__new__(cls)
    # This makes `step` call hooks. The constructor, which is skipped, does it to the class.
    optimizer._patch_step_function()
    return optimizer


def _loader(cls: Any) -> object:
    _loaders.append(object.__new__(cls))
    return _loaders[-1]


def read_state(saved: Iterable[Any]) -> dict[str, Any]:
    """`saved` are the objects that the snapshot has."""
    cuda = _torch.cuda
    has_cuda = cuda.is_initialized()
    return {
        "generators": list(map(state_bytes, cuda.get_rng_state_all())) if has_cuda else [],
        "current": cuda.current_device() if has_cuda else 0,
        "recurrent": [each for each in saved if issubclass(type(each), torch.nn.RNNBase)],
        "loaders": loaders.read(saved),
        "iterators": loader_iterators.read(saved),
        "mixes": mixing.is_on,
        "backends": compiled.read_backends(),
        "compiler": compiled.read_settings(),
        "stream": cuda.current_stream() if has_cuda and _is_on_a_side_stream() else None,
    }


def _is_on_a_side_stream() -> bool:
    cuda = _torch.cuda
    # Asking about streams would make a context.
    is_used = _torch._C._cuda_hasPrimaryContext(cuda.current_device())
    return bool(is_used and cuda.current_stream() != cuda.default_stream())


def adopt_state(state: dict[str, Any]) -> None:
    # Format 1 has these two, since it has no other state of modules.
    _Handle.next_id = max(_Handle.next_id, state.get("next_hook", 0))
    for home, name, value in state.get("hooks", ()):
        setattr(sys.modules[home], name, value)
    compiled.apply_settings(state.get("compiler", []))
    compiled.add_backends(state.get("backends", {}))
    # Newer snapshots have these among the settings.
    settings.apply(state.get("kernels", {}))
    # After a move to a GPU, cuDNN wants a layer's weights in one block, as `.cuda()` leaves them.
    for layer in state.get("recurrent", ()):
        layer.flatten_parameters()
    # A learner that has moved from `cpu` to a GPU still gets host tensors from its callers.
    if state.get("mixes") or (not state["generators"] and _torch.cuda.is_initialized()):
        mixing.turn_on()
    count = len(grant.gpus())
    # Skip the first GPU's generator, which is restored with the CPU's.
    for index, saved in list(enumerate(state["generators"]))[1:count]:
        torch.cuda.set_rng_state(state_tensor(saved), index)
    if 0 < state["current"] < count:
        torch.cuda.set_device(state["current"])
    if count and state.get("stream") is not None:
        torch.cuda.set_stream(state["stream"])
    # Starting a loader's processes draws a seed, which its next epoch would not have done.
    states = [(each, each.get_state()) for each in _generators]
    for each in state.get("iterators", ()):
        loader_iterators.start(*each)
    while _loaders:
        if (loader := _loaders.pop())._iterator is None:
            loaders.start(loader, state.get("loaders", []))
    for generator, saved in states:
        generator.set_state(saved)
    _generators.clear()
