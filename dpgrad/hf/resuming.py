"""The privacy state in a trainer's checkpoint, with the size of its logical batch."""

import json
import warnings
from dataclasses import dataclass
from pathlib import Path

from dpgrad.accounting.history import of_training
from dpgrad.errors import PrivacyError, require_count
from dpgrad.mechanism.ledger import Ledger, Spent
from dpgrad.training import privacy_state

_BATCH_SIZE = "batch_size"  # Beside the state's own keys, where other readers pass it by.


@dataclass(frozen=True)
class Saved:
    spent: Spent
    batch_size: int | None

    def warn_unless(self, by_arguments: int) -> None:
        if self.batch_size not in (None, by_arguments):
            warnings.warn(
                f"The resumed run keeps its checkpoint's batch of {self.batch_size}, and so its sampling "
                f"rate, where these arguments and ranks would give {by_arguments}. To change the rate, load "
                "the checkpoint's model and train on without resume_from_checkpoint.",
                stacklevel=2,
            )


def encoded(ledger: Ledger, batch_size: int) -> str:
    return json.dumps(json.loads(privacy_state.encoded(ledger, None)) | {_BATCH_SIZE: batch_size})


def read(folder: Path) -> Saved:
    if not (path := folder / privacy_state.FILE_NAME).is_file():
        raise PrivacyError(
            f"resume_from_checkpoint: {folder} has no {path.name}, so what its training spent is unknown. "
            "Resume from a checkpoint that a PrivateTrainer wrote."
        )
    spent, _ = privacy_state.decoded(text := path.read_text(encoding="utf-8"))
    size = json.loads(text).get(_BATCH_SIZE)
    return Saved(spent, _by_rate(spent) if size is None else require_count(f"{path}: {_BATCH_SIZE}", size))


def _by_rate(spent: Spent) -> int | None:
    """Earlier releases stored no size. Their last step's rate gives it, unless that was a cycle of bands."""
    history = of_training(spent.history or [], spent.by_optimizer)
    if not (history and spent.setup and spent.setup.noise_bands == 1):
        return None
    return round(history[-1][1] * spent.setup.dataset_size)
