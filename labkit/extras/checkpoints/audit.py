"""Check a checkpoint for what would make a served model fail to load, or talk nonsense.

The headers are checked in `structure`, `loader` and `cards`. One pass then reads the values: each
tensor alone, a layer's tensors against each other, and the layer against what the server can run.
"""

import os
import re
from collections import Counter
from collections.abc import Generator, Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.backends import choose_backend
from labkit.ascend.backends.base import CpuBackend
from labkit.ascend.chips import CHIPS
from labkit.ascend.formats.records import INT4, INT32, dtype_name
from labkit.ascend.formats.scales import e8m0_value, is_word, scale_value
from labkit.errors import LabError, NotModelledError
from labkit.extras.checkpoints.cards import check_cards, split
from labkit.extras.checkpoints.census import count_layers
from labkit.extras.checkpoints.expert_contracts import check_experts
from labkit.extras.checkpoints.folder import ConfigError, Folder, read_folder
from labkit.extras.checkpoints.layouts import Layout, MisfitError, decode_layer
from labkit.extras.checkpoints.loader import check_input_scales, check_loader, check_parameters
from labkit.extras.checkpoints.reader import natural_order
from labkit.extras.checkpoints.report import (
    AuditReport,
    Coverage,
    Effect,
    Finding,
    Subject,
    with_effect,
)
from labkit.extras.checkpoints.structure import (
    BLOCK_FAULT,
    MIXED_FAULT,
    SHAPE_FAULT,
    check_completeness,
    check_structure,
)
from labkit.files.readers.safetensors import Shards
from labkit.files.tensors import read_dtype
from labkit.progress import progress_bar
from labkit.quant.loaded_linear import deq_scale_problem, serving_fault
from labkit.quant.quantized_linear import QuantizedLinear, StaticScales
from labkit.quant.recipes import FP8_BLOCK, W4A8_DYNAMIC
from labkit.quant.server_rules import KEEP_EXPONENTS, RELEASE, Placement, objection
from labkit.torch_defaults import standard_defaults

_PIECE = 2**22  # values widened at a time
_NO_SERVER = "the model's accuracy; no server or device was run"
_STILL_FINITE = ("zero weight_scale", "negative weight_scale")  # faults with which a layer runs
_SCALE = re.compile(r"\.((weight|input|deq|kv_cache|k|v)_scale|weight_scale_inv|fa_[qkv]\.scale)$")


@standard_defaults()
def audit(
    folder: str | os.PathLike[str],
    *,
    chip: str | None = None,
    dtype: Any = None,
    tp: int = 1,
    ep: bool = False,
) -> AuditReport:
    """Check every tensor of a checkpoint, and return the findings, errors first.

    Each has a severity, a layer and a message, and an error has an `effect`. The report has `loads`
    and `bytes_per_card`, and `checked` and `not_checked` say how far the audit went. `dtype` is
    what it will be served in; the default is the config's. All layers are judged for one `chip`:
    by default this host's NPU, or else A2 unless a layer needs another. `tp` cards share each
    layer, but with `ep` each card holds whole routed experts. The report can `explore` and `save`.
    """
    check_cards(tp, ep)
    coverage = Coverage()
    try:
        index = read_folder(folder)
    except ConfigError as error:
        coverage.checked.append(f"the types of the keys in {error.file.name}, to the first fault")
        coverage.not_checked.append(f"anything else, until {error.file.name} is corrected")
        finding = Finding("error", error.file.name, str(error), effect="load")
        coverage.not_checked.append(_NO_SERVER)
        path = error.file.parent
        return AuditReport([_without_folder(finding, path)], coverage, Subject(tp, ep), path)
    serving = index.dtype if dtype is None else read_dtype(dtype)
    if serving not in (torch.float16, torch.bfloat16):
        raise LabError(f"dtype is {dtype_name(serving)}, but must be float16 or bfloat16.")
    backend = choose_backend(chip, index.home_chip(serving))
    is_inferred = chip in (None, "auto") and isinstance(backend, CpuBackend)
    walk = _Walk(index, backend.chip.name, is_inferred, serving)
    coverage.checked.append("the shards, and the tags against the tensors and within fused layers")
    findings = [
        *check_structure(index),
        *check_loader(index),
        *with_effect("numbers", check_completeness(index, coverage)),
        *with_effect("numbers", walk.findings()),
    ]
    experts = check_experts(index, walk.chip, serving, coverage, tp=tp, ep=ep)
    cards = split(index, walk.chip, serving, tp, ep, coverage)
    findings += [*with_effect("call", experts), *cards.findings]
    walk.describe(coverage)
    if is_inferred:
        coverage.not_checked.append(
            f"the chip that will serve it: the operators were {backend.label}"
        )
    findings.sort(key=lambda finding: natural_order(finding.layer))
    findings = [_without_folder(finding, index.path) for finding in findings]
    findings = [replace(finding, opens=finding.layer in walk.runnable) for finding in findings]
    # The bytes are counted from the headers, but the server allocates by the config.
    faults = {finding.fault for finding in findings if finding.fault}
    is_misshapen = any(f in (SHAPE_FAULT, BLOCK_FAULT) or f.startswith(MIXED_FAULT) for f in faults)
    size = None if is_misshapen else cards.bytes_per_card
    subject = Subject(tp, ep, walk.chip, dtype_name(serving), index.model_type, count_layers(index))
    return AuditReport(findings, coverage, subject, index.path, size)


