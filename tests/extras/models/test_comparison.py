"""Comparing exports: the figures against transformers' own forward pass, and the verdicts."""

import copy
import json
import math
import shutil
import stat
from collections import Counter

import pytest
import torch
from IPython.core.formatters import DisplayFormatter
from IPython.lib.pretty import pretty
from tokenizers.normalizers import Lowercase
from torch.nn.functional import kl_div, nll_loss

import labkit
from labkit.cli import main
from labkit.extras.models.evaluation import evaluate as evaluating
from labkit.extras.models.evaluation.comparison import as_evaluated, compare
from labkit.extras.models.evaluation.result import Suspect, WindowMeans
from labkit.extras.models.loading import open_model
from labkit.extras.models.model import Model
from tests.extras.models.test_evaluate import layers_of, llama
from tests.support.exports import ascend, export_of
from tests.support.models import byte_tokenizer, saved

TEXT = "secret words: the quick brown fox jumps over the lazy dog, and runs off into the woods. "
WINDOW = 12


def rounded(model, top):
    """The model whose weights have codes up to `top`."""
    model = copy.deepcopy(model)
    for name, weight in model.named_parameters():
        if name.endswith("_proj.weight"):
            scale = weight.abs().amax(1, keepdim=True) / top
            weight.copy_((weight / scale).round() * scale)
    return model


def in_float(model, folder):
    """An export that computes what `model` does, so that transformers can check its figures."""
    tensors = model.state_dict().items()
    layers = {key.removesuffix(".weight"): ("FLOAT", {"weight": each}) for key, each in tensors}
    return ascend(folder, layers, model.config.to_dict() | {"dtype": "bfloat16"})


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("run") / "private"
    saved(llama(), home / "float")
    for name, top in {"fine": 127, "coarse": 24}.items():
        in_float(rounded(llama(), top), home / name)
    (home / "text.txt").write_text(TEXT)
    (home / "text.txt").chmod(0o600)
    return home


@pytest.fixture(scope="module")
def found(home):
    options = {"text": home / "text.txt", "window": WINDOW, "prompt": "secret"}
    return labkit.evaluate([home / "coarse", home / "fine"], home / "float", **options)


@pytest.fixture(scope="module")
def oracle():
    """Each window's tokens, and its log-probabilities by the float and the coarse model."""
    windows = byte_tokenizer()(TEXT, return_tensors="pt").input_ids.split(WINDOW, 1)
    models = llama(), rounded(llama(), 24)
    return [(ids[0], *(m(ids).logits[0, :-1].log_softmax(-1) for m in models)) for ids in windows]


def kls_of(exact, coarse):
    return kl_div(coarse, exact, reduction="none", log_target=True).sum(-1)


def test_the_table_has_transformers_kl_top1_and_perplexity(found, oracle):
    exact, coarse = (torch.cat([each[at] for each in oracle]) for at in (1, 2))
    targets = torch.cat([ids[1:] for ids, *_ in oracle])
    row = found.table.loc["coarse"]
    assert row.kl == pytest.approx(kls_of(exact, coarse).mean().item(), rel=1e-3)
    assert row.top1 == pytest.approx((exact.argmax(-1) == coarse.argmax(-1)).sum().item() / 80)
    assert row.perplexity == pytest.approx(nll_loss(coarse, targets).exp().item(), rel=1e-5)
    assert row.top1 < 1 and row.kl_low < row.kl < row.kl_high
    by_window = [float(kls_of(*each[1:]).mean()) for each in oracle]
    assert found["coarse"].windows.kl == pytest.approx(by_window, rel=1e-3)
    assert found["coarse"].windows.predictions == [11] * 7 + [3]


def test_the_finer_export_is_best_and_the_difference_is_weighted_by_tokens(found):
    pair = found.pairs.set_index("measure").loc["kl"]
    assert pair.difference == pytest.approx(found["fine"].kl - found["coarse"].kl)
    assert pair.low < pair.difference < pair.high < 0 and pair.told_apart
    assert found.best == "fine" and found.verdict.startswith("fine is nearest")
    assert "Speed was not measured" in repr(found) and "fine less coarse" in found._repr_html_()


