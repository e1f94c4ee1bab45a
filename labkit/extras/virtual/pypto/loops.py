"""PyPTO's loops and symbolic scalars. In an eager run every scalar is a known number."""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from labkit.errors import NotModelledError
from labkit.extras.virtual.pypto.enums import require


def _closed(operation: Callable[[int, int], int], *, reflected: bool = False) -> Any:
    def method(self: int, other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        return SymbolicScalar(operation(int(left), int(right)))

    return method


def _quotient(left: int, right: int) -> int:
    if left % right and (left < 0) != (right < 0):
        raise NotModelledError(
            f"Dividing {left} by {right} in a kernel",
            "PyPTO rounds it down for a static size, and toward zero for a dynamic one or an "
            "index. Keep both positive, and round up with pypto.ceildiv.",
        )
    return left // right


def _remainder(left: int, right: int) -> int:
    return left - right * _quotient(left, right)


def _of_conditions(operation: Callable[[int, int], int]) -> Callable[[int, int], int]:
    def combine(left: int, right: int) -> int:
        if not {left, right} <= {0, 1}:
            raise NotModelledError(
                f"& or | of {left} and {right} in a kernel",
                "PyPTO takes them as bits for a static size, and as conditions for a dynamic one "
                "or an index. Use % or a comparison.",
            )
        return operation(left, right)

    return combine


class SymbolicScalar(int):
    """A size, a loop's index or a condition. Any operation gives another, as do `min` and `max`.

    PyPTO computes these as C++ does, but a static size is Python's int. An eager run cannot tell
    the two apart, so it refuses a division, & or | on which they differ.
    """

    __add__ = __radd__ = _closed(operator.add)
    __mul__ = __rmul__ = _closed(operator.mul)
    __sub__, __rsub__ = _closed(operator.sub), _closed(operator.sub, reflected=True)
    __mod__, __rmod__ = _closed(_remainder), _closed(_remainder, reflected=True)
    __floordiv__ = __truediv__ = _closed(_quotient)
    __rfloordiv__ = __rtruediv__ = _closed(_quotient, reflected=True)
    __and__ = __rand__ = _closed(_of_conditions(operator.and_))
    __or__ = __ror__ = _closed(_of_conditions(operator.or_))
    __eq__, __ne__ = _closed(operator.eq), _closed(operator.ne)
    __lt__, __le__ = _closed(operator.lt), _closed(operator.le)
    __gt__, __ge__ = _closed(operator.gt), _closed(operator.ge)
    __hash__ = int.__hash__
    min, max = _closed(min), _closed(max)

    def __neg__(self) -> "SymbolicScalar":
        return SymbolicScalar(-int(self))

    def __invert__(self) -> "SymbolicScalar":
        """Negate a condition. For Python's own bool, ~True and ~False are both true."""
        return SymbolicScalar(not self)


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


def is_loop_begin(index: Any) -> SymbolicScalar:
    """Return whether a loop's index is at its first step."""
    return index == _steps_of(index)[0]


def is_loop_end(index: Any) -> SymbolicScalar:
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
    return SymbolicScalar(a + b - 1) // b
