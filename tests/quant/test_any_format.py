"""Formats, rounding and functions of the user's own, against oracles and worked cases."""

from functools import partial

import gfloat.formats
import numpy as np
import pytest
import torch
from gfloat import RoundMode

from labkit import LabError, Quantizer
from labkit.ascend.formats.records import NF4, named_format, signed_int
from labkit.ascend.formats.rounding import decode, encode, round_to_values
from labkit.files.samples import bundled_layer
from labkit.quant.distribution import distribution, flushed_share
from labkit.quant.quantizer import UserFunction
from tests.support.formats import finite_format
from tests.support.studies import view

MODES = {
    "even": RoundMode.TiesToEven,
    "away": RoundMode.TiesToAway,
    "zero": RoundMode.TowardZero,
    "floor": RoundMode.TowardNegative,
}
OCP = {(4, 3): gfloat.formats.format_info_ocp_e4m3, (5, 2): gfloat.formats.format_info_ocp_e5m2}


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def decibels(exact, found):
    exact = exact.double()
    return float(10 * torch.log10(exact.square().sum() / (found - exact).square().sum()))


def gfloat_format(exponent, mantissa):
    return OCP.get((exponent, mantissa)) or finite_format(exponent, mantissa)


def gfloat_round(info, x, rule):
    if rule != "up":
        return gfloat.round_ndarray(info, x, MODES[rule], sat=True)
    # gfloat has no such rule, but ties go up if every value is moved up by less than float32 can.
    return gfloat.round_ndarray(info, x + np.abs(x) * 2.0**-40, MODES["even"], sat=True)


@pytest.mark.parametrize("exponent", range(1, 8))
def test_every_exmy_equals_gfloat_code_for_code_in_each_rule(exponent):
    for mantissa in range(16 - exponent):
        fmt, info = named_format(f"e{exponent}m{mantissa}", 8), gfloat_format(exponent, mantissa)
        every = np.arange(2**fmt.bits)
        values = gfloat.decode_ndarray(info, every)
        codes = torch.from_numpy(every).to(torch.uint8 if fmt.bits <= 8 else torch.int32)
        np.testing.assert_array_equal(decode(codes, fmt).numpy(), values)

        levels = torch.from_numpy(np.unique(values[np.isfinite(values)])).float()
        points = torch.cat([levels, (levels[1:] + levels[:-1]) / 2, 3 * levels[[0, -1]]])
        x = torch.cat([points, points.nextafter(points * 2 + 1), points.nextafter(points * 0)])
        x = x[x != 0]
        for rule in (*MODES, "up"):
            theirs = gfloat_round(info, x.double().numpy(), rule)
            ours = encode(x, fmt, rule)
            ours = ours.view(torch.uint8) if fmt.bits <= 8 else ours
            assert np.array_equal(ours, gfloat.encode_ndarray(info, theirs)), (fmt.name, rule)
            assert np.array_equal(round_to_values(x, fmt, rule), theirs), (fmt.name, rule)


def test_nf4_has_the_levels_of_the_qlora_paper():
    appendix_e = [
        -1.0, -0.6961928, -0.5250731, -0.3949175, -0.2844414, -0.1847734, -0.0910500, 0.0,
        0.0795803, 0.1609302, 0.2461123, 0.3379152, 0.4407098, 0.5626170, 0.7229568, 1.0,
    ]  # fmt: skip
    assert list(NF4.values) == pytest.approx(appendix_e, abs=5e-7)
    assert NF4.values[7] == 0


def per(granularity, format="int", size=128, **settings):
    return Quantizer(format, granularity=granularity, group_size=size, **settings)


@pytest.mark.parametrize(
    ("for_x", "for_weight", "expected_db"),  # worked out in float64 NumPy
    [
        (per("token"), per("channel"), 28.32),
        (per("token", bits=6), per("channel", bits=6), 16.10),
        (per("group"), per("channel"), 33.81),
        (None, per("group", size=64, bits=4), 20.49),
        (None, per("group", "nf4", 64), 23.22),
        (per("token", "e3m4"), per("channel", "e3m4"), 39.16),
        (per("group", "e4m3"), per("block", "e4m3"), 33.11),
    ],
)
def test_a_real_layer_meets_its_reference_values(for_x, for_weight, expected_db):
    x, weight = (each.double() for each in bundled_layer("outlier-channels"))
    found = (for_x(x) if for_x else x) @ for_weight(weight, tensor="weight").T
    assert decibels(x @ weight.T, found) == pytest.approx(expected_db, abs=0.05)


