"""Puts a recipe and its calibration data where the exporter runs.

The tool copies its recipe into the export, so the data get plain, relative names.
"""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import yaml

from labkit.extras.models.exporter.environment import package

DATASET_KEYS = ("dataset", "calib_dataset", "anti_dataset")  # the last two are of the v0 format


def is_multimodal(document: Mapping[str, Any]) -> bool:
    """Say whether a recipe is for a vision-language model."""
    return str(document.get("apiversion")).startswith("multimodal_vlm")


def write_recipe(document: Mapping[str, Any], texts: Sequence[str], work: Path) -> str:
    """Write the recipe, with `texts` as its data if there are any, and return its file's name."""
    spec = dict(document["spec"])
    if texts and document.get("apiversion") == "modelslim_v0":
        keys = ["calib_dataset", *spec.keys() & {"anti_dataset"}]
        spec |= dict.fromkeys(keys, _write_texts(texts, work))
    elif texts:
        spec["dataset"] = (_with_images if is_multimodal(document) else _write_texts)(texts, work)
    for key in DATASET_KEYS:
        if os.path.isabs(str(spec.get(key))):
            given = Path(spec[key])
            spec[key] = key + given.suffix
            (shutil.copytree if given.is_dir() else shutil.copyfile)(given, work / spec[key])
    (work / "recipe.yaml").write_text(yaml.safe_dump({**document, "spec": spec}, sort_keys=False))
    return "recipe.yaml"


def _write_texts(texts: Sequence[str], work: Path) -> str:
    (work / "calibration.json").write_text(json.dumps(list(texts)))
    return "calibration.json"


def _with_images(texts: Sequence[str], work: Path) -> str:
    """A vision adapter refuses a text with no image, so each gets one of the tool's own."""
    images = sorted(package().glob("lab_calib/calibImages/*.jpg"))
    samples = zip(texts, cycle(images), strict=False)
    lines = (json.dumps({"text": text, "image": str(image)}) for text, image in samples)
    (work / "index.jsonl").write_text("\n".join(lines))
    return "index.jsonl"
