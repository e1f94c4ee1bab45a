"""What does quantizing attention's queries, keys, probabilities and values do to its output?"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from labkit.errors import LabError
from labkit.explorer.context import Context
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, decades
from labkit.explorer.drawing.spots import Spots
from labkit.explorer.drawing.style import BLUE, ORANGE
from labkit.explorer.result import Table, db_text, measure
from labkit.explorer.study import (
    IncompleteError,
    Preset,
    QuantizerSetting,
    Study,
    StudySettings,
    control,
    quantizer_control,
)
from labkit.files.samples import HEAD, HEAD_LAYER, bundled_head, synthetic
from labkit.files.tensors import describe, finite_rows
from labkit.metrics import decibels
from labkit.quant.attention import OPERANDS, Head, quantized_heads
from labkit.quant.quantizer import Quantizer
from labkit.studies.core.budget import Terms, draw_budget
from labkit.studies.core.maps import PeakMap, peak_map
from labkit.studies.core.tokens import (
    Accuracy,
    Lines,
    draw_lines,
    index_scale,
    line_sqnr_db,
    token_health,
)

INPUTS = ("query", "key", "value")
RECIPES = {
    "int8": dict.fromkeys(OPERANDS, Quantizer("int", granularity="token")),
    "int8-kv": dict.fromkeys(("key", "value"), Quantizer("int", granularity="channel")),
    "fp8": dict.fromkeys(OPERANDS, Quantizer("e4m3", granularity="tensor")),
}
MAX_HEADS = 1024
# Of the values in attention's largest matrix, which is mostly the scores [queries, keys].
MAX_PER_HEAD, MAX_IN_ALL = 2**24, 2**27
_SLIDER_VALUES = 2**22  # past this many in all, a run waits for the Run button
_SYNTHETIC = {"data": ["normal", "outlier-keys"]}
_CUSTOM = {"recipe": ["custom"]}
_ORIGIN = (
    "modelled in plain arithmetic, not by a chip's operator: sums, softmax and output are float64, "
    "with no tiles and no cast"
)


class Settings(StudySettings):
    data: Literal["real-head", "normal", "outlier-keys"] = control(
        "real-head", "Data", "A real head, normal values, or those with four large key channels",
        with_inputs=[0], role="data",
    )  # fmt: skip
    tokens: int = control(
        256, "Tokens", "The length of the sequence",
        between=(2, 4096), log=True, when=_SYNTHETIC, with_inputs=[0],
        role="data", axis="Length (tokens)",
    )  # fmt: skip
    seed: int = control(
        0, "Seed", "Of the random values",
        between=(0, 999), when=_SYNTHETIC, with_inputs=[0], role="data", axis="Seed (number)",
    )  # fmt: skip
    causal: bool = control(
        True, "Causal", "Each token sees only itself and the tokens before it", role="data"
    )
    recipe: Literal["int8", "int8-kv", "fp8", "custom"] = control(
        "int8", "Recipe",
        "int8 scales all four operands per token, int8-kv only keys and values per channel, "
        "and fp8 all four per head",
    )  # fmt: skip
    query_quantizer: QuantizerSetting = quantizer_control(
        "Query", "How each head's queries [T, D] are quantized", when=_CUSTOM
    )
    key_quantizer: QuantizerSetting = quantizer_control(
        "Key", "How each head's keys [T, D] are quantized", when=_CUSTOM
    )
    probability_quantizer: QuantizerSetting = quantizer_control(
        "Probability", "How each head's softmax [queries, keys] is quantized", when=_CUSTOM
    )
    value_quantizer: QuantizerSetting = quantizer_control(
        "Value", "How each head's values [T, D] are quantized", when=_CUSTOM
    )

    @property
    def quantizers(self) -> dict[str, Any]:
        """The quantizer of each operand that has one."""
        if self.recipe != "custom":
            return RECIPES[self.recipe]
        chosen = {operand: getattr(self, f"{operand}_quantizer") for operand in OPERANDS}
        return {operand: found for operand, found in chosen.items() if found is not None}

    def completed(self, before: "Settings", changes: Mapping[str, Any]) -> "Settings":
        """Let a quantizer make the recipe custom, and custom alone start from the last recipe."""
        names = [f"{operand}_quantizer" for operand in OPERANDS]
        given = [changes[name] for name in names if name in changes]
        if any(way is not None for way in given) or (given and "recipe" not in changes):
            return self.model_copy(update={"recipe": "custom"})
        if given or self.recipe == before.recipe:
            return self
        start = before.quantizers if self.recipe == "custom" else {}
        return self.model_copy(update=dict(zip(names, map(start.get, OPERANDS), strict=True)))


@dataclass(frozen=True, eq=False)
class Positions(Lines):
    alone: dict[str, np.ndarray]  # each term's SQNR, were it the only error


@dataclass(frozen=True, eq=False)
class KeyChannels(Table):
    index: np.ndarray
    peak: np.ndarray  # the largest magnitude, in any token and head
    largest_error: np.ndarray


@dataclass(frozen=True, eq=False, kw_only=True)
class Attention(Accuracy):
    largest_cause: str = measure("Largest cause")
    shares: dict[str, float]
    budget: Terms
    tokens: Positions
    heads: Lines
    key_channels: KeyChannels
    probabilities: PeakMap


@dataclass(frozen=True, eq=False)
class _Data:
    query: Tensor  # each [heads, T, D]
    key: Tensor
    value: Tensor
    label: str

    def heads(self, settings: Settings) -> Iterator[Head]:
        return quantized_heads(
            self.query, self.key, self.value, settings.quantizers, causal=settings.causal
        )


def _data(context: Context, settings: Settings) -> _Data:
    """Return the user's tensors if there are any, or else the bundled or a synthetic head."""
    if context.inputs:
        data = context.cached("data", None, partial(_given_data, context))
        queries, keys = data.query.shape[1], data.key.shape[1]
        if settings.causal and queries > keys:
            raise LabError(
                f"There are {queries:,} queries and only {keys:,} keys, but causal attention has a "
                "key for each query. Pass every key, or causal=False."
            )
        return data
    if settings.data == "real-head":
        label = f"SmolLM2-135M {HEAD_LAYER.removeprefix('model.')}, head {HEAD}"
        query, key, value = bundled_head()
    else:
        label = f"synthetic {settings.data} head, seed {settings.seed}"
        kinds = "normal", "outliers" if settings.data == "outlier-keys" else "normal", "normal"
        query, key, value = (
            synthetic(kind, (settings.tokens, 64), settings.seed + 1000 * at, outlier_size=10)
            for at, kind in enumerate(kinds)
        )
    return _Data(query[None], key[None], value[None], f"{label} ({describe(query)})")


