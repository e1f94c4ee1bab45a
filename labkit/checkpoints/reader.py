"""Open a quantized checkpoint without reading its tensors."""

import difflib
import os
import re
from dataclasses import dataclass
from functools import cached_property

from labkit.checkpoints.folder import Folder, read_folder
from labkit.checkpoints.schemes import FLOAT, FLOAT_TYPES, PARAMETERS
from labkit.checkpoints.serving import ServableLayer
from labkit.errors import LabError, NotModelledError


@dataclass(frozen=True, eq=False)
class Checkpoint:
    _folder: Folder

    def __repr__(self) -> str:
        return f"<checkpoint {self._folder.path}: {len(self.layers)} quantized layers>"

    @cached_property
    def layers(self) -> dict[str, str]:
        """The tag of each quantized layer, by name."""
        folder = self._folder
        stored = [
            n for n, parts in folder.layers.items() if {"weight", "weight_packed"} & set(parts)
        ]
        tags = {name: folder.scheme(name)[0] for name in sorted(stored, key=_natural)}
        return {name: tag for name, tag in tags.items() if tag and tag != FLOAT}

    def layer(self, name: str) -> ServableLayer:
        """Read one linear layer. Call it on x for what its exporter meant, or use `.served(x)`."""
        folder, name = self._folder, str(name).removesuffix(".weight")
        parts, (tag, scheme) = folder.layers.get(name, {}), folder.scheme(name)
        for tensor, shard in folder.lost.items():
            if tensor.rpartition(".")[0] == name:
                raise LabError(folder.damage.get(shard, f"{shard} lacks {tensor}. Copy it again."))
        missing = [
            part for part in (scheme.required if scheme else ["weight"]) if part not in parts
        ]
        if missing and folder.damage:
            raise LabError(f"Cannot read {name}. {next(iter(folder.damage.values()))}")
        if not parts:
            near = difflib.get_close_matches(name, list(self.layers)[:5000], n=3, cutoff=0)
            raise LabError(f"{folder.path} has no layer {name!r}. Nearest: {', '.join(near)}.")
        if scheme is None and tag not in (None, FLOAT):
            raise NotModelledError(f"{name}, a {tag} layer,")
        if missing:
            raise LabError(
                f"{name} is tagged {tag} but lacks {', '.join(missing)}. Export it again."
            )
        if scheme is None and (
            PARAMETERS & set(parts)
            or len(parts["weight"].shape) != 2
            or parts["weight"].dtype not in FLOAT_TYPES
        ):
            raise LabError(
                f"{name} is neither a float linear layer nor tagged. Run `labkit audit`."
            )
        used = (*scheme.required, *scheme.optional) if scheme else ("weight",)
        wanted = {*used, "bias", "weight_scale_second"} & set(parts)
        return ServableLayer(
            name, scheme, {part: parts[part].load() for part in wanted}, folder.dtype
        )


def open_checkpoint(folder: str | os.PathLike[str]) -> Checkpoint:
    """Open an msModelSlim AscendV1 or compressed-tensors folder. Only the headers are read."""
    return Checkpoint(read_folder(folder))


def _natural(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(8), name)
