"""A tensor on the virtual device, and how torch's operations and the vendor's run on it.

Its values live in a CPU tensor, where torch or a chip's model computes them.
"""

from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import DispatchKey, Tensor
from torch.utils._pytree import tree_map_only

from labkit.ascend.layouts import PLAIN, format_of, tagged
from labkit.ascend.operator import Stages
from labkit.ascend.ops import make_call
from labkit.ascend.ops.quantize import Quantize
from labkit.errors import LabError, NotModelledError
from labkit.extras.virtual.allocator import count
from labkit.extras.virtual.machine import RefusalError, machine, tensors_in

_aten = torch.ops.aten
_switch_off = torch._C._SetExcludeDispatchKeyGuard
_make_wrapper = Tensor._make_wrapper_subclass
_CPU = torch.device("cpu")
_HALVES = (torch.float16, torch.bfloat16)
_COPIES = (_aten.copy_, _aten._to_copy)
_PRODUCTS = (_aten.mm, _aten.bmm, _aten.addmm, _aten.baddbmm, _aten.linear)
# Composites that are launched as one, unless autograd needs their 4 and 30 parts.
WHOLE = (_aten.linear.default, _aten.scaled_dot_product_attention.default)
_TAKE_HOST_INDICES = (_aten.index, _aten.index_put, _aten.index_put_, _aten._index_put_impl_)


class DeviceTensor(Tensor):
    host: Tensor
    _host_class = Tensor

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, host: Tensor, index: int) -> "DeviceTensor":
        count(host, index)
        return wrap(host, torch.device("npu", index))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        rules, kwargs = _rules(func), kwargs or {}
        if rules.is_custom and _has_kernel(func, DispatchKey.PrivateUse1):
            # A custom operator's own kernel gets the device's tensors, and launches what it calls.
            return func._op_dk(DispatchKey.PrivateUse1, *args, **kwargs)
        if rules.is_composite:  # under inference_mode, such as .to() and .item() arrive whole
            return func._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        return _dispatch(rules, args, kwargs)

    def record_stream(self, stream: Any) -> None:
        """Do nothing: every launch has finished, so no stream still needs the memory."""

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
        storage: Any = self.host.untyped_storage()
        storage.labkit_device = self.device
        return storage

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
        vars(twin).update(deepcopy(self.__getstate__(), memo))
        return twin

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if isinstance(self, torch.nn.Parameter):  # which has printed its own heading
            return repr(wrap(self.host, self.device, requires_grad=self.requires_grad))
        values = torch._tensor_str._tensor_str(self.detach().cpu(), len("tensor("))
        text = torch._tensor_str._str(self, tensor_contents=values)
        return text.replace(type(self).__name__, "tensor", 1)

    def __format__(self, spec: str) -> str:
        return format(self.item() if self.dim() == 0 else repr(self), spec)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "host"}

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Save as torch saves any device's tensor, so the file needs no labkit."""
        return self._reduce_ex_internal(protocol)


def wrap(
    host: Tensor, device: torch.device, cls: Any = DeviceTensor, requires_grad: bool = False
) -> DeviceTensor:
    """Return the tensor on `device` whose values `host` holds."""
    if host.is_inference() != torch.is_inference_mode_enabled():
        # A view is of its base's kind, in whichever mode it is taken.
        with torch.inference_mode(host.is_inference()):
            return wrap(host, device, cls, requires_grad)
    tensor: Any = _make_wrapper(
        cls,
        host.shape,
        host.stride(),
        host.storage_offset(),
        dtype=host.dtype,
        device=device,
        requires_grad=requires_grad,
    )
    tensor.host = host
    if host.is_conj():
        torch._C._set_conj(tensor, True)
    if host.is_neg():
        torch._C._set_neg(tensor, True)
    return tensor


def on_host(tensor: Tensor) -> Tensor:
    """Return the CPU tensor that holds a tensor's values, without a copy."""
    return tensor.host if isinstance(tensor, DeviceTensor) else tensor


