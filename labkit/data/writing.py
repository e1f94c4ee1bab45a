"""The one way that labkit writes: all of a set of files or none, and never over a user's own."""

import fcntl
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from labkit.errors import LabError

IsOurs = Callable[[Path], bool]  # whether labkit wrote the file that is there
_STAGING = ".labkit-partial"
_SEARCHED_BYTES = 2**25  # for a mark, which a PDF has near its end


def destination(path: str | os.PathLike[str]) -> Path:
    """The path, with ~ expanded."""
    if not isinstance(path, str | os.PathLike) or not str(path).strip() or "\0" in str(path):
        raise LabError(f"Expected a path to write to, but got {path!r}.")
    return Path(os.path.expanduser(path))


def holds(path: Path, mark: bytes) -> bool:
    """Whether a file has a match for this regular expression."""
    if not os.path.isfile(path):
        return False
    with path.open("rb") as file:
        return re.search(mark, file.read(_SEARCHED_BYTES)) is not None


def is_unused(folder: Path) -> bool:
    """Whether it is absent or empty. What a killed writer left there does not count."""
    return not os.path.lexists(folder) or (
        folder.is_dir() and all(entry.name == _STAGING for entry in folder.iterdir())
    )


def refuse_foreign(paths: Iterable[Path], is_ours: IsOurs) -> None:
    for path in filter(os.path.lexists, paths):
        if not (path.is_file() and (path.stat().st_size == 0 or is_ours(path))):
            raise LabError(
                f"{path} exists and is not a labkit export of this kind. Choose another name."
            )


def write_files(files: Mapping[Path, bytes], is_ours: IsOurs) -> list[Path]:
    """After an error or an interrupt, the old files are as they were. Writers take turns."""
    files = {destination(path): data for path, data in files.items()}
    folder = Path(os.path.commonpath([path.absolute().parent for path in files]))
    try:
        with _made(files), _staging(folder) as staging:
            changed = {path: data for path, data in files.items() if not _equals(path, data)}
            refuse_foreign(changed, is_ours)
            _swap_in(changed, staging)
    except OSError as error:
        raise LabError(
            f"Cannot write {next(iter(files))}: {error.strerror or error}. Nothing was changed. "
            "Free some space, or choose another place."
        ) from None
    return list(files)


@contextmanager
def _made(paths: Iterable[Path]) -> Iterator[None]:
    """Make their folders, and remove the new ones if the write fails."""
    absent = {folder for path in paths for folder in path.parents if not os.path.exists(folder)}
    try:
        for folder in sorted(absent):
            folder.mkdir(exist_ok=True)
        yield
    except BaseException:
        for folder in sorted(absent, reverse=True):
            with suppress(OSError):  # another writer has used it
                folder.rmdir()
        raise


@contextmanager
def _staging(folder: Path) -> Iterator[Path]:
    """An empty folder on the same disk, held by one writer at a time."""
    staging, descriptor = folder / _STAGING, os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir()
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    finally:
        os.close(descriptor)


def _swap_in(files: Mapping[Path, bytes], staging: Path) -> None:
    """All that needs space comes before the first rename."""
    moves = [(path, staging / f"{n}.new", staging / f"{n}.old") for n, path in enumerate(files)]
    for path, new, old in moves:
        with new.open("wb") as file:
            file.write(files[path])
            file.flush()
            os.fsync(file.fileno())  # some disks report that they are full only now
        if path.exists():
            shutil.copy2(path, old)
    try:
        for path, new, _ in moves:
            new.replace(path)
    except BaseException:
        for path, new, old in moves:
            if not new.exists() and old.exists():
                old.replace(path)
            elif not new.exists():
                path.unlink()
        raise


def _equals(path: Path, data: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data
