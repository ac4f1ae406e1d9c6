"""The privacy state that travels in `optimizer.state_dict()` and in checkpoints. It never holds the key.

It is one JSON string in the first parameter group, because tools such as torch.distributed.checkpoint
keep a group's settings, drop unknown top-level keys, and cannot load a list that changes its length.
"""

import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dpgrad.errors import require_count, require_number
from dpgrad.ledger import Ledger, Spent

if TYPE_CHECKING:
    from dpgrad.optimizer import DPOptimizer

KEY = "dpgrad_privacy"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Progress:
    """Where one optimizer stands. `position` counts the steps taken in the current epoch."""

    steps: int
    position: int
    noise_multiplier: float
    max_grad_norm: float
    shares: dict[int, float] | None


def encoded(ledger: Ledger, optimizer: "DPOptimizer | None") -> str:
    progress = optimizer and {
        "steps": optimizer.steps,
        "position": optimizer._position,
        "noise_multiplier": optimizer.noise_multiplier,
        "max_grad_norm": optimizer.max_grad_norm,
        "shares": optimizer._sum.shares,
    }
    return json.dumps({"format_version": FORMAT_VERSION, "spent": ledger.saved(), "optimizer": progress})


def decoded(text: str) -> tuple[Spent, Progress | None]:
    try:
        saved = json.loads(text)
        version = saved["format_version"]
        if version == FORMAT_VERSION:
            return Spent.parsed(saved["spent"]), saved["optimizer"] and _progress(**saved["optimizer"])
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(
            f"The saved privacy state is damaged ({type(error).__name__}: {error}). Load another copy."
        ) from None
    raise ValueError(
        f"The saved privacy state has format version {version}, but this dpgrad reads version "
        f"{FORMAT_VERSION}. Upgrade dpgrad."
    )


def _progress(steps: Any, position: Any, noise_multiplier: Any, max_grad_norm: Any, shares: Any) -> Progress:
    if shares is not None:
        shares = {int(index): require_number("a share", share) for index, share in shares.items()}
        require_number("the norm of the shares", sum(s**2 for s in shares.values()), at_most=1 + 1e-9)
    return Progress(
        require_count("steps", steps, least=0),
        require_count("position", position, least=0),
        require_number("noise_multiplier", noise_multiplier, zero=True),
        require_number("max_grad_norm", max_grad_norm),
        shares,
    )


def with_text(state: dict[str, Any], text: str) -> dict[str, Any]:
    first, *others = state["param_groups"]
    return {**state, "param_groups": [{**first, KEY: text}, *others]}


def state_dict(optimizer: "DPOptimizer") -> dict[str, Any]:
    return with_text(optimizer.original_optimizer.state_dict(), encoded(optimizer._ledger, optimizer))


def load_state_dict(optimizer: "DPOptimizer", state: dict[str, Any]) -> None:
    text = state["param_groups"][0].get(KEY)
    spent, progress = decoded(text) if text else (None, None)
    if progress is not None:
        optimizer._check_noise(progress.noise_multiplier)
    optimizer.original_optimizer.load_state_dict(with_text(state, ""))
    if progress is not None:
        optimizer.noise_multiplier = progress.noise_multiplier
        optimizer.max_grad_norm = progress.max_grad_norm
        if optimizer._sum.style == "per_layer":
            optimizer._sum.shares = progress.shares
    _resume(optimizer, spent, progress)


def adopt(optimizer: "DPOptimizer") -> None:
    """Take over a state that was loaded before the optimizer became private. The later settings stay."""
    first = optimizer.param_groups[0]
    if first.get(KEY):
        _resume(optimizer, *decoded(first[KEY]))
    first[KEY] = ""  # A flattened state is read back only under the keys that the live groups have.


def _resume(optimizer: "DPOptimizer", spent: Spent | None, progress: Progress | None) -> None:
    if progress is not None:
        optimizer.steps, optimizer._position = progress.steps, progress.position
        if optimizer._sampler is not None:
            optimizer._sampler.start = progress.position
    if spent is not None:
        optimizer._ledger.join(spent)
