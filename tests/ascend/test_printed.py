"""The values that Ascend's documentation prints from real devices, and PyPTO's own cases.

An operator's page is docs/zh/custom_APIs/torch_npu/torch_npu-NAME.md in Ascend/op-plugin.
"""

import pytest
import torch


def numbers(text, dtype):
    return torch.tensor([float(word) for word in text.split()], dtype=torch.float64).to(dtype)


def test_multiply_mode_in_bfloat16(a2):
    """The page of npu_quantize, for A2. Dividing by 0.1 would give codes up to 13."""
    x = """
        0.9609 1.3281 -0.6172 0.5469 -1.1797 -1.1719
        -0.7422 0.9727 -0.9062 -0.0815 -0.8047 1.0703
    """
    x, scales = numbers(x, torch.bfloat16).view(1, 1, 12), torch.full((12,), 0.1).bfloat16()
    assert a2.npu_quantize(x, scales, None, torch.qint8, -1, False).tolist() == [[[0] * 12]]


@pytest.mark.parametrize("chip", ["310P", "A2"])
def test_multiply_mode_in_float32(on, chip):
    """The page of npu_quantize, which prints it for 310P."""
    x = """
        -0.77834 -1.0473 -1.1155 1.2233 -1.2271 -2.5612
        -0.18274 2.8293 0.19029 -1.9333 -0.4927 -1.065
        -0.89416 0.031869 -0.58144 -0.49477 0.097323 -0.38681
        0.0021969 -0.63244 0.71591 -0.18587 -1.3381 -0.26253
        0.018462 0.12397 -0.90656 -0.9928 -0.044235 1.0623
        -0.098437 1.2941 1.0805 -0.17269 -0.099205 -0.61429
        1.3678 -0.27348 -0.41354 -0.94638 0.42792 0.80462
        0.93584 0.63704 1.1269 -1.5329 0.58572 -1.3966
        0.35882 0.87029 -1.3176 1.1601 -0.36984 0.73642
        -1.0755 0.66557 3.1149 -0.68776 -1.0913 0.44962
        -1.2505 1.5474 -0.074332 -1.6657 1.3275 0.058914
        0.84287 -1.7109 0.18256 0.32937 2.4875 1.3921
    """
    codes = """
        -2 -3 -3 4 -4 -8 -1 8 1 -6 -1 -3
        -3 0 -2 -1 0 -1 0 -2 2 -1 -4 -1
        0 0 -3 -3 0 3 0 4 3 -1 0 -2
        4 -1 -1 -3 1 2 3 2 3 -5 2 -4
        1 3 -4 3 -1 2 -3 2 9 -2 -3 1
        -4 5 0 -5 4 0 3 -5 1 1 7 4
    """
    x, scales = numbers(x, torch.float32).view(2, 3, 12), torch.full((12,), 3.0)
    found = on(chip).npu_quantize(x, scales, None, torch.qint8, -1, False)
    assert found.equal(numbers(codes, torch.int8).view(2, 3, 12))


def test_multiply_mode_takes_the_default_axis_for_the_last(a2):
    """The page of npu_quantize, in graph mode on a device that it does not name."""
    x = """
        0.26 0.6782 0.5024 0.9492 0.6089 0.7461
        1.5332 -0.2123 0.6558 -0.8354 -0.5366 -0.6821
        -0.2522 0.2415 -0.0269 -0.1497 0.2256 -0.5239
        0.7363 -0.2468 1.6064 1.417 -0.2213 1.5947
        -0.6328 0.8105 0.2532 1.0684 -1.2119 -0.6865
        0.7451 -0.812 0.6401 -2.127 -0.9482 -1.1973
        -1.7461 -1.1758 -0.5352 1.5938 1.8945 -2.25
        -0.5073 -0.8164 0.8267 -0.4377 1.249 0.2415
        0.8062 -1.0498 -0.8345 1.1465 -0.7349 0.1317
        0.228 -0.8145 0.2673 1.4756 -1.6768 1.1572
        -0.3147 -0.4446 -1.0508 0.8325 1.459 0.2096
        -0.9961 0.6089 -0.246 1.1543 0.9277 0.1079
    """
    codes = """
        1 2 2 3 2 2 5 -1 2 -3 -2 -2
        -1 1 0 0 1 -2 2 -1 5 4 -1 5
        -2 2 1 3 -4 -2 2 -2 2 -6 -3 -4
        -5 -4 -2 5 6 -7 -2 -2 2 -1 4 1
        2 -3 -3 3 -2 0 1 -2 1 4 -5 3
        -1 -1 -3 2 4 1 -3 2 -1 3 3 0
    """
    x, scales = numbers(x, torch.float16).view(2, 3, 12), torch.full((12,), 3.0).half()
    found = a2.npu_quantize(x, scales, None, torch.qint8, div_mode=False)
    assert found.equal(numbers(codes, torch.int8).view(2, 3, 12))


