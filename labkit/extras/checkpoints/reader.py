"""Open a quantized checkpoint without reading its tensors, then read a layer at a time."""

import difflib
import os
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.backends import choose_backend
from labkit.errors import LabError, NotModelledError
from labkit.extras.checkpoints.folder import Folder, read_folder, weight_of
from labkit.extras.checkpoints.layouts import (
    FLOAT_TYPES,
    PARAMETERS,
    decode_layer,
)
from labkit.extras.checkpoints.served_layer import serve_stored
from labkit.files.readers.safetensors import Shards
from labkit.files.tensors import as_tensor, read_dtype
from labkit.quant.quantized_linear import QuantizedLinear
from labkit.quant.server_rules import Placement
from labkit.torch_defaults import standard_defaults


@dataclass(frozen=True, eq=False)
class StoredLayer:
    """Calling it gives what the exporter meant; `served` gives what a server would compute."""

    name: str
    tensors: dict[str, Tensor]  # by the last part of each name
    _folder: Folder

    def __repr__(self) -> str:
        return f"<{self.name}: {self._folder.tag(self.name)} {list(self.shape)}>"

    @standard_defaults()
    def __call__(self, x: Any) -> Tensor:
        """Turn x [..., K] into [..., N] in x's dtype, with no rounding but that to codes."""
        x = as_tensor(x, "x")
        if self._is_quantized:
            y = self.quantized.meant(self.rows(x))
        else:
            y = self.rows(x).double() @ self.tensors["weight"].double().T
            y += self.tensors.get("bias", 0)
        return y.reshape(*x.shape[:-1], -1).to(x.dtype if x.is_floating_point() else torch.float32)

    @standard_defaults()
    def served(self, x: Any, *, chip: str | None = None, dtype: Any = None) -> Tensor:
        """Run x [..., K] through vllm-ascend's calls, by default in the config's dtype.

        Raises ContractError where the server could not serve the layer.
        """
        runs_in = self.dtype if dtype is None else read_dtype(dtype)
        backend = choose_backend(chip, self.placement(None, runs_in).chip)
        placement = self.placement(backend.chip.name, runs_in)
        loaded = serve_stored(self.quantized, backend, placement, self.tensors.get("scale_bias"))
        return loaded(as_tensor(x, "x"))

    @property
    def shape(self) -> tuple[int, ...]:
        """Return the weight's shape, [N, K]."""
        return self.quantized.shape if self._is_quantized else tuple(self.tensors["weight"].shape)

    @property
    def dtype(self) -> torch.dtype:
        """Return the dtype that a server would run it in."""
        return self._folder.dtype

    @cached_property
    @standard_defaults()
    def quantized(self) -> QuantizedLinear:
        """Decode the layer into its codes and scales."""
        self._check_quantized()
        return decode_layer(self.name, self._folder.layouts[self.name], self.tensors)

    def placement(self, chip: str | None, dtype: torch.dtype) -> Placement:
        """Return where it is served: on `chip`, or else the first with a method for it."""
        self._check_quantized()
        return self._folder.placement(self.name, chip, dtype)

    def rows(self, x: Tensor) -> Tensor:
        """Return x [..., K] as rows [M, K], or refuse it if K is not the layer's."""
        if x.shape[-1:] != self.shape[1:] or x.numel() == 0:
            raise LabError(f"x is {list(x.shape)}, but {self.name} takes [..., {self.shape[1]}].")
        return x.reshape(-1, x.shape[-1])

    @property
    def _is_quantized(self) -> bool:
        return self.name in self._folder.layouts

    def _check_quantized(self) -> None:
        if not self._is_quantized:
            raise LabError(f"{self.name} is stored in float, so no quantized operator serves it.")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """A quantized checkpoint, whose layers are read when they are asked for."""

    folder: Folder

    def __repr__(self) -> str:
        return (
            f"<checkpoint {self.folder.path.resolve().name}: {len(self.layers)} quantized layers>"
        )

    @cached_property
    def layers(self) -> dict[str, str]:
        """Return the tag of each quantized layer, by name."""
        folder = self.folder
        stored = [name for name in folder.layouts if weight_of(folder.layers[name])]
        return {name: folder.layouts[name].tag for name in sorted(stored, key=natural_order)}

    @standard_defaults()
    def layer(self, name: str) -> StoredLayer:
        """Read one linear layer. Call it on x for what its exporter meant, or use `.served(x)`."""
        folder, name = self.folder, str(name).removesuffix(".weight")
        parts, layout = folder.layers.get(name, {}), folder.layouts.get(name)
        for tensor, shard in folder.lost.items():
            if tensor.rpartition(".")[0] == name:
                raise LabError(folder.damage.get(shard, f"{shard} lacks {tensor}. Copy it again."))
        required = layout.required if layout else ("weight",)
        missing = [part for part in required if part not in parts]
        if missing and folder.damage:
            raise LabError(f"Cannot read {name}. {next(iter(folder.damage.values()))}")
        if not parts:
            near = difflib.get_close_matches(name, list(self.layers)[:5000], n=3, cutoff=0)
            raise LabError(f"{folder.path} has no layer {name!r}. Nearest: {', '.join(near)}.")
        if layout and layout.scheme is None:
            raise NotModelledError(f"{name}, a {layout.tag} layer,")
        if missing:
            raise LabError(
                f"{name} is tagged {folder.tag(name)} but lacks {', '.join(missing)}. "
                "Export it again."
            )
        if layout is None and (
            PARAMETERS.intersection(parts)
            or len(parts["weight"].shape) != 2
            or parts["weight"].dtype not in FLOAT_TYPES
        ):
            raise LabError(
                f"{name} is neither a float linear layer nor tagged. Run `labkit audit`."
            )
        wanted = (layout.used_parts if layout else {"weight", "bias"}).intersection(parts)
        with Shards() as shards:
            return StoredLayer(name, {part: shards.copy(parts[part]) for part in wanted}, folder)


def open_checkpoint(folder: str | os.PathLike[str]) -> Checkpoint:
    """Open an AscendV1, compressed-tensors or FP8 folder. Only the headers are read."""
    return Checkpoint(read_folder(folder))


def natural_order(name: str) -> str:
    """Return a key that sorts block 2 before block 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(8), name)
