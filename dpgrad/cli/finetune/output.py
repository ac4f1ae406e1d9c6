"""The folder that `dpgrad finetune` fills. A kill at any moment leaves it ready for `--resume`.

In order, it gains the settings, a checkpoint, and the finished files in a hidden folder. Those then
move out one by one, the report first. Nothing in it is computed from the records without noise.
"""

import contextlib
import hashlib
import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dpgrad import files
from dpgrad.cli.problems import Problem

FORMAT_VERSION = 1
_REPORT = "privacy.json"


class Output:
    def __init__(self, folder: Path, settings: dict[str, Any], data_name: str, digest: str) -> None:
        """`settings` must be the same in a resumed run. `digest`, of the records, never enters the folder."""
        self.folder, self._settings, self._data_name, self._digest = folder, settings, data_name, digest
        self.identity = settings, digest
        self.checkpoint = folder / "checkpoint"
        self._run_file = folder / "finetune.json"
        self._writing, self._written = folder / ".writing", folder / ".written"

    @property
    def has_checkpoint(self) -> bool:
        return (self.checkpoint / "checkpoint.pt").exists()

    @property
    def trained(self) -> bool:
        return self._written.exists() or (self.folder / _REPORT).exists()

    def check(self, *, resume: bool) -> None:
        """Refuse a folder in which this run would overwrite something, or mix with another run."""
        folder = self.folder
        if self._run_file.is_file() and (self.has_checkpoint or self.trained):
            if resume:
                return self._check_same_run()
            other = "" if self.trained and not self._written.exists() else "Pass --resume to go on with it. "
            raise Problem(f"{folder} is already in use. {other}Give a new folder as --output for a new run.")
        # A run that stopped before its first checkpoint has left nothing to keep.
        own = {".finetune.json.0.partial"}
        if self._run_file.is_file():
            self._saved()
            own |= {self._run_file.name, *([self.checkpoint.name, self._writing.name] if resume else [])}
        if folder.exists() and (not folder.is_dir() or any(p.name not in own for p in folder.iterdir())):
            raise Problem(f"{folder} is already in use. Give a new or an empty folder as --output.")
        nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise Problem(f"Cannot write in {nearest}. Give another folder as --output.")

    def _saved(self) -> dict[str, Any]:
        try:
            saved = json.loads(self._run_file.read_bytes())
            if saved["format_version"] == FORMAT_VERSION:
                return {"id": bytes.fromhex(saved["id"]).hex(), "data": saved["data"], **saved["settings"]}
        except (ValueError, KeyError, TypeError):
            raise Problem(f"{self._run_file} is damaged or not dpgrad's. Give another --output.") from None
        raise Problem(f"{self._run_file} has format version {saved['format_version']}. Upgrade dpgrad.")

    def _check_same_run(self) -> None:
        saved = self._saved()
        for name, value in self._settings.items():
            if saved.get(name) != value:
                raise Problem(
                    f"The run in {self.folder} has {name} {saved.get(name)}, and this one {value}. Resume "
                    "with the same data and settings, or give a new folder as --output."
                )
        try:
            same = _digest_file(saved["id"]).read_text(encoding="ascii") == self._digest
        except (OSError, RuntimeError):  # Another machine, or a finished run.
            same = saved["data"] == self._data_name
        if not same:
            raise Problem(
                f"The run in {self.folder} began on other records (in {saved['data']}). Resume with the same "
                "data, or give a new folder as --output."
            )

    @contextlib.contextmanager
    def claimed(self, *, resume: bool, checkpoints: bool) -> Iterator[None]:
        """Keep other runs out, and note the settings. Only the first rank calls it."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with _locked(self.folder):
            self.check(resume=resume)  # Again, because loading the model took time.
            if not (self.has_checkpoint or self.trained):
                self._clear()
                run = {"id": secrets.token_hex(16), "data": self._data_name, "settings": self._settings}
                _write_json(self._run_file, {"format_version": FORMAT_VERSION, **run})
            if checkpoints and not self.trained:
                self.checkpoint.mkdir(exist_ok=True)
                with contextlib.suppress(OSError, RuntimeError):
                    file = _digest_file(self._saved()["id"])
                    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                    with files.replacing(file) as stream:
                        stream.write(self._digest.encode())
            yield

    def begin_export(self, report: dict[str, Any]) -> Path:
        """A hidden folder for the model, which holds the report already."""
        shutil.rmtree(self._writing, ignore_errors=True)
        self._writing.mkdir()
        _write_json(self._writing / _REPORT, report)
        return self._writing

    def end_export(self) -> None:
        for path in self._writing.rglob("*"):
            files.flush(path)
        self._writing.rename(self._written)
        files.flush(self.folder)

    def publish(self) -> dict[str, Any]:
        """Move what is left to move, and return the report. Nothing loads as a model before config.json."""
        if self._written.exists():
            for path in sorted(
                self._written.iterdir(), key=lambda path: (path.name != _REPORT, path.name == "config.json")
            ):
                path.rename(self.folder / path.name)
                files.flush(self.folder)
            self._clear()
            self._written.rmdir()
        return json.loads((self.folder / _REPORT).read_bytes())

    def _clear(self) -> None:
        for folder in (self.checkpoint, self._writing):
            shutil.rmtree(folder, ignore_errors=True)
        if self._run_file.exists():
            with contextlib.suppress(OSError, RuntimeError):
                _digest_file(self._saved()["id"]).unlink()


def digest_of(records: list[str]) -> str:
    digest = hashlib.sha256()
    for record in sorted(records):
        digest.update(json.dumps(record).encode())
    return digest.hexdigest()


def _digest_file(run: str) -> Path:
    """With the user, not with the output: whoever has a digest can test a guess at the records."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "dpgrad", run)


def _write_json(path: Path, content: dict[str, Any]) -> None:
    with files.replacing(path) as stream:
        stream.write(json.dumps(content, indent=2).encode() + b"\n")


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Problem(f"{folder} is in use by a run that is still going. Wait, or stop it.") from None
        except OSError:  # Some network file systems have no locks.
            pass
        yield
    finally:
        os.close(descriptor)
