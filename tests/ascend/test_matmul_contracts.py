"""Sizes, transposes and NZ layout in the matmuls, by the host checks of ops-nn."""

import pytest
import torch

import labkit
from labkit.ascend.layouts import NZ, tagged
from labkit.errors import NotModelledError

QUANT, WEIGHT_ONLY, ATB = "npu_quant_matmul", "npu_weight_quant_batchmatmul", "atb_linear"
HALF = {"output_dtype": torch.half}


def nz(tensor):
    return tagged(tensor.clone(), NZ)


def codes(*shape):
    return torch.ones(shape, dtype=torch.int8)


def nibbles(rows, columns):
    return torch.full((rows, columns // 8), 0x11111111, dtype=torch.int32)


def fp8(tensor, dtype=torch.float8_e4m3fn):
    return tensor.to(dtype)


def halves(*shape):
    return torch.ones(shape).half()


# Every value is 1, so each output is K, plus 1 for a bias.
A, B, X, ONE, EACH = codes(2, 256), codes(256, 64), halves(2, 256), torch.ones(1), torch.ones(64)
A4, B4, B4_T, B_T = nibbles(2, 256), nibbles(256, 64), nibbles(64, 256).T, codes(64, 256).T
WORDS = torch.full((64,), 0x3F800000)
WIDE, X_BF16, EACH_BF16 = codes(2, 65536), X.bfloat16(), EACH.bfloat16()
TOKEN = {"pertoken_scale": torch.ones(2), **HALF}
ATB_TOKEN = {"pertoken_scale": torch.ones(2), "out_dtype": torch.half}
W4A8 = {"offset": 8 * 256 * EACH, **TOKEN}


def groups(size):
    return {"antiquant_group_size": size}


TAKEN = [
    ("310P", QUANT, (A, B, EACH), TOKEN, 256),
    ("310P", QUANT, (nz(A), nz(B_T), EACH), TOKEN, 256),
    ("A2", QUANT, (A, nz(B), WORDS[None]), HALF, 256),
    ("A2", QUANT, (A4, nz(B4), EACH), HALF, 256),
    ("A2", QUANT, (A, nz(B4), WORDS.to(torch.uint64)), W4A8, 256),
    ("A2", QUANT, (A[:, :2], WIDE, ONE), TOKEN, 2),
    ("950", QUANT, (A[:, :2], WIDE, ONE), HALF, 2),
    ("950", QUANT, (A, nz(B), EACH), TOKEN, 256),
    ("950", QUANT, (fp8(A), nz(fp8(B)), EACH), TOKEN, 256),
    ("950", WEIGHT_ONLY, (X_BF16[:, :8], B[:8], EACH_BF16), {"bias": EACH_BF16}, 9),
    ("950", WEIGHT_ONLY, (halves(2, 2), WIDE, halves(1)), {}, 2),
    ("950", WEIGHT_ONLY, (X, B_T, halves(64, 2).T), groups(128), 256),
    ("950", WEIGHT_ONLY, (X, nz(B4), halves(64)), {}, 256),
    ("A2", WEIGHT_ONLY, (X, nz(B), halves(64)), {}, 256),
    ("A2", ATB, (A, nz(B_T.T), EACH), {"out_dtype": torch.bfloat16}, 256),
    ("A2", ATB, (codes(3, 2, 256), codes(3, 64, 256), EACH), ATB_TOKEN, 256),
    ("950", ATB, (codes(3, 2, 256), codes(3, 64, 256), EACH), ATB_TOKEN, 256),
    ("A2", WEIGHT_ONLY, (X, nz(B4_T), halves(64)), {}, 256),
    ("A2", WEIGHT_ONLY, (X, nz(B4), halves(2, 64)), groups(128), 256),
]
REFUSED = [
    ("A2", QUANT, (A, B, WORDS[None]), HALF, r"scale has shape \[1, 64\]"),
    ("950", QUANT, (A, nz(B), WORDS[None]), HALF, r"scale has shape \[1, 64\]"),
    ("950", QUANT, (A, B, EACH), {"bias": EACH.int()[None]}, r"bias has shape \[1, 64\]"),
    ("950", QUANT, (fp8(A), fp8(B), EACH), TOKEN | {"bias": EACH[None]}, "bias has shape"),
    ("A2", QUANT, (A4[None], B4, EACH), HALF | {"bias": EACH.int()[None, None]}, "bias has shape"),
    ("950", QUANT, (A, B, EACH), {"group_sizes": [0, 0, 32]}, "group_sizes needs"),
    ("950", QUANT, (codes(0, 2, 256), B, EACH), {}, "empty"),
    ("310P", QUANT, (A, B[:, :1], ONE), HALF, "above 1"),
    ("310P", QUANT, (A[:, :2], WIDE, torch.ones(65536)), TOKEN, "65535"),
    ("310P", QUANT, (nz(A), B, EACH), HALF, "x1 is in NZ layout"),
    ("310P", QUANT, (A, nz(B), EACH), HALF, "an NZ x2 must be a transposed view"),
    ("A2", QUANT, (nz(A), B, EACH), TOKEN, "x1 is in NZ layout"),
    ("A2", QUANT, (A4, nz(B4), EACH), TOKEN, "int4 x2 can be NZ only"),
    ("A2", QUANT, (A, nz(B4), WORDS), W4A8, "must be uint64"),
    ("950", QUANT, (A4, nz(B4), EACH), HALF, "int4 operands, x2 cannot be NZ"),
    ("950", QUANT, (fp8(A, torch.float8_e5m2), nz(fp8(B)), EACH), HALF, "cannot be NZ"),
    ("950", QUANT, (A, nz(B[:, :1]), ONE), HALF, "above 1"),
    ("950", QUANT, (fp8(codes(256, 2)).T, nz(fp8(B)), EACH), TOKEN, "x1 is a transposed"),
    ("A2", WEIGHT_ONLY, (X_BF16, B, EACH_BF16), {"bias": EACH_BF16}, "must be float32"),
    ("950", WEIGHT_ONLY, (X_BF16, nz(B), EACH_BF16), {"bias": EACH_BF16}, "must be float32"),
    ("A2", WEIGHT_ONLY, (halves(2, 2), WIDE, halves(1)), {}, "65535"),
    ("950", WEIGHT_ONLY, (halves(2, 2), nz(WIDE), halves(65536)), {}, "65535"),
    ("A2", WEIGHT_ONLY, (halves(2, 65536).T, B[:2], halves(1)), {}, "M is 65536"),
    ("950", WEIGHT_ONLY, (X[:0], B, halves(64)), {}, "empty"),
    ("950", WEIGHT_ONLY, (halves(256, 2).T, B, halves(64)), {}, "x is a transposed"),
    ("950", WEIGHT_ONLY, (X, B_T, halves(2, 64)), groups(128), "must be one too"),
    ("A2", WEIGHT_ONLY, (X, B, halves(64, 2).T), groups(128), "but weight is not"),
    ("A2", WEIGHT_ONLY, (nz(X), B, halves(64)), {}, "x is in NZ layout"),
    ("A2", WEIGHT_ONLY, (X, nz(B), halves(1)), {}, "with one scale"),
    ("A2", WEIGHT_ONLY, (X, nz(B), halves(64)), {"quant_scale": ONE}, "with quant_scale"),
    ("950", WEIGHT_ONLY, (X, nz(B), halves(2, 64)), groups(128), "int8 weight cannot be NZ"),
    ("950", WEIGHT_ONLY, (X, nz(B4_T), halves(64)), {}, "cannot be transposed"),
    ("A2", WEIGHT_ONLY, (X, nz(B4), halves(64)), {}, "per channel"),
    ("A2", WEIGHT_ONLY, (X, nz(B4), halves(8, 64)), groups(32), "64 or 128"),
    ("A2", WEIGHT_ONLY, (X, nz(nibbles(256, 32)), halves(2, 32)), groups(128), "N is 32"),
    ("A2", ATB, (A, nz(B_T.T), EACH), ATB_TOKEN, "weight is in NZ layout"),
    ("A2", ATB, (X, nz(halves(64, 256)), None), {"out_dtype": None, "bias": EACH}, "NZ layout"),
    ("A2", ATB, (A[None], B_T.T, EACH), ATB_TOKEN, "needs a 3-D weight"),
    ("A2", ATB, (A, B_T.T, EACH[None]), ATB_TOKEN, "deq_scale has shape"),
    ("310P", "npu_quant_matmul_dequant", (X, nz(codes(64, 256)), EACH), {}, "NZ layout"),
]


@pytest.mark.parametrize(("chip", "name", "args", "kwargs", "value"), TAKEN)
def test_calls_that_the_chip_takes(chip, name, args, kwargs, value):
    y = getattr(labkit.backend(chip), name)(*args, **kwargs)
    assert y.unique().tolist() == [value]


@pytest.mark.parametrize(("chip", "name", "args", "kwargs", "message"), REFUSED)
def test_calls_that_the_chip_refuses(chip, name, args, kwargs, message):
    with pytest.raises(labkit.ContractError, match=message):
        getattr(labkit.backend(chip), name)(*args, **kwargs)


@pytest.mark.parametrize("convert", [torch.clone, fp8])
@pytest.mark.parametrize("options", [HALF, TOKEN | {"pertoken_scale": torch.ones(0)}])
def test_950_multiplies_no_rows(on, convert, options):
    y = on("950").npu_quant_matmul(convert(A[:0]), convert(B), EACH, **options)
    assert (y.shape, y.dtype) == ((0, 64), torch.half)


def test_310p_reads_an_nz_weight_its_own_way():
    with pytest.raises(NotModelledError, match="an NZ weight"):
        labkit.backend("310P").npu_weight_quant_batchmatmul(X, nz(B), halves(64))


def test_a_weight_only_layer_takes_a_transposed_input_on_950():
    layer = labkit.prepare(torch.full((64, 256), 127.0), "w8a16", dtype=torch.half, chip="950")
    assert layer(halves(256, 2).T).unique().tolist() == [127 * 256]
