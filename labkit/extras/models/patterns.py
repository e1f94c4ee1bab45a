"""Matches layers' names to a recipe's patterns, as msModelSlim's ConfigSet does with wcmatch.

The patterns are the shell's, with {a,b} and {1..9}.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import translate
from functools import lru_cache
from itertools import islice

from labkit.errors import LabError

MAX_EXPANSIONS = 1000  # of one pattern's braces, as in wcmatch
_WILD = re.compile(r"[*?\[{]")
_BRACES = re.compile(r"\{([^{}]*,[^{}]*|(\d{1,4})\.\.(\d{1,4}))\}")


def matches(layer: str, patterns: Sequence[str]) -> bool:
    """Return whether any of the patterns names the layer."""
    return layer in patterns or bool(_compiled(tuple(patterns)).fullmatch(layer))


def selects(layer: str, include: Sequence[str], exclude: Sequence[str]) -> bool:
    """Return whether a step's patterns include the layer, and do not exclude it."""
    return matches(layer, include) and not matches(layer, exclude)


def unmatched(patterns: Iterable[str], layers: Iterable[str]) -> list[str]:
    """Return the patterns that name none of the layers, each once and in order."""
    known = set(layers)
    others = (pattern for pattern in dict.fromkeys(patterns) if pattern not in known)
    return [pattern for pattern in others if not any(matches(name, [pattern]) for name in known)]


@lru_cache(maxsize=256)
def _compiled(patterns: tuple[str, ...]) -> re.Pattern[str]:
    """Join the patterns that are not exact names. Lists of those are long, and slow to compile."""
    plain: list[str] = []
    for pattern in filter(_WILD.search, patterns):
        expanded = list(islice(_expanded(pattern), MAX_EXPANSIONS + 1))
        if len(expanded) > MAX_EXPANSIONS:
            raise LabError(f"The braces of {pattern!r} give over {MAX_EXPANSIONS:,} names. Use *.")
        plain += expanded
    return re.compile("|".join(translate(each.replace("[^", "[!")) for each in plain))


def _expanded(pattern: str) -> Iterator[str]:
    if not (braces := _BRACES.search(pattern)):
        yield pattern
        return
    choices = range(int(braces[2]), int(braces[3]) + 1) if braces[2] else braces[1].split(",")
    before, after = pattern[: braces.start()], pattern[braces.end() :]
    for choice in choices:
        yield from _expanded(f"{before}{choice}{after}")
