"""Put a block's routed experts to the contracts of the grouped operators that serve them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu

from labkit.ascend.backends import backend as backend_named
from labkit.ascend.formats.records import dtype_name
from labkit.errors import ContractError, LabError
from labkit.extras.checkpoints.experts import PROJECTIONS, Expert, load_experts, swiglu
from labkit.extras.checkpoints.folder import Folder
from labkit.extras.checkpoints.reader import Checkpoint
from labkit.extras.checkpoints.report import Coverage, Finding
from labkit.quant.quantized_linear import QuantizedLinear
from labkit.quant.server_rules import Placement, objection

_NUMBERED = ("w1", "w3", "w2")  # PROJECTIONS, as Mixtral, MiniMax and DeepSeek V4 store them


def check_experts(
    folder: Folder,
    chip: str,
    dtype: torch.dtype,
    coverage: Coverage,
    *,
    tp: int = 1,
    ep: bool = False,
) -> Iterator[Finding]:
    """Yield an error for each block whose routed experts make a call that the chip refuses.

    Without `ep`, each of `tp` cards holds a slice of every expert's inner width. A contract
    depends on shapes and dtypes alone, so one expert of each kind is read.
    """
    verdicts: dict[object, tuple[bool, str | None]] = {}
    tried = {True: 0, False: 0}
    for block, names in _first_experts(folder).items():
        parts = [(p, e.shape, e.dtype) for n in names for p, e in folder.layers.get(n, {}).items()]
        kind = tuple(folder.layouts.get(name) for name in names), tuple(parts)
        if kind not in verdicts:
            try:
                verdicts[kind] = True, _refusal(folder, names, chip, dtype, 1 if ep else tp)
            except LabError:  # not modelled, or a fault that another check reports
                verdicts[kind] = False, None
        is_tried, refusal = verdicts[kind]
        tried[is_tried] += 1
        if refusal:
            yield Finding("error", block, refusal)
    phrase = "the routed experts of {:,} block(s) against the contracts of their grouped operators"
    if tried[True]:
        coverage.checked.append(phrase.format(tried[True]))
    if tried[False]:
        coverage.not_checked.append(f"{phrase.format(tried[False])}: not modelled, or not loadable")


def _first_experts(folder: Folder) -> dict[str, list[str]]:
    """Return the layers of one quantized expert, by the module that holds the block's experts."""
    architecture, found = folder.architecture, {}
    for name in folder.layouts:
        expert = re.fullmatch(rf"(.*\b{architecture.experts})\.\d+\.(\w+)", name)
        if expert and expert[1] not in found:
            words: tuple[str, ...] = PROJECTIONS
            if expert[2] not in words:
                words = _NUMBERED
            found[expert[1]] = [name.removesuffix(expert[2]) + word for word in words]
    return found


def _refusal(
    folder: Folder, names: list[str], chip: str, dtype: torch.dtype, slices: int
) -> str | None:
    """Return `expert_refusal` for a stored expert."""
    layers = [replace(Checkpoint(folder).layer(name).quantized, bias=None) for name in names]
    placement = folder.placement(names[0], chip, dtype)
    if fault := objection(folder.layouts[names[0]].method, placement, folder.source):
        raise ContractError(fault)
    return expert_refusal(layers, placement, folder.config.document, slices)


def expert_refusal(
    layers: Sequence[QuantizedLinear], placement: Placement, config: dict[str, Any], slices: int = 1
) -> str | None:
    """Say why one card could not run its part of this expert, with the fix, unless it could.

    `config` is the model's config.json. Raises LabError where labkit cannot tell.
    """
    chip, dtype, config = placement.chip, placement.dtype, config.get("text_config") or config
    is_silu = config.get("hidden_activation", config.get("hidden_act", "silu")) in ("silu", "swish")

    def refusal(count: int, served_in: torch.dtype) -> str | None:
        expert, place = _slice_of(layers, count), replace(placement, dtype=served_in)
        try:
            load_experts([expert], backend_named(chip), place, swiglu if is_silu else _geglu)
        except ContractError as error:
            return str(error)
        return None

    if not (cause := refusal(slices, dtype)):
        return None
    fix = "Export the routed experts in another scheme, or leave them in float."
    if slices > 1 and not refusal(1, dtype):
        fix = "Serve with --enable-expert-parallel, which keeps experts whole, or on fewer cards."
    elif chip != "310P" and not refusal(slices, torch.bfloat16):
        fix = "Export the model in bfloat16, and serve it so."
    hidden, inner = layers[2].shape
    # The operator's advice is for whoever writes the call, so it is quoted.
    return (
        f"They cannot be served on {chip}. For {layers[0].scheme.tag} experts of {hidden} x "
        f"{inner // slices} on a card, in {dtype_name(dtype)}, vllm-ascend makes a call that the "
        f'chip refuses: "{cause}" {fix}'
    )


def _geglu(gate_up: Tensor) -> Tensor:
    """Stand for any activation that the server does not fuse."""
    gate, up = gate_up.chunk(2, -1)
    return gelu(gate) * up


def _slice_of(layers: Sequence[QuantizedLinear], slices: int) -> Expert:
    """Return the first card's part: some rows of the gate and the up, and the down's columns."""
    gate, up, down = layers
    inner, groups = down.shape[1], down.weight.scale.shape[1]
    if gate.shape != (inner, down.shape[0]) or inner % slices or (groups > 1 and groups % slices):
        raise LabError(f"The expert's layers do not fit each other, or {slices} cards.")
    kept = inner // slices
    columns = replace(
        down.weight,
        codes=down.weight.codes[:, :kept],
        scale=down.weight.scale[:, : max(groups // slices, 1)],
        group_size=min(down.weight.group_size, kept),
    )
    rows = [replace(layer, weight=layer.weight.rows(slice(kept))) for layer in (gate, up)]
    return Expert([*rows, replace(down, weight=columns)])
