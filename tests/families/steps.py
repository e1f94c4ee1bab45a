"""Take a family through every step, from the survey to the evaluation of its real export.

    python -m tests.families.steps FOLDER NAME...

That works in FOLDER, which it keeps, and prints each cell. A step that labkit or the server
refuses has the refusal as its cell. A wrong result, or any other error, is a fault.
"""

import re
import shutil
import sys
import time
import traceback
import warnings
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import load_file

import labkit
from labkit.extras.models.loading import open_model
from labkit.extras.models.transformed import rotation_steps
from tests.families import latent, qwen, without_adapter
from tests.families.release import Family
from tests.server.loading import load

FAMILIES = (*qwen.FAMILIES, *latent.FAMILIES, *without_adapter.FAMILIES)
TOKENS, WINDOW, CALIBRATION_TOKENS = 512, 128, 256
# The export rounds in 16 bits where the tuning does not, and a router may then choose otherwise.
KL_TOLERANCE = 0.25
PASSED, NOT_REACHED = "yes", "-"


class RefusedError(Exception):
    """A step cannot be taken, for the reason given."""


@dataclass
class Trip:
    """What the steps of one family hand on. Each step is the method of its name."""

    family: Family
    folder: Path
    tuned: object = None
    warned: str = ""  # what tune said of the export

    @property
    def model(self):
        return self.folder / "model"

    @property
    def out(self):
        return self.folder / "export"

    @property
    def options(self):
        return {
            "tokens": self.family.tokens or TOKENS,
            "window": self.family.tokens or WINDOW,
            "chip": self.family.chip,
            "trust_remote_code": self.family.trust_remote_code,
        }

    @property
    def calibrating(self):
        return self.options | {"calibration_tokens": self.family.tokens or CALIBRATION_TOKENS}

    def survey(self):
        found = labkit.survey(self.model, **self.calibrating)
        assert 0 < found.kl < self.family.max_kl, f"W8A8 gives a KL of {found.kl}"

    def tune(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            self.tuned = labkit.tune(self.model, max_kl=self.family.max_kl, **self.calibrating)
        self.warned = "\n".join(str(warning.message) for warning in caught)
        assert self.tuned.met, self.tuned.summary
        assert "without rotation" not in self.warned, self.warned

    def rotate(self):
        """Survey the plan after rotation, since tune would just pass over a broken one."""
        if not any("Rotation was tried" in note for note in self.tuned.notes):
            raise RefusedError("no")
        model = open_model(self.model, trust_remote_code=self.family.trust_remote_code)
        plan = replace(self.tuned.plan, pre_steps=rotation_steps(model))
        found = labkit.survey(self.model, plan=plan, **self.options)
        assert found.kl < 2 * self.family.max_kl, f"Rotated, the plan gives a KL of {found.kl}"

    def export(self):
        how = {"adapter": self.family.adapter, "trust_remote_code": self.family.trust_remote_code}
        try:
            labkit.export(self.model, self.tuned, self.out, **how)
        except labkit.LabError as refusal:
            assert str(refusal) in self.warned, f"tune did not foresee this: {refusal}"
            raise
        stored = {}
        for file in self.out.glob("*.safetensors"):
            stored |= load_file(file)
        weights = {n: t for n, t in stored.items() if n.endswith("weight") and t.ndim > 1}
        coded = {name for name, tensor in weights.items() if tensor.dtype == torch.int8}
        for pattern in self.family.quantized:
            matched = {name for name in weights if re.search(pattern, name)}
            assert matched, f"The export has no {pattern}"
            assert matched <= coded, f"These are in float: {sorted(matched - coded)}"
        for pattern in self.family.in_float:
            matched = {name for name in stored if re.search(pattern, name)}
            assert matched, f"The export has no {pattern}"
            assert not matched & coded, f"These are quantized: {sorted(matched & coded)}"

    def audit(self):
        report = labkit.audit(self.out, chip=self.family.chip)
        assert not report.errors, str(report)

    def load(self):
        (server,) = load([self.out], chip=self.family.chip)
        if not server.loaded:
            print(server.traceback, file=sys.stderr)
            raise RefusedError(server.message)
        # It packs int4 into int32.
        coded = [n for n, held in server.tensors.items() if held["dtype"] in ("int8", "int32")]
        assert any("weight" in n for n in coded), "The server holds no quantized weight"
        if any("experts" in pattern for pattern in self.family.quantized):
            assert any("experts" in n for n in coded), "The server holds no quantized expert"

    def evaluate(self):
        found = labkit.evaluate(self.out, self.model, **self.options)
        assert not found.faulty and not found.mismatch, str(found)
        figures = f"KL is {found.kl:.3g} as exported, and {self.tuned.kl:.3g} as tuned"
        point = self.tuned.points[self.tuned.chosen]
        steps = [step.type for step in point.plan.pre_steps]
        figures += f", with {steps}, smoothing {point.plan.smooth} and {point.shares}"
        print(f"  {figures}", file=sys.stderr)
        assert abs(found.kl / self.tuned.kl - 1) <= KL_TOLERANCE, figures
        assert abs(found.quantized_share + self.tuned.float_share - 1) < 1e-6, str(found)


# Each step, with the one whose result it needs.
STEPS = {
    "survey": None,
    "tune": None,
    "rotate": "tune",
    "export": "tune",
    "audit": "export",
    "load": "export",
    "evaluate": "export",
}


def run_family(family, folder):
    """Return the cell of each step, and the tracebacks of the faults."""
    trip, cells, faults = Trip(family, folder), {}, []
    family.write(trip.model)
    for step, needed in STEPS.items():
        start = time.perf_counter()
        try:
            if needed and cells[needed] != PASSED:
                cells[step] = NOT_REACHED
                continue
            getattr(trip, step)()
            cells[step] = PASSED
        except (labkit.LabError, RefusedError) as refusal:
            cells[step] = " ".join(str(refusal).replace(str(trip.model), "The model").split())
        except Exception as error:
            cells[step] = f"A fault: {type(error).__name__}."
            faults.append(f"{family.name}, {step}:\n{traceback.format_exc()}")
        seconds = time.perf_counter() - start
        print(f"{family.name}, {step} ({seconds:.0f} s): {cells[step]}", file=sys.stderr)
    return cells, faults


def folder_name(family):
    return re.sub(r"[^\w.]+", "-", family.name).lower()


if __name__ == "__main__":
    by_name = {family.name: family for family in FAMILIES}
    for chosen in [by_name[name] for name in sys.argv[2:]]:
        own = Path(sys.argv[1], folder_name(chosen)).absolute()
        shutil.rmtree(own, ignore_errors=True)
        print(*run_family(chosen, own)[1], sep="\n")
