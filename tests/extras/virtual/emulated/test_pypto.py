"""PyPTO kernels on the virtual NPU, against values worked out by hand."""

import pypto
import pytest
import torch
import torch_npu

import labkit
from labkit.errors import NotModelledError
from labkit.extras.kernels import simulation
from labkit.extras.kernels.diagnosis.cases import read_case
from labkit.extras.virtual.machine import machine

TILES = [32, 32], [64, 64], [32, 32]
MODES = pypto.CastMode


def run(body, shape, dtype, *inputs, declared=None, tiles=TILES):
    """Return what a kernel writes as out[:] = body(*inputs), for up to four inputs."""
    out = torch.zeros(shape, dtype=dtype, device="npu")

    @pypto.frontend.jit
    def kernel(
        a: pypto.Tensor([], declared),
        b: pypto.Tensor([], declared),
        c: pypto.Tensor[...],
        d: pypto.Tensor(),
        out: pypto.Tensor(),
    ):
        pypto.set_cube_tile_shapes(*tiles)
        pypto.set_vec_tile_shapes(8, 8)
        out[:] = body(*(a, b, c, d)[: len(inputs)])

    kernel(*(tensor.npu() for tensor in (inputs * 4)[:4]), out)
    return out.cpu()


@pypto.frontend.jit(debug_options={"runtime_debug_mode": 0})
def by_rows(
    a: pypto.Tensor([pypto.DYNAMIC, 2], pypto.DT_INT8),
    b: pypto.Tensor[[2, 2], pypto.DT_INT8],
    out: pypto.Tensor([pypto.DYNAMIC, 2], pypto.DT_FP16),
    scale: float = 0.5,
):
    pypto.set_cube_tile_shapes(*TILES)
    for row in pypto.loop(0, a.shape[0], 2):
        extend = {"scale": scale, "relu_type": pypto.ReLuType.RELU}
        out[row : row + 2, :] = pypto.matmul(
            a[row : row + 2, :], b, pypto.DT_FP16, b_trans=True, extend_params=extend
        )


def operands():
    a, b = torch.tensor([[1, 2], [3, 4], [5, -6]]), torch.tensor([[1, 1], [2, -1]])
    return a.char().npu(), b.char().npu(), torch.zeros(3, 2, dtype=torch.half, device="npu")


HALVED = [[1.5, 0], [3.5, 1], [0, 8]]  # the sums are [[3, 0], [7, 2], [-1, 16]]


def test_a_kernel_writes_every_tile_and_each_matmul_is_traced_and_profiled(tmp_path, monkeypatch):
    labkit.emulate("A2", trace=tmp_path)
    a, b, out = operands()
    names = []
    monkeypatch.setattr(machine, "profilers", [lambda name, inputs: names.append(name)])
    by_rows(a, b, out)
    assert names == ["by_rows", "pypto_matmul", "pypto_matmul"]
    assert out.tolist() == HALVED
    last = read_case(tmp_path / "0002-pypto_matmul")
    assert (last.call.a.tolist(), last.observed["y"].tolist()) == ([[5, -6]], [[0, 8]])


def test_the_fixpipe_keeps_19_bits_of_the_scale():
    a, b, out = operands()
    by_rows(a, b, out, scale=1 + 2**-10 - 2**-20)  # cut to 1; whole, it would give 16.016
    assert out[2, 1] == 16


def test_a_graph_replays_a_kernel_on_new_input():
    a, b, out = operands()
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        by_rows(a, b, out)
    assert not out.any()
    a.mul_(2)
    graph.replay()
    assert (out / 2).tolist() == HALVED


def test_a_view_past_the_edge_keeps_its_declared_shape():
    def body(a):
        part = a[2:6, :]
        assert (part.dim, part.shape, part.valid_shape) == (2, [4, 2], [1, 2])
        assert (a.shape[0] - 2).min(4) == 1
        return a + pypto.sum(part, 0, keepdim=True)

    a = torch.tensor([[1.0, 2], [3, 4], [5, 6]])
    assert run(body, [3, 2], torch.float, a).tolist() == [[6, 8], [8, 10], [10, 12]]


