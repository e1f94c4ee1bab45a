"""What running an export showed, and whether that points to the checkpoint or the engine."""

import math
from dataclasses import asdict, dataclass
from typing import Any

_SHOWN = 10  # suspects in the text
_LARGE_KL = 0.1  # nats a token, or about a tenth more perplexity
_SMALL_KL = 0.02  # what sound 8-bit exports lose; only under it is a checkpoint cleared


@dataclass(frozen=True)
class Suspect:
    name: str
    message: str

    def __repr__(self) -> str:
        return f"{self.name}: {self.message}"


@dataclass(frozen=True)
class Evaluation:
    checkpoint: str
    against: str | None
    origin: str  # modelled or measured, and on which chip
    dtype: str
    tokens: int
    vocabulary: int
    perplexity: dict[str, float | None]  # "float", which needs `against`, and "quantized"
    kl: float | None  # in nats per token
    quantized_share: float  # of the linear layers' and experts' weights
    prompt: str
    generated: str  # what follows the prompt
    suspects: list[Suspect]  # worst first
    mismatch: str  # why layers could not be compared, or ""
    partly_float: bool  # whether something that is stored quantized ran in float
    drift: dict[str, float]  # the median token's relative error after each block
    audit_errors: list[str]
    notes: list[str]

    @property
    def faulty(self) -> bool:
        """Say whether the verdict suspects the checkpoint."""
        return self._suspicion() is not None

    @property
    def verdict(self) -> str:
        """Say in a sentence whether to suspect the checkpoint or the engine."""
        if suspicion := self._suspicion():
            return f"Suspect the checkpoint: {suspicion}."
        if self.kl is None:
            return (
                "Undecided without the float model: the audit finds no error, so suspect the "
                "engine if it serves much worse than this, and the checkpoint if this is bad too."
            )
        if self.mismatch and self.kl > _SMALL_KL:
            return f"Undecided: KL is {self.kl:.3g}, but {self.mismatch}, so no layer can be named."
        if self.kl > _SMALL_KL:
            return f"Undecided: {self._unexplained()}."
        near = f"the checkpoint is near the float model (KL {self.kl:.2g})"
        if self.partly_float:
            return f"Undecided: {near}, but some of what it quantizes ran in float; see the notes."
        if self.mismatch:
            return f"On this text {near}, though {self.mismatch}, so no layer was checked."
        return (
            f"If it serves badly, suspect the engine or its settings: on this text {near}, and no "
            "damaged layer was found."
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"verdict": self.verdict, "faulty": self.faulty}

    def __repr__(self) -> str:
        figures = f"Perplexity {self.perplexity['quantized']:,.5g}"
        if self.kl is not None:
            figures += f", against {self.perplexity['float']:,.5g} in float; KL {self.kl:.3g}"
        lines = [
            f"{self.checkpoint} in {self.dtype}, {self.origin}",
            f"{figures}, on {self.tokens:,} tokens.",
            f"{self.quantized_share:.1%} of the linear layers' weights are quantized.",
            f"It continues {self.prompt!r} with {self.generated!r}.",
            *_listed("Suspects, worst first", self.suspects, _SHOWN),
            *_listed("Audit errors", self.audit_errors, 3),
            self.verdict,
            *_listed("Notes", self.notes, len(self.notes)),
        ]
        return "\n".join(lines)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _suspicion(self) -> str | None:
        """Return the reason to suspect the checkpoint, if there is one."""
        if self.suspects:
            more = f" and {len(self.suspects) - 1:,} more" if self.suspects[1:] else ""
            first = self.suspects[0].name
            return f"with no engine involved, it departs from the float model at {first}{more}"
        if self.audit_errors:
            return (
                f"its audit finds {len(self.audit_errors):,} error(s) for this chip and dtype, so "
                "mend those before you blame the engine"
            )
        perplexity = self.perplexity["quantized"]
        if perplexity is None or not math.isfinite(perplexity):
            return f"in {self.dtype} it overflows with no engine involved"
        if self.kl is None and perplexity > self.vocabulary / 2:  # a blind guess scores all of it
            return (
                "with no engine involved, it predicts this text hardly better than a blind guess, "
                "which is a fault unless the float model is as bad"
            )
        if self.kl is not None and self.kl > _LARGE_KL and not self.mismatch:
            return self._unexplained()
        return None

    def _unexplained(self) -> str:
        errors = [0.0, *self.drift.values()]
        growth = {block: errors[at + 1] - errors[at] for at, block in enumerate(self.drift)}
        return (
            f"with no engine involved KL is {self.kl:.3g}, which no single layer explains. The "
            f"error grows most in {max(growth, key=growth.__getitem__)}, so calibrate again or "
            "try a gentler plan"
        )


def _listed(title: str, items: list[Any], most: int) -> list[str]:
    rest = [f"  and {len(items) - most:,} more"] if len(items) > most else []
    return [f"{title}:", *(f"  - {item}" for item in items[:most]), *rest] if items else []
