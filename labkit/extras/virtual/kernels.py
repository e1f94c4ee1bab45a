"""The few kernels that the device must have itself. `tensor.py` gives all others to the CPU."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from labkit.extras.virtual.machine import machine
from labkit.extras.virtual.tensor import WHOLE, DeviceTensor, on_host

_aten = torch.ops.aten
# Every other operation starts from a tensor that one of these has made.
_FACTORIES = {
    "empty.memory_format": _aten.empty.memory_format,
    "empty_strided": _aten.empty_strided.default,
    "tril_indices": _aten.tril_indices.default,
    "triu_indices": _aten.triu_indices.default,
    "_efficientzerotensor": _aten.zeros.default,
}
_RANKS_WITH_OUT = ("out", "out_tol_tensor", "atol_rtol_float_out", "atol_rtol_tensor_out")


def register_kernels() -> torch.library.Library:
    """Return the library of the device's kernels, which last only while it is held."""
    library = torch.library.Library("aten", "IMPL")
    for name, factory in _FACTORIES.items():
        library.impl(name, partial(_make, factory), "PrivateUse1")
    library.impl("_copy_from", _copy_from, "PrivateUse1")
    library.impl("_local_scalar_dense", _item, "PrivateUse1")
    library.impl("_pack_padded_sequence", _pack_sequences, "PrivateUse1")
    for composite in WHOLE:
        library.impl(composite, partial(_whole_or_in_parts, composite), "AutogradPrivateUse1")
    # These are written in torch's own operations, so autograd finds their gradients.
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_thnn_fused_lstm_cell", _lstm_cell, key)
        library.impl("_thnn_fused_gru_cell", _gru_cell, key)
        for overload in _RANKS_WITH_OUT:
            library.impl(f"linalg_matrix_rank.{overload}", _rank_into, key)
    return library


def _make(factory: Any, *args: Any, device: torch.device, **options: Any) -> Tensor:
    return DeviceTensor(factory(*args, device="cpu", **options), machine.index(device.index))


def _copy_from(source: Tensor, target: Tensor, non_blocking: bool = False) -> Tensor:
    """Copy for torch.tensor(..., device="npu"), which passes over the subclass."""
    machine.wait("A copy to or from the host")
    on_host(target).copy_(on_host(source))
    return target


def _item(tensor: Tensor) -> Any:
    """Read one value, also for torch.tensor([a, b]), which passes over the subclass."""
    machine.wait("Reading a value (.item())")
    return on_host(tensor).item()


def _pack_sequences(*args: Any) -> Any:
    """Run torch's code for any device, because the lengths stay on the host."""
    pack = _aten._pack_padded_sequence.default
    return pack._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args)


def _whole_or_in_parts(composite: Any, *args: Any, **options: Any) -> Any:
    """Launch a composite as one, unless autograd or the compiler must see its parts."""
    tensors = [value for value in args if isinstance(value, Tensor)]
    # A checkpoint runs twice, once without gradients, and must draw the same dropout both times.
    has_dropout = any(isinstance(value, float) and value > 0 for value in args)
    if (
        has_dropout
        or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        or torch.autograd.forward_ad._current_level >= 0
        or not all(isinstance(tensor, DeviceTensor) for tensor in tensors)
    ):
        return composite._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **options)
    with torch._C._AutoDispatchBelowAutograd():
        return composite(*args, **options)


def _rank_into(*args: Any, out: Tensor, **options: Any) -> Tensor:
    """Write a matrix's rank into `out`, which torch leaves unwritten for a subclass of Tensor."""
    rank = torch.linalg.matrix_rank(*args, **options)
    return out.resize_(rank.shape).copy_(rank)


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
    admit, forget, candidate, output = gates.chunk(4, dim=1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return output.sigmoid() * cell.tanh(), cell, cell.new_empty(0)  # no workspace is needed


def _gru_cell(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    input_reset, input_update, input_new = _biased(from_input, input_bias).chunk(3, dim=1)
    hidden_reset, hidden_update, hidden_new = _biased(from_hidden, hidden_bias).chunk(3, dim=1)
    reset, update = (input_reset + hidden_reset).sigmoid(), (input_update + hidden_update).sigmoid()
    candidate = (input_new + reset * hidden_new).tanh()
    return candidate + update * (hidden - candidate), hidden.new_empty(0)
