"""The data of a study: the user's tensors if there are any, else a bundled or synthetic layer."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

from torch import Tensor

from labkit.errors import LabError
from labkit.explorer.context import Context
from labkit.explorer.study import IncompleteError, StudySettings, control
from labkit.files.samples import LAYERS, bundled_layer, synthetic
from labkit.files.tensors import describe, finite_rows, is_convolution

ChipChoice = Literal["auto", "310P", "A2", "A3", "950", "npu"]
Synthetic = Literal["uniform", "normal", "laplace", "heavy-tailed", "outliers"]
DataChoice = Literal["outlier-channels", "outlier-tokens", "mild", Synthetic]
TENSORS = ("x", "weight")
# Past this many values, a slider move works on a sample of this many.
WHOLE_VALUES, PREVIEW_VALUES = 2**20, 2**17
_SYNTHETIC = {"data": list(get_args(Synthetic))}
_USUAL_SIZES = {"m": 256, "k": 512, "n": 512}
MAX_SYNTHETIC_VALUES = 2**26  # in each operand
# The settings that size the rows and the columns of each tensor of a layer.
_AXES = {
    "x": ("m", "k"),
    "weight": ("n", "k"),
    "calibration": ("", "k"),
}


def chip_control() -> Any:
    """Make the setting that picks a chip."""
    return control("auto", "Chip", "auto is the NPU if there is one, else a model that can run it")


def size_control(letter: str, noun: str, most: int, **hints: Any) -> Any:
    """Make the setting that sizes synthetic data, and cuts any other."""
    usual = _USUAL_SIZES[letter]
    return control(
        0, letter.upper(), f"How many {noun}; 0 is all of a layer's, or {usual} synthetic ones",
        between=(0, most), log=True, role="data", axis=f"{letter.upper()} ({noun})", **hints,
    )  # fmt: skip


class DataSettings(StudySettings):
    data: DataChoice = control(
        "outlier-channels", "Data", "Three real layers, or synthetic values",
        with_inputs=[0], role="data",
    )  # fmt: skip
    tail: float = control(
        3.0, "Tail", "Student's t degrees of freedom; fewer is heavier",
        between=(1.5, 10), step=0.1, when={"data": ["heavy-tailed"]}, with_inputs=[0],
        role="data", axis="Tail (degrees of freedom)",
    )  # fmt: skip
    outliers: int = control(
        4, "Outliers", "How many channels are large",
        between=(0, 32), when={"data": ["outliers"]}, with_inputs=[0],
        role="data", axis="Outliers (channels)",
    )  # fmt: skip
    outlier_size: float = control(
        30.0, "Outlier size", "How many times larger those channels are",
        between=(1, 1000), log=True, when={"data": ["outliers"]}, with_inputs=[0],
        role="data", axis="Outlier size (times the other channels)",
    )  # fmt: skip
    seed: int = control(
        0, "Seed", "Of the random values",
        between=(0, 999), when=_SYNTHETIC, with_inputs=[0], role="data", axis="Seed (number)",
    )  # fmt: skip


class TensorSettings(DataSettings):
    tensor: Literal["x", "weight"] = control(
        "x", "Tensor", "The activations or the weight", with_inputs=[0, 2], role="data"
    )


@dataclass(frozen=True, eq=False)
class Matrix:
    values: Tensor  # [rows, columns], finite, in a 16-bit type or float32
    name: str  # "x" or "weight"
    source: str
    key: Hashable  # changes whenever the values do
    given_as: str = ""  # the dtype and shape that the user passed

    @property
    def label(self) -> str:
        return f"{self.source} ({self.shape_text})"

    @property
    def shape_text(self) -> str:
        return self.given_as or describe(self.values)

    @property
    def line(self) -> str:
        """What one of its rows is called."""
        return "token" if self.name == "x" else "row"

    @property
    def is_large(self) -> bool:
        """Whether a slider's move works on a sample of it."""
        return self.values.numel() > WHOLE_VALUES

    def budget(self, context: Context) -> int | None:
        """Return how many values to work on, or None for all."""
        return PREVIEW_VALUES if self.is_large and not context.whole else None


def sizes_of(settings: DataSettings) -> dict[str, int]:
    """Return those of m, k and n that a study has, and that are set."""
    return {name: size for name, size in settings if name in _USUAL_SIZES and size}


def one_tensor(context: Context, settings: TensorSettings) -> Matrix:
    """Return the matrix that a study of one tensor works on."""
    return matrix(context, settings, tensor_name(context, settings))


def tensor_name(context: Context, settings: TensorSettings) -> str:
    """Say whether a study of one tensor works on "x" or on "weight"."""
    return next(iter(context.inputs)) if len(context.inputs) == 1 else settings.tensor


