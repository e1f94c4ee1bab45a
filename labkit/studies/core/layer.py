"""Run a recipe on a layer and split its error by cause, reusing whatever a control left alone."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Literal

import torch
from pydantic import create_model
from torch import Tensor

from labkit.ascend.backends.base import Backend
from labkit.ascend.formats.records import dtype_name
from labkit.ascend.formats.scales import to_e8m0
from labkit.ascend.operator import Stages
from labkit.errors import ContractError, LabError
from labkit.explorer.context import Context
from labkit.explorer.inputs import Given
from labkit.explorer.result import db_text, percent_text
from labkit.explorer.study import control
from labkit.files.samples import synthetic
from labkit.files.tensors import read_dtype
from labkit.metrics import decibels
from labkit.quant.budget import Budget, error_budget, weight_clipping
from labkit.quant.layer_config import Cache, LayerCalibration, LayerConfig, quantize_layer
from labkit.quant.loaded_linear import LoadedLinear, run_anyway
from labkit.quant.prepare import checked_peak
from labkit.quant.recipes import Recipe, default_dtype, own_dtype
from labkit.quant.scales import row_peaks
from labkit.quant.transforms import (
    TRANSFORMS,
    Transforms,
    fit_transforms,
    transform_words,
    transforms_from,
)
from labkit.quant.transforms.base import UNCHANGED, FittedTransform, channel_stats
from labkit.quant.weights import PIECE, Weight, WeightMethod, map_pieces, needs_hessian
from labkit.studies.core.data import (
    TENSORS,
    DataSettings,
    Matrix,
    layer_tensors,
    matrix,
    size_control,
    sizes_of,
)
from labkit.studies.core.focus import Focus
from labkit.studies.core.sampling import Sample, range_text, sample_rows
from labkit.studies.core.tokens import RUINED_DB, Health, Lines, line_sqnr_db, token_health

MAX_OUTPUTS = 2**26
SUM_BINS = 40  # of the accumulator's size in bits
# GPTQ factors a K x K matrix. Past the first K it waits for Run, and the second is its limit.
QUICK_GPTQ, DEEPEST_GPTQ = 2048, 16384
_GPTQ_SECONDS_AT_8192, _GPTQ_BYTES_PER_SQUARE = 50, 21  # for one fit, measured at K = 4,096
_PIECE_OUTPUTS = 2**19  # the budget holds some twenty float64 copies of them
# Pieces are cut at multiples of this, so that each keeps to the kernel that the whole would take.
_PIECE_UNIT = 128
_WHOLE_PRODUCTS, _WHOLE_WEIGHTS, _WHOLE_OUTPUTS = 2**28, 2**21, 2**22
# A layer with calibration rows is usually a survey's, whose numbers a sample would only approach.
_CALIBRATED_FACTOR = 16
# More than 64 tokens, so that a preview keeps to the kernel that the whole would take.
_PREVIEW_TOKENS, _PREVIEW_WEIGHTS = 72, 2**18
_PROBES = 32  # random directions that size up the output
_STAND_IN_ROWS, _DEEPEST_STAND_IN = 256, 2**17
# What a run keeps: only its totals, all its tensors too, or one output in place of the totals.
Keep = bool | Focus


def transform_settings(fitted_with_inputs: Sequence[int] | None = None) -> Any:
    """Make the settings of the data, with a control for each transform.

    A transform that is fitted to the layer shows only with these numbers of the user's inputs.
    """
    controls: dict[str, Any] = {}
    for kind in TRANSFORMS:
        hints: dict[str, Any] = {"with_inputs": fitted_with_inputs if kind.needs_peaks else None}
        if kind.between:
            low, high = kind.between
            axis = f"{kind.noun.capitalize()} strength ({kind.symbol})"
            hints |= {"between": kind.between, "step": (high - low) / 20, "axis": axis}
        title = kind.keyword.replace("_", " ").capitalize()
        controls[kind.keyword] = type(kind.off()), control(kind.off(), title, kind.help, **hints)
    return create_model("TransformSettings", __base__=DataSettings, **controls)


class LayerSettings(transform_settings()):  # type: ignore[misc]
    m: int = size_control("m", "tokens", 2**14)
    k: int = size_control("k", "input channels", 2**16)
    n: int = size_control("n", "output channels", 2**15)
    dtype: Literal["auto", "float16", "bfloat16"] = control(
        "auto", "Dtype", "Of x and of the output; auto is the data's own 16-bit type, or bfloat16"
    )


def method_control(when: dict[str, list[str]] | None = None) -> Any:
    """Make the control that chooses the weight's method."""
    description = "How the weight's codes are chosen; GPTQ is judged on tokens that it has not seen"
    return control("min-max", "Method", description, when=when)


