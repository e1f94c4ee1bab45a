"""Run a recipe on a layer and split its error by cause, reusing whatever a control left alone."""

import math
import re
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor

from labkit.ascend.backends.base import Backend
from labkit.ascend.formats.records import dtype_name
from labkit.errors import ContractError, LabError
from labkit.explorer.context import Context
from labkit.explorer.inputs import Given
from labkit.explorer.result import db_text, percent_text
from labkit.explorer.study import control
from labkit.files.samples import synthetic
from labkit.files.tensors import read_dtype
from labkit.metrics import decibels
from labkit.quant.budget import Budget, error_budget, weight_clipping
from labkit.quant.loaded_linear import LoadedLinear, run_anyway
from labkit.quant.prepare import checked_peak
from labkit.quant.recipes import Options, Recipe, default_dtype, own_dtype
from labkit.quant.scales import row_peaks
from labkit.quant.transform import Stats, Transform, channel_stats, smoothing_factors
from labkit.quant.weights import Weight, WeightMethod, hessian_of, needs_hessian
from labkit.studies.core.data import TENSORS, DataSettings, Matrix, layer_tensors, matrix
from labkit.studies.core.sampling import Sample, range_text, sample_rows
from labkit.studies.core.tokens import RUINED_DB, Health, Lines, line_sqnr_db, token_health

MAX_OUTPUTS = 2**26  # the budget holds a dozen float64 copies of the output
_WHOLE_PRODUCTS, _WHOLE_WEIGHTS, _WHOLE_OUTPUTS = 2**28, 2**21, 2**22
# A layer with calibration rows is usually a survey's, whose numbers a sample would only approach.
_CALIBRATED_FACTOR = 16
# More than 64 tokens, so that a preview keeps to the kernel that the whole would take.
_PREVIEW_TOKENS, _PREVIEW_WEIGHTS = 72, 2**18
_PROBES, _PROBED_VALUES = 32, 2**22  # random directions that size up the output; values at a time
_STAND_IN_ROWS, _DEEPEST_STAND_IN = 256, 2**17


class TransformSettings(DataSettings):
    smooth: float = control(
        0.0,
        "Smooth",
        "SmoothQuant's α; 0 turns it off",
        between=(0, 1),
        step=0.05,
        axis="Smoothing strength (α)",
    )
    rotate: bool = control(False, "Rotate", "A Hadamard rotation of x and the weight")


class LayerSettings(TransformSettings):
    dtype: Literal["auto", "float16", "bfloat16"] = control(
        "auto", "Dtype", "Of x and of the output; auto is the data's own 16-bit type, or bfloat16"
    )


def method_control(when: dict[str, list[str]] | None = None) -> Any:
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

    @property
    def seen(self) -> Tensor:
        """The rows that static scales and smoothing come from."""
        return (self.calibration or self.whole_x).values

    @property
    def preview(self) -> str:
        parts = {"tokens": self.tokens, "channels": self.channels}
        return ", ".join(
            f"{len(s.index)} of {s.total} {name}" for name, s in parts.items() if not s.is_whole
        )

    @cached_property
    def x(self) -> Tensor:
        return self.tokens.take(self.whole_x.values).double()

    @cached_property
    def weight(self) -> Tensor:
        return self.channels.take(self.whole_weight.values).double()

    @cached_property
    def bias(self) -> Tensor | None:
        return None if self.whole_bias is None else self.channels.take(self.whole_bias).float()

    @cached_property
    def reference(self) -> Tensor:
        return self.x @ self.weight.T

    @cached_property
    def output(self) -> Tensor:
        return self.reference if self.bias is None else self.reference + self.bias

    @cached_property
    def signal(self) -> tuple[Tensor, Tensor]:
        return self.energies(self.output)

    @cached_property
    def stats(self) -> tuple[Stats, Tensor]:
        if self.weight_peak is not None:
            return channel_stats(self.seen), self.weight_peak
        return channel_stats(self.seen), channel_stats(self.whole_weight.values).peak

    def dtype(self, setting: str, backend: Backend) -> torch.dtype:
        """Return the 16-bit type that the `dtype` setting stands for."""
        if setting != "auto":
            return read_dtype(setting)
        return default_dtype(own_dtype(self.whole_x.values, self.whole_weight.values), backend)

    @cached_property
    def counts(self) -> Tensor | None:
        """[M, N]: how many outputs each computed one stands for, unless all are computed."""
        return self.tokens.weight[:, None] * self.channels.weight if self.preview else None

    def energies(self, output: Tensor) -> tuple[Tensor, Tensor]:
        """The sum of squares of each token, and of each output channel."""
        squares = output.square()
        return squares @ self.channels.weight, self.tokens.weight @ squares

    def sqnr_db(self, error: Tensor) -> float:
        weighted = error if self.counts is None else error * self.counts
        noise = float(weighted.reshape(-1) @ error.reshape(-1))
        return decibels(self.tokens.sum(self.signal[0]), noise)


