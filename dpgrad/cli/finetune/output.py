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
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from dpgrad import files
from dpgrad.cli.folders import LOCK, REPORT, locked, require_unused, write_json, writing
from dpgrad.cli.problems import Problem

FORMAT_VERSION = 2
RUN_FILE = "finetune.json"
KIND = "the kind of records"  # A setting: "texts", "pairs", "conversations" or "mixed".
EARLIER, PRIVATE_EVALUATIONS = "earlier private steps", "private evaluations"
LOG_FILE = "training_log.jsonl"
# What a run had whose file does not name these settings.
_IMPLIED = {KIND: "texts", "--warmup-steps": 0, "--lr-decay": "none", "--noise-bands": 1, EARLIER: 0}
_IMPLIED |= {PRIVATE_EVALUATIONS: 0, "--noise-window": 1}
_CHECKPOINT, _WRITTEN = Path("checkpoint/checkpoint.pt"), ".written"
_LOADED_BY = ("config.json", "adapter_config.json")
_RESUME = "Make room, and repeat the command with --resume."


class OutputFolder:
    def __init__(self, folder: Path, settings: dict[str, Any], data_name: str, digest: str) -> None:
        """`settings` must be the same in a resumed run. `digest`, of the records, never enters the folder."""
        self.folder, self._settings, self._data_name, self._digest = folder, settings, data_name, digest
        self.identity, self.kind = (settings, digest), settings[KIND]
        self.checkpoint = folder / _CHECKPOINT.parent
        self._run_file = folder / RUN_FILE
        self._writing, self._written = folder / ".writing", folder / _WRITTEN

    @property
    def has_checkpoint(self) -> bool:
        return (self.folder / _CHECKPOINT).exists()

    @property
    def trained(self) -> bool:
        return self._written.exists() or (self.folder / REPORT).exists()

    @property
    def finished(self) -> bool:
        """Nothing is left to move or to tidy away."""
        return self.trained and not (self._written.exists() or (self.folder / LOCK).exists())

    def check(self, *, resume: bool) -> None:
        """Refuse a folder in which this run would overwrite something, or mix with another run."""
        folder = self.folder
        if has_begun(folder):
            if resume:
                return self._check_same_run()
            other = "" if self.trained and not self._written.exists() else "Pass --resume to go on with it. "
            raise Problem(f"{folder} is already in use. {other}Give a new folder as --output for a new run.")
        # A run that stopped before its first checkpoint has left nothing to keep.
        own = {".finetune.json.0.partial"}
        if self._run_file.is_file():
            saved_run(folder)
            own |= {self._run_file.name, *([self.checkpoint.name, self._writing.name] if resume else [])}
        require_unused(folder, own)

    def _check_same_run(self) -> None:
        saved = saved_run(self.folder)
        if saved[EARLIER] != self._settings[EARLIER] and saved.get("--model") == self._settings["--model"]:
            raise Problem(
                f"The run in {self.folder} counts {saved[EARLIER]} private steps of its starting model, and "
                f"this one {self._settings[EARLIER]}. It counts none with --disjoint-data, which is for "
                "other people's data. Resume as it began, or give a new folder as --output."
            )
        for name, value in self._settings.items():
            if saved.get(name) != value:
                raise Problem(
                    f"The run in {self.folder} has {name} {saved.get(name)}, and this one {value}. Resume "
                    "with the same data and settings, or give a new folder as --output."
                )
        try:
            same = _own_file(saved["id"]).read_text(encoding="ascii") == self._digest
        except (OSError, RuntimeError):  # Another machine, or a finished run.
            same = saved["data"] == _tag(saved["id"], self._data_name)
        if not same:
            raise Problem(
                f"The run in {self.folder} began on other records, or on a file of another name. Resume "
                "with the same data, and --ignore-column for any column that it did not read. Or give a new "
                "folder as --output."
            )

    @contextlib.contextmanager
    def claimed(self, *, resume: bool, checkpoints: bool, lr: float | None = None) -> Iterator[None]:
        """Keep other runs out, and note the settings. Only the first rank calls it."""
        with locked(self.folder):
            self.check(resume=resume)  # Again, because loading the model took time.
            with writing(self.folder, _RESUME):
                if not (self.has_checkpoint or self.trained):
                    self._clear()
                    name = secrets.token_hex(16)
                    run = {
                        "id": name,
                        "data": _tag(name, self._data_name),
                        "lr": lr,
                        "settings": self._settings,
                    }
                    write_json(self._run_file, {"format_version": FORMAT_VERSION, **run})
                if checkpoints and not self.trained:
                    self.checkpoint.mkdir(exist_ok=True)
                    _keep(saved_run(self.folder)["id"], self._digest.encode())
            yield

    def saving_checkpoint(self) -> contextlib.AbstractContextManager[None]:
        return writing(self.checkpoint, _RESUME)

    @contextlib.contextmanager
    def exporting(self, report: dict[str, Any]) -> Iterator[Path]:
        """A hidden folder for the model, which holds the report already. It is kept only once filled."""
        from dpgrad.checkpoint import folders  # It brings SciPy.

        afresh = "Make room, and repeat the command. With --save-every, the training would have been kept."
        shutil.rmtree(self._writing, ignore_errors=True)
        try:
            with writing(self.folder, _RESUME if self.has_checkpoint else afresh):
                self._run_file.touch()  # Its age would show a search's number of trials.
                self._writing.mkdir()
                with folders.beside_weights(self._writing, report):
                    yield self._writing
                for path in self._writing.rglob("*"):
                    files.flush(path)
                self._writing.rename(self._written)
        finally:
            shutil.rmtree(self._writing, ignore_errors=True)
        files.flush(self.folder)

    def publish(self) -> dict[str, Any]:
        """Move what is left to move, and return the report. Nothing loads as a model before its config."""
        if self._written.exists():
            paths = sorted(self._written.iterdir(), key=lambda p: (p.name != REPORT, p.name in _LOADED_BY))
            for path in paths:
                with writing(self.folder / path.name, _RESUME):
                    path.rename(self.folder / path.name)
                files.flush(self.folder)
            self._clear()
            self._written.rmdir()
        return json.loads((self.folder / REPORT).read_bytes())

    def _clear(self) -> None:
        for folder in (self.checkpoint, self._writing):
            shutil.rmtree(folder, ignore_errors=True)
        if self._run_file.exists():
            with contextlib.suppress(OSError, RuntimeError):
                _own_file(saved_run(self.folder)["id"]).unlink()


