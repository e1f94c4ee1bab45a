"""A stand-in for torch_atb that launches late: at the next synchronize, through weak references."""

import weakref
from types import SimpleNamespace

import torch
import torch_npu

AclDataType = SimpleNamespace(ACL_FLOAT16=torch.float16, ACL_BF16=torch.bfloat16)
launches = []


class LinearParam:
    QuantMode = SimpleNamespace(PER_TOKEN="per token")
    transpose_b, has_bias, out_data_type, quant_mode = True, True, None, None


class Operation:
    def __init__(self, param):
        self.param = param

    def forward(self, inputs):
        pointers = [weakref.ref(item) for item in (self, *inputs)]
        x, weight = inputs[:2]
        n = weight.shape[-2 if self.param.transpose_b else -1]
        out = torch.zeros(*x.shape[:-1], n, dtype=self.param.out_data_type or x.dtype)

        def launch():
            operation, *tensors = (pointer() for pointer in pointers)
            if any(item is None for item in (operation, *tensors)):
                raise RuntimeError("use after free")
            launches.append((vars(operation.param), [tensor.dtype for tensor in tensors]))
            out.fill_(1)

        torch_npu.queue.append(launch)
        return [out]