def _without_folder(finding: Finding, folder: Path) -> Finding:
    """Name files without their folders, since a report may be shared."""
    return replace(finding, message=finding.message.replace(f"{folder}{os.sep}", ""))


@dataclass
class _Walk:
    """One pass over the tensors, which counts what it checks and what it cannot."""

    folder: Folder
    chip: str
    is_inferred: bool  # whether the layers chose the chip, and not the user or the host
    dtype: torch.dtype
    tensors_read: int = 0
    asked: int = 0  # layers put to the server's table
    contracts: int = 0  # layers put to the operators' contracts
    skipped: Counter[str] = field(default_factory=Counter)  # phrases with a place for the count
    # A contract depends on shapes and dtypes alone, so one layer of each kind is tried.
    refusals: dict[object, str | None] = field(default_factory=dict)
    unmodelled: set[object] = field(default_factory=set)
    noted: set[str] = field(default_factory=set)
    runnable: set[str] = field(default_factory=set)  # by the checkpoint study
    static: dict[str, StaticScales] = field(default_factory=dict)

    def findings(self) -> Iterator[Finding]:
        layers = self.folder.layers
        last_user = {e.file: name for name, parts in layers.items() for e in parts.values()}
        with Shards() as shards:
            for name, parts in progress_bar(layers.items(), "Auditing", unit="layer"):
                try:
                    yield from self._layer(name, {p: shards.view(e) for p, e in parts.items()})
                except LabError as error:
                    self.skipped["{} layer(s) that could not be read"] += 1
                    yield Finding("error", name, str(error), effect="load")
                for file in {entry.file for entry in parts.values()}:
                    if last_user[file] == name:
                        shards.close(file)
        yield from check_input_scales(self.folder, self.static)

    def describe(self, coverage: Coverage) -> None:
        dtype = dtype_name(self.dtype)
        coverage.checked.append(f"the values of {self.tensors_read:,} tensor(s), for {dtype}")
        if self.asked:
            coverage.checked.append(
                f"{self.asked:,} quantized layer(s) against the methods that vllm-ascend "
                f"{RELEASE} has on {self.chip}"
            )
        if self.contracts:
            coverage.checked.append(
                f"{self.contracts:,} layer(s) against the modelled contracts of their operators"
            )
        for phrase, count in self.skipped.items():
            coverage.not_checked.append(phrase.replace("{}", f"{count:,}", 1))
        if self.folder.damage:
            coverage.not_checked.append("the tensors of the missing or damaged shards")
        if any(self.folder.description.attention.model_dump().values()):
            coverage.not_checked.append("the operators that run the quantized attention or cache")
        coverage.not_checked.append(_NO_SERVER)

    def _layer(self, name: str, tensors: dict[str, Tensor]) -> Iterator[Finding]:
        layout = self.folder.layouts.get(name)
        bad_values = [
            finding
            for part, tensor in tensors.items()
            for finding in _check_tensor(f"{name}.{part}", tensor, self.dtype)
        ]
        yield from bad_values
        decoded: set[str] = set()
        if layout is not None:
            used = {part: tensors[part] for part in layout.used_parts.intersection(tensors)}
            layer = yield from self._decode(name, layout, used)
            placement = self.folder.placement(name, self.chip, self.dtype)
            if layer is not None:
                decoded = set(used)
            if layer is not None and all(bad.fault in _STILL_FINITE for bad in bad_values):
                self.runnable.add(name)
            if layer is not None and not bad_values:
                yield from _check_layer(name, layer, used.get("scale_bias"), placement)
                if layer.static:  # copied, so that the shard can be closed
                    self.static[name] = deepcopy(layer.static)
            yield from self._serving(name, layer, placement, used)
        for part, tensor in tensors.items():
            if part in decoded or _is_readable(tensor):
                self.tensors_read += 1
            else:
                self.skipped["the values of {} integer tensor(s) outside any decoded layer"] += 1

    def _serving(
        self,
        name: str,
        layer: QuantizedLinear | None,
        placement: Placement,
        tensors: dict[str, Tensor],
    ) -> Iterator[Finding]:
        """Check that the server has a method for a layer, which loads it and runs it."""
        layout, source = self.folder.layouts[name], self.folder.source
        self.asked += 1
        refusal = objection(layout.method, placement, source)
        # A shared expert is loaded as any dense layer, whatever the routed ones are.
        lacks_method = objection(layout.method, replace(placement, routed_tag=""), source)
        effect: Effect = "load" if lacks_method else "call"
        if layer is not None and not lacks_method:
            yield from check_parameters(self.folder, name, layout, tensors, layer.shape[0])
        if layer is not None and not refusal:
            refusal = self._refusal(layer, placement, tensors)
            effect = _effect_of_refusal(layer, placement)
        if refusal:
            # Layers refused in the same words share a fault, whatever their sizes.
            fault = layout.tag + re.sub(r"\d+", "", refusal)
            yield Finding("error", name, self._conflict(name, layout) + refusal, fault, effect)
        elif self._own_chip(name, layout) not in (None, "A2") and layout.tag not in self.noted:
            self.noted.add(layout.tag)
            message = f"{layout.tag} layers need {self.chip}, so all were checked for it."
            yield Finding("note", name, message)

    def _own_chip(self, name: str, layout: Layout) -> str | None:
        """Return the first chip with a method for this layer, if the layers are to choose."""
        placement = self.folder.placement(name, None, self.dtype)
        is_offered = not objection(layout.method, placement, self.folder.source)
        return placement.chip if self.is_inferred and is_offered else None

    def _conflict(self, name: str, layout: Layout) -> str:
        own = self._own_chip(name, layout)
        if own in (None, self.chip):
            return ""
        return f"No chip serves the whole export: this layer suits {own}, and others {self.chip}. "

    def _decode(
        self, name: str, layout: Layout, tensors: dict[str, Tensor]
    ) -> Generator[Finding, None, QuantizedLinear | None]:
        try:
            if tensors.keys() >= set(layout.required):  # or else check_structure has reported it
                return decode_layer(name, layout, tensors)
        except MisfitError as error:
            effect: Effect = "numbers" if error.is_cast else "load"
            yield Finding("error", name, str(error), f"misfit {error.part}", effect)
        except NotModelledError:
            message = f"This form of {layout.tag} is not modelled, so its codes were not checked."
            yield Finding("warning", name, message)
        self.skipped[f"the codes and operators of {{}} {layout.tag} layer(s), not decoded"] += 1
        return None

    def _refusal(
        self, layer: QuantizedLinear, placement: Placement, tensors: dict[str, Tensor]
    ) -> str | None:
        forms = frozenset((part, t.shape, t.dtype) for part, t in tensors.items())
        kind = layer.scheme, placement, forms
        if kind not in self.refusals:
            try:
                self.refusals[kind] = _refusal_with_fix(layer, placement)
            except NotModelledError:
                self.refusals[kind] = None
                self.unmodelled.add(kind)
        refusal = self.refusals[kind]
        if kind in self.unmodelled:
            self.skipped[f"the operators of {{}} {layer.scheme.tag} layer(s): not modelled"] += 1
        elif placement.kind != "routed expert":  # those are put to their operators together
            self.contracts += 1
        return f"It cannot be served on {placement.chip}. {refusal}" if refusal else None


