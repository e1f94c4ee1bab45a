"""Files from torch.save, read with torch's restricted unpickler."""

import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from labkit.data.readers import Shelf
from labkit.data.tensors import as_tensor, check_size
from labkit.errors import LabError

_LEGACY_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"


def recognises(head: bytes) -> bool:
    """The format from before torch 1.6, which is not a zip."""
    return head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]


def read(path: Path) -> Shelf:
    stand_in = (_rebuild_npu_tensor, "torch_npu.utils.storage._rebuild_npu_tensor")
    try:
        with torch.serialization.safe_globals([stand_in]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            mapped = zipfile.is_zipfile(path)
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except pickle.UnpicklingError as error:
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise LabError(
                f"{path} holds a Python object ({named[1]}), and loading that could run code. "
                "Save only tensors, such as model.state_dict()."
            ) from None
        raise LabError(f"{path} is damaged, or holds more than tensors. Save it again.") from None
    except Exception as error:  # a damaged pickle can fail in any way
        reason = str(error).split(".")[0] or type(error).__name__
        raise LabError(f"{path} is truncated or damaged ({reason}). Copy it again.") from None
    return {name: partial(_copy, tensor, path) for name, tensor in _walk(content, "", set())}


def _rebuild_npu_tensor(storage: Any, offset: int, size: Any, stride: Any, *_: Any) -> Tensor:
    """Older torch_npu pickles a tensor through a function of its own, with a layout added."""
    return torch._utils._rebuild_tensor(storage, offset, size, stride)


def _walk(item: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    if isinstance(item, Tensor):
        yield name, item
    elif isinstance(item, Mapping | list | tuple) and id(item) not in seen and name.count(".") < 99:
        seen.add(id(item))  # a pickle can hold itself
        for key, child in item.items() if isinstance(item, Mapping) else enumerate(item):
            yield from _walk(child, f"{name}.{key}" if name else str(key), seen)


def _copy(tensor: Tensor, path: Path) -> Tensor:
    check_size(tensor.shape, tensor.itemsize, path)
    return as_tensor(tensor, str(path)).clone()
