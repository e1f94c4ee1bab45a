"""Run an export as it would be served, beside the float model if there is one."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.backends import choose_backend
from labkit.ascend.backends.base import Backend
from labkit.ascend.formats.records import dtype_name
from labkit.errors import LabError
from labkit.extras.checkpoints.audit import audit
from labkit.extras.checkpoints.folder import Folder, read_folder
from labkit.extras.models.evaluating import kinship
from labkit.extras.models.evaluating.comparing import Comparison
from labkit.extras.models.evaluating.export import Export, has_tokenizer, open_export
from labkit.extras.models.evaluating.faults import Fault
from labkit.extras.models.evaluating.generating import continuation, prompt_ids
from labkit.extras.models.evaluating.ranges import recording
from labkit.extras.models.evaluating.result import Evaluation, Suspect
from labkit.extras.models.quantizing.sizes import weight_share
from labkit.extras.models.running.loading import open_model
from labkit.extras.models.running.model import Flow, Model
from labkit.extras.models.running.scores import Score
from labkit.extras.models.running.texts import (
    Text,
    check_sizes,
    count_tokens,
    texts_of,
    window_for,
    windows,
)
from labkit.files.tensors import read_dtype
from labkit.progress import progress_bar
from labkit.torch_defaults import standard_defaults

PROMPT = "The capital of France is"
_LEFT_OUT = (
    "No server was run. Norms, attention and float layers ran in float32 on the CPU, and nothing "
    "was split across devices."
)


@dataclass(eq=False)
class _Run:
    score: Score = field(default_factory=Score)
    faults: dict[str, Fault] = field(default_factory=dict)
    drift: dict[str, float] = field(default_factory=dict)


@standard_defaults()
@torch.no_grad()
def evaluate(
    folder: str | os.PathLike[str],
    against: Any = None,
    *,
    text: Text = None,
    tokens: int = 4096,
    window: int | None = None,
    prompt: str = PROMPT,
    chip: str | None = None,
    dtype: Any = None,
    tokenizer: Any = None,
) -> Evaluation:
    """Run a quantized checkpoint as served, for its perplexity and its words after `prompt`.

    `against` is the float model that it was made from: a Hugging Face name, a folder or a loaded
    model. With it you also get the KL, and `suspects`: the damaged layers, worst first.
    `text` is a string, a list of them, a Path, or None for the bundled one. `window` defaults
    to 512, and `dtype` to the config's. Weights stay on disk, and are run a block at a time.
    """
    index = read_folder(folder)
    check_sizes(window, tokens)
    texts = texts_of(text, "evaluation")
    runs_in = index.dtype if dtype is None else read_dtype(dtype)
    backend = choose_backend(chip, index.home_chip(runs_in))
    export, exact = _open(index, against, tokenizer, backend, runs_in)
    model = export.model
    judged = windows(model, texts, tokens, window_for(model, window, tokens), "evaluation")
    start = prompt_ids(model, prompt)
    errors = audit(folder, chip=chip, dtype=runs_in).errors

    run = _run(export, exact, judged)
    generated = continuation(export, start, count_tokens(judged))
    mismatch = kinship.mismatch(exact, model, run.faults) if exact else ""
    worst_first = sorted(run.faults.items(), key=lambda item: -item[1].error)
    perplexity = run.score.perplexity
    notes = [*sorted(export.notes | export.in_float), *(exact.notes if exact else ()), _LEFT_OUT]
    if mismatch:
        notes.insert(0, f"Layers were not compared, since {mismatch}.")
    return Evaluation(
        checkpoint=kinship.shown_name(model),
        against=kinship.shown_name(exact) if exact else None,
        origin=backend.label,
        dtype=dtype_name(runs_in),
        tokens=count_tokens(judged),
        vocabulary=model.vocabulary,
        perplexity={**perplexity, "float": perplexity["float"] if exact else None},
        kl=run.score.kl if exact else None,
        quantized_share=weight_share(model, export.quantized),
        prompt=prompt,
        generated=generated,
        suspects=[] if mismatch else [Suspect(name, f.message) for name, f in worst_first],
        mismatch=mismatch,
        partly_float=bool(export.in_float),
        drift={} if mismatch else run.drift,
        audit_errors=[f"{error.layer}: {error.message}" for error in errors],
        notes=notes,
    )


def _open(
    index: Folder, against: Any, tokenizer: Any, backend: Backend, dtype: torch.dtype
) -> tuple[Export, Model | None]:
    """The tokenizer is the one given, or else the export's, or else the float model's."""
    if tokenizer is None and not has_tokenizer(index):
        if against is None:
            raise LabError(
                f"{index.path} has no tokenizer. Copy the float model's tokenizer files into it, "
                "or name that model with `against`."
            )
        exact = open_model(against)
        export = open_export(index, backend, dtype, exact.tokenizer)
    else:
        export = open_export(index, backend, dtype, tokenizer)
        if against is None:
            return export, None
        exact = open_model(against, export.model.tokenizer)
    kinship.check_shapes(exact, export.model)
    return export, exact


def _run(export: Export, exact: Model | None, judged: Sequence[Tensor]) -> _Run:
    model, run = export.model, _Run()
    flows = [model.enter(ids) for ids in judged]
    floats = [exact.enter(ids) for ids in judged] if exact else []
    if exact:
        kinship.check_finite(exact)
    for stage in progress_bar(model.stages, "Running", unit="block"):
        with export.served(stage) as block:
            flows = [model.step(stage, flow) for flow in flows]
        if exact:
            with model.loaded(stage), exact.loaded(stage):
                kinship.check_finite(exact, stage)
                with recording(exact, stage, block.cache is not None) as ranges:
                    floats = [exact.step(stage, flow) for flow in floats]
                Comparison(exact, model, stage, block, ranges, run.faults).run()
            run.drift[stage] = _drift(flows, floats)
    for at, flow in enumerate(progress_bar(flows, "Scoring", unit="window")):
        for rows in model.pieces(flow):
            logits = model.logits(flow, rows)
            wanted = exact.logits(floats[at], rows) if exact else logits
            run.score.add(wanted, logits, flow.ids[:, rows])
    if exact:
        if not math.isfinite(run.score.perplexity["float"]):
            raise LabError(
                f"The float model {kinship.shown_name(exact)} gives NaN or inf on this text, so "
                "nothing can be judged against it. Check its config and its weights."
            )
        run.faults |= kinship.outside_blocks(exact, model)
    return run


def _drift(flows: Sequence[Flow], floats: Sequence[Flow]) -> float:
    errors = [
        (ours.hidden - theirs.hidden).norm(dim=-1).flatten() / theirs.hidden.norm(dim=-1).flatten()
        for ours, theirs in zip(flows, floats, strict=True)
    ]
    return float(torch.cat(errors).nan_to_num(torch.inf, torch.inf).median())
