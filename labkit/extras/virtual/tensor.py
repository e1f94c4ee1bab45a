"""A tensor on the virtual device, and how torch's operations and the vendor's run on it.

Its values live in a CPU tensor, where torch or a chip's model computes them.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import DispatchKey, Tensor
from torch.utils._pytree import tree_map_only

from labkit.ascend.layouts import PLAIN, format_of, tagged
from labkit.ascend.operator import Stages
from labkit.ascend.ops import make_call
from labkit.ascend.ops.quantize import Quantize
from labkit.errors import LabError, NotModelledError
from labkit.extras.virtual.machine import RefusalError, machine, tensors_in

_aten = torch.ops.aten
_switch_off = torch._C._SetExcludeDispatchKeyGuard
_COPIES = (_aten.copy_, _aten._to_copy)
_PRODUCTS = (_aten.mm.default, _aten.bmm.default, _aten.addmm.default, _aten.baddbmm.default)
_TAKE_HOST_INDICES = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)


class DeviceTensor(Tensor):
    host: Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, host: Tensor, index: int) -> "DeviceTensor":
        tensor = Tensor._make_wrapper_subclass(
            cls,
            host.shape,
            strides=host.stride(),
            storage_offset=host.storage_offset(),
            dtype=host.dtype,
            device=torch.device("npu", index),
        )
        tensor.host = host
        torch._C._set_conj(tensor, host.is_conj())
        torch._C._set_neg(tensor, host.is_neg())
        return tensor

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func.namespace != "aten" and func.has_kernel_for_dispatch_key(DispatchKey.PrivateUse1):
            # A custom operator's own kernel gets the device's tensors, and launches what it calls.
            return func._op_dk(DispatchKey.PrivateUse1, *args, **kwargs or {})
        # Under inference_mode, composites such as .to() and .item() arrive whole.
        result = func.decompose(*args, **kwargs or {})
        return dispatch(func, args, kwargs or {}) if result is NotImplemented else result

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, other: Tensor) -> None:
        torch._C.TensorBase.data.__set__(self, other)  # type: ignore[attr-defined]
        self.host = on_host(other)

    def numpy(self, *, force: bool = False) -> Any:
        if force:
            return self.detach().cpu().numpy()
        raise TypeError(
            f"can't convert {self.device} device type tensor to numpy. Call .cpu() first."
        )

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def data_ptr(self) -> int:
        return self.host.data_ptr()

    def untyped_storage(self) -> torch.UntypedStorage:
        """Return the host's memory. The wrapper's has no bytes, and reading it crashes Python."""
        return self.host.untyped_storage()

    def storage(self) -> torch.TypedStorage:
        if format_of(self) not in PLAIN:
            raise NotModelledError("The order in memory of a tiled format such as NZ")
        return super().storage()

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            return super().__deepcopy__(memo)  # torch's own refusal
        twin = tagged(self.detach().clone(), format_of(self)).requires_grad_(self.requires_grad)
        memo[id(self)] = twin
        twin.grad = deepcopy(self.grad, memo)
        # Among them is the mark of an nn.Parameter.
        attributes = {name: value for name, value in vars(self).items() if name != "host"}
        vars(twin).update(deepcopy(attributes, memo))
        return twin

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        values = torch._tensor_str._tensor_str(self.detach().cpu(), len("tensor("))
        text = torch._tensor_str._str(self, tensor_contents=values)
        return text.replace(type(self).__name__, "tensor", 1)

    def __format__(self, spec: str) -> str:
        return format(self.item() if self.dim() == 0 else repr(self), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Saved as torch saves any device's tensor, so the file needs no labkit."""
        arguments = (self.detach().cpu(), self.dtype, str(self.device), self.requires_grad)
        return torch._utils._rebuild_device_tensor_from_cpu_tensor, arguments


def on_host(tensor: Tensor) -> Tensor:
    """Return the CPU tensor that holds a tensor's values, without a copy."""
    return tensor.host if isinstance(tensor, DeviceTensor) else tensor


def common_device(name: str, tensors: Sequence[Tensor]) -> int:
    """Return the index of the one NPU that holds them all."""
    devices = sorted({str(tensor.device) for tensor in tensors})
    if len(devices) > 1:
        raise RefusalError(
            f"{name}: Expected all tensors to be on the same device, but found "
            f"{' and '.join(devices)}. Move them with .to(device)."
        )
    if not isinstance(tensors[0], DeviceTensor):
        raise RefusalError(
            f"{name} runs on the NPU, but its tensors are on {devices[0]}. Use .npu()."
        )
    return tensors[0].device.index


