"""A printed value is known only to its last digit."""

import io
from pathlib import Path

import numpy as np
import pytest
import torch

import labkit
from labkit.explorer.view import View
from labkit.extras.kernels.diagnosis.cases import read_case
from labkit.extras.kernels.diagnosis.diagnose import examine
from labkit.studies import study_named
from tests.extras.kernels.test_kernel_faults import HALF, dot, operands
from tests.support.kernels.core import cut, f16


def array(x):
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy()


def table(x):
    text = io.StringIO()
    np.savetxt(text, x.double().numpy(), "%.6f")
    return text.getvalue()


PRINTERS = {
    "torch": str,
    "numpy": lambda x: str(array(x)),
    "numpy's repr": lambda x: repr(array(x)),
    "%g": lambda x: f"[{', '.join(f'{value:g}' for value in x.tolist())}]",
    "savetxt": table,
}


@pytest.fixture
def pasted(tmp_path):
    def load(text, **options):
        (tmp_path / "print.txt").write_text(text)
        return labkit.load(tmp_path / "print.txt", **options)

    return load


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("printer", PRINTERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("size", [1e-7, 0.05, 1, 3000])
def test_a_print_equals_its_own_tensor_on_either_side(pasted, printer, dtype, size):
    x = (normal(32) * size).to(dtype)
    shown = pasted(PRINTERS[printer](x))
    for found in (labkit.compare(shown, x), labkit.compare(x, shown), labkit.compare(shown, shown)):
        assert found.mismatches == 0, found
        assert all(verdict.passed for verdict in found.verdicts), found


def test_a_value_past_the_last_digit_differs(pasted):
    shown = pasted("tensor([0.1234, 0.1234, 0.1234, 0.0000, 0.0000, nan, inf])")
    x = torch.tensor([0.12344, 0.12336, 0.12346, -4e-5, 6e-5, torch.nan, 1e30])
    for found in (labkit.compare(shown, x), labkit.compare(x, shown)):
        assert found.steps.nonzero()[:, 0].tolist() == [2, 4, 6]
        assert "is a print, so what agrees to 4 decimal(s)" in found.summary


def test_scientific_notation_is_known_to_its_own_last_digit(pasted):
    shown = pasted("tensor([1.2340e+03, 1.2340e+03, 1.2340e-09, 1.2340e-09, 0.0000e+00])")
    x = torch.tensor([1234.04, 1234.06, 1.23404e-9, 1.23406e-9, 1e-20])
    assert labkit.compare(shown, x).steps.nonzero()[:, 0].tolist() == [1, 3, 4]


@pytest.mark.parametrize("text", ["tensor([1., 2.])", "[1.0, 2.0]", "[1 2]", "[1.  2.5]"])
def test_whole_numbers_and_short_binary_fractions_are_exact(pasted, text):
    shown = pasted(text)
    assert labkit.compare(shown.float() + 0.01, shown).mismatches == 2


def test_the_explorer_allows_for_a_print_however_it_arrives(tmp_path, pasted):
    x = normal(4, 8)
    shown = pasted(str(x), dtype="float32", shape="4x8")
    for observed in (shown, tmp_path / "print.txt"):
        view = View(study_named("compare"), observed=observed, golden=x)
        assert view.compute().mismatches == 0
    view.update(observed=view.context.inputs["observed"].turned(), golden=x.T)
    assert view.compute().mismatches == 0


def small_matmul():
    a, b, scale = operands(8, 64, 16)
    return a, b, scale / 2**13  # four decimals do not tell the float16 outputs apart


@pytest.mark.parametrize(("short", "causes"), [(0, []), (1, ["k-off-by-one"])])
def test_a_printed_output_is_diagnosed_as_the_tensor_would_be(tmp_path, pasted, short, causes):
    a, b, scale = small_matmul()
    y = torch.from_numpy((dot(a[:, short:], b[short:]) * cut(scale)).astype(f16))
    text = f"[{', '.join(f'{value:.4f}' for value in y.flatten().tolist())}]"
    shown = pasted(text)
    assert not shown.half().equal(y.flatten())
    found = labkit.diagnose("npu_quant_matmul", (a, b, scale), HALF, shown)
    assert found.causes == causes and "y is a print, known only to 4 decimal(s)" in found.verdict
    assert examine(read_case(found.save(tmp_path / "case"))).causes == causes
    values = {"x1": a, "x2": b, "scale": scale, "observed": tmp_path / "print.txt"}
    result = View(study_named("diagnose"), arguments="output_dtype=float16", **values).compute()
    assert (result.causes.split(), result.mismatches > 0) == (causes, bool(short))


def test_a_printed_input_is_not_blamed_on_the_kernel_and_hides_no_gross_fault(pasted):
    a, b, scale = operands(8, 64, 16)
    y = (dot(a, b) * cut(scale)).astype(f16)
    args = a, b, pasted(str(torch.from_numpy(scale)), dtype="float32")
    found = labkit.diagnose("npu_quant_matmul", args, HALF, y)
    assert (found.matches, found.causes) == (None, []) and "scale is a print" in found.verdict
    assert labkit.diagnose("npu_quant_matmul", args, HALF, y * 1.5).matches is False


def test_a_stored_case_of_version_3_keeps_its_digits():
    found = examine(read_case(Path(__file__).parents[2] / "stored" / "case-v3"))
    assert found.matches and "known only to 4 decimal(s)" in found.verdict
