"""The base of every operator. A class is the operator; an instance is one call of it."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from enum import Enum
from functools import cache
from numbers import Integral
from types import UnionType
from typing import Any, ClassVar, Protocol, TypeVar, get_args, get_origin

import torch
from torch import Tensor

from labkit.ascend.chips import CHIPS, Chip, Family, Habits
from labkit.ascend.formats.records import Format
from labkit.errors import ContractError, LabError
from labkit.torch_defaults import standard_defaults

Stages = dict[str, Tensor]
Call = TypeVar("Call", bound="Operator")


class Evidence(Enum):
    """The strongest thing that a model's arithmetic rests on."""

    DOCUMENTED = "documentation"
    VENDOR_TEST = "vendor test"
    KERNEL = "kernel source"
    PRINTED = "kernel source, printed values"


@dataclass(frozen=True)
class Roles:
    """Which arguments or outputs play which part, for a diagnosis to vary."""

    rows: tuple[str, ...] = ()  # arguments with one entry per output row
    scales: tuple[str, ...] = ()
    offsets: tuple[str, ...] = ()
    bias: str | None = None
    weight: str | None = None
    groups: str | None = None  # the group list


@dataclass(frozen=True)
class Freedom:
    """One way in which a right kernel may differ from the model."""

    reason: str
    changes: tuple[Mapping[str, Any], ...]  # of Habits; any value between their results is right
    documented: bool = True  # False where the vendor merely says nothing


@dataclass(frozen=True)
class Run:
    chip: Chip
    habits: Habits
    keep: Collection[str]  # the stages to return whole


class Vendor(Protocol):
    """What the NPU back end hands to `launch`."""

    torch_npu: Any

    def defaults_of(self, name: str) -> dict[str, Any]: ...
    def load(self, module: str) -> Any: ...
    def synchronize(self) -> None: ...