def _given_data(context: Context) -> _Data:
    if missing := [name for name in INPUTS if name not in context.inputs]:
        raise IncompleteError(
            f"This study needs {' and '.join(missing)} too: query, key and value are each "
            "[heads, T, D] or [T, D]."
        )
    given = [context.inputs[name] for name in INPUTS]
    shapes = [_as_heads(name, each.value.shape) for name, each in zip(INPUTS, given, strict=True)]
    _check_shapes(*shapes)
    query, key, value = (
        finite_rows(each.value, name).reshape(shape)
        for name, each, shape in zip(INPUTS, given, shapes, strict=True)
    )
    label = ", ".join(f"{each.label} ({describe(each.value)})" for each in given)
    return _Data(query, key, value, label)


def _as_heads(name: str, shape: torch.Size) -> list[int]:
    if len(shape) < 2 or 0 in shape or shape[:-3].numel() > 1:
        fix = f" Pick one sequence of the batch, as in {name}[0]." if len(shape) > 3 else ""
        raise LabError(
            f"{name} is {list(shape)}, but must be [heads, T, D] or [T, D], and not empty.{fix}"
        )
    return [1, *shape][-3:]


def _check_shapes(query: list[int], key: list[int], value: list[int]) -> None:
    (heads, _, depth), (key_heads, _, key_depth) = query, key
    shapes = f"As [heads, T, D], query is {query}, key is {key} and value is {value}"
    if depth != key_depth:
        raise LabError(f"{shapes}, but query and key must have the same D.")
    if key[:2] != value[:2]:
        raise LabError(f"{shapes}, but key and value must have the same heads and T.")
    if heads % key_heads:
        raise LabError(
            f"{shapes}, but the query's heads must be a multiple of the key's. If yours are "
            "[T, heads, D], pass each with .transpose(0, 1)."
        )
    largest = _largest_matrix(query, value)
    if heads > MAX_HEADS or largest > MAX_PER_HEAD or heads * largest > MAX_IN_ALL:
        raise LabError(
            f"{shapes}, which needs a matrix of {largest:,} values for each head. The limits are "
            f"{MAX_PER_HEAD:,} for a head, {MAX_IN_ALL:,} in all, and {MAX_HEADS:,} heads. "
            "Pass fewer heads, or only the last queries, as in query[..., -512:, :]."
        )


