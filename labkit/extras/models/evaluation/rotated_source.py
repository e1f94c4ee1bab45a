"""Turn a float model to the axes of its rotated export, so that their tensors can be compared.

A rotation such as QuaRot folds each norm into the layers that read it, and turns the hidden state,
each head's values and latent attention's two bottlenecks. Each kind of turn is one orthogonal
matrix for the whole model. It is fitted to many tensors at once, so that a damaged one is outvoted.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice

import torch
from torch import Tensor
from torch.nn.functional import normalize

from labkit.extras.checkpoints.architecture import source_rows
from labkit.extras.checkpoints.faults import of_tensor, relative_error
from labkit.extras.models.evaluation.served_export import Export
from labkit.extras.models.loading import copied
from labkit.extras.models.model import Model
from labkit.files.readers import Shelf

# Vectors [groups, count, size] of the float model, and the export's turned ones.
Witness = tuple[Tensor, Tensor]

# The layer that each bottleneck's norm reads.
_LATENTS = {
    "q_a_layernorm": "q_a_proj",
    "q_a_norm": "q_a_proj",
    "kv_a_layernorm": "kv_a_proj_with_mqa",
}
_WRITERS = (".o_proj", ".o_b_proj", ".out_proj", ".down_proj")  # they add to the hidden state
_MIXERS = ("fn", "hc_fn")  # DeepSeek V4's parameters that read its several hidden states
_BLOCKS = 3  # whose layers are witnesses
_VECTORS = 2  # for each channel, from one witness of the hidden state's turn
_ROUNDS, _SETTLED = 100, 2e-4
_LEAST_MISFIT = 0.002  # what bfloat16 leaves
_MOST_MISFIT = 0.35  # int4 leaves about 0.15, and unrelated vectors over 0.5


@dataclass(frozen=True, eq=False)
class RotatedSource:
    """A float model whose weights are turned as they are read."""

    model: Model
    hidden: Tensor  # [size, size]; its hidden state is the original's times this


def rotated_source(exact: Model, export: Export) -> RotatedSource | None:
    """Return the float model on the export's axes, or None if the export is not rotated."""
    turned = _Turned(exact)
    hidden = _hidden_turn(turned, export)
    if hidden is None:
        return None
    turned = replace(turned, hidden=hidden)
    # kv_b_proj reads a bottleneck and makes the values, so bottlenecks come first.
    for kind in dict.fromkeys(link.kind for link in sorted(turned.links, key=lambda x: not x.norm)):
        links = islice((link for link in turned.links if link.kind == kind), _BLOCKS)
        witnesses = [each for link in links for each in _link_witnesses(link, turned, export)]
        turned = replace(turned, inner={**turned.inner, kind: _fit(witnesses, smoothed=True)[0]})
    weights: Shelf = {key: partial(turned.read, key) for key in exact.weights}
    return RotatedSource(replace(exact, module=copied(exact.module), weights=weights), hidden)


@dataclass(frozen=True, eq=False)
class _Link:
    """Rows of a layer that may be turned, if the layers that read them turn back."""

    producer: str
    reader: str
    rows: Tensor  # [groups, size]; a group is a head, or a whole bottleneck
    norm: str | None = None  # between the two

    @property
    def kind(self) -> str:
        return self.producer.rpartition(".")[2]


