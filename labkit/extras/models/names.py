"""Match transformers' names for a model's tensors with those of its checkpoint.

The rules are transformers' own conversion mapping, which `from_pretrained` applies to whole models.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from labkit.extras.checkpoints.experts import PROJECTIONS
from labkit.extras.models.layers import experts_of

# The projections in each of the 3-D parameters that transformers has for a block's experts.
_STACKED = {"gate_up_proj": PROJECTIONS[:2], "down_proj": PROJECTIONS[2:]}


@dataclass(frozen=True)
class Origin:
    """Where a checkpoint holds one of a model's tensors."""

    key: str
    expert: int | None = None  # its number, if the stored tensor holds all of a block's experts
    projection: str = ""
    may_be_transposed: bool = False

    @property
    def name(self) -> str:
        """Return its stored name, or for a stacked expert the one that the exporter gives it."""
        if self.expert is None:
            return self.key
        return f"{self.key.rpartition('.')[0]}.{self.expert}.{self.projection}.weight"


def origins(module: Any, keys: Collection[str], *, convert: bool = True) -> dict[str, Origin]:
    """Return where the stored tensors `keys` hold each parameter and buffer, if they do.

    A tensor that transformers would have to compute, as by permuting it, has no origin.
    """
    from transformers import conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    rules = conversion_mapping.get_model_conversion_mapping(module) if convert else []
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    renamings = [rule for rule in rules if rule not in converters]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    counts = {name: experts.count for name, experts in experts_of(module, "").items()}
    wanted = dict.fromkeys(_tensor_names(module), True)
    wanted |= {f"{name}.{stack}": True for name in counts for stack in _STACKED}

    found: dict[str, Origin] = {}
    prefix = module.base_model_prefix
    for key in keys:
        name, pattern = rename_source_key(key, renamings, converters, prefix, wanted)
        if name not in wanted:
            name, pattern = rename_source_key(key, [], [], prefix, wanted)
        if name not in wanted:
            continue
        holder, _, last = name.rpartition(".")
        steps = [type(op).__name__ for op in by_pattern[pattern].operations] if pattern else []
        if holder not in counts:
            if not steps:
                found[name] = Origin(key)
        elif steps in ([], ["Transpose"]):
            for number in range(counts[holder]):
                for projection in _STACKED[last]:
                    origin = Origin(key, number, projection, may_be_transposed=bool(steps))
                    found[f"{holder}.{number}.{projection}.weight"] = origin
        elif pattern and steps in (["MergeModulelist"], ["MergeModulelist", "Concatenate"]):
            projection = _STACKED[last][by_pattern[pattern].source_patterns.index(pattern)]
            number = re.findall(r"\.(\d+)\.", key)[-1]
            found[f"{holder}.{number}.{projection}.weight"] = Origin(key)
    # The rules name only the weights of experts, but smoothing may have given them biases.
    for name in wanted.keys() - found.keys():
        layer, _, part = name.rpartition(".")
        if weight := found.get(f"{layer}.weight"):
            beside = weight.name.removesuffix("weight") + part
            if beside in keys:
                found[name] = Origin(beside)
    return found


def stored_names(module: Any, keys: Collection[str]) -> dict[str, str]:
    """Return the checkpoint's name for each tensor among `keys`, and for the module that has it."""
    names = {name: origin.name for name, origin in origins(module, keys).items()}
    owners = {name.rpartition(".")[0]: stored.rpartition(".")[0] for name, stored in names.items()}
    for holder in experts_of(module, ""):
        if first := owners.get(f"{holder}.0.{PROJECTIONS[0]}"):
            owners[holder] = first.rsplit(".", 2)[0]
    return owners | names


def saved_keys(model: Any) -> list[str]:
    """Return the names under which `save_pretrained` would store a model that is in memory."""
    from transformers.core_model_loading import revert_weight_conversion

    state = {key: torch.empty(t.shape, device="meta") for key, t in model.state_dict().items()}
    return list(revert_weight_conversion(model, state))


def _tensor_names(module: Any) -> list[str]:
    parameters = module.named_parameters(remove_duplicate=False)
    return [name for name, _ in (*parameters, *module.named_buffers())]
