"""Set tuned plans against msModelSlim's default recipe, each as exported, and print the table.

    .venv/bin/python scripts/vendor_comparison.py MODEL WIKITEXT WORK

WIKITEXT is a folder with WikiText-2's valid.txt and test.txt. WORK keeps each plan and export, so
that a stopped run goes on where it was; empty it to start again. The plans are those of
`labkit tune --max-kl K --weight-only SHARE`, whose estimates are made once for all of them.
Each export is judged by `labkit evaluate`, and by a decoder here that uses none of labkit's code.
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import labkit
from labkit.extras.models.tune import estimated, tuned

GOALS = ((0.02, 0.0), (0.02, 0.1), (0.007, 0.1))  # --max-kl and --weight-only
RECIPE = "default-w8a8"
TEXTS, CHARACTERS = 4, 2000  # of calibration, from the start of valid.txt
TOKENS, WINDOW = 1024, 512  # judged, from the start of test.txt
HEADER = """\
| Plan | Rotated | Weight-only | 4-bit | Float | Size | KL: `tune` | `evaluate` | The decoder |
|---|---|---|---|---|---|---|---|---|"""


def make_plans(model: str, text: Path, calibration: list[str], work: Path) -> list[Path]:
    """Make each tuning that is not there yet, and return all of their files."""
    files = {goal: work / "max-kl-{:g}-weight-only-{:g}.json".format(*goal) for goal in GOALS}
    if missing := [goal for goal, file in files.items() if not file.exists()]:
        with estimated(model, text, calibration=calibration, tokens=TOKENS, window=WINDOW) as found:
            for goal in missing:
                tuning = tuned(found, *goal, curve=False)
                files[goal].write_text(json.dumps(tuning.to_dict(work, inputs=True)))
    return list(files.values())


def per_token_int8(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Round each token of a layer's input to 255 levels."""
    scale = inputs[0].abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return (inputs[0] / scale).round() * scale


def decoded(export: Path) -> nn.Module:
    """Build transformers' own model in float32 from an export's codes and scales."""
    tags = json.loads((export / "quant_model_description.json").read_text())
    stored = {k: v for file in export.glob("*.safetensors") for k, v in load_file(file).items()}
    config = AutoConfig.from_pretrained(export)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name, parameter in model.named_parameters():
        weight, tag = stored.pop(name), tags[name]
        if tag not in ("FLOAT", "W8A16", "W8A8_DYNAMIC", "W4A8_DYNAMIC"):
            raise ValueError(f"{name} is {tag}, which this decoder does not read.")
        if tag == "W4A8_DYNAMIC":  # two rows to a byte, the first in its low half
            weight = torch.stack([weight << 4 >> 4, weight >> 4], 1).flatten(0, 1)
        if tag != "FLOAT":
            weight = weight * stored.pop(f"{name}_scale").float().reshape(-1, 1)
        if tag.endswith("_DYNAMIC"):
            layer = model.get_submodule(name.removesuffix(".weight"))
            layer.register_forward_pre_hook(per_token_int8)
        parameter.copy_(weight)
    # scale_bias only undoes an offset of the chip's own W4A8 kernel.
    if unread := [k for k, v in stored.items() if v.any() and not k.endswith(".scale_bias")]:
        raise ValueError(f"The decoder has no place for {unread[0]}, and it is not zero.")
    return model


def predictions(model: nn.Module, ids: Tensor) -> Tensor:
    """Return the log probabilities [windows, T - 1, vocabulary] of each next token."""
    return model(ids, use_cache=False).logits[:, :-1].log_softmax(-1)


def shares(export: Path, layers: dict[str, int]) -> list[str]:
    """Return the weight-only, 4-bit and float shares of these layers' weights, as exported."""
    tags = json.loads((export / "quant_model_description.json").read_text())
    counts = (
        sum(count for name, count in layers.items() if tags[name] == tag)
        for tag in ("W8A16", "W4A8_DYNAMIC", "FLOAT")
    )
    return [f"{count / sum(layers.values()):.1%}" for count in counts]


@torch.no_grad()
def print_table(name: str, text: Path, exports: dict[str, Path]) -> None:
    """Judge each export in both ways, against the original model."""
    original = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    start = text.read_text(encoding="utf-8")[: 32 * TOKENS]
    ids = torch.tensor(AutoTokenizer.from_pretrained(name)(start).input_ids[:TOKENS])
    exact = predictions(original, ids.reshape(-1, WINDOW))
    layers = {k: p.numel() for k, p in original.named_parameters() if k.endswith("_proj.weight")}
    print(HEADER)
    for label, export in exports.items():
        found = labkit.evaluate(export, name, text=text, tokens=TOKENS, window=WINDOW)
        if found.faulty:
            raise SystemExit(f"{export} is faulty: {found}")
        ours = predictions(decoded(export), ids.reshape(-1, WINDOW))
        kl = (exact.exp() * (exact - ours)).sum(-1).mean()
        rotated, predicted = "No", ""
        if label != RECIPE:
            tuning = json.loads(export.with_name(f"{export.name}.json").read_text())
            rotated = "Yes" if tuning["points"][tuning["chosen"]]["plan"]["pre_steps"] else "No"
            predicted = f"{tuning['kl']:.4f}"
        cells = [f"`{label}`", rotated, *shares(export, layers), f"{found.size_bytes / 1e6:.0f} MB"]
        print("|", " | ".join([*cells, predicted, f"{found.kl:.4f}", f"{kl:.4f}"]), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a dense Llama-like model's name or folder")
    parser.add_argument("wikitext", type=Path)
    parser.add_argument("work", type=Path)
    given = parser.parse_args()
    model, work, text = given.model, given.work, given.wikitext / "test.txt"
    valid = (given.wikitext / "valid.txt").read_text(encoding="utf-8")
    calibration = [valid[n * CHARACTERS : (n + 1) * CHARACTERS] for n in range(TEXTS)]
    work.mkdir(parents=True, exist_ok=True)

    exports = {RECIPE: work / RECIPE}
    for goal, file in zip(GOALS, make_plans(model, text, calibration, work), strict=True):
        folder = exports["--max-kl {:g} --weight-only {:g}".format(*goal)] = file.with_suffix("")
        if not folder.exists():
            labkit.export(model, file, folder)
    if not exports[RECIPE].exists():
        labkit.export(model, RECIPE, exports[RECIPE], calibration=calibration)
    print_table(model, text, exports)


if __name__ == "__main__":
    main()
