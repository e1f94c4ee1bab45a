"""The errors that labkit raises for bad input."""

import re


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


def without_folders(message: str) -> str:
    """Cut each absolute path in another program's message to its last name, so it can be shared."""
    return re.sub(r"(?<![\w.])/(?:[^\s/'\":]+/)+", "", message)