@dataclass(frozen=True, eq=False)
class Operands:
    """A layer, or a sample of its tokens and output channels, with statistics of the whole."""

    whole_x: Matrix
    whole_weight: Matrix
    label: str
    tokens: Sample
    channels: Sample
    calibration: Matrix | None = None
    whole_bias: Tensor | None = None  # [N]
    weight_peak: Tensor | None = None  # [K], for smoothing, if not the weight's own
    x_peak: Tensor | None = None  # likewise

    @property
    def seen(self) -> Tensor:
        """Return the rows that static scales and smoothing come from."""
        return (self.calibration or self.whole_x).values

    @property
    def preview(self) -> str:
        parts = {"tokens": self.tokens, "channels": self.channels}
        return ", ".join(
            f"{len(s.index)} of {s.total} {name}" for name, s in parts.items() if not s.is_whole
        )

    @cached_property
    def x(self) -> Tensor:
        return self.tokens.take(self.whole_x.values)

    @cached_property
    def weight(self) -> Tensor:
        return self.channels.take(self.whole_weight.values)

    @cached_property
    def bias(self) -> Tensor | None:
        return None if self.whole_bias is None else self.channels.take(self.whole_bias).float()

    @cached_property
    def observed(self) -> LayerCalibration:
        return LayerCalibration.of(self.seen)

    @cached_property
    def peaks(self) -> tuple[Tensor, Tensor]:
        """Return the peak of each input channel [K], in x and in the weight."""
        x_peak = self.observed.stats.peak if self.x_peak is None else self.x_peak
        if self.weight_peak is not None:
            return x_peak, self.weight_peak
        return x_peak, channel_stats(self.whole_weight.values).peak

    @cached_property
    def with_all_channels(self) -> "Operands":
        """Return the layer with all of its output channels, and the same tokens."""
        if self.channels.is_whole:
            return self
        return replace(self, channels=sample_rows(row_peaks(self.whole_weight.values), None))

    @cached_property
    def unsampled(self) -> "Operands":
        """Return the layer with all of its tokens and output channels."""
        if not self.preview:
            return self
        both = self.whole_x, self.whole_weight
        tokens, channels = (sample_rows(row_peaks(each.values), None) for each in both)
        return replace(self, tokens=tokens, channels=channels)

    def reference(self, rows: slice, columns: slice) -> Tensor:
        """Return a piece of the exact product, without the bias, in float64."""
        return self.x[rows].double() @ self.weight[columns].double().T

    def dtype(self, settings: LayerSettings, backend: Backend) -> torch.dtype:
        """Return the 16-bit type that the settings name, or else the data's own."""
        if settings.dtype in ("float16", "bfloat16"):
            return read_dtype(settings.dtype)
        return default_dtype(own_dtype(self.whole_x.values, self.whole_weight.values), backend)

    def config(self, settings: LayerSettings, recipe: Recipe, backend: Backend) -> LayerConfig:
        """Gather the settings that a study has, and that this recipe takes, into one record."""
        return LayerConfig(
            recipe.name,
            settings.method if recipe.takes_methods else "min-max",
            dtype=self.dtype(settings, backend),
            transforms=transforms_from(dict(settings)),
            **settings.model_dump(include={"asymmetric", "group_size", "clip"}),
        )


