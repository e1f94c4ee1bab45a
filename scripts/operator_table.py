"""Rewrite the table in docs/operators.md: .venv/bin/python scripts/operator_table.py"""

import re
from pathlib import Path

from labkit.ascend.chips import CHIPS
from labkit.ascend.ops import operators

PAGE = Path(__file__).parents[1] / "docs" / "operators.md"


def table() -> str:
    lines = [["Operator", *CHIPS], ["---"] * (1 + len(CHIPS))]
    for name, operator in sorted(operators().items(), key=lambda item: item[0].lstrip("_")):
        found = (operator.evidence.get(chip.family) for chip in CHIPS.values())
        lines.append([f"`{name}`", *(kind.value if kind else "not offered" for kind in found)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def rewritten(page: str) -> str:
    """Return the page with the first table under "Evidence" replaced."""
    return re.sub(r"(## Evidence\n[^|]*)(\|.*\n)+", lambda found: found[1] + table(), page)


if __name__ == "__main__":
    PAGE.write_text(rewritten(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
