"""The privacy state that travels in `optimizer.state_dict()`, checkpoints and pickled models.

It never holds the key. It is one JSON string in the first parameter group, because tools such as
torch.distributed.checkpoint keep a group's settings, drop unknown top-level keys, and cannot load a list that
changes its length.
"""

import dataclasses
import json
import sys
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from dpgrad.accounting.base import CYCLES
from dpgrad.accounting.budget import Budget
from dpgrad.accounting.history import checked
from dpgrad.mechanism.ledger import History, Ledger, Setup, Spent

KEY, FILE_NAME = "dpgrad_privacy", "privacy_state.json"
FORMAT_VERSION = 1

_Count = Annotated[int, Meta(ge=0)]
_OneOrMore = Annotated[int, Meta(ge=1)]
_Positive = Annotated[float, Meta(gt=0, le=sys.float_info.max)]


@dataclasses.dataclass(frozen=True)
class Progress:
    """Where one optimizer stands. `position` counts the steps taken in the current epoch."""

    steps: _Count
    position: _Count
    noise_multiplier: Annotated[float, Meta(ge=0, le=sys.float_info.max)]
    max_grad_norm: _Positive
    shares: dict[int, _Positive] | None

    def __post_init__(self) -> None:
        if sum(share**2 for share in (self.shares or {}).values()) > 1 + 1e-9:
            raise ValueError("the parameters' shares are more than the whole bound")


class _SavedBudget(msgspec.Struct):
    epsilon: float
    delta: float


class _SavedLedger(msgspec.Struct):
    """As `Ledger.saved` gives it."""

    history: History | None
    by_optimizer: dict[str, History]
    streams: _Count
    draws: _Count
    budget: _SavedBudget | None
    setup: dict[str, Any] | None
    loss_checked: bool = False
    max_records_per_user: _OneOrMore | None = None
    noise_bands: _OneOrMore = 1
    noise_window: _OneOrMore = 1
    noise_bins: _OneOrMore = 1
    other_data: tuple[dict[str, Any], ...] = ()

    def spent(self) -> Spent:
        beside = {key: getattr(self, key) for key in ("loss_checked", "max_records_per_user", *CYCLES)}
        return Spent(
            None if self.history is None else checked(self.history),
            {name: checked(steps) for name, steps in self.by_optimizer.items()},
            self.streams,
            self.draws,
            None if self.budget is None else Budget(self.budget.epsilon, self.budget.delta),
            Setup(**self.setup, **beside) if self.setup else None,
            self.other_data,
        )


class _SavedVersion(msgspec.Struct):
    format_version: int


class _SavedState(_SavedVersion):
    spent: _SavedLedger
    optimizer: Progress | None


def encoded(ledger: Ledger, progress: Progress | None) -> str:
    optimizer = progress and dataclasses.asdict(progress)
    return json.dumps({"format_version": FORMAT_VERSION, "spent": ledger.saved(), "optimizer": optimizer})


def decoded(text: str) -> tuple[Spent, Progress | None]:
    try:
        fields = json.loads(text)
        version = msgspec.convert(fields, _SavedVersion).format_version
        if version == FORMAT_VERSION:
            saved = msgspec.convert(fields, _SavedState, str_keys=True)
            return saved.spent.spent(), saved.optimizer
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"The saved privacy state is damaged ({error}). Load another copy.") from None
    raise ValueError(
        f"The saved privacy state has format version {version}, but this dpgrad reads version "
        f"{FORMAT_VERSION}. Upgrade dpgrad."
    )


def with_text(state: dict[str, Any], text: str) -> dict[str, Any]:
    first, *others = state["param_groups"]
    return {**state, "param_groups": [{**first, KEY: text}, *others]}
