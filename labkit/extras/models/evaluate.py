"""Run an export as it would be served, beside the float model if there is one."""

import math
import os
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from labkit.ascend.backends.base import Backend
from labkit.ascend.formats.records import dtype_name
from labkit.errors import LabError
from labkit.extras.checkpoints.audit import audit
from labkit.extras.checkpoints.faults import Fault
from labkit.extras.checkpoints.folder import Folder, read_folder
from labkit.extras.models import source_check
from labkit.extras.models.devices import backend_beside, choose_device, device_words
from labkit.extras.models.export_run import run_exports
from labkit.extras.models.loading import open_model
from labkit.extras.models.model import Model, weight_share
from labkit.extras.models.served_export import (
    Export,
    has_tokenizer,
    open_export,
    prompt_ids,
)
from labkit.extras.models.sharing import digest
from labkit.extras.models.texts import (
    Text,
    cache_note,
    check_sizes,
    count_tokens,
    texts_of,
    window_for,
    windows,
)
from labkit.files.tensors import read_dtype
from labkit.torch_defaults import standard_defaults

_SHOWN = 10  # suspects in the text
_LARGE_KL = 0.1  # nats a token, or about a tenth more perplexity
_SMALL_KL = 0.02  # what sound 8-bit exports lose; only under it is a checkpoint cleared

PROMPT = "The capital of France is"
_LEFT_OUT = (
    "No server was run. Norms, attention and float layers ran in float32 on {}, and nothing "
    "was split across devices."
)
_ROTATED = (
    "The export is rotated, so its layers were set against the float model's after the same "
    "rotation, which was inferred from the tensors."
)


@dataclass(frozen=True)
class Suspect:
    """A layer that does not fit the float model's, or that the server misloads, and how."""

    name: str
    message: str

    def __repr__(self) -> str:
        return f"{self.name}: {self.message}"


