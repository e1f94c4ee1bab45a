"""Run any model once, and keep each linear layer's input and weight, and attention's inputs."""

import difflib
import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from labkit.errors import LabError
from labkit.extras.checkpoints.architecture import DEFAULT
from labkit.extras.models.attention import AttentionRecorder
from labkit.extras.models.layers import evaluating, is_linear, weight_of
from labkit.torch_defaults import standard_defaults

# transformers' masks mark the real tokens, and torch's mark the padding.
_OF_SOURCE = ("attention_mask", "src_key_padding_mask", "key_padding_mask")
_OF_TARGET = ("decoder_attention_mask", "tgt_key_padding_mask")
_READS_SOURCE = re.compile(
    r"(encoder_attn|multihead_attn|EncDecAttention|crossattention)\..*\b(k|v|[kv]_proj|key|value)$"
)
_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")
_TABLE_ROWS, _NAMES_SHOWN = 12, 3


class MissingLayerError(LabError, KeyError):
    __str__ = Exception.__str__  # KeyError would quote the message


class Attentions(dict[str, dict[str, Any]]):
    """{name: {"query", "key", "value"}}, each [heads, T, D], and "causal" where that is False."""

    def __missing__(self, name: object) -> dict[str, Any]:
        if not self:
            raise MissingLayerError(
                "No attention was captured. Load a model of transformers with "
                'attn_implementation="sdpa" or "eager", or call scaled_dot_product_attention.'
            )
        raise MissingLayerError(
            f"No attention is named {name!r}. Try {_nearest(name, list(self))}; "
            "list() of the capture's attention gives every name."
        )

    def __repr__(self) -> str:
        return f"Query, key and value of: {_some([repr(name) for name in self]) or 'none'}"


class Capture(dict[str, dict[str, Tensor]]):
    """{name: {"x": [M, K], "weight": [N, K]}}, in call order."""

    def __init__(self) -> None:
        super().__init__()
        self.rows_seen: dict[str, int] = {}
        self.never_called: list[str] = []
        self.not_covered: dict[str, list[int]] = {}  # other weights' shapes, largest first
        self.attention = Attentions()
        self.not_plain: list[str] = []  # attentions that their query, key and value do not explain

    def __missing__(self, name: object) -> dict[str, Tensor]:
        if name in self.never_called:
            raise MissingLayerError(
                f"{name!r} was never called as a module. Capture with inputs that reach it."
            )
        raise MissingLayerError(
            f"No linear layer is named {name!r}. Try {_nearest(name, list(self))}; "
            "list() of the capture gives every name."
        )

    def __repr__(self) -> str:
        table = [("layer", "x", "weight")]
        for name, layer in self.items():
            table.append(
                (repr(name), str(list(layer["x"].shape)), str(list(layer["weight"].shape)))
            )
        if len(table) > _TABLE_ROWS + 1:
            table[_TABLE_ROWS - 2 : -2] = [(f"... {len(self) - _TABLE_ROWS + 1:,} more", "", "")]
        first, second = (max(len(row[column]) for row in table) for column in (0, 1))
        lines = [f"{name:{first}}  {x:{second}}  {weight}".rstrip() for name, x, weight in table]
        return "\n".join([*lines, *self._left_out()])

    def _left_out(self) -> list[str]:
        dropped = [
            seen - len(self[name]["x"]) for name, seen in self.rows_seen.items() if name in self
        ]
        lines = []
        if any(dropped):
            lines.append(
                f"Rows dropped: up to {max(dropped):,} a layer, in {sum(map(bool, dropped)):,} of "
                f"{len(self):,} layers. max_rows=None keeps all."
            )
        if self.never_called:
            lines.append(f"Linear layers never called: {_some(self.never_called)}.")
        if others := [f"{name} {shape}" for name, shape in self.not_covered.items()]:
            lines.append(f"Other weights, not covered: {_some(others)}.")
        if self.not_plain:
            lines.append(f"Attention's own mask, bias or cap, not kept: {_some(self.not_plain)}.")
        return lines or ["Nothing was left out."]


