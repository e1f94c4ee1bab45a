"""A setting whose value is a way to quantize, and the scalar parts by which controls change it.

A part has a dotted name, such as "x_quantizer.bits". The value is a Quantizer, a user's function,
or None for an operand that stays as it is.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any, get_args

from pydantic import PlainSerializer, PlainValidator, TypeAdapter, ValidationError, WithJsonSchema

from labkit.errors import LabError
from labkit.quant.quantizer import (
    Calibration,
    Granularity,
    Quantizer,
    RoundingChoice,
    Storage,
    UserFunction,
)

Way = Quantizer | UserFunction | None
Parts = dict[str, Any]
_FORMATS = ["none", "int", "e4m3", "e5m2", "e3m4", "hif8", "fp4", "nf4", "levels"]
_MINIFLOAT = re.compile(r"e(\d+)m(\d+)")
_FIRST_LEVELS = "-1 -0.5 -0.25 0 0.25 0.5 1"  # what picking "levels" starts from
_USUAL = {
    ("calibration", "min-max"),
    ("clip", "1"),
    ("symmetric", "True"),
    ("rounding", "chip"),
    ("storage", "fp32"),
}


@dataclass(frozen=True)
class Part:
    """A scalar of a quantizer, with its control. A menu also takes values that it does not list."""

    title: str
    description: str
    kind: type
    has_effect: Callable[[Parts], bool] = lambda parts: True
    menu: Iterable[Any] = ()
    between: tuple[float, float] | None = None  # of the slider
    step: float | None = None
    axis: str = ""
    role: str = "choice"

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.kind)


def _is_minifloat(parts: Parts) -> bool:
    return bool(_MINIFLOAT.fullmatch(parts["format"]))


def _has_own_scale(parts: Parts) -> bool:
    """Say whether the scale is open to choice, which the MX rule's is not."""
    return bool(parts["granularity"] != "mx")


PARTS = {
    "format": Part(
        "format", "The values that a code can stand for; with none, it is not quantized", str,
        menu=_FORMATS,
    ),
    "bits": Part(
        "bits", "Of each integer code", int, lambda parts: parts["format"] == "int",
        between=(2, 16), axis="bits (per code)",
    ),
    "exponent_bits": Part(
        "exponent", "The X of eXmY; more bits reach further", int, _is_minifloat,
        between=(1, 7), axis="exponent (bits)",
    ),
    "mantissa_bits": Part(
        "mantissa", "The Y of eXmY; more bits are more precise", int, _is_minifloat,
        between=(0, 8), axis="mantissa (bits)",
    ),
    "levels": Part(
        "levels", "The values that the codes stand for, with spaces between them", str,
        lambda parts: parts["format"] == "levels",
    ),
    "granularity": Part("scale per", "Which values share a scale", str, menu=get_args(Granularity)),
    "group_size": Part(
        "group size", "Values along a group, or a side of a block", int,
        lambda parts: parts["granularity"] in ("group", "block"),
        menu=(16, 32, 64, 128, 256), axis="group size (values)",
    ),
    "calibration": Part(
        "calibration", "How each scale is chosen", str, _has_own_scale, menu=get_args(Calibration)
    ),
    "percentile": Part(
        "percentile", "The share of magnitudes that the scale covers", float,
        lambda parts: _has_own_scale(parts) and parts["calibration"] == "percentile",
        between=(90, 100), step=0.01, axis="percentile of the magnitudes (%)",
    ),
    "clip": Part(
        "clip", "The share of the calibrated range that the codes cover", float, _has_own_scale,
        between=(0.01, 1), step=0.01, axis="clip (share of the range kept)",
    ),
    "symmetric": Part(
        "symmetric", "Otherwise the integers get a zero point", bool,
        lambda parts: _has_own_scale(parts) and parts["format"] == "int",
    ),
    "top": Part(
        "top code", "The code that a peak maps to; empty is the largest", str,
        lambda parts: _has_own_scale(parts) and parts["symmetric"] and bool(parts["top"]),
    ),
    "static": Part(
        "static", "Take the scales from the calibration rows", bool,
        lambda parts: parts["static"] and parts["granularity"] in ("tensor", "channel"),
    ),
    "rounding": Part(
        "rounding", "How a value between two codes picks one; chip is the format's usual rule", str,
        menu=get_args(RoundingChoice),
    ),
    "seed": Part(
        "seed", "Of the stochastic rounding", int, lambda parts: parts["rounding"] == "stochastic",
        between=(0, 999), axis="seed (number)", role="data",
    ),
    "storage": Part(
        "scale as", "The type in which each scale is stored", str, _has_own_scale,
        menu=get_args(Storage),
    ),
}  # fmt: skip
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


