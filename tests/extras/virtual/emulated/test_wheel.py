"""labkit's signatures and calls against the real torch_npu wheel, which cannot load without CANN.

Its schemas go into torch's dispatcher, with its meta functions behind them.
"""

import ast
import inspect
import math
import os
import re
import zipfile
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch_npu
import yaml
from torch.utils._pytree import tree_leaves, tree_map_only

import labkit
from labkit.ascend.chips import CHIPS
from labkit.ascend.ops import make_call, operators
from labkit.errors import NotModelledError
from labkit.explorer.view import View
from labkit.extras.kernels.probes import probes
from labkit.extras.virtual.references import references
from labkit.extras.virtual.torch_npu.names import ATB_OPERATORS, NPU_OPERATORS
from labkit.quant.recipes import RECIPES
from labkit.studies import study_named
from tests.support.kernels.core import KERNELS
from tests.support.needs import tool

NAMES = [name for name in operators() if "npu_" in name]
ATB_SCHEMA = (
    "_npu_quantize_per_tensor(Tensor x, Tensor scale, Tensor zero_point, Tensor(a!) y) -> ()"
)
# Where the meta function and the model disagree, and why the model stands.
DISAGREEMENTS = {
    "npu_quant_matmul the pertoken_scale dim num must be 2": (
        "int8 x int4 with a scale per channel is in CANN's aclnnQuantMatmulV5, but the meta "
        "function knows only groups of 256"
    ),
    "npu_quant_matmul_dequant the weight_scale dtype": "CANN's host checks also take int64",
    r"npu_dynamic_quant \[\(\[256, 32\]": (
        "for per-channel int4 the meta function builds the codes' shape from the scale's"
    ),
    "npu_trans_quant_param the scale shape": "CANN documents [groups, N] when there is no offset",
    r"npu_grouped_matmul_swiglu_quant_v2 \[\] ": (
        "for int4 weights with dequant_mode=1 the meta function has no branch and gives None twice"
    ),
    r"npu_grouped_matmul_swiglu_quant_v2 .*uint8.*float8_e8m0fnu": (
        "GroupedMatmulSwigluQuantV2NpuOpapi.cpp makes MX scales of weight_scale_dtype, not uint8"
    ),
    r"npu_add_rms_norm_dynamic_quant .*\(\[0\], torch.int8\)": (
        "outputs not asked for are 0-D in AddRmsNormDynamicQuantKernelNpuOpApi.cpp, not [0]"
    ),
    r"npu_convert_weight_to_int4pack \[\] ": "it has no meta function",
}


@pytest.fixture(scope="module")
def wheel():
    path = os.environ.get("LABKIT_TORCH_NPU_WHEEL")
    tool(path, "set LABKIT_TORCH_NPU_WHEEL to the file from `pip download --no-deps torch_npu`")
    with zipfile.ZipFile(path) as archive:
        yield archive


@pytest.fixture(scope="module")
def schemas(wheel):
    # The library holds the schemas as registered. The YAML beside it has `self` for `input`.
    binary = wheel.read("torch_npu/lib/libtorch_npu.so")
    text = "\n".join(map(bytes.decode, re.findall(rb"(npu_\w+\(Tensor[ -~]*)", binary)))
    # ATB's operators are registered from C++, where the compiler cuts the text into 16 bytes each.
    library = wheel.read("torch_npu/lib/libop_plugin_atb.so")
    pieces = [ATB_SCHEMA[start : start + 16] for start in range(0, len(ATB_SCHEMA) - 15, 16)]
    assert [piece for piece in pieces if piece.encode() not in library] == []
    # A private operator's schema may share its end with a public one's, so take the longest.
    text += f"\n{ATB_SCHEMA}"
    return {name: max(re.findall(rf"\b{name}\(Tensor.*", text), key=len) for name in NAMES}


