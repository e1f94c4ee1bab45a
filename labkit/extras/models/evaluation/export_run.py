"""Run exports through the same windows a block at a time, beside one pass of the float model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from labkit.errors import LabError
from labkit.extras.checkpoints.faults import Fault
from labkit.extras.checkpoints.reader import natural_order
from labkit.extras.models.devices import placed, true_float32
from labkit.extras.models.evaluation import source_check
from labkit.extras.models.evaluation.rotated_source import RotatedSource, rotated_source
from labkit.extras.models.evaluation.served_export import Export, continuation
from labkit.extras.models.evaluation.source_check import BlockComparison, Ranges, recorded_step
from labkit.extras.models.model import CPU, Flows, Model
from labkit.extras.models.ranks import check_same, gathered, own_part
from labkit.extras.models.score import Score, score_windows
from labkit.extras.models.texts import count_tokens
from labkit.progress import progress_bar

_SAME_STATE = 1e-3  # a relative error; float32 leaves about 1e-6


@dataclass(eq=False)
class ExportRun:
    """What running one export showed."""

    score: Score = field(default_factory=Score)  # without a float model, it is against itself
    faults: dict[str, Fault] = field(default_factory=dict)  # against the float model's tensors
    drift: dict[str, float] = field(default_factory=dict)
    mismatch: str = ""  # why `faults` and `drift` say nothing about single layers
    rotated: bool | None = None  # None if there is no telling
    generated: str = ""
    kl_as_meant: float | None = None


@dataclass(eq=False)
class _Runner:
    """An export on its way through the blocks."""

    export: Export
    flows: Flows
    rotated: RotatedSource | None  # its blocks are compared with this, but the KL never is
    turned: Flows  # of that model
    run: ExportRun = field(default_factory=ExportRun)

    def compare(self, stage: str, source: Model, floats: Flows, ranges: Ranges) -> None:
        """Run a stage, and compare it with that of `source`, which is loaded and has been run."""
        model = self.export.model
        with self.export.served(stage) as block:
            self.flows = model.step_all(stage, self.flows)
            BlockComparison(source, model, stage, block, ranges, self.run.faults).run()
        self.run.drift[stage] = _drift(self.flows, floats)


def run_exports(
    exports: Sequence[Export],
    exact: Model | None,
    judged: Sequence[Tensor],
    prompt: Tensor,
    device: torch.device = CPU,
) -> list[ExportRun]:
    """Run windows [1, T] through each export, and once through the float model if there is one."""
    check_same("their tokens", [ids.tolist() for ids in (prompt, *judged)])
    check_same("their float model", exact.fingerprint() if exact else None)
    check_same("their exports", [export.fingerprint() for export in exports])
    own = {at: judged[at] for at in own_part([ids.numel() for ids in judged])}
    with true_float32(device):
        runners = [_runner(export, exact, own, device) for export in exports]
        if exact:
            _run_beside(placed(exact, device), runners, own)
        else:
            for runner in runners:
                runner.run.score = _run_alone(runner.export, own, None, {})
        for runner in runners:
            runner.run.generated = continuation(runner.export, prompt, count_tokens(judged))
    return [runner.run for runner in runners]


def _runner(
    export: Export, exact: Model | None, windows: dict[int, Tensor], device: torch.device
) -> _Runner:
    rotated = rotated_source(exact, export) if exact else None
    if rotated:
        rotated = replace(rotated, model=placed(rotated.model, device))
    export = replace(export, model=placed(export.model, device))
    flows = export.model.enter_all(windows) if exact else {}
    return _Runner(export, flows, rotated, rotated.model.enter_all(windows) if rotated else {})


def _run_beside(exact: Model, runners: Sequence[_Runner], windows: dict[int, Tensor]) -> None:
    """Take the float model and every export through each block in turn, and then score them."""
    floats = exact.enter_all(windows)
    source_check.check_finite(exact)
    plain = [runner for runner in runners if not runner.rotated]
    for stage in progress_bar(exact.stages, "Running", unit="block"):
        with exact.loaded(stage):
            with_cache = any(runner.export.has_int8_cache for runner in plain)
            floats, ranges = recorded_step(exact, stage, floats, with_cache=with_cache)
            for runner in plain:
                runner.compare(stage, exact, floats, ranges)
        for runner in runners:
            if runner.rotated:
                _compare_rotated(runner, runner.rotated.model, stage)
    scores = score_windows(exact, floats, [(each.export.model, each.flows) for each in runners])
    if not math.isfinite(scores[0].perplexity["float"]):
        raise LabError(
            f"The float model {source_check.shown_name(exact)} gives NaN or inf on this "
            "text, so nothing can be judged against it. Check its config and its weights."
        )
    for runner, score in zip(runners, scores, strict=True):
        runner.run.score = score
        _conclude(runner, exact, floats)
        if not runner.export.misloaded.keys().isdisjoint(runner.export.model.layers):
            meant = replace(runner.export, as_meant=True)
            runner.run.kl_as_meant = _run_alone(meant, windows, exact, floats).kl


def _compare_rotated(runner: _Runner, source: Model, stage: str) -> None:
    with source.loaded(stage):
        runner.turned, ranges = recorded_step(
            source, stage, runner.turned, with_cache=runner.export.has_int8_cache
        )
        runner.compare(stage, source, runner.turned, ranges)


def _run_alone(
    export: Export, windows: dict[int, Tensor], exact: Model | None, floats: Flows
) -> Score:
    """Run an export, and score it against the float model's last states, or else its own."""
    model = export.model
    flows = model.enter_all(windows)
    for stage in progress_bar(model.stages, "Running", unit="block"):
        with export.served(stage):
            flows = model.step_all(stage, flows)
    return score_windows(exact or model, floats if exact else flows, [(model, flows)])[0]


def _conclude(runner: _Runner, exact: Model, floats: Flows) -> None:
    """Compare what is outside the blocks, and decide whether the comparison holds."""
    run, model, rotated = runner.run, runner.export.model, runner.rotated
    source = rotated.model if rotated else exact
    in_blocks = sorted(run.faults.items(), key=lambda item: natural_order(item[0]))
    run.faults = dict(in_blocks) | source_check.outside_blocks(source, model)
    run.mismatch = source_check.mismatch(source, runner.export, run.faults)
    if rotated:
        turned = {at: replace(f, hidden=f.hidden @ rotated.hidden) for at, f in floats.items()}
        if _drift(runner.turned, turned) > _SAME_STATE:
            run.mismatch = (
                f"the export is rotated in a way that is not known for {model.model_type}"
            )
    if rotated or not run.mismatch:
        run.rotated = rotated is not None


def _drift(flows: Flows, floats: Flows) -> float:
    """Return the median token's relative error, over every rank's windows."""
    pairs = ((flow.hidden, floats[at].hidden) for at, flow in flows.items())
    own = [((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).flatten() for ours, theirs in pairs]
    errors = torch.cat([window for part in gathered(own) for window in part])
    return float(errors.nan_to_num(torch.inf, torch.inf).median())
