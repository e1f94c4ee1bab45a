"""Check an export against the float model that it was made from, whatever smoothing did.

Smoothing multiplies a norm, or the rows of a layer, by factors, and divides the columns that read
them by the same. So the factors are read from the first, and the second must then fit. It may
also shift a norm's output, which the biases of its readers must then undo. Stored tensors are
compared, not outputs, so neither earlier damage nor coarse activations raise a suspect.
"""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from labkit.errors import LabError
from labkit.extras.checkpoints import faults
from labkit.extras.checkpoints.architecture import source_rows
from labkit.extras.checkpoints.faults import (
    CheckedMatrix,
    Fault,
    common_factor,
    explains,
    is_near_one,
    of_tensor,
    relative_error,
    times,
)
from labkit.extras.models.evaluation.served_export import ROUTER_BIAS, Export, ServedBlock
from labkit.extras.models.layers import bias_of, watching, weight_of
from labkit.extras.models.model import Flows, Model
from labkit.extras.models.ranks import gathered, own_part
from labkit.extras.models.serving import changing_cache, has_cache

_FEW = 4  # faults that are still worth a look each


_ONE = torch.ones(1, dtype=torch.float32, device="cpu")
_SEARCHES = 16  # faults in a model past which the search for swapped layers is too slow


def check_shapes(exact: Model, export: Model) -> None:
    """Refuse a float model whose parameters have other shapes than the export's."""
    theirs, ours = (_shapes(model) for model in (exact, export))
    if theirs == ours:
        return
    name = next(name for name in (*ours, *theirs) if ours.get(name) != theirs.get(name))
    raise LabError(
        f"{exact.name} is not the model that was exported: {name} is "
        f"{theirs.get(name, 'absent')} there, and {ours.get(name, 'absent')} in the export. "
        "Give the float model that the export was made from."
    )


def check_finite(exact: Model, stage: str = "") -> None:
    """Refuse NaN or inf in a loaded stage of the float model, or else in its ends."""
    for key, values in exact.with_ends.get_submodule(stage).named_parameters(stage):
        if not values.is_meta and not all(bound.isfinite() for bound in values.aminmax()):
            raise LabError(
                f"The float model {shown_name(exact)} holds NaN or inf in {key}, so nothing can "
                "be judged against it. Download or copy the float model again."
            )


def shown_name(model: Model) -> str:
    """Return a hub name whole, and a folder's name without the folders above it."""
    is_path = os.path.isabs(model.name) or os.path.exists(model.name)
    return os.path.basename(os.path.abspath(model.name)) if is_path else model.name


def outside_blocks(exact: Model, export: Model) -> dict[str, Fault]:
    """Compare the embeddings, the final norm and the head."""
    blocks = tuple(f"{stage}." for stage in export.stages)
    found, seen = {}, set()
    for key, values in export.with_ends.named_parameters(remove_duplicate=False):
        if key.startswith(blocks) or key not in exact.weights:
            continue
        if (readers := (export.weights[key], exact.weights[key])) in seen:  # tied in both
            continue
        seen.add(readers)
        if fault := of_tensor(values.cpu(), exact.with_ends.get_parameter(key).cpu()):
            found[key.removesuffix(".weight")] = fault
    return found


def mismatch(exact: Model, export: Export, found: Mapping[str, Fault]) -> str:
    """Return why the faults say nothing about single layers, or "" if they do."""
    if any("rotation" in part for parts in export.folder.layers.values() for part in parts):
        return "the export rotates some inputs as it runs, which is not modelled and was left out"
    name = shown_name(exact)
    theirs, ours = (
        model.with_ends.get_input_embeddings().weight for model in (exact, export.model)
    )
    if len(found) > _FEW and of_tensor(ours.cpu(), theirs.cpu()):
        return f"the export's embeddings and layers are not those of {name}"
    if sum(fault.unexplained for fault in found.values()) > max(_FEW, len(exact.layers) / 4):
        return f"many of the export's layers are scrambled, or not from {name}"
    return ""


