"""A device for a machine with no GPU. It computes on the CPU, and refuses what CUDA would refuse.

That is: mixing its tensors with the CPU's, drawing from a CPU generator, and `numpy()`. So it shows
that tensors are in the right place, and nothing about a GPU's kernels. Importing this changes torch
for the whole process, so only a subprocess may.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("emulated")
torch.__future__.set_swap_module_params_on_conversion(True)
DEVICE = torch.device("emulated", 0)
aten = torch.ops.aten
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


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
        return self.held.tolist()

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        return dispatch(function, args, kwargs or {})


class Factories(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return dispatch(function, args, kwargs or {})


def dispatch(function, args, kwargs):
    given = tree_leaves((args, kwargs))
    target = next((value for value in given if isinstance(value, torch.device)), None)
    there = any(isinstance(value, EmulatedTensor) for value in given)
    stays = there if target is None else target.type == DEVICE.type
    if not (there or stays):
        return function(*args, **kwargs)
    checked = given
    if function.overloadpacket in INDEXING and isinstance(args[0], EmulatedTensor):
        checked = args[2:]  # A device's tensor may be indexed from the CPU.
    if function.overloadpacket not in (aten._to_copy, aten.copy_, aten.to):
        for value in checked:
            local = isinstance(value, torch.Tensor) and not isinstance(value, EmulatedTensor)
            if (there and local and value.dim()) or isinstance(value, torch.Generator):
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
