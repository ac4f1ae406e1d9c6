"""Settings for a run, from public facts alone. docs/planning.md has the runs to which the rules are fitted.

A run's *noise* is the deviation that is left in a coordinate of its gradient, averaged over all its steps, in
units of the bound. If it is independent, that is the multiplier over the batch and the root of the steps.

- The steps are one over the root of that noise: the less there is, the more steps can make use of it. A
  model from scratch has further to go, and gets four times as many.
- The batch follows from those steps and the compute.
- The noise fills Adam's second moment, so each weight takes a random walk of about the learning rate times
  the root of the steps. The learning rate keeps that walk at a share of the weights' own size.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from dpgrad.accounting.goal import BYTES_TO_TRAIN, LONGEST_RUN, USUAL_WINDOW, Goal, bands_that_fit
from dpgrad.accounting.history import default_delta, require_delta
from dpgrad.errors import require_choice, require_count, require_number

_EPOCHS = {"head": 30, "lora": 3, "all": 3, "scratch": 30}
_FEWEST_STEPS, _MORE_FROM_SCRATCH = 10, 4
_USUAL_PARAMETERS, _USUAL_WEIGHT_SIZE = 1e8, 0.05
_LONGEST_WALK = 1.0  # Of a weight in a hidden layer. Beyond it even the smallest networks saturate.
# Correlated noise gains less than its error promises, so that counts for more. Bands cost memory too.
_FOR_A_WINDOW, _FOR_BANDS = 1.5, 1.65


@dataclass(frozen=True)
class TrainingPlan:
    """What `plan` gives. The learning rate is for Adam or AdamW.

    Attributes:
        delta: For `target_delta`.
        batch_size: The expected records, or users, in a step, over all ranks.
        steps: The number of updates.
        epochs: The passes over the data that these make.
        noise_bands: For `make_private_with_epsilon`.
        noise_window: For `make_private_with_epsilon`.
        max_grad_norm: For `make_private_with_epsilon`.
        lr: The highest learning rate.
        warmup_steps: The steps in which the rate rises to that. It then falls linearly to 0.
        noise_multiplier: The one that meets the budget, if nothing else is spent from it.
        noise: The deviation that is left in the gradient's mean over the run, in units of the bound. Of two
            plans for one task, that with less can learn more.
    """

    delta: float
    batch_size: int
    steps: int
    epochs: float
    noise_bands: int
    noise_window: int
    max_grad_norm: float
    lr: float
    warmup_steps: int
    noise_multiplier: float
    noise: float


def plan(
    dataset_size: int,
    epsilon: float,
    trained: str = "all",
    *,
    delta: float | None = None,
    epochs: float | None = None,
    batch_size: int | None = None,
    steps: int | None = None,
    parameters: float | None = None,
    weight_size: float | None = None,
    memory: float | None = None,
    correlated: bool = True,
) -> TrainingPlan:
    """Recommend a private run's settings. It sees no record, and so spends nothing. See docs/planning.md.

    Args:
        dataset_size: The number of records, or of users if those are protected.
        epsilon: The budget.
        trained: `"head"` for a linear layer on frozen features of unit length, `"lora"`, `"all"` for other
            weights of a pretrained model, or `"scratch"` for a model that starts from random ones.
        delta: By default 1e-5, or a tenth of one over `dataset_size` if that is smaller.
        epochs: The compute at hand, in passes over the data. By default 3, or 30 for a head and from scratch.
        batch_size: Keep this one, and plan the rest.
        steps: Keep this many, and plan the rest.
        parameters: The number that are trained. Larger models get a lower learning rate.
        weight_size: The root mean square of the starting model's weight matrices, which the learning rate
            follows. By default 0.05.
        memory: The bytes of all devices, less those of any frozen weights. Bands need it.
        correlated: Whether a window or bands may be planned. Turn it off for a run that will be resumed.

    Example:
        >>> import dpgrad
        >>> found = dpgrad.plan(10_000, 3, "head")
        >>> found.batch_size, found.steps
        (3614, 83)
    """
    size, budget = require_count("dataset_size", dataset_size), require_number("epsilon", epsilon)
    require_choice("trained", trained, tuple(_EPOCHS))
    delta = default_delta(size) if delta is None else require_delta("delta", delta)
    given = {"epochs": epochs, "parameters": parameters, "weight_size": weight_size, "memory": memory}
    for name, value in given.items():
        if value is not None:
            require_number(name, value)
    most_bands = _most_bands(parameters, memory)
    batch_size, steps = _shape(size, budget, delta, trained, epochs, batch_size, steps)
    goal = Goal(budget, delta, batch_size / size, steps)
    kinds = _kinds_of_noise(goal, most_bands) if correlated and steps <= LONGEST_RUN else [_noise(goal)]
    noise = min(kinds, key=lambda kind: kind.harm)
    return TrainingPlan(
        delta=delta,
        batch_size=batch_size,
        steps=steps,
        epochs=steps * batch_size / size,
        noise_bands=noise.bands,
        noise_window=noise.window,
        max_grad_norm=0.1 if trained == "head" else 1.0,
        lr=learning_rate(goal, noise.bands, noise.window, trained, parameters, weight_size),
        warmup_steps=warmup_for(steps),
        noise_multiplier=noise.multiplier,
        noise=_noise_left(goal.run(1)[0], batch_size, steps) * noise.harm / goal.error(1),
    )


def warmup_for(steps: int) -> int:
    return steps // 10


def learning_rate(
    goal: Goal, bands: int, window: int, trained: str, parameters: float | None, weight_size: float | None
) -> float:
    """Adam divides by each step's noise. Of the room that a lower error leaves, only the root is taken."""
    own, independent = _noise(goal, bands, window), _noise(goal)
    room = own.each_step / independent.each_step * math.sqrt(independent.error / own.error)
    return float(f"{_walk(trained, parameters, weight_size) / math.sqrt(goal.steps) * room:.2g}")


