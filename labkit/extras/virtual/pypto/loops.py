"""PyPTO's loops and symbolic scalars. In an eager run every scalar is a known number."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from labkit.extras.virtual.pypto.enums import require


def _closed(operation: Callable[[int, int], int], *, reflected: bool = False) -> Any:
    def method(self: int, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        return SymbolicScalar(operation(int(left), int(right)))

    return method


class SymbolicScalar(int):
    """A size or a loop's index. Arithmetic on it gives another, which has `min` and `max` too."""

    __add__ = __radd__ = _closed(operator.add)
    __mul__ = __rmul__ = _closed(operator.mul)
    __sub__, __rsub__ = _closed(operator.sub), _closed(operator.sub, reflected=True)
    __mod__, __rmod__ = _closed(operator.mod), _closed(operator.mod, reflected=True)
    __floordiv__ = __truediv__ = _closed(operator.floordiv)
    __rfloordiv__ = __rtruediv__ = _closed(operator.floordiv, reflected=True)
    min, max = _closed(min), _closed(max)


class _Index(SymbolicScalar):
    steps: range


def loop(
    *bounds: int,
    name: str = "",
    idx_name: str = "",
    unroll_list: Sequence[int] | None = None,
    submit_before_loop: bool = False,
    parallel: bool = False,
) -> Iterator[SymbolicScalar]:
    """Count as `range` does. The keywords name and schedule the loop, and change no value."""
    steps = range(*bounds)
    for step in steps:
        index = _Index(step)
        index.steps = steps
        yield index


def loop_unroll(
    *bounds: int, unroll_list: Sequence[int] = (1,), **keywords: Any
) -> Iterator[tuple[SymbolicScalar, int]]:
    """Yield each index with the number of steps that it covers, the longest strides first."""
    whole = range(*bounds)
    start = whole.start
    for factor in sorted({*unroll_list, 1}, reverse=True):
        stride = whole.step * factor
        stop = whole.stop - (whole.stop - whole.start) % stride
        for index in loop(start, stop, stride, **keywords):
            yield index, factor
        start = stop


def is_loop_begin(index: Any) -> bool:
    """Return whether a loop's index is at its first step."""
    return index == _steps_of(index)[0]


def is_loop_end(index: Any) -> bool:
    """Return whether a loop's index is at its last step."""
    return index == _steps_of(index)[-1]


def _steps_of(index: Any) -> range:
    require(isinstance(index, _Index), f"{index!r} is no loop's index. Pass what pypto.loop gave.")
    return index.steps


def cond(condition: Any) -> bool:
    """Return whether a branch is taken."""
    return bool(condition)


def ceildiv(a: int, b: int) -> SymbolicScalar:
    """Divide, and round up."""
    return SymbolicScalar(-(-a // b))
