"""The float model that msModelSlim makes with a plan's pre-steps: made once, and kept on disk."""

import fcntl
import math
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from labkit.errors import LabError
from labkit.extras.checkpoints.folder import read_config
from labkit.extras.models.exporter import environment, run_exporter
from labkit.extras.models.exporter.staging import CODE, PICKLES, SETTINGS, files_of
from labkit.extras.models.loading import open_model
from labkit.extras.models.model import Model
from labkit.extras.models.modelslim import step_objection, unmodelled
from labkit.extras.models.plan import Plan, PreStep
from labkit.extras.models.plan_yaml import plan_document
from labkit.extras.models.sharing import digest
from labkit.files.documents import read_json

BLOCK = 32  # of the rotation, as in those of the exporter's recipes that name one
KEY = r"[0-9a-f]{16}"
_DATA_FREE = ("quarot",)
# What the exporter stores for a scale or a rotation that it could not fold into a weight.
_UNFOLDED = re.compile(r"\.(mul_scale|heads_rotation|kronecker_rotation_[mn])$")


@dataclass(frozen=True, eq=False)
class Transformed:
    """Quantize `model`, and compare the result with `original`."""

    model: Model
    original: Model
    steps: tuple[PreStep, ...]
    folder: Path

    @property
    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.folder.rglob("*") if file.is_file())

    @property
    def note(self) -> str:
        """What was applied, what keeping it takes, and how to free that. Others may see it."""
        return (
            f"msModelSlim applied {' and '.join(step.type for step in self.steps)}, and the KL is "
            f"against the original model. The transformed one takes {self.size_bytes / 1e6:,.0f} "
            f"MB, and is kept for reuse as transformed/{self.folder.name} in $LABKIT_TOOLS "
            "(by default ~/.cache/labkit/tools). Delete that folder to free the space."
        )


def store() -> Path:
    """Return the folder that holds the transformed models."""
    return environment.tools_folder() / "transformed"


def rotation_steps(model: Model, smooth: float = 0.0, block: int = BLOCK) -> tuple[PreStep, ...]:
    """Return QuaRot in the largest blocks up to `block` that fit, and iter_smooth if `smooth`."""
    rotation = PreStep("quarot", {"block_size": math.gcd(block, *_rotated_sizes(model))})
    return (rotation, PreStep("iter_smooth", {"alpha": smooth})) if smooth else (rotation,)


def can_transform(model: Model) -> bool:
    """Say whether the exporter is set up, and has files of this model to read."""
    return _objection(model, ()) is None


def rotation_objection(model: Model) -> str | None:
    """Return why the exporter cannot rotate this model here, or None."""
    return _objection(model, rotation_steps(model))


def transformed(
    model: Model, steps: Sequence[PreStep], texts: Sequence[str], trust_remote_code: bool = False
) -> Transformed:
    """Have msModelSlim apply the steps, calibrated on the texts, unless it has already."""
    if objection := _objection(model, steps):
        raise LabError(objection)
    if all(step.type in _DATA_FREE for step in steps):
        texts = ("These steps read no text.",)
    folder = store() / _key(model, steps, texts)
    try:
        # Only the owner may enter, since the weights come from the model and the texts.
        store().mkdir(mode=0o700, parents=True, exist_ok=True)
        with folder.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.is_dir():
                _make(model, steps, texts, folder, trust_remote_code)
    except OSError as error:
        raise LabError(
            f"Cannot keep the transformed model in {store()}: {error.strerror or error}. "
            "Free some space, or set LABKIT_TOOLS to another disk."
        ) from None
    return reopened(model, steps, folder.name, trust_remote_code)


def reopened(
    model: Model, steps: Sequence[PreStep], key: str, trust_remote_code: bool = False
) -> Transformed:
    """Open a kept model by its folder's name, without running the exporter."""
    folder = store() / key
    if not (re.fullmatch(KEY, key) and folder.is_dir()):
        raise LabError(f"The transformed copy of {model.name} is no longer kept. Survey it again.")
    opened = open_model(folder, model.tokenizer, trust_remote_code=trust_remote_code)
    same = "name", "source", "remarks", "stored_names", "left_out"
    kept = {name: getattr(model, name) for name in same}
    return Transformed(replace(opened, **kept), model, tuple(steps), folder)


def _rotated_sizes(model: Model) -> list[int]:
    """Return the widths that QuaRot's blocks must divide: the model's, a head's, a latent's."""
    config = model.config
    head = getattr(config, "v_head_dim", None) or getattr(config, "head_dim", None)
    latents = (getattr(config, name, None) for name in ("q_lora_rank", "kv_lora_rank"))
    width = config.hidden_size
    return [width, head or width // config.num_attention_heads, *filter(None, latents)]


def _objection(model: Model, steps: Sequence[PreStep]) -> str | None:
    for step in steps:
        if reason := step_objection(step.process):
            return str(unmodelled(f"The {step.type} step", reason))
        if step.type == "quarot" and (objection := _quarot_objection(model, step)):
            return objection
    kinds = " and ".join(step.type for step in steps)
    if model.folder is None:
        return (
            f"msModelSlim applies {kinds} to a model's files. Save the model, and give its folder."
        )
    if not environment.is_installed():
        return (
            f"Only msModelSlim applies {kinds}. Set it up with `labkit tools install msmodelslim`."
        )
    return None


def _quarot_objection(model: Model, step: PreStep) -> str | None:
    if not model.architecture.adapter.rotates:
        return f"msModelSlim's adapter for {model.model_type} has no working quarot."
    block, sizes = step.settings.get("block_size", -1), _rotated_sizes(model)
    if isinstance(block, int) and block > 0 and any(size % block for size in sizes):
        return (
            f"quarot's block_size is {block}, but must divide each of {sizes}: the widths of "
            f"{model.name} and its heads. Use {math.gcd(block, *sizes)}."
        )
    return None


def _key(model: Model, steps: Sequence[PreStep], texts: Sequence[str]) -> str:
    """Return a name that changes with the model's files, the steps, the texts or the tool."""
    assert model.folder
    kinds = (*SETTINGS, *CODE, *PICKLES, "*.safetensors", "*.safetensors.index.json")
    files = (file.resolve() for file in files_of(model.folder, kinds))
    state = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    processes = [sorted(step.process.items()) for step in steps]
    return digest([state, processes, texts, environment.VERSION])[:16]


def _make(
    model: Model,
    steps: Sequence[PreStep],
    texts: Sequence[str],
    folder: Path,
    trust_remote_code: bool,
) -> None:
    """Run the exporter, and give its output the folder's name only once it is whole."""
    assert model.folder
    adapter = model.architecture.adapter
    if objection := adapter.objection(read_config(model.folder).document, trust_remote_code):
        raise LabError(objection)
    plan = Plan((), model_type=model.model_type, pre_steps=tuple(steps))
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)  # of a run that was killed
    try:
        inputs = model.folder, plan_document(plan), texts
        run_exporter(*inputs, partial, adapter.name, trust_remote_code, task="Transforming")
        described = read_json(partial / "quant_model_description.json")
        if name := next(filter(_UNFOLDED.search, described), None):
            raise unmodelled(f"The exporter's {name}", "has no place in a float model")
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