def _effect_of_refusal(layer: QuantizedLinear, placement: Placement) -> Effect:
    is_by_channel = layer.scheme.group_size is None
    if placement.dtype not in CHIPS[placement.chip].floats:
        return "load"
    if is_by_channel and layer.weight.scale.shape[1] > 1:
        return "load"
    return "numbers" if deq_scale_problem(layer, placement) else "call"


def _refusal_with_fix(layer: QuantizedLinear, placement: Placement) -> str | None:
    """Say why a layer cannot be served. An operator's own advice is of no use to an exporter."""
    refusal = serving_fault(layer, placement)
    if refusal is None or _effect_of_refusal(layer, placement) != "call":
        return refusal
    other = torch.bfloat16 if placement.dtype == torch.float16 else torch.float16
    if serving_fault(layer, replace(placement, dtype=other)):
        return f"{refusal} Exclude the layer in the recipe, or give it another scheme."
    return f"{refusal} Set dtype in config.json to {dtype_name(other)}, or use another scheme."


def _is_readable(tensor: Tensor) -> bool:
    """Say whether its values mean something without a scheme. Packed FP4 has no NaN to find."""
    return tensor.is_floating_point() and "float4" not in str(tensor.dtype)


def _check_tensor(name: str, tensor: Tensor, dtype: torch.dtype) -> Iterator[Finding]:
    """Yield at most one finding on a tensor's values, for a model served in `dtype`."""
    layer, _, part = name.rpartition(".")
    if tensor.numel() == 0:
        return
    if _SCALE.search(name):
        yield from _check_scale(layer, part, tensor, dtype)
    elif _is_readable(tensor):
        pieces = tensor.reshape(-1).split(_PIECE)
        peak = torch.stack([piece.float().abs().amax() for piece in pieces]).amax()
        if not peak.isfinite():
            yield Finding("error", layer, f"{part} holds NaN or inf. Export the layer again.")
        elif part in ("weight", "bias") and peak.to(dtype).isinf():
            yield _overflow(layer, part, float(peak), dtype)


