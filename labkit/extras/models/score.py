"""Compare a quantized model's predictions with the float model's, token by token."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from labkit.extras.models.model import Flows, Model
from labkit.extras.models.ranks import gathered
from labkit.progress import progress_bar

_ROWS = 8  # of logits at once, which then stay in the processor's cache


@dataclass(frozen=True, eq=False)
class TokenScores:
    """One window's figures [T - 1]. Element i is of the prediction of token i + 1."""

    kl: Tensor  # in nats, as the losses are
    float_loss: Tensor
    loss: Tensor
    float_choice: Tensor  # the likeliest token
    choice: Tensor
    float_chance: Tensor  # each model's probability of its own choice
    chance: Tensor

    @staticmethod
    def of(exact: Tensor, quantized: Tensor, targets: Tensor) -> "TokenScores":
        """Score the two models' logits [T, vocabulary] for the tokens [T, 1] that came next."""
        p, q = exact.log_softmax(-1), quantized.log_softmax(-1)
        float_top, top = p.max(-1), q.max(-1)
        return TokenScores(
            kl=(p.exp() * (p - q)).masked_fill(p.isinf(), 0).sum(-1),
            float_loss=-p.gather(1, targets)[:, 0],
            loss=-q.gather(1, targets)[:, 0],
            float_choice=float_top.indices,
            choice=top.indices,
            float_chance=float_top.values.exp(),
            chance=top.values.exp(),
        )

    @staticmethod
    def joined(parts: Sequence["TokenScores"]) -> "TokenScores":
        """Put several runs of tokens end to end."""
        columns = zip(*(vars(part).values() for part in parts), strict=True)
        return TokenScores(*map(torch.cat, columns))


@dataclass
class Score:
    """The windows that were added, by their place in the text."""

    windows: dict[int, TokenScores] = field(default_factory=dict)

    def add(self, exact: Tensor, quantized: Tensor, ids: Tensor, window: int = 0) -> None:
        """Add the next tokens of a window, from both logits [T, vocabulary] for ids [1, T]."""
        pieces = (each.split(_ROWS) for each in (exact[:-1], quantized[:-1], ids[0, 1:, None]))
        earlier = [self.windows[window]] if window in self.windows else []
        self.windows[window] = TokenScores.joined([*earlier, *map(TokenScores.of, *pieces)])

    @property
    def tokens(self) -> TokenScores:
        """All windows, end to end."""
        return TokenScores.joined([*self.windows.values()])

    @property
    def perplexity(self) -> dict[str, float]:
        tokens = self.tokens
        losses = {"float": tokens.float_loss, "quantized": tokens.loss}
        return {name: float(loss.double().mean().exp()) for name, loss in losses.items()}

    @property
    def kl(self) -> float:
        """In nats per token. A model that overflows is infinitely far."""
        return float(self.tokens.kl.double().mean().nan_to_num(torch.inf, torch.inf))

    @property
    def top1(self) -> float:
        """The share of tokens at which both models choose alike. One that overflows has none."""
        tokens = self.tokens
        agrees = (tokens.choice == tokens.float_choice) & ~tokens.chance.isnan()
        return float(agrees.double().mean())


def score_windows(
    exact: Model, floats: Flows, others: Sequence[tuple[Model, Flows]]
) -> list[Score]:
    """Score each of the other models on the windows that it ran, from the last stage's outputs.

    A rank gives its own windows, and gets the scores of all.
    """
    scores = [Score() for _ in others]
    for at, flow in progress_bar(floats.items(), "Scoring", unit="window"):
        for rows in exact.pieces(flow):
            logits = exact.logits(flow, rows)
            for score, (model, flows) in zip(scores, others, strict=True):
                if at in flows:
                    own = logits if flows is floats else model.logits(flows[at], rows)
                    score.add(logits, own, flow.ids[:, rows], at)
    return [_merged(parts) for parts in zip(*gathered(scores), strict=True)]


def _merged(parts: Sequence[Score]) -> Score:
    windows = {at: tokens for part in parts for at, tokens in part.windows.items()}
    return Score({at: windows[at] for at in sorted(windows)})