def capture(model: nn.Module, /, *args: Any, max_rows: int | None = 512, **kwargs: Any) -> Capture:
    """Run model(*args, **kwargs) once, in eval mode, and give each linear layer's x and weight.

    x holds `max_rows` rows drawn from all that the layer saw, the largest among them, or all with
    None. Rows that the model's mask marks as padding are left out. Both are on the CPU, and a
    weight that was there already shares the model's memory.

    The result's `attention` has each attention's query, key and value [heads, T, D], after any
    rotary embedding: of the batch's first sequence, the last `max_rows` queries and all the keys.
    """
    if not isinstance(model, nn.Module):
        raise LabError(f"capture takes an nn.Module and its inputs, not a {type(model).__name__}.")
    if max_rows is not None and (not isinstance(max_rows, Integral) or max_rows < 1):
        raise LabError(f"max_rows is {max_rows!r}. Give a whole number from 1, or None for all.")
    padding = Padding.of(model, args, kwargs)
    heads = AttentionRecorder(max_rows, padding.real_rows)
    recorder = _Recorder(max_rows, padding, heads)
    with ExitStack() as stack:
        for name, module in model.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                enter = partial(heads.enter, name)
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                stack.enter_context(module.register_forward_hook(heads.leave, always_call=True))
                if DEFAULT.experts in dict(module.named_children()):
                    see = partial(recorder.routed.enter, name)
                    stack.enter_context(module.register_forward_pre_hook(see, with_kwargs=True))
            if is_linear(module) or isinstance(module, nn.MultiheadAttention):
                hook = partial(recorder.before_call, name)
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        # Compiled code would not run hooks that were added after it was compiled.
        with evaluating(model), torch.no_grad(), torch.compiler.set_stance("force_eager"), recorder:
            model(*args, **kwargs)

    found = Capture()
    for name, layer in recorder.layers.items():
        found[name] = layer.take_tensors(name or type(model).__name__)
        found.rows_seen[name] = layer.seen
    found.never_called = [name for name in _layer_names(model) if name not in recorder.called]
    found.not_covered = _other_weights(model, recorder.called - found.keys())
    found.attention, found.not_plain = Attentions(heads.found), heads.not_plain
    if not found:
        raise LabError(
            f"{type(model).__name__} called no nn.Linear, Conv1D or nn.MultiheadAttention on "
            "these inputs. Pass a float model that has some, and not its TorchScript or export."
        )
    return found


@dataclass(frozen=True, eq=False)
class Padding:
    """Masks that are true at real tokens, and laid out as the model's activations are."""

    source: Tensor | None
    target: Tensor | None
    targets: re.Pattern[str] | None  # matches the layers that work on another sequence

    @staticmethod
    def of(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Padding":
        """Find the masks among the arguments of a model's call."""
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
        if mask is None or x.shape[:-1] not in (mask.shape, (mask.numel(),)):
            return rows
        return rows[mask.flatten().to(rows.device)]


class _RoutedRows:
    """Finds padding among a routed expert's rows, which are its block's in no fixed order."""

    def __init__(self, padding: Padding) -> None:
        self.padding = padding
        self.keys: tuple[Tensor, Tensor] | None = None  # of the block's rows, and of its real ones
        self.real: dict[str, Tensor] = {}  # by expert; its later layers see the same tokens

    @standard_defaults()
    def enter(self, name: str, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        """Note the input of a block that holds routed experts."""
        self.keys, self.real = None, {}
        if given := [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]:
            rows = given[0].detach().reshape(-1, given[0].shape[-1])
            real = self.padding.real_rows(name, given[0].detach())
            self.keys = (_keys(rows), _keys(real)) if len(real) < len(rows) else None

    def real_rows(self, name: str, x: Tensor) -> Tensor:
        """Return x [..., K] as rows [M, K], without those that stem from padding."""
        rows = x.reshape(-1, x.shape[-1])
        if self.keys is None:
            return rows
        keys, expert = _keys(rows), re.sub(r"(.*\.\d+)\..*", r"\1", name)
        if torch.isin(keys, self.keys[0]).all():
            self.real[expert] = torch.isin(keys, self.keys[1])
        real = self.real.get(expert)
        return rows if real is None or len(real) != len(rows) else rows[real.to(rows.device)]


def _keys(rows: Tensor) -> Tensor:
    """Hash the bits of each row [M, K] to an int64. Integer sums do not depend on their order."""
    bits = rows.to("cpu", torch.float32).contiguous().view(torch.int32).long()
    factors = torch.randint(2**31, bits.shape[1:], generator=torch.Generator().manual_seed(0))
    return (bits * factors).sum(1)


def _mask(given: dict[str, Any], names: tuple[str, ...], is_turned: bool) -> Tensor | None:
    for name in names:
        mask = given.get(name)
        if isinstance(mask, Tensor) and mask.dim() <= 2:
            marks_padding = "padding" in name or bool((mask.to(torch.float32) < 0).any())
            real = mask == 0 if marks_padding else mask != 0
            return real.t() if is_turned else real
    return None


@dataclass
class _Layer:
    weight: Tensor
    pieces: list[Tensor] = field(default_factory=list)
    seen: int = 0
    # Each row draws a lot, and the highest stay. Layers that see the same rows draw the same.
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))
    lots: list[Tensor] = field(default_factory=list)

    def add(self, rows: Tensor, limit: int | None) -> None:
        self.seen += len(rows)
        self.pieces.append(rows.to("cpu", copy=True))
        self.lots.append(torch.rand(len(rows), generator=self.generator))
        if limit is not None and self.seen > limit:
            held, lots = torch.cat(self.pieces), torch.cat(self.lots)
            favoured = lots.index_fill(0, held.abs().amax(1).argmax(), torch.inf)
            kept = favoured.topk(limit).indices.sort().values
            self.pieces, self.lots = [held[kept]], [lots[kept]]

    def take_tensors(self, name: str) -> dict[str, Tensor]:
        x = torch.cat(self.pieces)
        self.pieces.clear()  # or every layer's rows would be held twice
        part = f", {len(x):,} of {self.seen:,} rows, with the largest" if len(x) < self.seen else ""
        vars(x)["labkit_label"] = f"{name} x{part}"
        vars(self.weight)["labkit_label"] = f"{name} weight"
        return {"x": x, "weight": self.weight}


