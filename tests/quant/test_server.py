"""The server's rules and calls, as read in vllm-ascend 0.35.0rc1."""

from dataclasses import replace

import pytest
import torch

import labkit
from labkit.ascend.formats.records import INT4, INT8
from labkit.quant import recipes
from labkit.quant.loaded_linear import serve
from labkit.quant.quantized_linear import QuantizedLinear, StaticScales
from labkit.quant.recipes import RECIPES
from labkit.quant.server_rules import Placement, objection, serving_dtype
from labkit.quant.weights import Weight

HALF, BFLOAT = torch.float16, torch.bfloat16


@pytest.mark.parametrize(
    ("chip", "dtype", "served"),
    [
        ("310P", HALF, "w8a8-dynamic w8a8-static"),
        ("A2", HALF, "w8a8-static w8a16 w4a8"),
        ("A3", BFLOAT, "w8a8-dynamic w8a8-static w8a16 w4a8"),
        ("950", BFLOAT, "w8a8-dynamic w8a8-static w8a16 fp8 mxfp4 mxfp8 fp8-block"),
    ],
)
def test_prepare_and_the_explorers_say_what_the_server_could_not_serve(chip, dtype, served):
    x, weight = torch.randn(4, 64), torch.randn(32, 64)
    table = (
        labkit.explore("recipes", x=x, weight=weight, chip=chip, dtype=dtype)
        ._view.compute()
        .recipes
    )
    for name, refusal, unservable in zip(
        table.recipe, table.refusal, table.unservable, strict=True
    ):
        assert (not refusal and not unservable) == (name in [*served.split(), "w16a16"]), name
        if not refusal:
            layer = labkit.prepare(weight, name, calibration=x, chip=chip, dtype=dtype)
            view = labkit.explore("matmul", x=x, weight=weight, recipe=name, chip=chip, dtype=dtype)
            assert layer.unservable == unservable
            for shown in (layer, view):
                assert ("could not serve" in repr(shown)) == bool(unservable)


@pytest.mark.parametrize(
    ("tag", "place", "problem"),
    [
        ("W4A8_DYNAMIC", {"kind": "routed expert"}, ""),
        ("W4A8_DYNAMIC", {}, ""),
        (
            "W4A8_DYNAMIC",
            {"kind": "shared expert", "routed_tag": "W4A8_DYNAMIC"},
            "for shared experts",
        ),
        ("W4A16", {}, "no W4A16 method for dense layers"),
        ("W8A8", {"kind": "routed expert"}, "routed experts on A2"),
        ("W8A8", {"kind": "shared expert"}, ""),
        ("W8A8", {"kind": "shared expert", "routed_tag": "W8A8_DYNAMIC"}, "beside W8A8_DYNAMIC"),
        ("W8A8S", {}, "It has W8A8,"),
        ("W8A8S", {"chip": "310P"}, ""),
        ("WFP8AFP8_DYNAMIC", {"chip": "950"}, "no WFP8AFP8_DYNAMIC method"),
        ("W8A8_DYNAMC", {}, "nearest is W8A8_DYNAMIC"),
    ],
)
def test_what_is_offered_depends_on_the_chip_and_the_kind_of_layer(tag, place, problem):
    found = objection(tag, replace(Placement("A2", BFLOAT), **place))
    assert problem in found if problem else found is None


def test_the_dtype_that_a_config_is_served_in():
    nested = {"text_config": {"dtype": "float16"}}
    configs = [{"torch_dtype": "float32"}, nested, nested | {"dtype": "bfloat16"}]
    assert list(map(serving_dtype, configs)) == [BFLOAT, HALF, BFLOAT]


def calls_of(scheme, chip, dtype, fmt=INT8, static=None, bias=True):
    """The calls that serving makes, and its output for x = 1, codes of 2, scale 0.5 and bias 1."""
    weight = Weight(torch.full((16, 32), 2).char(), fmt, torch.full((16, 1), 0.5), 32, 32)
    backend, calls = labkit.backend(chip), []
    run = backend.run
    backend.run = lambda call, keep=(): calls.append(call) or run(call, keep)
    layer = QuantizedLinear(scheme, weight, torch.ones(16) if bias else None, static)
    y = serve(layer, backend, Placement(chip, dtype))(torch.ones(1, 32))
    assert y.tolist() == [[33 if bias else 32] * 16]
    return calls


def test_per_token_w8a8_is_given_the_models_dtype_except_on_310p():
    _, matmul = calls_of(recipes.W8A8_DYNAMIC, "A2", BFLOAT)
    assert matmul.scale.dtype == matmul.bias.dtype == BFLOAT
    quantize, matmul = calls_of(recipes.W8A8_DYNAMIC, "310P", HALF, bias=False)
    assert (quantize.name, matmul.name) == ("npu_dynamic_quant", "npu_quant_matmul")
    assert matmul.scale.dtype == torch.float32
    with pytest.raises(labkit.ContractError, match="bias is float16"):
        calls_of(recipes.W8A8_DYNAMIC, "310P", HALF)


def test_w4a4_asks_for_float16_and_adds_the_bias_afterwards():
    quantize, matmul = calls_of(recipes.W4A4_DYNAMIC, "A2", BFLOAT, INT4)
    assert (quantize.dst_type, matmul.output_dtype, matmul.bias) == (torch.quint4x2, HALF, None)


def test_static_compressed_tensors_passes_a_float_bias_and_a_16_bit_scale():
    scheme, static = (
        replace(recipes.W8A8, source="compressed-tensors"),
        StaticScales(torch.ones(1), torch.zeros(1)),
    )
    _, matmul = calls_of(scheme, "A2", BFLOAT, static=static)
    assert matmul.scale.dtype == matmul.bias.dtype == BFLOAT
    with pytest.raises(labkit.ContractError, match="scale is float16"):
        calls_of(scheme, "A2", HALF, static=static)


def test_w8a16_passes_its_bias_unconverted():
    assert calls_of(recipes.W8A16, "A2", HALF)[0].bias.dtype == HALF
    with pytest.raises(labkit.ContractError, match="bias is bfloat16"):
        calls_of(recipes.W8A16, "A2", BFLOAT)


@pytest.mark.parametrize("name", ["w8a8-static", "w8a8-dynamic", "w8a16", "fp8", "mxfp8", "mxfp4"])
def test_a_recipe_that_is_servable_gives_the_servers_bits(name):
    x, chip = torch.randn(4, 64), RECIPES[name].scheme.home_chip
    layer = labkit.prepare(torch.randn(32, 64), name, calibration=x, chip=chip, dtype=BFLOAT)
    assert serve(layer.layer, layer.backend, layer.placement)(x).equal(layer(x))
