"""What does one suspect of an evaluation do to its block, with all earlier damage left out?"""

import os
from dataclasses import dataclass, replace

import numpy as np
from matplotlib.axes import Axes

from labkit.errors import LabError
from labkit.explorer.context import Context
from labkit.explorer.drawing import marks
from labkit.explorer.drawing.frames import Frame, Scale, from_zero
from labkit.explorer.drawing.style import BLUE, RED
from labkit.explorer.result import Table, db_text, measure
from labkit.explorer.study import Study, StudySettings, UnmetError, control
from labkit.extras.checkpoints.folder import read_folder
from labkit.extras.models.evaluation.block_check import (
    ComparedOutput,
    Energies,
    block_name,
    check_block,
)
from labkit.extras.models.evaluation.candidates import open_all
from labkit.extras.models.evaluation.result import Evaluation
from labkit.extras.models.model import CPU
from labkit.extras.models.studies.evaluation import contents, evaluated, exports_of, holder_of
from labkit.extras.models.texts import count_tokens
from labkit.metrics import decibels
from labkit.studies.core.tokens import Accuracy, Lines, draw_lines, line_sqnr_db, token_health

_TOKENS = 512  # it takes whole windows until it has so many
_NEAR_DB = 6  # an output this near the worst one shows the same damage
_DAMAGED_DB = 12  # an error of a quarter of the signal, which is more than 4 bits leave
_SOUND_DB = 20  # the outputs of a sound 8-bit block lie above it


class Settings(StudySettings):
    export: str = control(
        "", "Export", "At first the one with the suspect; another shows what a sound block gives",
        of_file=True, role="data",
    )  # fmt: skip
    layer: str = control(
        "", "Suspect", "The worst suspect, until you choose", of_file=True, role="data"
    )
    output: str = control(
        "", "Output", "The one drawn by token and channel; at first, where the damage first shows",
        of_file=True, role="view",
    )  # fmt: skip


@dataclass(frozen=True, eq=False)
class Outputs(Table):
    output: list[str]  # in the order of running
    sqnr_db: list[float]
    median_token_sqnr_db: list[float]


@dataclass(frozen=True, eq=False, kw_only=True)
class Damage(Accuracy):
    output: str = measure("The output that is shown")
    outputs: Outputs
    tokens: Lines
    channels: Lines


@dataclass(frozen=True, eq=False)
class _Checked:
    outputs: list[ComparedOutput]
    origin: str
    tokens: int
    is_isolated: bool  # whether the block could be run apart from those before it


def _chosen(context: Context, settings: Settings) -> tuple[Evaluation, str]:
    """Return the export and the layer, which may be another export's suspect."""
    exports = [*exports_of(context, settings.export), *exports_of(context)]
    layer = settings.layer or next((s.name for each in exports for s in each.suspects), "")
    if not layer:
        raise UnmetError("This evaluation has no suspect to open.")
    holder = holder_of(layer, exports)
    return exports[0] if settings.export else holder, layer


def _checked(context: Context, export: Evaluation, layer: str) -> _Checked:
    key = export.checkpoint, layer
    return context.cached("checked", key, lambda: _check(export, layer), keep=8)


def _check(evaluation: Evaluation, layer: str) -> _Checked:
    sources, given = evaluation.sources, evaluation.given
    _check_present(sources.export, f"the export {evaluation.checkpoint}")
    if os.path.isabs(sources.against):
        _check_present(sources.against, f"the float model {evaluation.against}")
    if evaluation.against and not sources.against and given.against is None:
        raise LabError(
            "Opening a suspect runs the float model again, and this evaluation had it only in "
            "memory. Evaluate again, with `against` as a name or a folder."
        )
    given = replace(given, against=sources.against or given.against)
    folders = [read_folder(sources.export)]
    (export,), exact = open_all(folders, given, evaluation.chip, evaluation.dtype, CPU)
    judged = sources.windows(export.model)
    count = np.cumsum([ids.shape[1] for ids in judged]).searchsorted(_TOKENS) + 1
    outputs = check_block(export, exact, layer, judged[:count])
    is_isolated = len(export.model.stages) > 1
    return _Checked(outputs, export.backend.label, count_tokens(judged[:count]), is_isolated)


def _check_present(folder: str, what: str) -> None:
    if not os.path.isdir(folder):
        raise LabError(
            f"Opening a suspect runs {what} again, and its folder is no longer where it was. A "
            "saved evaluation finds it by the path from its own file, so put both back as they "
            "stood, or evaluate again."
        )


