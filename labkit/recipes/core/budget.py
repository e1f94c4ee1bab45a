"""The error budget: a layer's output error as five terms that add up to it exactly.

Each term is the difference between two float64 products that differ in one thing, so the sum
telescopes from the reference to the chip's output.
"""

from dataclasses import dataclass

from torch import Tensor

from labkit.ops.core.operator import Stages


@dataclass(frozen=True, eq=False)
class Budget:
    error: Tensor  # [M, N] output minus reference
    terms: dict[str, Tensor]  # each [M, N]

    def shares(self, counts: Tensor | None = None) -> dict[str, float]:
        """Each term's projection on the total error. They sum to 1, though energies do not."""
        weighted = (self.error if counts is None else self.error * counts).reshape(-1)
        total = float(weighted @ self.error.reshape(-1)) or 1.0
        return {name: float(weighted @ t.reshape(-1)) / total for name, t in self.terms.items()}


def error_budget(
    reference: Tensor, x: Tensor, weight: Tensor, stored_weight: Tensor, trace: Stages
) -> Budget:
    """All in float64. x and the weight are those after any smoothing or rotation."""
    clipped = reference
    if "x_low" in trace:
        excess = x.clamp(trace["x_low"], trace["x_high"]) - x
        if len(columns := excess.any(0).nonzero()[:, 0]):
            clipped = reference + excess[:, columns] @ weight[:, columns].T
    rounded_x = trace["x_seen"] @ weight.T
    rounded_both = trace["x_seen"] @ stored_weight.T
    scaled, y = trace["scaled"].double(), trace["y"].double()
    terms = {
        "activation rounding": rounded_x - clipped,
        "activation clipping": clipped - reference,
        "weight rounding": rounded_both - rounded_x,
        "scale truncation": scaled - rounded_both,
        "output cast": y - scaled,
    }
    return Budget(y - reference, terms)