def _walk(trained: str, parameters: float | None, weight_size: float | None) -> float:
    """The learning rate times the root of the steps, under independent noise."""
    size = weight_size or _USUAL_WEIGHT_SIZE
    if trained == "head":
        return 2.5
    if trained == "lora":  # Both of an adapter's matrices walk, and the weight gets their product.
        return 0.1 * math.sqrt(size)
    share = 1.0 if trained == "scratch" else 0.08  # Random weights have nothing to lose.
    walk = share * size * (_USUAL_PARAMETERS / (parameters or _USUAL_PARAMETERS)) ** (1 / 3)
    return min(walk, _LONGEST_WALK)


def _noise_left(multiplier: float, batch_size: int, steps: int) -> float:
    return multiplier / (batch_size * math.sqrt(steps))


def _shape(
    size: int,
    epsilon: float,
    delta: float,
    trained: str,
    epochs: float | None,
    batch_size: int | None,
    steps: int | None,
) -> tuple[int, int]:
    """The batch size and the steps. Steps alone leave the batch as planned, so that few make a short run."""
    if None not in (epochs, batch_size, steps):
        raise ValueError("Two of epochs, batch_size and steps decide the third. Leave one out.")
    if steps is not None:
        steps = require_count("steps", steps)
    seen = size * (epochs or _EPOCHS[trained])

    def batch_for(count: float) -> int:
        return min(max(round(seen / count), 1), size)

    if batch_size is not None:
        if require_count("batch_size", batch_size) > size:
            raise ValueError(f"batch_size={batch_size} is above dataset_size={size}. Lower it.")
        return int(batch_size), steps or max(round(seen / batch_size), 1)
    if steps is not None and epochs is not None:
        return batch_for(steps), steps
    count = math.isqrt(size)
    for _ in range(3):  # The noise depends only a little on the steps, so this settles at once.
        batch = batch_for(count)
        noise = _noise_left(Goal(epsilon, delta, batch / size, count).run(1)[0], batch, count)
        count = max(round((_MORE_FROM_SCRATCH if trained == "scratch" else 1) * noise**-0.5), _FEWEST_STEPS)
    batch = batch_for(count)
    return batch, steps or max(round(seen / batch), 1)


class _Noise(NamedTuple):
    bands: int
    window: int
    multiplier: float
    error: float  # In the running sums.
    each_step: float

    @property
    def harm(self) -> float:
        return self.error * (_FOR_BANDS if self.bands > 1 else _FOR_A_WINDOW if self.window > 1 else 1)


def _noise(goal: Goal, bands: int = 1, window: int = 1) -> _Noise:
    if window == 1:
        return _Noise(bands, 1, goal.run(bands)[0], goal.error(bands), goal.deviation(bands))
    multiplier = goal.windowed_run()[0]
    each_step = multiplier * math.hypot(*goal.window(window).weights)
    return _Noise(1, window, multiplier, goal.window_error(window), each_step)


def _kinds_of_noise(goal: Goal, most_bands: int) -> list[_Noise]:
    return [_noise(goal), _noise(goal, window=USUAL_WINDOW), _noise(goal, goal.bands_for("auto", most_bands))]


def _most_bands(parameters: float | None, memory: float | None) -> int:
    if memory is None:
        return 1
    if parameters is None:
        raise ValueError("What fits into the memory depends on the model. Give its parameters too.")
    if (needed := BYTES_TO_TRAIN * parameters) > memory:
        raise ValueError(
            f"Training {parameters:.3g} parameters with Adam takes {needed / 1e9:.3g} GB before any "
            f"activations, and the memory is {memory / 1e9:.3g} GB. Train LoRA adapters, or shard the model "
            "over more devices."
        )
    return bands_that_fit(parameters, memory)
