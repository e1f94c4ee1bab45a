"""What the snapshots hold: every recipe's output, and every study's numbers.

They guard against changes that nobody meant. After a deliberate one, write them again with
`python -m tests.snapshots.cases`, and say in the commit which figures moved and why.
"""

import itertools
import json
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from torch.overrides import TorchFunctionMode

import labkit
from labkit.explorer.view import View
from labkit.studies import study_named

OUTPUTS, NUMBERS = (
    Path(__file__).with_name(name) for name in ("outputs.safetensors", "numbers.json")
)
RECIPES = [
    *("w8a8-dynamic", "w8a8-static", "w4a8", "w8a16", "w4a16"),
    *("fp8", "hif8", "mxfp8", "mxfp4", "fp8-block", "w16a16"),
]
STUDIES = [
    ("error", {"bits": 4, "clip": 0.5}),
    ("error", {"symmetric": False, "data": "mild"}),
    ("error", {"format": "hif8"}),
    ("scales", {"granularity": "tensor", "calibration": "mse", "bits": 4}),
    ("scales", {"granularity": "group", "calibration": "percentile", "storage": "bf16 reciprocal"}),
    ("scales", {"granularity": "mx", "format": "fp4"}),
    ("channels", {"smooth": 0.5}),
    *(("matmul", {"recipe": recipe, "smooth": 0.3}) for recipe in RECIPES),
    ("matmul", {"clip": 0.5, "asymmetric": True, "dtype": "bfloat16"}),
    ("recipes", {}),
    ("fixpipe", {}),
    ("tiles", {}),
    ("chips", {"operator": "npu_quantize"}),
    ("faults", {"fault": "scale-width"}),
]


class SumsRoundedOnce(TorchFunctionMode):
    """Multiplies float32 matrices in float64, since BLAS orders a sum differently on each CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.matmul and args[0].dtype == torch.float32:
            return (args[0].double() @ args[1].double()).float()
        return function(*args, **kwargs or {})


def outputs():
    """By recipe, chip, dtype and variant, for each that the chip runs."""
    random = np.random.RandomState(0)
    x, weight, bias = (torch.tensor(random.randn(*s)).float() for s in ((4, 128), (32, 128), (32,)))
    variants = {
        "plain": {},
        "full": {"bias": bias, "smooth": 0.5, "asymmetric": True, "group_size": 32},
    }
    found = {}
    for key in itertools.product(RECIPES, ("310P", "A2", "950"), ("float16", "bfloat16"), variants):
        recipe, chip, dtype, variant = key
        with suppress(labkit.ContractError), SumsRoundedOnce():
            layer = labkit.prepare(
                weight, recipe, calibration=x, chip=chip, dtype=dtype, **variants[variant]
            )
            found[" ".join(key)] = layer(x.to(getattr(torch, dtype)))
    return found


def key_of(study, settings):
    return " ".join([study, *(f"{name}={value}" for name, value in settings.items())])


def numbers(study, settings):
    with SumsRoundedOnce():
        return View(study_named(study), **settings).compute().numbers


if __name__ == "__main__":
    save_file(outputs(), OUTPUTS)
    NUMBERS.write_text(
        json.dumps({key_of(*case): numbers(*case) for case in STUDIES}, indent=1) + "\n"
    )
