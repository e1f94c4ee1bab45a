"""Share a command's work among the processes that torchrun started.

Every rank runs the same code, and ends with the same result. The split follows from the sizes
alone, so each works it out for itself. Outside `joined` there is one rank, which does everything.
"""

import os
import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from datetime import timedelta
from typing import Any, TypeVar

from torch import distributed

from labkit.errors import LabError

Item = TypeVar("Item")
Value = TypeVar("Value")

# A rank that dies closes its connections, which the others see at once. These limits are for a
# host that falls silent. Before the work, one may spend hours fetching or rotating a model.
_START_PATIENCE, _WORK_PATIENCE = timedelta(days=1), timedelta(hours=1)
_work_group: Any = None  # a group that the caller's own program made is not labkit's to use


class _Stopped(BaseException):
    """The job is over. It is no Exception, so that nothing on its way up handles it."""


@contextmanager
def joined() -> Iterator[None]:
    """Work with the other ranks, if torchrun started any. Only rank 0 goes on past the end."""
    if not distributed.is_torchelastic_launched() or os.environ["WORLD_SIZE"] == "1":
        yield
        return
    number, count = os.environ["RANK"], os.environ["WORLD_SIZE"]
    try:
        with (
            open(os.devnull, "w") as nowhere,
            redirect_stderr(sys.stderr if number == "0" else nowhere),
            _group(),
        ):
            yield
    except _Stopped as cause:
        raise LabError(
            f"Rank {number} of {count} stopped, since {cause}. Nothing was written. torchrun names "
            "the rank that failed first; one killed by signal 9 has often run out of memory."
        ) from None
    except LabError as error:
        raise LabError(f"Rank {number} of {count}: {error}") from None
    if number != "0":
        raise SystemExit(0)


def rank() -> int:
    """Return this process's number among those that share the work."""
    return distributed.get_rank() if _work_group else 0


def rank_count() -> int:
    """Return how many processes share the work."""
    return distributed.get_world_size() if _work_group else 1


def local_rank() -> int | None:
    """Return this process's number among those of its host, or None if it works alone."""
    return int(os.environ["LOCAL_RANK"]) if _work_group else None


def own_part(costs: Sequence[float]) -> list[int]:
    """Return the places of the items that are this rank's, from what each item costs."""
    return [at for at, owner in enumerate(_owners(costs)) if owner == rank()]


def shared(
    work: Callable[[Item], Value], items: Sequence[Item], costs: Sequence[float]
) -> list[Value]:
    """Do the work on this rank's part of the items, and return every item's result."""
    done = {at: work(items[at]) for at in own_part(costs)}
    return [sent(done.get(at), owner) for at, owner in enumerate(_owners(costs))]


def gathered(value: Value) -> list[Value]:
    """Return each rank's value, in their order."""
    return [sent(value, owner) for owner in range(rank_count())]


def sent(value: Any, owner: int) -> Any:
    """Return the value that one rank has. What the others give is ignored."""
    if not _work_group:
        return value
    box = [value]
    with _in_contact():
        distributed.broadcast_object_list(box, owner, _work_group)
    return value if owner == rank() else box[0]


def check_same(what: str, value: object) -> None:
    """Wait for every rank, and refuse to go on unless all have this value."""
    if _work_group:
        with _in_contact():
            distributed.barrier()
    first, *others = gathered(value)
    for number, other in enumerate(others, 1):
        if other != first:
            raise LabError(
                f"Ranks 0 and {number} differ in {what}. Give every host the same command, the "
                "same files and the same software."
            )


def _owners(costs: Sequence[float]) -> list[int]:
    """Deal the items out, the dearest first, each to the rank that has the least so far."""
    loads, owners = [0.0] * rank_count(), [0] * len(costs)
    for at in sorted(range(len(costs)), key=lambda at: -costs[at]):
        owners[at] = loads.index(min(loads))
        loads[owners[at]] += costs[at]
    return owners


@contextmanager
def _group() -> Iterator[None]:
    """Form the group, and at the end wait until every rank has finished."""
    global _work_group
    with _in_contact():
        # What ranks exchange is in the host's memory, so gloo serves beside any device.
        distributed.init_process_group("gloo", timeout=_START_PATIENCE)
        _work_group = distributed.new_group(timeout=_WORK_PATIENCE)
    signal.signal(signal.SIGTERM, _on_termination)
    try:
        yield
        with _in_contact():
            distributed.barrier(_work_group)
    finally:
        # All that is left is to say why it failed, or to write the whole result.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _work_group = None
        distributed.destroy_process_group()


@contextmanager
def _in_contact() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        reason = str(error).strip().partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
        raise _Stopped(f"it has no contact with another rank ({reason})") from None


def _on_termination(*_: Any) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise _Stopped("another rank failed or the job was cancelled")
