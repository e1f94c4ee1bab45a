"""What every module of probes uses."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, int8

from labkit.ascend.operator import Operator
from labkit.ascend.ops import make_call


@dataclass(frozen=True)
class Probe:
    question: str
    call: Operator

    @property
    def name(self) -> str:
        return f"{self.call.name}: {self.question}"


def probe(question: str, operator: str, *args: Any, **kwargs: Any) -> Probe:
    return Probe(question, make_call(operator, args, kwargs))


def random_codes(*shape: int) -> Tensor:
    return torch.randint(-128, 128, shape, dtype=int8)
