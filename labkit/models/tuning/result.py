"""What tuning found."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from labkit.data.documents import read_stored, stamp
from labkit.models.plans.plan import Plan

VERSION = 1


class Point(BaseModel):
    """One plan, on the way from the smallest to the most accurate."""

    model_config = ConfigDict(frozen=True)

    plan: Plan  # without its calibration texts, which all points share
    groups: dict[str, str]  # the label of each fused group's choice, or "float"
    shares: dict[str, float]  # of the weights, by the same labels
    size_bytes: int
    estimated_kl: float  # on the calibration text
    kl: float  # measured on the other text
    perplexity: float

    @property
    def float_share(self) -> float:
        return self.shares.get("float", 0.0)


class Tuned(BaseModel):
    """The chosen plan, with the others that were measured."""

    model_config = ConfigDict(frozen=True)

    model: str
    origin: str
    dtype: str
    max_kl: float
    tokens: int
    calibration: tuple[str, ...]
    float_perplexity: float
    float_bytes: int
    points: list[Point] = Field(min_length=1)  # the cheapest first
    chosen: int
    notes: list[str]  # what was left out, or could not be offered

    def __repr__(self) -> str:
        point = self.points[self.chosen]
        shares = [f"{share:7.1%}  {label}" for label, share in point.shares.items()]
        title = f"A plan for {self.model} in {self.dtype}, {self.origin}"
        smoothing = (
            f"smoothed with alpha {point.plan.smooth:g}" if point.plan.smooth else "unsmoothed"
        )
        heading = f"Shares of the weights, {smoothing}:"
        return "\n".join([title, self.summary, heading, *shares, *self.notes])

    __str__ = __repr__

    @property
    def plan(self) -> Plan:
        return self.plan_at(self.chosen)

    @property
    def kl(self) -> float:
        return self.points[self.chosen].kl

    @property
    def met(self) -> bool:
        return self.kl <= self.max_kl

    @property
    def perplexity(self) -> dict[str, float]:
        return {"float": self.float_perplexity, "quantized": self.points[self.chosen].perplexity}

    @property
    def float_share(self) -> float:
        return self.points[self.chosen].float_share

    @property
    def summary(self) -> str:
        point = self.points[self.chosen]
        verdict = f"It meets the target of {self.max_kl:g}"
        if not self.met:
            verdict = f"No plan meets the target of {self.max_kl:g}. This is the nearest"
        return (
            f"{verdict}: KL {point.kl:.3g} on {self.tokens:,} tokens of other text, where "
            f"{point.estimated_kl:.3g} was estimated. Perplexity {self.float_perplexity:.2f} in "
            f"float and {point.perplexity:.2f} quantized. It quantizes {1 - point.float_share:.1%} "
            f"of the weights, and takes {point.size_bytes / self.float_bytes:.0%} of the bytes."
        )

    def plan_at(self, index: int) -> Plan:
        return replace(self.points[index].plan, calibration=self.calibration)

    def save(self, path: str | os.PathLike[str]) -> list[Path]:
        """Write msModelSlim's YAML, and its calibration data beside it. Returns both paths."""
        return self.plan.save(path)

    def to_dict(self) -> dict[str, Any]:
        headline = ("met", "kl", "perplexity", "float_share")
        found = {name: getattr(self, name) for name in headline}
        found["quantized_share"] = 1 - self.float_share
        return stamp("tuning", VERSION) | found | self.model_dump()


def as_tuned(source: Tuned | Path | dict[str, Any]) -> Tuned:
    """From what `tune` returned, or its JSON."""
    return source if isinstance(source, Tuned) else read_stored(source, Tuned, "tuning", VERSION)
