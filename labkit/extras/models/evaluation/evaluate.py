"""Run exports as they would be served, beside the float model if there is one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.formats.records import dtype_name
from labkit.extras.checkpoints.audit import audit
from labkit.extras.models.devices import choose_device, device_words
from labkit.extras.models.evaluation.candidates import (
    Place,
    Several,
    common_tokens,
    open_all,
    read_folders,
)
from labkit.extras.models.evaluation.comparison import Comparison, compare
from labkit.extras.models.evaluation.export_run import ExportRun, run_exports
from labkit.extras.models.evaluation.intervals import kl_interval
from labkit.extras.models.evaluation.passages import worst_passages
from labkit.extras.models.evaluation.result import (
    PROMPT,
    Evaluation,
    Given,
    Sources,
    Suspect,
    WindowMeans,
)
from labkit.extras.models.evaluation.served_export import Export
from labkit.extras.models.evaluation.source_check import shown_name
from labkit.extras.models.model import Model, weight_share
from labkit.extras.models.score import Score
from labkit.extras.models.sharing import digest
from labkit.extras.models.survey_result import Reading
from labkit.extras.models.texts import (
    Text,
    cache_note,
    check_sizes,
    count_tokens,
    files_among,
    texts_of,
    unjudged_notes,
)
from labkit.torch_defaults import standard_defaults

_LEFT_OUT = (
    "No server was run. Norms, attention and float layers ran in float32 on {}, and nothing "
    "was split across devices."
)
_ROTATED = (
    "The export is rotated, so its layers were set against the float model's after the same "
    "rotation, which was inferred from the tensors."
)
_MIXED_CACHES = (
    "Another export has an int8 KV cache, so this one was judged on the same windows, which may "
    "be longer than it would get alone."
)


@standard_defaults()
@torch.no_grad()
def evaluate(
    folder: Place | Several,
    against: Any = None,
    *,
    text: Text = None,
    tokens: int = 4096,
    window: int | None = None,
    prompt: str = PROMPT,
    chip: str | None = None,
    device: str | torch.device | None = None,
    dtype: Any = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
) -> Evaluation | Comparison:
    """Run a quantized checkpoint as served, for its perplexity and its words after `prompt`.

    A list of up to six folders, or a dict of them by label, gives a comparison on the same windows.
    `against` is the float model that they were made from: a Hugging Face name, a folder or a loaded
    model. With it you also get the KL, and `suspects`: the damaged layers, worst first.
    `text` is a string, a list of strings or chats, a Path, or None for the bundled one. `window`
    defaults to 512, or 2,048 with an int8 KV cache, and `dtype` to the config's. Weights stay on
    disk, and are run a block at a time. A model's own code runs only with `trust_remote_code`.
    """
    folders = read_folders(folder)
    check_sizes(window, tokens)
    texts = texts_of(text, "evaluation")
    place = choose_device(device)
    given = Given(against, tokenizer, trust_remote_code, files_among(text))
    exports, exact = open_all(list(folders.values()), given, chip, dtype, place)
    judged, start = common_tokens(exports, texts, tokens, window, prompt)
    audits = [audit(each.folder.path, chip=chip, dtype=each.dtype).errors for each in exports]
    runs = run_exports(exports, exact, judged, start, place)

    ids, tokenizer = [each[0].tolist() for each in judged], exports[0].model.tokenizer
    reading = Reading(
        tokens=tokens,
        window=max(map(len, ids)),
        joined=any(each.has_int8_cache for each in exports),
        bundled=text is None,
        file="".join(map(str, given.text_files)),
        sha256=digest(ids),
    )
    rest = unjudged_notes(exports[0].model, texts, tokens)
    results = []
    for label, export, run, errors in zip(folders, exports, runs, audits, strict=True):
        path, source = str(export.folder.path.resolve()), exact.source if exact else ""
        result = Evaluation(
            checkpoint=label,
            against=shown_name(exact) if exact else None,
            tokens=count_tokens(judged),
            window=reading.window,
            judged_sha256=reading.sha256,
            prompt=prompt,
            audit_errors=[f"{error.layer}: {error.message}" for error in errors],
            notes=[*rest, *_notes(export, run, exact, judged, reading.joined, place)],
            passages=worst_passages(tokenizer, judged, run.score.windows) if exact else [],
            sources=Sources(export=path, against=source, reading=reading, judged=ids),
            **_findings(export, run),
            **_scores(run.score, has_float=exact is not None),
        )
        result._given = given
        results.append(result)
    return compare(results) if isinstance(folder, list | tuple | Mapping) else results[0]


def _findings(export: Export, run: ExportRun) -> dict[str, Any]:
    """Return an evaluation's fields on what the export is, and on what is wrong with it."""
    return {
        "origin": export.backend.label,
        "chip": export.backend.chip.name,
        "dtype": dtype_name(export.dtype),
        "vocabulary": export.model.vocabulary,
        "size_bytes": export.folder.size_bytes,
        "quantized_share": weight_share(export.model, export.quantized),
        "weight_only_share": weight_share(export.model, export.weight_only),
        "partly_float": bool(export.in_float),
        "rotated": run.rotated,
        "generated": run.generated,
        "kl_as_meant": run.kl_as_meant,
        "suspects": _suspects(export, run),
        "mismatch": run.mismatch,
        "drift": {} if run.mismatch else run.drift,
    }


def _scores(score: Score, has_float: bool) -> dict[str, Any]:
    """Return an evaluation's fields on how well the export predicts the text."""
    each = [Score({at: tokens}) for at, tokens in score.windows.items()]
    means = WindowMeans(
        predictions=[len(tokens.kl) for tokens in score.windows.values()],
        loss=[float(tokens.loss.double().mean()) for tokens in score.windows.values()],
        kl=[window.kl for window in each] if has_float else [],
        top1=[window.top1 for window in each] if has_float else [],
    )
    return {
        "windows": means,
        "perplexity": {**score.perplexity, **({} if has_float else {"float": None})},
        "kl": score.kl if has_float else None,
        "kl_interval": kl_interval(means.kl, means.predictions),
        "top1": score.top1 if has_float else None,
    }


def _suspects(export: Export, run: ExportRun) -> list[Suspect]:
    """Merge both kinds of fault, worst first. A layer that has both is ranked by the comparison."""
    compared = {} if run.mismatch else run.faults
    both = {
        name: replace(compared[name], message=f"{compared[name].message} {fault.message}")
        for name, fault in export.misloaded.items()
        if name in compared
    }
    faults = sorted((compared | export.misloaded | both).items(), key=lambda item: -item[1].error)
    return [Suspect(name=name, message=fault.message) for name, fault in faults]


def _notes(
    export: Export,
    run: ExportRun,
    exact: Model | None,
    judged: Sequence[Tensor],
    any_int8_cache: bool,
    device: torch.device,
) -> list[str]:
    notes = []
    if run.mismatch:
        notes.append(f"Layers were not compared, since {run.mismatch}.")
    elif run.rotated:
        notes.append(_ROTATED)
    if export.has_int8_cache:
        notes.append(cache_note(export.model, judged))
    elif any_int8_cache:
        notes.append(_MIXED_CACHES)
    notes += sorted(export.notes | export.in_float)
    return [*notes, *(exact.remarks if exact else ()), _LEFT_OUT.format(device_words(device))]