class Totals:
    """What is kept of a layer's output and error, which are computed a piece at a time.

    Each computed output counts for as many as it stands for.
    """

    def __init__(self, data: Operands, *, keep: Keep = False) -> None:
        self.tensors: dict[str, Tensor] = {}  # filled only with `keep`
        self._keeps = keep
        self.focus = keep if isinstance(keep, Focus) else None
        self._data, shape = data, (len(data.x), len(data.weight))
        # The sums of squares of each token, and of each output channel.
        self.signal = [torch.zeros(size, dtype=torch.float64) for size in shape]
        self.noise = [torch.zeros(size, dtype=torch.float64) for size in shape]
        # A preview's interval needs the square of each output [0], and of its error [1].
        self.squares = torch.zeros(2, *shape, dtype=torch.float64) if data.preview else None
        self.energies: dict[str, float] = defaultdict(float)  # of each term of the budget
        self.projections: dict[str, float] = defaultdict(float)  # of each term, on the error
        self.sums_by_bits = torch.zeros(SUM_BINS, dtype=torch.float64)
        self.largest_sum, self.sums_are_float = 1.0, False

    def add(self, rows: slice, columns: slice, budget: Budget, accumulator: Tensor) -> None:
        """Take in the piece of the output for these tokens and output channels."""
        data = self._data
        tokens, channels = data.tokens.weight[rows], data.channels.weight[columns]
        output = budget.reference if data.bias is None else budget.reference + data.bias[columns]
        squares = output.square(), budget.error.square()
        for (by_token, by_channel), part in zip((self.signal, self.noise), squares, strict=True):
            by_token[rows] += part @ channels
            by_channel[columns] += tokens @ part
        counts = None
        if self.squares is not None:
            self.squares[:, rows, columns] = torch.stack(squares)
            counts = (tokens[:, None] * channels).flatten()
        for name, term in budget.terms.items():
            weighted = term.flatten() if counts is None else term.flatten() * counts
            self.energies[name] += float(weighted @ term.flatten())
            self.projections[name] += float(weighted @ budget.error.flatten())
        sizes = accumulator.float().abs()
        # The exponent field gives what frexp would, at a tenth of its cost.
        bits = (to_e8m0(sizes).int() - 126).clamp_(0, SUM_BINS - 1)
        self.sums_by_bits += bits.flatten().bincount(counts, minlength=SUM_BINS)
        self.largest_sum = max(self.largest_sum, float(sizes.amax()))
        self.sums_are_float = accumulator.is_floating_point()

    def keep(
        self,
        rows: slice,
        columns: slice,
        budget: Budget,
        trace: Stages,
        weight_seen: Tensor,
        stored: Weight | None,
    ) -> None:
        """Put a piece's tensors in their places, if they are wanted. The trace has the bias."""
        if not self._keeps:
            return
        data = self._data
        m, n = len(data.x), len(data.weight)
        exact = budget.reference if data.bias is None else budget.reference + data.bias[columns]
        outputs = {"exact": exact, "output": trace["y"].double(), "error": budget.error}
        outputs |= {name: trace[name] for name in ("accumulator", "scaled")}
        for name, piece in outputs.items():
            self._whole(name, piece, (m, n))[rows, columns] = piece
        for name in ("x_seen", "x_codes", "x_scale", "x_zero_point"):
            if name in trace:
                piece = trace[name].float() if name == "x_codes" else trace[name]
                self._whole(name, piece, (m, piece.shape[1]))[rows] = piece
        weights = {"weight_seen": weight_seen} | (stored.tensors("weight") if stored else {})
        for name, piece in weights.items():
            self._whole(name, piece, (n, piece.shape[1]))[columns] = piece

    def _whole(self, name: str, piece: Tensor, shape: tuple[int, int]) -> Tensor:
        if name not in self.tensors:
            self.tensors[name] = piece.new_empty(shape)
        return self.tensors[name]


