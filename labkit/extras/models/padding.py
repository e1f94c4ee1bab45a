"""Tell a layer's real rows from padding, by the masks that its model was called with."""

import inspect
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

# transformers' masks mark the real tokens, and torch's mark the padding.
_OF_SOURCE = ("attention_mask", "src_key_padding_mask", "key_padding_mask")
_OF_TARGET = ("decoder_attention_mask", "tgt_key_padding_mask")
_READS_SOURCE = re.compile(
    r"(encoder_attn|multihead_attn|EncDecAttention|crossattention)\..*\b(k|v|[kv]_proj|key|value)$"
)


@dataclass(frozen=True, eq=False)
class Padding:
    """Masks that are true at real tokens, and laid out as the model's activations are."""

    source: Tensor | None
    target: Tensor | None
    targets: re.Pattern[str] | None  # matches the layers that work on another sequence

    @staticmethod
    def of(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Padding":
        given = dict(kwargs)
        with suppress(TypeError, ValueError):  # the call itself will report it
            given |= inspect.signature(model.forward).bind_partial(*args).arguments
        attentions = [m for m in model.modules() if isinstance(m, nn.MultiheadAttention)]
        is_turned = bool(attentions) and not attentions[0].batch_first
        parts = {name.rpartition(".")[2] for name, _ in model.named_modules()}
        targets = None
        if {"encoder", "decoder"} <= parts and not hasattr(model, "cls"):  # BERT's head has one
            targets = re.compile(r"(^|\.)(decoder\.|lm_head)")
        elif given.get("query") is not given.get("key"):
            targets = re.compile(r"(q|out)_proj$")
        source, target = (_mask(given, names, is_turned) for names in (_OF_SOURCE, _OF_TARGET))
        if source is None and target is not None and targets is None:  # a decoder on its own
            targets = re.compile("")
        return Padding(source, target, targets)

    def real_rows(self, name: str, x: Tensor) -> Tensor:
        """Return x [..., K] as rows [M, K], without padding if a mask fits it."""
        rows = x.reshape(-1, x.shape[-1])
        is_target = self.targets and self.targets.search(name) and not _READS_SOURCE.search(name)
        mask = self.target if is_target else self.source
        if mask is None or ".experts." in f".{name}":  # an expert's rows are in no fixed order
            return rows
        if x.shape[:-1] not in (mask.shape, (mask.numel(),)):
            return rows
        return rows[mask.flatten().to(rows.device)]


def _mask(given: dict[str, Any], names: tuple[str, ...], is_turned: bool) -> Tensor | None:
    for name in names:
        mask = given.get(name)
        if isinstance(mask, Tensor) and mask.dim() <= 2:
            marks_padding = "padding" in name or bool((mask.to(torch.float32) < 0).any())
            real = mask == 0 if marks_padding else mask != 0
            return real.t() if is_turned else real
    return None
