"""Two ranks under the real torchrun, with gloo on 127.0.0.1, against one process."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import labkit
from labkit.cli import main
from labkit.extras.models import ranks
from labkit.extras.models.loading import open_model
from labkit.extras.models.model import Model
from labkit.quant import layer_config
from tests.support import whole_models
from tests.support.exportable import DENSE, real_exporter, write_model  # noqa: F401
from tests.support.exports import export_of
from tests.support.models import byte_tokenizer, saved, tiny_model
from tests.support.torchrun import torchrun

long = pytest.mark.long


def run_cases(folder):
    """Return each case's result, and how much of its work this process did."""
    work, found = Counter(), {}

    def counted(name, function):
        return lambda *args, **kwargs: (work.update([name]), function(*args, **kwargs))[1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Model, "step", counted("steps", Model.step))
        stored = counted("weights", layer_config.quantize_weight)
        patch.setattr(layer_config, "quantize_weight", stored)
        for case in whole_models.CASES:
            work.clear()
            torch.manual_seed(0)
            (folder / case.__name__).mkdir(parents=True)
            found[case.__name__] = {"result": case(folder / case.__name__), "work": dict(work)}
    return json.loads(json.dumps(found))


if __name__ == "__main__":  # as a rank
    with ranks.joined():
        own = Path(sys.argv[1], str(ranks.rank()))
        own.with_suffix(".json").write_text(json.dumps(run_cases(own)))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The cases as one process ran them, and as each of two ranks did."""
    folder = tmp_path_factory.mktemp("ranks")
    done = subprocess.run(**torchrun(2, "-m", __spec__.name, folder), timeout=600)
    assert done.returncode == 0, done.stderr
    by_rank = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]
    return run_cases(folder / "alone"), *by_rank


@long
@pytest.mark.parametrize("case", [case.__name__ for case in whole_models.CASES])
def test_each_of_two_ranks_gets_the_result_of_one_process(runs, case):
    alone, *both = (run[case]["result"] for run in runs)
    for found in both:
        whole_models.assert_alike(found, alone, but=("sources",))


@long
@pytest.mark.parametrize("case", ["survey_of_experts", "export_of_experts"])
def test_the_ranks_divide_the_windows_and_the_quantizing(runs, case):
    alone, first, second = (run[case]["work"] for run in runs)
    for kind, count in alone.items():
        assert count <= first[kind] + second[kind] <= 1.05 * count
        assert max(first[kind], second[kind]) <= 0.7 * count


def test_items_are_dealt_out_by_their_cost(monkeypatch):
    monkeypatch.setattr(ranks, "rank_count", lambda: 2)
    parts = []
    for number in range(2):
        monkeypatch.setattr(ranks, "rank", lambda number=number: number)
        parts.append(ranks.own_part([1, 8, 2, 4, 1]))
    assert parts == [[1], [0, 2, 3, 4]]


@pytest.mark.parametrize(
    ("threads", "method", "count"), [(1, "min-max", 28), (64, "min-max", 0), (64, "ssz", 28)]
)
def test_quantizing_is_shared_if_sending_codes_is_quicker(threads, method, count, monkeypatch):
    dealt = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    monkeypatch.setattr(
        "labkit.extras.models.quantize.shared",
        lambda work, jobs, costs: (dealt.extend(jobs), ranks.shared(work, jobs, costs))[1],
    )
    whole_models.survey_of_one_window(None, method=method)
    assert len(dealt) == count  # two passes over two blocks of seven layers


def test_models_that_differ_only_in_their_axes_have_other_fingerprints():
    models = [tiny_model().requires_grad_(False) for _ in range(3)]
    models[2].model.embed_tokens.weight.neg_()
    first, same, turned = (open_model(each, byte_tokenizer()).fingerprint() for each in models)
    assert first == same != turned


def test_a_programs_own_group_is_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch.distributed, "broadcast_object_list", None)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        assert whole_models.survey_of_one_window(tmp_path)["kl"] > 0
    finally:
        torch.distributed.destroy_process_group()


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(whole_models.JUDGED["text"])
    Path("seen.txt").write_text(whole_models.SEEN["calibration"])
    Path("out").mkdir()
    return saved(tiny_model(), tmp_path / "model")


SMALL = "--text", "text.txt", "--window", "32"


@long
@pytest.mark.parametrize("command", ["survey", "tune", "evaluate"])
def test_rank_0_alone_prints_and_writes(model, command, capsys):
    exports = [export_of(tiny_model(), Path(f"top{top}"), top) for top in (127, 63)]
    words = {
        "survey": [model, "--calibration", "seen.txt", "--out", "out/figure.svg"],
        "tune": [model, "--calibration", "seen.txt", "--max-kl", "1", "--out", "out/plan.yaml"],
        "evaluate": [*exports, "--against", model, "--out", "out/figure.html"],
    }[command]
    words = [command, *map(str, words), *SMALL, "--json"]
    done = subprocess.run(**torchrun(2, "-m", "labkit", *words), timeout=600)
    assert done.returncode == 0, done.stderr
    written = sorted(os.listdir("out"))
    for name in written:
        Path("out", name).unlink()
    capsys.readouterr()
    assert main(words) == 0
    whole_models.assert_alike(json.loads(done.stdout), json.loads(capsys.readouterr().out))
    assert written and written == sorted(os.listdir("out"))


@long
def test_two_ranks_tune_one_rotation_by_the_real_exporter(model, real_exporter):  # noqa: F811
    source = write_model(DENSE, Path("qwen3").resolve())
    words = "tune", source, "--calibration", "seen.txt", "--max-kl", 0.02, "--out", "out/plan.yaml"
    done = subprocess.run(**torchrun(2, "-m", "labkit", *words, *SMALL, "--json"), timeout=900)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert any(note.startswith("Rotation was tried") for note in found["notes"])
    texts = {"text": Path("text.txt"), "calibration": Path("seen.txt")}
    alone = labkit.tune(source, max_kl=0.02, window=32, **texts)
    kls = [point["kl"] for point in found["points"]]
    assert kls == pytest.approx([point.kl for point in alone.points], rel=1e-6)


@long
def test_two_ranks_run_on_two_virtual_npus(model):
    words = "survey", model, "--calibration", "seen.txt", *SMALL, "--device", "npu", "--json"
    emulated = "-m", "labkit", "emulate", "--devices", 2, "-m", "labkit"
    done = subprocess.run(**torchrun(2, *emulated, *words), timeout=600)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    with sdpa_kernel(SDPBackend.MATH):
        alone = labkit.survey(model, Path("text.txt"), calibration=Path("seen.txt"), window=32)
    assert found["kl"] == pytest.approx(alone.kl, rel=1e-6)
    assert found["origin"].startswith("modelled on a virtual")


# Runs the command, with a change to one rank.
CHANGED = """
import datetime, os, sys
from labkit.cli import main
from labkit.extras.models import measure, ranks
ranks._WORK_PATIENCE = datetime.timedelta(seconds=20)
if os.environ["RANK"] == "{rank}":
    {change}
