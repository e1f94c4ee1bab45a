"""Whether an export divides among the cards as the server needs, and its weights' bytes on each.

The rules are those of vLLM's parallel layers and of vllm-ascend's quantization methods, for
tensor parallelism with or without expert parallelism.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache

import torch

from labkit.ascend.formats.scales import MX_GROUP
from labkit.errors import LabError
from labkit.extras.checkpoints.folder import Folder
from labkit.extras.checkpoints.footprint import Card, Loaded, Matrix
from labkit.extras.checkpoints.report import Coverage, Effect, Finding
from labkit.quant.recipes import FP8_BLOCK_SIZE
from labkit.quant.server_rules import SCALE_BIAS_SLICES

MAX_CARDS = 1024
# From op-plugin's manual: the longest group_list of npu_grouped_matmul and of its form with SwiGLU,
# and the largest moe_expert_num of npu_moe_distribute_dispatch_v2.
_MAX_EXPERTS = 1024
_SUGGESTED = 64  # a fix names counts of cards up to this, or up to the count that was asked for

# By method: what a card's share of the channels must be a multiple of, and why.
Steps = dict[str, tuple[int, str]]
_PAIRED = 2 * MX_GROUP, "MX blocks are read in pairs"
_WHOLE = MX_GROUP, "an MX block cannot be cut"
_BLOCKS = FP8_BLOCK_SIZE, "an FP8 block cannot be cut"
_HALF_WORDS = 4, "gate and up together fill words of 8 int4 codes"
_BY_OUTPUT: Steps = {"FP8": _BLOCKS, "W4A8_DYNAMIC": _HALF_WORDS}
_BY_INPUT: Steps = {
    "FP8": _BLOCKS,
    "W4A4_DYNAMIC": (8, "8 int4 codes are packed in a word"),
    "W4A8_MXFP": _PAIRED,
    "W4A4_MXFP4": (2, "2 codes are packed in a byte"),
}
_ROUTED: Steps = {
    "FP8": _BLOCKS,
    "W4A8_DYNAMIC": _HALF_WORDS,
    "W8A8_MXFP8": _PAIRED,
    "W4A8_MXFP": _PAIRED,
    "W4A4_MXFP4": _WHOLE,
    "W4A16_MXFP4": _WHOLE,
}


@dataclass(frozen=True)
class Split:
    """How an export fares on a number of cards."""

    findings: list[Finding]
    bytes_per_card: int | None  # None if the split stops the load, or a shard is damaged


def _evenly(size: int, cards: int) -> bool:
    return size % cards == 0


def _evenly_or_copied(size: int, cards: int) -> bool:
    return size % cards == 0 or cards % size == 0


def _one_each(size: int, cards: int) -> bool:
    return size >= cards


def _evenly_or_too_few(size: int, cards: int) -> bool:
    return size % cards == 0 or size < cards


def _within_scales(size: int, cards: int) -> bool:
    """Say whether no card's share touches more MX blocks than the server loads scales for."""
    rest = size // cards % MX_GROUP
    return size % cards != 0 or cards == 1 or rest == 0 or MX_GROUP % rest == 0


@cache  # equal rules must hold the same function
def _in_whole_blocks(heads: int) -> Callable[[int, int], bool]:
    """Return the test that a card's KV heads fill FP8 blocks. Further cards copy heads."""

    def allows(size: int, cards: int) -> bool:
        shares = min(heads, cards)
        return shares == 1 or size % (shares * FP8_BLOCK_SIZE) == 0

    return allows