def layer_tensors(context: Context, settings: DataSettings) -> tuple[Matrix, Matrix, str]:
    """Return x [M, K], the weight [N, K], and a label for both."""
    sizes = sizes_of(settings)
    if not context.inputs and settings.data not in LAYERS:
        _check_synthetic_sizes(_USUAL_SIZES | sizes)
    x, weight = (_uncut(context, settings, name) for name in TENSORS)
    (m, k), (n, depth) = x.values.shape, weight.values.shape
    given = context.inputs["weight"].value if "weight" in context.inputs else weight.values
    if given.dim() == 3 and len(given) > 1 and not is_convolution(given):
        raise LabError(
            f"weight is {list(given.shape)}, which holds {len(given)} experts, but a layer has "
            "one weight [N, K]. Pick an expert, as in weight[0], with the tokens routed to it."
        )
    if k != depth:
        fix = "Pass a layer's input with its own weight."
        if k == n:
            fix = "Pass weight.T, or press Transpose in its slot."
        if is_convolution(given):
            fix = "For a convolution, pass x's patches, from torch.nn.functional.unfold(...).mT."
        raise LabError(
            f"x is [{m}, {k}] and weight is [{n}, {depth}], but weight must be [N, {k}]. {fix}"
        )
    x, weight = _cut(x, sizes), _cut(weight, sizes)
    second = weight.label if context.inputs else f"weight ({weight.shape_text})"
    return x, weight, f"{x.label}, {second}"


def matrix(context: Context, settings: DataSettings, name: str) -> Matrix:
    """Return "x" or "weight": the user's, or else the bundled or synthetic one."""
    return _cut(_uncut(context, settings, name), sizes_of(settings))


def _cut(whole: Matrix, sizes: dict[str, int]) -> Matrix:
    """Keep a matrix's first rows and columns, as many as the sizes ask for."""
    if not sizes or whole.name not in _AXES:
        return whole
    shape = []
    for setting, has in zip(_AXES[whole.name], whole.values.shape, strict=True):
        shape.append(sizes.get(setting, has))
        if shape[-1] > has:
            raise LabError(
                f"{setting} is {shape[-1]:,}, but {whole.source} has only {has:,} "
                f"{'columns' if setting == 'k' else 'rows'}. Choose at most that, or 0 for all. "
                "Synthetic data, such as data='normal', comes in any size."
            )
    if tuple(shape) == whole.values.shape:
        return whole
    given_as = f"{whole.shape_text}, cut to {shape[0]}x{shape[1]}"
    values = whole.values[: shape[0], : shape[1]]
    return replace(whole, values=values, key=(whole.key, *shape), given_as=given_as)


def _check_synthetic_sizes(sizes: dict[str, int]) -> None:
    for name in TENSORS:
        rows, columns = _AXES[name]
        if (count := sizes[rows] * sizes[columns]) > MAX_SYNTHETIC_VALUES:
            raise LabError(
                f"A synthetic {name} of {sizes[rows]:,} x {sizes[columns]:,} has {count:,} values, "
                f"over the limit of {MAX_SYNTHETIC_VALUES:,}. Lower {rows} or {columns}."
            )


def _uncut(context: Context, settings: DataSettings, name: str) -> Matrix:
    if context.inputs:
        if name not in context.inputs:
            raise IncompleteError(
                f"This study needs {name} too: x is [..., K] and weight is [N, K]."
            )
        given = context.inputs[name]
        values, given_as = given.value, describe(given.value)
        if name == "weight" and is_convolution(values):
            values = values.flatten(1)
        finite = context.cached(("data", name), None, lambda: finite_rows(values, name))
        if name == "weight" and given.value.dim() > 2:
            given_as += f", as {len(finite)}x{finite.shape[1]}"
        return Matrix(finite, name, given.label, name, given_as)
    if settings.data in LAYERS:
        source = f"SmolLM2-135M {LAYERS[settings.data].removeprefix('model.')} {name}"
        return Matrix(bundled_layer(settings.data)[TENSORS.index(name)], name, source, source)
    kind, seed = settings.data, settings.seed + 1000 * TENSORS.index(name)
    shape: dict[str, Any] = settings.model_dump(include={"tail", "outliers", "outlier_size"})
    if name == "weight" and not isinstance(settings, TensorSettings):
        kind, shape = "normal", {}  # in a matmul, the sliders shape x alone
    rows, columns = ((_USUAL_SIZES | sizes_of(settings))[axis] for axis in _AXES[name])
    key = name, kind, seed, rows, columns, *shape.values()
    # A real weight is about 1 / sqrt(K), which keeps the products within float16.
    size = 2**-4 if name == "weight" else 1
    values = context.cached(
        ("data", name), key, lambda: synthetic(kind, (rows, columns), seed, **shape) * size
    )
    return Matrix(values, name, f"synthetic {kind} {name}, seed {settings.seed}", key)
