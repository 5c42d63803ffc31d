"""Marks host tensors with the GPU that they belong on, and keeps the marks through operators.

A client must have no CUDA context, so this is how it holds a GPU's values. The mark is a subclass
of the tensor's own class. It passes to what is computed from the tensor, and no file ever has it.

Each operator on a marked tensor takes some microseconds longer. A subclass with a
`__torch_dispatch__` of its own goes back to its GPU, but what is computed from it does not. A
tensor that loses its mark has the same values, and torch raises its usual error if it meets one on
the GPU.

Only a subclass's `__torch_function__` can pass a mark on. A marked tensor says that it is on `cpu`,
so that `.numpy()` and libraries work on it. A worker moves each storage once, so ties survive.
"""

from __future__ import annotations

import copy
import copyreg
import functools
import operator
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils import _device as defaults
from torch.utils._pytree import tree_map_only

from gpud._adapters.torch.modes import enter_for_good

_torch: Any = torch
_Tensor: Any = torch.Tensor
_C: Any = torch._C
_CPU = torch.device("cpu")

#: The attribute that names the GPU, such as "cuda:0": on a marked class, or else on the tensor.
_MARK = "_gpud_gpu"
#: The attribute by which torch recognises a Parameter that is of another class.
_IS_PARAMETER = "_is_param"
#: The place of a result that a call sends to a real device, and that therefore gets no mark.
_ELSEWHERE = ""

#: These take their mark from the first argument. The others give only a shape, or positions.
_FOLLOW_THE_FIRST = {_Tensor.view_as, _Tensor.expand_as, _Tensor.reshape_as, _Tensor.__getitem__}
#: The second result of these is lengths, which torch keeps on the host.
_RETURN_LENGTHS = {_torch._VF._pack_padded_sequence, _torch._VF._pad_packed_sequence}
#: These copy only when the device differs.
_MAY_NOT_COPY = {_Tensor.to, _Tensor.cpu, _Tensor.type, torch.as_tensor, torch.asarray}
_SET_DATA = _Tensor.data.__set__
#: These can name a device without a keyword. Any other call needs `device=`.
_NAME_A_DEVICE = {
    *(_Tensor.to, _Tensor.cuda, _Tensor.cpu, _Tensor.type, _Tensor.pin_memory, _SET_DATA),
    *(torch.device, _C._nn._parse_to),
}

#: These parts of torch forbid a change of modes while they work.
_TRACERS = ("torch._", "torch.fx.", "torch.export.", "torch.onnx.")

#: Set by `gpud.hide_gpus`. From then on, moving a tensor to "cuda" only marks it.
takes_over_cuda = False
_stand_ins: dict[str, torch.device] = {}


def gpu_of(tensor: torch.Tensor) -> str | None:
    return getattr(tensor, _MARK, None)


def stand_in(gpu: str) -> torch.device:
    """The `device` of tensors marked with `gpu`: a `cpu` device, recognised by its identity."""
    if gpu not in _stand_ins:
        _stand_ins[gpu] = torch.device("cpu")
    return _stand_ins[gpu]


def stands_for(device: object) -> str | None:
    return next((gpu for gpu, each in _stand_ins.items() if each is device), None)


def plain_class(tensor: torch.Tensor) -> Any:
    """The class that the tensor would have without a mark."""
    cls = _unmarked(type(tensor))
    is_parameter = cls is _Tensor and gpu_of(tensor) and _IS_PARAMETER in vars(tensor)
    return torch.nn.Parameter if is_parameter else cls


def plain_state(tensor: torch.Tensor) -> Any:
    """The attributes that the tensor would have without a mark."""
    state = _torch._utils._get_obj_state(tensor)
    if not (gpu_of(tensor) and isinstance(state, dict)):
        return state
    ours = (_MARK, _IS_PARAMETER) if plain_class(tensor) is torch.nn.Parameter else (_MARK,)
    return {name: value for name, value in state.items() if name not in ours}


def mark(tensor: Any, gpu: str | None) -> Any:
    """Marks the tensor in place. None takes the mark off."""
    if gpu_of(tensor) == gpu:
        return tensor
    cls = plain_class(tensor)
    vars(tensor).pop(_MARK, None)
    if gpu is None:
        if cls is torch.nn.Parameter:
            vars(tensor).pop(_IS_PARAMETER, None)
        tensor.__class__ = cls
    elif wraps(tensor) or _torch.nn.parameter.is_lazy(tensor):
        # No marked class: a wrapper looks its operators up by class, and a lazy one changes class.
        vars(tensor)[_MARK] = gpu
    elif cls is torch.nn.Parameter:
        # `Parameter(weight)` insists that `weight.detach()` is of the weight's own class.
        tensor.__class__ = _marked_class(_Tensor, gpu)
        vars(tensor)[_IS_PARAMETER] = True
    else:
        tensor.__class__ = _marked_class(cls, gpu)
    return tensor


