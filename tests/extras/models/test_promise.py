"""A plan that is tuned with every default holds on text of kinds that it has not seen."""

import argparse
import inspect
import json
import random

import pytest
import torch
from huggingface_hub import snapshot_download

import labkit
from labkit.ascend.backends import backend
from labkit.extras.models import tune
from labkit.extras.models.calibration import calibrated
from labkit.extras.models.loading import open_model
from labkit.extras.models.measure import PlanTrial, measure
from labkit.extras.models.quantize import Setup, Target
from labkit.extras.models.texts import windows
from labkit.extras.models.transformed import transformed
from labkit.files.samples import MODEL
from tests.support.needs import reference

pytestmark = pytest.mark.long
TARGET = 0.02
LANGUAGES = [
    "Der Zug nach Norden hatte schon vierzig Minuten Verspätung, als es zu schneien begann. Auf "
    "dem Bahnsteig erklärte eine ältere Frau ihrem Enkel geduldig, warum die Weichen im Winter "
    "geheizt werden müssen und weshalb trotzdem jedes Jahr einige von ihnen einfrieren.",
    "Старый часовщик открывал мастерскую ровно в восемь. Он раскладывал инструменты на зелёном "
    "сукне, включал лампу и долго слушал, как идут принесённые накануне часы.",
    "駅前の小さな本屋は、来月で店を閉めることになった。店主は毎朝七時にシャッターを開け、"
    "通学する子どもたちに声をかけてきた。最後の日には、残った本を近くの学校に贈るそうだ。",
]


def unseen_kinds():
    draw = random.Random(0)
    rows = [
        {"id": draw.randrange(10**5), "key": f"{draw.getrandbits(32):08x}", "load": draw.random()}
        for _ in range(40)
    ]
    return {
        "Python source": [inspect.getsource(argparse.HelpFormatter)],
        "German, Russian and Japanese": LANGUAGES,
        "JSON": [json.dumps(rows, indent=2)],
        "a table": ["\n".join("{id}\t{key}\t{load:.3f}".format(**row) for row in rows)],
    }


@pytest.fixture(scope="module")
def tuned():
    try:
        snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    except OSError:
        pytest.skip(f"needs {MODEL}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tune, "_curve", lambda *_: [])  # those plans are slow, and never chosen
        found = labkit.tune(MODEL, max_kl=TARGET)
    print(found, [(point.shares, point.kl) for point in found.points], sep="\n")
    return found


def kl_on(plan, kinds, tokens):
    """What a survey of the plan measures on each kind, without the survey's ranking and curve."""
    original, judged, trials = open_model(MODEL), [], {}
    model = transformed(original, plan.pre_steps, ()).model if plan.pre_steps else original
    setup = Setup(plan.configs_for(model))
    for kind, texts in kinds.items():
        own = windows(model, texts, tokens, 512, kind)
        trials[kind] = PlanTrial(setup, range(len(judged), len(judged) + len(own)))
        judged += own
    seen = windows(model, plan.calibration, 4096, 4096, "calibration")
    with calibrated(model, seen, False) as found:
        target = Target(backend("A2"), torch.bfloat16)
        measure(found, target, judged, list(trials.values()), original)
    measured = {kind: trial.score.kl for kind, trial in trials.items()}
    print(measured)
    return measured


def test_the_plan_meets_its_target_with_no_weight_in_float(tuned):
    assert tuned.met and tuned.float_share == 0 and tuned.tokens > 3000


def test_the_plan_meets_its_target_on_wikitext(request):
    kinds = {"WikiText": [reference("wikitext-2/test.txt").read_text(encoding="utf-8")]}
    assert kl_on(request.getfixturevalue("tuned").plan, kinds, 4096)["WikiText"] <= TARGET


def test_the_plan_stays_under_twice_its_target_on_other_kinds_of_text(tuned):
    assert max(kl_on(tuned.plan, unseen_kinds(), 512).values()) < 2 * TARGET