class _Recorder(TorchFunctionMode):
    """Sees linear layers through hooks, and attention's projections through its one function.

    While any such mode is on, torch's attention and encoders leave their fused fast paths.
    """

    def __init__(self, max_rows: int | None, padding: Padding, heads: AttentionRecorder) -> None:
        super().__init__()
        self.max_rows, self.padding, self.heads = max_rows, padding, heads
        self.routed = _RoutedRows(padding)
        self.layers: dict[str, _Layer] = {}
        self.called: set[str] = set()
        self.attention: tuple[str, bool] | None = None  # the running one's name and batch_first

    def before_call(self, name: str, module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if isinstance(module, nn.MultiheadAttention):
            self.attention = name, module.batch_first
        elif given := [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]:
            self.keep(name, given[0], module.weight, partial(weight_of, module))

    @standard_defaults()
    def keep(self, name: str, x: Tensor, stored: Tensor, fetch: Callable[[], Tensor]) -> None:
        if stored.is_meta or x.is_nested or x.layout != torch.strided:
            raise LabError(
                f"{name!r} has a meta weight, or a nested or sparse input. Load the whole model, "
                "and pass dense tensors."
            )
        if not x.numel():  # an expert may get no tokens
            return
        self.called.add(name)
        layer = self.layers.get(name) or _Layer(fetch())
        if layer.weight.shape[1:] != x.shape[-1:]:  # such as a subclass with packed codes
            return
        finder = self.routed if DEFAULT.kind_of(name) == "routed expert" else self.padding
        if len(rows := finder.real_rows(name, x.detach())):
            self.layers[name] = layer
            layer.add(rows, self.max_rows)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.multi_head_attention_forward or self.attention is None:
            result = func(*args, **(kwargs or {}))
            self.heads.see(func, args, kwargs or {}, result)
            return result
        (owner, batch_first), self.attention = self.attention, None
        given = inspect.signature(func).bind(*args, **(kwargs or {})).arguments
        if given.get("use_separate_proj_weight"):
            weights = [given[f"{name}_weight"] for name in _PROJECTIONS[:3]]
        else:
            weights = list(given["in_proj_weight"].chunk(3))
        # The function never gives out_proj's input, except through an identity in its place.
        out, bias = given["out_proj_weight"], given["out_proj_bias"]
        identity = torch.eye(out.shape[1], dtype=out.dtype, device=out.device)
        given.update(out_proj_weight=identity, out_proj_bias=None)
        mixed, scores = func(**given)
        inputs = given["query"], given["key"], given["value"], mixed
        for name, x, weight in zip(_PROJECTIONS, inputs, [*weights, out], strict=True):
            ordered = x.transpose(0, 1) if batch_first and x.dim() == 3 else x
            self.keep(_child(owner, name), ordered, weight, weight.detach().cpu)
        return functional.linear(mixed, out, bias), scores


def _layer_names(model: nn.Module) -> list[str]:
    names = []
    for name, module in model.named_modules():
        if isinstance(module, nn.MultiheadAttention):
            names += [_child(name, projection) for projection in _PROJECTIONS[:3]]
        elif is_linear(module):
            names.append(name)
    return names


def _other_weights(model: nn.Module, misfits: set[str]) -> dict[str, list[int]]:
    """Return the matrices and larger of no linear layer, or of one that does not fit its x."""
    known = {
        id(weight)
        for name, module in model.named_modules()
        if (is_linear(module) or isinstance(module, nn.MultiheadAttention)) and name not in misfits
        for weight in module.parameters()
    }
    others = [
        (name, weight)
        for name, weight in model.named_parameters()
        if id(weight) not in known and not nn.parameter.is_lazy(weight)
        if weight.squeeze().dim() > 1 or name.rpartition(".")[0] in misfits
    ]
    others.sort(key=lambda pair: -pair[1].numel())
    return {name: list(weight.shape) for name, weight in others}


def _child(parent: str, name: str) -> str:
    return f"{parent}.{name}" if parent else name


def _nearest(name: object, names: list[str]) -> str:
    near = [known for known in names if str(name) in known]
    near = near or difflib.get_close_matches(str(name), names) or names
    return _some([repr(known) for known in near])


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(names[:_NAMES_SHOWN]) + more