def wraps(tensor: torch.Tensor) -> bool:
    """Whether its class has its own dispatch. Such a tensor wraps others, and rebuilds itself."""
    return type(tensor).__torch_dispatch__ is not _Tensor.__torch_dispatch__


def plain(tensor: Any) -> Any:
    """The same memory without the mark, and without a graph."""
    with _C.DisableTorchFunction():
        alias = _Tensor._make_subclass(plain_class(tensor), tensor.detach(), tensor.requires_grad)
        alias.grad = tensor.grad if tensor.is_leaf else None
    _torch._utils._set_obj_state(alias, plain_state(tensor))
    return alias


class _Marked:
    """The first base of each marked class. It overrides what tests for torch's exact classes."""

    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _call(functools.partial(_call_unmarked, types), func, args, kwargs or {})

    @property
    def device(self: Any) -> torch.device:
        if not _C._is_torch_function_enabled() or torch.compiler.is_compiling():
            return _CPU
        # The usual next step is `torch.ones(3, device=x.device)`, where no argument has a mark.
        if not sys._getframe(1).f_globals.get("__name__", "").startswith(_TRACERS):
            enter_for_good(Placing)
        return stand_in(self._gpud_gpu)

    def as_subclass(self: Any, cls: type) -> Any:
        return mark(_unmarked(type(self)).as_subclass(self, _unmarked(cls)), gpu_of(self))

    def __repr__(self: Any) -> str:
        if self.is_leaf:
            return repr(plain(self))
        text: str = _unmarked(type(self)).__repr__(self)
        return "t" + text[1:] if text.startswith("Tensor(") else text

    def __format__(self, spec: str) -> str:
        return format(plain(self), spec) if spec or not _Tensor.dim(self) else repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)

    def __copy__(self: Any) -> Any:
        return mark(plain(self), gpu_of(self))

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        return mark(copy.deepcopy(plain(self), memo), gpu_of(self))


def _unmarked(cls: Any) -> Any:
    return cls.__bases__[1] if issubclass(cls, _Marked) else cls


@functools.cache
def _marked_class(base: type, gpu: str) -> Any:
    home, name = base.__module__, f"{base.__name__}({gpu})"
    members = {"__slots__": (), "__module__": home, "__qualname__": name, _MARK: gpu}
    made = _metaclass(type(base))(base.__name__, (_Marked, base), members)
    # A data loader's processes send their batches with this pickler.
    ForkingPickler.register(made, lambda tensor: (mark, (plain(tensor), gpu)))
    # cloudpickle, which fastai exports with, uses a metaclass's reducer only for importable
    # classes.
    if home != "__main__" and home in sys.modules:
        setattr(sys.modules[home], name, made)
    return made


@functools.cache
def _metaclass(base: type) -> Any:
    """A metaclass with which a marked class acts as the plain one in `isinstance` and pickles.

    fastai, for one, keeps `type(x)` to use and save later.
    """

    def is_instance(cls: type, value: object) -> bool:
        return isinstance(value, _unmarked(cls))

    made: Any = type(base.__name__, (base,), {"__instancecheck__": is_instance})
    copyreg.pickle(made, lambda cls: (operator.getitem, ((_unmarked(cls),), 0)))
    return made


