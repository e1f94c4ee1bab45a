"""The commands that run a whole model. Each checks where it will write before the long work."""

from argparse import Namespace
from typing import Any

from labkit.cli.reply import Reply, write_figure
from labkit.errors import LabError

_READING = ("tokens", "window", "chip")
_CALIBRATING = ("calibration", "calibration_tokens", "kv_cache")
_RECIPE = ("plan", "recipe", "method", "asymmetric", "group_size", "smooth", "rotate", "dtype")


def survey(args: Namespace) -> Reply:
    """Quantize a causal model, and rank its fused groups by their part of the KL."""
    from labkit.explorer.exports.files import check_export
    from labkit.models.survey import survey

    if args.out:
        check_export(args.out, ["yaml"])
    counts = [int(word) for word in args.exclude if _is_count(word)]
    if counts and not 0 <= counts[-1] <= 128:
        raise LabError(f"--exclude is {counts[-1]}, but must lie in 0..128.")
    patterns = [word for word in args.exclude if not _is_count(word)]
    options = _given(args, *_READING, *_CALIBRATING, *_RECIPE)
    found = survey(args.model, args.text, exclude=patterns, **options)
    lines, document, settings = [repr(found)], found.to_dict(inputs=args.inputs), {}
    if counts:
        lines.append(found.exclude_yaml(counts[-1]).rstrip())
        document["exclude"], settings["exclude"] = found.exclude(counts[-1]), counts[-1]
    lines += write_figure("survey", args.out, args.inputs, survey=found, **settings)
    return Reply("\n".join(lines), document)


def tune(args: Namespace) -> Reply:
    """Find the smallest plan that meets a KL, and write it for msModelSlim."""
    from labkit.models.plans.modelslim import check_plan_path
    from labkit.models.running.texts import files_among
    from labkit.models.tuning.tune import tune

    check_plan_path(args.out, files_among(args.text, args.calibration))
    found = tune(args.model, args.text, **_given(args, "max_kl", *_READING, *_CALIBRATING))
    plan, data = found.save(args.out)
    files = [str(args.out.with_name(file.name)) for file in (plan, data)]
    lines = [repr(found), *(f"Wrote {file}" for file in files)]
    document = found.model_copy(update={"calibration_file": str(data)}).to_dict(inputs=args.inputs)
    return Reply("\n".join(lines), document | {"files": files}, int(not found.met))


def evaluate(args: Namespace) -> Reply:
    """Run a quantized checkpoint as served, and name its damaged layers."""
    from labkit.models.evaluating.evaluate import evaluate

    found = evaluate(args.folder, **_given(args, "against", "text", "prompt", "dtype", *_READING))
    return Reply(repr(found), found.to_dict(), int(found.faulty or bool(found.mismatch)))


def _given(args: Namespace, *names: str) -> dict[str, Any]:
    """The others keep the function's own defaults."""
    return {name: getattr(args, name) for name in names if getattr(args, name) is not None}


def _is_count(word: str) -> bool:
    return word.strip().lstrip("+-").isdecimal()
