"""Check a checkpoint for what would make a served model fail to load, or talk nonsense."""

import os
import re
from collections import Counter
from collections.abc import Generator, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from labkit.ascend.backends import choose_backend
from labkit.ascend.backends.cpu import CpuBackend
from labkit.ascend.formats.records import dtype_name
from labkit.errors import LabError, NotModelledError
from labkit.extras.checkpoints.completeness import check_completeness
from labkit.extras.checkpoints.configs import ConfigError
from labkit.extras.checkpoints.decoding import MisfitError, decode_layer
from labkit.extras.checkpoints.folder import Folder, read_folder
from labkit.extras.checkpoints.layouts import Layout
from labkit.extras.checkpoints.reader import natural_order, used_parts
from labkit.extras.checkpoints.report import Coverage, Finding, Report
from labkit.extras.checkpoints.structure import check_structure
from labkit.extras.checkpoints.values import check_layer, check_tensor, is_readable
from labkit.files.readers.safetensors import Shards
from labkit.files.tensors import read_dtype
from labkit.progress import progress_bar
from labkit.quant.loaded_linear import serving_fault
from labkit.quant.quantized_linear import QuantizedLinear
from labkit.quant.server_rules import REVISION, Placement, objection
from labkit.torch_defaults import standard_defaults

_EXPERTS = "the contracts of npu_grouped_matmul for {} layer(s) of routed experts"


@standard_defaults()
def audit(folder: str | os.PathLike[str], *, chip: str | None = None, dtype: Any = None) -> Report:
    """Check every tensor of a checkpoint, and return the findings, errors first.

    Each has a severity, a layer and a message, and `checked` and `not_checked` say how far the
    audit went. `dtype` is what it will be served in; the default is the config's. All layers are
    judged for one `chip`: by default this host's NPU, or else A2 unless a layer needs another.
    """
    coverage = Coverage()
    try:
        index = read_folder(folder)
    except ConfigError as error:
        coverage.checked.append(f"the types of the keys in {error.file.name}, to the first fault")
        coverage.not_checked.append(f"anything else, until {error.file.name} is corrected")
        finding = Finding("error", error.file.name, str(error))
        return Report([_without_folder(finding, error.file.parent)], coverage)
    serving = index.dtype if dtype is None else read_dtype(dtype)
    if serving not in (torch.float16, torch.bfloat16):
        raise LabError(f"dtype is {dtype_name(serving)}, but must be float16 or bfloat16.")
    backend = choose_backend(chip, index.home_chip(serving))
    is_inferred = chip in (None, "auto") and isinstance(backend, CpuBackend)
    walk = _Walk(index, backend.chip.name, is_inferred, serving)
    coverage.checked.append("the shards, and the tags against the tensors and within fused layers")
    findings = [*check_structure(index), *check_completeness(index, coverage), *walk.findings()]
    walk.describe(coverage)
    if is_inferred:
        coverage.not_checked.append(
            f"the chip that will serve it: the operators were {backend.label}"
        )
    findings.sort(key=lambda finding: natural_order(finding.layer))
    return Report([_without_folder(finding, index.path) for finding in findings], coverage)


def _without_folder(finding: Finding, folder: Path) -> Finding:
    """Name files without their folders, since a report may be shared."""
    return replace(finding, message=finding.message.replace(f"{folder}{os.sep}", ""))