@dataclass(frozen=True, eq=False)
class _Turned:
    """Reads a float model's tensors with its norms folded, and the turns that are known so far."""

    exact: Model
    hidden: Tensor | None = None
    inner: Mapping[str, Tensor] = field(default_factory=dict)  # by the kind of link

    def read(self, key: str) -> Tensor:
        """Return a parameter in float32."""
        name, _, part = key.rpartition(".")
        values = self.exact.weights[key]().detach().to("cpu", torch.float32)
        if part == "weight" and name in self._folded:
            return torch.full_like(values, 1.0 - self.exact.architecture.offset_norms)
        if part == "weight" and name in self.norms:
            values = values * _gains(self.exact, self.norms[name])
        turn = self.hidden if part in _MIXERS else self._input_turn(name)
        if part in ("weight", *_MIXERS) and turn is not None:
            values = (values.unflatten(1, (-1, len(turn))) @ turn).flatten(1)
        if part in ("weight", "bias") and name in self.shapes:
            values = self._with_turned_rows(name, values.reshape(len(values), -1)).view_as(values)
        return values

    @cached_property
    def ends(self) -> tuple[str, str]:
        """The names of the embeddings and the head."""
        module = self.exact.module
        names = {each: name for name, each in module.named_modules()}
        return names[module.get_input_embeddings()], names[module.get_output_embeddings()]

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        """The shape of each module's weight."""
        named = self.exact.module.named_parameters(remove_duplicate=False)
        return {
            key.removesuffix(".weight"): values.shape
            for key, values in named
            if key.endswith(".weight") and key in self.exact.weights
        }

    @cached_property
    def norms(self) -> dict[str, str]:
        """The norm before each matrix that has one."""
        before = self.exact.architecture.norm_before
        found = {name: before(name, self.shapes) for name, s in self.shapes.items() if len(s) == 2}
        final = f"{self.ends[0].rpartition('.')[0]}.norm"
        found[self.ends[1]] = final
        return {
            name: norm
            for name, norm in found.items()
            if norm and self.shapes.get(norm) == self.shapes[name][1:]
        }

    @cached_property
    def links(self) -> list[_Link]:
        """Each bottleneck with its first reader, and each layer of values with o_proj."""
        found: dict[str, _Link] = {}
        for name, shape in self.shapes.items():
            norm = self.norms.get(name)
            if norm and (producer := _latent_of(norm)) in self.shapes:
                found.setdefault(
                    producer, _Link(producer, name, torch.arange(shape[1])[None], norm)
                )
            reader = self.exact.architecture.reader_of(name, self.shapes)
            if reader and reader.endswith(".o_proj"):
                heads, columns = self.exact.config.num_attention_heads, self.shapes[reader][1]
                rows = source_rows(name, shape[0], columns, heads).unique()
                found[name] = _Link(name, reader, rows.reshape(-1, columns // heads))
        return list(found.values())

    @cached_property
    def by_producer(self) -> dict[str, _Link]:
        return {link.producer: link for link in self.links}

    @cached_property
    def _folded(self) -> set[str]:
        return set(self.norms.values())

    def _input_turn(self, name: str) -> Tensor | None:
        if link := self.by_producer.get(_latent_of(self.norms.get(name, ""))):
            return self.inner.get(link.kind)
        if name in self.norms or name in self.ends:
            return self.hidden
        if name.endswith(".o_proj"):
            return next((self.inner.get(x.kind) for x in self.links if x.reader == name), None)
        return None

    def _with_turned_rows(self, name: str, values: Tensor) -> Tensor:
        if self.hidden is not None and name.endswith(_WRITERS):
            return self.hidden.T @ values
        link = self.by_producer.get(name)
        if link is None or link.kind not in self.inner:
            return values
        return values.index_put((link.rows,), self.inner[link.kind].T @ values[link.rows])


def _latent_of(norm: str) -> str:
    """Return the layer whose output a bottleneck's norm reads, or "" for any other norm."""
    parent, _, last = norm.rpartition(".")
    return f"{parent}.{_LATENTS[last]}" if last in _LATENTS else ""


def _gains(model: Model, norm: str) -> Tensor:
    weight = model.weights[f"{norm}.weight"]().detach().to("cpu", torch.float32)
    return weight + model.architecture.offset_norms


def _hidden_turn(turned: _Turned, export: Export) -> Tensor | None:
    """Fit the turn of the hidden state. Return None if there is none, or none that fits."""
    exact, size = turned.exact, turned.shapes[turned.ends[0]][1]
    if not any(
        of_tensor(export.weight(name), exact.weights[f"{name}.weight"]().to("cpu", torch.float32))
        for name in turned.ends
    ):
        return None

    def witness(theirs: Tensor, ours: Tensor) -> Witness:
        step = max(len(theirs) // (_VECTORS * size), 1)
        return normalize(theirs[::step])[None], normalize(ours[::step])[None]

    witnesses = [witness(turned.read(f"{n}.weight"), export.weight(n)) for n in turned.ends]
    # Smoothing changes only the lengths of these layers' columns.
    downs = (name for name in turned.shapes if name.endswith(".down_proj"))
    for name in islice(downs, _BLOCKS):
        witnesses.append(witness(turned.read(f"{name}.weight").T, export.weight(name).T))
    turn, misfits = _fit(witnesses, smoothed=False)
    is_fitted = (misfits < _MOST_MISFIT).sum() >= 2
    return turn if is_fitted and relative_error(turn, torch.eye(size)) > _MOST_MISFIT else None


def _link_witnesses(link: _Link, turned: _Turned, export: Export) -> Iterator[Witness]:
    """Yield the producer's columns and the reader's rows, each cut into the link's groups."""
    theirs, ours = turned.read(f"{link.producer}.weight"), export.weight(link.producer)
    if norm := turned.norms.get(link.producer):
        ours = ours * _gains(export.model, norm)  # which undoes smoothing
    yield theirs[link.rows].mT, ours[link.rows].mT
    theirs, ours = turned.read(f"{link.reader}.weight"), export.weight(link.reader)
    settled = torch.ones(len(ours), dtype=torch.bool)
    if later := turned.by_producer.get(link.reader):
        settled[later.rows] = False
    groups = -1, link.rows.shape[1]
    theirs, ours = (each[settled].unflatten(1, groups).transpose(0, 1) for each in (theirs, ours))
    yield theirs, ours


def _fit(witnesses: Sequence[Witness], *, smoothed: bool) -> tuple[Tensor, Tensor]:
    """Return the orthogonal matrix that suits most witnesses, and each one's relative error.

    This is the orthogonal Procrustes problem, solved again with more weight on those that fit.
    If `smoothed`, each channel of each group may also have been scaled.
    """
    witnesses = [(_unit(theirs), _unit(ours)) for theirs, ours in witnesses]
    targets = [_unit(normalize(ours, dim=1)) if smoothed else ours for _, ours in witnesses]
    misfits, turn = torch.ones(len(witnesses)), torch.eye(targets[0].shape[2])
    for _ in range(_ROUNDS):
        weights = misfits.clamp(min=_LEAST_MISFIT) ** -2
        products = [
            weight * theirs.flatten(0, 1).T @ target.flatten(0, 1)
            for weight, (theirs, _), target in zip(weights, witnesses, targets, strict=True)
        ]
        left, _, right = torch.linalg.svd(torch.stack(products).sum(0).double())
        before, turn = turn, (left @ right).float()
        for at, (theirs, ours) in enumerate(witnesses):
            wanted = theirs @ turn
            if smoothed:
                targets[at] = normalize(ours, dim=1) * wanted.norm(dim=1, keepdim=True)
            misfits[at] = (targets[at] - wanted).norm()
        if relative_error(turn, before) < _SETTLED:
            break
    return turn, misfits


def _unit(vectors: Tensor) -> Tensor:
    """Scale each group alike, so that the whole has a norm of 1. NaN and inf count as 0."""
    groups = normalize(vectors.nan_to_num(0, 0, 0).flatten(1))
    return groups.reshape(vectors.shape) / len(groups) ** 0.5