@pytest.fixture(scope="module")
def vendor(wheel, schemas):
    """torch.ops, with the wheel's schemas and meta functions."""
    tree = ast.parse(wheel.read("torch_npu/op_plugin/meta/_meta_registrations.py"))
    kept, functions = [], {}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef):
            functions |= dict.fromkeys(
                re.findall(r"impl\(m, '(\w+)'", str([*map(ast.unparse, node.decorator_list)])),
                node.name,
            )
            node.decorator_list = []
            kept.append(node)
        elif isinstance(node, ast.Assign) and "Library" not in ast.unparse(node):
            kept.append(node)
    numbers = {"int4": 285, "hifloat8": 290, "float8_e5m2": 291, "float8_e4m3fn": 292, "uint8": 260}
    numbers |= {"float8_e8m0fnu": 293, "float4_e2m1fn_x2": 296, "float4_e1m2fn_x2": 297}
    scope = {
        **{"torch": torch, "math": math, "os": os, "torch_npu": SimpleNamespace(**numbers)},
        **{
            "ops_error": lambda code: "",
            "ErrCode": SimpleNamespace(VALUE=0, TYPE=0, PARAM=0, NOT_SUPPORT=0),
        },
        "get_cann_version": lambda *_: "9.1.0",
    }
    exec(compile(ast.Module(kept, []), "meta", "exec"), scope)
    # It has a schema to fit, but no meta function.
    scope["format_cast"] = lambda x, acl_format, **_: torch.empty(x.shape, dtype=x.dtype)
    functions["npu_format_cast"] = "format_cast"
    library = torch.library.Library("wheel", "DEF")
    for name, schema in schemas.items():
        library.define(schema)
        library.impl(name, scope[functions[name]] if name in functions else lambda *_: None, "Meta")
    yield SimpleNamespace(ops=torch.ops.wheel, scope=scope)
    del library


@pytest.mark.parametrize("name", NAMES)
def test_signatures_equal_the_schemas(schemas, name):
    theirs = [
        (
            a.name,
            a.kwarg_only,
            a.default_value if a.has_default_value() else inspect.Parameter.empty,
        )
        for a in torch._C.parse_schema(schemas[name]).arguments
    ]
    ours = inspect.signature(getattr(labkit.backend("A2"), name)).parameters.values()
    assert [(p.name, p.kind == p.KEYWORD_ONLY, p.default) for p in ours] == theirs


def rarer_grouped_forms():
    def ones(*shape, dtype=torch.uint8):
        return torch.ones(shape).to(dtype)

    e4m3, rows = torch.float8_e4m3fn, torch.tensor([2])
    split = {"group_list": rows, "split_item": 3, "group_type": 0}
    token, channel = ones(2, 2, 2), ones(1, 128, 2, 2).transpose(1, 2)
    x, by_k = ones(2, 128).half(), {"scale": [channel.contiguous()]}
    antiquant = {"antiquant_scale": [x[:1]], "antiquant_offset": [x[:1]]}
    fp4 = {"x_dtype": 296, "weight_dtype": 296}
    mx = {"scale": [channel], "per_token_scale": [token], "output_dtype": torch.half}
    mx |= {"scale_dtype": 293, "per_token_scale_dtype": 293}
    fused = {"dequant_mode": 2, "quant_mode": 2, "weight_scale_dtype": 293, "x_scale_dtype": 293}
    return [
        ("npu_grouped_matmul", ([ones(2, 64)], [ones(1, 128, 64).mT]), split | mx | fp4),
        ("npu_grouped_matmul", ([ones(2, 64)], [ones(1, 128, 64)]), split | mx | fp4 | by_k),
        ("npu_grouped_matmul", ([x], [ones(1, 128, 16).int()]), split | antiquant),
        ("npu_grouped_matmul", ([x], [ones(1, 128, 16).int().mT]), split | antiquant),
        (
            "npu_grouped_matmul_swiglu_quant_v2",
            (ones(2, 128, dtype=e4m3), [ones(1, 128, 128, dtype=e4m3)], [channel.contiguous()]),
            {"x_scale": token, "group_list": rows, "quant_dtype": e4m3, **fused},
        ),
    ]


