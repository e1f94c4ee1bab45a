"""Which values should share a scale, how should it be chosen, and how should it be stored?"""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from matplotlib.axes import Axes

from labkit.explorer.context import Context
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, fitted, from_zero
from labkit.explorer.drawing.style import BLUE, RED
from labkit.explorer.result import Table, db_text, measure
from labkit.explorer.study import Preset, Study, control
from labkit.quant.blocks import Calibration
from labkit.studies.core.data import TENSORS, ChipChoice, chip_control, one_tensor, tensor_name
from labkit.studies.core.formats import FormatSettings, format_and_backend, origin, refusal
from labkit.studies.core.scaling import MX_GROUP, Granularity, Scaler, Scaling, Storage
from labkit.studies.core.tokens import Accuracy

_SPREAD_BINS, _WIDEST_SPREAD = 48, 24  # the spread is in powers of two
_NAMES_AT = 0.56  # of the first panel's width


class Settings(FormatSettings):
    granularity: Granularity = control(
        "token", "Scale per", "Which values share a scale", axis="One scale per"
    )
    group_size: Literal[16, 32, 64, 128, 256] = control(
        128, "Group size", "Values along a group, or a side of a block", axis="Group size (values)"
    )
    calibration: Calibration = control("min-max", "Calibration", "How each scale is chosen")
    percentile: float = control(
        99.5,
        "Percentile",
        "Of magnitudes, for percentile calibration",
        between=(90, 100),
        step=0.01,
        axis="Percentile of the magnitudes (%)",
    )
    storage: Storage = control(
        "fp32",
        "Stored as",
        "reciprocal multiplies by a stored 1/scale; read-back makes the codes with the exact scale",
    )
    chip: ChipChoice = chip_control()


@dataclass(frozen=True, eq=False)
class Choices(Table):
    choice: list[str]
    chosen: list[bool]
    sqnr_db: list[float]
    bits_per_value: list[float]
    operator: list[str]

    @property
    def colours(self) -> list[str]:
        return [RED if chosen else BLUE for chosen in self.chosen]


@dataclass(frozen=True, eq=False)
class Spread(Table):
    from_log2_scale: np.ndarray
    percent: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class Scales(Accuracy):
    bits_per_value: float = measure("Bits per value")
    code_bits: int
    granularity: Choices
    calibration: Choices
    storage: Choices
    scales: Spread


def run(context: Context, settings: Settings) -> Scales:
    data = one_tensor(context, settings)
    fmt, backend = format_and_backend(context, settings, settings.chip)
    scaler, is_mx = Scaler(context, data, fmt, backend), settings.granularity == "mx"
    names = {
        "group": f"group {settings.group_size}",
        "block": f"block {settings.group_size}",
        "mx": f"MX {MX_GROUP}",
    }

    twin = twins(context, settings).get("granularity", {})
    if settings.granularity in twin:
        settings = settings.changed({"granularity": twin[settings.granularity]})

    def choices(setting: str, kind: object, progress: float) -> Choices:
        context.progress_of_whole(progress)
        options, base = [option for option in get_args(kind) if option not in twin], settings
        # MX fixes its own scales, so its choices are shown on plain groups of the same size.
        stands_in = is_mx and setting != "granularity"
        if stands_in:
            base = settings.changed({"granularity": "group", "group_size": MX_GROUP})
        varied = (base.model_copy(update={setting: option}) for option in options)
        found = [scaler.outcome(_scaling(each, data.name)) for each in varied]
        return Choices(
            choice=[names.get(option, option) for option in options],
            chosen=[option == getattr(settings, setting) and not stands_in for option in options],
            sqnr_db=[outcome.sqnr_db for outcome in found],
            bits_per_value=[outcome.bits_per_value for outcome in found],
            operator=[outcome.operator or "none (modelled)" for outcome in found],
        )

    now = scaler.outcome(_scaling(settings, data.name))
    health = now.health
    per = names.get(settings.granularity, settings.granularity)
    how = "the MX rule" if is_mx else f"{settings.calibration}, {settings.storage}"
    return Scales(
        title=f"Scales for {data.name} as {fmt.name}",
        summary=f"One scale per {per} ({how}): {now.sqnr_text} at {now.bits_per_value:.3f} "
        f"bits per value. {now.sentence(data.line)} Red marks your choice.",
        origin=origin(backend, now.operator, "the CSV marks modelled points"),
        data=data.label,
        preview=now.preview,
        refusal=refusal(settings.chip, backend, now.operator),
        sqnr_db=now.sqnr_db,
        median_token_sqnr_db=health.median_db,
        ruined_share=health.ruined_share,
        bits_per_value=now.bits_per_value,
        line=data.line,
        code_bits=fmt.bits,
        granularity=choices("granularity", Granularity, 0.1),
        calibration=choices("calibration", Calibration, 0.35),
        storage=choices("storage", Storage, 0.7),
        scales=_spread(now.scale.numpy()),
    )


def twins(context: Context, settings: Settings) -> dict[str, dict[str, str]]:
    """A weight has no tokens: its rows are its output channels."""
    is_weight = tensor_name(context, settings) == "weight"
    return {"granularity": {"token": "channel"}} if is_weight else {}