@pytest.mark.parametrize(
    ("x", "smooth", "codes", "scale"),
    [
        (
            [[0.7261, 0.3726, 0.9126], [0.9023, 0.999, 0.1279], [0.8628, 0.624, 0.9028]],
            None,
            [[101, 52, 127], [115, 127, 16], [121, 88, 127]],
            [0.0072, 0.0079, 0.0071],
        ),
        (
            [[0.668, 0.9492, 0.0845], [0.1924, 0.5278, 0.1484], [0.6631, 0.9497, 0.0957]],
            [0.8042, 0.0884, 0.8901],
            [[127, 20, 18], [127, 38, 108], [127, 20, 20]],
            [0.0042, 0.0012, 0.0042],
        ),
    ],
)
def test_dynamic_codes_and_scales(a2, x, smooth, codes, scale):
    """The page of npu_dynamic_quant, for A2 and A3. It prints four decimals."""
    smooth = None if smooth is None else torch.tensor(smooth).half()
    found_codes, found_scale = a2.npu_dynamic_quant(torch.tensor(x).half(), smooth_scales=smooth)
    assert found_codes.tolist() == codes
    assert found_scale.tolist() == pytest.approx(scale, abs=5e-5)


def test_anti_quant_adds_the_offset_first(a2):
    """The page of npu_anti_quant, on a device that it does not name."""
    x, two = torch.tensor([1, 2, 3, 4], dtype=torch.int8), torch.tensor([2.0])
    assert a2.npu_anti_quant(x, two, offset=two, dst_dtype=torch.half).tolist() == [6, 8, 10, 12]


def test_printed_words_are_packed_again_from_their_fields(a2):
    """The page of npu_trans_quant_param, with round_mode=1. It does not print the inputs."""
    printed = """
        70507248869376 70509369614336 70507209793536 140463653937152
        140603250524160 140603257561088 140603230814208 70369813069824
        70369794605056 140463675252736 70784266256384 70507233009664
        140601114345472 70371966238720 140603258257408 140603254505472
    """
    words = numbers(printed, torch.int64)
    offset = ((words >> 37 & 0x1FF) ^ 0x100) - 0x100
    scale = words.int().view(torch.float32)
    assert a2.npu_trans_quant_param(scale * (1 - 2**-13), offset + 0.3, 1).equal(words)


def test_printed_fp16_outputs_come_from_whole_sums_and_one_scale(a2):
    """The page of npu_quant_matmul. It does not print the inputs, so the scale is fitted."""
    printed = """
        -103.6875 -104.5 -113.625 -108.6875 -99.5625 -101.1875
        -92.9375 -90.4375 -110.3125 -106.1875 -105.375 -98.75
        -102.875 -98.75 -104.5 -106.1875 -117.8125 -111.1875
        -107 -92.9375 -113.625 -107.875 -99.5625 -103.6875
        -117 -115.3125 -120.3125 -126.125 -109.5 -103.6875
        -122.75 -107.875 -129.375 -115.3125 -106.1875 -112.8125
    """
    y, scale = numbers(printed, torch.float16), -1699 / 2048
    zeros = torch.zeros(16, 36, dtype=torch.int8)
    sums = (y.double() / scale).round().int()
    found = a2.npu_quant_matmul(
        zeros[:1, :16], zeros, torch.tensor([scale]), bias=sums, output_dtype=torch.half
    )
    assert found[0].equal(y)


# The shapes, tiles and tolerance below are those of cases BF01 to BF04 in hicann/pypto:
# python/tests/st/operation/matmul/testcase/batchmatmul_extend_param_test_case.py
TOLERANCE = {"atol": 1e-3, "rtol": 1e-3}


def small_codes(*shape):
    return torch.randint(-5, 6, shape, dtype=torch.int8)


def test_pypto_with_a_bias_for_each_batch(a2):
    a, b = torch.rand(3, 127, 255).half(), torch.rand(3, 255, 512).half()
    bias = torch.rand(3, 1, 512)
    found = a2.pypto_matmul(a, b, torch.float32, bias=bias, relu=True)
    torch.testing.assert_close(found, (a.double() @ b.double() + bias).float(), **TOLERANCE)


def test_pypto_with_one_scale_and_a_transposed_weight(a2):
    a, b = small_codes(3, 160, 448), small_codes(1, 255, 448)
    tiles = {"m": [128, 128], "k": [128, 256], "n": [128, 128]}
    found = a2.pypto_matmul(a, b, torch.half, b_trans=True, scale=2.0, tiles=tiles)
    torch.testing.assert_close(found, (a.double() @ b.mT.double() * 2).half(), **TOLERANCE)


def test_pypto_with_channel_scales_and_two_batch_axes(a2):
    a, b = small_codes(3, 1, 127, 255), small_codes(1, 3, 255, 512)
    scale = torch.rand(1, 3, 1, 512).half().float()
    words = a2.npu_trans_quant_param(scale.flatten()).reshape(scale.shape)
    tiles = {"m": [128, 128], "k": [256, 256], "n": [32, 32]}
    found = a2.pypto_matmul(a, b, torch.half, scale=words, tiles=tiles)
    torch.testing.assert_close(found, (a.double() @ b.double() * scale).half(), **TOLERANCE)


def test_pypto_in_bfloat16_with_a_shared_weight_and_bias(a2):
    a, b = torch.rand(3, 3, 640).bfloat16(), torch.rand(1, 640, 1536).bfloat16()
    bias = torch.rand(1, 1536)
    tiles = {"m": [256, 256], "k": [64, 128], "n": [128, 128]}
    found = a2.pypto_matmul(a, b, torch.float32, bias=bias, relu=True, tiles=tiles)
    torch.testing.assert_close(found, (a.double() @ b.double() + bias).float(), **TOLERANCE)