def rarer_forms():
    x, codes, one = torch.ones(16, 256).half(), torch.ones(16, 256, dtype=torch.int8), torch.ones(1)
    fp8, half, scales = codes.to(torch.float8_e4m3fn), {"output_dtype": torch.half}, torch.ones(16)
    w4a8 = {"offset": scales, "pertoken_scale": scales[:, None], "group_sizes": [0, 0, 256], **half}
    blocks = {"pertoken_scale": torch.ones(16, 2), "group_sizes": [1, 128, 128], **half}
    return [
        *rarer_grouped_forms(),
        ("npu_quantize", (x, one.half(), None, torch.int32, -1, False), {}),
        ("npu_quantize", (x, one, None, torch.quint8), {}),
        ("npu_dynamic_quant", (x,), {"quant_mode": "pertensor"}),
        ("npu_dynamic_quant", (x,), {"quant_mode": "perchannel"}),
        ("npu_dynamic_quant", (x,), {"quant_mode": "perchannel", "dst_type": torch.quint4x2}),
        ("npu_dynamic_quant_asymmetric", (x,), {"dst_type": torch.float8_e5m2}),
        ("npu_dynamic_block_quant", (x[None],), {"dst_type": 292, "row_block_size": 128}),
        ("npu_dynamic_mx_quant", (x,), {"axis": 0, "dst_type": 297}),
        ("npu_anti_quant", (fp8, one), {"dst_dtype": torch.bfloat16}),
        ("npu_trans_quant_param", (torch.ones(2, 16),), {}),
        ("npu_quant_matmul", (codes.expand(3, 16, 256), codes.T, one), {}),
        ("npu_quant_matmul", (codes, torch.ones(256, 2).int(), scales[None].long()), w4a8),
        ("npu_quant_matmul", (fp8, fp8.T.contiguous(), torch.ones(2, 1)), blocks),
        (
            "npu_quant_matmul_dequant",
            (x, codes, scales.long()),
            {"x_scale": one.half(), "quant_mode": "pertensor"},
        ),
        ("npu_weight_quant_batchmatmul", (x, codes.T, scales.half(), None, scales.long()), {}),
    ]


@pytest.mark.parametrize("form", rarer_forms(), ids=lambda form: form[0])
def test_some_chip_takes_each_rarer_form(form):
    """Otherwise `exercise` would pass over it in silence."""
    taken = []
    for chip in CHIPS.values():
        with suppress(labkit.ContractError):
            make_call(*form).verify(chip)
            taken.append(chip)
    assert taken


def exercise(npu):
    """Make every kind of call that labkit makes on this device."""
    cases = [make(np.random.default_rng(0)) for make, _ in KERNELS.values()]
    calls = [probe.call for probe in probes()] + [
        make_call(c.operator, c.args, c.kwargs) for c in cases
    ]
    calls += [make_call(*form) for form in rarer_forms()]
    x, weight, bias = torch.randn(80, 256), torch.randn(32, 256), torch.randn(32)
    work = [lambda call=call: npu.run(call) for call in calls if call.name in NAMES]
    for recipe in RECIPES:
        for dtype in npu.chip.floats:
            options = {"bias": bias, "calibration": x, "dtype": dtype, "chip": "npu"}
            work.append(lambda r=recipe, o=options: labkit.prepare(weight, r, **o)(x))
    for study in ("error", "scales"):
        for fmt in ({"bits": 4}, {}, {"format": "e4m3"}, {"format": "hif8"}, {"format": "fp4"}):
            work.append(lambda s=study, f=fmt: View(study_named(s), x=x.half(), **f).compute())
    for step in work:
        with suppress(labkit.ContractError, NotModelledError):
            step()


