"""Run a recipe on a layer and split its error by cause, reusing whatever a control left alone."""

import math
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor

from labkit.backends.base import Backend
from labkit.errors import LabError
from labkit.explorer.context import Context
from labkit.explorer.study import control
from labkit.formats.records import dtype_name
from labkit.linear.budget import Budget, error_budget
from labkit.linear.recipes import Options, Recipe
from labkit.linear.serving import LoadedLinear, run_anyway
from labkit.metrics import decibels
from labkit.quant.scales import row_peaks
from labkit.quant.transform import Stats, Transform, channel_stats, smoothing_factors
from labkit.quant.weights import Weight, WeightMethod, hessian_of, needs_hessian
from labkit.studies.core.data import DataSettings, Matrix, layer_tensors, matrix
from labkit.studies.core.outliers import outliers
from labkit.studies.core.sampling import Sample, sample_rows
from labkit.studies.core.tokens import Health, Lines, line_sqnr_db, token_health

MAX_OUTPUTS = 2**26  # the budget holds a dozen float64 copies of the output
_WHOLE_PRODUCTS, _WHOLE_WEIGHTS = 2**28, 2**21
# A layer with calibration rows is usually a survey's, whose numbers a sample would only approach.
_CALIBRATED_FACTOR = 16
# More than 64 tokens, so that a preview keeps to the kernel that the whole would take.
_PREVIEW_TOKENS, _PREVIEW_WEIGHTS = 72, 2**18


class TransformSettings(DataSettings):
    smooth: float = control(
        0.0, "Smooth", "SmoothQuant's α; 0 turns it off", between=(0, 1), step=0.05
    )
    rotate: bool = control(False, "Rotate", "A Hadamard rotation of x and the weight")


class LayerSettings(TransformSettings):
    dtype: Literal["float16", "bfloat16"] = control("float16", "Dtype", "Of x and of the output")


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
    def signal(self) -> tuple[Tensor, Tensor]:
        return self.energies(self.reference if self.bias is None else self.reference + self.bias)

    @cached_property
    def stats(self) -> tuple[Stats, Tensor]:
        return channel_stats(self.seen), channel_stats(self.whole_weight.values).peak

    @cached_property
    def has_outlier_channels(self) -> bool:
        return bool(len(outliers(self.stats[0].peak.numpy())))

    @cached_property
    def has_outlier_tokens(self) -> bool:
        return bool(len(outliers(row_peaks(self.whole_x.values).numpy())))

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

    @cached_property
    def sqnr_db(self) -> float:
        return self.data.sqnr_db(self.budget.error)

    @cached_property
    def shares(self) -> dict[str, float]:
        return self.budget.shares(self.data.counts)

    @property
    def largest_cause(self) -> str:
        return "none" if self.sqnr_db == math.inf else max(self.shares, key=self.shares.__getitem__)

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
    x, weight, label = layer_tensors(context, settings)
    (m, k), n = x.values.shape, len(weight.values)
    calibration, bias = _calibration(context, settings, k), _bias(context, settings, n)
    if bias is not None:
        label += ", with a bias"
    if calibration:
        label += f", calibrated on {calibration.label}"
    products = _WHOLE_PRODUCTS * (_CALIBRATED_FACTOR if calibration else 1)
    whole = context.whole or (m * k * n <= products and n * k <= _WHOLE_WEIGHTS)
    if whole:
        check_output_size(m, n)
    # N keeps its remainder, so that a chip refuses the preview when it would refuse the whole.
    channels = min(max(_PREVIEW_WEIGHTS // k // 32, 1), 16) * 32 + n % 32

    def make() -> Operands:
        tokens = sample_rows(row_peaks(x.values), None if whole else _PREVIEW_TOKENS)
        rows = sample_rows(row_peaks(weight.values), None if whole else channels)
        return Operands(x, weight, label, tokens, rows, calibration, bias)

    return context.cached("operands", (x.key, weight.key, whole), make)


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
    key = data, settings.smooth, settings.rotate
    transform, x, weight = context.cached("transformed", key, lambda: _transform(data, settings))
    stats = None
    if recipe.scheme.is_static:
        stats = context.cached("stats", key, lambda: _stats(data, transform))

    def store(calibration: Tensor | None) -> tuple[Weight, Tensor]:
        hessian = None if calibration is None else hessian_of(transform.activations(calibration))
        stored = recipe.quantize(weight.float(), backend, options, hessian)
        return stored, stored.values()

    weight_key = *key, recipe, backend.label, options.dtype, options.group_size, options.method
    accumulators, budgets = [], []
    for fold, (rows, calibration) in enumerate(_folds(data, options.method)):
        stored, values = context.cached(("weight", fold), weight_key, partial(store, calibration))
        context.progress_of_whole(0.3 + 0.3 * fold)
        loaded = run_anyway(recipe.layer(stored, data.bias, stats, options), backend, options.dtype)
        trace = _finite_trace(loaded, x[rows])
        if data.bias is not None:  # the budget is of the product alone
            trace |= {name: trace[name].double() - data.bias for name in ("scaled", "y")}
        accumulators.append(trace["accumulator"])
        budgets.append(error_budget(data.reference[rows], x[rows], weight, values, trace))
    kind = recipe, loaded.placement, options.group_size, stored.codes.shape
    unservable = context.cached("unservable", kind, lambda: loaded.unservable, keep=32)
    return Evaluation(data, stored, torch.cat(accumulators), Budget.joined(budgets), unservable)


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
            raise LabError(
                f"{name} overflows {dtype_name(loaded.dtype)} in "
                f"{int((~tensor.isfinite()).sum()):,} place(s), as it would on the chip. Choose "
                "dtype bfloat16, or scale the data down."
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


def describe_transform(settings: LayerSettings) -> str:
    return ", ".join([f"in {settings.dtype}", *transform_words(settings.smooth, settings.rotate)])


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
