"""The choice of a number format, and how a result says where it was computed."""

from labkit.ascend.backends.base import Backend
from labkit.ascend.formats.records import Format, FormatName, named_format
from labkit.explorer.context import Context
from labkit.explorer.study import control
from labkit.studies.core.data import TensorSettings


class FormatSettings(TensorSettings):
    format: FormatName = control("int", "Format", "Integers, two FP8 types, HiFloat8 or FP4")
    bits: int = control(
        8, "Bits", "Width of each code",
        between=(2, 8), when={"format": ["int"]}, axis="Code width (bits)",
    )  # fmt: skip


def format_and_backend(
    context: Context, settings: FormatSettings, chip: str
) -> tuple[Format, Backend]:
    fmt = named_format(settings.format, settings.bits)
    return fmt, context.backend(chip, "A2" if fmt.is_integer else "950")


def refusal(chip: str, backend: Backend, operator: str | None) -> str:
    """Say why the user's chip cannot do this. With no chip named or present, any setting counts."""
    if operator or (chip == "auto" and not backend.measured):
        return ""
    return f"No operator of {backend.chip.name} offers this setting."


def origin(backend: Backend, operator: str | None, on_a_device: str) -> str:
    """`on_a_device` says which parts of a measured result are modelled all the same."""
    if operator is None:
        return (
            f"modelled in plain arithmetic: no operator of {backend.chip.name} offers this setting"
        )
    text = f"{backend.label}, through {operator}"
    return f"{text}; {on_a_device}" if backend.measured else text
