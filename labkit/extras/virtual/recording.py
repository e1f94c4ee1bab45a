"""The launches of a captured graph."""

from collections.abc import Callable
from math import nan
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

Result = TypeVar("Result")


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class Recording:
    """A capture must seem not to run, yet only running gives the shapes of the outputs.

    So each step runs, and `finish` undoes them all. Nothing can read the device in between.
    """

    def __init__(self) -> None:
        self._steps: list[tuple[Callable[[], Any], dict[int, Tensor]]] = []
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def add(
        self, step: Callable[[], Result], inputs: list[Tensor], written: list[Tensor]
    ) -> Result:
        self._overwritten += [(tensor.detach(), tensor.clone()) for tensor in written]
        result = step()
        known = {tensor.untyped_storage().data_ptr() for tensor in inputs}
        fresh = {
            place: tensor
            for place, tensor in enumerate(tensors_in(result))
            if tensor.untyped_storage().data_ptr() not in known
        }
        if fresh or written:
            self._steps.append((step, fresh))
        return result

    def finish(self) -> None:
        with torch.inference_mode():
            while self._overwritten:
                tensor, before = self._overwritten.pop()
                tensor.copy_(before)
            for _, fresh in self._steps:
                for tensor in fresh.values():
                    tensor.fill_(nan if tensor.is_floating_point() else 0)

    def replay(self) -> None:
        with torch.inference_mode():
            for step, fresh in self._steps:
                results = tensors_in(step())
                for place, tensor in fresh.items():
                    tensor.copy_(results[place])