def has_begun(folder: Path) -> bool:
    """Whether a run in it has left something to go on from."""
    return (folder / RUN_FILE).is_file() and any(
        (folder / n).exists() for n in (_CHECKPOINT, _WRITTEN, REPORT)
    )


def saved_run(folder: Path) -> dict[str, Any]:
    """The settings of the run in `folder`, with its id and the tag of its data file's name."""
    file = folder / RUN_FILE
    try:
        saved = json.loads(file.read_bytes())
        if (version := saved["format_version"]) in (1, FORMAT_VERSION):
            name = bytes.fromhex(saved["id"]).hex()
            run = {"id": name, "data": _tag(name, saved["data"]) if version == 1 else saved["data"]}
            return {**_IMPLIED, **run, "lr": saved.get("lr"), **saved["settings"]}
    except (OSError, ValueError, KeyError, TypeError):
        raise Problem(f"{file} is damaged or not dpgrad's. Give another folder.") from None
    raise Problem(f"{file} has format version {saved['format_version']}. Upgrade dpgrad.")


def _tag(run: str, data_name: str) -> str:
    """Enough to tell another file at a resume, and too little to confirm a guess at the name."""
    return hashlib.sha256(json.dumps([run, data_name]).encode()).hexdigest()[:4]


def keep_base(folder: Path, base: Path) -> None:
    """The path of an adapter's base stays with the user, as it says things about their machine."""
    _keep(f"{saved_run(folder)['id']}.base", os.fsencode(base))


def base_of(folder: Path) -> Path | None:
    with contextlib.suppress(OSError, RuntimeError, Problem):
        base = Path(os.fsdecode(_own_file(f"{saved_run(folder)['id']}.base").read_bytes()))
        return base if base.is_dir() else None
    return None


def _keep(name: str, content: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):
        (file := _own_file(name)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with files.replacing(file) as stream:
            stream.write(content)


def digest_of(records: Sequence[object]) -> str:
    digest = hashlib.sha256()
    for record in sorted(record if isinstance(record, str) else repr(record) for record in records):
        digest.update(json.dumps(record).encode())
    return digest.hexdigest()


def _own_file(name: str) -> Path:
    """With the user, not with the output: whoever has a digest can test a guess at the records."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "dpgrad", name)
