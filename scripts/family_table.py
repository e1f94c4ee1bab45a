"""Take every family through every step, and rewrite the table in docs/extras/families.md.

    .venv/bin/python -m scripts.family_table [--check]

It needs msModelSlim (`labkit tools install msmodelslim`) and the server that LABKIT_SERVER names.
A fault in any step leaves the page as it was, and makes the exit code 1.
"""

import argparse
import difflib
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from labkit.extras.models import exporter
from tests.families.steps import FAMILIES, STEPS, folder_name, run_family

PAGE = Path(__file__).parents[1] / "docs" / "extras" / "families.md"


def table(rows: Mapping[str, Mapping[str, str]]) -> str:
    """Return the Markdown for each family's cells."""
    lines = [["Family", *(step.capitalize() for step in STEPS)], ["---"] * (1 + len(STEPS))]
    for name, cells in rows.items():
        lines.append([name, *(re.sub(r"([|*<])", r"\\\1", cells[step]) for step in STEPS)])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def rewritten(page: str, rows: Mapping[str, Mapping[str, str]]) -> str:
    """Return the page with its first table replaced."""
    return re.sub(r"(?m)(^\|.*\n)+", lambda _: table(rows), page, count=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--check", action="store_true", help="fail if the page would change")
    given = parser.parse_args()
    if not exporter.is_installed() or "LABKIT_SERVER" not in os.environ:
        sys.exit("Run `labkit tools install msmodelslim` and set LABKIT_SERVER first.")
    rows, faults = {}, []
    with TemporaryDirectory() as work:
        for family in FAMILIES:
            rows[family.name], found = run_family(family, Path(work, folder_name(family)))
            print(*found, sep="\n", end="", file=sys.stderr)
            faults += [family.name] if found else []
    if faults:
        sys.exit(f"{table(rows)}These have faults, which are shown above: {'; '.join(faults)}.")
    old = PAGE.read_text(encoding="utf-8")
    new = rewritten(old, rows)
    if not given.check:
        PAGE.write_text(new, encoding="utf-8")
    elif new != old:
        print(*difflib.unified_diff(old.split("\n"), new.split("\n"), "page", "run"), sep="\n")
        sys.exit(f"{PAGE.name} is not what the run gives. Mend the cause, or run without --check.")


if __name__ == "__main__":
    main()