def test_the_worst_passage_is_around_transformers_largest_kl(found, oracle):
    kls, decode = [kls_of(*each[1:]) for each in oracle], byte_tokenizer().decode
    passage, *others = found["coarse"].passages
    assert passage.kl == pytest.approx(torch.cat(kls).max().item(), rel=1e-3)
    assert [each.kl for each in others] == sorted((each.kl for each in others), reverse=True)
    ids, exact, coarse = oracle[passage.window]
    assert passage.context == decode(ids[: passage.start])
    for row, each in enumerate(passage.predictions, passage.start - 1):
        choices = [int(exact[row].argmax()), int(coarse[row].argmax())]
        wanted = [decode(n).replace("\ufffd", f"<{n}>") for n in (int(ids[row + 1]), *choices)]
        assert [each.token, each.float_choice, each.choice] == wanted
        chances = float(exact[row].max().exp()), float(coarse[row].max().exp())
        assert (each.float_chance, each.chance) == pytest.approx(chances, rel=1e-4)
        assert each.kl == pytest.approx(kls[passage.window][row].item(), rel=1e-2)
    assert repr(passage.context) in repr(found)


def test_the_float_model_runs_once_and_an_export_scores_as_it_does_alone(home, monkeypatch):
    steps, step = Counter(), Model.step

    def counted(model, stage, flow):
        steps[model.name] += 1
        return step(model, stage, flow)

    monkeypatch.setattr(Model, "step", counted)
    options = {"against": home / "float", "text": TEXT, "window": 44}
    alone = labkit.evaluate(home / "fine", **options)
    once = steps.pop(str(home / "float"))
    both = labkit.evaluate({"a": home / "coarse", "b": home / "fine"}, **options)
    assert steps[str(home / "float")] == once >= 2 * 2  # blocks and windows
    assert both["b"] == alone.model_copy(update={"checkpoint": "b"})


def test_a_saved_comparison_reopens_whole_and_names_no_folder(found, home):
    (file,) = found.save(home.parent / "results" / "all.json")
    assert labkit.open_result(file) == found and "private" not in file.read_text()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    (file,) = found["fine"].save(home.parent / "one.json")
    assert labkit.open_result(file) == found["fine"]


def test_without_inputs_a_file_holds_no_text_and_finds_the_tokens_by_their_hash(found, home):
    (file,) = found.save(home.parent / "bare.json", inputs=False)
    assert "secret" not in file.read_text() and "float_choice" not in file.read_text()
    bare = as_evaluated(file)
    assert bare.verdict == found.verdict and "It continues" not in repr(bare)
    sources, model = bare["fine"].sources, open_model(home / "float")
    assert (sources.judged, sources.export) == ([], str(home / "fine"))
    assert [ids[0].tolist() for ids in sources.windows(model)] == found["fine"].sources.judged
    with pytest.raises(labkit.LabError, match="only a hash"):
        sources.windows(model, "another text")


def test_a_folder_whose_config_is_a_link_is_found_again(found, home, tmp_path):
    linked = tmp_path / "snapshot"
    linked.mkdir()
    (linked / "config.json").symlink_to(home / "float" / "config.json")
    sources = found["fine"].sources.model_copy(update={"against": str(linked)})
    assert sources.shared(tmp_path, True).found_from(tmp_path) == sources


def test_the_command_labels_namesakes_and_prints_the_text_only_when_asked(home, tmp_path, capsys):
    twin = shutil.copytree(home / "fine", tmp_path / "private" / "fine")
    command = ["evaluate", home / "fine", twin, "--against", home / "float", "--json"]
    command = [*map(str, command), "--text", str(home / "text.txt"), "--window", "44"]
    assert main(command) == 0
    printed = capsys.readouterr().out
    document = json.loads(printed)
    assert [each["checkpoint"] for each in document["exports"]] == ["fine (1)", "fine (2)"]
    assert "same on every window" in document["verdict"] and document["best"] is None
    first = document["exports"][0]
    assert first["kl_interval"][0] < first["kl"] < first["kl_interval"][1] and first["top1"] > 0.9
    assert "private" not in printed and first["passages"] == first["sources"]["judged"] == []
    assert main([*command, "--inputs"]) == 0
    first = json.loads(capsys.readouterr().out)["exports"][0]
    assert first["passages"] and byte_tokenizer().decode(first["sources"]["judged"][0]) == TEXT[:44]


