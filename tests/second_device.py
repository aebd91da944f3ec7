"""A device for a machine with no GPU. It computes on the CPU, and refuses what CUDA would refuse.

That is: mixing its tensors with the CPU's, drawing from a CPU generator, and `numpy()`. It also
lists in `WAITS` each operation for which CUDA would make the host wait, and in `UNORDERED` each sum
that CUDA would take in no fixed order. It shows nothing else about a GPU's kernels. Importing this
changes torch for the whole process, so only a subprocess may.
"""

import traceback

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("emulated")
torch.__future__.set_swap_module_params_on_conversion(True)
DEVICE = torch.device("emulated", 0)
aten = torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
READS = {aten._local_scalar_dense, aten.item, aten.is_nonzero, aten.equal, aten.nonzero}
READS |= {aten.masked_select, aten.bincount, aten._unique2, aten.unique_dim, aten.multinomial}
SUMS = {aten.index_add, aten.index_add_, aten.scatter_add, aten.scatter_add_}
WAITS, UNORDERED = [], []
IS_THERE = {}
"""Whether each generator is the device's, by its address, since dispatch rewraps the object."""


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        IS_THERE[self._cdata] = torch.device(device).type == DEVICE.type


class EmulatedTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=DEVICE, **layout
        )
        self.held = held
        return self

    def tolist(self):
        WAITS.append("tolist")
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return dispatch(function, args, kwargs or {})


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return dispatch(function, args, kwargs or {})


def makes_the_host_wait(function, given, args, stays):
    """A read waits, as does a result whose size depends on values, and a copy either way."""
    tensors = [it for it in given if torch.is_tensor(it)]
    packet, crosses = function.overloadpacket, any(type(it) is not EmulatedTensor for it in tensors)
    if packet in INDEXING:
        indices = [it for it in args[1] if it is not None]
        return any(it.dtype == torch.bool or type(it) is not EmulatedTensor for it in indices)
    if packet in (aten._to_copy, aten.copy_, aten.to):
        return crosses or not stays
    return packet in READS or (packet is aten.repeat_interleave and len(tensors) > 1)


def adds_in_any_order(function, given):
    if not any(torch.is_tensor(value) and value.is_floating_point() for value in given):
        return False
    packet = function.overloadpacket
    is_fixed = torch.are_deterministic_algorithms_enabled()
    return packet is aten.bincount or (packet in SUMS and not is_fixed)


def caller():
    ours = [it for it in traceback.extract_stack() if "/kuaisim/" in it.filename]
    return f"{ours[-1].filename}:{ours[-1].lineno}" if ours else "a test"


def dispatch(function, args, kwargs):
    given = tree_leaves((args, kwargs))
    target = next((value for value in given if isinstance(value, torch.device)), None)
    there = any(isinstance(value, EmulatedTensor) for value in given)
    stays = there if target is None else target.type == DEVICE.type
    generators = [IS_THERE.get(it._cdata, False) for it in given if isinstance(it, C_GENERATOR)]
    if any(is_there != (there or stays) for is_there in generators):
        raise RuntimeError(f"{function} draws from another device's generator")
    if not (there or stays):
        return function(*args, **kwargs)
    if makes_the_host_wait(function, given, args, stays):
        WAITS.append(f"{function} at {caller()}")
    if adds_in_any_order(function, given):
        UNORDERED.append(f"{function} at {caller()}")
    checked = given
    if function.overloadpacket in INDEXING and isinstance(args[0], EmulatedTensor):
        checked = args[2:]  # A device's tensor may be indexed from the CPU.
    if function.overloadpacket not in (aten._to_copy, aten.copy_, aten.to):
        for value in checked:
            local = isinstance(value, torch.Tensor) and not isinstance(value, EmulatedTensor)
            if there and local and value.dim():
                raise RuntimeError(f"{function} mixes the CPU with the device")

    def unwrap(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        return value.held if isinstance(value, EmulatedTensor) else value

    result = function(*tree_map(unwrap, args), **tree_map(unwrap, kwargs))
    if function is aten.copy_.default:
        return args[0]
    if not stays:
        return result
    with torch.inference_mode(any(torch.is_tensor(v) and v.is_inference() for v in given)):
        return tree_map_only(torch.Tensor, EmulatedTensor, result)


def _tensor(data, *, device=None, original=torch.tensor, **options):
    """Replace `torch.tensor`, which fills a device's tensor without calling the dispatch mode."""
    return original(data, device="cpu", **options).to(device or torch.empty(0).device)


torch.tensor = _tensor
C_GENERATOR, torch.Generator = torch.Generator, Generator
