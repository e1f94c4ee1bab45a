"""What a command is made of. The lab and each extra define theirs in a `commands` module."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

CHIP_HELP = "310P, A2, A3 or 950"
FIGURE_HELP = "a .png, .svg, .pdf or .html; its .csv and .json are written beside it"
INPUTS_HELP = "also write your texts, tokens and tensors, which an export otherwise leaves out"


@dataclass(frozen=True)
class Reply:
    """What a command hands back: its text, the same as JSON, and its exit code."""

    text: str
    document: dict[str, Any]
    code: int = 0


class CommandParser(ArgumentParser):
    """A command's parser. Arguments that take a slow import are added only once it is chosen."""

    add_late_arguments: Callable[[Callable[..., Any]], None] | None = None

    def parse_known_args(self, *args: Any, **kwargs: Any) -> Any:
        if self.add_late_arguments:
            self.add_late_arguments(self.add_argument)
        return super().parse_known_args(*args, **kwargs)


def add_command(
    subparsers: Any,
    action: Callable[[Namespace], Reply],
    *,
    json: bool = True,
    late: Callable[[Callable[..., Any]], None] | None = None,
) -> Callable[..., Any]:
    """Add a command with the name and docstring of `action`, and return its `add_argument`."""
    text = action.__doc__
    parser = subparsers.add_parser(action.__name__, help=text, description=text, allow_abbrev=False)
    parser.set_defaults(action=action)
    parser.add_late_arguments = late
    if json:
        parser.add_argument("--json", action="store_true", help="print JSON")
    return parser.add_argument
