"""The back end and the virtual NPU, against what torch_npu's source says of a real host."""

import pytest
import torch
import torch_npu

import labkit
from labkit.ascend.backends import host_chip
from labkit.ascend.chips import CHIPS
from labkit.extras.kernels.probes import probes
from tests.support.defaults import both_ways, operator_calls

X, CODES = torch.ones(8, 32).half(), torch.ones(32, 32).char()
FUSED = [
    "npu_dequant_swiglu_quant",
    "npu_grouped_matmul_swiglu_quant",
    "npu_grouped_matmul_swiglu_quant_v2",
]


@pytest.mark.parametrize("chip", CHIPS)
def test_the_hosts_chip_is_the_devices(chip):
    labkit.emulate(chip)
    assert host_chip().name == chip


@pytest.mark.filterwarnings("ignore:npu_format_cast gives ND")
@pytest.mark.parametrize(
    ("chip", "option", "cast"),
    [("310P", True, 29), ("A2", False, 2), ("A3", False, 2), ("950", False, 29)],
)
def test_each_chip_has_its_own_default_for_tiled_formats(chip, option, cast):
    labkit.emulate(chip)
    assert torch.npu.config.allow_internal_format is option
    assert torch_npu.get_npu_format(torch_npu.npu_format_cast(CODES.npu(), 29)) == cast
    torch.npu.config.allow_internal_format = True
    assert torch.npu.config.allow_internal_format is (chip != "950")
    assert torch_npu.get_npu_format(torch_npu.npu_format_cast(input=X.npu(), acl_format=29)) == 29


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("allowed", [False, True])
def test_the_back_end_gets_nz_and_leaves_the_option_as_it_was(allowed):
    torch.npu.config.allow_internal_format = allowed
    npu = labkit.backend("npu")
    assert torch_npu.get_npu_format(npu.npu_format_cast(CODES.npu(), 29)) == 29
    assert (
        torch_npu.get_npu_format(npu.place(labkit.backend("A2").npu_format_cast(CODES, 29))) == 29
    )
    assert torch.npu.config.allow_internal_format is allowed


def test_a_weight_that_stays_in_nd_is_not_passed_off_as_nz(monkeypatch):
    monkeypatch.setattr(torch_npu, "npu_format_cast", lambda tensor, acl_format: tensor)
    with pytest.raises(labkit.LabError, match="left a tensor in ND"):
        labkit.backend("npu").place(labkit.backend("A2").npu_format_cast(CODES, 29))


def test_a_call_runs_where_its_tensors_are_or_else_on_the_current_device():
    npu, first = labkit.backend(), labkit.backend("npu:0")
    assert npu.npu_dynamic_quant(X.to("npu:1"))[0].device.index == 1
    torch.npu.set_device(1)
    assert (npu.place(X).device.index, npu.label[-7:]) == (1, "(npu:1)")
    assert npu.npu_dynamic_quant(X.to("npu:0"))[0].device.index == 0
    assert first.npu_dynamic_quant(X.npu())[0].device.index == 0
    assert torch.npu.current_device() == 1


def test_a_release_that_lacks_an_operator_or_an_argument_is_named(monkeypatch):
    npu = labkit.backend("npu")
    library = torch.library.Library("older", "DEF")
    library.define("npu_dynamic_quant(Tensor input, *, Tensor? smooth_scales=None) -> Tensor")
    monkeypatch.setattr(torch_npu, "npu_dynamic_quant", torch.ops.older.npu_dynamic_quant)
    with pytest.raises(labkit.LabError, match=r"torch_npu 2\.14.* refused.*argument.*Upgrade"):
        npu.npu_dynamic_quant(X, dst_type=torch.int8)
    monkeypatch.delattr(torch_npu, "npu_dtype_cast")
    monkeypatch.delattr(torch_npu, "__getattr__")
    with pytest.raises(labkit.LabError, match="has no npu_dtype_cast"):
        npu.npu_dtype_cast(X, torch.int8)


def call_of(name):
    """The first probe of this operator on A2 that has groups."""
    for probe in probes():
        given = probe.call.tensors().keys()
        if probe.call.name == name and given & {"group_list", "group_index"}:
            try:
                probe.call.verify(CHIPS["A2"])
            except labkit.LabError:
                continue
            return probe.call
    pytest.fail(f"{name} has no such probe")


