"""Find a recipe and its calibration data, alike for a survey and for an export."""

import os
from difflib import get_close_matches
from pathlib import Path

from labkit.errors import LabError
from labkit.extras.models.exporter import environment
from labkit.files import documents


def recipe_file(name: str | os.PathLike[str]) -> Path:
    """Return a YAML's path, from that or from the name of a recipe that msModelSlim ships."""
    if not isinstance(name, str | os.PathLike) or os.path.isfile(os.path.expanduser(name)):
        return documents.existing(name)
    shipped, stem = environment.shipped_recipes(), os.fspath(name).removesuffix(".yaml")
    if stem in shipped:
        return shipped[stem]
    if not shipped:
        hint = "For msModelSlim's own recipes, run `labkit tools install msmodelslim`."
    else:
        nearest = get_close_matches(stem, shipped, cutoff=0)
        hint = f"msModelSlim ships no such recipe either. The nearest are {', '.join(nearest)}."
    raise LabError(f"There is no file {name}. The working folder is {Path.cwd()}. {hint}")


def find_dataset(name: str, recipe: Path) -> Path | None:
    """Look for a recipe's data beside it, in the working folder, and among msModelSlim's own."""
    places = recipe.parent / name, recipe.parent / Path(name).name, Path(name), shipped_data(name)
    return next((place.absolute() for place in places if os.path.exists(place)), None)


def shipped_data(name: str) -> Path:
    """Return where msModelSlim would keep calibration data of this name."""
    return environment.package() / "lab_calib" / name
