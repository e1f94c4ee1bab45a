"""The exact product of int8 matrices, by the faster of two routes on this machine."""

from collections.abc import Callable
from functools import cache, reduce
from time import perf_counter

import torch
from torch import Tensor

from labkit.ops.core.tiling import spans

# 1024 products of 128 x 128 reach 2^24, the last count that float32 holds exactly.
_EXACT_DEPTH = 1024
_TIMED_RUNS = 5


def integer_product(a: Tensor, b: Tensor) -> Tensor:
    """int8 a [M, K] @ int8 b [K, N], as int32."""
    # _int_mm picks its layout from the strides, which say nothing along an axis of size 1.
    if min(*a.shape, b.shape[1]) > 1 and uses_int_mm():
        return torch._int_mm(a.contiguous(), b if b.T.is_contiguous() else b.contiguous())
    return _float_product(a, b)


def uses_int_mm() -> bool:
    """Whether torch._int_mm is both faster than float32 here, and exact.

    Without VNNI or oneDNN it is a plain loop, or goes through 16-bit sums that saturate.
    """
    return _int_mm_wins(torch.backends.mkldnn.enabled)


@cache
def _int_mm_wins(mkldnn_enabled: bool) -> bool:
    """The argument is the cache's key: that switch changes the kernel behind _int_mm."""
    try:
        # Speed comes first, which spares a plain loop the larger products of the other check.
        return _int_mm_is_faster() and _int_mm_is_exact()
    except RuntimeError:  # this build has no kernel for the CPU
        return False


def _int_mm_is_faster() -> bool:
    # A plain loop takes 5 ms at this size, and a good kernel's time is not yet all overhead.
    a = torch.ones(128, 256, dtype=torch.int8)
    threads = torch.get_num_threads()
    # On a busy host, a team of threads would time the wait for its last member.
    torch.set_num_threads(1)
    try:
        return _best_seconds(torch._int_mm, a, a.T) < _best_seconds(_float_product, a, a.T)
    finally:
        torch.set_num_threads(threads)


def _best_seconds(route: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor) -> float:
    """The shortest of a few runs, since warming up and other processes only ever add time."""
    seconds = []
    for _ in range(_TIMED_RUNS):
        start = perf_counter()
        route(a, b)
        seconds.append(perf_counter() - start)
    return min(seconds)


def _int_mm_is_exact() -> bool:
    generator = torch.Generator().manual_seed(0)
    extremes = torch.tensor([-128, -127, 127], dtype=torch.int8)
    for m, k, n in ((2, 2, 2), (3, 67, 5), (33, 1100, 65), (128, 256, 128)):
        a, b = (extremes[torch.randint(3, s, generator=generator)] for s in ((m, k), (k, n)))
        a[0], a[1], b[:, 0], b[:, 1] = 127, -128, 127, -128
        exact = (a.double() @ b.double()).int()
        if not all(torch._int_mm(a, right).equal(exact) for right in (b, b.T.contiguous().T)):
            return False
    return True


def _float_product(a: Tensor, b: Tensor) -> Tensor:
    sums = ((a[:, part].float() @ b[part].float()).int() for part in spans(len(b), _EXACT_DEPTH))
    return reduce(Tensor.add_, sums)
