"""Refuse a tensor that is too large from its header, before any of it is read."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from labkit.errors import LabError

MAX_TENSOR_BYTES = 2**34
_MAX_SIZE = 2**63 - 1  # torch holds sizes and strides as int64
_max_values: ContextVar[int | None] = ContextVar("max_values", default=None)


def check_size(shape: Sequence[int], bits: int, source: object) -> int:
    """Return the bytes that a tensor takes, or refuse it if it is past a limit."""
    count, most = math.prod(shape), _max_values.get()
    if most is not None and count > most:
        raise LabError(
            f"{source} has {count:,} values, over the limit of {most:,}. Pass some of its rows."
        )
    size = count * bits // 8
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > _MAX_SIZE:
        size = max(size, _MAX_SIZE)
    if size > MAX_TENSOR_BYTES:
        raise LabError(
            f"{source} claims a tensor of shape {str(list(shape))[:200]}. The limit is "
            f"{MAX_TENSOR_BYTES >> 30} GiB: the header is damaged, or the tensor needs splitting."
        )
    return size


@contextmanager
def at_most(values: int) -> Iterator[None]:
    """Lower the limit for every reader."""
    token = _max_values.set(values)
    try:
        yield
    finally:
        _max_values.reset(token)
