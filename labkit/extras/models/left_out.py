"""Find the parts of a checkpoint that text never reaches: a vision tower, and draft layers."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from torch import nn

_TOWER = re.compile(r"(model\.)?(visual|vision_tower|vision_model)\b")
_DRAFT = re.compile(r"(model\.)?mtp\b")
_BLOCK = re.compile(r"(?:.*?\.)??layers\.(\d+)\b")
_FATE = "No size or share counts {0}, and a tuning leaves {0} in float."


@dataclass(frozen=True)
class LeftOut:
    """Stored modules, by the checkpoint's names."""

    towers: tuple[str, ...] = ()
    drafts: tuple[str, ...] = ()

    @property
    def notes(self) -> list[str]:
        """Return a sentence or two on each kind that there is."""
        notes = []
        if self.towers:
            names = ", ".join(self.towers)
            notes.append(f"The vision part ({names}) did not run. {_FATE.format('it')}")
        if self.drafts:
            names = ", ".join(self.drafts)
            notes.append(f"The draft (MTP) layers ({names}) did not run. {_FATE.format('them')}")
        return notes


def left_out(unread: Collection[str], blocks: int) -> LeftOut:
    """Sort the stored tensors that a model of so many blocks does not read."""
    towers, drafts = set(), set()
    for key in unread:
        if tower := _TOWER.match(key):
            towers.add(tower[0])
        elif draft := _DRAFT.match(key):
            drafts.add(draft[0])
        elif (block := _BLOCK.match(key)) and int(block[1]) >= blocks:
            drafts.add(block[0])  # DeepSeek and GLM store theirs after the model's own
    return LeftOut(tuple(sorted(towers)), tuple(sorted(drafts)))


def remove_towers(model: nn.Module) -> None:
    """Take the vision tower out of labkit's copy of a model, so that it is never loaded."""
    for name in [name for name, _ in model.named_modules() if _TOWER.fullmatch(name)]:
        model.set_submodule(name, nn.Identity())
