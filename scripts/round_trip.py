"""Tune a model, export the plan with msModelSlim, then audit and evaluate the export.

    .venv/bin/python scripts/round_trip.py SLIM/bin/python [--model NAME --max-kl K ...]

SLIM is a venv that holds msModelSlim; .ci/run makes one. Without --model, tiny random models are
built. The exit code is 1 unless every export is sound and has the KL that was predicted.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from huggingface_hub import snapshot_download
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from labkit.extras.checkpoints.architecture import architecture_of
from labkit.extras.models.plan import read_plan
from labkit.extras.models.tune_result import as_tuned

TOLERANCE = 0.25
LABKIT = (sys.executable, "-m", "labkit")
EXPORTER = Path(__file__).absolute().with_name("run_msmodelslim.py")

DENSE = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "torch_dtype": "bfloat16",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 256,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "initializer_range": 0.08,
}
MOE = DENSE | {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "norm_topk_prob": True,
}
TINY = ((DENSE, 0.0016), (MOE, 0.05))  # each with a target that takes a mix of schemes


def build_tiny(settings: dict[str, Any], folder: Path) -> Path:
    """A random model that reads bytes. A few channels are large, so that smoothing pays."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings))
    with torch.no_grad():
        for block in model.model.layers:
            attention = block.self_attn
            block.input_layernorm.weight[::16] *= 32
            for layer in (attention.q_proj, attention.k_proj, attention.v_proj):
                layer.weight[:, ::16] /= 32
        model.lm_head.weight *= 3
    model.save_pretrained(folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: n for n, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    # transformers 5 would write names that msModelSlim's older release does not know.
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": alphabet[-1]}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def with_pad_token(name: str, copy: Path) -> Path:
    """The model's folder, or a copy whose tokenizer has the pad_token that msModelSlim needs."""
    wanted = ["*.json", "*.safetensors", "*.txt", "*.model"]
    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=wanted))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if tokenizer.pad_token:
        return folder
    file = shutil.copytree(folder, copy) / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_bytes()) | {"pad_token": tokenizer.eos_token}))
    return copy


def run(*command: object, folder: Path | None = None) -> str:
    """What a command prints. If it fails, that is shown and the script stops."""
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, cwd=folder)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\n{' '.join(words)} exited with {done.returncode}.")
    return done.stdout


def flags(**values: object) -> list[str]:
    given = {key.replace("_", "-"): value for key, value in values.items() if value is not None}
    return [f"--{key}={value}" for key, value in given.items()]


def round_trip(model: Path, max_kl: float, work: Path, given: argparse.Namespace) -> None:
    """tune fails if it misses its target, audit with a fault, and evaluate with a suspect."""
    file, export = work / "plan.yaml", work / "export"
    text = flags(text=given.text, tokens=given.tokens)
    options = flags(max_kl=max_kl, calibration=given.calibration, out=file)
    tuned = json.loads(run(*LABKIT, "tune", model, *options, *text, "--json"))
    if not given.model:  # the fastest plan mixes schemes, so it tests more of the YAML
        fastest = tuned["points"][0]
        as_tuned(tuned).plan_at(0).save(file)
        tuned |= {"kl": fastest["kl"], "float_share": fastest["shares"]["float"]}
        tuned["perplexity"]["quantized"] = fastest["perplexity"]
    plan = read_plan(file)
    schemes = [step.config.label for step in plan.steps]
    print(f"{plan.model_type}: smoothing {plan.smooth}; {'; '.join(schemes)}")
    print(f"  tune:     {figures(tuned)}, {tuned['float_share']:.1%} in float", flush=True)
    if not given.model and len(schemes) < 2:
        sys.exit("The tiny model's plan must mix schemes. Change its target in TINY.")

    run(
        *(
            Path(given.python).absolute(),
            EXPORTER,
            "quant",
            "--device",
            "cpu",
            "--config_path",
            file,
        ),
        *("--model_type", architecture_of(plan.model_type).adapter.name),
        *("--model_path", model.absolute(), "--save_path", export),
        folder=work,
    )
    run(*LABKIT, "audit", export)
    print("  audit:    clean", flush=True)

    found = json.loads(run(*LABKIT, "evaluate", export, "--against", model, *text, "--json"))
    gap = found["kl"] / tuned["kl"] - 1
    print(f"  evaluate: {figures(found)}, {gap:+.1%} from the predicted KL", flush=True)
    if not abs(gap) <= TOLERANCE:
        sys.exit(f"The export's KL must be within {TOLERANCE:.0%} of the prediction.")


def figures(result: dict[str, Any]) -> str:
    before, after = result["perplexity"]["float"], result["perplexity"]["quantized"]
    return f"KL {result['kl']:.4g}, perplexity {before:.2f} to {after:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("python", help="the Python that has msModelSlim")
    parser.add_argument("--model", help="a name or a folder")
    parser.add_argument("--max-kl", type=float, default=0.02, help="the target for --model")
    parser.add_argument("--text")
    parser.add_argument("--calibration")
    parser.add_argument("--tokens", type=int)
    given = parser.parse_args()
    with TemporaryDirectory() as folder:
        work = Path(folder)
        if given.model:
            round_trip(with_pad_token(given.model, work / "model"), given.max_kl, work, given)
            return
        for settings, max_kl in TINY:
            own = work / settings["model_type"]
            round_trip(build_tiny(settings, own / "model"), max_kl, own, given)


if __name__ == "__main__":
    main()
