"""The errors that labkit raises for bad input."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class LabError(ValueError):
    """Bad input. The message names the cause and the fix."""


class ContractError(LabError):
    """A call that the chip would refuse."""


class NotModelledError(LabError):
    """A call that the chip may accept, but whose arithmetic labkit does not know."""

    def __init__(self, form: str, fix: str = "") -> None:
        fix = fix or "The chip may accept it: call torch_npu directly on a device."
        super().__init__(f"{form} is not modelled. {fix}")


class NoSuchModelError(NotModelledError, AttributeError):
    """A name of the vendor's that labkit lacks. `hasattr` is false for it."""


class LabWarning(UserWarning):
    """Input of which a part was left out."""


@contextmanager
def within_memory(subject: object) -> Iterator[None]:
    """Turn a failed allocation into a LabError that names what did not fit."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # torch reports a failed allocation or mapping as a RuntimeError.
        if isinstance(error, RuntimeError) and "allocate memory" not in str(error):
            raise
        raise LabError(
            f"{subject} does not fit within this process's memory limit. "
            "Allow it more memory, or pass only the part that you need."
        ) from None


def without_folders(message: str) -> str:
    """Cut each absolute path in another program's message to its last name, so it can be shared."""
    return re.sub(r"(?<![\w.])/(?:[^\s/'\":]+/)+", "", message)
