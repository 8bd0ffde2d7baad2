"""Atomic writes, overwrite checks and locks for output files."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path

from filelock import FileLock, Timeout

from rlgc.errors import RlgcError

StrPath = str | os.PathLike[str]


def _get_hidden_sibling(path: Path, suffix: str) -> Path:
    """Return a hidden path beside `path`. Its name is a hash, since `path.name` may have the maximum length."""
    return path.with_name(f".rlgc-{hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]}.{suffix}")


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = _get_hidden_sibling(path, "partial")
    try:
        temporary_path.write_bytes(content)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def require_replaceable(path: Path, marker: bytes | None = None, within: int = 1024) -> None:
    """Raise if `path` exists, unless `marker` in its first `within` bytes identifies it as rlgc's own output."""
    if marker and path.is_file():
        with path.open("rb") as file:
            if marker in file.read(within):
                return
    if path.exists():
        raise RlgcError(f"{path} exists already. Pass another --out, or delete it.")


def require_suffix(path: Path, *suffixes: str) -> None:
    if path.suffix.lower() not in suffixes:
        raise RlgcError(f"--out {path} must end in {suffixes[0]}.")


def make_absolute(path: Path) -> Path:
    """Return the normalized absolute path, without resolving symbolic links."""
    return Path(os.path.normpath(path.absolute()))


def count_common_parts(directories: Iterable[Path]) -> int:
    """Return the length of the common prefix of absolute paths, in parts. It is 0 across Windows drives."""
    parts_by_depth = zip(*(directory.parts for directory in directories), strict=False)
    return sum(1 for _ in takewhile(lambda parts: len(set(parts)) == 1, parts_by_depth))


def is_empty(directory: Path) -> bool:
    """Return whether `directory` is absent or holds only hidden files."""
    if directory.is_file():
        return False
    return not any(path.is_file() and not path.name.startswith(".") for path in directory.rglob("*"))


@contextmanager
def lock_output(output_path: Path) -> Iterator[None]:
    """Hold an exclusive lock on a file or an existing directory. The lock is released if the process dies."""
    lock_path = output_path / ".lock" if output_path.is_dir() else _get_hidden_sibling(output_path, "lock")
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(lock_path, blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise RlgcError(f"Another rlgc job is writing to {output_path}. Wait for it, or pass another --out.") from error
    try:
        yield
    finally:
        with suppress(OSError):  # On Windows, releasing the lock deletes the file.
            lock_path.unlink()
        lock.release()
