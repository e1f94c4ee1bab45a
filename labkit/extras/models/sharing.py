"""Name a result's model and texts in a way that others may see, and find them again."""

import hashlib
import json
import os
from pathlib import Path

from labkit.files.places import find_place, place_of

_CONFIG = "config.json"


def model_label(name: str, model_type: str) -> str:
    """Return a model's name on the hub, or words that stand for its folder."""
    if not name.startswith(("/", ".", "~")):
        return name
    return f"a local {model_type} model" if model_type else "a local model"


def model_place(source: str, folder: Path) -> str:
    """Return a hub name as it is, and for a model's folder the place of its config."""
    if not os.path.isabs(source):
        return source
    # The config itself may be a link that leads out of the folder, as in Hugging Face's cache.
    return Path(place_of(Path(source, "any file"), folder)).with_name(_CONFIG).as_posix()


def find_model(place: str, folder: Path) -> str:
    """Undo `model_place`."""
    is_folder = Path(place).name == _CONFIG
    return str(find_place(place, folder).parent.resolve()) if is_folder else place


def digest(value: object) -> str:
    """Return the hash that stands for a list of texts, or of windows of tokens."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
