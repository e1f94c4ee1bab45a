"""The one way that labkit writes: all of a set of files or none, and never over a user's work.

One file of each set holds a seal: its own hash, and those of the others. labkit replaces only a
file that an intact seal vouches for, so neither a user's own file nor an edit is ever lost.
"""

import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from labkit.errors import LabError

Name = TypeVar("Name")
SEAL = "labkit-seal:" + "0" * 32  # a writer puts this where its format allows a comment
_FILLED_SEAL = re.compile(rb"labkit-seal:([0-9a-f]{32})((?:-[0-9a-f]{32})*)")
_STAGING = ".labkit-partial"


def destination(path: str | os.PathLike[str]) -> Path:
    """Return a path to write to, with ~ expanded."""
    if not isinstance(path, str | os.PathLike) or not str(path).strip() or "\0" in str(path):
        raise LabError(f"Expected a path to write to, but got {path!r}.")
    return Path(os.path.expanduser(path))


def is_unused(folder: Path) -> bool:
    """Say whether a folder is absent or empty. What a killed writer left does not count."""
    return not os.path.lexists(folder) or (
        folder.is_dir() and all(entry.name == _STAGING for entry in folder.iterdir())
    )


def sealed(files: Mapping[Name, bytes]) -> dict[Name, bytes]:
    """Fill in each SEAL. The last file that has one vouches for the whole set."""
    files, blank = dict(files), SEAL.encode()
    holders = [name for name, data in files.items() if blank in data]
    for holder in holders:
        others = [name for name in files if name != holder] if holder == holders[-1] else []
        listed = b"".join(sorted(b"-" + _digest(files[name]) for name in others))
        data = files[holder].replace(blank, blank + listed, 1)
        files[holder] = data.replace(blank, b"labkit-seal:" + _digest(data), 1)
    return files


def unsealed(data: bytes) -> bytes:
    """Return a file as it was before its seal was filled in."""
    return _FILLED_SEAL.sub(SEAL.encode(), data, count=1)


def unchanged(paths: Iterable[Path]) -> list[Path]:
    """Return those of the files that are as labkit wrote them, by the seals among them."""
    digests, vouched = {}, set()
    for path in filter(os.path.isfile, paths):
        data = path.read_bytes()
        digests[path] = _digest(data)
        seal = _FILLED_SEAL.search(data)
        if seal and seal[1] == _digest(data.replace(seal[1], b"0" * 32, 1)):
            vouched |= {digests[path], *seal[2].split(b"-")}
    return [path for path, digest in digests.items() if digest in vouched]


def check_replaceable(paths: Iterable[Path], beside: Iterable[Path] = ()) -> None:
    """Refuse to lose any of these files. A seal that vouches for them may also lie `beside`."""
    present = list(filter(os.path.lexists, paths))
    ours = unchanged({*present, *beside}) if present else []
    for path in present:
        if path not in ours and not (path.is_file() and path.stat().st_size == 0):
            raise LabError(
                f"{path} exists, and was changed, or written by another program or release. "
                "Choose another name, or move or delete it."
            )


def writable_folder(path: Path) -> Path:
    """Return the nearest folder above a path that exists, or refuse if it cannot be written in."""
    nearest = next(folder for folder in path.absolute().parents if os.path.exists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise LabError(f"Cannot write in {nearest}. Choose another place.")
    return nearest


def write_files(
    files: Mapping[Path, bytes],
    *,
    like: Iterable[Path] = (),
    private: bool = False,
    beside: Iterable[Path] = (),
) -> list[Path]:
    """Seal and write a set of files, no more open to others than the files `like`.

    The seal of an earlier set may lie in a file `beside` these.
    After an error or an interrupt, the old files are as they were. Writers take turns.
    """
    files = sealed({destination(path): data for path, data in files.items()})
    folder = Path(os.path.commonpath([path.absolute().parent for path in files]))
    try:
        with _made(files), _staging(folder) as staging:
            changed = {path: data for path, data in files.items() if not _equals(path, data)}
            check_replaceable(changed, [*files, *beside])
            _swap_in(changed, staging, 0o700 if private else _permissions(like))
    except OSError as error:
        raise LabError(
            f"Cannot write {next(iter(files))}: {error.strerror or error}. Nothing was changed. "
            "Free some space, or choose another place."
        ) from None
    return list(files)


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest()[:32].encode()


def _permissions(sources: Iterable[Path]) -> int:
    """Return the mode bits that every source grants to others, and all of the owner's."""
    allowed = 0o777
    for source in filter(os.path.exists, sources):
        allowed &= source.stat().st_mode | 0o700
    return allowed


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
            staging.mkdir(mode=0o700)
            yield staging
        finally:
            shutil.rmtree(staging, ignore_errors=True)
    finally:
        os.close(descriptor)


def _swap_in(files: Mapping[Path, bytes], staging: Path, allowed: int) -> None:
    """All that needs space comes before the first rename."""
    moves = [(path, staging / f"{n}.new", staging / f"{n}.old") for n, path in enumerate(files)]
    for path, new, old in moves:
        with new.open("wb") as file:
            file.write(files[path])
            file.flush()
            os.fsync(file.fileno())  # some disks report that they are full only now
        new.chmod(new.stat().st_mode & allowed & _permissions([path]))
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
