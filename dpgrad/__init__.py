"""Differentially private training for PyTorch. Start with `PrivacyEngine`.

`__init__.pyi` lists the public names. Each is imported when it is first used, so that the command starts
without torch. The frameworks' adapters are in `dpgrad.hf` and `dpgrad.lightning`.
"""

import lazy_loader

from dpgrad import opacus_names, pickled_names
from dpgrad.checkpoint import roads

_lazily, _, _names = lazy_loader.attach_stub(__name__, __file__)
# Without the adapters, so that `import *` and `help` work where their frameworks are not installed.
__all__ = [name for name in _names if name not in ("hf", "lightning")]
__dir__ = __all__.copy


def __getattr__(name: str) -> object:
    return _lazily(name) if name in _names else opacus_names.attribute(__name__, name)


opacus_names.register()
pickled_names.register()
roads.register()
