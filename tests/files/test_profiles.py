import json

import pytest

from labkit.cli import main

KERNELS = (
    "Step Id,Device_id,Name,Type,Accelerator Core,Start Time(us),Duration(us),Input Shapes\n"
    '3,0,a,Cast,AI_VECTOR_CORE,1760000000000000.123\t,1.5,"""4,8;;8"""\n'
    '3,0,b,QuantBatchMatmulV3,MIX_AIC,1760000000000010.5\t,40.25,"""4,8;8,8"""\n'
    "3,0,c,Cast,AI_VECTOR_CORE,1760000000000060.0\t,2.0,N/A\n"
    "3,0,d,Cast,AI_CPU,1760000000000070.0\t,N/A,N/A\n"
)
STATISTICS = (
    "OP Type,Core Type,Count,Total "
    "Time(us)\nCast,A,1,1.5\nCast,B,1,2\nQuantBatchMatmulV3,C,1,40.25\n"
)
EXPECTED = [
    {"type": "QuantBatchMatmulV3", "count": 1, "total_us": 40.25},
    {"type": "Cast", "count": 2, "total_us": 3.5},
]


def operators(path, capsys):
    assert main(["profile", str(path), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["operators"]


@pytest.mark.parametrize(
    "text",
    [KERNELS, STATISTICS + "Total,,3,43.75\n", STATISTICS.replace(",", ";").replace(".", ",")],
)
def test_time_is_summed_by_operator(tmp_path, capsys, text):
    (tmp_path / "any.csv").write_text(text, encoding="utf-8-sig")
    assert operators(tmp_path / "any.csv", capsys) == EXPECTED


@pytest.mark.parametrize("header", ["Name,Type,Duration(us)", "Op Name,OP Type,Task Duration(us)"])
def test_a_kernel_goes_by_its_name_when_its_type_says_nothing(tmp_path, capsys, header):
    rows = "rope,N/A,9\nfused,mix,4\nfused,PyPTO,3\nadd,,5\na,Mixer,2\nN/A,aiv,1\nTotal,,24\n"
    (tmp_path / "k.csv").write_text(f"{header}\n{rows}")
    found = [(row["type"], row["total_us"]) for row in operators(tmp_path / "k.csv", capsys)]
    assert found == [("rope", 9), ("fused", 7), ("add", 5), ("Mixer", 2), ("aiv", 1)]


def test_a_folder_counts_each_run_once(tmp_path, capsys):
    folder = tmp_path / "host_1_2_ascend_pt" / "ASCEND_PROFILER_OUTPUT"
    folder.mkdir(parents=True)
    (folder / "kernel_details.csv").write_text(KERNELS)
    (folder / "op_statistic.csv").write_text(STATISTICS)
    assert operators(tmp_path, capsys) == EXPECTED
    assert main(["profile", str(tmp_path), "--out", str(tmp_path / "time.png")]) == 0
    assert "operators,,,Cast,2,3.5" in (tmp_path / "time.csv").read_text()


@pytest.mark.parametrize(
    ("text", "message"), [("a,b\n1,2\n", "no Type"), (STATISTICS + "Add,A", "line 5")]
)
def test_a_bad_profile_names_its_fault(tmp_path, capsys, text, message):
    (tmp_path / "k.csv").write_text(text)
    assert main(["profile", str(tmp_path / "k.csv")]) == 2
    assert message in capsys.readouterr().err