@dataclass(frozen=True, eq=False)
class Evaluation:
    data: Operands
    weight: Weight
    accumulator: Tensor  # [M, N]
    budget: Budget
    unservable: str  # why vllm-ascend could not serve the layer, if it could not
    floors: dict[str, str]  # for each term that a scale's floor made coarse, how

    @cached_property
    def sqnr_db(self) -> float:
        return self.data.sqnr_db(self.budget.error)

    @cached_property
    def shares(self) -> dict[str, float]:
        return self.budget.shares(self.data.counts)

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
        signal, noise = self.data.signal[0], self._noise[0]
        live = (signal > 0) | (noise > 0)
        if not self.data.preview or not live.any():
            return db_text(self.health.median_db)
        each_db = line_sqnr_db(signal, noise)
        low, high = self.data.tokens.median_range(each_db, live)
        # Each token is judged on the sampled channels, which adds their doubt.
        typical = (each_db >= low) & (each_db <= high) & live
        energies = (part[typical].square().sum(0) for part in (self.data.output, self.budget.error))
        margin = self.data.channels.margin_db(*energies)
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
            (self.data.tokens, self.data.channels), self.data.signal, self._noise, strict=True
        )
        return [sample.margin_db(signal, noise) for sample, signal, noise in axes]

    @cached_property
    def health(self) -> Health:
        return token_health(self.data.signal[0], self._noise[0], self.data.tokens.weight)

    @property
    def by_token(self) -> Lines:
        sqnr_db = line_sqnr_db(self.data.signal[0], self._noise[0])
        return Lines(self.data.tokens.index.numpy(), sqnr_db.numpy())

    @property
    def by_channel(self) -> Lines:
        sqnr_db = line_sqnr_db(self.data.signal[1], self._noise[1])
        return Lines(self.data.channels.index.numpy(), sqnr_db.numpy())

    @cached_property
    def _noise(self) -> tuple[Tensor, Tensor]:
        return self.data.energies(self.budget.error)


def check_output_size(m: int, n: int) -> None:
    if m * n > MAX_OUTPUTS:
        raise LabError(
            f"The output has {m * n:,} values, over the limit of {MAX_OUTPUTS:,}. Pass "
            "fewer tokens."
        )


def operands(context: Context, settings: DataSettings) -> Operands:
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
        peak = _weight_peak(context, k)
        return Operands(x, weight, label, tokens, rows, calibration, bias, peak)

    return context.cached("operands", (x.key, weight.key, whole), make)


def _weight_peak(context: Context, k: int) -> Tensor | None:
    given = context.inputs.get("weight_peak")
    return None if given is None else checked_peak(given.value, k)


