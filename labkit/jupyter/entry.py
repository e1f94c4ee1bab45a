"""labkit.explore: find a study by name, and open it in an explorer."""

from typing import Any

from labkit.explorer.view import View
from labkit.explorer.widgets.explorer import Explorer
from labkit.explorer.widgets.lifetime import tie_to_cell
from labkit.studies import study_named


def explore(study: str, /, **values: Any) -> Explorer:
    """Open a study with sliders: "error", "scales", "matmul", "recipes" and more.

    Keywords are its settings and inputs. x [..., K] and weight [N, K] may be torch tensors,
    NumPy arrays or paths; with neither, it uses a bundled layer of SmolLM2-135M.
    """
    explorer = Explorer(_open_view(study, values), _open_view)
    tie_to_cell(explorer)
    return explorer


def _open_view(study: str, values: dict[str, Any]) -> View:
    return View(study_named(study), **values)