def common_device(name: str, tensors: Sequence[Tensor]) -> int:
    """Return the index of the one NPU that holds them all."""
    return _common_device(name, tensors).index


def _common_device(name: str, tensors: Sequence[Tensor]) -> torch.device:
    devices = {tensor.device for tensor in tensors}
    if len(devices) > 1:
        raise RefusalError(
            f"{name}: Expected all tensors to be on the same device, but found "
            f"{' and '.join(sorted(map(str, devices)))}. Move them with .to(device)."
        )
    (device,) = devices
    if not isinstance(tensors[0], DeviceTensor):
        raise RefusalError(f"{name} runs on the NPU, but its tensors are on {device}. Use .npu().")
    return device


@dataclass(frozen=True, slots=True)
class _Rules:
    """What an operation's schema says, read once, since that takes longer than most launches."""

    func: Any
    name: str
    is_custom: bool
    is_composite: bool
    is_view: bool
    is_copy: bool
    is_product: bool
    takes_host_indices: bool
    waits: bool  # the host needs the values, for a number or a shape
    only_reshapes: bool
    written: tuple[tuple[int, str], ...]  # the arguments' places and names


def _has_kernel(func: Any, key: DispatchKey) -> bool:
    """Ask the dispatcher. `func` itself would count the compiler's Python decompositions too."""
    is_known = torch._C._dispatch_has_kernel(func.name())
    return is_known and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key)


@cache
def _rules(func: Any) -> _Rules:
    packet, tags = func.overloadpacket, set(func.tags)
    needs_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    arguments = enumerate(func._schema.arguments)
    return _Rules(
        func=func,
        name=func._schema.name,
        is_custom=func.namespace != "aten" or _has_kernel(func, DispatchKey.PrivateUse1),
        is_composite=func not in WHOLE and _has_kernel(func, DispatchKey.CompositeImplicitAutograd),
        is_view=func.is_view,
        is_copy=packet in _COPIES,
        is_product=packet in _PRODUCTS,
        takes_host_indices=packet in _TAKE_HOST_INDICES,
        waits=bool(tags & needs_values) and packet is not _aten.index,
        only_reshapes=torch.Tag.inplace_view in tags,
        written=tuple((place, each.name) for place, each in arguments if each.is_write),
    )


