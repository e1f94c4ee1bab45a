"""A pickle module for torch.load that imports nothing that a file names.

Each class or function but OrderedDict becomes a stand-in, which only records what it was
given. torch's restricted unpickler cannot do that for protocol 4 or for a subclass of dict.
"""

import pickle
from collections import OrderedDict
from types import SimpleNamespace
from typing import IO, Any

import torch


class StandIn:
    kind = ""  # the dotted name of what it stands for
    args: tuple[Any, ...]
    parts: dict[Any, Any]  # its items and attributes

    def __new__(cls, *args: Any, **_: Any) -> "StandIn":
        self = super().__new__(cls)
        self.args, self.parts = args, {}
        return self

    def __call__(self, *args: Any) -> "StandIn":
        return type(self)(*args)

    def __setstate__(self, state: Any) -> None:
        self.parts |= state if isinstance(state, dict) else {"state": state}

    def __setitem__(self, key: Any, value: Any) -> None:
        self.parts[key] = value

    def append(self, value: Any) -> None:
        self.parts[len(self.parts)] = value

    def __repr__(self) -> str:
        return f"{self.kind}{list(self.args)}"


# The C unpickler sizes its memo by a number in the file, so one bad byte can fill the memory.
class Unpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        constant = vars(torch).get(name) if module == "torch" else None
        if isinstance(constant, torch.dtype | torch.qscheme):
            return constant
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return SimpleNamespace(dtype=torch.uint8)  # all that torch.load asks of it
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return type("StandIn", (StandIn,), {"kind": f"{module}.{name}"})


def load(file: IO[bytes], **options: Any) -> Any:
    """Unpickle a file, with stand-ins for the classes and functions that it names."""
    return Unpickler(file, **options).load()
