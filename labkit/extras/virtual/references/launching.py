"""How a function of CPU tensors becomes an operator of the virtual device, with its gradient."""

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import wraps
from numbers import Real
from operator import index
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.contract import dtype_in
from labkit.errors import ContractError, NotModelledError
from labkit.extras.virtual.machine import RefusalError, machine
from labkit.extras.virtual.tensor import DeviceTensor, common_device, on_host
from labkit.torch_defaults import standard_defaults

Function = Callable[..., Any]
Ints = Sequence[int] | None
LABEL = "A reference in plain torch, and not the chip's bits."


def check_floats(**tensors: Tensor | None) -> None:
    """Check that the first tensor has a float type of the chip, and the others the same."""
    (name, first), *others = tensors.items()
    assert first is not None
    dtype_in(name, first, *machine.chip.floats, torch.float32)
    for other, tensor in others:
        dtype_in(other, tensor, first.dtype, when=f"like {name}")


def check_indices(name: str, indices: Tensor, count: int) -> None:
    """Check that integers lie in [0, count). The chip would read or write other memory."""
    dtype_in(name, indices, torch.int32, torch.int64)
    outside = indices[(indices < 0) | (indices >= count)]
    if len(outside):
        raise ContractError(f"{name} holds {int(outside[0])}, but must be from 0 to {count - 1}.")


def reference(
    *,
    gradients: Collection[str] = (),
    written: Collection[str] = (),
    unmodelled: Collection[str] = (),
    on_310p: bool = True,
) -> Callable[[Function], Function]:
    """Make an operator of a function that has the name and the signature of the wheel's.

    `gradients` names the arguments that op-plugin's derivatives.yaml gives one, from the first
    output. `written` names those changed in place, and `unmodelled` those that must keep their
    defaults. `on_310p` is false where the kernel's page in ops-transformer omits that chip.
    """

    def decorate(function: Function) -> Function:
        name, signature = function.__name__, inspect.signature(function)

        @wraps(function)
        def operator(*args: Any, **kwargs: Any) -> Any:
            with _as_the_device_refuses(name):
                if not on_310p and machine.chip.family == "310P":
                    raise ContractError("310P does not offer it. Use A2, A3 or 950.")
                given = _bind(signature, args, kwargs, unmodelled)
            tensors = {key: value for key, value in given.items() if isinstance(value, Tensor)}
            if all(tensor.is_meta for tensor in tensors.values()):
                with torch.device("meta"):
                    return function(**given)
            device = common_device(name, list(tensors.values()))
            hosts = {key: on_host(tensor) for key, tensor in tensors.items()}
            call = _Call(function, given | hosts, list(hosts), gradients, written, device)
            if not any(tensor.requires_grad for tensor in tensors.values()):
                return call.forward()
            return _WithGradient.apply(call, *tensors.values())

        operator.__doc__ = f"{inspect.getdoc(function)}\n\n{LABEL}"
        return operator

    return decorate


@contextmanager
def _as_the_device_refuses(name: str) -> Iterator[None]:
    try:
        yield
    except ContractError as error:
        raise RefusalError(f"{name}: {error}") from None


def _bind(
    signature: inspect.Signature, args: Any, kwargs: Any, unmodelled: Collection[str]
) -> dict[str, Any]:
    """Return the arguments by name, converted as torch converts them for a schema."""
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise ContractError(f"{error}. It takes {', '.join(signature.parameters)}.") from None
    for key, value in given.items():
        parameter = signature.parameters[key]
        if value is None and parameter.default is None:
            continue
        given[key] = _converted(key, value, parameter.annotation)
        if key in unmodelled and (parameter.default is None or given[key] != parameter.default):
            raise NotModelledError(f"The argument {key}")
    return given


def _converted(name: str, value: Any, kind: Any) -> Any:
    is_list = kind in (Ints, Sequence[int])
    with suppress(TypeError):
        if is_list:
            return [index(item) for item in value]  # a copy, which a graph may keep
        if kind in (int, int | None):
            return index(value)
        if kind in (float, bool) and isinstance(value, Real | Tensor):
            return kind(value)
        if isinstance(value, kind):
            return value
    wanted = "a list of integers" if is_list else inspect.formatannotation(kind)
    raise ContractError(f"{name} is of type {type(value).__name__}, but must be {wanted}.")


@dataclass(frozen=True)
class _Call:
    function: Function
    arguments: dict[str, Any]  # with the host's tensors
    tensors: list[str]
    gradients: Collection[str]
    written: Collection[str]
    device: int
    generator: torch.Generator = field(default_factory=torch.Generator)  # as the forward pass began

    def forward(self) -> Any:
        """Launch the operator, and return its outputs on the device."""

        def work() -> Any:
            if self.gradients:  # the backward pass must draw the same dropout
                self.generator.set_state(torch.get_rng_state())
            return self.function(**self.arguments)

        return self._launch(self.function.__name__, work)

    def backward(self, gradient: Tensor, wanted: list[str]) -> tuple[Tensor, ...]:
        """Launch the gradients of the first output, by running the function again."""

        def work() -> tuple[Tensor, ...]:
            # A graph replays under inference_mode, whose tensors autograd takes only as copies.
            with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng([]):
                torch.set_rng_state(self.generator.get_state())
                copies = {key: self.arguments[key].detach().clone() for key in self.tensors}
                leaves = [copies[key].requires_grad_() for key in wanted]
                outputs = self.function(**self.arguments | copies)
                first = outputs[0] if isinstance(outputs, tuple) else outputs
                return torch.autograd.grad(first, leaves, host.clone())

        host = on_host(gradient)
        return self._launch(f"{self.function.__name__}_backward", work, host)

    def _launch(self, name: str, compute: Callable[[], Any], *more_inputs: Tensor) -> Any:
        def work() -> Any:
            with _as_the_device_refuses(name), standard_defaults():
                return _map_outputs(Tensor.contiguous, compute())

        inputs = [*more_inputs, *(self.arguments[key] for key in self.tensors)]
        outputs = machine.launch(name, work, inputs, [self.arguments[key] for key in self.written])
        return _map_outputs(lambda tensor: DeviceTensor(tensor, self.device), outputs)


def _map_outputs(change: Callable[[Tensor], Tensor], outputs: Any) -> Any:
    if isinstance(outputs, tuple):
        return tuple(_map_outputs(change, output) for output in outputs)
    return change(outputs) if isinstance(outputs, Tensor) else outputs


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, call: _Call, *tensors: Tensor) -> Any:
        context.call = call
        context.save_for_backward(*tensors)
        outputs = call.forward()
        if call.gradients and isinstance(outputs, tuple):
            context.mark_non_differentiable(*(t for t in outputs[1:] if isinstance(t, Tensor)))
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor, *others: Any) -> Any:
        call: _Call = context.call
        if not call.gradients:
            raise RefusalError(
                f"derivative for npu::{call.function.__name__} is not implemented, here or in "
                "torch_npu. Write that step with torch's own operations, or detach its inputs."
            )
        # Reading the saved tensors refuses any that was changed in place since.
        saved = zip(call.tensors, context.saved_tensors, context.needs_input_grad[1:], strict=True)
        wanted = [key for key, _, needed in saved if needed and key in call.gradients]
        found = dict(zip(wanted, call.backward(gradient, wanted), strict=True)) if wanted else {}
        return None, *map(found.get, call.tensors)