def _check_scale(layer: str, part: str, stored: Tensor, dtype: torch.dtype) -> Iterator[Finding]:
    flat = stored.reshape(-1)
    scale = e8m0_value(flat.view(torch.uint8)) if flat.dtype == torch.uint8 else scale_value(flat)
    fix = "Calibrate again on other text, or exclude the layer."
    bad = (~(scale.isfinite() & (scale > 0))).nonzero()[:, 0]
    if len(bad):
        kinds = {
            "zero": scale == 0,
            "negative": scale < 0,
            "NaN": scale.isnan(),
            "infinite": scale.isposinf(),
        }
        found = " or ".join(kind for kind, where in kinds.items() if where.any())
        first = f"[{int(bad[0])}] is {float(scale[bad[0]]):g}"
        cause = f"{part} has {len(bad)} {found} value(s); {first}."
        yield Finding("error", layer, f"{cause} {fix}", f"{found} {part}")
        return
    largest = scale.amax()
    held = largest.to(dtype)
    # The server quantizes activations by the reciprocal of their scale.
    vanishes = held.reciprocal().isinf() if part == "input_scale" else held == 0
    if held.isinf():
        yield _overflow(layer, part, float(largest), dtype)
    elif vanishes and part != "deq_scale" and flat.itemsize > 1:
        cause = f"{part} is at most {float(largest):g}, too small for {dtype_name(dtype)}."
        yield Finding("error", layer, f"{cause} {fix}", f"small {part}")


def _overflow(layer: str, part: str, peak: float, dtype: torch.dtype) -> Finding:
    cause = f"{part} reaches {peak:g}, which overflows {dtype_name(dtype)}."
    fix = "Export it again in bfloat16, or exclude the layer."
    return Finding("error", layer, f"{cause} {fix}", f"large {part}")


def _check_layer(
    name: str, layer: QuantizedLinear, scale_bias: Tensor | None, placement: Placement
) -> Iterator[Finding]:
    """Check a layer's tensors against each other, once each has passed alone."""
    problems = {
        "codes": _code_range(layer),
        "quant_bias": _quant_bias(layer),
        "input_offset": _input_offset(layer),
        "block scales": _block_scales(layer, placement),
        "scale_bias": _scale_bias(layer, scale_bias),
    }
    for fault, message in problems.items():
        if message:
            yield Finding("error", name, message, fault)
    if message := _expert_groups(layer, placement):
        yield Finding("error", name, message, "expert groups", "load")
    if layer.weight.zero_point is not None:
        effect: Effect = "numbers"
        cause = "vllm-ascend ignores this layer's weight_offset, which is not zero."
        if layer.scheme is W4A8_DYNAMIC and placement.kind != "routed expert":
            cause, effect = "vllm-ascend refuses a weight_offset that is not zero here.", "load"
        elif layer.scheme.activations == "float":
            cause = (
                "The file subtracts weight_offset, but the operator adds it, and vllm-ascend "
                "does not change its sign."
            )
        yield Finding("error", name, f"{cause} Export symmetric weights.", effect=effect)


