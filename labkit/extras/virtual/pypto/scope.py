"""The settings in force in a kernel: its tile shapes, and the options of PyPTO's compiler."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from labkit.errors import NotModelledError
from labkit.extras.virtual.pypto.enums import ON_A_DEVICE, RunMode, require

# These steer how a kernel is compiled, scheduled and logged. None of them changes a value.
_COMPILER_OPTIONS = (
    "codegen_options",
    "debug_options",
    "host_options",
    "operation_options",
    "pass_options",
    "runtime_options",
    "new_ir",
)


@dataclass(frozen=True)
class Scope:
    device: int | None = None  # of the kernel that is running
    cube_tiles: dict[str, list[int]] | None = None
    split_k: bool = False
    vector_tiles: tuple[int, ...] = ()


_SCOPE = ContextVar("scope", default=Scope())  # noqa: B039 - it is frozen


def current(operation: str) -> Scope:
    """Return the settings for an operation, which must be within a kernel."""
    scope = _SCOPE.get()
    require(
        scope.device is not None, f"pypto.{operation} runs only in a pypto.frontend.jit kernel."
    )
    return scope


@contextmanager
def nested(**changes: Any) -> Iterator[None]:
    """Apply changes to the settings, and undo those and any later ones on leaving."""
    token = _SCOPE.set(replace(_SCOPE.get(), **changes))
    try:
        yield
    finally:
        _SCOPE.reset(token)


def check_options(groups: Mapping[str, Any]) -> None:
    """Refuse the options that ask for what an eager run cannot give."""
    for name, group in groups.items():
        if group and name not in _COMPILER_OPTIONS:
            raise NotModelledError(f"PyPTO's {name}", ON_A_DEVICE)
    if (groups.get("runtime_options") or {}).get("run_mode") in (RunMode.SIM, RunMode.SIM.value):
        raise NotModelledError(
            "pypto.RunMode.SIM",
            "Use RunMode.NPU for values. For PyPTO's timing model, run without the virtual NPU, "
            'or use labkit.explore("simulation").',
        )


@contextmanager
def options(
    name: str = "",
    *,
    vec_tile_shapes: Sequence[int] | None = None,
    cube_tile_shapes: Sequence[Any] | None = None,
    matrix_size: Sequence[int] | None = None,
    **groups: Any,
) -> Iterator[None]:
    """Set tile shapes and options for a block, or for a function that it decorates."""
    check_options(groups)
    with nested():
        if vec_tile_shapes is not None:
            set_vec_tile_shapes(*vec_tile_shapes)
        if cube_tile_shapes is not None:
            set_cube_tile_shapes(*cube_tile_shapes)
        if matrix_size is not None:
            set_matrix_size(matrix_size)
        yield


def set_cube_tile_shapes(
    m: Sequence[int], k: Sequence[int], n: Sequence[int], enable_split_k: bool = False
) -> None:
    """Set the [L0, L1] tiles of the matmuls that follow. Each matmul checks that they fit."""
    if len(k) == 3:  # kL0, then kL1 for each operand
        if k[1] != k[2]:
            raise NotModelledError("A different kL1 for each operand", ON_A_DEVICE)
        k = k[:2]
    tiles = {"m": list(map(int, m)), "k": list(map(int, k)), "n": list(map(int, n))}
    _SCOPE.set(replace(_SCOPE.get(), cube_tiles=tiles, split_k=enable_split_k))


def set_vec_tile_shapes(*shapes: int) -> None:
    """Set the tile of the vector operations that follow."""
    is_valid = all(isinstance(size, int) and size > 0 for size in shapes)
    require(is_valid, f"The vector tile is {list(shapes)}, but must be positive whole numbers.")
    _SCOPE.set(replace(_SCOPE.get(), vector_tiles=shapes))


def get_cube_tile_shapes() -> tuple[Any, ...]:
    """Return the tiles along m, k and n, and whether K is split among cores."""
    scope = _SCOPE.get()
    tiles = scope.cube_tiles or {axis: [0, 0] for axis in "mkn"}
    inner, outer = tiles["k"]
    return list(tiles["m"]), [inner, outer, outer], list(tiles["n"]), scope.split_k


def get_vec_tile_shapes() -> list[int]:
    """Return the tile of the vector operations."""
    return list(_SCOPE.get().vector_tiles)


def set_matrix_size(size: Sequence[int]) -> None:
    """Accept the [M, K, N] by which PyPTO addresses NZ operands. The model moves no data."""
    require(len(size) == 3, f"The matrix size is {list(size)}, but must be [M, K, N].")


def set_pass_options(**settings: Any) -> None:
    """Accept settings of the compiler's passes, which change no value."""


def set_semantic_label(label: str) -> None:
    """Accept a label for PyPTO's own timeline, which an eager run does not write."""
