"""The ranks confirm that they take the same step. One that differed could count a unit twice.

They do so before anything of a sum is reduced, because ranks with different batches would run different
numbers of collectives, and again before its release, because the noise may have been changed since.
"""

import math
from typing import NamedTuple

from dpgrad.distributed import Hosts
from dpgrad.errors import PrivacyError
from dpgrad.mechanism.clipped_sum import ClippedSum
from dpgrad.mechanism.sampling import digest

_SAME = "Pass the same on every rank, and step its scheduler on every rank."
_RECORDS = (
    "Give every rank the whole data set, with the same records in the same order, and any user_ids alike."
)


class _Term(NamedTuple):
    name: str
    value: float
    remedy: str
    shown: bool = True  # Not if it is a digest, or depends on the logical batch.


def confirm(hosts: Hosts, total: ClippedSum, noise_multiplier: float, stream: int) -> None:
    """Raise on every rank if any two differ. A loss that is vouched for on one rank is so on all."""
    if hosts.alone:
        return
    terms = _terms(total, noise_multiplier, stream)
    *extremes, (_, vouched) = hosts.extremes([*(term.value for term in terms), total.vouched])
    total.vouched, total.agreed = bool(vouched), True
    for term, (low, high) in zip(terms, extremes, strict=True):
        # A noise multiplier that each rank calibrated for itself may differ in its last digits.
        if not math.isclose(low, high, rel_tol=1e-9 if term.shown else 0):
            values = f" ({low:.10g} on one, {high:.10g} on another)" if term.shown else ""
            raise PrivacyError(f"The ranks disagree on {term.name}{values}. {term.remedy}")


def _terms(total: ClippedSum, noise_multiplier: float, stream: int) -> list[_Term]:
    """Causes come before their effects, and the first difference is the one that is reported."""
    clipping, logical_batch = total.clipping, total.logical_batch
    size = records = rate = drawn = 0.0
    if logical_batch is not None:
        population, rate = logical_batch.sampling.population, logical_batch.sampling.rate
        size, records = population.size, population.digest
        drawn = digest(
            [logical_batch.index.number if rate < 1 else 0],
            logical_batch.units,
            *(logical_batch.brought or ()),
        )
    style = f"{clipping.style} {clipping.shares} {clipping.adaptive}".encode()
    return [
        _Term("the number of records, or of users", size, _RECORDS),
        _Term("which records the loader covers", records, f"{_RECORDS} Seed a random split alike.", False),
        _Term("the sampling rate", rate, "Give every rank the batch_size over all ranks."),
        _Term("expected_batch_size or loss_reduction", total.divisor, "Pass the same on every rank."),
        _Term("noise_multiplier", noise_multiplier, _SAME),
        _Term("max_grad_norm", clipping.bound, _SAME),
        _Term("which parameters train", digest(total.indices), "Freeze the same on every rank.", False),
        _Term("the clipping or its options", digest(list(style)), "Pass the same on every rank.", False),
        _Term("the form of the loop", total.tally is None, "Use `updates` on every rank, or on none.", False),
        _Term("the number of steps so far", stream, "Load a checkpoint on every rank, or on none."),
        _Term(
            "which batch this is, so a record could be counted twice",
            drawn,
            "Take the same batches from the private loader on every rank, with the same num_workers. To look "
            "at a batch on one rank, take it from the original loader. A batch is sorted by length, so each "
            "rank needs the same records too: crop them in __getitem__, and not in a list of its own.",
            False,
        ),
        _Term(
            "the microbatches of this batch",
            digest([total.parts, total.agreed]),
            "Pass the same max_physical_batch_size on every rank, and run every microbatch on each.",
            False,
        ),
    ]
