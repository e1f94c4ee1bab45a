"""Keep the queries, keys and values that a running model hands to its attention."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from labkit.metrics import sqnr_db
from labkit.quant.attention import probabilities
from labkit.torch_defaults import standard_defaults

_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_SOFTMAXES = (functional.softmax, torch.softmax, Tensor.softmax)
_OPERANDS = ("query", "key", "value")
_CHECKED_QUERIES = 16  # at each end, where a causal mask and a window show most
# Plain attention is taken to be the model's own if it agrees this well, by bytes to a value.
_AGREEMENT_DB = {2: 20, 4: 60, 8: 60}


class AttentionRecorder:
    """Sees torch's attention function, and attention written as matmul, softmax and matmul."""

    def __init__(self, max_queries: int | None, real_rows: Callable[[str, Tensor], Tensor]) -> None:
        self.max_queries, self.real_rows = max_queries, real_rows
        self.found: dict[str, dict[str, Any]] = {}
        self.not_plain: list[str] = []
        self.running: list[tuple[str, nn.Module]] = []  # the innermost last
        self.scored: tuple[Tensor, Tensor] | None = None  # the last matmul's query and key
        self.has_softmax = False

    def enter(self, name: str, module: nn.Module, args: Any) -> None:
        """Note that a module starts to run."""
        self.running.append((name, module))

    def leave(self, module: nn.Module, args: Any, output: Any) -> None:
        """Note that the innermost module has ended."""
        self.running.pop()

    def see(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        """Take note of one of torch's calls, which gave `result`."""
        if not self.running:
            return
        if func is functional.scaled_dot_product_attention:
            given = dict(zip(_OPERANDS, args, strict=False)) | kwargs
            self._keep([*(given[name] for name in _OPERANDS), result], kwargs.get("scale"))
        elif func in _SOFTMAXES:
            self.has_softmax = True
        elif func in _MATMULS and len(args) == 2 and args[0].dim() == args[1].dim() == 4:
            if self.scored and self.has_softmax:
                scale = getattr(self.running[-1][1], "scaling", None)  # transformers' name
                self._keep([*self.scored, args[1], result], scale)
                self.scored = None
            else:
                self.scored, self.has_softmax = (args[0], args[1].mT), False

    @standard_defaults()
    def _keep(self, tensors: list[Tensor], scale: float | None) -> None:
        """Keep the first sequence of query, key, value and output [batch, heads, T, D]."""
        name, module = self.running[-1]
        if name in self.found or not _is_attention(*tensors):
            return
        queries = self._real_tokens(f"{name}.q_proj", tensors[0])
        keys = self._real_tokens(f"{name}.k_proj", tensors[1])
        if not len(queries) or not len(keys):
            return
        kept = queries[-(self.max_queries or len(queries)) :]
        query, key, value, output = (
            tensor[0].detach().cpu()[:, tokens]
            for tensor, tokens in zip(tensors, (kept, keys, keys, kept), strict=True)
        )
        notes = []
        if len(tensors[0]) > 1:
            notes.append(f"first of {len(tensors[0]):,} sequences")
        if len(kept) < len(queries):
            notes.append(f"last {len(kept):,} of {len(queries):,} queries")
        # transformers repeats a shared key head, or for one token stacks its queries as tokens.
        group = getattr(module, "num_key_value_groups", 1)
        if group > 1 and len(query) == len(key):
            if all(part[::group].repeat_interleave(group, 0).equal(part) for part in (key, value)):
                key, value = key[::group].clone(), value[::group].clone()
            elif query.shape[1] == group:
                query, output = (part.flatten(0, 1)[:, None] for part in (query, output))
        factor = scale * math.sqrt(query.shape[2]) if isinstance(scale, int | float) else 1.0
        if not math.isclose(factor, 1):
            query = query.float() * factor
            notes.append(f"times {factor:.4g} for the model's own scale")

        causal_db, full_db = (_agreement_db(query, key, value, output, c) for c in (True, False))
        if not max(causal_db, full_db) >= _AGREEMENT_DB[output.itemsize]:
            self.not_plain.append(name)
            notes.append("without the model's own mask, bias or cap")
        found: dict[str, Any] = {"query": query, "key": key, "value": value}
        for operand, tensor in found.items():
            vars(tensor)["labkit_label"] = f"{name} {operand}".strip()
        vars(query)["labkit_label"] += "".join(f", {note}" for note in notes)
        if full_db > causal_db:
            found["causal"] = False
        self.found[name] = found

    def _real_tokens(self, name: str, tensor: Tensor) -> Tensor:
        """Return the positions in the first sequence that are not padding."""
        batch, _, tokens, _ = tensor.shape
        real = self.real_rows(name, torch.arange(batch * tokens).reshape(batch, tokens, 1))
        return real[real < tokens]


def _is_attention(query: Tensor, key: Tensor, value: Tensor, output: Tensor) -> bool:
    """Say whether these are dense floats, shaped as attention's operands and output are."""
    for tensor in (query, key, value, output):
        if tensor.is_nested or tensor.is_meta or not tensor.is_floating_point():
            return False
        if tensor.dim() != 4 or not tensor.numel():
            return False
    fits = key.shape[1:3] == value.shape[1:3] and query.shape[1:3] == output.shape[1:3]
    return fits and query.shape[1] % key.shape[1] == 0


def _agreement_db(query: Tensor, key: Tensor, value: Tensor, output: Tensor, causal: bool) -> float:
    """Return how well plain attention gives the model's output, on the first and last queries."""
    queries, keys = query.shape[1], key.shape[1]
    if causal and queries > keys:
        return -math.inf
    rows = torch.arange(queries)
    rows = rows[(rows < _CHECKED_QUERIES) | (rows >= queries - _CHECKED_QUERIES)]
    hidden = torch.arange(keys) > (rows + keys - queries)[:, None] if causal else None
    grouped = query[:, rows].double().unflatten(0, (len(key), -1))
    plain = probabilities(grouped, key.double()[:, None], hidden) @ value.double()[:, None]
    return sqnr_db(output[:, rows], plain.flatten(0, 1))
