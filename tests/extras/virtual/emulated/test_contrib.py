"""torch_npu.contrib, torch.npu.amp and torchair."""

import pytest
import torch
import torch_npu
import torchair
from torch_npu.contrib.module import LinearQuant, LinearWeightQuant

import labkit


def test_nothing_is_transferred_unasked():
    assert not torch.ones(1).npu().is_cuda


def test_linear_quant_packs_its_scale_and_transposes_its_weight():
    layer = LinearQuant(2, 1, output_dtype=torch.float16).npu()
    layer.weight.data = torch.tensor([[3, 4]]).char().npu()
    layer.scale.fill_(0.5)
    layer.bias.fill_(2)
    assert layer(torch.tensor([[1, 2]]).char().npu()).tolist() == [[6.5]]
    with pytest.raises(ValueError, match="Make both"):
        layer(torch.ones(1, 2).npu())


def test_linear_weight_quant_takes_group_scales_by_output_channel():
    layer = LinearWeightQuant(64, 2, bias=False, device="npu", antiquant_group_size=32)
    layer.weight.data = torch.ones(2, 64).char().npu()
    layer.antiquant_scale.data = torch.tensor([[1, 2], [3, 4]]).half().npu()
    assert layer(torch.ones(1, 64).half().npu()).tolist() == [[96, 224]]


@pytest.mark.parametrize(("dynamic", "scale", "skips"), [(True, 2, True), (False, 4, False)])
def test_the_scaler_unscales_and_backs_off_only_when_dynamic(dynamic, scale, skips):
    weight = torch.ones(1, 1, device="npu", requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=1)
    scaler = torch.npu.amp.GradScaler(4.0, dynamic=dynamic)
    seen = []
    for value in (3.0, 30000.0):  # four times the second overflows float16
        optimizer.zero_grad()
        with torch.npu.amp.autocast():
            loss = (torch.full((1, 1), value).npu() @ weight).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        seen.append(weight.item())
    assert (seen, scaler.get_scale()) == ([-2, -2 if skips else -torch.inf], scale)


def test_torchair_says_that_it_builds_no_graph():
    torch.npu.config.allow_internal_format = True
    layer = torch.nn.Linear(16, 16).half().npu()
    torchair.experimental.inference.use_internal_format_weight(layer)
    assert torch_npu.get_npu_format(layer.weight) == 29
    config = torchair.CompilerConfig()
    config.debug.graph_dump.type = "pbtxt"
    with pytest.warns(UserWarning, match="builds no graph"):
        compiled = torch.compile(layer, backend=torchair.get_npu_backend(compiler_config=config))
    assert compiled is layer


def test_fake_tensors_are_cast_and_otherwise_refused_by_name():
    with torch._subclasses.FakeTensorMode():
        x = torch_npu.npu_dtype_cast(torch.ones(2, 2).npu(), torch.float16)
        assert (x.dtype, x.shape) == (torch.float16, (2, 2))
        with pytest.raises(labkit.LabError, match="npu_dynamic_quant on fake tensors"):
            torch_npu.npu_dynamic_quant(x)


def test_only_the_wheels_operators_exist():
    for owner in (torch_npu, torch.ops.npu):
        assert not hasattr(owner, "npu_no_such_operator")
        with pytest.raises(labkit.LabError, match="npu_nms_v4 is not modelled"):
            owner.npu_nms_v4()
