"""What `import pypto` gives on the virtual NPU: a front end that runs a kernel eagerly.

It covers the matmul family and the operations around it. Any other name is refused.
"""

from typing import Any

from labkit.errors import NoSuchModelError
from labkit.extras.virtual.pypto import experimental, frontend
from labkit.extras.virtual.pypto.casts import cast, dequantize, quantize
from labkit.extras.virtual.pypto.cube import matmul, scaled_mm
from labkit.extras.virtual.pypto.enums import (
    ON_A_DEVICE,
    CastMode,
    DataType,
    ReLuType,
    RunMode,
    SaturationMode,
    StatusType,
    TileOpFormat,
    TransMode,
)
from labkit.extras.virtual.pypto.frontend import jit
from labkit.extras.virtual.pypto.loops import (
    SymbolicScalar,
    ceildiv,
    cond,
    is_loop_begin,
    is_loop_end,
    loop,
    loop_unroll,
)
from labkit.extras.virtual.pypto.scope import (
    get_cube_tile_shapes,
    get_vec_tile_shapes,
    options,
    set_cube_tile_shapes,
    set_matrix_size,
    set_pass_options,
    set_semantic_label,
    set_vec_tile_shapes,
)
from labkit.extras.virtual.pypto.tensors import (
    Tensor,
    assemble,
    full,
    reshape,
    unsqueeze,
    view,
    zeros,
)
from labkit.extras.virtual.pypto.vector import OPERATIONS, clip, transpose

__all__ = [
    "CastMode", "DataType", "ReLuType", "RunMode", "SaturationMode", "SymbolicScalar", "Tensor",
    "TileOpFormat", "TransMode", "assemble", "cast", "ceildiv", "clip", "cond", "dequantize",
    "experimental", "frontend", "full", "get_cube_tile_shapes", "get_vec_tile_shapes",
    "is_loop_begin", "is_loop_end", "jit", "loop",
    "loop_unroll", "matmul", "options", "quantize", "reshape", "scaled_mm", "set_cube_tile_shapes",
    "set_matrix_size", "set_pass_options", "set_semantic_label", "set_vec_tile_shapes",
    "transpose", "unsqueeze", "view", "zeros",
]  # fmt: skip

_OTHER_NAMES: dict[str, Any] = {
    **DataType.__members__,
    **StatusType.__members__,
    **OPERATIONS,
    "tensor": Tensor,
    "symbolic_scalar": SymbolicScalar,
    "min": SymbolicScalar.min,
    "max": SymbolicScalar.max,
}


def __getattr__(name: str) -> Any:
    if name not in _OTHER_NAMES:
        raise NoSuchModelError(f"pypto.{name}", ON_A_DEVICE)
    return _OTHER_NAMES[name]
