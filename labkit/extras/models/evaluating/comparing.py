"""Compare a block of an export with the float model's, free of smoothing's factors.

Smoothing multiplies a norm, or the rows of a layer, by factors, and divides the columns that read
them by the same. So the factors are read from the first, and the second must then fit. It may
also shift a norm's output, which the biases of its readers must then undo. Stored tensors are
compared, not outputs, so neither earlier damage nor coarse activations raise a suspect.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from labkit.extras.checkpoints.matrices import (
    Stored,
    common_factor,
    explains,
    is_near_one,
    relative_error,
    times,
)
from labkit.extras.checkpoints.wiring import norm_before, reader_of, source_rows
from labkit.extras.models.evaluating import faults
from labkit.extras.models.evaluating.export import Block
from labkit.extras.models.evaluating.faults import Fault
from labkit.extras.models.evaluating.ranges import Ranges
from labkit.extras.models.layers import weight_of
from labkit.extras.models.running.model import Model

_ONE = torch.ones(1, dtype=torch.float32, device="cpu")
_SEARCHES = 16  # faults in a model past which the search for swapped layers is too slow


@dataclass(frozen=True, eq=False)
class Comparison:
    """Of a stage that both models have loaded. `run` adds to `found`."""

    exact: Model
    export: Model
    stage: str
    block: Block
    ranges: Ranges
    found: dict[str, Fault]
    _row_factors: dict[str, Tensor] = field(default_factory=dict)  # of sound, smoothed layers
    _shifts: dict[str, Tensor] = field(default_factory=dict)  # added to a layer's scaled input

    def run(self) -> None:
        readers = {reader_of(name, self._matrices) for name in self._matrices}
        fed: dict[str, list[str]] = defaultdict(list)
        for name in self._matrices:
            if name not in readers:
                fed[norm_before(name, self._modules)].append(name)
        for norm, names in fed.items():
            gains = self._gains(norm)
            if norm:
                self._shifts.update(dict.fromkeys(names, self._shift(norm, gains)))
            for name in names:
                self._compare(name, gains)
            if norm:
                self._blame_norm(norm, names, gains)
        self._compare_others({*self._matrices, *fed})
        self._compare_cache()

    def _compare(self, name: str, gains: Tensor) -> None:
        """`gains` are the factors on the layer's input."""
        stored = self._stored(name)
        expected = self._expected(name, stored, gains)
        if reader := reader_of(name, self._matrices):
            self._compare_pair(name, reader, stored, expected, gains)
        else:
            self._note(name, self._weight_fault(name, stored, expected, gains))
            self._compare_rest(name, gains, _ONE)

    def _compare_pair(
        self, name: str, reader: str, stored: Stored, expected: Tensor, gains: Tensor
    ) -> None:
        """Such as v_proj and o_proj, whose scales are known only as a product."""
        heads = getattr(self.exact.module.config, "num_attention_heads", 1)
        sources = source_rows(name, len(expected), self._float(reader).shape[1], heads)
        found, second = stored.row_factors(expected), self._stored(reader)
        # The other rows of a fused layer feed no reader, so smoothing leaves them alone.
        rows = torch.ones_like(found).scatter(0, sources, found[sources])
        if not (rows.any() and stored.fits(expected * rows[:, None])):
            if found.any() and stored.fits(expected * found[:, None]):
                others = torch.ones_like(found, dtype=torch.bool).index_fill(0, sources, False)
                factor = common_factor(found[others]) or 1.0
                self._note(name, self._scale_fault(name, found.where(others, factor), gains))
            else:
                smoothed = expected * rows[:, None] if stored.has_signs_of(expected) else expected
                self._note(name, self._misfit(name, stored, smoothed))
            if not second.has_signs_of(self._float(reader)):
                self._note(reader, self._misfit(reader, second, self._float(reader)))
            return
        passed = rows[sources]
        wanted = self._expected(reader, second, passed)
        if second.fits(wanted):
            self._row_factors[name] = rows
            self._compare_rest(name, gains, rows)
            self._compare_rest(reader, passed, _ONE)
        elif second.fits(wanted * (factors := second.row_factors(wanted))[:, None]):
            blamed, doubt = reader, ""
            if len(sources.unique()) == len(rows):  # or else the other rows vouch for the scale
                blamed, doubt = self._whose_scale(name, reader, rows, factors)
            fault = self._scale_fault(blamed, factors, gains if blamed == name else passed)
            self._note(blamed, replace(fault, message=fault.message + doubt))
        elif second.fits(wanted * (factors := second.column_factors(wanted))) and factors.all():
            of_rows = rows.scatter(0, sources, factors)
            self._note(name, self._scale_fault(name, of_rows, gains))
        else:
            self._note(reader, self._misfit(reader, second, wanted))

    def _whose_scale(
        self, name: str, reader: str, rows: Tensor, factors: Tensor
    ) -> tuple[str, str]:
        """The layer to blame, so that what smoothing did looks usual; and any doubt."""
        factor = common_factor(factors)
        if not factor or is_near_one(factor):
            return reader, ""
        is_smoothed = common_factor(rows) is None
        ours = float(rows.median()) / (self._usual_factor(reader) if is_smoothed else 1.0)
        blamed, other = (name, reader) if explains(factor, ours) else (reader, name)
        doubt = f" Smoothing ties it to {other.rpartition('.')[2]}, so the fault may lie there."
        return blamed, doubt if is_smoothed else ""

    def _usual_factor(self, reader: str) -> float:
        """What smoothing at strength 0.5 would put on the rows before this layer."""
        if reader not in self.ranges.bounds:
            return 1.0
        ratios = self._float(reader).abs().amax(0) / self.ranges.bounds[reader].amax(0)
        usual = float(ratios.nanmedian().sqrt())
        return usual if 0 < usual < math.inf else 1.0

    def _blame_norm(self, norm: str, names: list[str], gains: Tensor) -> None:
        """If nearly all that read a norm have wrong scales, one fault in it explains them."""
        pairs = [{name, reader_of(name, self._matrices)} & self.found.keys() for name in names]
        if sum(map(bool, pairs)) < max(2, 0.75 * len(names)):
            return
        first = next((name for name in names if not reader_of(name, self._matrices)), names[0])
        stored, floats = self._stored(first), self._float(first)
        columns = stored.column_factors(floats)
        factor = common_factor(columns * gains)
        is_untouched = relative_error(gains.nan_to_num(1), torch.ones_like(gains)) < 0.02
        if not stored.fits(floats * columns) or (factor and is_untouched):
            return
        for name in set().union(*pairs):
            del self.found[name]
        message = "Its weight does not fit the layers that read it, with or without smoothing."
        if factor and not is_near_one(factor):
            message = f"Its weight is {times(factor)} for the layers that read it."
        self._note(norm, Fault(message, relative_error(columns * gains, torch.ones_like(gains))))

    def _weight_fault(
        self, name: str, stored: Stored, expected: Tensor, gains: Tensor
    ) -> Fault | None:
        if stored.fits(expected):
            return None
        factors = stored.row_factors(expected)
        if factors.any() and stored.fits(expected * factors[:, None]):
            return self._scale_fault(name, factors, gains)
        return self._misfit(name, stored, expected)

    def _scale_fault(self, name: str, factors: Tensor, gains: Tensor) -> Fault:
        return faults.of_scale(self.block.layers.get(name), factors, self._fill(name, gains))

    def _misfit(self, name: str, stored: Stored, expected: Tensor) -> Fault:
        return faults.of_weight(stored, expected, partial(self._lookalikes, name))

    def _compare_rest(self, name: str, gains: Tensor, rows: Tensor) -> None:
        """The input's scale and the bias."""
        self._note(name, faults.of_input_scale(self._fill(name, gains), self.ranges.tokens[name]))
        if name not in self.ranges.outputs:
            return
        if layer := self.block.layers.get(name):
            folded = layer.folded_bias()
            stored = layer.bias if folded is None else folded
        else:
            stored = self.export.layers[name].bias
        bias, expected = (
            torch.zeros(1) if each is None else each
            for each in (stored, self.exact.layers[name].bias)
        )
        if name in self._shifts:
            unscaled = (self._shifts[name] / gains).nan_to_num(0, 0, 0)
            expected = expected - self._float(name) @ unscaled
        self._note(name, faults.of_bias(bias, expected * rows, self.ranges.outputs[name] * rows))

    def _compare_others(self, done: set[str]) -> None:
        parameters = self.export.module.get_submodule(self.stage).named_parameters(self.stage)
        for key, values in parameters:
            if key.rpartition(".")[0] not in done and key in self.exact.weights:
                expected = self.exact.module.get_parameter(key)
                self._note(key.removesuffix(".weight"), faults.of_tensor(values, expected))

    def _compare_cache(self) -> None:
        for kind, scale in self.block.cache.scales.items() if self.block.cache else ():
            name = next(name for name in self._matrices if name.endswith(f".{kind}_proj"))
            if kind == "v" and name not in self._row_factors:
                continue
            peaks = self.ranges.cached[kind]
            heads = len(self._float(name)) // peaks.shape[1]  # transformers may have repeated them
            peaks = peaks.unflatten(0, (heads, -1)).amax(1).flatten()
            peaks = peaks * self._row_factors.get(name, _ONE)
            self._note(name, faults.of_cache(scale, peaks, self.ranges.tokens[name]))

    def _note(self, name: str, fault: Fault | None) -> None:
        if fault:
            self.found.setdefault(name, fault)

    def _gains(self, norm: str) -> Tensor:
        """NaN for a channel that both norms shut. Some norms add 1 to the weight, so run them."""
        if not norm:
            return _ONE
        ours, theirs = (model.module.get_submodule(norm) for model in (self.export, self.exact))
        probe = (-1.0) ** torch.arange(len(theirs.weight))[None]
        first, second = (module(probe) - module(-probe) for module in (ours, theirs))
        # A channel that only the export shuts must not fit, and inf would fit anything.
        return (first / second).where((first != 0) | (second == 0), 1e-6)[0]

    def _shift(self, norm: str, gains: Tensor) -> Tensor:
        """Return what the export's norm adds, beyond the float one's bias times `gains`."""
        ours, theirs = (
            getattr(model.module.get_submodule(norm), "bias", None)
            for model in (self.export, self.exact)
        )
        shift = torch.zeros_like(gains) if ours is None else ours
        return shift if theirs is None else shift - theirs * gains.nan_to_num()

    def _expected(self, name: str, stored: Stored, gains: Tensor) -> Tensor:
        return (self._float(name) / gains.where(gains != 0, 1e-6)).where(
            ~gains.isnan(), stored.values
        )

    def _fill(self, name: str, gains: Tensor) -> float | None:
        if name not in self.ranges.bounds:
            return None
        high, negated_low = self.ranges.bounds[name]
        ends = torch.stack([high, -negated_low]) * gains.nan_to_num() + self._shifts.get(name, 0)
        peaks = ends.abs().amax(0)
        return faults.input_fill(self.block.layers.get(name), peaks)

    def _stored(self, name: str) -> Stored:
        if name in self.block.layers:
            return Stored.of(self.block.layers[name])
        return Stored(weight_of(self.export.module.get_submodule(name)), torch.zeros(1, 1))

    def _float(self, name: str) -> Tensor:
        return weight_of(self._modules[name])

    def _lookalikes(self, name: str) -> Iterator[tuple[str, Tensor]]:
        """The block's other layers, and this layer in the other blocks."""
        if len(self.found) >= _SEARCHES:
            return
        yield from ((other, self._float(other)) for other in self._matrices)
        place = partial(re.sub, r"\d+", "", count=1)
        for other in self.exact.layers:
            if place(other) == place(name):
                yield other, self.exact.weights[f"{other}.weight"]().float()

    @cached_property
    def _modules(self) -> dict[str, torch.nn.Module]:
        """Those with a weight."""
        modules = self.exact.module.get_submodule(self.stage).named_modules(prefix=self.stage)
        return {name: m for name, m in modules if isinstance(getattr(m, "weight", None), Tensor)}

    @cached_property
    def _matrices(self) -> dict[str, None]:
        """Linear layers and routers."""
        return dict.fromkeys(name for name in self._modules if self._float(name).dim() == 2)