@dataclass(frozen=True)
class _Rule:
    """One size that the server must be able to share out."""

    size: int
    what: str  # the things that it counts
    allows: Callable[[int, int], bool] = _evenly
    fault: str = "do not divide among {} cards"
    step: int = 1  # a card's share must be a multiple of this
    reason: str = ""  # for the step
    is_routed: bool = False  # expert parallelism leaves it whole
    is_quantized: bool = False  # it would not apply in float
    effect: Effect = "load"

    def cause(self, tp: int, ep: bool) -> str | None:
        """Say why it is broken on so many cards, unless it holds."""
        cards = 1 if ep and self.is_routed else tp
        subject = f"Its {self.size:,} {self.what}"
        if not self.allows(self.size, cards):
            return f"{subject} {self.fault.format(cards)}."
        # Only an expert's size is held to its step when it is not split.
        if (share := self.size // cards) % self.step and (cards > 1 or self.is_routed):
            need = f"a card needs a multiple of {self.step}, since {self.reason}"
            return f"{subject} leave {share:,} on each card, but {need}."
        return None


def check_cards(tp: object, ep: object) -> None:
    """Refuse a count of cards that is no whole number in range, or an `ep` that is no flag."""
    if type(tp) is not int or not 1 <= tp <= MAX_CARDS:
        raise LabError(
            f"tp is {tp!r}, but must be the number of cards: a whole number from 1 to {MAX_CARDS}."
        )
    if not isinstance(ep, bool):
        raise LabError(f"ep is {ep!r}, but must be True or False. Give the number of cards as tp.")


def split(
    folder: Folder, chip: str, dtype: torch.dtype, tp: int, ep: bool, coverage: Coverage
) -> Split:
    """Check that the export divides among `tp` cards, and count the weights' bytes on each."""
    if folder.damage:
        coverage.not_checked.append("the split among the cards, and the bytes on each")
        return Split([], None)
    model = Loaded(folder)
    rules: dict[_Rule, list[str]] = {}
    for layer, rule in _rules(model):
        rules.setdefault(rule, []).append(layer)
    findings = [*_broken(rules, model, tp, ep), *_expert_parallelism(model, tp, ep)]
    if chip != "310P":
        findings += _expert_count(model.experts, tp, ep)
    elif model.experts > _MAX_EXPERTS:
        coverage.not_checked.append(f"whether 310P's operators take {model.experts:,} experts")
    if tp > 1:
        experts = ", with whole experts on each" if ep else ""
        coverage.checked.append(f"that sizes, groups and codes divide among {tp} cards{experts}")
        if not model.size("num_attention_heads"):
            coverage.not_checked.append("the heads: config.json has no num_attention_heads")
    if any(finding.effect == "load" for finding in findings):
        return Split(findings, None)
    card = Card(model, chip, dtype, tp, ep)
    card.describe(coverage)
    return Split(findings, card.bytes())


def _broken(rules: dict[_Rule, list[str]], model: Loaded, tp: int, ep: bool) -> Iterator[Finding]:
    causes = {rule: cause for rule in rules if (cause := rule.cause(tp, ep))}
    # Where the heads stop the load, the sizes that follow from them say nothing new.
    of_model = [rule for rule in causes if rules[rule] == ["config.json"] and rule.effect == "load"]
    for rule in of_model or causes:
        message = f"{causes[rule]} {_fix(rule, list(rules), model, tp, ep)}"
        yield from (Finding("error", layer, message, effect=rule.effect) for layer in rules[rule])


def _fix(broken: _Rule, rules: list[_Rule], model: Loaded, tp: int, ep: bool) -> str:
    """Name the counts of cards on which the whole export divides, and the other ways out."""

    def counts(ep: bool) -> list[int]:
        most = min(max(tp, _SUGGESTED), model.experts if ep and model.experts else MAX_CARDS)
        return [n for n in range(1, most + 1) if not any(rule.cause(n, ep) for rule in rules)]

    ways = []
    if working := counts(ep):
        *others, last = map(str, working)
        listed = f"{', '.join(others)} or {last}" if others else last
        ways.append("serve it on 1 card" if working == [1] else f"serve it on {listed} cards")
    if broken.is_routed and not ep and tp in counts(True):
        ways.append("keep each expert whole with --enable-expert-parallel (here, --ep)")
    if not ways or (broken.is_quantized and (broken.step == 1 or broken.size % tp == 0)):
        ways.append("export these layers as W8A8_DYNAMIC, which has no such limit")
    fix = ", or ".join(ways)
    return f"{fix[0].upper()}{fix[1:]}."


def _expert_parallelism(model: Loaded, tp: int, ep: bool) -> Iterator[Finding]:
    if ep and not model.experts:
        cause = "It has no routed experts, so the server refuses expert parallelism."
        fix = "Leave out --enable-expert-parallel (here, --ep)."
        yield Finding("error", "config.json", f"{cause} {fix}", effect="load")
    elif ep and model.experts % tp:
        cause = (
            f"Its {model.experts:,} experts do not divide among {tp} cards: some cards hold more "
            "than others, and the server cannot balance their load (EPLB)."
        )
        fix = f"Prefer a count of cards that divides {model.experts:,}."
        yield Finding("warning", "config.json", f"{cause} {fix}")


def _expert_count(experts: int, tp: int, ep: bool) -> Iterator[Finding]:
    """Hold the routed experts of a block to the operators' limit, on each card and in all."""
    held = math.ceil(experts / tp) if ep else experts
    if held > _MAX_EXPERTS:
        cause = (
            f"A card holds {held:,} experts of a block, but a grouped matmul takes at most "
            f"{_MAX_EXPERTS:,}."
        )
        least = math.ceil(experts / _MAX_EXPERTS)
        fix = f"Serve it on {least} or more cards with --enable-expert-parallel (here, --ep)."
        yield Finding("error", "config.json", f"{cause} {fix}", effect="call")
    elif experts > _MAX_EXPERTS:
        cause = (
            f"A block has {experts:,} experts, but the operator that dispatches tokens among cards "
            f"(MC2) takes at most {_MAX_EXPERTS:,}. The server picks it by chip, cards and batch."
        )
        fix = "Try a small batch on the server before you rely on it."
        yield Finding("warning", "config.json", f"{cause} {fix}")


def _rules(model: Loaded) -> Iterator[tuple[str, _Rule]]:
    """Yield each rule, with the layer that it is for."""
    yield from (("config.json", rule) for rule in _model_rules(model))
    for name, matrix in model.matrices.items():
        rules = _dense_rules if matrix.expert is None else _expert_rules
        yield from ((name, rule) for rule in rules(model, matrix))
    if width := model.size("moe_intermediate_size"):
        rule = _Rule(width, "channels in each expert", is_routed=True)
        yield from ((stack.name, rule) for stack in model.stacks)


def _model_rules(model: Loaded) -> Iterator[_Rule]:
    if heads := model.size("num_attention_heads"):
        yield _Rule(heads, "attention heads")
    kv_heads = model.size("num_key_value_heads")
    is_latent = bool(model.size("kv_lora_rank"))
    if kv_heads not in (0, heads) and not is_latent:
        fault = "neither divide among {} cards nor can be copied evenly to them"
        yield _Rule(kv_heads, "KV heads", _evenly_or_copied, fault)
    if values := model.size("linear_num_value_heads"):
        yield _Rule(values, "value heads of linear attention")
    if keys := model.size("linear_num_key_heads"):  # the server loads parts of heads
        yield _Rule(keys, "key heads of linear attention", effect="call")
    if model.experts and model.folder.architecture.sharding.needs_expert_per_card:
        yield _Rule(model.experts, "experts", _one_each, "are too few for {} cards")


def _dense_rules(model: Loaded, matrix: Matrix) -> Iterator[_Rule]:
    architecture, method = model.folder.architecture, matrix.method
    if matrix.role in architecture.sharding.by_input:
        yield _channels(matrix.columns, "input", _BY_INPUT.get(method))
        if method in ("W8A8_MXFP8", "W4A4_MXFP4"):
            fault = "leave one of {} cards more MX blocks than the server gives it scales for"
            rule = _Rule(matrix.columns, "input channels", _within_scales, fault)
            yield replace(rule, is_quantized=True, effect="numbers")
        elif method == "W4A8_DYNAMIC":
            yield _Rule(SCALE_BIAS_SLICES, "columns of scale_bias", is_quantized=True)
    elif matrix.role in architecture.sharding.by_output:
        # Keys and values go by whole heads, which may be copied.
        if matrix.role not in (architecture.keys, architecture.values, "qkv_proj"):
            yield _channels(matrix.rows, "output", _BY_OUTPUT.get(method))
        elif method == "FP8" and matrix.role != "qkv_proj":
            heads = model.size("num_key_value_heads") or MAX_CARDS
            fault = "do not leave whole FP8 blocks on each of {} cards"
            allows = _in_whole_blocks(heads)
            yield _Rule(matrix.rows, "output channels", allows, fault, is_quantized=True)


def _expert_rules(model: Loaded, matrix: Matrix) -> Iterator[_Rule]:
    """Yield the rules of an expert's down projection, whose input is the others' output."""
    if matrix.role not in model.folder.architecture.sharding.by_input:
        return
    scale = model.folder.layers[matrix.name].get("weight_scale")
    step = _ROUTED.get(matrix.method)
    if matrix.method == "W4A16" and scale and scale.count > matrix.rows:
        step = max(matrix.rows * matrix.columns // scale.count, 1), "a group has one scale"
    elif matrix.method == "W4A8_DYNAMIC" and model.folder.source == "msmodelslim":
        rule = _Rule(SCALE_BIAS_SLICES, "columns of scale_bias", is_routed=True, is_quantized=True)
        yield replace(rule, allows=_one_each, fault="are too few for {} cards")
        # With fewer cards the server loads them, but not those of each card's channels.
        yield replace(rule, allows=_evenly_or_too_few, effect="numbers")
    yield _channels(matrix.columns, "input", step, is_routed=True)


def _channels(
    size: int, side: str, step: tuple[int, str] | None, *, is_routed: bool = False
) -> _Rule:
    rule = _Rule(size, f"{side} channels", is_routed=is_routed)
    return replace(rule, step=step[0], reason=step[1], is_quantized=True) if step else rule