def test_the_released_keys_hold_the_prompt_and_what_follows(found):
    document = found["fine"].to_dict()
    assert (document["prompt"], document["generated"]) == ("secret", found["fine"].generated)


def test_an_overflow_is_ruled_out_and_survives_a_file(home, tmp_path):
    broken = llama()
    broken.model.norm.weight.fill_(math.nan)
    folders = [in_float(broken, tmp_path / "broken"), home / "coarse"]
    found = labkit.evaluate(folders, home / "float", text=TEXT, window=44)
    bad = found["broken"]
    assert (bad.kl, bad.kl_interval, bad.top1) == (math.inf, None, 0)
    assert found.best == "coarse" and "Ruled out as suspect: broken." in found.verdict
    assert repr(as_evaluated(*found.save(tmp_path / "found.json"))) == repr(found)


def test_mixed_caches_and_dtypes_share_their_windows_and_say_so(tmp_path):
    tokenizer, config = byte_tokenizer(), llama().config.to_dict() | {"dtype": "float16"}
    cached = ascend(tmp_path / "c8", layers_of(llama(), tokenizer), config, {"kv_cache_type": "C8"})
    folders = [export_of(llama(), tmp_path / "plain"), cached]
    found = labkit.evaluate(folders, text=["the quick", "brown fox"], tokenizer=tokenizer)
    assert [each.windows.predictions for each in found.exports] == [[17], [17]]
    assert "Another export has an int8 KV cache" in found["plain"].notes[0]
    assert "plain on A2 in bfloat16 and c8 on A2 in float16" in " ".join(found.notes)
    assert found.table.kl.isna().all() and not found["plain"].passages