@dataclass(frozen=True, eq=False)
class LayerAccuracy:
    """How accurate a quantized layer is, and why."""

    data: Operands
    totals: Totals
    bits_per_weight: float
    unservable: str  # why vllm-ascend could not serve the layer, if it could not
    floors: dict[str, str]  # for each term that a scale's floor made coarse, how

    @cached_property
    def sqnr_db(self) -> float:
        return self.sqnr_with_db(self._error_energy)

    def sqnr_with_db(self, noise: float) -> float:
        """Return the SQNR that the output would have with an error of this energy."""
        return decibels(self.data.tokens.sum(self.totals.signal[0]), noise)

    @cached_property
    def shares(self) -> dict[str, float]:
        """Return each term's projection on the error. They sum to 1, though energies do not."""
        total = self._error_energy or 1.0
        return {name: part / total for name, part in self.totals.projections.items()}

    @property
    def _error_energy(self) -> float:
        return self.data.tokens.sum(self.totals.noise[0])

    @property
    def largest_term(self) -> str:
        return "none" if self.sqnr_db == math.inf else max(self.shares, key=self.shares.__getitem__)

    @property
    def largest_cause(self) -> str:
        return "scale floor" if self.largest_term in self.floors else self.largest_term

    @property
    def sqnr_text(self) -> str:
        """Give the whole layer's SQNR in words: for a preview, an interval."""
        if not self.data.preview:
            return db_text(self.sqnr_db)
        margin = math.hypot(*self._margins_db)
        return range_text(self.sqnr_db - margin, self.sqnr_db + margin)

    @property
    def median_text(self) -> str:
        """Give the median token's SQNR likewise."""
        signal, noise = self.totals.signal[0], self.totals.noise[0]
        live = (signal > 0) | (noise > 0)
        if self.totals.squares is None or not live.any():
            return db_text(self.health.median_db)
        each_db = line_sqnr_db(signal, noise)
        low, high = self.data.tokens.median_range(each_db, live)
        # Each token is judged on the sampled channels, which adds their doubt.
        typical = (each_db >= low) & (each_db <= high) & live
        margin = self.data.channels.margin_db(*self.totals.squares[:, typical].sum(1))
        return range_text(low - margin, high + margin)

    def headline(self) -> str:
        """Say how accurate the layer is, claiming of a preview only what its sample can tell."""
        if not self.data.preview:
            return f"SQNR {self.sqnr_text} against float64. {self.health.sentence()}"
        ruined = "no sampled token is"
        if self.health.ruined_share:
            ruined = f"about {percent_text(self.health.ruined_share)} of tokens are"
        return (
            f"SQNR {self.sqnr_text} against float64, judged by a sample. The median token has "
            f"{self.median_text}, and {ruined} ruined (under {RUINED_DB} dB)."
        )

    @property
    def _margins_db(self) -> list[float]:
        axes = zip(
            (self.data.tokens, self.data.channels),
            self.totals.signal,
            self.totals.noise,
            strict=True,
        )
        return [sample.margin_db(signal, noise) for sample, signal, noise in axes]

    @cached_property
    def health(self) -> Health:
        return token_health(self.totals.signal[0], self.totals.noise[0], self.data.tokens.weight)

    @property
    def by_token(self) -> Lines:
        sqnr_db = line_sqnr_db(self.totals.signal[0], self.totals.noise[0])
        return Lines(self.data.tokens.index.numpy(), sqnr_db.numpy())

    @property
    def by_channel(self) -> Lines:
        sqnr_db = line_sqnr_db(self.totals.signal[1], self.totals.noise[1])
        return Lines(self.data.channels.index.numpy(), sqnr_db.numpy())


def check_output_size(m: int, n: int) -> None:
    """Refuse an output [m, n] that is past the studies' limit."""
    if m * n > MAX_OUTPUTS:
        raise LabError(
            f"The output has {m * n:,} values, over the limit of {MAX_OUTPUTS:,}. Pass "
            "fewer tokens."
        )