def _largest_matrix(query: Any, value: Any) -> int:
    """Count the values of one head's scores, or of an operand or the output if that is larger."""
    (_, queries, depth), (_, keys, width) = query, value
    return max(queries * keys, max(queries, keys) * max(depth, width))


def cost(context: Context, settings: Settings) -> str | None:
    """Say what a run costs, if it is too slow for a slider."""
    data = _data(context, settings)
    values = len(data.query) * _largest_matrix(data.query.shape, data.value.shape)
    if values <= _SLIDER_VALUES:
        return None
    return f"This attention works on {values / 1e6:,.0f} million values, which takes seconds."


def run(context: Context, settings: Settings) -> Attention:
    """Run attention head by head, and split its error by cause and by position."""
    data = _data(context, settings)
    count, queries, depth = data.query.shape
    energies = []  # for each head: of the output, the error and each term, by query
    projections = torch.zeros(len(OPERANDS), dtype=torch.float64)
    key_error, moved = torch.zeros(depth), torch.zeros(queries, data.key.shape[1])
    for done, head in enumerate(data.heads(settings), 1):
        found = head.budget
        parts = torch.stack([found.reference, found.error, *found.terms.values()])
        energies.append(parts.square().sum(2))
        projections += (parts[2:] * found.error).sum((1, 2))
        key_error = key_error.maximum(head.change("key").amax(0))
        moved = moved.maximum(head.change("probability"))
        context.progress_of_whole(done / count)

    by_head, by_query = torch.stack(energies).sum(2), torch.stack(energies).sum(0)
    signal, noise, *alone = by_query
    total_signal, total_noise = float(signal.sum()), float(noise.sum())
    shares = dict(zip(OPERANDS, (projections / (total_noise or 1)).tolist(), strict=True))
    cause = max(shares, key=shares.__getitem__) if total_noise else "none"
    sqnr_db, health = decibels(total_signal, total_noise), token_health(signal, noise)
    heads = Lines(np.arange(count), line_sqnr_db(by_head[:, 0], by_head[:, 1]).numpy())
    summary = "The output is exact."
    if total_noise:
        summary = (
            f"The output's SQNR is {db_text(sqnr_db)}. {health.sentence()} The largest cause is "
            f"the {cause} quantizer, with {shares[cause]:.0%} of the error."
        )
    if total_noise and count > 1:
        worst = heads.sqnr_db.argmin()
        summary += f" Head {worst} is the worst, with {db_text(heads.sqnr_db[worst])}."
    mask = "causal" if settings.causal else "unmasked"
    return Attention(
        title=f"Error of {settings.recipe} attention, {mask}",
        summary=summary,
        origin=_ORIGIN,
        data=data.label,
        make_tensors=partial(_tensors, data, settings),
        sqnr_db=sqnr_db,
        median_token_sqnr_db=health.median_db,
        ruined_share=health.ruined_share,
        largest_cause=cause,
        shares={f"{operand}_share": share for operand, share in shares.items()},
        budget=Terms(
            term=list(shares),
            share=list(shares.values()),
            sqnr_db=[decibels(total_signal, float(term.sum())) for term in alone],
        ),
        tokens=Positions(
            index=np.arange(queries),
            sqnr_db=line_sqnr_db(signal, noise).numpy(),
            alone={
                f"{operand}_sqnr_db": line_sqnr_db(signal, term).numpy()
                for operand, term in zip(OPERANDS, alone, strict=True)
            },
        ),
        heads=heads,
        key_channels=KeyChannels(
            np.arange(depth), data.key.abs().amax((0, 1)).float().numpy(), key_error.numpy()
        ),
        probabilities=peak_map(moved, "largest_error"),
    )


