"""Formats as gfloat describes them, for the tests and the benchmark."""

import gfloat


def finite_format(exponent, mantissa):
    """An eXmY with the usual bias, in which every code is finite."""
    return gfloat.FormatInfo(
        f"e{exponent}m{mantissa}",
        k=1 + exponent + mantissa,
        precision=mantissa + 1,
        bias=2 ** (exponent - 1) - 1,
        is_signed=True,
        domain=gfloat.Domain.Finite,
        has_nz=True,
        num_high_nans=0,
        has_subnormals=True,
        is_twos_complement=False,
    )