def operands(context: Context, settings: DataSettings) -> Operands:
    """Gather a study's layer, and sample it if it is large and a preview will do."""
    sizes = sizes_of(settings)
    if context.whole and "m" in sizes and "n" in sizes:
        check_output_size(sizes["m"], sizes["n"])
    x, weight, label = layer_tensors(_with_stand_in(context, settings), settings)
    (m, k), n = x.values.shape, len(weight.values)
    calibration, bias = _calibration(context, settings, k), _bias(context, settings, n)
    if bias is not None:
        label += ", with a bias"
    if calibration:
        label += f", calibrated on {calibration.label}"
    products = _WHOLE_PRODUCTS * (_CALIBRATED_FACTOR if calibration else 1)
    is_small = m * k * n <= products and n * k <= _WHOLE_WEIGHTS and m * n <= _WHOLE_OUTPUTS
    whole = context.whole or is_small
    if whole:
        check_output_size(m, n)
    # N keeps its remainder, so that a chip refuses the preview when it would refuse the whole.
    channels = min(max(_PREVIEW_WEIGHTS // k // 32, 1), 16) * 32 + n % 32

    def make() -> Operands:
        if whole:
            tokens, rows = (sample_rows(row_peaks(each.values), None) for each in (x, weight))
        else:
            tokens = sample_rows(_row_sizes(x.values, weight.values), _PREVIEW_TOKENS)
            rows = sample_rows(_row_sizes(weight.values, x.values, bias), channels)
        peaks = (_given_peak(context, settings, name, k) for name in ("weight_peak", "x_peak"))
        return Operands(x, weight, label, tokens, rows, calibration, bias, *peaks)

    return context.cached("operands", (x.key, weight.key, whole), make)


def _given_peak(context: Context, settings: DataSettings, name: str, k: int) -> Tensor | None:
    given = context.inputs.get(name)
    if given is None:
        return None
    return checked_peak(given.value[..., : sizes_of(settings).get("k")], k, name)


def _with_stand_in(context: Context, settings: DataSettings) -> Context:
    """Add normal values for x or the weight, if the user gave only the other."""
    missing = [name for name in TENSORS if name not in context.inputs]
    if len(missing) != 1:
        return context
    name = missing[0]
    uncut = settings.model_copy(update=dict.fromkeys(sizes_of(settings), 0))
    given = matrix(context, uncut, "weight" if name == "x" else "x").values
    depth = given.shape[1]
    if depth > _DEEPEST_STAND_IN:
        return context

    def make() -> Given:
        size = 1 if name == "x" else depth**-0.5  # as in a real layer
        values = synthetic("normal", (_STAND_IN_ROWS, depth), seed=TENSORS.index(name)) * size
        return Given(values.to(given.dtype), f"a stand-in {name} of normal values")

    return replace(context, inputs=context.inputs | {name: context.cached("stand-in", name, make)})


def _row_sizes(rows: Tensor, others: Tensor, bias: Tensor | None = None) -> Tensor:
    """Size up each of rows [R, K] by its peak, which sets its error, and by its outputs.

    The outputs, rows @ others.T, are only seen along a few random directions, which is cheap.
    """
    random, step = torch.Generator().manual_seed(0), max(1, PIECE // rows.shape[1])
    probes = torch.randn(len(others), _PROBES, generator=random, dtype=torch.float64)
    pieces = zip(others.split(step), probes.split(step), strict=True)
    directions = torch.zeros(rows.shape[1], _PROBES, dtype=torch.float64)
    for piece, probe in pieces:
        directions += piece.double().T @ probe
    outputs = map_pieces(lambda piece: piece.double() @ directions, rows)
    if bias is not None:
        outputs += bias[:, None] * probes.sum(0)
    energies = outputs.square().sum(1), row_peaks(rows).double().square()
    by_output, by_peak = (energy / (float(energy.sum()) or 1.0) for energy in energies)
    return (by_output + by_peak).sqrt()


def _calibration(context: Context, settings: DataSettings, depth: int) -> Matrix | None:
    if "calibration" not in context.inputs:
        return None
    rows = matrix(context, settings, "calibration")
    if rows.values.shape[1] != depth:
        raise LabError(
            f"calibration is {list(rows.values.shape)}, but must be [T, {depth}], like x. Pass "
            "other inputs of the same layer."
        )
    return rows


def _bias(context: Context, settings: DataSettings, channels: int) -> Tensor | None:
    if "bias" not in context.inputs:
        return None
    bias = matrix(context, settings, "bias").values.flatten()[: sizes_of(settings).get("n")]
    if len(bias) != channels:
        raise LabError(
            f"bias has {len(bias):,} values, but the weight has {channels:,} rows. Pass the "
            "layer's own bias."
        )
    return bias


def evaluate(
    context: Context, data: Operands, config: LayerConfig, backend: Backend, *, keep: Keep = False
) -> LayerAccuracy:
    """Quantize and run the layer, or raise ContractError if the chip refuses it.

    With `keep`, the totals hold its tensors too.
    """
    quantizer = config.definition.weight_quantizer
    if quantizer and quantizer.granularity == "block":  # sampled rows would form other blocks
        data = data.with_all_channels
    try:
        return _evaluate(context, data, config, backend, Totals(data, keep=keep))
    except ContractError as error:
        sampled, total = len(data.channels.index), data.channels.total
        if data.channels.is_whole or str(sampled) not in re.findall(r"\d+", str(error)):
            raise
        raise ContractError(
            f"{error} The preview's {sampled} channels stand for N = {total:,}."
        ) from None


def _evaluate(
    context: Context, data: Operands, config: LayerConfig, backend: Backend, totals: Totals
) -> LayerAccuracy:
    transform = fitted_transform(context, data, config.transforms)

    def cached(fold: int, slot: str, key: Hashable, make: Callable[[], Any]) -> Any:
        return context.cached((slot, fold), (data, key), make)

    for fold, (rows, gptq_rows) in enumerate(folds(data, config.method)):
        seen, cache = replace(data.observed, gptq_rows=gptq_rows), partial(cached, fold)
        loaded = quantize_layer(
            data.weight, seen, config, backend, bias=data.bias, transform=transform, cached=cache
        )
        _run_in_pieces(context, data, loaded, rows, totals, cache)
    stored = loaded.layer.weight
    kind = config.recipe, loaded.placement, config.group_size, stored.codes.shape
    unservable = context.cached("unservable", kind, lambda: loaded.unservable, keep=32)
    floors = _floors(data, loaded, config, cache)
    return LayerAccuracy(data, totals, stored.bits_per_value, unservable, floors)


def fitted_transform(context: Context, data: Operands, transforms: Transforms) -> FittedTransform:
    """Fit the transforms to the whole layer. The weight is transformed in float64."""
    return context.cached("transform", (data, transforms), lambda: _transform(data, transforms))


def _transform(data: Operands, transforms: Transforms) -> FittedTransform:
    if not transforms:
        return UNCHANGED
    fitted = fit_transforms(transforms, *data.peaks)
    return replace(fitted, weight=lambda rows: fitted.weight(rows.double()))


def _run_in_pieces(
    context: Context,
    data: Operands,
    loaded: LoadedLinear,
    tokens: slice,
    totals: Totals,
    cached: Cache,
) -> None:
    """Add the error budget of these tokens to the totals.

    Each slot of the cache holds one piece, so a small layer reuses all that a move left alone.
    """
    n, transform, stored = len(data.weight), loaded.transform, loaded.layer.weight
    all_rows, all_columns = output_pieces(data, tokens)

    def x_of(rows: slice) -> Tensor:
        return transform.activations(data.x[rows].double())

    def weights_of(columns: slice) -> tuple[Tensor, Tensor, Tensor | None]:
        weight = transform.weight(data.weight[columns].double())
        part = stored.rows(columns)
        values = part.values()
        return weight, values, weight_clipping(weight, part, values)

    def trace_of(piece: LoadedLinear, x: Tensor, columns: slice) -> Stages:
        if few_tokens:
            return {
                name: s if name == "x_seen" else s[:, columns] for name, s in few_tokens.items()
            }
        try:
            return _finite_trace(piece, x, is_piece=len(all_rows) * len(all_columns) > 1)
        except ContractError:
            whole(x)  # refuses in the same words, but with the layer's own N
            raise

    # For few tokens, the weight-only operator picks its kernel by N, so it is given all of N.
    whole, few_tokens = replace(loaded, transform=UNCHANGED), None
    if whole.layer.scheme.x_quantizer is None and tokens.stop - tokens.start < _PIECE_UNIT:
        few_tokens = _finite_trace(whole, x_of(tokens), is_piece=False)
    for columns in all_columns:
        if totals.focus and totals.focus.skips(tokens, columns):
            continue
        context.progress_of_whole(columns.start / n)
        piece = whole
        if len(all_columns) > 1:
            piece = run_anyway(whole.layer.channels(columns), whole.backend, whole.dtype)
        made = cached("weights", (stored, columns.start), partial(weights_of, columns))
        weight, values, clipped = made
        for rows in all_rows:
            if totals.focus and totals.focus.skips(rows, columns):
                continue
            x = cached("x", (transform, rows.start, rows.stop), partial(x_of, rows))
            if totals.focus:
                exact = x, weight, None if data.bias is None else data.bias[columns]
                trace = trace_of(piece, x, columns)
                totals.focus.take(rows, columns, exact, trace, values, stored.rows(columns))
                totals.sums_are_float = trace["accumulator"].is_floating_point()
                continue
            place = rows.start, rows.stop, columns.start
            reference = cached("reference", place, partial(data.reference, rows, columns))
            trace = unbiased = trace_of(piece, x, columns)
            if data.bias is not None:  # the budget is of the product alone
                bias = data.bias[columns]
                unbiased = trace | {name: trace[name].double() - bias for name in ("scaled", "y")}
            budget = error_budget(reference, x, weight, values, unbiased, clipped)
            totals.add(rows, columns, budget, trace["accumulator"])
            totals.keep(rows, columns, budget, trace, values, stored.rows(columns))


def output_pieces(data: Operands, tokens: slice) -> tuple[list[slice], list[slice]]:
    """Cut these tokens, and the output channels, into the runs that are worked on at a time."""
    n, k = data.weight.shape
    all_columns = _cut(slice(0, n), min(PIECE // k, _PIECE_OUTPUTS // _PIECE_UNIT))
    return _cut(tokens, min(PIECE // k, _PIECE_OUTPUTS // all_columns[0].stop)), all_columns


def _cut(span: slice, size: int) -> list[slice]:
    """Cut a span into runs of about `size`. The last takes in what is left over."""
    step = max(size // _PIECE_UNIT, 1) * _PIECE_UNIT
    starts = range(span.start, max(span.stop - _PIECE_UNIT, span.start) + 1, step)
    return [slice(start, stop) for start, stop in pairwise([*starts, span.stop])]


def _floors(
    data: Operands, loaded: LoadedLinear, config: LayerConfig, cached: Cache
) -> dict[str, str]:
    """Say which operands have a scale that float16 could not make as small as they need."""
    if loaded.dtype != torch.float16:
        return {}
    limits, needs = torch.finfo(torch.float16), []
    stored, transform = loaded.layer.weight, loaded.transform
    if loaded.layer.static is not None:
        stats = cached("stats", config.transforms, lambda: data.observed.stats_after(transform))
        span = stats.high.max() - stats.low.min() if config.asymmetric else 2 * stats.peak.max()
        needs.append(("activation rounding", "x", float(span) * config.clip / 254, limits.tiny))
    if stored.scale_bits == limits.bits:
        peaks = map_pieces(lambda piece: row_peaks(transform.weight(piece)), data.weight)
        needed = float(peaks.median()) / stored.format.max
        needs.append(("weight rounding", "the weight", needed, limits.tiny * limits.eps))
    # A step that is √2 too large doubles the noise, so the floor then causes most of it.
    return {
        term: f"{name} needs a scale of {needed:.1e}, but float16's floor for it is {floor:.1e}"
        for term, name, needed, floor in needs
        if 0 < needed < floor / math.sqrt(2)
    }


def folds(data: Operands, method: WeightMethod) -> list[tuple[slice, Tensor | None]]:
    """List runs of the computed tokens, each with any other tokens that GPTQ is to be fitted to.

    GPTQ fits the rows that it is given. So without calibration rows, each half of x is judged with
    a weight fitted to the other half, and the figures cover the same tokens as any other method's.
    """
    if needs_hessian(method) and data.x.shape[1] > DEEPEST_GPTQ:
        raise LabError(
            f"K is {data.x.shape[1]:,}, over the limit of {DEEPEST_GPTQ:,} for GPTQ in a study, as "
            "it factors a K × K matrix. Use method ssz or min-max, or pass fewer input channels."
        )
    if data.calibration or not needs_hessian(method):
        return [(slice(0, len(data.x)), None)]
    whole = data.whole_x.values
    if len(whole) < 2:
        raise LabError("GPTQ is judged on tokens that it has not seen, so x needs two or more.")
    half = len(whole) // 2
    cut = int((data.tokens.index < half).sum())
    halves = [(slice(0, cut), whole[half:]), (slice(cut, len(data.tokens.index)), whole[:half])]
    return [(rows, other) for rows, other in halves if rows.stop > rows.start]


def _finite_trace(loaded: LoadedLinear, x: Tensor, *, is_piece: bool) -> dict[str, Tensor]:
    narrow = x.to(loaded.dtype)
    trace = loaded.trace(narrow)
    for name, tensor in (("x", narrow), ("The output", trace["y"])):
        if not -torch.inf < float(tensor.amin()) <= float(tensor.amax()) < torch.inf:
            wider = " or choose dtype bfloat16" if loaded.dtype == torch.float16 else ""
            raise LabError(
                f"{name} overflows {dtype_name(loaded.dtype)} in {'at least ' if is_piece else ''}"
                f"{int((~tensor.isfinite()).sum()):,} place(s), as it would on the chip. Scale "
                f"the data down{wider}."
            )
    return trace


def describe_config(config: LayerConfig) -> str:
    """Give the dtype and the transforms in words, for a title."""
    assert config.dtype is not None
    return ", ".join([f"in {dtype_name(config.dtype)}", *transform_words(config.transforms)])


def gptq_cost(context: Context, settings: LayerSettings, fits: int) -> str | None:
    """Say what fitting so many weights costs, if GPTQ makes that too slow for a slider."""
    if not fits or not needs_hessian(settings.method):
        return None
    data = operands(context, settings)
    depth, fits = data.x.shape[1], fits * len(folds(data, settings.method))
    if depth <= QUICK_GPTQ:
        return None
    seconds = math.ceil(fits * _GPTQ_SECONDS_AT_8192 * (depth / 8192) ** 3)
    gigabytes = _GPTQ_BYTES_PER_SQUARE * depth**2 / 1e9
    return f"GPTQ at K = {depth:,} takes about {seconds:,} s of one core, and {gigabytes:.1f} GB."


def method_words(method: WeightMethod, data: Operands) -> str:
    """Say in a figure's footer what GPTQ was fitted to."""
    if not needs_hessian(method):
        return ""
    count, depth = data.seen.shape
    if data.calibration:
        words = f"; GPTQ is fitted to {count:,} calibration rows"
    else:
        count //= 2
        words = f"; each half of the tokens is judged with GPTQ fitted to the other {count:,}"
    return f"{words}, which is fewer than K, so it may overfit" if count < depth else words
