"""A model's modules without their weights. A stage gets them only while it runs.

Weights and their arithmetic may be on a device. What goes in and comes out is always on the CPU.
"""

import ctypes
import hashlib
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from labkit.errors import LabError
from labkit.extras.checkpoints.architecture import Architecture, architecture_of
from labkit.extras.models.layers import is_grouped, is_linear, shape_of, swapped
from labkit.extras.models.left_out import LeftOut
from labkit.files.readers import Shelf

Call = tuple[tuple[Any, ...], dict[str, Any]]  # a block's arguments, but for its input
CPU = torch.device("cpu")
_LOGITS_AT_ONCE = 2**24  # 64 MB in float32
_HASHED = 4096  # values of a tensor
_PLAIN = (Tensor, type(None), bool, int, float, str)
_SELECTS = "an indexer only chooses tokens, so that its error cannot be ranked"
_SERVED_IN_FLOAT = "the server needs them so"
_STACKED = "the exporter quantizes no experts that are stacked in this form"


@dataclass(frozen=True, eq=False)
class _Handed:
    """Stands, among a block's arguments, for what an earlier block returns beside its output."""

    block: str
    position: int  # in the tuple that it returns


@dataclass(frozen=True, eq=False)
class Flow:
    """One window of text, on its way through the model."""

    ids: Tensor  # [1, T]
    hidden: Tensor
    calls: Mapping[str, Call]


Flows = dict[int, Flow]  # the windows that one rank runs, by their place among all