def dispatch(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run one of torch's own operations, with the CPU's arithmetic and a device's rules."""
    index = _result_device(func, args, kwargs)
    changed = _changed_arguments(func, args, kwargs)
    for tensor in changed:
        if isinstance(tensor, DeviceTensor):
            tensor.host = tensor.host.detach()  # a graph keeps the shape that it captured
    if kwargs.get("device") is not None:
        kwargs = kwargs | {"device": torch.device("cpu")}
    host_args, host_kwargs = tree_map_only(Tensor, _operand(func), (args, kwargs))
    only_reshapes = torch.Tag.inplace_view in func.tags
    results = machine.launch(
        func._schema.name,
        lambda: _compute(func, host_args, host_kwargs),
        inputs=tensors_in((host_args, host_kwargs)),
        written=[] if only_reshapes else [on_host(tensor) for tensor in changed],
    )
    for tensor in changed:
        host = on_host(tensor)
        if (tensor.shape, tensor.stride()) != (host.shape, host.stride()):
            tensor.data = DeviceTensor(host, tensor.device.index)
    originals = {id(on_host(tensor)): tensor for tensor in changed}

    def place(result: Tensor) -> Tensor:
        if id(result) in originals:
            return originals[id(result)]
        return result if index is None else DeviceTensor(result, index)

    return tree_map_only(Tensor, place, results)


def _compute(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    dtypes = {tensor.dtype for tensor in tensors_in(args)}
    if func in _PRODUCTS and dtypes in ({torch.float16}, {torch.bfloat16}):
        # The cube unit sums in float32. Most CPUs are also far faster at that.
        return func(*tree_map_only(Tensor, Tensor.float, args), **kwargs).to(*dtypes)
    # conj() only sets a bit, and below __torch_dispatch__ torch has switched off what reads it.
    with _switch_off(DispatchKey.Conjugate, False), _switch_off(DispatchKey.Negative, False):
        return func(*args, **kwargs)


def _operand(func: Any) -> Any:
    def operand(tensor: Tensor) -> Tensor:
        is_scalar = tensor.is_cpu and tensor.dim() == 0 and func.overloadpacket not in _COPIES
        return tensor.clone() if is_scalar else on_host(tensor)  # a graph freezes host scalars

    return operand


def _result_device(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> int | None:
    """The NPU that gets the results, or None for the host. Refuses what a device would."""
    name, tensors = func._schema.name, tensors_in((args, kwargs))
    target = kwargs.get("device") or tensors[0].device
    if func.overloadpacket in _COPIES:
        if target.type != "npu" or any(tensor.is_cpu for tensor in tensors):
            machine.wait("A copy to or from the host")
        return machine.index(target.index) if target.type == "npu" else None
    if func.overloadpacket in _TAKE_HOST_INDICES:
        hosted = {id(index) for index in tensors_in(args[1]) if index.is_cpu}
        tensors = [tensor for tensor in tensors if id(tensor) not in hosted]
    if torch.Tag.data_dependent_output in func.tags or _shape_needs_values(func, args):
        machine.wait(name)
    scalars_allowed = [t for t in tensors if not (t.is_cpu and t.dim() == 0)]
    index = common_device(name, [*_changed_arguments(func, args, kwargs), *scalars_allowed])
    if kwargs.get("device") is None:
        return index
    return machine.index(target.index) if target.type == "npu" else None


def _shape_needs_values(func: Any, args: Sequence[Any]) -> bool:
    if func.overloadpacket is _aten.index:
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return torch.Tag.dynamic_output_shape in func.tags


def _changed_arguments(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    parameters = func._schema.arguments
    given = dict(zip((p.name for p in parameters), args, strict=False)) | kwargs
    return tensors_in([given.get(p.name) for p in parameters if p.is_write])


def launch(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run one of the vendor's operators by name, on the current chip's model."""
    chip = machine.chip
    try:
        asked = make_call(name, args, kwargs)
        call = asked.map_tensors(on_host)
        call.verify(chip)
        if machine.older_quantize and isinstance(call, Quantize):
            call.check_older_release()
    except NotModelledError:
        raise  # not a RuntimeError, or a test that expects the chip to refuse would pass
    except LabError as error:
        raise RefusalError(str(error)) from None
    index = common_device(name, list(asked.tensors().values()))

    def work() -> Any:
        stages: Stages = call.compute(chip)
        outputs = {output: stages[output] for output in call.outputs}
        for tracer in machine.tracers if machine.recording is None else ():
            tracer(call, outputs)
        return call.deliver(outputs)

    inputs = list(call.tensors().values())
    written = [tensor for key, tensor in call.tensors().items() if key in call.written]
    results = machine.launch(name, work, inputs, written)
    return tree_map_only(Tensor, lambda tensor: DeviceTensor(tensor, index), results)
