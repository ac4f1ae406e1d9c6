"""The hashes by which a report names saved weights. Each is a file's SHA-256, as `sha256sum` prints it."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from dpgrad.accounting.report import REPORT_NAME

# What `from_pretrained` would load from the folder itself.
_LOADED = ("*.safetensors", "*.safetensors.index.json", "pytorch_model*.bin*", "adapter_model.bin")
# A model's further adapters, and the Trainer's shards.
_NESTED = ("[!.]*/adapter_model.*", "pytorch_model_fsdp*/*.distcp")
UNTIE = 'If they were only merged or converted since, set "weights" to null in the report.'


def files_in(folder: Path, *, nested: bool = True) -> list[Path]:
    """A subfolder with a report of its own, such as a checkpoint, is another model."""
    found = {path for pattern in _LOADED + _NESTED * nested for path in folder.glob(pattern)}
    own = (path for path in found if path.parent == folder or not (path.parent / REPORT_NAME).exists())
    return sorted(path for path in own if path.is_file() and not path.name.startswith("."))


def hashes(folder: Path, paths: Iterable[Path]) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): _hash(path) for path in paths}


def hashes_of(path: Path) -> dict[str, str]:
    """Of a file, or of the weights in a folder."""
    if path.is_file():
        return hashes(path.parent, [path])
    if not (found := files_in(path)):
        raise ValueError(
            f"{path} is neither a file nor a folder that save_pretrained filled. Save the weights first, and "
            "give their file or folder."
        )
    return hashes(path, found)


def changed(folder: Path, named: dict[str, str]) -> str | None:
    """The first of the `named` files that is there, and has another hash."""
    return next((n for n in named if (folder / n).is_file() and _hash(folder / n) != named[n]), None)


def difference(folder: Path, named: dict[str, str]) -> str | None:
    """Why the weights in `folder` are not the `named` ones, if they are not."""
    if missing := [name for name in named if not (folder / name).is_file()]:
        return f"{missing[0]} is missing"
    if name := changed(folder, named):
        return f"{name} has another hash"
    others = [path.name for path in files_in(folder, nested=False) if path.name not in named]
    return f"{others[0]} is not in the report, and could be loaded in their place" if others else None


def _hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