@dataclass(frozen=True, eq=False)
class Model:
    """The modules are labkit's own copy, so a user's model is never changed."""

    name: str
    source: str  # the name or folder that opens it again, if there is one
    module: Any  # its parameters are on the meta device until they are loaded
    weights: Shelf  # by the parameters' names
    dtype: torch.dtype  # as stored; everything is run in float32
    tokenizer: Any
    remarks: tuple[str, ...] = ()  # on how it was loaded
    stored_names: Mapping[str, str] = field(default_factory=dict)  # by transformers' names
    left_out: LeftOut = field(default_factory=LeftOut)
    folder: Path | None = None  # where its files are, unless it was passed in memory
    device: torch.device = CPU

    @property
    def config(self) -> Any:
        """The config of the language model, which a vision model nests in its own."""
        return self.module.config.get_text_config()

    @property
    def model_type(self) -> str:
        return str(getattr(self.module.config, "model_type", ""))

    @property
    def architecture(self) -> Architecture:
        return architecture_of(self.model_type)

    @property
    def max_window(self) -> int:
        return getattr(self.config, "max_position_embeddings", None) or 2**31

    @property
    def vocabulary(self) -> int:
        return len(self.module.get_input_embeddings().weight)

    def stored_name(self, name: str) -> str:
        """Return the checkpoint's own name for one of transformers' layers, modules or tensors."""
        return self.stored_names.get(name, name)

    @cached_property
    def layers(self) -> dict[str, Any]:
        """The linear layers that can be quantized: the blocks', but routers and `float_layers`."""
        found = {name: m for name, m in self._linears.items() if name not in self.float_layers}
        if not found:
            raise LabError("The model has no nn.Linear or Conv1D layers to quantize.")
        return found

    @cached_property
    def float_layers(self) -> dict[str, str]:
        """The blocks' linear layers and stacked experts that stay in float, with each's reason."""
        reasons = {}
        for name, layer in self._linears.items():
            if self.architecture.is_selector(name):
                reasons[name] = _SELECTS
            elif self.architecture.is_float_only(self.stored_name(name)) or is_grouped(layer):
                reasons[name] = _SERVED_IN_FLOAT
        return reasons | dict.fromkeys(self._stacked_experts, _STACKED)

    @cached_property
    def float_patterns(self) -> tuple[str, ...]:
        """Wildcards, in the checkpoint's names, for `float_layers` and for all that is not run."""
        kinds = (_in_any_block(self.stored_name(name)) for name in self.float_layers)
        unread = (*self.left_out.towers, *self.left_out.drafts)
        return (*dict.fromkeys(kinds), *(f"{name}.*" for name in unread))

    @cached_property
    def notes(self) -> tuple[str, ...]:
        """What a result should say of the model: how it was loaded, and what was left out."""
        kinds: dict[str, dict[str, None]] = {}
        for name, reason in self.float_layers.items():
            kinds.setdefault(reason, {})[_in_any_block(self.stored_name(name))] = None
        left = [f"Left in float, since {why}: {', '.join(names)}." for why, names in kinds.items()]
        return (*self.remarks, *self.left_out.notes, *left)

    @cached_property
    def parameter_count(self) -> int:
        """Tied parameters have one reader, and count once."""
        named = self.module.named_parameters(remove_duplicate=False)
        return sum({self.weights.get(name, name): p.numel() for name, p in named}.values())

    @cached_property
    def linear_weights(self) -> int:
        """How many weights the linear layers and experts have, but for routers and the head."""
        is_router = self.architecture.is_router
        head, count = self.module.get_output_embeddings(), sum(self._stacked_experts.values())
        for name, module in self.module.named_modules():
            if is_linear(module) and module is not head and not is_router(name):
                count += module.weight.numel()
        return count

    @cached_property
    def stages(self) -> list[str]:
        """The blocks. If they share state, or the model acts between them, all as one stage."""
        return list(self._blocks) if self._blocks_only_chain() else [self._list]

    def layers_of(self, stage: str) -> dict[str, Any]:
        """Return the layers of a stage that can be quantized, by name."""
        return {name: layer for name, layer in self.layers.items() if name.startswith(f"{stage}.")}

    def fingerprint(self) -> str:
        """Hash each parameter's shape, and the first values of the embeddings and of each vector.

        That tells two trainings or rotations of one architecture apart, and reads little.
        """
        found, embeddings = hashlib.sha256(), self.module.get_input_embeddings().weight
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            found.update(f"{name} {parameter.shape}".encode())
            if (parameter.dim() == 1 or parameter is embeddings) and name in self.weights:
                first = self.weights[name]().flatten()[:_HASHED]
                found.update(first.to(CPU, torch.float32).numpy().tobytes())
        return found.hexdigest()

    @contextmanager
    def loaded(self, stage: str) -> Iterator[None]:
        """Give a stage its float32 weights, and free them afterwards."""
        names = self._parameters(stage)
        self._refuse_too_large(stage)
        try:
            self._load(names)
            yield
        finally:
            for name in names:
                self._assign(name, torch.empty_like(self.module.get_parameter(name), device="meta"))
            _return_freed_pages()

    def enter(self, ids: Tensor) -> Flow:
        """Embed a window [1, T], and note the masks and positions that each block is given."""
        _, given, calls = self._without_blocks(ids)
        return Flow(ids, *_moved((given[0], calls), CPU))

    def enter_all(self, windows: Mapping[int, Tensor]) -> Flows:
        """Embed each window."""
        return {at: self.enter(ids) for at, ids in windows.items()}

    def step_all(self, stage: str, flows: Flows) -> Flows:
        """Run each window through a loaded stage."""
        return {at: self.step(stage, flow) for at, flow in flows.items()}

    def step(self, stage: str, flow: Flow) -> Flow:
        """Run a loaded stage."""
        if stage in self._blocks:
            hidden, (args, kwargs) = _moved((flow.hidden, flow.calls[stage]), self.device)
            output = self._blocks[stage](hidden, *args, **kwargs)
        else:
            outputs: list[Any] = []
            last = [*self._blocks.values()][-1]
            with last.register_forward_hook(lambda _, __, output: outputs.append(output)):
                self._run(flow.ids)
            output = outputs[-1]
        output = _moved(output, CPU)
        if isinstance(output, Tensor):
            return Flow(flow.ids, output, flow.calls)

        def hand_on(value: Any) -> Any:  # as GLM-5's blocks pass on the tokens that they chose
            is_ready = isinstance(value, _Handed) and value.block == stage
            return output[value.position] if is_ready else value

        return Flow(flow.ids, output[0], _with_arguments(flow.calls, hand_on))

    def logits(self, flow: Flow, rows: slice = slice(None)) -> Tensor:
        """Return the logits [rows, vocabulary] of these tokens, from the last stage's output."""
        return self._without_blocks(flow.ids, flow.hidden.to(self.device), rows)[0].cpu()

    def pieces(self, flow: Flow) -> list[slice]:
        """Split a window into runs of tokens whose logits are small enough to hold.

        Each run ends with the first token of the next, which is the last one that it predicts.
        """
        size = max(_LOGITS_AT_ONCE // self.vocabulary, 1)
        return [slice(at, at + size + 1) for at in range(0, flow.ids.shape[1] - 1, size)]

    def _run(self, ids: Tensor) -> Tensor:
        return self.with_ends(input_ids=ids.to(self.device), use_cache=False).logits[0]

    @cached_property
    def with_ends(self) -> Any:
        """The module, once all outside its blocks is loaded: embeddings, final norm and head."""
        self._load([name for name in self._parameters("") if not name.startswith(f"{self._list}.")])
        for module in self.module.modules():
            for name, buffer in module.named_buffers(recurse=False):
                setattr(module, name, buffer.to(self.device))
        return self.module

    def _without_blocks(
        self, ids: Tensor, final: Tensor | None = None, rows: slice = slice(1)
    ) -> tuple[Tensor, list[Tensor], dict[str, Call]]:
        """Run the model's own code around its blocks, each of which returns `final`.

        Gives the logits of `rows`, each block's input and its other arguments. Without `final`, a
        block returns its input.
        """
        given: list[Tensor] = []
        calls: dict[str, Call] = {}
        extras = self._extras
        handed: dict[int, tuple[Tensor, _Handed]] = {}  # by id; the tensor is kept to hold that

        def beside(name: str, position: int, extra: Any) -> Any:
            if isinstance(extra, Tensor):
                extra = extra.clone()
                handed[id(extra)] = extra, _Handed(name, position)
            return extra

        def stand_in(name: str) -> Any:
            def forward(hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
                given.append(hidden_states)
                calls[name] = args, kwargs
                output = hidden_states if final is None else final
                if extras is None:
                    return output
                return output, *(beside(name, at, extra) for at, extra in enumerate(extras, 1))

            return forward

        def shorten(_: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
            return inputs[0][:, rows]

        with (
            swapped(self._blocks, {name: stand_in(name) for name in self._blocks}),
            self.module.get_output_embeddings().register_forward_pre_hook(shorten),
        ):
            logits = self._run(ids)
        marks = {key: mark for key, (_, mark) in handed.items()}
        return logits, given, _with_arguments(calls, lambda value: marks.get(id(value), value))

    def _blocks_only_chain(self) -> bool:
        with torch.no_grad():
            _, given, calls = self._without_blocks(torch.zeros(1, 2, dtype=torch.long))
        passed = tree_leaves(
            [[*args, *kwargs.values()] for args, kwargs in calls.values()],
            is_leaf=lambda value: isinstance(value, dict) and not value,  # blocks would fill it
        )
        plain = all(isinstance(value, (*_PLAIN, _Handed)) for value in passed)
        return plain and len(given) == len(self._blocks) and all(h is given[0] for h in given)

    @cached_property
    def _extras(self) -> tuple[Any, ...] | None:
        """What a block returns beside its output, or None if it returns a bare tensor."""
        name, block = next(iter(self._blocks.items()))

        def stop(_: Any, __: Any, output: Any) -> None:
            raise _FirstOutput(output)

        def zeros(layer: Any) -> Any:  # an export's quantized layers have no float weight
            return lambda x: x.new_zeros(*x.shape[:-1], shape_of(layer)[0])

        layers = self.layers_of(name)
        with torch.no_grad(), self.loaded(name), block.register_forward_hook(stop):
            try:
                with swapped(layers, {key: zeros(layer) for key, layer in layers.items()}):
                    self._run(torch.zeros(1, 2, dtype=torch.long))
            except _FirstOutput as first:
                return None if isinstance(first.args[0], Tensor) else tuple(first.args[0][1:])
        raise LabError(f"{self.name} never runs {name}, so labkit cannot follow its blocks.")

    @cached_property
    def _list(self) -> str:
        """The name of the list of blocks: of those that hold linear layers, the largest."""
        sizes = {
            name: sum(parameter.numel() for parameter in module.parameters())
            for name, module in self.module.named_modules()
            if isinstance(module, nn.ModuleList) and any(map(is_linear, module.modules()))
        }
        if not sizes:
            raise LabError(f"{self.name} has no list of blocks with nn.Linear or Conv1D layers.")
        return max(sizes, key=sizes.__getitem__)

    @cached_property
    def _blocks(self) -> dict[str, Any]:
        blocks = self.module.get_submodule(self._list).named_children()
        return {f"{self._list}.{number}": block for number, block in blocks}

    @cached_property
    def _linears(self) -> dict[str, Any]:
        is_router = self.architecture.is_router
        modules = self.module.get_submodule(self._list).named_modules(prefix=self._list)
        return {name: m for name, m in modules if is_linear(m) and not is_router(name)}

    @cached_property
    def _stacked_experts(self) -> dict[str, int]:
        """The weights of each module that holds its experts in 3-D parameters, and not layers."""
        counts = {
            name: sum(p.numel() for p in module.parameters(recurse=False) if p.dim() == 3)
            for name, module in self.module.named_modules()
            if name.endswith(self.architecture.experts)
        }
        return {name: count for name, count in counts.items() if count}

    def _parameters(self, prefix: str) -> list[str]:
        named = self.module.get_submodule(prefix).named_parameters(prefix, remove_duplicate=False)
        return [name for name, _ in named if name in self.weights]

    def _refuse_too_large(self, stage: str) -> None:
        """Refuse a stage whose weights alone would fill the memory, and so end the process."""
        needed = 4 * sum(p.numel() for p in self.module.get_submodule(stage).parameters())
        if self.device == CPU and needed > (memory := _memory_bytes()):
            raise LabError(
                f"{stage} of {self.name} takes {needed / 1e9:.3g} GB in float32, and this machine "
                f"has {memory / 1e9:.3g} GB. Use a machine with more memory."
            )

    def _load(self, names: Collection[str]) -> None:
        tied: dict[Any, Tensor] = {}
        for name in names:
            read, wanted = self.weights[name], self.module.get_parameter(name).shape
            if read not in tied:
                # A copy, since the user's own tensor may be one that autograd refuses.
                tied[read] = read().detach().to(CPU, torch.float32, copy=True).to(self.device)
            if tied[read].shape != wanted:
                raise LabError(
                    f"{name} is {list(tied[read].shape)} in {self.name}, but its config implies "
                    f"{list(wanted)}. Copy the config and the weights from the same model."
                )
            self._assign(name, tied[read])

    def _assign(self, name: str, tensor: Tensor) -> None:
        owner, _, part = name.rpartition(".")
        setattr(self.module.get_submodule(owner), part, nn.Parameter(tensor, requires_grad=False))


def weight_count(model: Model, layers: Iterable[str]) -> int:
    """Return how many weights these layers have."""
    return sum(model.layers[name].weight.numel() for name in layers)


def weight_share(model: Model, layers: Iterable[str]) -> float:
    """Return these layers' share of the weights of all linear layers and experts."""
    return weight_count(model, layers) / model.linear_weights


def _with_arguments(calls: Mapping[str, Call], change: Callable[[Any], Any]) -> dict[str, Call]:
    return {
        name: (tuple(map(change, args)), {key: change(value) for key, value in kwargs.items()})
        for name, (args, kwargs) in calls.items()
    }


def _moved(value: Any, device: torch.device) -> Any:
    """Move each tensor within a value, and one that occurs many times only once."""
    return tree_map_only(Tensor, cache(lambda tensor: tensor.to(device)), value)


def _in_any_block(name: str) -> str:
    return re.sub(r"^(.*?\.)??\d+\.", "*.", name, count=1)


def _memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _return_freed_pages() -> None:
    """Trim glibc's heap, which would grow as small lasting tensors split a block's holes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


class _FirstOutput(Exception):
    """Ends a pass at the first block."""