def _tensors(data: _Data, settings: Settings) -> dict[str, Tensor]:
    """Run attention again, and keep its tensors. Each has the heads as its first axis."""
    kept, group = defaultdict(list), len(data.query) // len(data.key)
    for index, head in enumerate(data.heads(settings)):
        found = {"exact": head.budget.reference, "output": head.output, "error": head.budget.error}
        found |= {f"{operand}_error": term for operand, term in head.budget.terms.items()}
        for operand, quantizer in settings.quantizers.items():
            if operand in ("key", "value") and index % group:  # shared with the head before
                continue
            found[f"{operand}_quantized"] = head.quantized[operand].float()
            if isinstance(quantizer, Quantizer):
                encoded = quantizer.encode(head.given[operand].float())
                found |= {f"{operand}_codes": encoded.codes, f"{operand}_scale": encoded.scale}
                if encoded.zero_point is not None:
                    found[f"{operand}_zero_point"] = encoded.zero_point
        for name, tensor in found.items():
            kept[name].append(tensor)
    return {name: torch.stack(kept.pop(name)) for name in list(kept)}


def budget(result: Attention, axes: Axes) -> Frame:
    return draw_budget(axes, result.budget)


def by_token(result: Attention, axes: Axes) -> Frame:
    return draw_lines(axes, result.tokens, len(result.tokens.index), "query token")


def key_channels(result: Attention, axes: Axes) -> Frame:
    table = result.key_channels
    limits = decades([table.peak, table.largest_error])
    spots = Spots(
        {"Key channel": table.index, "Peak": table.peak, "Largest error": table.largest_error}
    )
    marks.dots(axes, table.index, table.peak, BLUE, label="peak", spots=spots)
    if table.largest_error.any():
        look = {"marker": "s", "label": "largest error", "spots": spots}
        marks.dots(axes, table.index, table.largest_error, ORANGE, **look)
    across = index_scale("key channel", len(table.index))
    return Frame("Keys by channel", across, Scale("Magnitude", limits, log=True))


def probabilities(result: Attention, axes: Axes) -> Frame:
    errors = result.probabilities
    cells = np.where(errors.peaks > 0, errors.peaks, np.nan)
    across, down = errors.draw(axes, cells, "Query token")
    limits = 1e-4, 1.0
    if errors.peaks.any():
        limits = decades(errors.peaks, 4)
    else:
        marks.corner_note(axes, ["They are exact."])
    colour = Scale("Largest error", limits, log=True)
    return Frame("Error of the probabilities", replace(across, label="Key token"), down, colour)


def _keys_per(granularity: Any) -> dict[str, Any]:
    return {"recipe": "custom", "key_quantizer": Quantizer("int", granularity=granularity)}


def _probabilities_in(format: Any) -> dict[str, Any]:
    return {"recipe": "custom", "probability_quantizer": Quantizer(format)}


PRESETS = [
    Preset(
        "Keys per channel",
        "One large key channel sets most tokens' scales, so int8 per channel gains 8 dB.",
        _keys_per("channel"),
        against=_keys_per("token"),
    ),
    Preset(
        "FP8 attention",
        "E4M3 loses 8 dB to int8 here. Queries and keys cause over 90% of its error.",
        {"recipe": "fp8"},
        against={"recipe": "int8"},
    ),
    Preset(
        "Small probabilities",
        "Over 1,024 tokens, int8 rounds most probabilities to zero, and E4M3 gains 3 dB.",
        _probabilities_in("e4m3") | {"data": "outlier-keys", "tokens": 1024},
        against=_probabilities_in("int"),
    ),
]
PANELS = [[budget, by_token], [key_channels, probabilities]]
STUDY = Study("attention", Settings, run, PANELS, INPUTS, presets=PRESETS, cost=cost)
