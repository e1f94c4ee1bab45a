"""The commands that run a whole model. Each checks where it will write before the long work."""

import signal
from argparse import Namespace
from pathlib import Path
from typing import Any

from labkit.command import CHIP_HELP, FIGURE_HELP, INPUTS_HELP, Reply, add_command
from labkit.errors import LabError

_READING = ("tokens", "window", "chip", "device", "trust_remote_code")
_CALIBRATING = ("calibration", "calibration_tokens", "kv_cache")
_RECIPE = ("plan", "recipe", "method", "asymmetric", "group_size", "dtype")


def add_commands(subparsers: Any) -> None:
    """Declare the commands and their arguments."""
    add = add_command(subparsers, survey, late=_transforms)
    _float_model(add)
    add("--plan", metavar="YAML|NAME", help="a file or a shipped recipe, in place of these options")
    add("--recipe", help="default: w8a8-dynamic")
    add("--method", help="min-max (the default), ssz, gptq or gptq-ordered")
    add("--asymmetric", action="store_true", help="give static activations a zero point")
    add("--group-size", type=int, metavar="N", help="of w4a16's scales; default: 128")
    add("--dtype", help="float16 or bfloat16")
    add(
        "--exclude", action="append", default=[], metavar="N|PATTERN",
        help="print the N most harmful groups for msModelSlim, or leave these layers in float",
    )  # fmt: skip
    add("--out", type=Path, help=FIGURE_HELP)
    add("--inputs", action="store_true", help=INPUTS_HELP)

    add = add_command(subparsers, tune)
    _float_model(add)
    add("--max-kl", type=float, required=True, metavar="K", help="nats per token, such as 0.02")
    add(
        "--weight-only", type=float, metavar="SHARE",
        help="the most of the weights that may be multiplied in 16 bits, as by w8a16; default: 1",
    )  # fmt: skip
    add("--out", type=Path, required=True, help="the .yaml; its calibration data goes beside it")
    add("--inputs", action="store_true", help="print your calibration texts with --json too")

    add = add_command(subparsers, export)
    add("model", help="a Hugging Face name or a folder")
    add("--plan", required=True, metavar="FILE|NAME", help="a tuning, a YAML or a shipped recipe")
    add("--out", type=Path, required=True, metavar="FOLDER", help="a new or empty folder")
    add("--calibration", type=Path, metavar="FILE", help="texts or chats; default: the plan's")
    add("--adapter", metavar="NAME", help="msModelSlim's --model_type; default: the family's")
    add("--device", help="cpu, npu or npu:N; default: an NPU if there is one")
    _trusting(add)

    add = add_command(subparsers, tools)
    add("verb", nargs="?", choices=["install"], help="set the tool up")
    add("tool", nargs="?", choices=["msmodelslim"], default="msmodelslim")

    add = add_command(subparsers, evaluate)
    add("folder", type=Path, nargs="+", help="AscendV1, compressed-tensors or FP8; up to six")
    add("--against", metavar="MODEL", help="the float model that they were made from")
    _reading(add)
    add("--prompt", metavar="TEXT", help="what the generated sentence starts from")
    add("--dtype", help="what it will be served in; default: the config's")
    add("--out", type=Path, help=FIGURE_HELP)
    add("--inputs", action="store_true", help=INPUTS_HELP)


def _transforms(add: Any) -> None:
    from labkit.quant.transforms import TRANSFORMS

    for kind in TRANSFORMS:
        takes = {"type": float, "metavar": "AMOUNT"} if kind.between else {"action": "store_true"}
        text = kind.help if kind.exportable else f"{kind.help}; not exportable"
        add(f"--{kind.keyword.replace('_', '-')}", help=text.replace("%", "%%"), **takes)


def _float_model(add: Any) -> None:
    add("model", help="a Hugging Face name or a folder")
    _reading(add)
    add("--calibration", type=Path, metavar="FILE", help="texts or chats; default: a bundled text")
    add("--calibration-tokens", type=int, metavar="N", help="default: 2048")
    add("--kv-cache", action="store_true", help="hold the KV cache in int8")


def _trusting(add: Any) -> None:
    add("--trust-remote-code", action="store_true", help="let the model's own code run")


def _reading(add: Any) -> None:
    add("--text", type=Path, metavar="FILE", help="to judge on; default: a bundled text")
    add("--tokens", type=int, metavar="N", help="to judge, from the text's start; default: 4096")
    add(
        "--window", type=int, metavar="N",
        help="tokens in each pass; default: 512, or 2048 with an int8 KV cache",
    )  # fmt: skip
    add("--chip", help=f"{CHIP_HELP} or npu:N")
    add("--device", help="where float passes run: cpu (the default), cuda[:N] or npu[:N]")
    _trusting(add)


