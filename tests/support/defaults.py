"""Run the same work under torch's standard defaults, and under those that model code sets."""

from contextlib import contextmanager, suppress
from functools import partial

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

import labkit
from labkit.ascend.formats.packing import as_bytes
from labkit.ascend.ops import make_call
from labkit.extras.kernels.probes import probes
from tests.support.kernels.core import KERNELS


@contextmanager
def changed_defaults(device="meta", dtype=torch.bfloat16):
    """A tensor made on the meta device has no values, so nothing can use one unnoticed."""
    torch.set_default_dtype(dtype)
    torch.set_default_device(device)
    try:
        yield
        made = torch.ones(1)
        assert (made.dtype, made.device.type) == (dtype, device), "the caller's defaults are lost"
    finally:
        torch.set_default_device(None)
        torch.set_default_dtype(torch.float32)


def bits(found):
    """Replace each tensor by its dtype, device, shape and bytes."""

    def describe(tensor):
        data = as_bytes(tensor.cpu().contiguous()).numpy().tobytes()
        return tensor.dtype, tensor.device.type, tuple(tensor.shape), data

    return tree_map_only(torch.Tensor, describe, found)


def both_ways(work, **defaults):
    expected = work()
    with changed_defaults(**defaults):
        found = work()
    return bits(found), bits(expected)


def operator_calls(npu):
    """Yield the name and a function for each probe and test kernel that this chip takes."""
    cases = [make(np.random.default_rng(0)) for make, _ in KERNELS.values()]
    calls = [make_call(case.operator, case.args, case.kwargs) for case in cases]
    for call in calls + [probe.call for probe in probes()]:
        with suppress(labkit.LabError):
            call.verify(npu.chip)
            yield call.name, partial(getattr(npu, call.name), **call.arguments())
