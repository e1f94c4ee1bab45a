"""The tensors in a file from torch.save. Whatever else it holds stays inert."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, _utils

from labkit.errors import LabError, within_memory
from labkit.files.documents import read_head
from labkit.files.limits import MAX_TENSOR_BYTES, check_size
from labkit.files.readers import Shelf, safe_pickle
from labkit.files.readers.safe_pickle import StandIn
from labkit.files.tensors import as_tensor

MAX_TENSORS = 2**19
_LEGACY_MAGIC = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"
_SUBCLASS = "torch._tensor._rebuild_from_type_v2"
# These wrap a plain tensor, which is their first argument.
_WRAPPERS = (
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
    "torch.nn.parameter.Parameter",
)
_TENSORS: dict[str, Callable[..., Any]] = {
    "torch._utils._rebuild_tensor": _utils._rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _utils._rebuild_tensor_v2,
    "torch._utils._rebuild_tensor_v3": _utils._rebuild_tensor_v3,
    "torch._utils._rebuild_qtensor": _utils._rebuild_qtensor,
    "torch._utils._rebuild_sparse_tensor": _utils._rebuild_sparse_tensor,
    "torch._utils._rebuild_nested_tensor": _utils._rebuild_nested_tensor,
    "torch._utils._rebuild_meta_tensor_no_storage": _utils._rebuild_meta_tensor_no_storage,
    # Older torch_npu has a function of its own, with a layout after the usual arguments.
    "torch_npu.utils.storage._rebuild_npu_tensor": lambda *args: _utils._rebuild_tensor(*args[:4]),
}
# All that is ever called for a file. torch.load(weights_only=True) allows each of torch's too.
_BUILDERS = _TENSORS | {
    "torch.Size": torch.Size,
    "torch.serialization._get_layout": torch.serialization._get_layout,
}

Keys = tuple[Any, ...]


def recognises(head: bytes) -> bool:
    """Say whether a file starts as torch's did before 1.6, when they were not zips."""
    return head.startswith(b"\x80") and _LEGACY_MAGIC in head[:32]


def read(path: Path, *, codes: bool = False) -> Shelf:
    """Return the tensors by their dotted keys. A quantized one gives its values, or `codes`."""
    with _readable(path):
        found = list(islice(_walk(_unpickle(path), (), set()), MAX_TENSORS + 1))
        names = [".".join(map(str, keys)) for keys, _ in found]
    if not found:
        raise LabError(f"{path} holds Python objects, but no tensors. Save it as .npy instead.")
    if len(found) > MAX_TENSORS:
        raise LabError(f"{path} is over the limit of {MAX_TENSORS:,} tensors. Save fewer.")
    uses = Counter(names)
    shelf: Shelf = {}
    for name, (keys, record) in zip(names, found, strict=True):
        # Dots cannot tell the key "a.b" from "b" inside "a".
        unique = name if uses[name] == 1 else "".join(f"[{key!r}]" for key in keys)
        shelf[unique] = partial(_copy, record, path, codes)
    return shelf


def _unpickle(path: Path) -> Any:
    is_zip = not recognises(read_head(path, 32))
    if is_zip:
        # torch.load would compile TorchScript, so its own zip reader is asked first.
        with path.open("rb") as file:
            records = torch._C.PyTorchFileReader(file).get_all_records()
        if "constants.pkl" in records:
            raise LabError(
                f"{path} is a TorchScript program. If you trust it, open it with torch.jit.load, "
                "and save its state_dict()."
            )
    elif path.stat().st_size > MAX_TENSOR_BYTES:
        raise LabError(
            f"{path} is in torch's older format, which is read whole. The limit is "
            f"{MAX_TENSOR_BYTES >> 30} GiB. Save it again with torch.save."
        )
    return torch.load(path, "cpu", pickle_module=safe_pickle, weights_only=False, mmap=is_zip)


def _is_tensor(item: Any) -> bool:
    return isinstance(item, StandIn) and item.kind in (*_TENSORS, *_WRAPPERS, _SUBCLASS)


def _children(item: Any) -> list[tuple[Any, Any]]:
    if isinstance(item, StandIn):
        return [*enumerate(item.args), *item.parts.items()]
    if isinstance(item, dict):
        return list(item.items())
    return list(enumerate(item)) if isinstance(item, list | tuple) else []


def _walk(item: Any, keys: Keys, closed: set[int]) -> Iterator[tuple[Keys, StandIn]]:
    """`closed` holds the items above this one, since a pickle can hold itself, and barren ones."""
    if _is_tensor(item):
        yield keys, item
    elif id(item) not in closed and (children := _children(item)):
        closed.add(id(item))
        is_barren = True
        for key, child in children:
            for found in _walk(child, (*keys, key), closed):
                is_barren = False
                yield found
        if not is_barren:
            closed.remove(id(item))


def _build(item: Any, path: Path) -> Any:
    if isinstance(item, tuple):
        return tuple(_build(part, path) for part in item)
    if not isinstance(item, StandIn):
        return item
    if item.kind in _WRAPPERS:
        return _build(item.args[0], path)
    if item.kind == _SUBCLASS:
        rebuild, _, args, _ = item.args
        return _build(rebuild(*args), path)
    if item.kind not in _BUILDERS:
        raise LabError(
            f"{path} holds this tensor as a Python object ({item.kind}), and loading that could "
            "run code. Save it as a plain tensor."
        )
    return _BUILDERS[item.kind](*_build(item.args, path))


def _copy(record: StandIn, path: Path, codes: bool) -> Tensor:
    with _readable(path), torch.sparse.check_sparse_tensor_invariants():
        tensor = _build(record, path)
        _utils._validate_loaded_sparse_tensors()
        if not tensor.is_nested:
            check_size(tensor.shape, 8 * tensor.itemsize, path)
        if codes and tensor.is_quantized:
            return tensor.int_repr()
        return as_tensor(tensor, str(path)).clone()


@contextmanager
def _readable(path: Path) -> Iterator[None]:
    try:
        with within_memory(path), torch.device("cpu"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except LabError:
        raise
    except Exception as error:  # a damaged pickle can fail in any way
        reason = str(error).split(".")[0][:200] or type(error).__name__
        raise LabError(f"{path} is truncated or damaged ({reason}). Copy it again.") from None