@dataclass
class _Walk:
    """One pass over the tensors, which counts what it checks and what it cannot."""

    folder: Folder
    chip: str
    is_inferred: bool  # whether the layers chose the chip, and not the user or the host
    dtype: torch.dtype
    tensors_read: int = 0
    asked: int = 0  # layers put to the server's table
    contracts: int = 0  # layers put to the operators' contracts
    skipped: Counter[str] = field(default_factory=Counter)  # phrases with a place for the count
    # A contract depends on shapes and dtypes alone, so one layer of each kind is tried.
    refusals: dict[object, str | None] = field(default_factory=dict)
    noted: set[str] = field(default_factory=set)

    def findings(self) -> Iterator[Finding]:
        layers = self.folder.layers
        last_user = {e.file: name for name, parts in layers.items() for e in parts.values()}
        with Shards() as shards:
            for name, parts in progress_bar(layers.items(), "Auditing", unit="layer"):
                try:
                    yield from self._layer(name, {p: shards.view(e) for p, e in parts.items()})
                except LabError as error:
                    self.skipped["{} layer(s) that could not be read"] += 1
                    yield Finding("error", name, str(error))
                for file in {entry.file for entry in parts.values()}:
                    if last_user[file] == name:
                        shards.close(file)

    def describe(self, coverage: Coverage) -> None:
        dtype = dtype_name(self.dtype)
        coverage.checked.append(f"the values of {self.tensors_read:,} tensor(s), for {dtype}")
        if self.asked:
            coverage.checked.append(
                f"{self.asked:,} quantized layer(s) against the methods that vllm-ascend "
                f"{REVISION} has on {self.chip}"
            )
        if self.contracts:
            coverage.checked.append(
                f"{self.contracts:,} layer(s) against the modelled contracts of their operators"
            )
        for phrase, count in self.skipped.items():
            coverage.not_checked.append(phrase.replace("{}", f"{count:,}", 1))
        if self.folder.damage:
            coverage.not_checked.append("the tensors of the missing or damaged shards")
        if any(self.folder.description.attention.model_dump().values()):
            coverage.not_checked.append("the operators that run the quantized attention or cache")
        coverage.not_checked.append(
            "the model's accuracy, and splitting it across devices; no server or device was run"
        )

    def _layer(self, name: str, tensors: dict[str, Tensor]) -> Iterator[Finding]:
        layout = self.folder.layouts.get(name)
        bad_values = [
            finding
            for part, tensor in tensors.items()
            for finding in check_tensor(f"{name}.{part}", tensor, self.dtype)
        ]
        yield from bad_values
        decoded: set[str] = set()
        if layout is not None:
            placement = self.folder.placement(name, self.chip, self.dtype)
            refusal = objection(layout.method, placement, self.folder.source)
            self.asked += 1
            used = {part: tensors[part] for part in used_parts(layout).intersection(tensors)}
            layer = yield from self._decode(name, layout, used)
            if layer is not None:
                decoded = set(used)
                if not bad_values:
                    yield from check_layer(name, layer, used.get("scale_bias"), placement)
                refusal = refusal or self._refusal(layer, placement, used)
            if refusal:
                # Layers refused in the same words share a fault, whatever their sizes.
                fault = layout.tag + re.sub(r"\d+", "", refusal)
                yield Finding("error", name, self._conflict(name, layout) + refusal, fault)
            elif self._own_chip(name, layout) not in (None, "A2") and layout.tag not in self.noted:
                self.noted.add(layout.tag)
                message = f"{layout.tag} layers need {self.chip}, so all were checked for it."
                yield Finding("note", name, message)
        for part, tensor in tensors.items():
            if part in decoded or is_readable(tensor):
                self.tensors_read += 1
            else:
                self.skipped["the values of {} integer tensor(s) outside any decoded layer"] += 1

    def _own_chip(self, name: str, layout: Layout) -> str | None:
        """Return the first chip with a method for this layer, if the layers are to choose."""
        placement = self.folder.placement(name, None, self.dtype)
        is_offered = not objection(layout.method, placement, self.folder.source)
        return placement.chip if self.is_inferred and is_offered else None

    def _conflict(self, name: str, layout: Layout) -> str:
        own = self._own_chip(name, layout)
        if own in (None, self.chip):
            return ""
        return f"No chip serves the whole export: this layer suits {own}, and others {self.chip}. "

    def _decode(
        self, name: str, layout: Layout, tensors: dict[str, Tensor]
    ) -> Generator[Finding, None, QuantizedLinear | None]:
        try:
            if tensors.keys() >= set(layout.required):  # or else check_structure has reported it
                return decode_layer(name, layout, tensors)
        except MisfitError as error:
            yield Finding("error", name, str(error), f"misfit {error.part}")
        except NotModelledError:
            message = f"This form of {layout.tag} is not modelled, so its codes were not checked."
            yield Finding("warning", name, message)
        self.skipped[f"the codes and operators of {{}} {layout.tag} layer(s), not decoded"] += 1
        return None

    def _refusal(
        self, layer: QuantizedLinear, placement: Placement, tensors: dict[str, Tensor]
    ) -> str:
        forms = frozenset((part, t.shape, t.dtype) for part, t in tensors.items())
        kind = layer.scheme, placement, forms
        if kind not in self.refusals:
            try:
                self.refusals[kind] = serving_fault(layer, placement)
            except NotModelledError:
                self.refusals[kind] = None
        refusal = self.refusals[kind]
        if placement.kind == "routed expert":
            self.skipped[_EXPERTS] += 1
        elif refusal is None:
            self.skipped[f"the operators of {{}} {layer.scheme.tag} layer(s): not modelled"] += 1
        else:
            self.contracts += 1
        return f"It cannot be served on {placement.chip}. {refusal}" if refusal else ""
