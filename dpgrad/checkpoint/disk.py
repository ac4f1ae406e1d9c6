"""A checkpoint on disk: one `torch.save` file, and a folder beside it for any sharded tensors.

Each save puts its shards in a new folder, and the file names that folder. So replacing the file is
the one step that makes a save count, for the weights and the history together.
"""

import os
import pickle
import secrets
import shutil
import zipfile
from pathlib import Path
from typing import IO, Any

import torch

from dpgrad import files, trees
from dpgrad.distributed import storage

FileLike = str | os.PathLike[str] | IO[bytes]
FILE_NAME = "checkpoint.pt"  # Inside a checkpoint that is a folder.
_SHARDS = "dpgrad_shards"
_FOLDER = "dpgrad_shards_folder"


def write(content: dict[str, Any], path: FileLike, ranks: storage.Storage, options: dict[str, Any]) -> None:
    if not isinstance(path, (str, os.PathLike)):
        if ranks.sharded:
            raise ValueError("A sharded model cannot go into a file object. Pass the path of a folder.")
        torch.save(content, path, **options)
        return
    file = Path(path).resolve()
    if file.exists() and not (file.is_file() or file.is_dir()):
        raise ValueError(f"{path} is neither a file nor a folder. Pass it as an open file object.")
    if ranks.from_first(file.is_dir() or (ranks.sharded and not file.exists())):
        file /= FILE_NAME
    shards = _shards_of(file)
    name = ranks.from_first(secrets.token_hex(8)) if ranks.sharded else None
    if name is not None:
        content = _without_shards(content, shards / name, ranks)

    def commit() -> None:
        if not ranks.first:
            return
        file.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(file, storage.process_number()) as stream:
            torch.save(content, stream, **options)
        for old in [shards] if name is None else set(shards.iterdir()) - {shards / name}:
            shutil.rmtree(old, ignore_errors=True)

    ranks.together(commit)


def _without_shards(content: dict[str, Any], folder: Path, ranks: storage.Storage) -> dict[str, Any]:
    """Write the sharded tensors, and leave in the place of each a note of where it is."""
    tensors: dict[str, torch.Tensor] = {}
    leaves = trees.leaves(content)
    for index, keys in enumerate(trees.paths(content)):
        if storage.is_sharded(tensor := leaves[index]):
            tensors[key := "/".join(map(str, keys))] = tensor
            leaves[index] = {_SHARDS: key, "shape": list(tensor.shape), "dtype": tensor.dtype}
    ranks.write(tensors, folder)
    files.flush(folder)
    files.flush(folder.parent)
    seen = ranks.first or (folder / ".metadata").exists()
    if not ranks.everywhere(seen):
        raise OSError(f"Not every rank sees {folder}. Save to a file system that all machines share.")
    return {**trees.rebuilt(content, leaves), _FOLDER: folder.name}


def read(path: FileLike, options: dict[str, Any]) -> tuple[Any, Path | None]:
    """What the file holds, and the folder in which its shards would be."""
    file = None
    if isinstance(path, (str, os.PathLike)):
        file = Path(path).resolve()
        file = file / FILE_NAME if file.is_dir() else file
        if not file.is_file():
            raise FileNotFoundError(f"There is no checkpoint at {file}.")
    source: Any = file or path
    options = {"map_location": "cpu", "weights_only": True, **options}
    try:
        _verify(source)
        content = torch.load(source, **options)
    except (PermissionError, MemoryError, TypeError):
        raise
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and "Unsupported global" in str(error):
            raise ValueError(
                f"{file or 'The file'} holds Python objects other than tensors and plain values, and loading "
                'those can run code. If you trust it, pass torch_load_kwargs={"weights_only": False}.'
            ) from error
        raise ValueError(
            f"{file or 'The file'} is truncated, damaged or no checkpoint. Nothing was loaded."
        ) from error
    return content, file and _shards_of(file)


def _verify(source: Path | IO[bytes]) -> None:
    """`torch.save` stores checksums unless told not to, and `torch.load` never looks at them."""
    start = 0 if isinstance(source, Path) else source.tell()
    if zipfile.is_zipfile(source):
        with zipfile.ZipFile(source) as archive:
            if any(member.CRC for member in archive.infolist()) and (damaged := archive.testzip()):
                raise zipfile.BadZipFile(f"The checksum of {damaged} is wrong.")
    if not isinstance(source, Path):
        source.seek(start)


def is_note(value: object) -> bool:
    return isinstance(value, dict) and _SHARDS in value


def with_shards(content: dict[str, Any], shards: Path | None, homes: dict[tuple[Any, ...], Any]) -> Any:
    """`content` with every tensor present, and split like the tensor that `homes` has for its keys."""
    leaves, paths = trees.leaves(content, is_note), trees.paths(content, is_note)
    likes = [homes.get(keys[:2], homes.get(keys[:3])) for keys in paths]
    tensors = {}
    for index, note in enumerate(leaves):
        if is_note(note):
            leaves[index] = tensors[note[_SHARDS]] = storage.blank(note["shape"], note["dtype"], likes[index])
    if tensors:
        if shards is None:
            raise ValueError("This checkpoint is sharded. Pass the path of its folder, not a file object.")
        storage.read(tensors, shards / content[_FOLDER])
    return trees.rebuilt(content, map(storage.placed, leaves, likes), is_note)


def _shards_of(file: Path) -> Path:
    return file.with_name(f"{file.name}.shards")
