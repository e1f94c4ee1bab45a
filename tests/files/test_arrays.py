"""Arrays in memory that a tensor cannot stand for as they are."""

import tracemalloc

import numpy as np
import pytest
import torch

from labkit.errors import LabError
from labkit.explorer.inputs import MAX_VALUES, given_tensor
from labkit.explorer.view import View
from labkit.files.tensors import as_float32, as_tensor
from labkit.studies import study_named

X = np.random.default_rng(0).normal(size=(8, 32))
MASKED = np.ma.masked_equal([[1.0, -9999], [3, 4]], -9999)


@pytest.mark.parametrize("value", [MASKED, list(MASKED)])
def test_masked_values_are_refused(value):
    with pytest.raises(LabError, match="masked values"):
        given_tensor("x", value)


def test_a_mask_that_hides_nothing_is_no_fault():
    assert as_tensor(MASKED[1], "x").tolist() == [3, 4]


@pytest.mark.parametrize("name", ["error", "scales"])
def test_a_study_refuses_what_float32_would_flush_to_zero(name):
    with pytest.raises(LabError, match="too small for float32"):
        View(study_named(name), x=X * 1e-50).sheet()


def test_one_tiny_row_is_refused_and_one_tiny_value_is_not():
    x = torch.tensor([[1, 1e-50], [0, 0], [1e-50, -2e-50]], dtype=torch.float64)
    assert as_float32(x[:2], "x").tolist() == [[1, 0], [0, 0]]
    with pytest.raises(LabError, match="Row 2 of x has no value above 2e-50"):
        as_float32(x, "x")


@pytest.mark.parametrize("dtype", [np.int8, np.dtype("int8"), torch.int8])
def test_numpys_types_name_a_dtype(tmp_path, dtype):
    assert View(study_named("tiles"), dtype=dtype).settings.dtype == "int8"
    (tmp_path / "x.bin").write_bytes(b"\x01\xff")
    assert given_tensor("x", tmp_path / "x.bin", dtype=dtype, shape=2).value.tolist() == [1, -1]


def test_a_mapped_array_past_the_limit_is_refused_before_it_is_copied(tmp_path):
    with (tmp_path / "x.bin").open("wb") as file:
        file.truncate(MAX_VALUES + 1)
    mapped = np.memmap(tmp_path / "x.bin", np.int8, "r")
    tracemalloc.start()
    try:
        with pytest.raises(LabError, match="over the limit"):
            given_tensor("x", mapped)
        assert tracemalloc.get_traced_memory()[1] < MAX_VALUES // 100
    finally:
        tracemalloc.stop()
