"""What a run leaves, entry by entry. One that repeats on the same records alone shows them."""

import csv
import json
import re

import safetensors.torch
import torch

from dpgrad import trees


def entries_in(folder):
    found = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file():
            found |= entries_of(_contents(path), path.relative_to(folder).as_posix())
    return found


def entries_of(tree, name):
    pairs = zip(trees.paths(tree), trees.leaves(tree), strict=True)
    return {
        (name, *map(_key, path)): str(leaf.tolist() if hasattr(leaf, "tolist") else leaf)
        for path, leaf in pairs
    }


def _key(key):
    """Each run files its steps under a random name."""
    return "run" if re.fullmatch("[0-9a-f]{16}", str(key)) else key


def _contents(path):
    if path.suffix == ".safetensors":
        return safetensors.torch.load_file(path)
    if path.suffix in (".pt", ".pth", ".bin", ".ckpt"):
        return torch.load(path, weights_only=False)
    lines = path.read_text().splitlines()
    if path.suffix == ".json":
        return json.loads(path.read_text())
    if path.suffix == ".jsonl":
        return list(map(json.loads, lines))
    return list(csv.DictReader(lines)) if path.suffix == ".csv" else [line.split() for line in lines]


def assert_none_shows_the_record(first, second, changed):
    """Gives the entries that have noise. Each step must take every record, so that a raw metric repeats."""
    names = first.keys() | changed.keys()
    shown = [name for name in names if first.get(name) == second.get(name) != changed.get(name)]
    assert not shown, [(name, first.get(name), changed.get(name)) for name in shown[:5]]
    return [name for name in first if first[name] != second.get(name)]
