"""What released pickles name in modules that no longer exist.

`pickle` looks a module up in `sys.modules` and offers no hook, so each gets a stand-in there.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

# For each module that is gone: its pickled names, and where they are now.
_MOVED = {
    "dpgrad.compat": {
        "Hooks": "dpgrad.training.module",
        "DifferentiallyPrivateDistributedDataParallel": "dpgrad.opacus",
    },
    "dpgrad.compat.parallel": {"DifferentiallyPrivateDistributedDataParallel": "dpgrad.opacus"},
    "dpgrad.grad_sample.module": dict.fromkeys(["Hooks", "_wrapped"], "dpgrad.training.module"),
    "dpgrad.grad_sample.tracker": {"_Hook": "dpgrad.checks.tracker"},
    "dpgrad.grad_sample.tap": {"_through": "dpgrad.grad_sample.taps.tap"},
    "dpgrad.ledger": dict.fromkeys(["Ledger", "Setup", "Spent"], "dpgrad.mechanism.ledger"),
}


class _MovedModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name not in _MOVED[self.__name__]:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(_MOVED[self.__name__][name]), name)


def register() -> None:
    sys.modules.update({name: _MovedModule(name) for name in _MOVED})