def test_every_call_fits_its_schema_and_its_meta_function(vendor, monkeypatch):
    def on_meta(tensor):
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    def layout(outputs):
        return [(list(t.shape), t.dtype) for t in tree_leaves(outputs) if t is not None]

    def recorded(name, function, *args, **kwargs):
        outputs = function(*args, **kwargs)
        calls.append((name, tree_map_only(torch.Tensor, on_meta, (args, kwargs)), layout(outputs)))
        return outputs

    for name in NAMES:
        monkeypatch.setattr(torch_npu, name, partial(recorded, name, getattr(torch_npu, name)))
    found, seen, calls = set(), set(), []
    for chip, number in (("310P", 202), ("A2", 224), ("950", 260)):
        labkit.emulate(chip)
        vendor.scope["get_soc_version"] = lambda number=number: number
        calls.clear()
        exercise(labkit.backend("npu"))
        for name, (args, kwargs), ours in calls:
            seen.add(name)
            try:
                theirs = layout(getattr(vendor.ops, name)(*args, **kwargs))
            except (RuntimeError, ValueError) as error:
                theirs = str(error)
            if ours != theirs:
                found.add((name, str(theirs)[:200], str(ours)))
    assert seen == set(NAMES)
    unlisted = [
        item for item in found if not any(re.match(p, " ".join(item)) for p in DISAGREEMENTS)
    ]
    assert unlisted == [], "\n".join(map(str, unlisted))
    assert [
        p for p in DISAGREEMENTS if not any(re.match(p, " ".join(item)) for item in found)
    ] == []


@pytest.mark.parametrize(
    ("file", "definition", "parameters"),
    [
        (
            "profiler/profiler.py",
            "profile",
            "activities schedule on_trace_ready record_shapes experimental_config",
        ),
        ("profiler/profiler.py", "tensorboard_trace_handler", "dir_name"),
        ("profiler/scheduler.py", "Schedule", "wait warmup active repeat skip_first"),
        ("profiler/experimental_config.py", "_ExperimentalConfig", "profiler_level"),
        ("npu/graphs.py", "graph", "npu_graph stream"),
        ("npu/graphs.py", "NPUGraph", ""),
        ("npu/streams.py", "Stream", ""),
    ],
)
def test_the_profiler_and_graph_calls_exist_with_their_keywords(
    wheel, file, definition, parameters
):
    tree = ast.parse(wheel.read(f"torch_npu/{file}"))
    (node,) = [node for node in tree.body if getattr(node, "name", "") == definition]
    start = next((part for part in node.body if getattr(part, "name", "") == "__init__"), node)
    assert set(parameters.split()) <= {a.arg for a in ast.walk(start) if isinstance(a, ast.arg)}


def test_the_runtime_functions_are_exported(wheel):
    exported = wheel.read("torch_npu/npu/__init__.py").decode()
    used = ("is_available", "device_count", "get_device_name", "device", "synchronize", "graph")
    assert [name for name in used if f'"{name}"' not in exported] == []


def test_the_operators_names_are_the_wheels(wheel):
    tables = ("npu_native_functions", "npu_native_functions_by_codegen")
    texts = [wheel.read(f"torch_npu/csrc/aten/{table}.yaml") for table in tables]
    entries = [entry for text in texts for entry in yaml.load(text, yaml.CSafeLoader)["custom"]]
    assert {re.match(r"\w+", entry["func"])[0] for entry in entries} == NPU_OPERATORS
    atb = wheel.read("torch_npu/op_plugin/atb/_atb_ops.py").decode()
    assert (
        set(ast.literal_eval(re.search(r"\nAPI_LIST = (\[.*?\])", atb, re.S)[1])) == ATB_OPERATORS
    )
    assert {*NAMES, *references()} <= NPU_OPERATORS | ATB_OPERATORS


def test_the_functions_of_torch_npu_are_the_wheels(wheel):
    files = [name for name in wheel.namelist() if re.fullmatch(r"torch_npu/npu/\w+\.py", name)]
    words = set(re.findall(r"\w+", b"".join(map(wheel.read, files)).decode()))
    ours = {name for name, value in vars(torch.npu).items() if inspect.isfunction(value)}
    assert ours - words == set()
