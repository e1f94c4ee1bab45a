"""What a saved case gives away, and what torch's defaults must not change."""

import pytest
import torch

import labkit
from labkit.cli import main
from tests.extras.kernels.test_diagnose import int8, quantized
from tests.extras.kernels.test_dumps import QUANTIZER, layer, write_dump
from tests.extras.kernels.test_kernel_faults import HALF, dot, operands


def files_of(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


@pytest.mark.parametrize("private", ["dump.json", f"dump_tensor_data/{QUANTIZER}.input.0.pt", "."])
def test_a_case_is_as_private_as_its_source_and_names_no_folder(tmp_path, private):
    dump = write_dump(tmp_path / "secret-project", layer(codes=(127, 1, 2, -3)))
    (dump.parent / private).chmod(0o700)
    source = dump
    for copy in (tmp_path / "first", tmp_path / "second"):
        assert main(["diagnose", str(source), "--save", str(copy)]) == 1
        assert {file.stat().st_mode & 0o077 for file in files_of(copy)} == {0}
        text = (copy / "case.json").read_text()
        assert "secret-project" not in text and tmp_path.name not in text
        source = copy


def test_an_edited_case_is_not_replaced(tmp_path):
    found = quantized([0.5, 2.5], int8([1, 3]))
    file = found.save(tmp_path) / "output" / "observed_y.bin"
    file.write_bytes(b"\7\7")
    with pytest.raises(labkit.LabError, match="not an empty folder"):
        found.save(tmp_path)
    assert file.read_bytes() == b"\7\7"


@pytest.mark.parametrize(("dtype", "device"), [(torch.bfloat16, "cpu"), (torch.float32, "meta")])
def test_torchs_defaults_change_nothing(tmp_path, capsys, dtype, device):
    a, b, scale = operands(32, 64, 32)
    y = (dot(a, b) * scale[:, None]).astype("float16")

    def results(folder):
        found = labkit.diagnose("npu_quant_matmul", (a, b, scale), HALF, y)
        main(["diagnose", str(found.save(folder))])
        return repr(found), repr(labkit.compare(y, dot(a, b) * scale)), capsys.readouterr().out

    usual = results(tmp_path / "usual")
    torch.set_default_dtype(dtype)
    try:
        with torch.device(device):
            assert results(tmp_path / "other") == usual
    finally:
        torch.set_default_dtype(torch.float32)
