"""The mistakes of a first kernel or golden, each written out in plain NumPy or torch."""

import numpy as np
import pytest
import torch

import labkit
from labkit.extras.kernels.diagnosis.cases import read_case
from labkit.extras.kernels.diagnosis.diagnose import examine
from tests.support.kernels.core import cut, f16, f32, nibbles, words

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered")
HALF = {"output_dtype": torch.float16}


def operands(m=64, k=256, n=96, experts=()):
    random = np.random.default_rng(m)
    a, b = (random.integers(-128, 128, s).astype(np.int8) for s in ((m, k), (*experts, k, n)))
    return a, b, random.uniform(1e-3, 1e-2, (*experts, n)).astype(f32)


def token_scale(m):
    return np.random.default_rng(1).uniform(0.1, 0.9, m).astype(f32)


def dot(a, b):
    return (a.astype(float) @ b.astype(float)).astype(f32)


def nz(matrix, width):
    """The memory of an NZ matrix [strips, tiles, 16, width], with zeros in its edge tiles."""
    padded = np.pad(matrix, ((0, -len(matrix) % 16), (0, -matrix.shape[1] % width)))
    return padded.reshape(len(padded) // 16, 16, -1, width).transpose(2, 0, 1, 3)


def as_nd(matrix, width):
    return nz(matrix, width).reshape(-1)[: matrix.size].reshape(matrix.shape)


def without_last_rows(y):
    y[len(y) * 3 // 4 :] = 0
    return y


def overwritten(a, b, tile):
    for start in range(0, len(b), tile):
        total = dot(a[:, start : start + tile], b[start : start + tile])
    return total


def causes_of(operator, args, options, observed, chip="A2"):
    return [f.causes for f in labkit.diagnose(operator, args, options, observed, chip).findings]


MATMUL_FAULTS = {
    "b transposed": ("transposed", lambda a, b, s: dot(a, b.reshape(b.T.shape).T) * s),
    "a transposed": ("transposed", lambda a, b, s: dot(a.reshape(a.T.shape).T, b) * s),
    "rows left at zero": ("region", lambda a, b, s: without_last_rows(dot(a, b) * s)),
    "no scale": ("scale-missing", lambda a, b, s: dot(a, b)),
    "scale twice": ("scale-twice", lambda a, b, s: dot(a, b) * s * s),
    "scale[0]": ("scale-axis", lambda a, b, s: dot(a, b) * s[0]),
    "int8 sums": ("narrow-accumulator", lambda a, b, s: (a @ b) * s),
    "int16 sums": ("narrow-accumulator", lambda a, b, s: (a.astype(np.int16) @ b) * s),
    "uint8 a": ("signedness", lambda a, b, s: dot(a.view(np.uint8), b) * s),
    "uint8 both": ("signedness", lambda a, b, s: dot(a.view(np.uint8), b.view(np.uint8)) * s),
    "relu": ("relu", lambda a, b, s: np.maximum(dot(a, b) * s, 0)),
    "last 32 of K": ("k-tile", lambda a, b, s: dot(a[:, :-32], b[:-32]) * s),
    "K - 1": ("k-off-by-one", lambda a, b, s: dot(a[:, :-1], b[:-1]) * s),
    "K from 1": ("k-off-by-one", lambda a, b, s: dot(a[:, 1:], b[1:]) * s),
    "sum overwritten": ("k-overwrite", lambda a, b, s: overwritten(a, b, 64) * s),
    "scale[n + 1]": ("scale-index", lambda a, b, s: dot(a, b) * np.roll(s, -1)),
    "scale.max()": ("scale-axis", lambda a, b, s: dot(a, b) * s.max()),
    "NZ weight": ("layout", lambda a, b, s: dot(a, as_nd(b, 32)) * s),
    "NZ weight [N, K]": ("layout", lambda a, b, s: dot(a, as_nd(b.T, 32).T) * s),
    "NZ output": ("layout", lambda a, b, s: as_nd(dot(a, b) * s, 16)),
    "fp16 sums": (
        "early-fp16",
        lambda a, b, s: (dot(a, b).astype(f16) * s).clip(-65504, 65504),
    ),
}


@pytest.mark.parametrize(
    ("fault", "rows", "plain"),
    [
        *((fault, 64, True) for fault in MATMUL_FAULTS),
        *((fault, 64, False) for fault in ("scale twice", "NZ weight", "fp16 sums")),
        ("b transposed", 300, True),
        ("NZ output", 5, True),
        ("NZ output", 300, True),
        ("last 32 of K", 1, True),
    ],
)
def test_a_matmul_fault_is_named_with_either_scale_at_any_height(fault, rows, plain):
    cause, kernel = MATMUL_FAULTS[fault]
    a, b, scale = operands(rows)
    y = kernel(a, b, scale if plain else cut(scale)).astype(f16)
    wanted = (cause, "scale-width") if plain and fault != "no scale" else (cause,)
    assert causes_of("npu_quant_matmul", (a, b, scale), HALF, y) == [wanted]


def only_finding(a, b, scale, y):
    (finding,) = labkit.diagnose("npu_quant_matmul", (a, b, scale), HALF, y.astype(f16)).findings
    return finding


@pytest.mark.parametrize(("tile", "words"), [(32, "of 32,"), (96, "of 96,"), (256, "128 or 256,")])
def test_an_overwritten_sum_is_named_with_its_tile(tile, words):
    a, b, scale = operands(96, 384)
    finding = only_finding(a, b, scale, overwritten(a, b, tile) * cut(scale))
    assert finding.causes == ("k-overwrite",) and words in finding.evidence


@pytest.mark.parametrize("width", [np.asarray, cut])
@pytest.mark.parametrize("choose", [np.max, np.min, np.mean])
def test_one_scale_for_every_column_is_named_with_its_value(choose, width):
    a, b, scale = operands(96, 384)
    finding = only_finding(a, b, scale, dot(a, b) * width(choose(scale, keepdims=True)))
    assert finding.causes[0] == "scale-axis" and f"{choose(scale):.6g}" in finding.evidence


@pytest.mark.parametrize("width", [np.asarray, cut])
@pytest.mark.parametrize(("step", "beyond"), [(1, 0), (1, 0.004), (-1, np.nan)])
def test_a_scale_read_one_place_off_is_named_whatever_lies_past_its_end(step, beyond, width):
    a, b, scale = operands(96, 384)
    memory = np.pad(width(scale), 1, constant_values=beyond)
    finding = only_finding(a, b, scale, dot(a, b) * memory[1 + step :][:96])
    assert finding.causes == ("scale-index", "scale-width")[: 1 + (width is not cut)]
    assert ("i + 1" if step == 1 else "i - 1") in finding.evidence


@pytest.mark.parametrize("plain", [False, True])
def test_a_call_without_its_output_dtype(plain):
    a, b, scale = operands()
    y = (dot(a, b) * (scale if plain else cut(scale))).astype(f16)
    found = labkit.diagnose("npu_quant_matmul", (a, b, scale), {}, y)
    assert found.causes == ["output-dtype", "scale-width"][: 1 + plain]
    assert "output_dtype=torch.float16" in found.findings[0].evidence


def test_other_dtypes_than_the_one_asked_for():
    a, b, scale = operands()
    y = torch.from_numpy(dot(a, b) * scale).bfloat16()
    for observed in (y, dot(a, b).astype(np.int32)):
        assert causes_of("npu_quant_matmul", (a, b, scale), HALF, observed)[0] == ("output-dtype",)
    x = dot(a, b) / 1000
    codes = np.rint(x).clip(0, 255).astype(np.uint8)
    args = x, np.ones(1, f32), None, torch.qint8
    assert causes_of("npu_quantize", args, {}, codes) == [("output-dtype",)]


@pytest.mark.parametrize(
    ("cause", "kernel"),
    [
        (None, lambda total, s, t: total * s * t[:, None]),
        ("scale-missing", lambda total, s, t: total * s),
        ("scale-missing", lambda total, s, t: total),
        ("scale-twice", lambda total, s, t: total * s * t[:, None] * t[:, None]),
        ("scale-axis", lambda total, s, t: total * s * t[0]),
        ("scale-axis", lambda total, s, t: total * s * t.max()),
        ("scale-index", lambda total, s, t: total * s * np.append(t[1:], t[-1])[:, None]),
        ("scale-axis", lambda total, s, t: total * s * t),
        ("scale-axis", lambda total, s, t: total * s[:, None] * t),
    ],
)
def test_faults_of_the_token_scale(cause, kernel):
    a, b, scale = operands(96)
    token = token_scale(96)
    y = kernel(dot(a, b), scale, token).astype(f16)
    found = causes_of("npu_quant_matmul", (a, b, scale), HALF | {"pertoken_scale": token}, y)
    assert found == ([(cause,)] if cause else [])


def test_a_gross_fault_is_named_whatever_the_rounding_and_says_so():
    a, b, scale = operands()
    noise = np.random.default_rng(0).uniform(0.997, 1.003, (64, 96))
    args, y = (a, b, scale), dot(a, b) * scale * noise
    (finding,) = labkit.diagnose("npu_quant_matmul", args, HALF, y.clip(0)).findings
    assert finding.causes == ("relu",) and "not bit for bit" in finding.evidence
    for unknown in (y, y * 1.5):
        assert causes_of("npu_quant_matmul", args, HALF, unknown) == [("unexplained",)]


def test_two_gross_faults_and_the_plain_scale():
    a, b, scale = operands()
    y = (dot(a[:, :192], b[:192]) * scale).clip(0).astype(f16)
    assert causes_of("npu_quant_matmul", (a, b, scale), HALF, y) == [
        ("relu", "k-tile", "scale-width")
    ]


def test_only_the_first_tile_of_rows_is_written():
    a, b, scale = operands(200)
    y = (dot(a, b) * scale).astype(f16)
    y[16:] = 0
    (finding,) = labkit.diagnose("npu_quant_matmul", (a, b, scale), HALF, y).findings
    assert finding.causes == ("region", "scale-width") and "rows 16..199 of" in finding.evidence


def test_an_output_in_the_shape_of_nz():
    a, b, scale = operands(40)
    y = nz((dot(a, b) * cut(scale)).astype(f16), 16)
    assert causes_of("npu_quant_matmul", (a, b, scale), HALF, y) == [("layout",)]


def other_matmuls():
    """Calls on the same codes, each with the codes of x and the scale that it comes down to."""
    a, b, scale = operands(40, 96, 32)
    a[:, -1] = 127  # so that a row's own scale is 1
    a, x = a.clip(-127), a.clip(-127).astype(f16)
    narrow, packed = scale.astype(f16), words(scale)
    bias = {"bias": np.zeros(32, np.int32), "out_dtype": torch.half}
    calls = {
        "atb_linear": ((a, b.T.copy(), packed), bias, "A2", scale),
        "pypto_matmul": (
            (a.T.copy(), b, torch.half),
            {"scale": packed[None], "a_trans": True},
            "A2",
            scale,
        ),
        "npu_weight_quant_batchmatmul": ((x, b, narrow), {}, "A2", narrow),
        "npu_quant_matmul_dequant": ((x, b.T.copy(), scale), {}, "310P", scale),
        "npu_grouped_matmul": (
            ([a], [b]),
            HALF | {"scale": [scale], "group_type": -1},
            "A2",
            scale,
        ),
    }
    return a, b, calls


@pytest.mark.parametrize("operator", other_matmuls()[2])
def test_the_same_faults_in_the_other_matmuls(operator):
    a, b, calls = other_matmuls()
    args, options, chip, scale = calls[operator]
    faults = {name: MATMUL_FAULTS[name] for name in ("no scale", "scale twice", "scale[0]", "relu")}
    faults |= {name: MATMUL_FAULTS[name] for name in ("last 32 of K", "NZ output", "K - 1")}
    faults |= {
        name: MATMUL_FAULTS[name] for name in ("sum overwritten", "scale[n + 1]", "scale.max()")
    }
    faults["uint8 b"] = "signedness", lambda a, b, s: dot(a, b.view(np.uint8)) * s
    if operator != "npu_weight_quant_batchmatmul":
        faults["int8 sums"] = MATMUL_FAULTS["int8 sums"]
    for name, (cause, kernel) in faults.items():
        y = kernel(a, b, scale.astype(f32)).astype(f16)
        assert labkit.diagnose(operator, args, options, y, chip).causes[0] == cause, name


def test_int4_codes_read_as_unsigned_or_cut_short():
    a, b, scale = operands(8)
    a, b = a >> 4, b >> 4
    args = nibbles(a), nibbles(b), scale
    totals = {
        "signedness": dot(a, b & 15),
        "k-tile": dot(a[:, :192], b[:192]),
        "k-off-by-one": dot(a[:, :-1], b[:-1]),
        "k-overwrite": overwritten(a, b, 32),
    }
    for cause, total in totals.items():
        y = (total * scale).astype(f16)
        assert causes_of("npu_quant_matmul", args, HALF, y) == [(cause, "scale-width")]


@pytest.mark.parametrize(
    ("cause", "kernel"),
    [
        ("signedness", lambda x, s: x.view(np.uint8) * s),
        ("scale-missing", lambda x, s: x),
        ("scale-twice", lambda x, s: x * s * s),
        ("scale-axis", lambda x, s: x * s[:, None]),
    ],
)
def test_faults_of_a_dequantizer(cause, kernel):
    x, _, scale = operands(48, 48, 48)
    assert causes_of("npu_anti_quant", (x, scale), {}, kernel(x, scale).astype(f16)) == [(cause,)]


@pytest.fixture(scope="module")
def hidden():
    return torch.randn(256, 4096, generator=torch.Generator().manual_seed(0)).half()


@pytest.mark.parametrize(
    ("dtype", "with_scale"), [(torch.float16, False), (torch.float16, True), (torch.float32, True)]
)
def test_a_bare_cast_in_a_dynamic_quantizer(hidden, dtype, with_scale):
    x = hidden[:40, :512] if with_scale else hidden
    amax = x.to(dtype).abs().amax(-1, keepdim=True)
    observed = (x / amax * 127).to(torch.int8), amax[:, 0] / 127
    found = labkit.diagnose("npu_dynamic_quant", (x,), {}, observed[: 1 + with_scale])
    assert found.causes == ["truncation", "early-fp16" if dtype == torch.half else "reciprocal"]


def test_a_bare_cast_in_a_block_quantizer(hidden):
    x = hidden[:16, :128]
    codes = (x / x.abs().amax(-1, keepdim=True) * 127).to(torch.int8)
    assert causes_of("npu_dynamic_block_quant", (x,), {}, codes) == [("truncation", "early-fp16")]


def test_one_scale_for_all_tokens(hidden):
    x = hidden[:40, :256]
    codes = (x.float() * (127 / x.float().abs().max())).round().to(torch.int8)
    assert labkit.diagnose("npu_dynamic_quant", (x,), {}, codes).causes[0] == "scale-axis"


def mx_quantized(x, exponent, pad=0):
    """E4M3 codes and scale bytes, with each block's exponent a function of its peak."""
    blocks = x.float().numpy().astype(float).reshape(len(x), -1, 32)
    power = exponent(np.abs(blocks).max(-1))
    ratio = (blocks / 2 ** power[..., None]).clip(-448, 448).reshape(x.shape)
    step = 2 ** (np.floor(np.log2(np.abs(ratio).clip(2**-6))) - 3)
    codes = torch.from_numpy(np.rint(ratio / step) * step).to(torch.float8_e4m3fn)
    scale = power + 127
    if power.shape[1] % 2:
        scale = np.column_stack([scale, np.broadcast_to(pad, len(x))])
    return codes, scale.astype(np.uint8).reshape(len(x), -1, 2)


EXPONENTS = {
    "down": lambda peak: np.floor(np.log2(peak)) - 8,
    "up until its peak fits": lambda peak: np.ceil(np.log2(peak / 448)),
    "up, as ceil": lambda peak: np.ceil(np.log2(peak)) - 8,
    "to nearest": lambda peak: np.rint(np.log2(peak)) - 8,
}


def mx_findings(x, observed, **options):
    options["dst_type"] = torch.float8_e4m3fn
    return labkit.diagnose("npu_dynamic_mx_quant", (x,), options, observed, "950").findings


@pytest.mark.parametrize("outputs", [1, 2])
@pytest.mark.parametrize(("algorithm", "asked"), [(0, "down"), (1, "up until its peak fits")])
def test_a_blocks_exponent_rounded_another_way(hidden, algorithm, asked, outputs):
    x = hidden[:16, :128].bfloat16()
    for rule, exponent in EXPONENTS.items():
        found = mx_findings(x, mx_quantized(x, exponent)[:outputs], scale_alg=algorithm)
        assert [f.causes for f in found] == ([] if rule == asked else [("block-exponent",)])
        assert all(rule in finding.evidence for finding in found)


@pytest.mark.parametrize(
    ("pad", "words"), [(127, "byte 127"), (255, "byte 255"), (np.arange(40), "in memory")]
)
def test_an_odd_count_of_scales_padded_with_another_byte(hidden, pad, words):
    x = hidden[:40, :96].bfloat16()
    (finding,) = mx_findings(x, mx_quantized(x, EXPONENTS["down"], pad))
    assert finding.causes == ("scale-padding",) and words in finding.evidence


def test_both_faults_of_an_mx_quantizer_together(hidden):
    x = hidden[:16, :96].bfloat16()
    (finding,) = mx_findings(x, mx_quantized(x, EXPONENTS["up, as ceil"], 1))
    assert finding.causes == ("block-exponent", "scale-padding")


@pytest.mark.parametrize("chip", ["A2", "950"])
@pytest.mark.parametrize("returned", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("route", [np.divide, lambda x, scale: x * (1 / scale)])
def test_a_dynamic_quantizer_that_holds_its_scale_in_bfloat16(hidden, route, returned, chip):
    x = hidden[:16, :128].bfloat16()
    values = x.float().numpy()
    mantissa, exponent = np.frexp(np.abs(values).max(-1) / f32(127))
    scale = np.ldexp(np.rint(mantissa * 256) / 256, exponent).astype(f32)
    codes = np.rint(route(values, scale[:, None])).astype(np.int8)
    observed = codes, torch.from_numpy(scale).to(returned)
    finding = labkit.diagnose("npu_dynamic_quant", (x,), {}, observed, chip).findings[0]
    assert "scale-width" in finding.causes and "scale in bf16" in finding.evidence


def experts(a, b, scale, ends):
    y, start = np.zeros((len(a), b.shape[-1]), f16), 0
    for expert, end in enumerate(ends):
        y[start:end] = dot(a[start:end], b[expert]) * scale[expert]
        start = end
    return y


def grouped(a, b, scale, entries, kind, observed):
    options = {"group_list": np.array(entries), "group_list_type": kind, "scale": [scale]}
    options |= HALF | {"split_item": 2, "group_type": 0}
    return labkit.diagnose("npu_grouped_matmul", ([a], [b]), options, observed)


@pytest.mark.parametrize("width", [np.asarray, cut])
@pytest.mark.parametrize(
    ("rows", "entries", "kind", "ends"),
    [
        (8, [2, 7, 8], 0, [2, 9, 17]),
        (80, [20, 70, 80], 0, [20, 90, 170]),
        (8, [2, 3, 3], 0, [2, 5, 8]),  # it shows only in rows that the call leaves unwritten
        (55, [25, 10, 20], 1, [25, 10, 20]),
    ],
)
def test_a_group_list_of_the_other_kind(rows, entries, kind, ends, width):
    a, b, scale = operands(rows, 64, 32, experts=(3,))
    found = grouped(a, b, scale, entries, kind, [experts(a, b, width(scale), ends)])
    assert found.causes == ["group-list", "scale-width"][: 1 + (width is cut)]


@pytest.mark.parametrize(("entries", "kind"), [([2, 7, 9], 0), ([2, 5, 2], 1), ([2, 3, 4], 1)])
def test_rows_past_the_last_group_may_hold_anything(entries, kind):
    a, b, scale = operands(12, 64, 32, experts=(3,))
    y = experts(a, b, scale, np.cumsum(entries) if kind else entries)
    y[9:] = np.nan
    found = grouped(a, b, scale, entries, kind, [y])
    assert found.matches and "Rows from 9 on are in no group" in found.verdict
    y[8] = 0
    assert grouped(a, b, scale, entries, kind, [y]).causes == ["region"]


def test_a_grouped_case_is_cut_to_its_failing_rows(tmp_path):
    a, b, scale = operands(90, 64, 32, experts=(3,))
    y = experts(a, b, scale[[0, 1, 0]], [40, 80, 90])
    y[40:80] = experts(a, b, scale[[0, 0, 0]], [40, 80, 90])[40:80]
    trial = read_case(grouped(a, b, scale, [40, 40, 10], 1, [y]).save(tmp_path))
    assert trial.call.group_list.tolist() == [0, 40, 10]
    assert examine(trial).causes == ["scale-axis"]


@pytest.mark.parametrize(
    "fault", [None, "b transposed", "scale twice", "relu", "NZ output", "rows left at zero"]
)
def test_lists_of_arguments_and_of_outputs(fault):
    parts = [operands(m, 64, n) for m, n in ((0, 32), (20, 32), (37, 48))]
    cause, kernel = MATMUL_FAULTS.get(fault, (None, lambda a, b, s: dot(a, b) * s))
    observed = [np.zeros((0, 32), f16), *(kernel(*part).astype(f16) for part in parts[1:])]
    x, weight, scale = map(list, zip(*parts, strict=True))
    options = HALF | {"scale": scale, "group_type": -1}
    found = causes_of("npu_grouped_matmul", (x, weight), options, observed)
    assert found == ([(cause,)] if cause else [])
