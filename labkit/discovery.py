"""Find studies, operators and commands by their files, so that the lab need not import an extra."""

import pkgutil
from functools import cache
from pathlib import Path

_ROOT = Path(__file__).parent


@cache
def modules_in(*patterns: str) -> dict[str, str]:
    """Return the full name of each module in the matching folders, by its own name."""
    found = {}
    for pattern in patterns:
        for folder in sorted(_ROOT.glob(pattern)):
            package = ".".join(folder.relative_to(_ROOT.parent).parts)
            for module in pkgutil.iter_modules([str(folder)]):
                found[module.name] = f"{package}.{module.name}"
    return found