def survey(args: Namespace) -> Reply:
    """Quantize a causal model, and rank its fused groups by their part of the KL."""
    from labkit.explorer.exports import check_export
    from labkit.extras.models.ranks import joined, rank
    from labkit.extras.models.survey import survey
    from labkit.quant.transforms import TRANSFORMS
    from labkit.studies import write_figure

    counts = [int(word) for word in args.exclude if _is_count(word)]
    if counts and not 0 <= counts[-1] <= 128:
        raise LabError(f"--exclude is {counts[-1]}, but must lie in 0..128.")
    patterns = [word for word in args.exclude if not _is_count(word)]
    options = _given(args, *_READING, *_CALIBRATING, *_RECIPE)
    options |= _given(args, *(kind.keyword for kind in TRANSFORMS))
    with joined():
        if args.out and rank() == 0:
            check_export(args.out, ["yaml"])
        found = survey(args.model, args.text, exclude=patterns, **options)
    lines, document, settings = [repr(found)], found.to_dict(inputs=args.inputs), {}
    if counts:
        lines.append(found.exclude_yaml(counts[-1]).rstrip())
        document["exclude"], settings["exclude"] = found.export_exclude(counts[-1]), counts[-1]
    lines += write_figure("survey", args.out, args.inputs, survey=found, **settings)
    return Reply("\n".join(lines), document)


def tune(args: Namespace) -> Reply:
    """Find the smallest plan that meets a KL, and write it for msModelSlim."""
    from labkit.extras.models.plan_yaml import check_plan_path
    from labkit.extras.models.ranks import joined, rank
    from labkit.extras.models.texts import files_among
    from labkit.extras.models.tune import tune

    options = _given(args, "max_kl", "weight_only", *_READING, *_CALIBRATING)
    with joined():
        if rank() == 0:
            check_plan_path(args.out, files_among(args.text, args.calibration))
        found = tune(args.model, args.text, **options)
    plan, data = found.save(args.out)
    files = [str(args.out.with_name(file.name)) for file in (plan, data)]
    lines = [repr(found), *(f"Wrote {file}" for file in files)]
    document = found.model_copy(update={"calibration_file": str(data)}).to_dict(inputs=args.inputs)
    return Reply("\n".join(lines), document | {"files": files}, int(not found.met))


def export(args: Namespace) -> Reply:
    """Quantize a model with msModelSlim, check it against the plan, and audit it."""
    from labkit.extras.models.export import export

    for stop in (signal.SIGTERM, signal.SIGHUP):  # these tidy up too, as Ctrl-C does
        if signal.getsignal(stop) == signal.SIG_DFL:  # nohup ignores one
            signal.signal(stop, signal.default_int_handler)
    options = _given(args, "calibration", "adapter", "device", "trust_remote_code")
    found = export(args.model, args.plan, args.out, **options)
    return Reply(repr(found), found.to_dict(), int(found.faulty))


def tools(args: Namespace) -> Reply:
    """Say whether msModelSlim is set up, or set it up."""
    from labkit.extras.models.exporter.tools import tools

    found = tools(args.tool if args.verb else None)
    return Reply(repr(found), found.to_dict())


def evaluate(args: Namespace) -> Reply:
    """Run quantized checkpoints as served, name their damaged layers, and compare them."""
    from labkit.explorer.exports import check_export
    from labkit.extras.models.evaluation.comparison import Comparison
    from labkit.extras.models.evaluation.evaluate import evaluate
    from labkit.extras.models.ranks import joined, rank
    from labkit.studies import write_figure

    options = _given(args, "against", "text", "prompt", "dtype", *_READING)
    with joined():
        if args.out and rank() == 0:
            check_export(args.out)
        found = evaluate(args.folder if args.folder[1:] else args.folder[0], **options)
    lines = [repr(found), *write_figure("evaluation", args.out, args.inputs, evaluation=found)]
    exports = found.exports if isinstance(found, Comparison) else [found]
    code = int(any(each.faulty or each.mismatch for each in exports))
    return Reply("\n".join(lines), found.to_dict(inputs=args.inputs), code)


def _given(args: Namespace, *names: str) -> dict[str, Any]:
    """Return the named options that were given, so that the others keep their defaults."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _is_count(word: str) -> bool:
    return word.strip().lstrip("+-").isdecimal()