@pytest.mark.parametrize(
    ("rounding", "codes"),
    [
        ("even", [3, 0, 0, 2, 2, 2, 0]),
        ("away", [3, 0, 0, 2, 3, 2, 0]),
        ("up", [3, 0, 1, 2, 3, 2, 0]),
        ("zero", [3, 0, 1, 1, 2, 1, 1]),
        ("floor", [3, 0, 0, 1, 2, 1, 0]),
    ],
)
def test_a_list_of_levels_rounds_by_each_rule(rounding, codes):
    x = torch.tensor([8, -7, -2, 1, 5, 1.5, -3])  # the scale is 2
    found = Quantizer([4, 0, -2, 1], rounding=rounding).encode(x)
    assert found.codes.tolist() == codes
    assert found.values().tolist() == [[-4, 0, 2, 8][code] for code in codes]


def test_sixteen_bit_integers_keep_every_code():
    x = torch.arange(-32767.0, 32768)
    assert Quantizer(bits=16).encode(x).codes.tolist() == x.tolist()


def test_levels_may_come_in_any_form_and_survive_a_record():
    q = Quantizer([-1, 0, 0.5, 1])
    for given in ("1, -1 0 .5", np.array([1, 0.5, 0, -0.0, -1]), torch.tensor([-1, 0, 0.5, 1])):
        assert Quantizer(given) == q
    assert {q: 1}[Quantizer.model_validate_json(q.model_dump_json())] == 1


def test_padding_does_not_sway_the_scale_of_levels_without_zero():
    q, x = per("group", [-1, 1], 64, calibration="mse"), normal(8, 70)
    assert q(x)[:, 64:].equal(q(x[:, 64:]))


@pytest.mark.parametrize("granularity", ["tensor", "channel", "token", "group", "block", "mx"])
@pytest.mark.parametrize("format", ["int", "e3m4", "e5m10", "hif8", "nf4"])
def test_strips_do_not_change_stochastic_codes(format, granularity, monkeypatch):
    q, x = per(granularity, format, 32, rounding="stochastic", seed=3), normal(70, 50)
    whole = q.encode(x)
    monkeypatch.setattr("labkit.quant.quantizer._STRIP_VALUES", 150)
    assert q.encode(x).scale.equal(whole.scale)
    assert q.encode(x).values().equal(whole.values())
    assert q(x).equal(whole.values())


@pytest.mark.parametrize(
    ("format", "top", "value", "neighbours"),
    [
        ("int", 127, -2.25, [-3, -2]),
        ("e3m4", 31, 16.75, [16, 17]),
        ("e2m0", 4, 3.5, [2, 4]),
        ("hif8", 2**15, 22, [20, 24]),
        ([-1, 1, 5], 5, 0.5, [-1, 1]),
    ],
)
def test_stochastic_rounding_is_unbiased(format, top, value, neighbours):
    x = torch.cat([torch.tensor([top]), torch.full([40_000], float(value))])
    found = Quantizer(format, rounding="stochastic")(x)[1:]
    assert found.unique().tolist() == neighbours
    deviation = ((value - neighbours[0]) * (neighbours[1] - value) / len(found)) ** 0.5
    assert float(found.double().mean()) == pytest.approx(value, abs=4 * deviation)


def test_draws_depend_on_the_seed_the_operand_and_the_position_alone():
    q, x, state = Quantizer(rounding="stochastic", seed=1), normal(64, 256), torch.get_rng_state()
    error = q(x) - x
    assert torch.get_rng_state().equal(state)
    assert q(x[40:], first_row=40).equal(q(x)[40:])
    for other in (q.changed(seed=2)(x), q(x, tensor="weight"), q(x, first_row=1)):
        assert abs(np.corrcoef(error.flatten(), (other - x).flatten())[0, 1]) < 0.04


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Quantizer(bits=17), "bits is 17"),
        (lambda: Quantizer("e8m7"), "1 to 7 exponent bits"),
        (lambda: Quantizer("e0m3"), "1 to 7 exponent bits"),
        (lambda: Quantizer("e5m11"), "at most 16 bits"),
        (lambda: Quantizer([1, 1]), "2 to 65,536"),
        (lambda: Quantizer(range(10**12)), "2 to 65,536"),
        (lambda: Quantizer([0, 1, float("nan")]), "Levels must lie"),
        (lambda: Quantizer([-2, -1]), "the largest be at least"),
        (lambda: Quantizer([[0, 1], [2, 3]]), "a list of levels"),
        (lambda: Quantizer(None), "a list of levels"),
        (lambda: Quantizer(seed=-1), "seed is -1"),
        (lambda: Quantizer()(torch.zeros(1).expand(2**20, 2**20)), "The limit is"),
        (lambda: UserFunction(abs)(torch.zeros(1).expand(2**20, 2**20)), "The limit is"),
        (lambda: UserFunction(3), "3 is not a function"),
    ],
)
def test_what_lies_past_the_limits_is_refused(make, message):
    with pytest.raises(LabError, match=message):
        make()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: 1 / 0, "raised ZeroDivisionError"),
        (lambda x: x.round_(), "changed its argument"),
        (lambda x: x.numpy().fill(0), "changed its argument"),
        (lambda x: x.T, "returned float32 3x2"),
        (lambda x: x.to(torch.int8), "not the codes"),
        (lambda x: x.numpy(), "ndarray"),
        (lambda x: x.log(), "NaN or inf"),
    ],
)
def test_a_faulty_function_is_named_and_harms_no_data(body, message):
    def mine(x):
        return body(x)

    x = normal(2, 3)
    with pytest.raises(LabError, match=f"function mine.*{message}"):
        UserFunction(mine)(x)
    assert x.equal(normal(2, 3))


