"""Attention with quantized operands, in float64, and its error as terms that add up to it."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from labkit.errors import LabError
from labkit.quant.budget import Budget

OPERANDS = ("query", "key", "probability", "value")  # in the order in which attention uses them


@dataclass(frozen=True, eq=False)
class Head:
    """One query head, exact and quantized. All is float64, and each dict is by operand."""

    exact: dict[str, Tensor]  # the probabilities are those of the exact query and key
    given: dict[str, Tensor]  # to its quantizer, whose probabilities have the errors of the two
    quantized: dict[str, Tensor]  # after the round trip
    output: Tensor  # [queries, D]
    budget: Budget

    def change(self, operand: str) -> Tensor:
        """Return how far each of an operand's values is from the exact one, in float32."""
        return (self.quantized[operand] - self.exact[operand]).abs_().float()


def probabilities(query: Tensor, key: Tensor, hidden: Tensor | None) -> Tensor:
    """Return softmax(query @ key.T / sqrt(D)), with zeros where `hidden` is true."""
    scores = (query @ key.mT).div_(math.sqrt(query.shape[-1]))
    if hidden is not None:
        scores.masked_fill_(hidden, -math.inf)
    return scores.softmax(-1)


def quantized_heads(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    quantizers: Mapping[str, Callable[[Tensor], Tensor]],
    *,
    causal: bool,
) -> Iterator[Head]:
    """Run attention on tensors [heads, T, D], and yield each query head in turn.

    A quantizer gets one head of its operand at a time, as a float32 matrix. Neighbouring query
    heads share a key head, and the queries are the last of the keys' tokens. Each term of a budget
    is what quantizing one more operand changes, so the sum telescopes to the error.
    """
    queries, keys = query.shape[1], key.shape[1]
    hidden = None
    if causal:
        hidden = torch.ones(queries, keys, dtype=torch.bool).triu_(keys - queries + 1)

    def round_trip(operand: str, values: Tensor) -> Tensor:
        if operand not in quantizers:
            return values
        try:
            return quantizers[operand](values.float()).double()
        except LabError as error:
            raise LabError(f"{operand}_quantizer: {error}") from error

    for shared, group in enumerate(query.chunk(len(key))):
        k, v = key[shared].double(), value[shared].double()
        k_seen, v_seen = round_trip("key", k), round_trip("value", v)
        for head in group:
            q = head.double()
            q_seen = round_trip("query", q)
            p = probabilities(q, k, hidden)
            p_of_query = probabilities(q_seen, k, hidden) if "query" in quantizers else p
            p_of_both = probabilities(q_seen, k_seen, hidden) if "key" in quantizers else p_of_query
            p_seen = round_trip("probability", p_of_both)
            if hidden is not None:  # a grid without zero must not reveal later tokens
                p_seen.masked_fill_(hidden, 0)
            steps = torch.stack([p @ v, p_of_query @ v, p_of_both @ v, p_seen @ v, p_seen @ v_seen])
            reference, output = steps[0], steps[-1]
            yield Head(
                exact=_by_operand(q, k, p, v),
                given=_by_operand(q, k, p_of_both, v),
                quantized=_by_operand(q_seen, k_seen, p_seen, v_seen),
                output=output,
                budget=Budget(reference, output - reference, _by_operand(*steps.diff(dim=0))),
            )


def _by_operand(*tensors: Tensor) -> dict[str, Tensor]:
    return dict(zip(OPERANDS, tensors, strict=True))
