"""Faults planted in independent kernels, on random shapes."""

from collections import Counter

import numpy as np
import pytest
import torch

import labkit
from labkit.ascend.ops import operators
from labkit.extras.kernels.diagnosis.causes import FIXES
from tests.extras.kernels.test_kernel_faults import MATMUL_FAULTS
from tests.support.kernels.core import KERNELS

ROUNDS = 3
DRAWS = 60  # some faults change the output of one draw in seven
# Its short int4 sums stay below 2048, where float16 is exact.
HARMLESS = {("quant_matmul_int4_per_token", "float-accumulator")}


def planted(case, fault, random):
    """The outputs with one fault. Two of the faults are about places, not arithmetic."""
    if fault == "tie-rule" and case.operator in ("npu_dynamic_quant", "npu_quant_matmul_dequant"):
        # A random peak gives no tie on which the rules differ. The kernel shares this memory.
        case.args[0][0, :2] = torch.tensor([127, 0.5])
    if fault not in ("region", "unexplained", "transposed output"):
        return case.outputs(fault)
    y, *rest = case.outputs()
    rows = torch.atleast_2d(y)
    if fault == "transposed output":
        return rows.T.reshape(y.shape), *rest
    if fault == "region":
        m, n = rows.shape
        rows[m - int(random.integers(1, 4)) if m > 1 else 0 :, n * 3 // 4 * (m == 1) :] = 77
    else:
        places = random.choice(y.numel(), max(y.numel() // 30, 3), replace=False)
        y.view(-1)[places] = y.view(-1)[random.permutation(y.numel())[: len(places)]]
    return y, *rest


def test_the_kernels_cover_every_operator_and_cause():
    made = [(make(np.random.default_rng(0)), faults) for make, faults in KERNELS.values()]
    assert {case.operator for case, _ in made} == set(operators())
    planned = {fault for _, faults in made for fault in faults}
    assert planned | {"unexplained"} | {cause for cause, _ in MATMUL_FAULTS.values()} | {
        "output-dtype",
        "group-list",
        "block-exponent",
        "scale-padding",
    } == set(FIXES)


@pytest.mark.parametrize("name", KERNELS)
def test_clean_outputs_give_no_finding(name):
    for seed in range(ROUNDS):
        case = KERNELS[name][0](np.random.default_rng(seed))
        found = labkit.diagnose(case.operator, case.args, case.kwargs, case.outputs(), case.chip)
        assert found.matches and found.causes == [], found


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("dequant_swiglu_grouped", "swiglu-clamp"),
        ("dequant_swiglu_grouped", "swiglu-halves"),
        ("grouped_swiglu_v2", "swiglu-halves"),
        ("weight_quant_batchmatmul_int4", "int4-offset"),
        ("dynamic_quant_int4", "int4-offset"),
    ],
)
def test_a_misgated_swiglu_and_int4_with_8_added_are_named(name, fault):
    case = KERNELS[name][0](np.random.default_rng(0))
    found = labkit.diagnose(case.operator, case.args, case.kwargs, case.outputs(fault), case.chip)
    assert found.findings[0].causes == (fault,), found


@pytest.mark.long
def test_the_planted_cause_comes_first_or_tied_in_95_percent_of_cases():
    tried, missed = Counter(), Counter()
    for name, (make, faults) in KERNELS.items():
        for fault in (*faults, "region", "unexplained", "transposed output"):
            for seed in range(DRAWS):
                if tried[name, fault] == ROUNDS:
                    break
                random = np.random.default_rng([seed, len(fault)])
                case = make(random)
                observed = planted(case, fault, random)
                if all(map(torch.equal, observed, case.outputs())):
                    continue
                found = labkit.diagnose(case.operator, case.args, case.kwargs, observed, case.chip)
                tried[name, fault] += 1
                # Findings tie, since each alone reproduces the output. A pair does not count.
                missed[name, fault] += (fault.split()[0],) not in [f.causes for f in found.findings]
    print(f"{tried.total() - missed.total()} of {tried.total()} named; missed: {+missed}")
    planned = {(name, fault) for name, (_, faults) in KERNELS.items() for fault in faults}
    assert planned - set(tried) == HARMLESS, "these faults never changed an output"
    assert missed.total() <= 0.05 * tried.total(), +missed
    assert [pair for pair in tried if missed[pair] == tried[pair] > 2] == []
