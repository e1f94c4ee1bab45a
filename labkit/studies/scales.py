"""Which values should share a scale, how should it be chosen, and how should it be stored?"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Literal, get_args

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from labkit.ascend.backends.base import Backend
from labkit.ascend.formats.scales import MX_GROUP
from labkit.explorer.context import Context
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, fitted, from_zero
from labkit.explorer.drawing.spots import Spots, X, Y
from labkit.explorer.drawing.style import BLUE, RED
from labkit.explorer.result import Table, db_text, measure
from labkit.explorer.study import Preset, Study, control
from labkit.metrics import decibels
from labkit.quant.distribution import distribution
from labkit.quant.quantizer import Blocks, Calibration, Granularity, Quantizer, Storage
from labkit.quant.scales import row_peaks, row_squares
from labkit.studies.core.data import (
    TENSORS,
    ChipChoice,
    Matrix,
    chip_control,
    one_tensor,
    tensor_name,
)
from labkit.studies.core.routes import (
    FormatSettings,
    RoundTrip,
    backend_for,
    dynamically,
    origin,
    refusal,
    whole_tensors,
    with_scales,
)
from labkit.studies.core.sampling import (
    Sample,
    SampledBlocks,
    matrix_pieces,
    range_text,
    rows_within,
    sample_blocks,
    sample_rows,
)
from labkit.studies.core.tokens import Accuracy, Health, health_sentence, token_health

_SPREAD_BINS, _WIDEST_SPREAD = 48, 24  # the spread is in powers of two
_NAMES_AT = 0.56  # of the first panel's width
# Each move of a slider compares some twenty quantizers, most of them those of the last move.
_checked = lru_cache(maxsize=64)(Quantizer)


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


@dataclass(frozen=True, eq=False)
class Outcome:
    """What a quantizer did to the tensor, or to a sample of its rows or of its blocks."""

    scale: Tensor  # of each block worked on
    operator: str | None
    rows: Sample
    blocks: Sample | None  # of those rows, if not all
    signal: Tensor  # the energy of each row
    noise: Tensor  # and of its error
    row_counts: Tensor  # in proportion to how many of the tensor's rows each stands for
    margin_db: float  # how far the whole's SQNR may be from this one

    @cached_property
    def sqnr_db(self) -> float:
        return decibels(self.rows.sum(self.signal), self.rows.sum(self.noise))

    @property
    def health(self) -> Health:
        return token_health(self.signal, self.noise, self.row_counts)

    @property
    def preview(self) -> str:
        for sample, noun in ((self.rows, "rows"), (self.blocks, "blocks")):
            if sample and not sample.is_whole:
                return f"{len(sample.index):,} of {sample.total:,} {noun}, with their true scales"
        return ""

    @property
    def sqnr_text(self) -> str:
        if not self.preview:
            return db_text(self.sqnr_db)
        return range_text(self.sqnr_db - self.margin_db, self.sqnr_db + self.margin_db)

    def sentence(self, noun: str) -> str:
        """Say how the tokens fare. Sampled blocks hold only parts of them, which cannot tell."""
        if self.blocks:
            return f"Compute all gives the figures for each {noun}."
        return health_sentence(self.rows, self.signal, self.noise, noun)


@dataclass(frozen=True, eq=False)
class Scaler:
    """Quantizes one tensor in many ways, and keeps what they can share."""

    context: Context
    data: Matrix
    backend: Backend

    @property
    def budget(self) -> int | None:
        return self.data.budget(self.context)

    @property
    def in_pieces(self) -> bool:
        """Whether all of a large tensor is worked on. Only the last result is then kept."""
        return self.context.whole and self.data.is_large

    def outcome(self, quantizer: Quantizer) -> Outcome:
        """Quantize the tensor, or its preview."""
        key = self.data.key, self.budget, self.backend.label, quantizer
        keep = 1 if self.in_pieces else 32
        return self.context.cached("outcomes", key, lambda: self._quantize(quantizer), keep=keep)

    def _quantize(self, quantizer: Quantizer) -> Outcome:
        block = quantizer.block(self.data.values.shape)
        if quantizer.granularity == "tensor":  # its one scale can be tried on a sample of rows
            block = 1, block[1]
        # Take whole rows where blocks lie within one, so that each token's error is known.
        rows = self._rows(self.budget if block[0] == 1 else None)
        # Blocks at the edge reach past the last row.
        by_row = torch.zeros(3, len(rows.index) + block[0], dtype=torch.float64)
        scales, operators = [], set()
        for corner, blocks in self._pieces(rows, block):
            draws = None
            if quantizer.is_stochastic:
                draws = quantizer.draws(self._positions(rows, blocks, corner), self.data.name)
            copy = self._round_trip(quantizer, blocks, corner, draws)
            error = copy.values.sub_(blocks.values)
            if quantizer.number_format.is_list:  # it may lack zero, and padding must not count
                error.masked_fill_(self._positions(rows, blocks, corner) < 0, 0.0)
            found = torch.stack([blocks.row_signal, blocks.row_energies(error), blocks.row_counts])
            by_row[:, corner[0] : corner[0] + found.shape[1]] += found
            scales.append(copy.scale)
            operators.add(copy.operator)
        signal, noise, counts = by_row[:, : len(rows.index)]
        if blocks.sample.is_whole:
            margin_db = rows.margin_db(signal, noise)
        else:  # a sample of blocks is a single piece
            energies = (row_squares(part, blocks.peak) for part in (blocks.values, error))
            margin_db = blocks.sample.margin_db(*energies)
        return Outcome(
            scale=torch.cat(scales),
            operator=None if None in operators else copy.operator,
            rows=rows,
            blocks=None if blocks.sample.is_whole else blocks.sample,
            signal=signal,
            noise=noise,
            row_counts=counts * rows.weight,
            margin_db=margin_db,
        )

    def _rows(self, budget: int | None) -> Sample:
        values, key = self.data.values, (self.data.key, budget)
        count = rows_within(budget, values.shape[1])
        return self.context.cached(
            "rows", key, lambda: sample_rows(row_peaks(values), count), keep=2
        )

    def _pieces(
        self, rows: Sample, block: tuple[int, int]
    ) -> Iterator[tuple[tuple[int, int], SampledBlocks]]:
        """Yield the blocks to work on, a piece at a time, with its first row and column."""
        values = self.data.values
        if self.in_pieces:
            for down, across in matrix_pieces(values.shape, block):
                yield (down.start, across.start), sample_blocks(values[down, across], block, None)
            return
        key, budget = (self.data.key, self.budget), self.budget if block[0] > 1 else None
        blocks = self.context.cached(
            ("blocks", block), key, lambda: sample_blocks(rows.take(values), block, budget)
        )
        yield (0, 0), blocks

    def _positions(self, rows: Sample, blocks: SampledBlocks, corner: tuple[int, int]) -> Tensor:
        """Return where each value [B, size] lies in the flattened tensor, or -1 for padding."""
        height, width = len(rows.index), self.data.values.shape[1]
        down, across = (blocks.rows + corner[0])[:, :, None], (blocks.columns + corner[1])[:, None]
        positions = rows.index[down.clamp(max=height - 1)] * width + across
        return positions.where((down < height) & (across < width), -1).flatten(1)

    def _round_trip(
        self, quantizer: Quantizer, blocks: Blocks, corner: tuple[int, int], draws: Tensor | None
    ) -> RoundTrip:
        if copy := dynamically(self.backend, quantizer, blocks.values, self.data.values.dtype):
            return copy
        # Storage plays no part in calibration, which can be slow.
        key = self.data.key, self.budget, quantizer.model_copy(update={"storage": "fp32"})
        keep = 1 if self.in_pieces else 4
        by_corner: dict[tuple[int, int], Tensor] = self.context.cached("scales", key, dict, keep)
        if corner not in by_corner:
            by_corner[corner] = self._calibrate(quantizer, blocks)
        scaling = quantizer.stored(by_corner[corner])
        return with_scales(self.backend, quantizer, blocks.values, scaling, draws)

    def _calibrate(self, quantizer: Quantizer, blocks: Blocks) -> Tensor:
        if quantizer.granularity != "tensor":
            return quantizer.calibrate(blocks)[0]
        values = self.context.cached(
            "sorted", self.data.key, lambda: distribution(self.data.values)
        )
        return quantizer.calibrate_tensor(values)[0]


def run(context: Context, settings: Settings) -> Scales:
    data = one_tensor(context, settings)
    twin = twins(context, settings).get("granularity", {})
    if settings.granularity in twin:
        settings = settings.changed({"granularity": twin[settings.granularity]})
    chosen, is_mx = _quantizer(settings, data.name), settings.granularity == "mx"
    fmt, backend = chosen.number_format, backend_for(context, chosen, settings.chip)
    scaler = Scaler(context, data, backend)
    now, bits_per_value = scaler.outcome(chosen), chosen.bits_per_value(data.values.shape)
    names = {
        "group": f"group {settings.group_size}",
        "block": f"block {settings.group_size}",
        "mx": f"MX {MX_GROUP}",
    }

    def choices(setting: str, kind: object, progress: float) -> Choices:
        context.progress_of_whole(progress)
        options, base = [option for option in get_args(kind) if option not in twin], settings
        # MX fixes its own scales, so its choices are shown on plain groups of the same size.
        stands_in = is_mx and setting != "granularity"
        if stands_in:
            base = settings.changed({"granularity": "group", "group_size": MX_GROUP})
        quantizers = [_quantizer(base, data.name, **{setting: option}) for option in options]
        sqnr_db, operators = [], []
        for quantizer in quantizers:
            outcome = now if quantizer == chosen else scaler.outcome(quantizer)
            sqnr_db.append(outcome.sqnr_db)
            operators.append(outcome.operator or "none (modelled)")
        return Choices(
            choice=[names.get(option, option) for option in options],
            chosen=[option == getattr(settings, setting) and not stands_in for option in options],
            sqnr_db=sqnr_db,
            bits_per_value=[each.bits_per_value(data.values.shape) for each in quantizers],
            operator=operators,
        )

    health = now.health
    per = names.get(settings.granularity, settings.granularity)
    how = "the MX rule" if is_mx else f"{settings.calibration}, {settings.storage}"
    return Scales(
        title=f"Scales for {data.name} as {fmt.name}",
        summary=f"One scale per {per} ({how}): {now.sqnr_text} at {bits_per_value:.3f} "
        f"bits per value. {now.sentence(data.line)} Red marks your choice.",
        origin=origin(backend, now.operator, "the CSV marks modelled points"),
        data=data.label,
        preview=now.preview,
        refusal=refusal(settings.chip, backend, now.operator),
        sqnr_db=now.sqnr_db,
        median_token_sqnr_db=health.median_db,
        ruined_share=health.ruined_share,
        bits_per_value=bits_per_value,
        line=data.line,
        code_bits=fmt.bits,
        granularity=choices("granularity", Granularity, 0.1),
        calibration=choices("calibration", Calibration, 0.35),
        storage=choices("storage", Storage, 0.7),
        scales=_spread(now.scale.numpy()),
        make_tensors=lambda: whole_tensors(backend, chosen, data),
    )


def twins(context: Context, settings: Settings) -> dict[str, dict[str, str]]:
    """Name the menu entries that do the same. A weight has no tokens: its rows are channels."""
    is_weight = tensor_name(context, settings) == "weight"
    return {"granularity": {"token": "channel"}} if is_weight else {}


def _quantizer(settings: Settings, tensor: str, **changes: Any) -> Quantizer:
    """Leave out the settings that play no part, so that moving them recomputes nothing."""
    given, names = vars(settings) | changes, ["granularity"]
    if given["granularity"] in ("group", "block"):
        names.append("group_size")
    if given["granularity"] != "mx":
        names += ["calibration", "storage"]
        if given["calibration"] == "percentile":
            names.append("percentile")
    chosen = settings.code_settings() | {name: given[name] for name in names}
    return _checked(**chosen).for_tensor(tensor)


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
    spots = Spots({"": table.choice, X: table.bits_per_value, Y: table.sqnr_db})
    marks.labelled_points(
        axes, table.bits_per_value, values, names, table.colours, _NAMES_AT, spots
    )
    reach = (max(table.bits_per_value) - result.code_bits) / (_NAMES_AT - 0.12)
    x = Scale(
        "Bits per value, scales included",
        (result.code_bits - reach / 20, result.code_bits + reach),
        filled=_NAMES_AT - 0.08,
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
