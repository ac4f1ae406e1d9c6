"""The mean of a bounded metric over private units, as one Gaussian mechanism on all of them.

Each record is collated and run alone, so none can change another's value. The number of units is public.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader

from dpgrad.accounting.history import EVALUATION
from dpgrad.checks.flow import watch
from dpgrad.checks.tracker import first_tracker
from dpgrad.distributed import Hosts, Topology
from dpgrad.errors import PrivacyError, require_number
from dpgrad.generators import generators_of, seeded
from dpgrad.mechanism.ledger import Ledger, Setup
from dpgrad.mechanism.noise import add_noise
from dpgrad.mechanism.randomness import Randomness, new_secret
from dpgrad.mechanism.sampling import Population
from dpgrad.training.fetching import Fetcher, Request
from dpgrad.training.loader import on_device
from dpgrad.training.records import population_of
from dpgrad.training.user_ids import by_users

DEFAULT_NOISE = 10.0
MOST_LOSS = 10.0  # Of a held-out record, in the command and the trainers.


@dataclasses.dataclass(frozen=True)
class Estimate:
    """What `engine.evaluate` gives.

    Attributes:
        mean: The mean of the metric over the units, with noise. It may lie outside the bounds.
        standard_error: The standard deviation of that noise.
    """

    mean: float
    standard_error: float


def evaluate(
    ledger: Ledger,
    metric_fn: Callable[[Any, Any], Any],
    loader: DataLoader[Any],
    model: nn.Module,
    bounds: tuple[float, float],
    noise_multiplier: float,
    *,
    user_ids: Any,
    secure: bool,
    secret: tuple[bytes, str] | None = None,
) -> Estimate:
    """Every rank of a parallel model calls it. Ranks that only have copies of a model pass one `secret`."""
    if not (len(bounds) == 2 and -math.inf < bounds[0] < bounds[1] < math.inf):
        raise ValueError(f"bounds must be two finite numbers, the lower first, but are {bounds!r}.")
    require_number("noise_multiplier", noise_multiplier)
    tracker = first_tracker(model.parameters())
    topology = Topology(model) if tracker is None else tracker.topology
    units = population_of(loader, repeats=user_ids is not None)
    if user_ids is not None and units.size:
        units = by_users(units, len(loader.dataset), user_ids, units.size)  # type: ignore[arg-type]
    if not units.size:
        raise ValueError("data_loader has no records to evaluate on. Give it some.")
    ledger.require_unit(by_users=units.by_users)
    if not ledger.allows(noise_multiplier, 1.0):
        raise PrivacyError(
            f"This evaluation would go past the privacy budget ({ledger.budget}), so it was not made. Plan "
            "for it with make_private_with_epsilon(evaluations=...), or pass evaluate a larger "
            "target_epsilon."
        )
    randomness = Randomness(*topology.from_first(secret or new_secret()), secure=secure)
    (low, high), hosts = bounds, Hosts(topology, randomness.name)
    if any(least != most for least, most in hosts.extremes([units.digest, low, high, noise_multiplier])):
        raise PrivacyError(
            "The ranks disagree on what to evaluate. Give each all the records, and the same settings."
        )

    with watch.paused(), torch.no_grad(), _in_eval_mode(model):
        values = _values(metric_fn, loader, model, units, topology, randomness)
        middle, reach = (low + high) / 2, (high - low) / 2
        own = sum(np.nan_to_num((each - middle) / reach).clip(-1, 1).mean() for each in values)
        total = topology.total(torch.tensor([own], dtype=torch.float64, device=topology.device)).cpu()
        if ledger.setup is None:
            ledger.begin(
                Setup("poisson", units.size, 1.0, "flat", secure, True, 1 if units.by_users else None)
            )
        ledger.spend(EVALUATION + randomness.name, noise_multiplier, 1.0)
        add_noise([("evaluation", total)], noise_multiplier, randomness)
        return Estimate(middle + reach * float(total) / units.size, reach * noise_multiplier / units.size)


def _values(
    metric_fn: Callable[[Any, Any], Any],
    loader: DataLoader[Any],
    model: nn.Module,
    units: Population,
    topology: Topology,
    randomness: Randomness,
) -> list[Any]:
    """The records' values for each of this rank's units. All ranks call the model equally often."""
    everyone = np.arange(units.size)
    records = units.brought(everyone, randomness.uniforms("records")) or units.records()[:, None].tolist()
    shares = [records[rank :: topology.size] for rank in range(topology.size)]
    own = [record for unit in shares[topology.rank] for record in unit]
    fillers = [units.first] * (max(sum(map(len, share)) for share in shares) - len(own))
    fetcher, found = Fetcher(loader.dataset, loader.collate_fn, None), []
    with seeded(topology.device, generators_of(model.modules()), randomness.seed("chance", topology.rank)):
        for record in own + fillers:
            batch = fetcher[Request([record], randomness.seed("fetching", record))].batch
            value = torch.as_tensor(metric_fn(model, on_device(batch, topology.device)))
            if value.numel() != 1:
                raise TypeError(
                    f"metric_fn gets one record at a time and must give one value, but gave the shape "
                    f"{list(value.shape)}. Return the mean of those."
                )
            found.append(float(value))
    topology.reshard()
    ends = np.cumsum([len(unit) for unit in shares[topology.rank]], dtype=np.int64)
    return np.split(np.array(found), ends)[:-1]


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    """In training mode, a model could keep statistics of the records."""
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