@dataclass(frozen=True, eq=False)
class Operator:
    """Subclasses declare the vendor's arguments as fields, in the vendor's order.

    A list of tensors is declared as Sequence[Tensor].
    """

    name: ClassVar[str]
    evidence: ClassVar[Mapping[Family, Evidence]]  # a family left out does not offer it
    roles: ClassVar[Roles] = Roles()
    written: ClassVar[tuple[str, ...]] = ()  # the arguments that `deliver` overwrites

    @property
    def outputs(self) -> tuple[str, ...]:
        """The stages that the call returns. The first is "y"; how many may depend on the call."""
        return ("y",)

    @property
    def unwritten(self) -> tuple[str, ...]:
        """The outputs that a device allocates but never fills. A diagnosis leaves them out."""
        return ()

    @property
    def gives_tiles(self) -> bool:
        """Whether "y" is in a tiled format such as NZ, which torch_npu must be told to allow."""
        return False

    def check(self, chip: Chip) -> None:
        """Raise ContractError for what the chip refuses, or NotModelledError. Read no values."""
        raise NotImplementedError

    def check_values(self) -> None:
        """Check what depends on the values in a tensor, such as a group list."""

    def model(self, run: Run) -> Stages:
        """Return the outputs, and those inner stages of `run.keep` that this call has."""
        raise NotImplementedError

    def habits(self, chip: Chip) -> Habits:
        """Return the habits of the kernel that this chip runs for the call."""
        return Habits(saturates=chip.saturates)

    def freedoms(self, chip: Chip) -> list[Freedom]:
        """Return the ways in which a right kernel on this chip may differ from the model."""
        return []

    def code_formats(self) -> dict[str, Format]:
        """Return the format of each argument or output that holds codes."""
        return {}

    def device_index(self, default: int) -> int:
        """Return the device that the real call runs on."""
        return default

    def launch(self, vendor: Vendor) -> Any:
        """Make the real call. Older releases lack some arguments, and have other defaults.

        So a default is left out, unless the installed release would take another value for it.
        """
        parameters, installed = self.signature().parameters, vendor.defaults_of(self.name)
        args, kwargs = [], {}
        for name, value in self.arguments().items():
            default = parameters[name].default
            changed = isinstance(value, Tensor) or is_tensor_list(value) or value != default
            if default is inspect.Parameter.empty:
                args.append(value)
            elif changed or (value is not None and installed.get(name, value) != value):
                kwargs[name] = value
        function = getattr(vendor.torch_npu, self.name, None)
        if function is None:
            raise LabError(
                f"torch_npu {vendor.torch_npu.__version__} has no {self.name}. Install a newer "
                'release, or call a chip\'s model, such as labkit.backend("A2").'
            )
        return function(*args, **kwargs)

    def deliver(self, stages: Stages) -> Any:
        """Return what the vendor's function returns."""
        results = tuple(stages[name] for name in self.outputs)
        return results if len(results) > 1 else results[0]

    @classmethod
    @cache
    def signature(cls) -> inspect.Signature:
        """Return the vendor's signature, without annotations."""
        parameters = inspect.signature(cls).parameters.values()
        return inspect.Signature([p.replace(annotation=p.empty) for p in parameters])

    def arguments(self) -> dict[str, Any]:
        """Return every argument by its name, defaults included."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def tensors(self) -> Stages:
        """Return each tensor by its argument's name. Those of a list are "x.0", "x.1" and so on."""
        found = {}
        for name, value in self.arguments().items():
            if isinstance(value, Tensor):
                found[name] = value
            elif is_tensor_list(value):
                found |= {f"{name}.{index}": tensor for index, tensor in enumerate(value)}
        return found

    def map_tensors(self: Call, change: Callable[[Tensor], Tensor]) -> Call:
        """Return the same call, with `change` applied to each tensor."""
        changed = {name: map_argument(change, value) for name, value in self.arguments().items()}
        return replace(self, **changed)

    def verify(self, chip: Chip, *, values: bool = True) -> None:
        """Check the argument types and the contract, naming the operator and chip on failure."""
        try:
            if chip.family not in self.evidence:
                offered = [c.name for c in CHIPS.values() if c.family in self.evidence]
                raise ContractError(f"this chip does not offer it. Use {' or '.join(offered)}.")
            for field in fields(self):
                _check_type(field.name, getattr(self, field.name), field.type)
            self.check(chip)
            if values:
                self.check_values()
        except LabError as error:
            error.args = (f"{self.name} on {chip.name}: {error}",)
            raise

    def compute(self, chip: Chip, keep: Collection[str] = (), **changes: Any) -> Stages:
        """Run the model of a verified call on CPU tensors, with any changes to its habits."""
        run = Run(chip, replace(self.habits(chip), **changes), {*self.outputs, *keep})
        with torch.no_grad(), standard_defaults():
            return self.model(run)


def is_tensor_list(value: object) -> bool:
    """Return whether an argument is a list or tuple that holds tensors."""
    return isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value)


def map_argument(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply `change` to a tensor, or to each of a list. Any other argument stays as it is."""
    if is_tensor_list(value):
        return [map_argument(change, item) for item in value]
    return change(value) if isinstance(value, Tensor) else value


def _check_type(name: str, value: Any, annotation: Any) -> None:
    options = get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)
    if Sequence[Tensor] in options and value is not None:
        if isinstance(value, list | tuple) and all(isinstance(item, Tensor) for item in value):
            return
        raise ContractError(f"{name} must be a list of tensors. Pass a single one as [{name}].")
    of_ints = isinstance(value, list | tuple) and any(int in get_args(each) for each in options)
    if of_ints and not all(isinstance(item, Integral) for item in value):
        raise ContractError(f"{name} is {value!r:.60}, but must hold whole numbers.")
    kinds = tuple(get_origin(option) or option for option in options)
    if isinstance(value, kinds) or (float in kinds and isinstance(value, int)):
        return
    wanted = " or ".join("None" if kind is type(None) else kind.__name__ for kind in kinds)
    fix = " Convert it with torch.as_tensor." if Tensor in kinds and value is not None else ""
    raise ContractError(f"{name} is of type {type(value).__name__}, but must be {wanted}.{fix}")