def test_what_cannot_be_compared_is_refused_before_any_run(home, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(evaluating, "run_exports", None)
    (tmp_path / "link").symlink_to(home / "fine")
    other = shutil.copytree(home / "fine", tmp_path / "other")
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.normalizer = Lowercase()
    tokenizer.save_pretrained(other)
    own = shutil.copytree(home / "fine", tmp_path / "own")
    byte_tokenizer().save_pretrained(own)
    for folders, words in [
        ([], "Give 1 to 6"),
        ([home / "fine"] * 7, "Got 7 exports"),
        ([home / "fine", tmp_path / "link"], "given 2 times"),
        ([home / "fine", tmp_path / "absent"], "no file or folder"),
        ([home / "fine", export_of(llama(hidden=64), tmp_path / "wide")], "different models"),
        ([own, other], "different tokens"),
    ]:
        with pytest.raises(labkit.LabError, match=words):
            labkit.evaluate(folders, home / "float", text="Some Words")
    assert main(["evaluate", str(own), "--out", str(tmp_path / "figure.doc")]) == 2
    assert "figure.doc" in capsys.readouterr().err


@pytest.fixture
def made(found):
    """Makes an evaluation of windows of 100 predictions with these KLs."""

    def made(label, kls, **fields):
        count = len(kls)
        means = WindowMeans(predictions=[100] * count, loss=[1] * count, kl=kls, top1=[1] * count)
        usual = {"checkpoint": label, "kl": sum(kls) / count, "tokens": 101 * count}
        return found["fine"].model_copy(update=usual | {"windows": means} | fields)

    return made


LOW = [0.010, 0.031, 0.012, 0.022, 0.015, 0.011]
HIGH = [0.0111, 0.0319, 0.0130, 0.0232, 0.0158, 0.0120]  # each about 0.001 more
NEAR = [0.012, 0.030, 0.014, 0.021, 0.016, 0.011]


def test_pairing_tells_apart_exports_whose_own_intervals_overlap(made):
    low = made("low", LOW, size_bytes=100, weight_only_share=0.5)
    found = compare([made("high", HIGH, size_bytes=60), low])
    assert found.verdict.endswith("low is 50% weight-only, and high 0%.")
    assert found.best == "low" and "high is 40% smaller than low." in found.verdict


def test_a_close_pair_asks_for_more_text_and_one_window_for_more_windows(made):
    found = compare([made("low", LOW), made("near", NEAR), made("far", [0.09] * 6)])
    needed = found.deciding[0].tokens_needed
    assert found.best is None and "too short to tell low from near" in found.verdict
    # The gaps' mean is 0.0005 and their deviation 0.00138: (2.46 + 0.84) ** 2 * 7.6 = 83 windows.
    assert needed == pytest.approx(83 * 101, rel=0.12) and f"about {needed:,}" in found.verdict
    assert "far" not in found.verdict
    single = compare([made("low", [0.001]), made("high", [0.09])])
    assert single.best is None and "one window gives no interval" in single.verdict


def test_a_tie_among_the_others_is_named_and_leaves_the_best_standing(made):
    best = made("best", [kl - 0.009 for kl in HIGH])
    found = compare([made("low", LOW), made("near", NEAR), best])
    assert found.best == "best" and "too short to tell low from near" in found.verdict


def test_more_pairs_widen_each_interval(made):
    two = [made("low", LOW[:2]), made("high", HIGH[:2])]
    groups = two, [*two, made("near", NEAR[:2])]
    spans = [compare(group).deciding[0].interval for group in groups]
    # Student's t with one degree of freedom, at 5% and at a third of that, times 0.0001.
    assert [high - 0.001 for _, high in spans] == pytest.approx([0.0012706, 0.0038188], rel=1e-3)


@pytest.mark.parametrize(
    ("fields", "best", "words"),
    [
        ({"suspects": [Suspect(name="a", message="b")]}, "high", "Ruled out as suspect: low."),
        ({"audit_errors": ["a: b"]}, "high", "high is the only export that is not suspect"),
        ({"partly_float": True}, None, "low is not recommended, since some"),
        ({"mismatch": "it is of another model"}, None, "since it is of another model"),
    ],
)
def test_the_lowest_kl_is_not_recommended_if_it_cannot_be_trusted(made, fields, best, words):
    found = compare([made("low", LOW, **fields), made("high", HIGH)])
    assert found.best == best and words in found.verdict


def test_without_the_float_model_perplexities_are_compared_but_none_is_recommended(made):
    def scored(label, losses):
        means = WindowMeans(predictions=[100] * 6, loss=losses)
        return made(label, losses, kl=None, windows=means, perplexity={"quantized": 1.02})

    found = compare([scored("high", HIGH), scored("low", LOW)])
    assert found.verdict.startswith("low has the lowest perplexity, 1.02, and this text tells it")
    assert found.best is None and "None is recommended without the float model" in found.verdict


def test_if_all_are_suspect_none_is_recommended(made):
    found = compare([made("a", [0.5, 0.6]), made("b", [0.2, 0.3])])
    assert found.best is None and found.verdict.startswith("No export can be recommended")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda found: found["differences"].clear(), "differences are not"),
        (lambda found: found["exports"][0].update(checkpoint="fine"), "one label"),
        (lambda found: found["exports"][0]["windows"]["kl"].pop(), "differ in length"),
        (lambda found: found["exports"][0]["perplexity"].clear(), "lacks perplexity"),
        (lambda found: found.update(format_version=2), "Upgrade labkit"),
    ],
)
def test_a_damaged_file_is_refused_by_its_fault(found, damage, words):
    document = found.to_dict()
    damage(document)
    with pytest.raises(labkit.LabError, match=words):
        as_evaluated(document)


def test_copies_of_one_window_tell_no_pair_apart(made):
    found = compare([made("low", [0.010] * 3), made("high", [0.011] * 3)])
    assert found.best is None and "one window gives no interval, nor do copies" in found.verdict


def test_a_list_of_one_export_has_that_exports_verdict(found):
    assert compare([found["fine"]]).verdict == found["fine"].verdict


def test_a_cells_output_holds_passages_of_the_bundled_text_alone(found, home):
    def saved_with_a_notebook(result):
        return str(DisplayFormatter().format(result))

    for result in (found, found["fine"]):
        assert "In window" in repr(result) and "In window" not in saved_with_a_notebook(result)
        assert saved_with_a_notebook(result).count("explore()") == 2  # as text, and as HTML
    bundled = labkit.evaluate(home / "fine", home / "float", tokens=24, window=WINDOW)
    assert "In window" in bundled._repr_html_() and "In window" in pretty(bundled)


def test_an_empty_label_is_refused(home):
    with pytest.raises(labkit.LabError, match="label"):
        labkit.evaluate({"": home / "fine", "b": home / "coarse"}, home / "float", text=TEXT)
