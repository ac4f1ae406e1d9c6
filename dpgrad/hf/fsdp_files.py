"""Reads what the Trainer saves under FSDP2, whole or in shards, for a run in any layout."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import FileSystemReader, TensorStorageMetadata

from dpgrad.distributed import storage


def exists(folder: Path, name: str) -> bool:
    return (folder / f"{name}.bin").is_file() or (folder / f"{name}_0").is_dir()


def read(folder: Path, name: str, weights: Mapping[str, Tensor]) -> dict[str, Any]:
    """Of shards that are filed under the name of one of `weights`, a rank reads only its own part."""
    if (whole := folder / f"{name}.bin").is_file():
        return torch.load(whole, "cpu", weights_only=True, mmap=True)
    shards = folder / f"{name}_0"
    index = FileSystemReader(shards).read_metadata()
    paths: dict[str, tuple[Any, ...]] = index.planner_data
    entries: dict[str, Any] = dict.fromkeys(paths)
    for key, entry in index.state_dict_metadata.items():
        if isinstance(entry, TensorStorageMetadata):
            like = next((weights[part] for part in paths[key] if part in weights), None)
            entries[key] = storage.blank(entry.size, entry.properties.dtype, like)
    storage.read(entries, shards)
    state: dict[Any, Any] = {}
    for key, (_, *parents, last) in paths.items():
        node = state
        for part in parents:
            node = node.setdefault(part, {})
        node[last] = entries[key]
    if groups := state.get("param_groups"):
        state["param_groups"] = [groups[place] for place in sorted(groups)]
    return state
