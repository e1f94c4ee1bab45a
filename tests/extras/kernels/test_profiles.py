import contextlib
import json
import random

import pytest

from labkit.cli import main
from labkit.errors import LabError
from labkit.extras.kernels.profiles import Cost, read_profile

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
    ("text", "message"),
    [
        ("a,b\n1,2\n", "no Type"),
        (STATISTICS + "Add,A", "line 5"),
        ("Type,Duration(us)\n", "no timed"),
    ],
)
def test_a_bad_profile_names_its_fault(tmp_path, capsys, text, message):
    (tmp_path / "k.csv").write_text(text)
    assert main(["profile", str(tmp_path / "k.csv")]) == 2
    assert message in capsys.readouterr().err


def test_msprof_op_folders_are_summed_by_kernel(tmp_path):
    launches = {
        "OPPROF_1_A/OpBasicInfo.csv": "add_custom,vector,8.5",
        "OPPROF_2_B/matmul/0/OpBasicInfo_1.csv": "matmul,cube,20",
        "OPPROF_2_B/matmul/1/OpBasicInfo_2.csv": "matmul,cube,21.25",
        "OPPROF_3_C/device0/fused/0/OpBasicInfo_3.csv": "fused,mix,3",
    }
    for name, row in launches.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"Op Name,Op Type,Task Duration(us),Block Dim,\n{row},8,\n")
    expected = [Cost("matmul", 2, 41.25), Cost("add_custom", 1, 8.5), Cost("fused", 1, 3)]
    assert read_profile(tmp_path).operators == expected


@pytest.mark.parametrize("end", ["", "\n", "Name,Type,Duration(us)\n", "Total,,1\n"])
def test_a_long_profile_counts_every_row(tmp_path, end):
    rows = "a,Cast,0.25\nb,NA,2\nc,Add,N/A\nd,Add,\n" * 2**14  # one whole chunk
    (tmp_path / "k.csv").write_text(f"Title\nName,Type,Duration(us)\n{rows}{end}")
    found = read_profile(tmp_path / "k.csv")
    assert found.operators == [Cost("b", 2**14, 2**15), Cost("Cast", 2**14, 2**12)]
    assert found.untimed_rows == 2**15


@pytest.mark.parametrize("row", ["Add,A,1,inf", "Add,A,1.5,2", "Add,A,1,fast", ",A,1,2"])
def test_a_bad_row_is_named(tmp_path, row):
    (tmp_path / "k.csv").write_text(f"{STATISTICS}\n{row}\n")
    with pytest.raises(LabError, match="line 6"):
        read_profile(tmp_path / "k.csv")


@pytest.mark.filterwarnings("ignore::labkit.errors.LabWarning")
def test_a_mangled_profile_gives_costs_or_a_lab_error(tmp_path):
    rng = random.Random(0)
    pieces = [*',;\t \n\r"-.e_\0é', "", "nan", "inf", "Total", "9" * 30, "1e308", "\n\n"]
    for _ in range(200):
        letters = list(rng.choice([KERNELS, STATISTICS]))
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(30, len(letters) + 30)
            letters[at : at + rng.choice([0, 1, 9])] = [rng.choice(pieces)]
        (tmp_path / "k.csv").write_text("".join(letters), encoding="utf-8")
        with contextlib.suppress(LabError):
            assert read_profile(tmp_path / "k.csv").operators


def write_all(folder, texts):
    for name, text in texts.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


FIRST, SECOND = (f"PROF_1/output/op_summary_2026010112000{n}.csv" for n in (0, 9))


@pytest.mark.parametrize(
    "texts",
    [
        {FIRST: KERNELS, SECOND: KERNELS},
        {"kernel_details.csv": KERNELS, "kernel_details (1).csv": KERNELS.replace("\n", "\r\n")},
        {f"{copy}/h_ascend_pt/out/kernel_details.csv": KERNELS for copy in ("run", "backup")},
        {FIRST: KERNELS, "summary/op_statistic.csv": STATISTICS},
    ],
)
def test_two_exports_of_one_run_count_once(tmp_path, capsys, texts):
    write_all(tmp_path, texts)
    assert operators(tmp_path, capsys) == EXPECTED
    assert len(read_profile(tmp_path).repeats) == 1


def test_two_exports_that_disagree_are_refused_and_two_runs_are_summed(tmp_path):
    slower = KERNELS.replace("40.25", "50")
    write_all(tmp_path / "one", {FIRST: KERNELS, SECOND: slower})
    with pytest.raises(LabError, match="two exports of one run"):
        read_profile(tmp_path / "one")
    write_all(tmp_path / "two", {f"a/{FIRST}": KERNELS, f"b/{SECOND}": slower})
    assert read_profile(tmp_path / "two").operators[0] == Cost("QuantBatchMatmulV3", 2, 90.25)


def test_launches_of_equal_time_both_count_but_a_copy_does_not(tmp_path):
    names = ["OPPROF_1/add/0", "OPPROF_1/add/1", "copy/OPPROF_1/add/1"]
    text = "Op Name,Op Type,Task Duration(us)\nadd,vector,8.5\n"
    write_all(tmp_path, {f"{name}/OpBasicInfo.csv": text for name in names})
    assert read_profile(tmp_path).operators == [Cost("add", 2, 17)]
