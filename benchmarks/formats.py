"""A Quantizer's round trip beside the libraries that round to any small float.

pychop brings dask and scikit-learn with it, so it is in the `bench` extra alone.
"""

import importlib
from collections.abc import Callable, Iterator

import gfloat.formats
import torch

import labkit
from benchmarks.measure import Row, faster, interleaved
from tests.support.formats import finite_format

SIZE = 4096
WIDTHS = ((4, 3), (3, 4), (5, 10), (4, 0))


def rivals(x: torch.Tensor, exponent: int, mantissa: int) -> dict[str, Callable[[], object]]:
    """Return each library's rounding of x. They are spared the scales, which labkit also finds."""
    try:
        pychop = importlib.import_module("pychop")
    except ImportError as error:
        raise SystemExit(f"This benchmark needs pychop ({error}): pip install pychop") from None
    info = finite_format(exponent, mantissa)
    array, chop = x.numpy(), pychop.Chop(exponent, mantissa)
    return {
        "gfloat": lambda: gfloat.round_ndarray(info, array, sat=True),
        "pychop": lambda: chop(array),  # its NumPy route is faster than its torch route
    }


def row(x: torch.Tensor, exponent: int, mantissa: int) -> Row:
    quantizer, others = labkit.Quantizer(f"e{exponent}m{mantissa}"), rivals(x, exponent, mantissa)
    ours, *theirs = interleaved(lambda: quantizer(x), *others.values(), rounds=3)
    (best, name), (worst, other) = sorted(zip(theirs, others, strict=True))
    return faster(f"`{quantizer}`", ours, f"{other}, {worst:.0f} ms; {name}", best, 10)


def rows() -> Iterator[Row]:
    x = torch.randn(SIZE, SIZE, generator=torch.Generator().manual_seed(0))
    for exponent, mantissa in WIDTHS:
        yield row(x, exponent, mantissa)
