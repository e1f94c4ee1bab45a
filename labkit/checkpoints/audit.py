"""Check a checkpoint for what would make a served model fail to load, or talk nonsense."""

import os
from collections.abc import Iterator
from typing import Any

import torch

from labkit.backends import backend
from labkit.checkpoints.folder import Folder, read_folder
from labkit.checkpoints.reader import Checkpoint
from labkit.checkpoints.serving import deq_scale_problem, serve
from labkit.checkpoints.stored import StoredLayer
from labkit.checkpoints.structure import Finding, check_structure
from labkit.data.tensors import read_dtype
from labkit.errors import LabError, NotModelledError
from labkit.formats.records import INT32
from labkit.formats.scales import e8m0_value, is_word, scale_value
from labkit.ops.core.chips import chip_named
from labkit.progress import progress_bar
from labkit.recipes.core.layer import Options

_ORDER = ("error", "warning", "note")


def audit(
    folder: str | os.PathLike[str], *, chip: str | None = None, dtype: Any = None
) -> list[Finding]:
    """Findings, errors first, each with a severity, a layer and a message. Reads a layer at a time.

    `dtype` is what it will be served in; the default is the config's. With no `chip`, integer
    layers are checked for A2, and FP8 and MX layers for 950.
    """
    index = read_folder(folder)
    checkpoint, findings = Checkpoint(index), list(check_structure(index))
    chip = chip and chip_named(chip).name
    serving = Options(index.dtype if dtype is None else read_dtype(dtype)).dtype
    refusals: dict[object, Finding | None] = {}
    for name in progress_bar(checkpoint.layers, "Auditing", unit="layer"):
        scheme = index.scheme(name)[1]
        if scheme is None or not set(scheme.required) <= set(index.layers[name]):
            continue  # check_structure has reported it
        try:
            layer = checkpoint.layer(name)
            problems = [*_scales(layer)] or [*_quant_bias(layer), *_offsets(layer)]
            if wrong_type := deq_scale_problem(layer, serving, chip):
                problems.append(Finding("error", name, wrong_type))
            # The contract depends on shapes and dtypes alone, so try one layer of each kind.
            kind = scheme, *sorted((k, t.shape, str(t.dtype)) for k, t in layer.tensors.items())
            if kind not in refusals and not problems:
                refusals[kind] = _refusal(layer, chip or scheme.home_chip, serving)
        except LabError as error:
            findings.append(Finding(_severity(error), name, str(error)))
            continue
        findings += problems
        if refusal := refusals.get(kind):
            findings.append(Finding(refusal.severity, name, refusal.message))
    findings += _caveats(index, checkpoint.layers, chip)
    return sorted(findings, key=lambda finding: _ORDER.index(finding.severity))


def _severity(error: LabError) -> Any:
    return "warning" if isinstance(error, NotModelledError) else "error"


def _scales(layer: StoredLayer) -> Iterator[Finding]:
    assert layer.scheme is not None
    for part in sorted(layer.tensors.keys() & {"input_scale", "deq_scale", "weight_scale"}):
        stored = layer.tensors[part].reshape(-1)
        scale = e8m0_value(stored.view(torch.uint8)) if layer.scheme.is_mx else scale_value(stored)
        if len(bad := (~(scale.isfinite() & (scale > 0))).nonzero()[:, 0]):
            yield Finding(
                "error",
                layer.name,
                f"{part} has {len(bad)} zero, negative or non-finite value(s); [{int(bad[0])}] is "
                f"{float(scale[bad[0]]):g}. Calibrate again on other text, or exclude the layer.",
            )
    for part in sorted(layer.tensors.keys() & {"bias", "input_offset", "weight_offset"}):
        if not layer.tensors[part].isfinite().all():
            yield Finding("error", layer.name, f"{part} is not finite. Export the layer again.")


def _quant_bias(layer: StoredLayer) -> Iterator[Finding]:
    if "quant_bias" not in layer.tensors:
        return
    n = layer.shape[0]
    stored, deq_scale = layer.vector("quant_bias", n).double(), layer.vector("deq_scale", n)
    folded = (torch.zeros(n) if layer.bias is None else layer.bias).double() / deq_scale
    correction = layer.input_parameters[1].double() * layer.codes.sum(1, dtype=torch.int32)
    expected = folded - correction
    # The exporter rounds bias / deq_scale to the model's dtype, and the rest to float32.
    half = is_word(layer.tensors["deq_scale"])
    allowed = 1 + folded.abs() * (2**-10 if half else 2**-7) + correction.abs() * 2**-22
    if len(bad := ((stored - expected).abs() > allowed).nonzero()[:, 0]):
        at = int(bad[0])
        cause = "It does not belong to these scales and weights. Export the layer again."
        if abs(stored[at]) >= INT32.max:
            cause = (
                "bias / deq_scale overflowed in the exporter. Export in bfloat16, or exclude it."
            )
        yield Finding(
            "error",
            layer.name,
            f"quant_bias is wrong in {len(bad)} channel(s): [{at}] is {stored[at]:.0f}, but its "
            f"bias and offset give {expected[at]:.0f}. {cause}",
        )


def _offsets(layer: StoredLayer) -> Iterator[Finding]:
    assert layer.scheme is not None
    if layer.scheme.activations == "static":
        offset = float(layer.input_parameters[1])
        if offset not in range(-128, 128):
            cause = f"input_offset is {offset:g}, but it is loaded as an int8."
            yield Finding("error", layer.name, f"{cause} Calibrate again, or export symmetric.")
    if layer.weight.zero_point is not None:
        cause = "vllm-ascend ignores this layer's weight_offset, which is not zero."
        if layer.scheme.activations == "float":
            cause = (
                "The file subtracts weight_offset, but the operator adds it, and vllm-ascend's "
                "W8A16 method does not change its sign."
            )
        yield Finding("warning", layer.name, f"{cause} Export symmetric weights.")


def _refusal(layer: StoredLayer, chip: str, dtype: torch.dtype) -> Finding | None:
    try:
        serve(layer, backend(chip), dtype)(torch.zeros(1, layer.shape[1]))
    except LabError as error:
        fix = "Serve it in another dtype or on another chip, or exclude the layer."
        return Finding(_severity(error), layer.name, f"{chip} cannot run it: {error} {fix}")
    return None


def _caveats(index: Folder, layers: dict[str, str], chip: str | None) -> Iterator[Finding]:
    """What holds for every layer of a scheme, said once, at the first of them."""
    first = {tag: name for name, tag in reversed(layers.items()) if "expert" not in name}
    for tag, name in first.items():
        scheme = index.scheme(name)[1]
        if scheme and scheme.caveat:
            yield Finding("warning", name, f"{scheme.caveat}. Export these layers another way.")
        if scheme and chip is None and scheme.home_chip != "A2":
            yield Finding("note", name, f"{tag} layers need 950, and were checked for it.")
