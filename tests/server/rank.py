"""Load exports with vllm-ascend's own worker, on the virtual NPU. `loading.py` starts this.

It imports the server once, and forks for each request, since a worker cannot load a second model.
A request and its answer are each a line of JSON.
"""

# ruff: noqa: E402
import gc
import importlib
import json
import os
import sys
import traceback
from pathlib import Path

from tests.server.isolation import isolate

isolate(Path(sys.prefix))

import torch
from torch.utils._pytree import keystr, tree_leaves_with_path

import labkit
from labkit.errors import NotModelledError
from labkit.extras.virtual.start import MAX_DEVICES
from tests.server import stand_ins

# Every load needs these, and would spend half of its time on them.
_SHARED_MODULES = (
    "vllm_ascend.worker.v2.model_runner",
    "vllm_ascend.ops.bailing_moe_linear_attn",
    "vllm_ascend.ops.fused_rms_norm_gated",
    "vllm_ascend.ops.qwen2_decoder",
    "vllm_ascend.ops.rel_pos_attention",
    "vllm_ascend.ops.transformers_rms_norm",
    "vllm.model_executor.layers.quantization.quark.quark",
    "vllm.model_executor.models.transformers",
)


def import_server(chip):
    """Start the virtual NPU, and import vLLM with its plugins and their patches."""
    labkit.emulate(chip, devices=MAX_DEVICES)
    stand_ins.install(chip)
    importlib.import_module("vllm.engine.arg_utils")
    from vllm.model_executor.models import registry
    from vllm.plugins import load_general_plugins

    # vLLM inspects a model's class in a new process, which would have no virtual NPU.
    registry._run_in_subprocess = lambda inspect: inspect()
    load_general_plugins()
    importlib.import_module("vllm_ascend.worker.worker")
    from vllm_ascend.utils import adapt_patch

    adapt_patch()
    for name in _SHARED_MODULES:
        importlib.import_module(name)
    gc.freeze()  # the worker collects garbage, which would walk all of that in each fork


def load_model(folder, rank, cards, ep, options):
    """Return the model that one rank holds, after the server's processing of its weights."""
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.utils.import_utils import resolve_obj_by_qualname

    config = EngineArgs(
        model=folder,
        tensor_parallel_size=cards,
        enable_expert_parallel=ep,
        enforce_eager=True,
        skip_tokenizer_init=True,
        max_model_len=128,
        max_num_seqs=2,
        max_num_batched_tokens=128,
        additional_config={"enable_cpu_binding": False},
        **options,
    ).create_engine_config()
    stand_ins.join_alone(rank, cards)
    worker_class = resolve_obj_by_qualname(config.parallel_config.worker_cls)
    with set_current_vllm_config(config):
        worker = worker_class(config, rank, rank, distributed_init_method="unused://")
        worker.init_device()
        worker.load_model()
    return worker.get_model()


def held_tensors(model):
    """Yield each tensor's name, kind and value. A method may keep its own beside the parameters."""
    for name, parameter in model.named_parameters():
        yield name, "parameter", parameter
    for name, buffer in model.named_buffers():
        yield name, "buffer", buffer
    for prefix, module in model.named_modules():
        owners = {prefix: module, f"{prefix}.impl": getattr(module, "impl", None)}
        for path, owner in owners.items():
            for name, value in getattr(owner, "__dict__", {}).items():
                for keys, leaf in tree_leaves_with_path(value):
                    yield f"{path}.{name}{keystr(keys)}", "attribute", leaf


def describe_tensors(model):
    """Describe the tensors on the card. Memory that several share is counted at the first."""
    described, seen = {}, set()
    for name, kind, tensor in held_tensors(model):
        if not isinstance(tensor, torch.Tensor) or tensor.device.type != "npu":
            continue
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in seen:
            seen.add(storage.data_ptr())
            described[name] = {
                "kind": kind,
                "dtype": str(tensor.dtype).removeprefix("torch."),
                "shape": list(tensor.shape),
                "bytes": storage.nbytes(),
            }
    return described


def answer(request):
    """Load one export. What the stand-ins or the virtual NPU lack is no verdict on it."""
    try:
        return {"tensors": describe_tensors(load_model(**request))}
    except (NotModelledError, stand_ins.StandInError, ImportError, PermissionError):
        return {"broken": traceback.format_exc()}
    except Exception as error:
        reason = str(error) or traceback.extract_tb(error.__traceback__)[-1].line  # a bare assert
        return {"message": f"{type(error).__name__}: {reason}", "traceback": traceback.format_exc()}


def main(chip):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the server logs to both
    import_server(chip)
    for line in sys.stdin:
        if os.fork() == 0:
            print(json.dumps(answer(json.loads(line))), file=answers)
            os._exit(0)
        if status := os.wait()[1]:
            print(json.dumps({"broken": f"The load ended with status {status}."}), file=answers)
    os._exit(0)  # unloading vLLM takes seconds


if __name__ == "__main__":
    main(sys.argv[1])