@dataclass(frozen=True)
class Evaluation:
    """What running an export showed, and whether that points to the checkpoint or the engine."""

    checkpoint: str
    against: str | None
    origin: str  # modelled or measured, and on which chip
    dtype: str
    tokens: int
    window: int  # the longest that was run
    judged_sha256: str  # of those tokens, which tells whether two results are of one text
    vocabulary: int
    perplexity: dict[str, float | None]  # "float", which needs `against`, and "quantized"
    kl: float | None  # in nats per token
    kl_as_meant: float | None  # with the biases and input scales that the server loses, if any
    size_bytes: int  # of all stored tensors
    quantized_share: float  # of the linear layers' and experts' weights
    weight_only_share: float  # of the same: quantized, but multiplied in float
    rotated: bool | None  # None without a float model to tell that by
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
            return (
                f"Undecided: no damaged layer was found, so the KL of {self.kl:.3g} is the plan's "
                f"own loss, with no engine involved. It grows most in {self._steepest()}."
            )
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
        """Return every field and the verdict, for JSON."""
        return asdict(self) | {"verdict": self.verdict, "faulty": self.faulty}

    def __repr__(self) -> str:
        figures = f"Perplexity {self.perplexity['quantized']:,.5g}"
        if self.kl is not None:
            figures += f", against {self.perplexity['float']:,.5g} in float; KL {self.kl:.3g}"
        figures += f", on {self.tokens:,} tokens in windows of up to {self.window:,}."
        if self.kl_as_meant is not None:
            figures += (
                " That is as the server loads it. With every bias and input scale as stored, the "
                f"KL would be {self.kl_as_meant:.2g}."
            )
        lines = [
            f"{self.checkpoint} in {self.dtype}, {self.origin}",
            figures,
            f"It takes {self.size_bytes / 1e6:,.1f} MB. {self.quantized_share:.1%} of the linear "
            f"layers' weights are quantized, and {self.weight_only_share:.1%} are weight-only.",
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
            return (
                f"with no engine involved KL is {self.kl:.3g}, which no single layer explains. The "
                f"error grows most in {self._steepest()}, so calibrate again or try a gentler plan"
            )
        return None

    def _steepest(self) -> str:
        """Return the block in which the error grows most."""
        errors = [0.0, *self.drift.values()]
        growth = {block: errors[at + 1] - errors[at] for at, block in enumerate(self.drift)}
        return max(growth, key=growth.__getitem__)


def _listed(title: str, items: list[Any], most: int) -> list[str]:
    if not items:
        return []
    lines = [f"{title}:", *(f"  - {item}" for item in items[:most])]
    if len(items) > most:
        lines.append(f"  and {len(items) - most:,} more")
    return lines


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
    device: str | torch.device | None = None,
    dtype: Any = None,
    tokenizer: Any = None,
    trust_remote_code: bool = False,
) -> Evaluation:
    """Run a quantized checkpoint as served, for its perplexity and its words after `prompt`.

    `against` is the float model that it was made from: a Hugging Face name, a folder or a loaded
    model. With it you also get the KL, and `suspects`: the damaged layers, worst first.
    `text` is a string, a list of strings or chats, a Path, or None for the bundled one. `window`
    defaults to 512, or 2,048 with an int8 KV cache, and `dtype` to the config's. Weights stay on
    disk, and are run a block at a time. A model's own code runs only with `trust_remote_code`.
    """
    index = read_folder(folder)
    check_sizes(window, tokens)
    texts = texts_of(text, "evaluation")
    runs_in = index.dtype if dtype is None else read_dtype(dtype)
    place = choose_device(device)
    backend = backend_beside(place, chip, index.home_chip(runs_in))
    export, exact = _open(index, against, tokenizer, backend, runs_in, trust_remote_code)
    model = export.model
    cached = index.description.attention.kv_cache_type == "C8"
    longest = window_for(model, window, tokens, kv_cache=cached)
    judged = windows(model, texts, tokens, longest, "evaluation", joined=cached)
    start = prompt_ids(model, prompt)
    errors = audit(folder, chip=chip, dtype=runs_in).errors

    (run,) = run_exports([export], exact, judged, start, place)
    mismatch = run.mismatch
    faults = _joined({} if mismatch else run.faults, export.misloaded)
    worst_first = sorted(faults.items(), key=lambda item: -item[1].error)
    perplexity = run.score.perplexity
    notes = [*sorted(export.notes | export.in_float), *(exact.remarks if exact else ())]
    notes.append(_LEFT_OUT.format(device_words(place)))
    if cached:
        notes.insert(0, cache_note(model, judged))
    if mismatch or run.rotated:
        notes.insert(0, f"Layers were not compared, since {mismatch}." if mismatch else _ROTATED)
    return Evaluation(
        checkpoint=source_check.shown_name(model),
        against=source_check.shown_name(exact) if exact else None,
        origin=backend.label,
        dtype=dtype_name(runs_in),
        tokens=count_tokens(judged),
        window=max(ids.shape[1] for ids in judged),
        judged_sha256=digest([ids[0].tolist() for ids in judged]),
        vocabulary=model.vocabulary,
        perplexity={**perplexity, "float": perplexity["float"] if exact else None},
        kl=run.score.kl if exact else None,
        kl_as_meant=run.kl_as_meant,
        size_bytes=index.size_bytes,
        quantized_share=weight_share(model, export.quantized),
        weight_only_share=weight_share(model, export.weight_only),
        rotated=run.rotated,
        prompt=prompt,
        generated=run.generated,
        suspects=[Suspect(name, f.message) for name, f in worst_first],
        mismatch=mismatch,
        partly_float=bool(export.in_float),
        drift={} if mismatch else run.drift,
        audit_errors=[f"{error.layer}: {error.message}" for error in errors],
        notes=notes,
    )


def _joined(compared: dict[str, Fault], misloaded: dict[str, Fault]) -> dict[str, Fault]:
    """Merge both kinds of fault. A layer that has both is ranked by the comparison."""
    both = {
        name: replace(compared[name], message=f"{compared[name].message} {fault.message}")
        for name, fault in misloaded.items()
        if name in compared
    }
    return compared | misloaded | both


def _open(
    index: Folder, against: Any, tokenizer: Any, backend: Backend, dtype: torch.dtype, trusted: bool
) -> tuple[Export, Model | None]:
    """Open both models with the tokenizer given, or else the export's, or the float model's."""
    if tokenizer is None and not has_tokenizer(index):
        if against is None:
            raise LabError(
                f"{index.path} has no tokenizer. Copy the float model's tokenizer files into it, "
                "or name that model with `against`."
            )
        exact = open_model(against, trust_remote_code=trusted)
        export = open_export(index, backend, dtype, exact.tokenizer, trusted)
    else:
        export = open_export(index, backend, dtype, tokenizer, trusted)
        if against is None:
            return export, None
        exact = open_model(against, export.model.tokenizer, trust_remote_code=trusted)
    source_check.check_shapes(exact, export.model)
    return export, exact