def _shapes(model: Model) -> dict[str, list[int]]:
    named = model.module.named_parameters(remove_duplicate=False)
    return {name: list(p.shape) for name, p in named if not name.endswith(".bias")}


@dataclass(frozen=True, eq=False)
class Ranges:
    """The sizes of a float block's activations. A layer that no token reached has none."""

    bounds: dict[str, Tensor] = field(default_factory=dict)  # each channel's peaks of x and of -x
    tokens: Counter[str] = field(default_factory=Counter)  # how many reached each layer
    outputs: dict[str, Tensor] = field(default_factory=dict)  # the largest RMS of any window
    cached: dict[str, Tensor] = field(default_factory=dict)  # peaks [heads, size] of "k" and "v"


def recorded_step(
    model: Model, stage: str, flows: Flows, *, with_cache: bool
) -> tuple[Flows, Ranges]:
    """Run a rank's windows through a loaded stage, and return the ranges of every rank's too."""
    check_finite(model, stage)
    own = Ranges()

    def watch(name: str, x: Tensor, y: Tensor) -> None:
        low, high = x.reshape(-1, x.shape[-1]).aminmax(dim=0)
        _widen(own.bounds, name, torch.stack([high, -low]))
        own.tokens[name] += x.shape[:-1].numel()
        _widen(own.outputs, name, y.norm() / y.numel() ** 0.5)

    def watch_cache(kind: str, states: Tensor) -> Tensor:
        _widen(own.cached, kind, states[0].abs().amax(1))
        return states

    change = watch_cache if with_cache and has_cache(model, stage) else None
    with watching(model.layers_of(stage), watch), changing_cache(model, stage, change):
        outputs = model.step_all(stage, flows)
    return outputs, _merged(gathered(own))


def _merged(parts: Sequence[Ranges]) -> Ranges:
    merged = Ranges(tokens=sum((part.tokens for part in parts), Counter()))
    for part in parts:
        for kind in ("bounds", "outputs", "cached"):
            for name, peaks in getattr(part, kind).items():
                _widen(getattr(merged, kind), name, peaks)
    return merged


def _widen(peaks: dict[str, Tensor], key: str, new: Tensor) -> None:
    peaks[key] = torch.maximum(peaks.get(key, new), new)


