"""`--audit`: texts of random tokens, which a coin puts in the data or leaves out."""

import dataclasses
import math
import random
from typing import Any

import torch
from torch import Tensor

import dpgrad
from dpgrad.cli.tokens import Tokens

_TOKENS = 16
_CAVEAT = "A low bound proves nothing: it shows only that this one attack learned little."
_ALARM = (
    "The audit's bound is above the promise, which chance explains in at most one run of twenty. Do not "
    "release this model before the cause is known."
)


class Canaries:
    """All follows from `seed`, so every rank has the same, and so has a resumed run."""

    def __init__(self, count: int, vocabulary: list[int], length: int, seed: str) -> None:
        chance, length = random.Random(seed), min(length, _TOKENS)
        self.texts = [Tokens(chance.choices(vocabulary, k=length), b"\1" * length) for _ in range(count)]
        self.included = [chance.random() < 0.5 for _ in range(count)]

    def records(self) -> list[Tokens]:
        """One that is left out keeps its place, with nothing to learn. So no coin moves the sampling rate."""
        pairs = zip(self.texts, self.included, strict=True)
        return [text if included else Tokens(text.ids, bytes(len(text.ids))) for text, included in pairs]

    def users(self) -> list[str]:
        return [f"\0canary {number}" for number in range(len(self.texts))]

    def audited(self, report: dict[str, Any], scores: Tensor) -> dict[str, Any]:
        """The report, with the bound that follows from how far each canary's loss fell."""
        included = torch.tensor(self.included)
        result = dpgrad.audit(scores[included], scores[~included], delta=report["delta"])
        perfect = dpgrad.audit([1] * int(included.sum()), [0] * int((~included).sum()), delta=result.delta)
        caveat = f"{_CAVEAT} A perfect one would have shown {perfect.epsilon:.2f}."
        broken = result.epsilon > report["epsilon"]
        statement = (
            f"Audit with {result.canaries:,} canaries: epsilon is at least "
            f"{math.floor(result.epsilon * 1000) / 1000:.3f} with {result.confidence:.0%} confidence, and "
            f"the promise is at most {report['epsilon']:.3f}. {_ALARM if broken else caveat}"
        )
        audit = dataclasses.asdict(result) | {"statement": statement}
        return report | {"audit": audit, "warnings": report["warnings"] + [_ALARM] * broken}