def run(context: Context, settings: Settings) -> Damage:
    export, layer = _chosen(context, settings)
    checked = _checked(context, export, layer)
    energies = [each.by_token for each in checked.outputs]
    health = [token_health(each.signal, each.noise) for each in energies]
    outputs = Outputs(
        [each.name for each in checked.outputs],
        [decibels(float(each.signal.sum()), float(each.noise.sum())) for each in energies],
        [each.median_db for each in health],
    )
    # A few huge tokens can hide the rest from the first figure, and an expert harms only a few.
    lowest = np.minimum(outputs.sqnr_db, outputs.median_token_sqnr_db)
    later = [at for at, each in enumerate(checked.outputs) if each.follows_suspect]
    worst = lowest[later].min()
    at = next(at for at in later if lowest[at] <= max(worst + _NEAR_DB, _DAMAGED_DB))
    if settings.output in outputs.output:  # another block's is dropped, as the suspect changes
        at = outputs.output.index(settings.output)
    shown = checked.outputs[at]
    fault = next((each.message for each in export.suspects if each.name == layer), None)
    summary = (
        f"{fault or 'It is no suspect in this export.'} The output of {shown.name} has "
        f"{db_text(outputs.sqnr_db[at])}. {health[at].sentence()}"
    )
    if fault and worst > _SOUND_DB:
        summary += " So it does little harm to these tokens, or the export has been mended since."
    reference = export.against or "itself with every bias and input scale as stored"
    return Damage(
        title=f"{layer} in {export.checkpoint}",
        summary=f"{summary}\n{_method(export, checked)}",
        origin=checked.origin,
        data=f"{export.checkpoint} in {export.dtype} against {reference}, on the first "
        f"{checked.tokens:,} tokens of the evaluation's text",
        sqnr_db=outputs.sqnr_db[at],
        median_token_sqnr_db=health[at].median_db,
        ruined_share=health[at].ruined_share,
        output=shown.name,
        outputs=outputs,
        tokens=_lines(shown.by_token),
        channels=_lines(shown.by_channel),
    )


def _method(export: Evaluation, checked: _Checked) -> str:
    start = "Both sides start from the same input, so earlier blocks add no error."
    if not checked.is_isolated:
        start = "This model's blocks run as one, so any earlier ones add their error."
    words = (
        f"{start} Outputs that smoothing may scale, such as a norm's or v_proj's, are left out, "
        "and so are single routed experts: damage there shows in the next output."
    )
    return f"{words} The float model is rotated as the export is." if export.rotated else words


def _lines(energies: Energies) -> Lines:
    sqnr_db = line_sqnr_db(energies.signal, energies.noise).numpy()
    return Lines(np.arange(len(sqnr_db)), sqnr_db)


def choices(context: Context, settings: Settings) -> dict[str, list[str]]:
    outputs = _checked(context, *_chosen(context, settings)).outputs
    exports = exports_of(context)
    return {
        "export": [each.checkpoint for each in exports],
        "layer": list(dict.fromkeys(suspect.name for each in exports for suspect in each.suspects)),
        "output": [each.name for each in outputs],
    }


def by_output(result: Damage, axes: Axes) -> Frame:
    """Draw the SQNR of each output, in the order of running."""
    table = result.outputs
    block = block_name(f"{table.output[-1]}.")
    names = ["the block" if n == block else n.removeprefix(f"{block}.") for n in table.output]
    pairs = zip(table.sqnr_db, table.median_token_sqnr_db, strict=True)
    notes = [f"{db_text(whole)}, median token {db_text(median)}" for whole, median in pairs]
    colours = [RED if name == result.output else BLUE for name in table.output]
    y = marks.bars(axes, names, table.sqnr_db, notes, colours)
    x = Scale("SQNR (dB; lower is worse)", from_zero(table.sqnr_db, least=2 * _SOUND_DB))
    return Frame("Each output, in the order of running (red: shown by token and channel)", x, y)


def by_token(result: Damage, axes: Axes) -> Frame:
    """Draw the SQNR of each token of the output that is shown."""
    return draw_lines(axes, result.tokens, len(result.tokens.index), "token")


def by_channel(result: Damage, axes: Axes) -> Frame:
    """Draw the SQNR of each channel of the output that is shown."""
    return draw_lines(axes, result.channels, len(result.channels.index), "output channel")


STUDY = Study(
    "suspect",
    Settings,
    run,
    [[by_output], [by_token, by_channel]],
    paths=("evaluation",),
    choices=choices,
    contents=contents,
    stored=evaluated,
)
