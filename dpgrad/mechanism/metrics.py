"""A step's mean loss and its share of clipped units, as further coordinates of its Gaussian mechanism.

One unit moves each of three sums by at most its `_BOUNDS`. Each has the noise with which it takes its
`_SHARES` of the mechanism's precision, 1 / noise_multiplier², and the gradient has the rest. So together they
are one Gaussian mechanism at the accounted multiplier (Andrew et al. 2021, Theorem 1).

| Sum over the units | For |
|---|---|
| The loss's distance from a centre, in radii, clipped to ±1 | the mean loss |
| 1 if that was clipped | the next radius |
| +1/2 if the gradient was clipped, and -1/2 if not | the clipped share |

The centre and the radius come from earlier noised sums alone. They stay on the device, so nothing waits.
"""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dpgrad.distributed import Topology
from dpgrad.kernels import uploaded
from dpgrad.mechanism.noise import add_noise
from dpgrad.mechanism.randomness import Randomness

_BOUNDS, _SHARES = (1.0, 1.0, 0.5), (0.054, 0.008, 0.004)
MORE_NOISE = (1 - sum(_SHARES)) ** -0.5  # On the gradient.

_FIRST_RADIUS = 16.0  # About a centre of 0.
_BEYOND = 0.01  # The share of the units that the radius aims to clip.
_LEAP = 10  # By which it grows while it clips most of them.
_MOST_RADIUS = 50  # In centres. Without it, the radius would follow a falling loss by only 2% a step.


@dataclass
class UnitMetrics:
    """This rank's units so far, with a tensor for each microbatch. None stands for unknown losses."""

    losses: list[Tensor | None] = field(default_factory=list)
    clipped: list[Tensor] = field(default_factory=list)


class Meter:
    def __init__(self) -> None:
        # The centre, the radius, and whether the losses' scale is still to be found.
        self._range: tuple[Tensor, Tensor, Tensor] | None = None

    def noised(
        self,
        tally: UnitMetrics,
        topology: Topology,
        noise: tuple[int, float, Randomness],
        batch_size: float,
    ) -> Tensor:
        """The mean loss, which is NaN if any rank knows none, and the clipped share.

        `noise` has the step's stream and its noise multiplier. `batch_size` is the expected one.
        """
        (stream, multiplier, randomness), device = noise, topology.device
        dtype = torch.float32 if device.type == "mps" else torch.float64
        zero = torch.zeros((), dtype=dtype, device=device)
        self._range = self._range or (zero, zero + _FIRST_RADIUS, zero == 0)
        centre, radius, _ = self._range
        known = [losses for losses in tally.losses if losses is not None]
        if len(known) == len(tally.losses):
            distances = ((torch.cat(known).to(zero) - centre) / radius).nan_to_num(0.0)
            sums = [distances.clamp(-1, 1).sum(), (distances.abs() > 1).sum(dtype=dtype)]
        else:
            sums = [zero + math.nan, zero]
        sums.append((torch.cat(tally.clipped).to(zero) - 0.5).sum())

        stds = [multiplier * bound / share**0.5 for bound, share in zip(_BOUNDS, _SHARES, strict=True)]
        add_noise(
            [(("metrics", stream), normals := torch.zeros(3, dtype=torch.float64, device="cpu"))],
            1,
            randomness,
        )
        noises = uploaded(normals.numpy() * stds, dtype, device)
        shift, beyond, votes = topology.total(torch.stack(sums)).add_(noises).div_(batch_size)

        loss = torch.addcmul(centre, shift, radius)
        self._move(loss.nan_to_num(0.0), beyond, [std / batch_size for std in stds])
        return torch.stack([loss, votes + 0.5])

    def _move(self, loss: Tensor, beyond: Tensor, errors: list[float]) -> None:
        """The noisier a sum is, the less the range goes by it."""
        assert self._range is not None
        centre, radius, searching = self._range
        centre = centre.lerp(loss, 0.15**2 / max(errors[0], 0.15) ** 2)
        size = centre.abs().maximum(radius * min(max(errors[0], 0.01), 0.5))
        growth = (beyond - _BEYOND).mul_(2 * 0.035 / max(errors[1], 0.035)).exp_().clamp_(max=2)
        usual = torch.where(searching, 2 * size, (radius * growth).minimum(_MOST_RADIUS * size))
        missed = beyond > 0.5 + 3 * errors[1]
        self._range = centre, torch.where(missed, _LEAP * radius, usual).clamp(1e-12, 1e12), missed
