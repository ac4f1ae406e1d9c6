"""Private trainers for Hugging Face. They need the `hf` extra, and TRL's need `trl`."""

import importlib
from importlib.metadata import version
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if not (find_spec("transformers") and find_spec("accelerate")):
    raise ImportError(
        "dpgrad.hf needs transformers and accelerate. Install dpgrad with its `hf` extra, or with `trl` for "
        "TRL's trainers."
    )

from dpgrad.hf.arguments import PrivacyArguments
from dpgrad.hf.seq2seq import PrivateSeq2SeqTrainer
from dpgrad.hf.trainer import PrivateTrainer

if TYPE_CHECKING:
    from dpgrad.hf.trl_trainers import PrivateDPOTrainer as PrivateDPOTrainer
    from dpgrad.hf.trl_trainers import PrivateRewardTrainer as PrivateRewardTrainer
    from dpgrad.hf.trl_trainers import PrivateSFTTrainer as PrivateSFTTrainer

# Without TRL's, so that `import *` works where it is not installed.
__all__ = ["PrivacyArguments", "PrivateSeq2SeqTrainer", "PrivateTrainer"]


def __getattr__(name: str) -> Any:
    if name not in ("PrivateDPOTrainer", "PrivateRewardTrainer", "PrivateSFTTrainer"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if not find_spec("trl") or [int(part) for part in version("trl").split(".")[:2]] < [1, 20]:
        raise ImportError(f"{name} needs trl 1.20 or later. Install dpgrad with its `trl` extra.")
    return getattr(importlib.import_module("dpgrad.hf.trl_trainers"), name)
