"""Private training with the Hugging Face Trainer. Needs the `hf` extra."""

from importlib.util import find_spec

if not (find_spec("transformers") and find_spec("accelerate")):
    raise ImportError("dpgrad.hf needs transformers and accelerate. Install dpgrad with its `hf` extra.")

from dpgrad.hf.arguments import PrivacyArguments
from dpgrad.hf.trainer import PrivateTrainer

__all__ = ["PrivacyArguments", "PrivateTrainer"]
