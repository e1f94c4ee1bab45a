"""What a chip refuses, and what labkit does not model, each with its cause named."""

import pytest
import torch

import labkit
from labkit.errors import NotModelledError

X, ONE, HALF = torch.ones(2, 32).half(), torch.ones(1), {"output_dtype": torch.half}
A, B = torch.ones(2, 32, dtype=torch.int8), torch.ones(32, 16, dtype=torch.int8)
FP8, WIDE = A.to(torch.float8_e4m3fn), torch.ones(32, 65536, dtype=torch.int8)
EACH = torch.ones(16)  # one for each column of B
TOKEN = {"pertoken_scale": torch.ones(2), **HALF}


def tiles(m=128, k=128, n=128):
    return {"tiles": {"m": [m, m], "k": [k, k], "n": [n, n]}}


REFUSED = [
    ("A2", "npu_quant_matmul", (A, B, ONE.half()), TOKEN, "scale is float16, but must be float32"),
    (
        "A2",
        "npu_quant_matmul",
        (A.expand(3, 2, 32), B, ONE),
        TOKEN | {"pertoken_scale": torch.ones(3, 2)},
        r"pertoken_scale has shape \[3, 2\]",
    ),
    ("A2", "npu_quant_matmul", (A, WIDE, ONE), {}, "65535"),
    ("A2", "npu_quant_matmul", (A, B.T, ONE), {}, "K differ"),
    ("A2", "npu_quant_matmul", (A[:0], B, ONE), {}, "empty"),
    ("A2", "npu_quant_matmul", (FP8, FP8.T, ONE), HALF, "need 950"),
    ("A2", "npu_quant_matmul", (A, B, ONE), {"offset": ONE, **HALF}, "offset must be None"),
    ("310P", "npu_quant_matmul", (A, B, EACH), TOKEN | {"bias": EACH.half()}, "must be int32"),
    ("310P", "npu_quant_matmul", (A, B, EACH), TOKEN | {"bias": EACH}, "must be int32"),
    ("310P", "npu_quant_matmul", (A, B, EACH.long()), TOKEN, "must be float32"),
    ("310P", "npu_quant_matmul", (A, B, EACH), TOKEN | {"output_dtype": None}, "no kernel"),
    ("310P", "npu_quant_matmul", (A[None], B, EACH), TOKEN, "same batch sizes"),
    ("310P", "npu_quant_matmul", (A, B[:, :1], ONE), TOKEN, "above 1"),
    ("A2", "npu_quant_matmul_dequant", (X, B.T, ONE), {}, "Use 310P"),
    ("310P", "npu_quant_matmul_dequant", (X, B.T, ONE), {"bias": ONE}, "bias must be None"),
    ("A2", "npu_dynamic_quant", (X.float(),), {}, "float16 or bfloat16"),
    ("A2", "npu_dynamic_quant", (X.numpy(),), {}, "torch.as_tensor"),
    ("A2", "npu_dynamic_quant", (X[0],), {}, "dimensions"),
    ("A2", "npu_dynamic_quant", (X,), {"dst_type": 35}, "no dtype number"),
    ("310P", "npu_dynamic_quant", (X.bfloat16(),), {}, "must be float16"),
    ("310P", "npu_dynamic_quant", (X[:, :7],), {}, "multiple of 32"),
    ("310P", "npu_dynamic_quant_asymmetric", (X,), {}, "does not offer"),
    ("A2", "npu_dynamic_block_quant", (X,), {"col_block_size": 64}, "128"),
    ("950", "npu_dynamic_block_quant", (X,), {"dst_type": 290}, "'round'"),
    ("A3", "npu_dynamic_mx_quant", (X,), {}, "Use 950"),
    ("A2", "npu_quantize", (X, torch.ones(3), None, torch.qint8), {}, r"\[1\] or \[32\]"),
    ("A2", "npu_quantize", (X, ONE, None, torch.quint4x2), {}, "div_mode=True"),
    ("A2", "npu_anti_quant", (A.byte(), ONE), {}, "int8 or int32"),
    ("A2", "npu_trans_quant_param", (ONE, None, 2), {}, "round_mode"),
    ("A2", "npu_trans_quant_param", (X.float(),), {}, "several rows need 950"),
    (
        "A2",
        "npu_weight_quant_batchmatmul",
        (X, B, ONE.half()),
        {"antiquant_group_size": 32},
        "below K",
    ),
    (
        "A2",
        "atb_linear",
        (A, B.T, torch.ones(16)),
        {"out_dtype": torch.half},
        "npu_trans_quant_param",
    ),
    (
        "310P",
        "atb_linear",
        (A, B.T, torch.ones(16).long()),
        {"out_dtype": torch.half},
        "needs a bias",
    ),
    ("A2", "pypto_matmul", (A, B, torch.half), {"scale": 1e-7}, "above 1e-6"),
    ("A2", "pypto_matmul", (A, B, torch.int32), tiles(k=100), "kL0 is 100.*multiple of 32"),
    ("A2", "pypto_matmul", (A, B, torch.int32), tiles(256, 256, 256), "256 KiB of the L0C"),
    ("A2", "pypto_matmul", (A, B, torch.int32), {"tiles": [128]}, "must look like"),
]


@pytest.mark.parametrize(("chip", "name", "args", "kwargs", "message"), REFUSED)
def test_refusals_name_the_cause(on, chip, name, args, kwargs, message):
    with pytest.raises(labkit.ContractError, match=f"{name} on .*{message}"):
        getattr(on(chip), name)(*args, **kwargs)


def test_a_form_that_is_not_modelled_is_no_contract_error():
    with pytest.raises(NotModelledError, match="not modelled") as caught:
        labkit.backend("A2").npu_weight_quant_batchmatmul(X, B, ONE.half(), inner_precise=1)
    assert not isinstance(caught.value, labkit.ContractError)


def test_310p_would_read_past_a_single_scale():
    with pytest.raises(NotModelledError, match="one scale for all 16 columns"):
        labkit.backend("310P").npu_quant_matmul(A, B, ONE, **TOKEN)


def test_a_wrong_keyword_shows_the_signature():
    with pytest.raises(labkit.LabError, match="smooth_scales=None"):
        labkit.backend("A2").npu_dynamic_quant(X, smooth=X)


def test_a_list_of_sizes_must_hold_whole_numbers():
    codes = torch.ones(2, 2, dtype=torch.int8)
    with pytest.raises(labkit.ContractError, match=r"group_sizes.*whole numbers"):
        labkit.backend("950").npu_quant_matmul(codes, codes, torch.ones(2), group_sizes=["a", 1, 1])
