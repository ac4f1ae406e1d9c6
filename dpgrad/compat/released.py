"""Modules under the names that released pickles and programs know them by."""

import importlib
import sys

_MOVED = {
    "dpgrad.grad_sample.tap": "dpgrad.grad_sample.taps.tap",
    "dpgrad.ledger": "dpgrad.mechanism.ledger",
    "dpgrad.optimizer": "dpgrad.training.optimizer",
    "dpgrad.schedulers": "dpgrad.training.schedulers",
}


def keep_old_names() -> None:
    for old, new in _MOVED.items():
        package, _, name = old.rpartition(".")
        sys.modules[old] = importlib.import_module(new)
        setattr(sys.modules[package], name, sys.modules[old])
