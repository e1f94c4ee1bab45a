"""How well a model predicts a text, and how far it is from the float model."""

from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass
class Score:
    """Sums over the windows that were added."""

    totals: Tensor = field(default_factory=lambda: torch.zeros(3, dtype=torch.float64))
    predictions: int = 0

    def add(self, exact: Tensor, quantized: Tensor, ids: Tensor) -> None:
        """From the two models' logits [T, vocabulary] for ids [1, T]."""
        pieces = (tensor.split(8) for tensor in (exact[:-1], quantized[:-1], ids[0, 1:, None]))
        for first, second, targets in zip(*pieces, strict=True):
            p, q = first.log_softmax(-1), second.log_softmax(-1)
            kl = (p.exp() * (p - q)).masked_fill(p.isinf(), 0).sum()
            losses = -p.gather(1, targets).sum(), -q.gather(1, targets).sum()
            self.totals += torch.stack([*losses, kl])
        self.predictions += ids.shape[1] - 1

    @property
    def perplexity(self) -> dict[str, float]:
        exact, quantized = (self.totals[:2] / self.predictions).exp().tolist()
        return {"float": exact, "quantized": quantized}

    @property
    def kl(self) -> float:
        """In nats per token. A model that overflows is infinitely far."""
        return float((self.totals[2] / self.predictions).nan_to_num(torch.inf, torch.inf))