def _scaling(settings: Settings, tensor: str) -> Scaling:
    """Settings that play no part are left out, so that moving them recomputes nothing."""
    if settings.granularity == "mx":
        return Scaling("mx")
    kind = settings.granularity
    if kind == "channel" and tensor == "weight":
        kind = "token"  # a scale for each row
    size = settings.group_size if kind in ("group", "block") else 0
    percent = settings.percentile if settings.calibration == "percentile" else 100
    return Scaling(kind, size, settings.calibration, percent, settings.storage)


def _spread(scales: np.ndarray) -> Spread:
    powers = np.log2(scales.clip(2.0**-126))
    high = np.ceil(powers.max() + 0.5)
    low = max(np.floor(powers.min() - 0.5), high - _WIDEST_SPREAD)
    counts, edges = np.histogram(powers.clip(low, high), _SPREAD_BINS, (low, high))
    return Spread(edges[:-1], 100 * counts / len(powers))


def _subject(result: Scales) -> str:
    return "" if any(result.storage.chosen) else f", for groups of {MX_GROUP}"


def error_against_bits(result: Scales, axes: Axes) -> Frame:
    table, limits = result.granularity, fitted(result.granularity.sqnr_db, span=1)
    names = [
        f"{choice}: {db_text(value).removesuffix(' dB')}"
        for choice, value in zip(table.choice, table.sqnr_db, strict=True)
    ]
    values = np.clip(table.sqnr_db, *limits)
    marks.labelled_points(axes, table.bits_per_value, values, names, table.colours, _NAMES_AT)
    reach = (max(table.bits_per_value) - result.code_bits) / (_NAMES_AT - 0.12)
    x = Scale(
        "Bits per value, scales included", (result.code_bits - reach / 20, result.code_bits + reach)
    )
    return Frame("Granularity: error against bits", x, Scale("SQNR (dB)", limits))


def calibration_bars(result: Scales, axes: Axes) -> Frame:
    table = result.calibration
    y = marks.bars(
        axes, table.choice, table.sqnr_db, list(map(db_text, table.sqnr_db)), table.colours
    )
    return Frame(f"Calibration{_subject(result)}", Scale("SQNR (dB)", from_zero(table.sqnr_db)), y)


def storage_cost(result: Scales, axes: Axes) -> Frame:
    table = result.storage
    exact = table.sqnr_db[table.choice.index("fp32")]
    losses = [0.0 if value == exact else exact - value for value in table.sqnr_db]
    # Adding 0.0 turns a negative zero into a plain one.
    notes = [f"{round(loss, 3) + 0.0:.3f}".replace("-", "−") for loss in losses]
    lengths = np.maximum(losses, 0)
    y = marks.bars(axes, table.choice, lengths, notes, table.colours)
    x = Scale("SQNR lost against fp32 (dB)", from_zero(lengths, 0.1))
    return Frame(f"Storage of the scales{_subject(result)}", x, y)


def scale_spread(result: Scales, axes: Axes) -> Frame:
    starts = result.scales.from_log2_scale
    marks.histogram(axes, starts, result.scales.percent, 0.01)
    limits = float(starts[0]), round(2 * starts[-1] - starts[-2])
    x = Scale("log₂ of the scale (left end: or less)", limits, whole=True)
    return Frame("The scales chosen", x, Scale("Scales in bin (%)", (0.01, 120), log=True))


_FOUR_BIT_GROUPS = {"tensor": "weight", "bits": 4, "granularity": "group"}
PRESETS = [
    Preset(
        "Per channel",
        "This layer has outlier channels, so a scale per channel gains about 20 dB. A matmul "
        "cannot use that on x, since it sums across channels.",
        {"granularity": "channel"},
        against={"granularity": "token"},
    ),
    Preset(
        "Per token",
        "Here one token is the outlier. One scale ruins all the others, and a scale per token "
        "ruins none.",
        {"data": "outlier-tokens"},
        against={"granularity": "tensor"},
    ),
    Preset(
        "Percentile",
        "Percentile calibration clips the very values that matter, and loses 42 dB.",
        {"data": "outlier-tokens", "calibration": "percentile"},
        against={"calibration": "min-max"},
    ),
    Preset(
        "Smaller groups",
        "At four bits, halving the groups gains about 1 dB for a quarter of a bit.",
        _FOUR_BIT_GROUPS | {"group_size": 64},
        against={"group_size": 128},
    ),
    Preset(
        "Least squares",
        "Choosing each scale by its squared error gains about 1 dB, and takes no room.",
        _FOUR_BIT_GROUPS | {"calibration": "mse"},
        against={"calibration": "min-max"},
    ),
    Preset(
        "Storage",
        "A bfloat16 scale costs nothing when both directions use it, and under 0.5 dB when they "
        "disagree (reciprocal, read-back). E8M0 holds only powers of two, and costs over 4 dB.",
        {"granularity": "channel", "storage": "bf16 read-back"},
    ),
]
PANELS = [[error_against_bits, calibration_bars], [storage_cost, scale_spread]]
STUDY = Study("scales", Settings, run, PANELS, TENSORS, presets=PRESETS, twins=twins)
