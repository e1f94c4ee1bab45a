"""The tiled PyPTO kernel. It is 2-D, since pypto 0.2 refuses extend_params on batches."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch

from labkit.ops.pypto_matmul.tiles import Tiles

_TYPES = {
    torch.int8: "DT_INT8",
    torch.int32: "DT_INT32",
    torch.float16: "DT_FP16",
    torch.bfloat16: "DT_BF16",
    torch.float32: "DT_FP32",
}


@lru_cache(maxsize=16)
def build_kernel(
    pypto: Any,
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype],
    tiles: Tiles,
    *,
    a_trans: bool = False,
    b_trans: bool = False,
    has_bias: bool = False,
    has_words: bool = False,
    scale: float = 0.0,
    relu: bool = False,
    simulate: bool = False,
) -> Callable[..., None]:
    """kernel(a, b, bias, words, out), for the dtypes of the operands, the bias and the output.

    It always takes a bias and uint64 scale words [1, N], and reads those that it was built for.
    """
    operand_type, bias_type, out_type = (getattr(pypto, _TYPES[dtype]) for dtype in dtypes)
    tile_m, tile_k, tile_n = (list(pair) for pair in tiles)

    def multiply(a: Any, b: Any, bias: Any, words: Any) -> Any:
        extend = {"bias_tensor": bias} if has_bias else {}
        if has_words:
            extend["scale_tensor"] = words
        if scale:
            extend["scale"] = scale
        if relu:
            extend["relu_type"] = pypto.ReLuType.RELU
        pypto.set_cube_tile_shapes(tile_m, tile_k, tile_n)
        return pypto.matmul(
            a, b, out_type, a_trans=a_trans, b_trans=b_trans, extend_params=extend or None
        )

    # PyPTO compiles this function from its source, and takes the dtypes from its annotations.
    @pypto.frontend.jit(
        runtime_options={"run_mode": pypto.RunMode.SIM if simulate else pypto.RunMode.NPU},
        debug_options={"runtime_debug_mode": int(simulate)},
    )
    def kernel(  # type: ignore[no-untyped-def]  # noqa: ANN202
        a: pypto.Tensor([], operand_type),  # type: ignore[valid-type]
        b: pypto.Tensor([], operand_type),  # type: ignore[valid-type]
        bias: pypto.Tensor([], bias_type),  # type: ignore[valid-type]
        words: pypto.Tensor([], pypto.DT_UINT64),  # type: ignore[valid-type]
        out: pypto.Tensor([], out_type),  # type: ignore[valid-type]
    ):
        out[:] = multiply(a, b, bias, words)

    return kernel