def test_functions_are_told_apart_by_identity_and_not_by_name():
    tenths, whole = (partial(torch.round, decimals=places) for places in (1, 0))
    assert UserFunction(tenths).name == UserFunction(whole).name == "round"
    assert len({UserFunction(tenths), UserFunction(tenths), UserFunction(whole)}) == 2
    assert UserFunction(whole)([[1.4, -2.6]], tensor="weight").tolist() == [[1, -3]]


STUDIED = [
    {"bits": 16},
    {"format": "e2m5"},
    {"format": "e5m10"},
    {"format": "nf4"},
    {"format": [-1, 0.25, 1]},
    {"rounding": "stochastic", "seed": 5},
    {"format": "e4m3", "rounding": "stochastic"},
]


@pytest.mark.parametrize("settings", STUDIED, ids=str)
@pytest.mark.parametrize("granularity", ["tensor", "channel", "block"])
def test_the_studies_take_a_quantizers_settings_in_plain_arithmetic(settings, granularity):
    x, q = normal(140, 150), Quantizer(granularity=granularity, **settings)
    if granularity == "tensor":
        found = view("error", x=x, **settings).compute()
    else:
        found = view("scales", x=x, granularity=granularity, **settings).compute()
    assert "plain arithmetic" in found.origin
    assert found.sqnr_db == pytest.approx(decibels(x, q(x)), abs=1e-3)
    tensors, encoded = found.tensors, q.encode(x)
    assert tensors["output"].equal(q(x))
    assert tensors["error"].equal(q(x) - x)
    assert tensors["scale"].equal(encoded.scale)
    assert decode(tensors["codes"], encoded.format).equal(decode(encoded.codes, encoded.format))


@pytest.mark.parametrize("settings", STUDIED, ids=str)
def test_the_clipping_curve_passes_through_the_actual_error(settings):
    x = normal(256, 512)
    found = view("error", x=x, clip=0.9, **settings).compute()
    copy = Quantizer(granularity="tensor", clip=0.9, **settings)(x)
    assert found.sweep.sqnr_db[89] == pytest.approx(decibels(x, copy), abs=0.05)


@pytest.mark.parametrize(
    ("study", "settings"),
    [
        ("error", {"bits": 4, "symmetric": False}),
        ("scales", {}),
        ("scales", {"granularity": "mx", "format": "fp4"}),
    ],
)
def test_tensors_are_those_of_the_operator_behind_the_figure(study, settings):
    x = (normal(16, 64) + 1).half()
    found = view(study, x=x, **settings).compute()
    tensors, fmt = found.tensors, named_format(settings.get("format", "int"), 8)
    assert "through npu_" in found.origin
    assert decibels(x, tensors["output"]) == pytest.approx(found.sqnr_db, abs=1e-4)
    scale = tensors["scale"].repeat_interleave(64 // tensors["scale"].shape[1], 1)
    steps = decode(tensors["codes"], fmt) - tensors.get("zero_point", 0)
    assert (steps * scale).equal(tensors["output"])


def test_a_typed_format_is_the_named_one_and_the_seed_shows_where_it_counts():
    x = normal(8, 64)
    typed = view("error", x=x, format="custom", custom_format="E2M5")
    assert typed.compute().sqnr_db == pytest.approx(decibels(x, per("tensor", "e2m5")(x)))
    assert "seed" not in typed.relevant
    typed.update(rounding="stochastic")
    assert "seed" in typed.relevant


@pytest.mark.parametrize("study", ["error", "scales"])
def test_a_large_tensors_pieces_get_the_draws_of_the_whole(study, monkeypatch):
    monkeypatch.setattr("labkit.studies.core.data.WHOLE_VALUES", 1000)
    monkeypatch.setattr("labkit.studies.core.sampling._PIECE_VALUES", 1000)
    x, q = normal(70, 50), per("tensor" if study == "error" else "block", size=32)
    chosen = {} if study == "error" else {"granularity": "block", "group_size": 32}
    found = view(study, x=x, rounding="stochastic", **chosen).compute(whole=True)
    assert found.sqnr_db == pytest.approx(
        decibels(x, q.changed(rounding="stochastic")(x)), abs=1e-4
    )


def test_the_expected_share_that_stochastic_rounding_flushes():
    values, real = distribution(torch.tensor([-0.25, 0, 0.5, 3])), torch.arange(-2.0, 2).double()
    assert flushed_share(values, signed_int(2), real, "stochastic") == (0.75 + 0.5) / 4
