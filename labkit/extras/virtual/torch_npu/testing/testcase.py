"""TestCase, which passes and fails what the vendor's does, and says by how much."""

import os
import random
import sys
import unittest
from collections.abc import Iterable, Mapping, Sequence
from math import isinf
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor

from labkit.extras.virtual.torch_npu import npu
from labkit.extras.virtual.torch_npu.testing.common_utils import get_npu_device


def run_tests() -> None:
    unittest.main(argv=sys.argv)


class TestCase(unittest.TestCase):
    precision = 1e-5
    exact_dtype = False
    npu_device: str

    @classmethod
    def setUpClass(cls) -> None:
        cls.npu_device = get_npu_device()
        npu.set_device(cls.npu_device)

    def setUp(self) -> None:
        seed = int(os.environ.get("SEED", "666"))
        random.seed(seed)
        torch.manual_seed(seed)

    def assertRtolEqual(
        self,
        x: Any,
        y: Any,
        prec: float = 1e-4,
        prec16: float = 1e-3,
        auto_trans_dtype: bool = False,
        message: str | None = None,
    ) -> None:
        """Outside bfloat16, a share `prec` of the values may be wrong by any amount."""
        if isinstance(x, Sequence) and isinstance(y, Sequence):
            for pair in zip(x, y, strict=False):
                self.assertRtolEqual(*pair, prec, prec16, auto_trans_dtype, message)
            return
        x, y = _like(x, y), _like(y, x)
        if auto_trans_dtype:
            x = x.to(y.dtype)
        if fault := _rtol_fault(x, y, prec, prec16):
            self.fail(f"{fault} {message or ''}")

    def assertEqual(
        self,
        x: Any,
        y: Any,
        prec: Any = None,
        message: str = "",
        allow_inf: bool = False,
        exact_dtype: bool | None = None,
    ) -> None:
        """Numbers and tensors agree within an absolute `prec`; containers, item by item."""
        if isinstance(prec, str):
            prec, message = None, prec
        prec = self.precision if prec is None else prec
        options = (prec, message, allow_inf, exact_dtype)
        exactly = super().assertEqual
        if isinstance(x, Tensor) and isinstance(y, Tensor):
            if self.exact_dtype if exact_dtype is None else exact_dtype:
                exactly(x.dtype, y.dtype, message)
            exactly(x.shape, y.shape, message)
            self.assertLessEqual(_largest_difference(x, y, allow_inf), prec, message)
        elif isinstance(x, Number | np.bool_) or isinstance(y, Number | np.bool_):
            x, y = (value.item() if hasattr(value, "item") else value for value in (x, y))
            both_infinite = allow_inf and x == y and isinf(x)
            self.assertLessEqual(0 if both_infinite else abs(x - y), prec, message)
        elif isinstance(x, Mapping) and isinstance(y, Mapping):
            exactly(x.keys(), y.keys(), message)
            self.assertEqual([x[key] for key in x], [y[key] for key in x], *options)
        elif _is_ordered(x) and _is_ordered(y):
            exactly(len(x), len(y), message)
            for first, second in zip(x, y, strict=True):
                self.assertEqual(first, second, *options)
        else:
            exactly(x, y, message)


def _is_ordered(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | set)


def _like(value: Any, other: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().cpu()
    if isinstance(value, Sequence) and isinstance(other, Tensor):
        return torch.tensor(value, dtype=other.dtype)
    return torch.from_numpy(np.array(value))


def _rtol_fault(x: Tensor, y: Tensor, prec: float, prec16: float) -> str:
    if x.shape != y.shape:
        return f"shape error: {list(x.shape)} against {list(y.shape)}."
    if x.dtype != y.dtype:
        return f"dtype error: {x.dtype} against {y.dtype}."
    if x.dtype in (torch.bool, torch.bfloat16):
        agree = x == y if x.dtype == torch.bool else torch.isclose(x, y, prec16, prec16)
        return "" if agree.all() else f"result error: {int((~agree).sum())} of {x.numel()} differ."
    a, b = x.numpy(), y.numpy()
    if (np.isnan(a) != np.isnan(b)).any():
        return "result error: the NaNs are in different places."
    share, floor = (prec16, 6e-8) if x.dtype == torch.float16 else (prec, 1e-9)
    with np.errstate(all="ignore"):  # in the values' own dtype, where integers wrap round
        gap = np.abs(np.where(np.isnan(a), 0, b - a))
        relative = gap / (np.maximum(np.abs(a), np.abs(b)) + floor)
    misses = min(np.count_nonzero(~(error <= share)) for error in (gap, relative))
    if misses > a.size * share:
        return f"result error: {misses} of {a.size} are off by over {share:g}, up to {gap.max():g}."
    return ""


def _largest_difference(x: Tensor, y: Tensor, allow_inf: bool) -> float:
    """NaN where only one side is NaN. y takes x's dtype first, as in the vendor's."""
    if x.is_cpu and x.dtype in (torch.float16, torch.bfloat16):
        x = x.float()
    a, b = x.detach().cpu().double(), y.detach().to(x.dtype).cpu().double()
    alike = (a.isnan() & b.isnan()) | (a.isinf() & (a == b) & allow_inf)
    return float((a - b).abs().masked_fill(alike, 0).max()) if a.numel() else 0.0