def _with_stand_in(context: Context, settings: DataSettings) -> Context:
    """Add normal values for x or the weight, if the user gave only the other."""
    missing = [name for name in TENSORS if name not in context.inputs]
    if len(missing) != 1:
        return context
    name = missing[0]
    given = matrix(context, settings, "weight" if name == "x" else "x").values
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
    random, step = torch.Generator().manual_seed(0), max(1, _PROBED_VALUES // rows.shape[1])
    probes = torch.randn(len(others), _PROBES, generator=random, dtype=torch.float64)
    pieces = zip(others.split(step), probes.split(step), strict=True)
    directions = sum(piece.double().T @ probe for piece, probe in pieces)
    outputs = torch.cat([piece.double() @ directions for piece in rows.split(step)])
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
    bias = matrix(context, settings, "bias").values.flatten()
    if len(bias) != channels:
        raise LabError(
            f"bias has {len(bias):,} values, but the weight has {channels:,} rows. Pass the "
            "layer's own bias."
        )
    return bias


def evaluate(
    context: Context,
    data: Operands,
    settings: LayerSettings,
    recipe: Recipe,
    backend: Backend,
    options: Options,
) -> Evaluation:
    """Quantize and run the layer, or raise ContractError if the chip refuses it."""
    try:
        return _evaluate(context, data, settings, recipe, backend, options)
    except ContractError as error:
        sampled, total = len(data.channels.index), data.channels.total
        if data.channels.is_whole or str(sampled) not in re.findall(r"\d+", str(error)):
            raise
        raise ContractError(
            f"{error} The preview's {sampled} channels stand for N = {total:,}."
        ) from None


def _evaluate(
    context: Context,
    data: Operands,
    settings: LayerSettings,
    recipe: Recipe,
    backend: Backend,
    options: Options,
) -> Evaluation:
    key = data, settings.smooth, settings.rotate
    transform, x, weight = context.cached("transformed", key, lambda: _transform(data, settings))
    stats = None
    if recipe.scheme.is_static:
        stats = context.cached("stats", key, lambda: _stats(data, transform))

    def store(calibration: Tensor | None) -> tuple[Weight, Tensor, Tensor | None]:
        hessian = None if calibration is None else hessian_of(transform.activations(calibration))
        stored = recipe.quantize(weight.float(), backend, options, hessian)
        values = stored.values()
        return stored, values, weight_clipping(weight, stored, values)

    weight_key = *key, recipe, backend.label, options.dtype, options.group_size, options.method
    accumulators, budgets = [], []
    for fold, (rows, calibration) in enumerate(_folds(data, options.method)):
        made = context.cached(("weight", fold), weight_key, partial(store, calibration))
        stored, values, clipped = made
        context.progress_of_whole(0.3 + 0.3 * fold)
        loaded = run_anyway(recipe.layer(stored, data.bias, stats, options), backend, options.dtype)
        trace = _finite_trace(loaded, x[rows])
        if data.bias is not None:  # the budget is of the product alone
            trace |= {name: trace[name].double() - data.bias for name in ("scaled", "y")}
        accumulators.append(trace["accumulator"])
        budgets.append(error_budget(data.reference[rows], x[rows], weight, values, trace, clipped))
    kind = recipe, loaded.placement, options.group_size, stored.codes.shape
    unservable = context.cached("unservable", kind, lambda: loaded.unservable, keep=32)
    accumulator, budget = torch.cat(accumulators), Budget.joined(budgets)
    floors = _floors(stats, weight, stored, options)
    return Evaluation(data, stored, accumulator, budget, unservable, floors)


def _floors(
    stats: Stats | None, weight: Tensor, stored: Weight, options: Options
) -> dict[str, str]:
    """Say which operands have a scale that float16 could not make as small as they need."""
    if options.dtype != torch.float16:
        return {}
    limits, needs = torch.finfo(torch.float16), []
    if stats is not None:
        span = stats.high.max() - stats.low.min() if options.asymmetric else 2 * stats.peak.max()
        needs.append(("activation rounding", "x", float(span) * options.clip / 254, limits.tiny))
    if stored.scale_bits == limits.bits:
        needed = float(row_peaks(weight).median()) / stored.format.max
        needs.append(("weight rounding", "the weight", needed, limits.tiny * limits.eps))
    # A step that is √2 too large doubles the noise, so the floor then causes most of it.
    return {
        term: f"{name} needs a scale of {needed:.1e}, but float16's floor for it is {floor:.1e}"
        for term, name, needed, floor in needs
        if 0 < needed < floor / math.sqrt(2)
    }


def _folds(data: Operands, method: WeightMethod) -> list[tuple[slice, Tensor | None]]:
    """Runs of the computed tokens, each with the tokens that its weight is calibrated on.

    GPTQ fits the rows that it is given. So without calibration rows, each half of x is judged with
    a weight fitted to the other half, and the figures cover the same tokens as any other method's.
    """
    if not needs_hessian(method):
        return [(slice(None), None)]
    if data.calibration:
        return [(slice(None), data.seen)]
    whole = data.whole_x.values
    if len(whole) < 2:
        raise LabError("GPTQ is judged on tokens that it has not seen, so x needs two or more.")
    half = len(whole) // 2
    cut = int((data.tokens.index < half).sum())
    folds = [(slice(0, cut), whole[half:]), (slice(cut, len(data.tokens.index)), whole[:half])]
    return [(rows, other) for rows, other in folds if rows.stop > rows.start]


def _finite_trace(loaded: LoadedLinear, x: Tensor) -> dict[str, Tensor]:
    narrow = x.to(loaded.dtype)
    trace = loaded.trace(narrow)
    for name, tensor in (("x", narrow), ("The output", trace["y"])):
        if not -torch.inf < float(tensor.amin()) <= float(tensor.amax()) < torch.inf:
            wider = " or choose dtype bfloat16" if loaded.dtype == torch.float16 else ""
            raise LabError(
                f"{name} overflows {dtype_name(loaded.dtype)} in "
                f"{int((~tensor.isfinite()).sum()):,} place(s), as it would on the chip. Scale "
                f"the data down{wider}."
            )
    return trace


def _transform(data: Operands, settings: LayerSettings) -> tuple[Transform, Tensor, Tensor]:
    factors = None
    if settings.smooth:
        factors = smoothing_factors(data.stats[0].peak, data.stats[1], settings.smooth)
    transform = Transform(factors, settings.rotate)
    return transform, transform.activations(data.x), transform.weight(data.weight)


def _stats(data: Operands, transform: Transform) -> Stats:
    if transform.rotate:
        return channel_stats(transform.activations(data.seen))
    return transform.smoothed(data.stats[0])


def transform_words(smooth: float, rotate: bool) -> list[str]:
    words = [f"smoothed at α = {smooth:g}"] if smooth else []
    return [*words, "rotated"] if rotate else words


def describe_transform(settings: LayerSettings, dtype: torch.dtype) -> str:
    words = transform_words(settings.smooth, settings.rotate)
    return ", ".join([f"in {dtype_name(dtype)}", *words])


def method_words(method: WeightMethod, data: Operands) -> str:
    """What a figure's footer says about the calibration."""
    if not needs_hessian(method):
        return ""
    count, depth = data.seen.shape
    if data.calibration:
        words = f"; GPTQ is fitted to {count:,} calibration rows"
    else:
        count //= 2
        words = f"; each half of the tokens is judged with GPTQ fitted to the other {count:,}"
    return f"{words}, which is fewer than K, so it may overfit" if count < depth else words
