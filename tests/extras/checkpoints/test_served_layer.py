"""Dense W4A8 as a grouped matmul. tests/server/test_mlp.py holds it to the server's own bits."""

import pytest
import torch

import labkit
from labkit.ascend.formats.records import INT4
from labkit.errors import ContractError
from labkit.extras.checkpoints.served_layer import serve_stored
from labkit.quant.loaded_linear import serving_fault
from labkit.quant.quantized_linear import QuantizedLinear
from labkit.quant.recipes import W4A8_DYNAMIC
from labkit.quant.server_rules import Placement
from labkit.quant.weights import Weight

ON_A2 = Placement("A2", torch.bfloat16)


def layer(depth):
    """Codes of 2 and scales of 0.5, which are weights of 1, and a bias of 1."""
    weight = Weight(torch.full((16, depth), 2).char(), INT4, torch.full((16, 1), 0.5), depth, depth)
    return QuantizedLinear(W4A8_DYNAMIC, weight, torch.ones(16))


@pytest.mark.parametrize(("rows", "wanted"), [(1, 61), (16, 65)])
def test_the_stored_scale_bias_counts_only_for_few_rows(rows, wanted):
    """It should be 8 * 64. Zeros take 512 / 127 off the sum, unless the weight is widened."""
    served = serve_stored(layer(64), labkit.backend("A2"), ON_A2, torch.zeros(16, 1))
    assert served(torch.ones(rows, 64)).unique().tolist() == [wanted]


@pytest.mark.parametrize("depth", [96, 18432 + 64])
def test_a_depth_that_only_the_grouped_matmul_refuses_is_a_fault(depth):
    with pytest.raises(ContractError, match=f"npu_grouped_matmul.*K is {depth}"):
        serve_stored(layer(depth), labkit.backend("A2"), ON_A2, None)(torch.ones(1, depth))
    assert f"K is {depth}" in serving_fault(layer(depth), ON_A2)
    assert serving_fault(layer(18432), ON_A2) is None