def test_one_valid_row_of_a_tile_does_not_broadcast():
    def body(a):
        total = pypto.zeros(3, 1)
        total[0:2, :] = pypto.full([2, 1], 10, pypto.DT_FP32) + a[2:4, :]
        return total

    assert run(body, [3, 1], torch.float, torch.ones(3, 1)).tolist() == [[11], [0], [0]]


def test_loops_unroll_longest_first_and_know_their_ends():
    assert list(pypto.loop_unroll(7, unroll_list=[2, 4])) == [(0, 4), (4, 2), (6, 1)]
    ends = [(pypto.is_loop_begin(i), pypto.is_loop_end(i)) for i in pypto.loop(1, 6, 2)]
    assert ends == [(True, False), (False, False), (False, True)]


def test_batches_broadcast_with_a_bias_and_a_scale_for_each_channel():
    def body(a, b, bias, words):
        extend = {"bias_tensor": bias, "scale_tensor": words}
        return pypto.matmul(a, b, pypto.DT_FP16, a_trans=True, extend_params=extend)

    a, b = torch.tensor([[[1], [2]], [[3], [4]]]).char(), torch.eye(2).char()[None]
    bias = torch.tensor([[10, 20]]).int()
    words = torch.tensor([[0.5, 2.0]]).view(torch.int32).long()
    y = run(body, [2, 1, 2], torch.half, a, b, bias, words)
    assert y.tolist() == [[[5.5, 44]], [[6.5, 48]]]


def test_an_nz_argument_has_its_padding_of_zeros():
    torch.npu.config.allow_internal_format = True
    a = torch_npu.npu_format_cast(torch.ones(15, 16).half().npu(), 29)
    y = run(lambda a, b: a @ b, [16, 1], torch.half, a, torch.ones(16, 1).half())
    assert y[:, 0].tolist() == [16] * 15 + [0]
    with pytest.raises(RuntimeError, match="multiple of 16 rows"):
        run(lambda a, b: a[0:8, :] @ b, [8, 1], torch.half, a, torch.ones(16, 1).half())


@pytest.mark.parametrize("bits", [8, 4])
def test_scaled_mm_scales_each_block_of_32(bits, tmp_path):
    def body(a, b, scale_a, scale_b):
        return pypto.scaled_mm(a, b, pypto.DT_FP32, scale_a, scale_b, b_trans=True)

    row = torch.tensor([[1.0, 3.0] * 20]).to(torch.float8_e4m3fn)
    declared = None
    if bits == 4:  # the code of 1 is 2, and that of 3 is 5
        row, declared = torch.full((1, 20), 0x52, dtype=torch.uint8), pypto.DT_FP4_E2M1
    scales = [torch.tensor([[pair]]).to(torch.float8_e8m0fnu) for pair in ([1.0, 4], [0.5, 2])]
    with pytest.raises(RuntimeError, match="on A2"):
        run(body, [1, 1], torch.float, row, row, *scales, declared=declared)
    labkit.emulate("950", trace=tmp_path)
    y = run(body, [1, 1], torch.float, row, row, *scales, declared=declared)
    assert y.item() == 16 * 10 * 0.5 + 4 * 10 * 8
    assert read_case(tmp_path / "0001-pypto_matmul").observed["y"].item() == 400


def test_the_tiles_must_fit_the_buffers_of_the_chip():
    a, tiles = torch.ones(1, 1).half(), ([256, 256], [64, 64], [256, 256])
    with pytest.raises(RuntimeError, match="256 KiB of the L0C buffer, which holds 128"):
        run(lambda a: a @ a, [1, 1], torch.half, a, tiles=tiles)
    labkit.emulate("950")
    assert run(lambda a: a @ a, [1, 1], torch.half, a, tiles=tiles).item() == 1


