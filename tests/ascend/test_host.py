"""What a host's torch_npu and a caller's tensors may be like, where no device is needed."""

import sys

import pytest
import torch

import labkit
from labkit.ascend.backends import choose_backend, host_chip
from labkit.ascend.child import run_python
from labkit.ascend.chips import CHIPS
from labkit.ascend.layouts import NZ, tagged
from labkit.ascend.ops import make_call
from labkit.explorer.records import read_record
from labkit.explorer.view import View
from labkit.extras.kernels.conform import ProbeCapture, Row, read_capture, replay, write_capture
from labkit.studies import study_named
from tests.support.needs import ROOT

X = torch.ones(8, 32).half()


def test_a_torch_npu_that_does_not_load_is_named_on_the_result(monkeypatch, tmp_path):
    fault = "/home/ada/Ascend/lib64/libhccl.so: cannot open shared object file"
    (tmp_path / "torch_npu.py").write_text(f"raise ImportError({fault!r})")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "torch_npu", raising=False)
    origins = [choose_backend(None, "950").label, View(study_named("error")).compute().origin]
    for origin in origins:
        assert "torch_npu does not load: libhccl.so: cannot open" in origin and "ada" not in origin
    assert "Ascend 950" in origins[0] and host_chip() is None
    assert labkit.backend("A2").label == "modelled on the CPU as Ascend A2"


def test_a_host_without_torch_npu_needs_no_reason(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", None)
    assert (labkit.backend().label, host_chip()) == ("modelled on the CPU as Ascend A2", None)


@pytest.mark.filterwarnings("ignore:.*(beta|prototype)")
@pytest.mark.parametrize(
    ("change", "fix"),
    [
        (torch.Tensor.to_sparse, "to_dense"),
        (torch.Tensor.to_sparse_csr, "to_dense"),
        (lambda x: torch.nested.nested_tensor([x, x[:1]]), "nested"),
        (lambda x: x.to("meta"), "no values"),
    ],
)
def test_a_tensor_without_dense_values_is_refused(change, fix):
    npu = labkit.backend("A2")
    with pytest.raises(labkit.LabError, match=f"npu_dynamic_quant: input .*{fix}"):
        npu.npu_dynamic_quant(change(X))
    with pytest.raises(labkit.LabError, match=f"weight.0 .*{fix}"):
        npu.npu_grouped_matmul([X], [change(X.T)], group_type=-1)


def test_the_first_argument_is_input():
    npu, x = labkit.backend("A2"), torch.tensor([[5.0, -7]])
    rest = {"scales": torch.tensor([2.0]), "zero_points": None, "dtype": torch.qint8}
    assert npu.npu_quantize(input=x, **rest).tolist() == [[2, -4]]
    assert npu.npu_dtype_cast(input=x, dtype=torch.int8).tolist() == [[5, -7]]
    assert npu.get_npu_format(npu.npu_format_cast(input=x, acl_format=29)) == 29


@pytest.mark.parametrize(
    ("x", "weight", "options"),
    [
        (X, torch.ones(2, 32, 16).half(), {"group_type": 0}),
        (X.T, torch.ones(8, 16).half(), {"group_type": 2}),
    ],
)
def test_checking_a_grouped_matmul_reads_its_group_list(x, weight, options):
    def check(*counts):
        groups = {"group_list": torch.tensor(counts), "group_list_type": 1, "split_item": 2}
        make_call("npu_grouped_matmul", ([x], [weight]), groups | options).verify(CHIPS["A2"])

    check(3, 5)
    with pytest.raises(labkit.ContractError, match=r"at most the 8 rows.*reaches 503"):
        check(3, 500)


def test_only_a2_reads_a_dequant_dtype_of_0_as_float32():
    codes, one = torch.ones(1, 32).char(), torch.ones(1)
    args = (codes, [tagged(torch.ones(1, 32, 32).char(), NZ)], [torch.ones(1, 32)], one, one.long())
    found, _ = labkit.backend("A2").npu_grouped_matmul_swiglu_quant_v2(*args, dequant_dtype=0)
    assert found.eq(127).all()
    with pytest.raises(labkit.ContractError, match="dequant_dtype is 0"):
        labkit.backend("950").npu_grouped_matmul_swiglu_quant_v2(*args, dequant_dtype=0)


def cast_capture(y):
    row = Row("cast", make_call("npu_format_cast", (X, NZ), {}), "ran", "", {"y": y})
    return ProbeCapture("A2", "written by a test", {}, [row])


def test_a_cast_that_stays_in_nd_does_not_conform():
    results = [replay(cast_capture(y))[0]["result"] for y in (X.clone(), tagged(X.clone(), NZ))]
    assert results == ["differs", "matches"]


def test_a_capture_that_was_changed_is_not_replaced(tmp_path):
    path = tmp_path / "capture.safetensors"
    write_capture(path, cast_capture(X))
    write_capture(path, cast_capture(2 * X))
    assert read_capture(path).rows[0].outputs["y"].eq(2).all()
    path.write_bytes(edited := path.read_bytes().replace(b"by a test", b"by a user"))
    with pytest.raises(labkit.LabError, match="Choose another name"):
        write_capture(path, cast_capture(X))
    assert path.read_bytes() == edited


def test_a_childs_error_names_no_folder(tmp_path):
    outcome = run_python(["-c", f"open({str(tmp_path / 'kernel.o')!r})"], 60)
    assert outcome.detail.endswith("No such file or directory: 'kernel.o'")


def test_a_stored_record_that_names_self_still_opens():
    record = read_record(ROOT / "tests" / "stored" / "record-v2-self" / "figure.json")
    view = record.open(study_named(record.study), {})
    assert view.context.inputs["input"].value.tolist() == [[0.5, 1.5, 2.5, 3.5]]
    assert "tie" in view.compute().summary
