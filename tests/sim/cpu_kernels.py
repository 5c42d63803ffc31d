"""Runs torch's CUDA operators with their CPU kernels, on the simulated device's memory.

All else is the CUDA build's own: allocator, streams, generators, lazy initialisation, autograd.
"""

import contextlib
import ctypes
import warnings

import torch

#: How far above its device address memory.c maps memory for the host.
SHADOW = 1 << 40
CPU = torch.device("cpu")
#: These launch no kernel, so the CUDA build's own versions run.
OWN = {
    *("empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream"),
    *("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
    *("_local_scalar_dense", "_fused_sdp_choice"),
}
#: These have no CUDA entry of their own, but choose a CUDA kernel inside.
ALSO = ("aten::copy_", "aten::convolution", "aten::convolution_backward")
#: These accept tensors of any devices.
COPYING = ("copy_", "_foreach_copy_")
#: These accept indices on the host, in their second argument.
SUBSCRIPTING = ("index", "_index_put_impl_")
#: On a GPU these answer an index out of range with a device-side assert.
INDEXING = ("index", "embedding", "gather", "scatter", "nll_loss", "take")

driver = ctypes.CDLL("libcuda.so.1")


def leaves(values):
    """torch's pytree functions would double the time of a small operator."""
    for value in values:
        if isinstance(value, list | tuple):
            yield from leaves(value)
        else:
            yield value


def mapped(function, value):
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(mapped(function, v) for v in value)
    return function(value)


def on_host(tensor):
    """A CPU tensor with the same memory."""
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=CPU)
    storage = tensor.untyped_storage()
    shadow = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr() + SHADOW, CPU, storage.nbytes()
    )
    alias = torch.empty(0, dtype=tensor.dtype, device=CPU)
    alias.set_(shadow, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def on_device(tensor, device):
    if tensor.is_sparse:
        parts = on_device(tensor._indices(), device), on_device(tensor._values(), device)
        return torch.sparse_coo_tensor(*parts, tensor.shape, check_invariants=False)
    result = torch.empty_like(tensor, device=device)
    on_host(result).copy_(tensor)
    return result


def device_of(given, tensors):
    devices = [each.device for each in tensors if each.is_cuda]
    devices += [each for each in given if isinstance(each, torch.device)]
    index = devices[0].index if devices else None
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


def check_devices(name, args, tensors, device):
    """A kernel takes nothing from the host but a single number, and that only to read it."""
    if name in SUBSCRIPTING:
        if any(
            each is not None and each.is_cuda and each.device != args[0].device for each in args[1]
        ):
            raise RuntimeError(
                "indices should be either on cpu or on the same device as the indexed tensor "
                f"({args[0].device})"
            )
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
    for each in () if name in COPYING else tensors:
        if each.device != device and (
            each.is_cuda or each.dim() or (name[-1] == "_" and each is args[0])
        ):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{device} and {each.device}!"
            )


@contextlib.contextmanager
def drawing_from(generator):
    """Makes the CPU's random numbers depend on a CUDA generator alone, and advances that."""
    state = torch.get_rng_state()
    position = generator.initial_seed(), generator.get_offset()
    torch.default_generator.manual_seed(hash(position) % 2**63)
    generator.set_offset(generator.get_offset() + 4)
    try:
        yield
    finally:
        torch.set_rng_state(state)


def kernel(op):
    name, schema = op.__name__.split(".")[0], op._schema
    is_random = torch.Tag.nondeterministic_seeded in op.tags

    def run(*args, **kwargs):
        given = list(leaves((*args, *kwargs.values())))
        tensors = [each for each in given if isinstance(each, torch.Tensor)]
        device = device_of(given, tensors)
        check_devices(name, args, tensors, device)
        if name != "copy_" and (code := driver.sim_launch(device.index)):
            raise torch.AcceleratorError(f"CUDA error: {torch.cuda.CudaError(code)}")
        # The dispatcher hands a Python kernel its wrapped scalars as plain numbers.
        args = [
            torch.tensor(arg, dtype=torch.result_type(tensors[0], arg), device=CPU)
            if isinstance(arg, int | float | complex) and str(spec.type) == "Tensor"
            else arg
            for arg, spec in zip(args, schema.arguments, strict=False)
        ]
        aliases = {id(each): on_host(each) if each.is_cuda else each for each in tensors}
        originals = {id(aliases[id(each)]): each for each in tensors}

        def down(value):
            if isinstance(value, torch.Generator):
                return None
            return CPU if isinstance(value, torch.device) else aliases.get(id(value), value)

        def up(value):
            if not isinstance(value, torch.Tensor):
                return value
            return originals[id(value)] if id(value) in originals else on_device(value, device)

        randomness = contextlib.nullcontext()
        if is_random:
            generators = (each for each in given if isinstance(each, torch.Generator))
            randomness = drawing_from(next(generators, torch.cuda.default_generators[device.index]))
        try:
            with randomness, torch.no_grad(), torch.autocast("cpu", enabled=False):
                result = op(*mapped(down, args), **{k: mapped(down, v) for k, v in kwargs.items()})
        except (IndexError, RuntimeError) as error:
            if name.startswith(INDEXING) and "out of" in str(error):
                driver.sim_fail_assertion()
                torch.cuda.synchronize()
            raise
        # An empty `out=` has been given its size.
        for tensor in tensors:
            if (alias := aliases[id(tensor)]).numel() and not tensor.numel():
                on_host(tensor.resize_(alias.shape)).copy_(alias)
        return mapped(up, result) if schema.returns else None

    return run


def lstm_cell(inputs, hidden, cell, input_bias=None, hidden_bias=None):
    i, f, g, o = (biased(inputs, input_bias) + biased(hidden, hidden_bias)).chunk(4, 1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell, cell.new_empty(0)


def gru_cell(inputs, hidden, state, input_bias=None, hidden_bias=None):
    ir, iz, new = biased(inputs, input_bias).chunk(3, 1)
    hr, hz, old = biased(hidden, hidden_bias).chunk(3, 1)
    candidate = (new + (ir + hr).sigmoid() * old).tanh()
    return candidate + (iz + hz).sigmoid() * (state - candidate), state.new_empty(0)


def biased(gates, bias):
    return gates if bias is None else gates + bias


#: These have no CPU kernel. Autograd sees the operators that they are made of here.
COMPOSED = {"_thnn_fused_lstm_cell": lstm_cell, "_thnn_fused_gru_cell": gru_cell}

library = torch.library.Library("aten", "IMPL")
with warnings.catch_warnings():
    # torch warns of each kernel that is replaced.
    warnings.simplefilter("ignore")
    for full in sorted({*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *ALSO}):
        space, _, rest = full.partition("::")
        name, _, overload = rest.partition(".")
        if rest in COMPOSED:
            for key in "CUDA", "AutogradCUDA":
                library.impl(rest, COMPOSED[rest], key)
        elif space == "aten" and name not in OWN:
            op = getattr(getattr(torch.ops.aten, name), overload or "default")
            library.impl(rest, kernel(op), "CUDA")
torch.backends.cudnn.enabled = False
for backend in "flash", "mem_efficient", "cudnn":
    getattr(torch.backends.cuda, f"enable_{backend}_sdp")(False)
