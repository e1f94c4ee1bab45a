"""Keep of an evaluated export what a tuning's figure needs to set it beside the plans."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict

from labkit.errors import LabError
from labkit.extras.models.evaluation.comparison import MOST_EXPORTS, Comparison
from labkit.extras.models.evaluation.result import Evaluation


class ExportPoint(BaseModel):
    """An export, as `evaluate` ran it."""

    model_config = ConfigDict(frozen=True)

    name: str
    size_bytes: int  # as stored
    weight_only_share: float
    rotated: bool | None = None  # if its evaluation could tell
    kl: float
    tokens: int
    same_text: bool  # whether it was judged on the tuning's own windows
    origin: str
    dtype: str
    faulty: bool  # whether its evaluation suspects it


def export_points(
    evaluations: Mapping[str, Any] | Comparison, judged_sha256: str
) -> list[ExportPoint]:
    """Return a point for each named evaluation, beside a tuning whose windows have this hash."""
    if isinstance(evaluations, Comparison):
        evaluations = {each.checkpoint: each for each in evaluations.exports}
    if not isinstance(evaluations, Mapping) or len(evaluations) > MOST_EXPORTS:
        raise LabError(
            f'Give up to {MOST_EXPORTS} exports by name, such as {{"mine": evaluation}}.'
        )
    return [_point(str(name), found, judged_sha256) for name, found in evaluations.items()]


def _point(name: str, found: Any, judged_sha256: str) -> ExportPoint:
    if not isinstance(found, Evaluation) or found.kl is None:
        raise LabError(f"{name!r} has no KL. Give what evaluate(folder, against=model) returns.")
    return ExportPoint(
        name=name,
        size_bytes=found.size_bytes,
        weight_only_share=found.weight_only_share,
        rotated=found.rotated,
        kl=found.kl,
        tokens=found.tokens,
        same_text=found.judged_sha256 == judged_sha256,
        origin=found.origin,
        dtype=found.dtype,
        faulty=found.faulty,
    )
