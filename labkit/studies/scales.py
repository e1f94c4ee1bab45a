"""Which values should share a scale, how should it be chosen, and how should it be stored?"""

from dataclasses import replace
from typing import Literal, get_args

import numpy as np
from matplotlib.axes import Axes

from labkit.explorer import marks
from labkit.explorer.context import Context
from labkit.explorer.frames import Frame, Scale, round_up, snapped
from labkit.explorer.labels import CENTRE, Label, add_labels
from labkit.explorer.study import Result, Study, Table, control
from labkit.explorer.style import BLUE, RED
from labkit.quant.blocks import Calibration
from labkit.studies.core.data import TENSORS, ChipChoice, chip_control, one_tensor
from labkit.studies.core.formats import FormatSettings, db_text, format_and_backend, origin
from labkit.studies.core.scaling import BLOCK, MX_GROUP, Granularity, Scaler, Scheme, Storage


class Settings(FormatSettings):
    granularity: Granularity = control("token", "One scale per", "Which values share a scale")
    group_size: Literal[16, 32, 64, 128, 256] = control(128, "Group size", "Values along a row")
    calibration: Calibration = control("min-max", "Calibration", "How each scale is chosen")
    percentile: float = control(
        99.5,
        "Percentile",
        "Of magnitudes, for percentile calibration",
        between=(90, 100),
        step=0.01,
    )
    storage: Storage = control(
        "fp32",
        "Stored as",
        "reciprocal multiplies by a stored 1/scale; read-back makes the codes with the exact scale",
    )
    chip: ChipChoice = chip_control()


def run(context: Context, settings: Settings) -> Result:
    data = one_tensor(context, settings)
    fmt, backend = format_and_backend(context, settings, settings.chip)
    scaler = Scaler(context, data, fmt, backend)

    def scheme(**changes: str) -> Scheme:
        """Settings that play no part are left out, so that moving them recomputes nothing."""
        chosen = settings.model_copy(update=changes)
        if chosen.granularity == "mx":
            return Scheme("mx")
        size = chosen.group_size if chosen.granularity == "group" else 0
        percent = chosen.percentile if chosen.calibration == "percentile" else 100
        return Scheme(chosen.granularity, size, chosen.calibration, percent, chosen.storage)

    def table(setting: str, options: tuple[str, ...]) -> Table:
        # MX fixes its own scales, so its choices are shown on plain groups of the same size.
        fixed = settings.granularity == "mx" and setting != "granularity"
        schemes = [
            scheme(**{"granularity": "group"} if fixed else {}, **{setting: o}) for o in options
        ]
        found = [scaler.outcome(replace(s, group_size=MX_GROUP) if fixed else s) for s in schemes]
        return {
            "choice": list(options),
            "chosen": [option == getattr(settings, setting) and not fixed for option in options],
            "sqnr_db": [outcome.sqnr_db for outcome in found],
            "bits_per_value": [outcome.bits_per_value for outcome in found],
            "operator": [outcome.operator or "none (modelled)" for outcome in found],
        }

    choices = {"granularity": Granularity, "calibration": Calibration, "storage": Storage}
    tables = {setting: table(setting, get_args(kind)) for setting, kind in choices.items()}
    names = {
        "group": f"group {settings.group_size}",
        "block": f"block {BLOCK}",
        "mx": f"MX {MX_GROUP}",
    }
    names |= {} if data.name == "x" else {"token": "row"}
    tables["granularity"]["choice"] = [names.get(name, name) for name in get_args(Granularity)]
    now = scaler.outcome(scheme())
    powers = np.log2(now.scale.numpy().clip(2.0**-126))
    # The range depends on the format's kind and not on its bits, so the axis holds still.
    high = snapped(powers.max() + (fmt.bits - 1) * fmt.is_integer, 4)[1]
    low = high - 20
    counts, edges = np.histogram(powers.clip(low, high), 64, (low, high))
    tables["scales"] = {"from_log2_scale": edges[:-1], "percent": 100 * counts / len(powers)}
    per = names.get(settings.granularity, settings.granularity)
    how = (
        "the MX rule"
        if settings.granularity == "mx"
        else f"{settings.calibration}, {settings.storage}"
    )
    return Result(
        f"Scales for {data.name} as {fmt.name}",
        f"One scale per {per} ({how}): {db_text(now.sqnr_db)} at {now.bits_per_value:.3f} "
        "bits per value.",
        origin(backend, now.operator) + "; the CSV marks modelled points" * backend.measured,
        data.label,
        {"sqnr_db": now.sqnr_db, "bits_per_value": now.bits_per_value, "code_bits": fmt.bits},
        tables,
        now.preview and f"{now.preview}, each with its true scale",
    )


def _colours(table: Table) -> list[str]:
    return [RED if chosen else BLUE for chosen in table["chosen"]]


def _limits(result: Result) -> tuple[float, float]:
    best = np.clip(result.tables["granularity"]["sqnr_db"], 0, 100)
    return snapped(best, 20, least=(0, 59))


def _subject(result: Result) -> str:
    return "" if any(result.tables["storage"]["chosen"]) else f", for groups of {MX_GROUP}"


def error_against_bits(result: Result, axes: Axes) -> Frame:
    table = result.tables["granularity"]
    code_bits = result.numbers["code_bits"]
    bits = np.subtract(table["bits_per_value"], code_bits)
    reach = round_up(1.5 * bits.max())
    ticks = tuple(reach * step / 5 for step in range(5))
    labels = (Label(tick, -0.085, f"{code_bits + tick:g}", anchor=CENTRE) for tick in ticks)
    add_labels(axes, labels, transform=axes.get_xaxis_transform())
    x = Scale("Bits per value, scales included", (-reach / 20, reach), bare_ticks=ticks)
    frame = Frame("Granularity: error against bits", x, Scale("SQNR (dB)", _limits(result)))
    marks.labelled_points(axes, bits, table["sqnr_db"], table["choice"], _colours(table), frame)
    return frame


def calibration_bars(result: Result, axes: Axes) -> Frame:
    table, limits = result.tables["calibration"], _limits(result)
    notes = [db_text(value) for value in table["sqnr_db"]]
    y = marks.bars(axes, table["choice"], table["sqnr_db"], notes, _colours(table), limits)
    return Frame(f"Calibration{_subject(result)}", Scale("SQNR (dB)", limits), y)


def storage_cost(result: Result, axes: Axes) -> Frame:
    table = result.tables["storage"]
    exact = table["sqnr_db"][0]
    losses = [0.0 if value == exact else exact - value for value in table["sqnr_db"]]
    notes = [f"{round(loss, 3) + 0.0:.3f}".replace("-", "−") for loss in losses]
    y = marks.bars(axes, table["choice"], np.maximum(losses, 0), notes, _colours(table), (0, 6))
    return Frame(
        f"Storage{_subject(result)}", Scale("SQNR lost against fp32 scales (dB)", (0, 6)), y
    )


def scale_spread(result: Result, axes: Axes) -> Frame:
    table = result.tables["scales"]
    starts = table["from_log2_scale"]
    marks.histogram(axes, starts, table["percent"], 0.01)
    x = Scale(
        "log₂ of the scale (left end: or less)",
        (starts[0], round(2 * starts[-1] - starts[-2])),
        whole=True,
    )
    return Frame("The scales chosen", x, Scale("Scales in bin (%)", (0.01, 120), log=True))


PANELS = [[error_against_bits, calibration_bars], [storage_cost, scale_spread]]
STUDY = Study("scales", Settings, run, PANELS, TENSORS)