def test_a_default_is_sent_where_the_installed_release_has_another(monkeypatch):
    def record(*args, **kwargs):
        sent.update(kwargs)
        return real(*args, **kwargs)

    sent, name = {}, FUSED[2]
    real, library = getattr(torch_npu, name), torch.library.Library("npu", "FRAGMENT")
    monkeypatch.delattr(torch.ops.npu, name)
    # The defaults of op-plugin's op_plugin_functions.yaml at 517f2e7.
    library.define(f"{name}(Tensor x, *, int? dequant_dtype=0, int? quant_dtype=1) -> Tensor")
    monkeypatch.setattr(torch_npu, name, record)
    labkit.backend("npu").run(call_of(name))
    assert sent["dequant_dtype"] == 6 and not sent.keys() & {"quant_dtype", "x_dtype"}


@pytest.mark.parametrize("name", [*FUSED, "npu_grouped_matmul"])
def test_a_graph_captures_each_moe_operator(name):
    npu = labkit.backend("npu")
    arguments = call_of(name).map_tensors(npu.place).arguments()
    x = arguments.pop("x")
    listed = isinstance(x, list)

    def work(rows):
        return getattr(npu, name)([rows] if listed else rows, **arguments)[:2]

    first = x[0] if listed else x
    assert npu.replay(work, [[first], [first.flip(1)]]).matches_eager == [True]


def test_a_graph_captures_smoothing_by_group_and_never_replays_a_bad_group_list():
    npu, smooth = labkit.backend("npu"), torch.tensor([[1.0], [2]]).repeat(1, 32).half().npu()

    def work(x, ends):
        return npu.npu_dynamic_quant(x, smooth_scales=smooth, group_index=ends)

    good, other, bad = ([X, torch.tensor(ends).int()] for ends in ([3, 8], [5, 8], [3, 500]))
    assert npu.replay(work, [good, other]).matches_eager == [True]
    with pytest.raises(labkit.ContractError, match="the last of them 8"):
        npu.replay(work, [good, bad])


def test_a_default_device_of_npu_changes_no_result():
    calls = [call for name, call in operator_calls(labkit.backend("npu")) if "npu_" in name]
    weight, x = torch.randn(32, 64), torch.randn(4, 64)
    calls += [lambda: labkit.prepare(weight)(x), lambda: repr(labkit.explore("error", x=x).numbers)]
    found, expected = both_ways(lambda: [call() for call in calls], device="npu")
    assert found == expected


def test_a_script_may_set_the_defaults_too():
    x = torch.tensor([[127, 0.5, 1.5, 1.001]]).half().npu() / 3
    found, expected = both_ways(lambda: torch_npu.npu_dynamic_quant(x), device="npu")
    assert found == expected


def test_a_trace_names_no_folder(tmp_path):
    labkit.emulate("A2", trace=tmp_path / "calls")
    torch_npu.npu_dynamic_quant(X.npu())
    (case,) = tmp_path.rglob("case.json")
    assert tmp_path.name not in case.read_text() and '"/' not in case.read_text()


def write_through(z):
    z.conj().mul_(1j)
    return z


def gradient(z):
    z.requires_grad_()
    (z * z).real.sum().backward()
    return z.grad


@pytest.mark.parametrize(
    ("work", "expected"),
    [
        (lambda z: z.conj() * 1, 1 - 2j),
        (lambda z: z.conj().imag + 1, -1),
        (lambda z: z.mH @ z, 5),
        (write_through, 2 - 1j),
        (gradient, 2 - 4j),
    ],
)
def test_a_conjugate_is_kept(work, expected):
    assert work(torch.tensor([[1 + 2j]]).npu()).cpu().item() == expected


def test_a_move_keeps_ties_and_an_earlier_optimizer():
    layers = torch.nn.Sequential(*(torch.nn.Linear(1, 1, bias=False) for _ in range(2)))
    weight = layers[1].weight = torch.nn.init.constant_(layers[0].weight, 3)
    optimizer, weight.note = torch.optim.SGD(layers.parameters(), lr=0.25), "kept"
    on_cpu = layers(torch.ones(1))  # its graph holds the weight
    on_npu = layers.npu()(torch.ones(1).npu())
    on_npu.backward(retain_graph=True)
    optimizer.step()  # the gradient of w * w is 6
    assert (on_cpu.item(), on_npu.item(), weight.item(), weight.is_npu) == (9, 9, 1.5, True)
    assert [id(p) for p in layers.cpu().parameters()] == [id(weight)]
    assert (type(weight), weight.grad.item(), weight.note) == (torch.nn.Parameter, 6, "kept")
