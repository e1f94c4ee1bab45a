"""What some tests need beyond the checkout. Without it they skip, and say why."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def reference(path):
    """A file of the vendors' reference data, which is kept outside the project."""
    found = Path(os.environ.get("LABKIT_REFERENCE_DATA", ROOT.parent / "shared" / "data"), path)
    if not found.exists():
        pytest.skip("needs the reference data; set LABKIT_REFERENCE_DATA to its folder")
    return found


def tool(present, reason):
    """CI installs every tool, so there a missing one is a failure."""
    if not present:
        (pytest.fail if os.environ.get("LABKIT_REQUIRE_TOOLS") else pytest.skip)(reason)
