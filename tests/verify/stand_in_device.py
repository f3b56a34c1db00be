"""A second torch device whose numbers live on the CPU. Importing this changes torch for the whole process.

Like a GPU, it refuses to mix with CPU tensors or to become a numpy array. With ``RULES.has_float64`` off, it refuses
float64 as Apple's MPS does.
"""

import types

import torch
from torch.utils import backend_registration

RULES = types.SimpleNamespace(has_float64=True)
aten = torch.ops.aten
MAY_MIX = {aten.copy_, aten._copy_from, aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


class Backend(backend_registration._DummyBackendModule):
    get_rng_state = staticmethod(lambda device: None)  # its draws are the CPU's
    set_rng_state = staticmethod(lambda state, device: None)


backend_registration._setup_privateuseone_for_python_backend("standin", Backend())
torch.autograd.set_multithreading_enabled(False)
DEVICE = torch.device("standin:0")


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, numbers):
        if numbers.dtype == torch.float64 and not RULES.has_float64:
            raise TypeError("this device has no float64")
        layout = {"strides": numbers.stride(), "storage_offset": numbers.storage_offset(), "dtype": numbers.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, numbers.shape, device=DEVICE, **layout)
        tensor.numbers = numbers
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, _, args=(), kwargs=None):
        return on_the_cpu(operation, *args, **kwargs or {})

    # Torch reads a tensor's memory directly for these.
    def tolist(self):
        return self.numbers.tolist()

    def __deepcopy__(self, memo):
        twin = OnDevice(self.numbers.clone()).requires_grad_(self.requires_grad)
        return memo.setdefault(id(self), torch.nn.Parameter(twin, twin.requires_grad) if is_parameter(self) else twin)

    def __setattr__(self, name, value):
        super().__setattr__(name, value)
        if name == "data":
            self.numbers = value.numbers


def is_parameter(tensor):
    return isinstance(tensor, torch.nn.Parameter)


def tensors_in(values):
    """An operation's arguments and results are at most lists of tensors. Torch's ``pytree`` is far slower."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(value)


def with_each_tensor(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, (list, tuple)):
        return type(value)([with_each_tensor(function, part) for part in value])
    return value


def numbers_of(tensor):
    return tensor.numbers if isinstance(tensor, OnDevice) else tensor


def on_the_cpu(operation, *args, **kwargs):
    if operation.overloadpacket is aten._has_compatible_shallow_copy_type:
        return all(isinstance(tensor, OnDevice) for tensor in args)
    tensors = list(tensors_in([*args, *kwargs.values()]))
    places = {tensor.device.type for tensor in tensors if tensor.ndim or isinstance(tensor, OnDevice)}
    is_copy = operation.overloadpacket in (aten.copy_, aten._copy_from)
    if len(places) > 1 and not (is_copy or (operation.overloadpacket in MAY_MIX and args[0].device == DEVICE)):
        raise RuntimeError(f"{operation} got tensors on two devices")
    if operation.overloadpacket is aten._copy_from:
        operation, args = aten.copy_.default, (args[1], args[0])
    leaves_device = kwargs.get("device") == torch.device("cpu")
    kwargs |= {"device": torch.device("cpu")} if "device" in kwargs else {}
    given = {id(numbers_of(tensor)): tensor for tensor in tensors}
    args = with_each_tensor(numbers_of, args)
    kwargs = {name: with_each_tensor(numbers_of, value) for name, value in kwargs.items()}
    with torch._C.DisableTorchFunction():
        result = operation(*args, **kwargs)
    if leaves_device:
        return result
    works_in_place = operation._schema.is_mutable
    return with_each_tensor(
        lambda one: given[id(one)] if works_in_place and id(one) in given else OnDevice(one), result
    )


# These make a tensor from nothing, so no OnDevice argument leads torch to the class.
KERNELS = torch.library.Library("aten", "IMPL")
for name in ("empty.memory_format", "empty_strided", "_copy_from"):
    packet, _, overload = name.partition(".")
    operation = getattr(getattr(aten, packet), overload or "default")
    KERNELS.impl(
        name, lambda *args, _operation=operation, **kwargs: on_the_cpu(_operation, *args, **kwargs), "PrivateUse1"
    )
