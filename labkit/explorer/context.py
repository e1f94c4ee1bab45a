"""What a study's `run` works with: the inputs, a back end, and a bounded cache."""

from collections import ChainMap
from collections.abc import Callable, Hashable, MutableMapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from labkit.ascend.backends import choose_backend
from labkit.ascend.backends.base import Backend
from labkit.explorer.inputs import Given

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Context:
    """The inputs of a run, and a cache that lasts as long as they do."""

    inputs: dict[str, Given]
    whole: bool = False  # a preview on a sample will not do
    progress: Callable[[float], None] = lambda share: None
    _slots: MutableMapping[Hashable, dict[Hashable, Any]] = field(default_factory=dict)

    def cached(
        self, slot: Hashable, key: Hashable, make: Callable[[], Value], keep: int = 1
    ) -> Value:
        """Return what the slot has under `key`, or else make(). It keeps its last `keep` values."""
        entries = self._slots.get(slot, {})
        if key not in entries:
            newest = list(entries.items())[max(0, len(entries) - keep + 1) :]
            self._slots[slot] = entries = dict(newest)
            entries[key] = make()
        return entries[key]

    def for_whole(self) -> "Context":
        """Return a context for the whole data. It only reads this cache, so large results go."""
        return replace(self, whole=True, _slots=ChainMap({}, self._slots))

    def progress_of_whole(self, share: float) -> None:
        """Report progress, unless this is a slider's move, which is too quick to need it."""
        if self.whole:
            self.progress(share)

    def quiet(self) -> "Context":
        """Return a context for one step of a larger task, which reports its own progress."""
        return replace(self, progress=lambda share: None)

    def backend(self, chip: str, home_chip: str = "A2") -> Backend:
        """Return the back end for a `chip` setting. Without an NPU, "auto" models `home_chip`."""
        key = chip, home_chip
        return self.cached("backend", key, lambda: choose_backend(*key), keep=8)