def _dispatch(rules: _Rules, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run one of torch's own operations, with the CPU's arithmetic and a device's rules."""
    changed: list[Tensor] = []
    for place, name in rules.written:
        _to_host([args[place] if place < len(args) else kwargs.get(name)], changed)
    for tensor in changed:
        if isinstance(tensor, DeviceTensor):
            tensor.host = tensor.host.detach()  # a graph keeps the shape that it captured

    tensors: list[Tensor] = []
    host_args = _to_host(args, tensors, freeze=not rules.is_copy)
    host_kwargs = kwargs
    if kwargs:
        host_kwargs = dict(zip(kwargs, _to_host(kwargs.values(), tensors), strict=True))
        if kwargs.get("device") is not None and kwargs["device"].type == "npu":
            host_kwargs["device"] = _CPU
    device = _result_device(rules, args, kwargs.get("device"), tensors, changed)

    if machine.recording is None and not machine.profilers:
        results = _compute(rules, host_args, host_kwargs, tensors)
    else:
        results = machine.launch(
            rules.name,
            lambda: _compute(rules, host_args, host_kwargs, tensors),
            inputs=tensors_in((host_args, host_kwargs)),
            written=[] if rules.only_reshapes else [on_host(tensor) for tensor in changed],
        )
    results = _to_device(results, device, changed, rules.is_view)
    for tensor in changed:
        if isinstance(tensor, DeviceTensor) and _geometry(tensor) != _geometry(tensor.host):
            tensor.data = wrap(tensor.host, tensor.device)
            count(tensor.host, tensor.device.index)
    return results


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _to_host(values: Iterable[Any], found: list[Tensor], freeze: bool = False) -> list[Any]:
    """Return the values with the host's tensors for the device's, and add each tensor to `found`.

    With `freeze`, a scalar of the host is copied, as a graph keeps the value that it captured.
    """
    hosted = []
    for value in values:
        if isinstance(value, DeviceTensor):
            found.append(value)
            value = value.host
        elif type(value) in (list, tuple):
            value = _to_host(value, found, freeze)
        elif isinstance(value, Tensor):
            found.append(value)
            if freeze and value.dim() == 0:
                value = value.clone()
        hosted.append(value)
    return hosted


def _to_device(
    result: Any, device: torch.device | None, changed: list[Tensor], is_view: bool
) -> Any:
    if isinstance(result, Tensor):
        for tensor in changed:
            if on_host(tensor) is result:
                return tensor
        if device is None:
            return result
        if not is_view:
            if result.layout is not torch.strided:
                raise NotModelledError("A sparse tensor on the NPU", "Keep it on the CPU.")
            count(result, device.index)
        return wrap(result, device)
    if isinstance(result, list | tuple):
        return type(result)(_to_device(each, device, changed, is_view) for each in result)
    return result


def _compute(rules: _Rules, args: list[Any], kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
    for tensor in tensors:
        if tensor.is_conj() or tensor.is_neg():
            # These are bits, whose readers torch switches off below __torch_dispatch__.
            with (
                _switch_off(DispatchKey.Conjugate, False),
                _switch_off(DispatchKey.Negative, False),
            ):
                return rules.func(*args, **kwargs)
    if rules.is_product:
        return _product(rules.func, args, kwargs)
    return rules.func._op(*args, **kwargs)


def _product(func: Any, args: list[Any], kwargs: dict[str, Any]) -> Tensor:
    """Multiply matrices. 16-bit floats sum in float32, as on the cube unit and faster on a CPU."""
    operands = [value for value in args if isinstance(value, Tensor)]
    dtype = operands[-1].dtype
    names_dtype = isinstance(args[-1], torch.dtype)  # out_dtype=, for which the CPU has no kernel
    if names_dtype:
        if operands[-2].dtype != dtype or args[-1] not in (dtype, torch.float32):
            raise RefusalError(
                f"{func._schema.name}: the matrices must have one dtype, and out_dtype must be "
                f"that or float32. Got {operands[-2].dtype}, {dtype} and {args[-1]}."
            )
    elif dtype not in _HALVES or any(operand.dtype != dtype for operand in operands):
        return func(*args, **kwargs)
    options = {name: value for name, value in kwargs.items() if name != "out"}
    wide = [operand.float() if operand.dtype in _HALVES else operand for operand in operands]
    result = func.overloadpacket.default(*wide, **options).to(args[-1] if names_dtype else dtype)
    return _aten.cat.out([result], out=kwargs["out"]) if "out" in kwargs else result


def _result_device(
    rules: _Rules,
    args: Sequence[Any],
    asked: torch.device | None,
    tensors: list[Tensor],
    changed: list[Tensor],
) -> torch.device | None:
    """Return the NPU that gets the results, or None for the host. Refuse what a device would."""
    device = tensors[0].device
    if rules.is_copy:
        if (asked or device).type != "npu" or any(tensor.is_cpu for tensor in tensors):
            machine.wait("A copy to or from the host")
    else:
        if rules.takes_host_indices:
            indices = tensors_in(args[1])
            hosted = {id(index) for index in indices if index.is_cpu}
            tensors = [tensor for tensor in tensors if id(tensor) not in hosted]
            if rules.name == "aten::index" and any(each.dtype == torch.bool for each in indices):
                machine.wait(rules.name)
        if rules.waits:
            machine.wait(rules.name)
        for tensor in tensors[1:]:
            if tensor.device != device:
                no_scalars = [each for each in tensors if not (each.is_cpu and each.dim() == 0)]
                device = _common_device(rules.name, [*changed, *no_scalars])
                break
    if asked is None:
        return device if isinstance(tensors[0], DeviceTensor) or not rules.is_copy else None
    return torch.device("npu", machine.index(asked.index)) if asked.type == "npu" else None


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