def stored(way: Way) -> dict[str, Any] | None:
    """Return what a record holds: all of a Quantizer, and of a function only its name."""
    if isinstance(way, UserFunction):
        return {"function": way.name}
    return None if way is None else way.model_dump()


QuantizerSetting = Annotated[
    Way,
    PlainValidator(lambda way: way),  # `changed_way` has checked it
    PlainSerializer(stored),
    WithJsonSchema({"type": "object"}),
]


def function_name(value: Any) -> str | None:
    """Return the name of the function that a record's value stands for, if it stands for one."""
    return str(value["function"]) if isinstance(value, Mapping) and "function" in value else None


def describe_parts(whole: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return each part's schema, in the form of a plain setting's, from that of the whole."""
    found: dict[str, dict[str, Any]] = {}
    defaults = _parts(_first(whole["operand"]), whole["operand"]) | {"format": "none"}
    for key, part in PARTS.items():
        field = dict(whole) | {"title": f"{whole['title']} {part.title}", "default": defaults[key]}
        field |= {"description": part.description, "type": _JSON_TYPES[part.kind]}
        field |= {"step": part.step, "role": part.role}
        field["axis"] = part.axis and f"{whole['title']} {part.axis}"
        if part.between:
            field["minimum"], field["maximum"] = part.between
        if part.menu:
            field["enum"] = list(part.menu)
        found[key] = field
    found["format"]["description"] = f"{whole['description']}. {PARTS['format'].description}"
    if whole["operand"] == "weight":
        # A weight's rows are its channels.
        found["granularity"]["enum"] = [name for name in get_args(Granularity) if name != "token"]
    return found


def parts_with_effect(way: Way, operand: str) -> Parts:
    """Return the parts that decide what this way does."""
    if not isinstance(way, Quantizer):
        return {"format": "none" if way is None else f"{way.name}()"}
    parts = _parts(way, operand)
    return {key: value for key, value in parts.items() if PARTS[key].has_effect(parts)}


def without_usual_parts(settings: Mapping[str, Any]) -> Parts:
    """Leave out the parts that go without saying, so that a footer has room for four quantizers.

    A pinned pair holds its values as text.
    """
    found = {}
    for name, value in settings.items():
        whole, _, key = name.partition(".")
        is_in_format = key in ("exponent_bits", "mantissa_bits") and f"{whole}.format" in settings
        is_uncut = name in ("m", "k", "n") and value in (0, "0")  # the data's line has the sizes
        if not (is_in_format or is_uncut) and (key, str(value).removesuffix(".0")) not in _USUAL:
            found[name] = value
    return found


def checked_part(name: str, value: Any) -> Any:
    """Return the value of the part with this dotted name, in the part's own type."""
    key = name.partition(".")[2]
    if key in ("format", "levels", "top") and not isinstance(value, str):
        listed = value if isinstance(value, Iterable) else [value]
        value = " ".join(map(str, _scalars(listed))) or ("none" if key == "format" else "")
    try:
        value = PARTS[key].adapter.validate_python(value)
    except ValidationError as error:
        raise LabError(f"{name} is {value!r}. {error.errors()[0]['msg']}.") from None
    return value.strip().lower() if isinstance(value, str) else value


def read_way(name: str, value: Any, now: Way, operand: str) -> Way:
    """Read a whole value: a Quantizer, a function, None, a dict, or a format's name or levels."""
    if value is None or isinstance(value, Quantizer | UserFunction):
        return value
    if wanted := function_name(value):
        if isinstance(now, UserFunction) and now.name == wanted:
            return now
        raise LabError(f"{name} names the function {wanted}. Pass the function itself.")
    if isinstance(value, type) or not (callable(value) or isinstance(value, Iterable)):
        raise LabError(
            f"{name} is {value!r}, but must be a labkit.Quantizer, a function of a tensor, or None."
        )
    if callable(value):
        return UserFunction(value)
    if not isinstance(value, Mapping):
        return changed_way(name, None, {"format": value}, operand)
    try:
        return Quantizer(**{str(key): each for key, each in value.items()})
    except LabError as error:
        raise LabError(f"{name}: {error}") from None


def changed_way(name: str, way: Way, changes: Parts, operand: str) -> Way:
    """Return the way with these parts changed. From None, they change 8-bit integers."""
    changes = {key: checked_part(f"{name}.{key}", value) for key, value in changes.items()}
    if changes.get("format") == "none":
        return None
    if isinstance(way, UserFunction):
        if changes == {"format": f"{way.name}()".lower()}:
            return way
        if "format" not in changes:
            raise LabError(
                f"{name} is the function {way.name}, which has no {next(iter(changes))}. "
                f"Choose {name}.format to use a Quantizer in its place."
            )
    parts = _parts(way if isinstance(way, Quantizer) else _first(operand), operand)
    if re.match(r"[-+.\d\[(]", changes.get("format", "")):
        changes |= {"format": "levels", "levels": changes["format"]}
    elif "levels" in changes and way is None:
        changes = {"format": "levels"} | changes
    parts |= _widths(changes.get("format") or parts["format"]) | changes
    if _is_minifloat(parts):
        parts["format"] = f"e{parts['exponent_bits']}m{parts['mantissa_bits']}"
    try:
        return _quantizer(parts)
    except LabError as error:
        raise LabError(f"{name}: {error}") from None


def way_code(way: Quantizer | UserFunction) -> str:
    """Return Python for a way to quantize. A function is its name."""
    return way.name if isinstance(way, UserFunction) else f"labkit.{way!r}"


def _first(operand: str) -> Quantizer:
    return Quantizer("int", granularity="channel" if operand == "weight" else "token")


def _parts(quantizer: Quantizer, operand: str) -> Parts:
    parts = dict(quantizer) | {"levels": _FIRST_LEVELS, "top": _text([quantizer.top])}
    if not isinstance(quantizer.format, str):
        parts |= {"format": "levels", "levels": _text(quantizer.format)}
    if operand == "weight" and quantizer.granularity == "token":
        parts["granularity"] = "channel"
    parts |= _widths(parts["format"])
    return {key: parts[key] for key in PARTS}


def _widths(format: str) -> Parts:
    match = _MINIFLOAT.fullmatch(format)
    exponent, mantissa = map(int, match.groups()) if match else (4, 3)
    return {"exponent_bits": exponent, "mantissa_bits": mantissa}


def _quantizer(parts: Parts) -> Quantizer:
    """Make the Quantizer. A part that has no effect keeps its value, unless that conflicts."""
    settings = {key: parts[key] for key in Quantizer.model_fields} | {"top": parts["top"] or None}
    if parts["format"] == "levels":
        try:
            settings["format"] = list(map(float, re.findall(r"[^\s,;()\[\]]+", parts["levels"])))
        except ValueError:
            raise LabError(f"levels is {parts['levels']!r}. Give numbers, as in -1 0 1.") from None
    try:
        return Quantizer(**settings)
    except LabError:
        return Quantizer(**{key: settings[key] for key in settings if PARTS[key].has_effect(parts)})


def _text(numbers: Iterable[float | None]) -> str:
    return " ".join(repr(number).removesuffix(".0") for number in numbers if number is not None)


def _scalars(values: Iterable[Any]) -> list[Any]:
    return [each.item() if hasattr(each, "item") else each for each in values if each is not None]
