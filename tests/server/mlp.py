"""Run an export's routed experts through the server's own MLP function, and through labkit's chain.

    python -m tests.server.mlp CHIP FOLDER...

It runs in the server's environment, and prints a line of JSON for each folder. Both sides compute
with labkit's operators, so equal bits show that the calls and their arguments are the server's.
"""

import json
import os
import sys
import traceback

from tests.server import rank  # first, since it keeps the server on this machine

# isort: split
import torch

import labkit
from labkit.extras.checkpoints.experts import PROJECTIONS, Expert, load_experts
from labkit.extras.checkpoints.reader import open_checkpoint

COUNTS = torch.tensor([5, 0, 1, 30])
BLOCK = "model.layers.1.mlp.experts"
DENSE = "model.layers.1.self_attn.o_proj"  # which is run in their place, if it is quantized


def stand_in_for_the_servers_builds():
    """Its own builds of two operators add a clamp to torch_npu's, which a limit of 0 turns off."""
    import torch_npu

    for name, own in [
        ("grouped_matmul_swiglu_quant_weight_nz", torch_npu.npu_grouped_matmul_swiglu_quant),
        ("grouped_matmul_swiglu_quant_v2", torch_npu.npu_grouped_matmul_swiglu_quant_v2),
    ]:
        setattr(torch.ops._C_ascend, name, lambda swiglu_limit, own=own, **given: own(**given))


def by_the_server(folder, chip, x):
    from types import SimpleNamespace

    from vllm import forward_context
    from vllm_ascend.ops.fused_moe.dataclass.moe_mlp import MoEMlpComputeInput
    from vllm_ascend.ops.fused_moe.moe_utils import enable_fusion_gmmswigluquant

    if chip == "310P":
        from vllm_ascend._310p.fused_moe.moe_mlp import apply_moe_mlp
    else:
        from vllm_ascend.ops.fused_moe.moe_mlp import apply_moe_mlp

    model = rank.load_model(folder, rank=0, cards=1, ep=False, options={})
    layer = next(m for m in model.get_submodule(BLOCK).modules() if hasattr(m, "w2_weight_scale"))
    stand_in_for_the_servers_builds()
    given = MoEMlpComputeInput(
        hidden_states=x.npu(),
        group_list=COUNTS.npu(),
        group_list_type=1,
        dynamic_scale=None,
        topk_scales=None,
        weights=None,
        quant=SimpleNamespace(is_quant=True),
        fusion=enable_fusion_gmmswigluquant(),
        layer=layer,
    )
    # What a forward pass on one card would hold, for any model but MiniMax M3.
    settings = {"moe_comm_type": None, "dynamic_mx_quant_scale_alg": 0}
    context = SimpleNamespace(**settings, additional_kwargs=settings)
    with forward_context.override_forward_context(context):
        return apply_moe_mlp(given, layer.quant_method.quant_method)[0].cpu()


def dense_by_the_server(folder, x):
    layer = rank.load_model(folder, rank=0, cards=1, ep=False, options={}).get_submodule(DENSE)
    return torch.cat([layer.quant_method.apply(layer, rows.npu()).cpu() for rows in x.split(35)])


def by_labkit(checkpoint, chip, x):
    experts = []
    for number in range(len(COUNTS)):
        stored = [checkpoint.layer(f"{BLOCK}.{number}.{name}") for name in PROJECTIONS]
        sums = [layer.tensors.get("scale_bias") for layer in stored]
        experts.append(Expert([layer.quantized for layer in stored], sums))
    placement = stored[0].placement(chip, x.dtype)
    return load_experts(experts, labkit.backend(chip), placement)(x, COUNTS)


def compare(folder, chip):
    checkpoint = open_checkpoint(folder)
    shape = int(COUNTS.sum()), checkpoint.folder.config.document["hidden_size"]
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(checkpoint.folder.dtype)
    if DENSE in checkpoint.layers:  # many rows and one row take different kernels
        x = torch.cat([x, x.flip(0)], 1)  # its heads are twice as wide as the hidden state
        ours = torch.cat([checkpoint.layer(DENSE).served(rows, chip=chip) for rows in x.split(35)])
        theirs = dense_by_the_server(folder, x)
    else:
        ours, theirs = by_labkit(checkpoint, chip, x), by_the_server(folder, chip, x)
    return {"values": int(theirs.count_nonzero()), "differ": int((ours != theirs).sum())}


def main(chip, *folders):
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # the server logs to both
    rank.import_server(chip)
    for folder in folders:
        if os.fork() == 0:  # a worker cannot load a second model
            try:
                print(json.dumps(compare(folder, chip)), file=answers)
            except Exception:
                print(json.dumps({"error": traceback.format_exc()}), file=answers)
            os._exit(0)
        os.wait()
    os._exit(0)  # unloading vLLM takes seconds


if __name__ == "__main__":
    main(*sys.argv[1:])