sys.exit(main(sys.argv[1:]))
"""
SURVEY = "survey", "model", "--calibration", "seen.txt", *SMALL, "--out", "out/figure.svg"


def survey_with(rank, change, words=SURVEY):
    Path("changed.py").write_text(CHANGED.format(rank=rank, change=change))
    done = subprocess.run(**torchrun(2, "changed.py", *words), timeout=300)
    assert done.returncode != 0 and not done.stdout and not os.listdir("out")
    return done.stderr


@long
@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("moment", ["measure._quantized_step", "measure.Score.add"])
def test_a_rank_that_dies_ends_the_job_with_a_message_and_no_output(model, rank, moment):
    said = survey_with(rank, f"{moment} = lambda *_: os.kill(os.getpid(), 9)")
    assert f"labkit: Rank {1 - rank} of 2 stopped, since" in said
    assert "Nothing was written" in said and "SIGKILL" in said


@long
def test_a_rank_that_falls_silent_is_not_waited_for(model):
    said = survey_with(1, "measure._quantized_step = lambda *_: __import__('time').sleep(600)")
    assert "labkit: Rank 0 of 2 stopped, since it has no contact" in said and "Timed out" in said


@long
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("sys.argv += ['--text', 'seen.txt']", "Ranks 0 and 1 differ in their tokens"),
        ("sys.argv += ['--recipe', 'w8a16']", "Ranks 0 and 1 differ in their options"),
        ("sys.argv[2] = 'other'", "Ranks 0 and 1 differ in their model"),
        ("sys.argv[2] = './absent'", "Rank 1 of 2: There is no folder ./absent"),
    ],
)
def test_ranks_with_other_inputs_are_refused(model, change, cause):
    other = tiny_model().requires_grad_(False)
    other.model.norm.weight[0] = 2
    saved(other, Path("other"))
    assert cause in survey_with(1, change)


@long
def test_ranks_with_other_targets_are_refused(model):
    words = "tune", "model", "--calibration", "seen.txt", *SMALL, "--max-kl", "1"
    said = survey_with(1, "sys.argv += ['--max-kl', '1e-4']", [*words, "--out", "out/plan.yaml"])
    assert "Ranks 0 and 1 differ in their options" in said