def _code_range(layer: QuantizedLinear) -> str | None:
    if layer.weight.format is not INT4:
        return None
    low, high = map(int, layer.weight.codes.aminmax())
    if low >= -8 and high <= 7:
        return None
    return (
        f"Its codes span {low}..{high}, but those of {layer.scheme.tag} are int4, in the range "
        "-8..7. Correct the tag, or export it again."
    )


def _quant_bias(layer: QuantizedLinear) -> str | None:
    static = layer.static
    if static is None or static.quant_bias is None or static.deq_scale is None:
        return None
    stored = static.quant_bias.double()
    bias = torch.zeros_like(stored) if layer.bias is None else layer.bias
    folded = bias.double() / scale_value(static.deq_scale)
    correction = static.input_offset.double() * layer.weight.codes.sum(1, dtype=torch.int32)
    expected = folded - correction
    # The exporter rounds bias / deq_scale to the model's dtype, and the rest to float32.
    step = 2**-10 if is_word(static.deq_scale) else 2**-7
    allowed = 1 + folded.abs() * step + correction.abs() * 2**-22
    bad = ((stored - expected).abs() > allowed).nonzero()[:, 0]
    if not len(bad):
        return None
    at = int(bad[0])
    cause = "It does not belong to these scales and weights. Export the layer again."
    if abs(stored[at]) >= INT32.max:
        cause = "bias / deq_scale overflowed in the exporter. Export in bfloat16, or exclude it."
    return (
        f"quant_bias is wrong in {len(bad)} channel(s): [{at}] is {stored[at]:.0f}, but its "
        f"bias and offset give {expected[at]:.0f}. {cause}"
    )


def _input_offset(layer: QuantizedLinear) -> str | None:
    if layer.static is None or (offset := float(layer.static.input_offset)) in range(-128, 128):
        return None
    cause = f"input_offset is {offset:g}, but it is loaded as an int8."
    return f"{cause} Calibrate again, or export symmetric."


def _block_scales(layer: QuantizedLinear, placement: Placement) -> str | None:
    if layer.scheme is not FP8_BLOCK or placement.model_type not in KEEP_EXPONENTS:
        return None
    if (layer.weight.scale.frexp().mantissa == 0.5).all():
        return None
    return "vllm-ascend keeps only the exponent of each block's scale. Export powers of two."


def _scale_bias(layer: QuantizedLinear, stored: Tensor | None) -> str | None:
    """Check that it is 8 times the sum of the real weight, over all of K or over each slice."""
    weight, (n, k) = layer.weight, layer.shape
    if layer.scheme is not W4A8_DYNAMIC or weight.scale.shape[1] > 1:
        return None
    if stored is None:
        return "It lacks scale_bias, which the server adds. Export it again."
    if stored.dim() != 2 or len(stored) != n or not stored.numel() or k % stored.shape[1]:
        return None  # its shape is reported with the other parameters'
    codes = weight.codes.unflatten(1, (stored.shape[1], -1))
    expected = 8 * weight.scale * codes.sum(-1, dtype=torch.int32)
    # The exporter may round each real weight, and their sum, to bfloat16.
    spread = codes.square().sum(-1, dtype=torch.int32).sqrt()
    allowed = (8 * weight.scale * spread + expected.abs()) * 2**-6
    bad = ((stored.float() - expected).abs() > allowed).any(1)
    if not bad.any():
        return None
    cause = f"scale_bias is not 8 times the weight's sum in {int(bad.sum())} channel(s)."
    return f"{cause} Export the layer again."


def _expert_groups(layer: QuantizedLinear, placement: Placement) -> str | None:
    scheme, groups = layer.scheme, layer.weight.scale.shape[1]
    if placement.kind != "routed expert" or scheme.activations != "per-token" or groups == 1:
        return None
    return (
        f"vllm-ascend loads {scheme.tag} experts with one scale for each output channel, but "
        f"this weight has {groups}. Export it per channel."
    )
