"""The studies of one tensor on weights of any rank, in previews, and with typed values."""

import json
import re

import matplotlib.colors
import pytest
import torch

import labkit
from labkit.explorer.drawing.canvas import Canvas
from labkit.explorer.drawing.style import RED
from labkit.explorer.records import read_record
from labkit.studies import study_named
from tests.support.figures import words_of
from tests.support.studies import STORED, view


@pytest.mark.parametrize("shape", [(64, 32, 3, 3), (64, 96, 3), (64, 4, 2, 6, 6)])
@pytest.mark.parametrize("name", ["scales", "error", "chips", "channels"])
def test_a_convolution_has_a_row_for_each_output_channel(name, shape):
    weight = torch.randn(shape)
    others = {"x": torch.randn(4, 288)} if name == "channels" else {}
    result = view(name, weight=weight, **others).compute()
    assert result.numbers == view(name, weight=weight.reshape(64, 288), **others).compute().numbers
    assert "as 64x288" in result.data
    assert name != "scales" or result.bits_per_value == pytest.approx(8 + 32 / 288)


def test_experts_keep_their_own_rows_but_make_no_layer():
    weight = torch.randn(2, 5, 32)
    assert view("scales", weight=weight).compute().bits_per_value == 8 + 32 / 32
    for name in ("channels", "fixpipe", "matmul"):
        with pytest.raises(labkit.LabError, match=r"2 experts.*weight\[0\]"):
            view(name, x=torch.randn(4, 32), weight=weight).compute()


def test_a_stored_block_keeps_its_size(tmp_path):
    record = json.loads((STORED / "record-v1" / "figure.json").read_text())
    settings = {"granularity": "block", "group_size": 32, "data": "normal"}
    record |= {"study": "scales", "settings": settings, "inputs": {}}
    (tmp_path / "old.json").write_text(json.dumps(record))
    found = read_record(tmp_path / "old.json").open(study_named("scales"), {})
    assert found.compute().bits_per_value == 8 + 32 / 128**2


@pytest.mark.parametrize("name", ["error", "scales", "channels", "fixpipe", "chips"])
def test_values_that_float32_would_flush_are_refused(name):
    tiny = torch.full((4, 32), 1e-50, dtype=torch.float64)
    with pytest.raises(labkit.LabError, match="float32"):
        view(name, x=tiny, weight=torch.ones(4, 32)).compute()


@pytest.fixture(scope="module")
def quiet_rows():
    x = torch.randn(512, 4096, generator=torch.Generator().manual_seed(0))
    x[100:140] /= 1000
    x[:, 77] *= 4
    return x


def ranges_in(summary):
    found = re.findall(r"(−?[\d.]+) to ([\d.]+) dB", summary)
    return [(float(low.replace("−", "-")), float(high)) for low, high in found]


@pytest.mark.parametrize("settings", [{}, {"rounding": "zero"}, {"format": "fp4", "clip": 0.5}])
def test_a_preview_of_the_error_is_true_of_the_whole(quiet_rows, settings):
    found = view("error", x=quiet_rows, **settings)
    preview, whole = found.compute(), found.compute(whole=True)
    assert preview.preview and "about 7.8% of tokens are ruined" in preview.summary
    assert preview.sqnr_db == pytest.approx(whole.sqnr_db, abs=1e-3)
    assert preview.flushed_share == pytest.approx(whole.flushed_share, abs=1e-5)
    ((low, high),) = ranges_in(preview.summary)
    assert low <= whole.median_token_sqnr_db <= high


@pytest.mark.parametrize("granularity", ["tensor", "channel", "token", "group", "block", "mx"])
def test_a_preview_of_scales_gives_intervals_that_hold_the_whole(quiet_rows, granularity):
    found = view("scales", x=quiet_rows, granularity=granularity)
    preview, whole = found.compute(), WHOLE[granularity](quiet_rows)
    (low, high), *_ = ranges_in(preview.summary)
    assert low <= whole <= high < low + 5 and "no token is ruined" not in preview.summary
    assert granularity != "tensor" or "about 7.8% of tokens are ruined" in preview.summary


def fake_quantized(shape, to_scale=lambda peak: peak / 127):
    def sqnr_db(x):
        peak = torch.nn.functional.max_pool2d(x.abs()[None], shape)[0]
        scale = torch.kron(to_scale(peak), torch.ones(shape))
        error = (x / scale).round().clamp(-128, 127) * scale - x
        return float(10 * (x.square().sum() / error.square().sum()).log10())

    return sqnr_db


WHOLE = {
    "tensor": fake_quantized((512, 4096)),
    "channel": fake_quantized((512, 1)),
    "token": fake_quantized((1, 4096)),
    "group": fake_quantized((1, 128)),
    "block": fake_quantized((128, 128)),
    "mx": fake_quantized((1, 32), lambda peak: 2 ** (peak.log2().floor() - 6)),
}


def test_the_two_bit_claim_is_on_the_plot():
    found = view("error")
    found.apply(next(preset for preset in found.study.presets if preset.name == "Two bits"))
    low, high = Canvas().draw(found.sheet()).axes[3].get_ylim()
    assert low < found.compute().theory_db < found.compute().sqnr_db < high


def test_the_fixpipe_uses_and_shows_the_typed_values():
    found = view("fixpipe", scale="0.00006103515625", bias="1234")  # 2^-14
    result = found.compute()
    assert (
        result.scale_19_bit == 2**-14 and "hold the scale 6.103515625e-05 exactly" in result.summary
    )
    assert result.steps.largest_sum[1] - result.steps.largest_sum[0] == 1234
    assert "scale=6.103515625e-05" in words_of(found.sheet())


def test_a_preview_of_the_fixpipe_sees_late_loud_rows():
    # Only the last 50 of 1,000 rows give sums of 32 * 127 * 127, which is past float16's limit.
    x, weight = torch.ones(1000, 32), torch.full((32, 32), 127.0)
    x[950:] = 127
    result = view("fixpipe", x=x, weight=weight, scale=1).compute()
    assert result.preview and result.saturated_share == pytest.approx(0.05)
    assert result.stage.percent[-2:].sum() == pytest.approx(5)


def test_what_figures_call_red_is_red():
    hue = 360 * matplotlib.colors.rgb_to_hsv(matplotlib.colors.to_rgb(RED))[0]
    assert hue > 345 or hue < 10  # orange begins at about 15 degrees


@pytest.mark.parametrize("name", ["error", "scales", "channels", "fixpipe", "chips"])
def test_no_number_depends_on_torchs_defaults(name):
    expected = view(name).sheet().numbers
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            sheet = view(name).sheet()
            Canvas().render(sheet)
    finally:
        torch.set_default_dtype(torch.float32)
    assert sheet.numbers == expected
