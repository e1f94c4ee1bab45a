"""Parameters on the virtual device, and `tensor.data = other` between it and the host.

On a real device a tensor keeps its Python class wherever it goes. Here the class is what makes it
a device's tensor, so each subclass of Tensor gets a twin that also derives from DeviceTensor.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from labkit.ascend.layouts import format_of, tagged
from labkit.extras.virtual.tensor import DeviceTensor, wrap

_DATA: Any = torch._C.TensorBase.data
_torch_make_subclass = Tensor._make_subclass
_torch_new_parameter = Parameter.__new__
_torch_can_share_data = torch._has_compatible_shallow_copy_type


def register_parameters() -> None:
    """Let parameters keep their class and identity, which ties and optimizers rely on."""
    tensor: Any = Tensor
    tensor.data = property(_DATA.__get__, _set_data)
    tensor._make_subclass = staticmethod(_make_subclass)
    Parameter.__new__ = staticmethod(_new_parameter)  # type: ignore[method-assign]
    torch._has_compatible_shallow_copy_type = _can_share_data  # Module.to() asks this
    lazy: Any = torch.nn.UninitializedParameter
    lazy._allowed_methods.append(tensor.npu)


def _empty_storage(tensor: Tensor) -> Any:
    with torch._C.DisableTorchFunction():
        return torch._C.TensorBase.untyped_storage(tensor)


# Libraries pass a parameter's __dict__ on to new ones, so its values are kept out of there.
_HOST = property(
    lambda tensor: _empty_storage(tensor).host,
    lambda tensor, host: setattr(_empty_storage(tensor), "host", host),
)


@cache
def _device_class(cls: Any) -> Any:
    if issubclass(cls, DeviceTensor):
        return cls
    if cls is Tensor:
        return DeviceTensor
    members = {"_host_class": cls, "__module__": cls.__module__, "host": _HOST}
    if issubclass(cls, Parameter):
        members["__deepcopy__"] = _keeping_the_format(cls.__deepcopy__)
    if getattr(cls, "cls_to_become", None):  # a lazy module's parameter
        members["cls_to_become"] = _device_class(cls.cls_to_become)
    return type(cls)(cls.__name__, (cls, DeviceTensor), members)


def _keeping_the_format(deepcopy: Any) -> Any:
    def copy(tensor: Any, memo: dict[int, Any]) -> Tensor:
        twin = deepcopy(tensor, memo)
        tagged(twin.host, format_of(tensor.host))
        return twin

    return copy


def _host_class(cls: Any) -> Any:
    return getattr(cls, "_host_class", cls)


def _make_subclass(cls: Any, data: Tensor, requires_grad: bool = False, **kwargs: Any) -> Any:
    if not isinstance(data, DeviceTensor):
        return _torch_make_subclass(_host_class(cls), data, requires_grad, **kwargs)
    return wrap(data.host.detach(), data.device, _device_class(cls), requires_grad)


def _new_parameter(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
    if isinstance(data, DeviceTensor):
        return _make_subclass(cls, data, requires_grad)
    return _torch_new_parameter(cls, data, requires_grad)


def _crosses(tensor: Tensor, other: Tensor) -> bool:
    if isinstance(tensor, DeviceTensor):
        return other.is_cpu
    return isinstance(other, DeviceTensor) and tensor.is_cpu


def _can_share_data(*tensors: Tensor, **kwargs: Any) -> bool:
    """Answer for torch, whose compiler checks the signature, and accepts this open one."""
    return _crosses(*tensors) or _torch_can_share_data(*tensors, **kwargs)


def _set_data(tensor: Tensor, other: Tensor) -> None:
    if isinstance(tensor, DeviceTensor) and isinstance(other, DeviceTensor):
        host = other.host.detach()
        _DATA.__set__(tensor, wrap(host, other.device))
        tensor.host = host
    elif isinstance(other, Tensor) and _crosses(tensor, other):
        with torch._C.DisableTorchFunctionSubclass():
            _move(tensor, other)
    else:
        _DATA.__set__(tensor, other)


def _move(tensor: Any, other: Tensor) -> None:
    """Give a tensor the data of one across the bus. Its attributes and hooks stay with it."""
    if not tensor.is_leaf:
        raise RuntimeError(
            "The virtual NPU moves only a leaf's .data to or from the host. Use .to(device)."
        )
    gradient = tensor.grad
    hooks = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    twin = _make_subclass(type(tensor), other, tensor.requires_grad)
    # torch.utils.swap_tensors would refuse while an earlier output is alive.
    attributes = {name: value for name, value in vars(tensor).items() if name != "host"}
    tensor.__class__, twin.__class__ = twin.__class__, tensor.__class__
    tensor.__dict__, twin.__dict__ = attributes | vars(twin), vars(tensor)
    torch._C._swap_tensor_impl(tensor, twin)
    if hooks[0] is not None:
        tensor._backward_hooks = hooks[0]
    if hooks[1] is not None:
        tensor._post_accumulate_grad_hooks = hooks[1]
    if gradient is not None and gradient.shape == tensor.shape:
        gradient.data = gradient.to(tensor)  # torch takes no gradient from another device
        tensor.grad = gradient