@dataclass(frozen=True, eq=False)
class BlockComparison:
    """Compares a stage that both models have loaded."""

    exact: Model
    export: Model
    stage: str
    block: ServedBlock
    ranges: Ranges
    found: dict[str, Fault]
    _row_factors: dict[str, Tensor] = field(default_factory=dict)  # of sound, smoothed layers
    _shifts: dict[str, Tensor] = field(default_factory=dict)  # added to a layer's scaled input

    def run(self) -> None:
        """Add each damaged layer of the stage to `found`."""
        readers = {self._reader(name) for name in self._matrices}
        fed: dict[str | None, list[str]] = defaultdict(list)
        for name in self._matrices:
            if name not in readers:
                fed[self.exact.architecture.norm_before(name, self._modules)].append(name)
        gains: dict[str, Tensor] = {}
        for norm, names in fed.items():
            gains |= dict.fromkeys(names, self._gains(norm))
            if norm:
                self._shifts.update(dict.fromkeys(names, self._shift(norm, gains[names[0]])))
        self._compare_all(gains)
        for norm, names in fed.items():
            if norm:
                self._blame_norm(norm, names, gains[names[0]])
        self._compare_others({*self._matrices, *filter(None, fed)})
        self._compare_cache()

    def _compare_all(self, gains: Mapping[str, Tensor]) -> None:
        """Compare this rank's part of the layers, and take over what the others found."""
        sizes = {name: self._modules[name].weight.numel() for name in self._matrices}
        names = list(gains)
        for at in own_part(
            [sizes[name] + sizes.get(self._reader(name) or "", 0) for name in names]
        ):
            self._compare(names[at], gains[names[at]])
        for found, row_factors in gathered((self.found, self._row_factors)):
            self.found.update(found)
            self._row_factors.update(row_factors)

    def _compare(self, name: str, gains: Tensor) -> None:
        """Compare a layer whose input has been multiplied by `gains` [K]."""
        stored = self._stored(name)
        expected = self._expected(name, stored, gains)
        if reader := self._reader(name):
            self._compare_pair(name, reader, stored, expected, gains)
        else:
            self._note(name, self._weight_fault(name, stored, expected, gains))
            self._compare_rest(name, gains, _ONE)

    def _compare_pair(
        self, name: str, reader: str, stored: CheckedMatrix, expected: Tensor, gains: Tensor
    ) -> None:
        """Compare two layers such as v_proj and o_proj, whose scales count only as a product."""
        heads = getattr(self.exact.config, "num_attention_heads", 1)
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
        """Return the layer to blame, so that what smoothing did looks usual, and any doubt."""
        factor = common_factor(factors)
        if not factor or is_near_one(factor):
            return reader, ""
        is_smoothed = common_factor(rows) is None
        ours = float(rows.median()) / (self._usual_factor(reader) if is_smoothed else 1.0)
        blamed, other = (name, reader) if explains(factor, ours) else (reader, name)
        doubt = f" Smoothing ties it to {other.rpartition('.')[2]}, so the fault may lie there."
        return blamed, doubt if is_smoothed else ""

    def _usual_factor(self, reader: str) -> float:
        """Return what smoothing at strength 0.5 would put on the rows before this layer."""
        if reader not in self.ranges.bounds:
            return 1.0
        ratios = self._float(reader).abs().amax(0) / self.ranges.bounds[reader].amax(0)
        usual = float(ratios.nanmedian().sqrt())
        return usual if 0 < usual < math.inf else 1.0

    def _blame_norm(self, norm: str, names: list[str], gains: Tensor) -> None:
        """Blame a norm in place of its readers, if nearly all of them have wrong scales."""
        pairs = [self.found.keys() & {name, self._reader(name) or name} for name in names]
        # Smoothing never scales all channels alike, so then a single reader is proof enough.
        is_scaled = not is_near_one(common_factor(gains) or 1.0)
        if sum(map(bool, pairs)) < max(1 if is_scaled else 2, 0.75 * len(names)):
            return
        first = next((name for name in names if not self._reader(name)), names[0])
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
        self, name: str, stored: CheckedMatrix, expected: Tensor, gains: Tensor
    ) -> Fault | None:
        if stored.fits(expected):
            return None
        factors = stored.row_factors(expected)
        if factors.any() and stored.fits(expected * factors[:, None]):
            return self._scale_fault(name, factors, gains)
        return self._misfit(name, stored, expected)

    def _scale_fault(self, name: str, factors: Tensor, gains: Tensor) -> Fault:
        return faults.of_scale(self.block.layers.get(name), factors, self._fill(name, gains))

    def _misfit(self, name: str, stored: CheckedMatrix, expected: Tensor) -> Fault:
        return faults.of_weight(stored, expected, partial(self._lookalikes, name))

    def _compare_rest(self, name: str, gains: Tensor, rows: Tensor) -> None:
        """Compare the input's scale and the bias."""
        self._note(name, faults.of_input_scale(self._fill(name, gains), self.ranges.tokens[name]))
        if name not in self.ranges.outputs:
            return
        if layer := self.block.layers.get(name):
            folded = layer.folded_bias()
            stored = layer.bias if folded is None else folded
        else:
            stored = bias_of(self.export.layers[name])
        bias, expected = (
            torch.zeros(1) if each is None else each
            for each in (stored, bias_of(self.exact.layers[name]))
        )
        if name in self._shifts:
            unscaled = (self._shifts[name] / gains).nan_to_num(0, 0, 0)
            expected = expected - self._float(name) @ unscaled
        self._note(name, faults.of_bias(bias, expected * rows, self.ranges.outputs[name] * rows))

    def _compare_others(self, done: set[str]) -> None:
        parameters = self.export.module.get_submodule(self.stage).named_parameters(self.stage)
        for key, values in parameters:
            if key.rpartition(".")[0] not in done and key in self.exact.weights:
                expected = self.exact.module.get_parameter(key).cpu()
                self._note(key.removesuffix(".weight"), faults.of_tensor(values.cpu(), expected))
        theirs = dict(self.exact.module.get_submodule(self.stage).named_buffers(self.stage))
        for key, buffer in self.export.module.get_submodule(self.stage).named_buffers(self.stage):
            if key.endswith(ROUTER_BIAS) and key in theirs:
                self._note(key, faults.of_tensor(buffer.cpu(), theirs[key].cpu()))

    def _compare_cache(self) -> None:
        if self.block.cache is None:
            return
        for kind, scale in self.block.cache.scales.items():
            end = self.exact.architecture.keys if kind == "k" else self.exact.architecture.values
            name = next(name for name in self._matrices if name.endswith(f".{end}"))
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

    def _gains(self, norm: str | None) -> Tensor:
        """Return the factors [K] on a norm's output, with NaN where both norms shut a channel.

        Some norms add 1 to their weight, so they are run.
        """
        if not norm:
            return _ONE
        ours, theirs = (model.module.get_submodule(norm) for model in (self.export, self.exact))
        probe = ((-1.0) ** torch.arange(len(theirs.weight))[None]).to(self.exact.device)
        first, second = ((module(probe) - module(-probe)).cpu() for module in (ours, theirs))
        # A channel that only the export shuts must not fit, and inf would fit anything.
        return (first / second).where((first != 0) | (second == 0), 1e-6)[0]

    def _shift(self, norm: str, gains: Tensor) -> Tensor:
        """Return what the export's norm adds, beyond the float one's bias times `gains`."""
        ours, theirs = (
            bias_of(model.module.get_submodule(norm)) for model in (self.export, self.exact)
        )
        shift = torch.zeros_like(gains) if ours is None else ours
        return shift if theirs is None else shift - theirs * gains.nan_to_num()

    def _expected(self, name: str, stored: CheckedMatrix, gains: Tensor) -> Tensor:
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

    def _stored(self, name: str) -> CheckedMatrix:
        if name in self.block.layers:
            return CheckedMatrix.of(self.block.layers[name])
        return CheckedMatrix(weight_of(self.export.module.get_submodule(name)), torch.zeros(1, 1))

    def _float(self, name: str) -> Tensor:
        return weight_of(self._modules[name])

    def _lookalikes(self, name: str) -> Iterator[tuple[str, Tensor]]:
        """Yield the weights of the block's other layers, and of this layer in other blocks."""
        if len(self.found) >= _SEARCHES:
            return
        yield from ((other, self._float(other)) for other in self._matrices)
        place = partial(re.sub, r"\d+", "", count=1)
        for other in self.exact.layers:
            if place(other) == place(name):
                yield other, self.exact.weights[f"{other}.weight"]().float()

    def _reader(self, name: str) -> str | None:
        return self.exact.architecture.reader_of(name, self._matrices)

    @cached_property
    def _modules(self) -> dict[str, Any]:
        """Return the float block's modules that have a weight."""
        modules = self.exact.module.get_submodule(self.stage).named_modules(prefix=self.stage)
        return {name: m for name, m in modules if isinstance(getattr(m, "weight", None), Tensor)}

    @cached_property
    def _matrices(self) -> dict[str, None]:
        """Return the names of the linear layers and routers, as an ordered set."""
        return dict.fromkeys(name for name, m in self._modules.items() if m.weight.dim() == 2)
