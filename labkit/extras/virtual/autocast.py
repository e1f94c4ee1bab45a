"""torch.autocast("npu"), with the policy that torch_npu's AutoCastOps.cpp gives each operation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from labkit.extras.virtual.machine import RefusalError, tensors_in

_KEY = "AutocastPrivateUse1"
_LOWERED = """
    _convolution _convolution.deprecated _scaled_dot_product_flash_attention _thnn_fused_gru_cell
    _thnn_fused_lstm_cell addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d conv3d
    conv_tbc conv_transpose1d conv_transpose2d.input conv_transpose3d.input convolution einsum
    gru_cell linalg_multi_dot linear lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell
    scaled_dot_product_attention
"""
_WIDENED = """
    acos asin binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity
    dist erfinv exp expm1 frobenius_norm.dim group_norm hinge_embedding_loss huber_loss kl_div
    l1_loss layer_norm log log10 log1p log2 logsumexp margin_ranking_loss mse_loss
    multi_margin_loss multilabel_margin_loss native_layer_norm nll_loss nll_loss2d norm.Scalar
    norm.ScalarOpt_dim nuclear_norm nuclear_norm.dim pdist poisson_nll_loss pow.Scalar
    pow.Tensor_Scalar pow.Tensor_Tensor reciprocal renorm rsqrt sinh smooth_l1_loss
    soft_margin_loss softplus tan triplet_margin_loss
"""
_ACCUMULATED = """
    cumprod cumsum linalg_matrix_norm linalg_matrix_norm.str_ord linalg_vector_norm log_softmax.int
    prod prod.dim_int softmax.int sum sum.dim_IntList
"""
_PROMOTED = "addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot"


def register_autocast() -> list[torch.library.Library]:
    """Return the libraries of autocast's kernels, which last only while they are held."""
    library, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, _KEY)
    policies: dict[str, Callable[..., Any]] = {
        _LOWERED: _lowered,
        _WIDENED: partial(_in_dtype, torch.float32),
        _ACCUMULATED: _accumulated,
        _PROMOTED: _promoted,
    }
    for names, policy in policies.items():
        for name in names.split():
            packet, _, overload = name.partition(".")
            func = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.impl(name, partial(_below_autocast, policy, func), _KEY)
    library.impl("binary_cross_entropy", _refuse_cross_entropy, _KEY)
    return [library, others]


def _below_autocast(policy: Callable[..., Any], func: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C._SetExcludeDispatchKeyGuard(getattr(torch.DispatchKey, _KEY), True):
        return policy(func, args, kwargs)


def _is_eligible(tensor: Tensor) -> bool:
    is_float = tensor.is_floating_point() and tensor.dtype != torch.float64
    return is_float and tensor.device.type == "npu"


def _in_dtype(dtype: torch.dtype, func: Any, args: Any, kwargs: Any) -> Any:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if _is_eligible(tensor) else tensor

    args, kwargs = tree_map_only(Tensor, cast, (args, kwargs))
    return func(*args, **kwargs)


def _lowered(func: Any, args: Any, kwargs: Any) -> Any:
    return _in_dtype(torch.get_autocast_dtype("npu"), func, args, kwargs)


def _accumulated(func: Any, args: Any, kwargs: Any) -> Any:
    """Ask for a float32 result, unless the caller has named a dtype."""
    is_named = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    if _is_eligible(args[0]) and not is_named:
        kwargs = kwargs | {"dtype": torch.float32}
    return func(*args, **kwargs)


def _promoted(func: Any, args: Any, kwargs: Any) -> Any:
    """Run in float32 if any operand has it."""
    dtypes = {tensor.dtype for tensor in tensors_in((args, kwargs)) if _is_eligible(tensor)}
    if torch.float32 in dtypes:
        return _in_dtype(torch.float32, func, args, kwargs)
    if dtypes - {torch.get_autocast_dtype("npu")}:
        raise RefusalError(
            f"{func._schema.name}: autocast promotes only float32 and its own dtype. "
            "Cast the operands to one of those."
        )
    return func(*args, **kwargs)


def _refuse_cross_entropy(*args: Any, **kwargs: Any) -> None:
    raise RefusalError(
        "binary_cross_entropy and BCELoss cannot run under autocast. Give the logits to "
        "binary_cross_entropy_with_logits or BCEWithLogitsLoss."
    )