def test_a_gather_goes_through_the_page_table():
    def body(src, indices, table):
        return pypto.experimental.gather_in_l1(src, indices, table, 2, 1, False, False)

    indices, table = torch.tensor([[3, 0]]).int(), torch.tensor([[2, 0]]).int()
    y = run(body, [2, 1], torch.float, torch.arange(6.0)[:, None], indices, table)
    assert y.tolist() == [[1], [4]]


@pytest.mark.parametrize(
    ("mode", "whole", "halves"),
    [  # float16 has steps of 2 above 2048
        (MODES.CAST_NONE, [2, -2, 1], [2048, -2052, 2052]),
        (MODES.CAST_RINT, [2, -2, 2], [2048, -2052, 2052]),
        (MODES.CAST_ROUND, [3, -3, 2], [2050, -2052, 2052]),
        (MODES.CAST_FLOOR, [2, -3, 1], [2048, -2052, 2052]),
        (MODES.CAST_CEIL, [3, -2, 2], [2050, -2050, 2054]),
        (MODES.CAST_TRUNC, [2, -2, 1], [2048, -2050, 2052]),
        (MODES.CAST_ODD, [2, -2, 1], [2050, -2050, 2054]),
    ],
)
def test_a_cast_rounds_by_its_mode(mode, whole, halves):
    x, wide = torch.tensor([2.5, -2.5, 1.75]), torch.tensor([2049, -2051, 2052.5])
    assert run(lambda x: pypto.cast(x, pypto.DT_INT32, mode), [3], torch.int, x).tolist() == whole
    y = run(lambda x: pypto.cast(x, pypto.DT_FP16, mode), [3], torch.half, wide)
    assert y.tolist() == halves


@pytest.mark.parametrize(("satmode", "codes"), [("ON", [127, -128, 50]), ("OFF", [44, -44, 50])])
def test_a_cast_to_int8_wraps_unless_it_saturates(satmode, codes):
    def body(x):
        return pypto.cast(x, pypto.DT_INT8, satmode=pypto.SaturationMode[satmode])

    assert run(body, [3], torch.int8, torch.tensor([300, -300, 50]).half()).tolist() == codes


def test_quantize_multiplies_and_dequantize_subtracts_its_zero_point():
    def body(x, scale):
        codes = pypto.quantize(x, scale, pypto.DT_INT8, -1)  # [[2, 127], [-4, 2]]
        return pypto.dequantize(codes, scale, pypto.DT_FP32, -2, zero_points=scale)

    x, scale = torch.tensor([[1.25, 100], [-1, 0.375]]), torch.tensor([2.0, 4])
    assert run(body, [2, 2], torch.float, x, scale).tolist() == [[0, 492], [-12, -8]]


def test_elementwise_operations_quantize_a_row_by_its_peak():
    def body(x):
        step = pypto.abs(x).amax(-1, keepdim=True) / 4
        return 1 - pypto.clip((x / step).round(), -3, 3)

    x = torch.tensor([[8.0, -3, 5], [-2, 0.75, 0]])
    assert run(body, [2, 3], torch.float, x).tolist() == [[-2, 3, -1], [4, -1, 1]]


def _split_k_with_relu(a):
    pypto.set_cube_tile_shapes(*TILES, enable_split_k=True)
    return pypto.matmul(a, a, pypto.DT_FP32, extend_params={"relu_type": pypto.ReLuType.RELU})


def _extended(**extend):
    return lambda a: pypto.matmul(a, a, pypto.DT_FP32, extend_params=extend)


