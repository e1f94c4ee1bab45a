"""The commands' arguments."""

from argparse import REMAINDER, ArgumentParser
from pathlib import Path
from typing import Any

from labkit import __version__
from labkit.cli import commands, models

_CHIPS = "310P, A2, A3 or 950"
_FIGURE = "a .png, .svg, .pdf or .html; its .csv and .json are written beside it"
_INPUTS = "also write your texts, tokens and tensors, which an export otherwise leaves out"


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        "labkit",
        description="Quantization error, scales and matmul accuracy, as Ascend NPUs compute them.",
        epilog="Exit codes: 0 fine, 1 a fault found, a call not replayed or a target missed, "
        "2 bad input.",
    )
    parser.add_argument("--version", action="version", version=f"labkit {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(action: Any) -> Any:
        text = action.__doc__
        sub = subparsers.add_parser(
            action.__name__, help=text, description=text, allow_abbrev=False
        )
        sub.set_defaults(action=action)
        if action not in (commands.lab, commands.emulate):
            sub.add_argument("--json", action="store_true", help="print JSON")
        return sub.add_argument

    add = command(commands.lab)
    add("--dir", type=Path, default=Path("labkit-notebooks"), help="default: labkit-notebooks")

    command(commands.doctor)

    add = command(commands.run)
    add("study", metavar="STUDY|RECORD.json", help="error, scales, matmul, recipes, ...")
    add(
        "--set", action="append", default=[], metavar="KEY=VALUE",
        help="a setting, or an input such as x=FILE, with x.name=, x.dtype= and x.shape=",
    )  # fmt: skip
    add(
        "--sweep", action="append", default=[], metavar="KEY=V1,V2,...",
        help="run at each of these values; give it twice for two settings",
    )  # fmt: skip
    add("--out", type=Path, help=_FIGURE)
    add("--inputs", action="store_true", help=_INPUTS)

    add = command(commands.emulate)
    add("--chip", default="A2", help=f"{_CHIPS}; default: A2")
    add("--devices", type=int, default=1, metavar="N", help="how many NPUs; default: 1")
    add("--trace", type=Path, metavar="FOLDER", help="save each quantized call as a case")
    add("--older-quantize", action="store_true", help="npu_quantize of torch_npu 2.7.1 to 2.9.0")
    add("-m", dest="module", action="store_true", help="run a module, such as pytest")
    add("target", metavar="SCRIPT|MODULE")
    add("arguments", nargs=REMAINDER, metavar="ARG", help="passed on")

    add = command(commands.profile)
    add("path", type=Path, help="a profiler's folder or CSV")
    add("--out", type=Path, help=_FIGURE)

    add = command(commands.conform)
    add("--out", type=Path, help="the capture; default: capture-TIME.safetensors")
    add("--backend", default="npu", help="npu:N, or a chip's model to try the command")
    add("--only", default="", metavar="TEXT", help="run the probes whose names hold this")
    add("--timeout", type=float, default=300, metavar="SECONDS", help="for each probe")
    add("--replay", type=Path, metavar="CAPTURE", help="judge a capture; needs no device")

    add = command(commands.diagnose)
    add("path", type=Path, help="a saved case, a folder of cases, or an msprobe dump")
    add("--chip", help=f"{_CHIPS}; default: the case's, this host's, or A2")
    add("--save", type=Path, metavar="FOLDER", help="write the first departure as a case")

    add = command(commands.audit)
    add("folder", type=Path, help="an AscendV1, compressed-tensors or FP8 export")
    add("--chip", help=f"{_CHIPS}; default: this host's, or one that serves every layer")
    add("--dtype", help="what it will be served in; default: the config's")

    add = command(models.survey)
    _float_model(add)
    add("--plan", type=Path, metavar="YAML", help="msModelSlim's; stands for the recipe's options")
    add("--recipe", help="default: w8a8-dynamic")
    add("--method", help="min-max (the default), ssz, gptq or gptq-ordered")
    add("--asymmetric", action="store_true", help="give static activations a zero point")
    add("--group-size", type=int, metavar="N", help="of w4a16's scales; default: 128")
    add("--smooth", type=float, metavar="ALPHA", help="the strength of smoothing")
    add("--rotate", action="store_true", help="apply a Hadamard rotation; not exportable")
    add("--dtype", help="float16 or bfloat16")
    add(
        "--exclude", action="append", default=[], metavar="N|PATTERN",
        help="print the N most harmful groups for msModelSlim, or leave these layers in float",
    )  # fmt: skip
    add("--out", type=Path, help=_FIGURE)
    add("--inputs", action="store_true", help=_INPUTS)

    add = command(models.tune)
    _float_model(add)
    add("--max-kl", type=float, required=True, metavar="K", help="nats per token, such as 0.02")
    add("--out", type=Path, required=True, help="the .yaml; its calibration data goes beside it")
    add("--inputs", action="store_true", help="print your calibration texts with --json too")

    add = command(models.evaluate)
    add("folder", type=Path, help="an AscendV1, compressed-tensors or FP8 export")
    add("--against", metavar="MODEL", help="the float model that it was made from")
    _reading(add)
    add("--prompt", metavar="TEXT", help="what the generated sentence starts from")
    add("--dtype", help="what it will be served in; default: the config's")
    return parser


def _float_model(add: Any) -> None:
    add("model", help="a Hugging Face name or a folder")
    _reading(add)
    add("--calibration", type=Path, metavar="FILE", help="default: another bundled text")
    add("--calibration-tokens", type=int, metavar="N", help="default: 2048")
    add("--kv-cache", action="store_true", help="hold the KV cache in int8")


def _reading(add: Any) -> None:
    add("--text", type=Path, metavar="FILE", help="to judge on; default: a bundled text")
    add("--tokens", type=int, metavar="N", help="to judge on; default: 4096")
    add("--window", type=int, metavar="N", help="tokens in each pass; default: 512")
    add("--chip", help=f"{_CHIPS} or npu:N")
