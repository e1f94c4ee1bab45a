"""Tests that need several devices."""

from collections.abc import Callable
from typing import Any

from labkit.extras.virtual.torch_npu import npu
from labkit.extras.virtual.torch_npu.testing.common_utils import skip_unless


def skipIfUnsupportMultiNPU(npu_number_needed: int) -> Callable[..., Any]:
    reason = f"needs {npu_number_needed} devices"
    return skip_unless(lambda: npu.device_count() >= npu_number_needed, reason)