@pytest.mark.parametrize(
    ("body", "error", "words"),
    [
        (lambda a: pypto.topk(a, 1), NotModelledError, "pypto.topk"),
        (lambda a: a.cumsum(0), NotModelledError, "pypto.Tensor.cumsum"),
        (lambda a: a == a, NotModelledError, "comparison"),
        (lambda a: pypto.cast(a, pypto.DT_HF8), NotModelledError, "DT_HF8"),
        (lambda a: pypto.cast(a, pypto.DT_INT8), NotModelledError, "DT_FP32 to DT_INT8"),
        (lambda a: pypto.assemble(a, [0, 0], a[0:2, :]), NotModelledError, "into a view"),
        (_extended(trans_mode=pypto.TransMode.CAST_RINT), NotModelledError, "TF32"),
        (_extended(bias=1), RuntimeError, "extend_params has 'bias'"),
        (_extended(relu_type=True), RuntimeError, "must be a pypto.ReLuType"),
        (_split_k_with_relu, RuntimeError, "enable_split_k"),
        (lambda a: pypto.cast(a, pypto.DT_FP16), RuntimeError, "needs one dtype"),
        (lambda a: a + pypto.cast(a, pypto.DT_FP16), RuntimeError, "pypto.add needs one dtype"),
        (lambda a: pypto.assemble(a, [1, 0], a), RuntimeError, "passes its edge"),
        (lambda a: pypto.view(a, [2, 2], [1, 0], valid_shape=[2, 2]), RuntimeError, "reads past"),
    ],
)
def test_what_is_wrong_or_not_covered_is_refused_by_name(body, error, words):
    with pytest.raises(error, match=words):
        run(body, [2, 2], torch.float, torch.ones(2, 2))


def test_arguments_must_be_as_declared():
    a, b, out = operands()
    for wrong, words in (
        (b.cpu(), "same device"),
        (b.T, "not contiguous"),
        (b.half(), "declared as DT_INT8"),
        (a, r"has shape \[3, 2\]"),
    ):
        with pytest.raises(RuntimeError, match=words):
            by_rows(a, wrong, out)


def test_tiles_do_not_outlive_their_kernel_and_other_modes_are_refused():
    def square(a: pypto.Tensor()):
        a[:] = a @ a

    by_rows(*operands())
    a = torch.ones(2, 2).npu()
    with pytest.raises(RuntimeError, match="set_cube_tile_shapes first"):
        pypto.jit(square)(a)
    with pytest.raises(NotModelledError, match=r"RunMode\.SIM"):
        pypto.jit(square, runtime_options={"run_mode": pypto.RunMode.SIM})(a)
    with pytest.raises(NotModelledError, match="verify_options"):
        pypto.jit(square, verify_options={"enable_pass_verify": True})(a)


def test_a_tilde_negates_a_condition():
    indices = list(pypto.loop(3))
    assert [pypto.cond(~pypto.is_loop_begin(i)) for i in indices] == [False, True, True]
    assert [pypto.cond(~((i > 0) & (i != 2))) for i in indices] == [True, False, True]


def test_scalar_arithmetic_is_refused_where_cpp_and_python_differ():
    size = pypto.SymbolicScalar(7)
    assert [size // 2, size % 2, -size // 7, pypto.ceildiv(size, 2)] == [3, 1, -1, 4]
    for differs in (lambda: -(-size // 2), lambda: (size - 8) % 2, lambda: size & 2):
        with pytest.raises(NotModelledError, match="for a static size"):
            differs()


def test_a_second_argument_to_round_is_refused_by_name():
    with pytest.raises(NotModelledError, match=r"pypto\.round with a second"):
        run(lambda x: pypto.round(x, 1), (2, 2), torch.float32, torch.ones(2, 2))


def test_labkits_own_kernel_runs_on_the_front_end():
    a, b, _ = operands()
    y = labkit.backend("npu").pypto_matmul(a, b, torch.half, b_trans=True, scale=0.5, relu=True)
    assert y.tolist() == HALVED


@pytest.mark.long
def test_the_simulation_looks_past_the_virtual_pypto(tmp_path, monkeypatch):
    (tmp_path / "pypto.py").write_text("raise ImportError('the one on disk')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    a = torch.ones(32, 32).char()
    with pytest.raises(labkit.LabError, match="the one on disk"):
        simulation.simulate(simulation.PyptoMatmul(a, a, torch.int32))
    monkeypatch.setattr("sys.path", [])
    assert "needs the pypto extra" in simulation.missing_tool()