class Placing(TorchFunctionMode):
    """Catches calls that name a GPU, even if none of their arguments is marked."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        default = defaults.CURRENT_DEVICE
        if torch.compiler.is_compiling() or not (kwargs or default or func in _NAME_A_DEVICE):
            return func(*args, **kwargs)
        if func is torch.device and args and stands_for(args[0]):
            return args[0]
        if func is _C._nn._parse_to:
            device, *rest = func(*args, **kwargs)
            gpu = next(filter(None, map(stands_for, (*args, *kwargs.values()))), None)
            return stand_in(gpu) if gpu else device, *rest
        if func is _Tensor.pin_memory and takes_over_cuda:
            return args[0]
        if kwargs.get("pin_memory") and takes_over_cuda:
            kwargs = kwargs | {"pin_memory": False}
        if default and kwargs.get("device") is None and func in defaults._device_constructors():
            kwargs = kwargs | {"device": default}
        if any(issubclass(each, _Marked) for each in types) and _C._is_torch_function_enabled():
            return func(*args, **kwargs)
        return _call(lambda f, a, k: f(*a, **k), func, args, kwargs)


def _call_unmarked(types: Any, func: Any, args: Any, kwargs: Any) -> Any:
    """Dispatches the call as torch would if nothing were marked."""
    plain_types = dict.fromkeys(map(_unmarked, types))
    own = [
        each
        for each in plain_types
        if each is not _Tensor and each.__torch_function__ is not _C._disabled_torch_function_impl
    ]
    if not own:
        with _C.DisableTorchFunctionSubclass():
            try:
                return func(*args, **kwargs)
            except TypeError:
                # A compiled function first runs under a dispatch mode that refuses any subclass.
                if not _C._len_torch_dispatch_stack():
                    raise
            with _C._DisableTorchDispatch():
                args, kwargs = tree_map_only(_Marked, plain, (args, kwargs))
            return func(*args, **kwargs)
    for each in own:
        if (result := each.__torch_function__(func, (*own,), args, kwargs)) is not NotImplemented:
            return result
    return NotImplemented


def _call(run: Callable[[Any, Any, Any], Any], func: Any, args: Any, kwargs: Any) -> Any:
    """Runs an operator on the host, and marks its results as a GPU would have placed them."""
    if torch.compiler.is_compiling():
        return run(func, args, kwargs)
    if func == _SET_DATA:
        run(func, args, kwargs)
        # A lazy parameter fills itself from a tensor that it makes on the host.
        if gpu_of(args[1]) or not _torch.nn.parameter.is_lazy(args[0]):
            mark(args[0], gpu_of(args[1]))
        return None
    func, args, kwargs, named = _redirect(func, args, kwargs)
    result = run(func, args, kwargs)
    given = tensors_in((*args, *kwargs.values()))
    if named is None:
        sources = args[:1] if func in _FOLLOW_THE_FIRST else given
        if (gpu := next(filter(None, map(gpu_of, sources)), None)) is None:
            return result
    else:
        gpu = named or None
        is_moved = func in _MAY_NOT_COPY and args and gpu != gpu_of(args[0])
        if is_moved and _torch.nn.parameter.is_lazy(result):
            return mark(result, gpu)
        # With no tensor given, the result may lie on an array's memory.
        if is_moved and (result is args[0] or not given):
            result = run(_Tensor.clone, (result,), {})
    for each in tensors_in([result[0] if func in _RETURN_LENGTHS else result]):
        # An operator that works in place leaves its target where it was.
        if all(each is not other for other in given):
            with _C.DisableTorchFunction():
                mark(each, gpu if each.is_cpu else None)
    return result


def tensors_in(values: Any) -> list[Any]:
    """The tensors among these values, and in the lists among them."""
    found = []
    for value in values:
        if isinstance(value, _Tensor):
            found.append(value)
        # Skip lists of numbers, which may be long.
        elif isinstance(value, list | tuple) and value and type(value[0]) not in (int, float, list):
            found += [each for each in value if isinstance(each, _Tensor)]
    return found


def _redirect(func: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any, str | None]:
    """Rewrites a call to use the host for a marked GPU, and adds the place that it named."""
    if func is _Tensor.cpu:
        return func, args, kwargs, _ELSEWHERE
    if func is _Tensor.cuda:
        options = dict(zip(("device", "non_blocking"), args[1:], strict=False)) | kwargs
        device = "cuda" if options.get("device") is None else options["device"]
        if not (gpu := _place(device)):
            return func, args, kwargs, _ELSEWHERE
        return _Tensor.to, args[:1], options | {"device": _CPU}, gpu
    if func is _Tensor.type and len(args) > 1 and str(args[1]).startswith("torch.cuda."):
        args = args[0], getattr(torch.cuda, args[1].removeprefix("torch.cuda."))
    if func is _Tensor.type and len(args) > 1 and hasattr(args[1], "is_cuda"):
        # A class such as torch.LongTensor names a device too.
        device = "cuda" if args[1].is_cuda else "cpu"
        return _redirect(_Tensor.to, (args[0], device, args[1].dtype), {})
    if func is _Tensor.type_as and len(args) > 1:
        return _redirect(_Tensor.to, args, kwargs)
    if func is _Tensor.to and len(args) > 1 and isinstance(args[1], _Tensor):
        return func, args, kwargs, gpu_of(args[1]) or _ELSEWHERE
    if func is _Tensor.to and len(args) > 1 and isinstance(args[1], torch.device | str | int):
        gpu = _place(args[1])
        return func, (args[0], _CPU, *args[2:]) if gpu else args, kwargs, gpu
    if kwargs.get("device") is not None and func is not torch.device:
        gpu = _place(kwargs["device"])
        return func, args, kwargs | {"device": _CPU} if gpu else kwargs, gpu
    return func, args, kwargs, None


def _place(device: Any) -> str:
    return gpu_named(device) if takes_over_cuda else stands_for(device) or _ELSEWHERE


def gpu_named(device: Any) -> str:
    """The mark, such as "cuda:0", for a GPU named in any way. Empty for another device."""
    if gpu := stands_for(device):
        return gpu
    named = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return f"cuda:{named.index or 0}" if named.type == "cuda" else _ELSEWHERE
