"""Writing in an output folder: one writer at a time, and one line if the disk refuses."""

import contextlib
import errno
import json
import os
import re
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from dpgrad import files
from dpgrad.cli.problems import Problem, first_line

REPORT = "privacy.json"
GENERATED = "generate.json"
LOCK = ".lock"
# How Rust's libraries and Python quote the system's error, and what torch says after a short write.
_ERROR_NUMBER = re.compile(r"(?:os error|Errno) (\d+)")
_SHORT_WRITE = re.compile(r"unexpected pos|file write failed")


def require_unused(folder: Path, own: Collection[str] = ()) -> None:
    """`folder` must be new or hold only `own` entries, and be writable."""
    with writing(folder, "Give another folder as --output."):
        if folder.exists() and (not folder.is_dir() or {p.name for p in folder.iterdir()} - {LOCK, *own}):
            raise Problem(f"{folder} is already in use. Give a new or an empty folder as --output.")
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise Problem(f"Cannot write in {nearest}. Give another folder as --output.")


def require_temporary_folder() -> None:
    """torch needs one while it is imported."""
    try:
        tempfile.gettempdir()
    except OSError as error:
        raise Problem(f"{error.strerror}. Make room there, or set TMPDIR to another folder.") from None


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it."""
    import filelock

    lock = filelock.FileLock(folder / LOCK, timeout=0)
    with writing(folder, "Make room, or give another folder as --output."):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise Problem(f"{folder} is in use by a run that is still going. Wait, or stop it.") from None
        except (NotImplementedError, OSError) as error:  # Some network file systems have no locks.
            if isinstance(error, OSError) and error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
                raise
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # While it is held, or it could be the next run's.
            (folder / LOCK).unlink()
        lock.release()


@contextlib.contextmanager
def writing(path: Path, remedy: str) -> Iterator[None]:
    """Makes a Problem of a failed write. safetensors, tokenizers and torch each have a type for it."""
    try:
        yield
    except Problem:
        raise
    except Exception as error:
        if (reason := _reason(error)) is None:
            raise
        raise Problem(f"Cannot write {path}: {reason}. {remedy}") from None


def _reason(error: BaseException) -> str | None:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OSError) and cause.errno:
            return os.strerror(cause.errno)
        if found := _ERROR_NUMBER.search(str(cause)):
            return os.strerror(int(found[1]))
        cause = cause.__context__
    if isinstance(error, OSError) or _SHORT_WRITE.search(str(error)):
        return first_line(error).rstrip(".")
    return None


def write_json(path: Path, content: dict[str, Any]) -> None:
    with files.replacing(path) as stream:
        stream.write(json.dumps(content, indent=2).encode() + b"\n")
