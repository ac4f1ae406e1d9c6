"""The best of a random number of private runs, under one epsilon (Papernot and Steinke 2022).

The theorem asks for trials that are independent, that all keep one bound, and whose number stays secret.
So each has a candidate, an engine, random states and memory for its weights of its own, all must plan the
same steps, and nothing that is returned depends on their number. The first trial's plan becomes the rule: it
does not depend on the records, and a search that ends has drawn only among the candidates that share it.

Each engine's history has the search's entry from the start. So whatever it calibrates, enforces, saves or
reports includes the cost of the choice. `accounting/rdp.py` has that cost.
"""

import copy
import dataclasses
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dpgrad.accounting.history import DEFAULT_TRIALS, SEARCH, HistoryEntry, search_entry, without
from dpgrad.checkpoint import carried
from dpgrad.distributed.hosts import from_first_rank
from dpgrad.distributed.topology import local_part
from dpgrad.engine import PrivacyEngine, ledger_of, planned_by
from dpgrad.errors import PrivacyError, require_choice
from dpgrad.generators import generators_of, seeded
from dpgrad.mechanism.ledger import Spent
from dpgrad.mechanism.randomness import Randomness, is_seeded, new_secret
from dpgrad.training import spending
from dpgrad.training.evaluation import Estimate


@dataclasses.dataclass(frozen=True)
class SearchResult:
    """What `search` gives.

    Attributes:
        candidate: The winner's settings.
        model: Its model, whose history includes the search.
        score: Its score.
        epsilon: That of the whole search, at the trials' `target_delta`.
        engine: Its engine, for `report`, `save_checkpoint` and further training.
    """

    candidate: Any
    model: nn.Module = dataclasses.field(repr=False)
    score: float
    epsilon: float
    engine: PrivacyEngine = dataclasses.field(repr=False)


def search(
    train: Callable[[Any, PrivacyEngine], tuple[nn.Module, Any]],
    candidates: Iterable[Any],
    *,
    trials: float = DEFAULT_TRIALS,
    minimize: bool = False,
    public_score: bool = False,
    secure_mode: bool = False,
) -> SearchResult:
    """Train a random number of models, each with a random candidate, and keep the best.

    The `target_epsilon` that `train` gives its engine is that of the whole search, so each trial gets more
    noise than a single run would. Every rank calls this. See docs/search.md.

    Args:
        train: `train(candidate, engine)` builds a new model, calls `engine.make_private_with_epsilon` once,
            trains, and returns the model and its score. All calls must plan the same budget, batch size and
            steps. It must print, log and save nothing, and keep nothing for the next call.
        candidates: The settings to draw from, such as learning rates or dicts.
        trials: The mean number of calls, 3 or more. More cost more noise.
        minimize: The lowest score wins, as for a loss. NaN counts as the worst, also in `engine.evaluate`.
        public_score: The score may be a plain number, because you compute it from public records, or from
            metrics that have noise. Otherwise it must be what `engine.evaluate` returned.
        secure_mode: As for `PrivacyEngine`.

    Example:
        >>> import torch, dpgrad
        >>> loader = torch.utils.data.DataLoader(torch.rand(400, 4), batch_size=200)
        >>> def loss(model, x):
        ...     return model(x).square().mean()
        >>> def train(lr, engine):
        ...     model = torch.nn.Linear(4, 1)
        ...     model, optimizer, _ = engine.make_private_with_epsilon(
        ...         module=model,
        ...         optimizer=torch.optim.SGD(model.parameters(), lr=lr),
        ...         data_loader=loader,
        ...         target_epsilon=3,
        ...         target_delta=1e-5,
        ...         epochs=1,
        ...         evaluations=1,
        ...         max_grad_norm=1.0,
        ...     )
        ...     list(optimizer.updates(loss))
        ...     return model, engine.evaluate(loss, loader, module=model)
        >>> round(dpgrad.search(train, [0.01, 0.1, 1.0], trials=3, minimize=True).epsilon, 2)
        3.0
    """
    entry = search_entry("trials", trials)
    for name, value in (("minimize", minimize), ("public_score", public_score)):
        require_choice(name, value, (True, False))
    if isinstance(candidates, (str, bytes, Mapping, set, frozenset)):  # A set's order differs between ranks.
        raise TypeError(
            f"candidates must be a list with one entry for each setting, but is a "
            f"{type(candidates).__name__}. For a grid, list its points, as with itertools.product."
        )
    if not (choices := list(candidates)):
        raise ValueError("candidates is empty. Give the settings to try.")
    secret = Randomness(*from_first_rank(new_secret()), secure=secure_mode)
    rule = _Rule(SEARCH + secret.name, entry, -1 if minimize else 1, public_score, secure_mode)
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")

    def trial(number: int, pick: int) -> SearchResult:
        # By the program's own seed, the winner's first weights would show how many trials came before it.
        with seeded(device, generators_of([]), secret.seed("trial", number)):
            result = rule.tried(train, choices[pick])
        return dataclasses.replace(result, score=from_first_rank(result.score))

    results = itertools.starmap(trial, enumerate(_drawn(len(choices), entry[1], secret)))
    return max(
        results, key=lambda result: -math.inf if math.isnan(result.score) else rule.sign * result.score
    )


def _drawn(choices: int, trials: float, secret: Randomness) -> list[int]:
    """A Poisson number of independent picks, given that there is one."""
    uniforms, count = secret.uniforms("trials"), 0
    while not count:
        time = 0.0
        while (time := time - math.log(uniforms(1)[0])) < trials:
            count += 1
    return [int(chance * choices) % choices for chance in uniforms(count)]


@dataclasses.dataclass
class _Rule:
    """What every trial of one search must keep to."""

    name: str
    entry: HistoryEntry
    sign: int  # Of a better score.
    public_score: bool
    secure_mode: bool
    trained: weakref.WeakSet[torch.UntypedStorage] = dataclasses.field(default_factory=weakref.WeakSet)
    bands: int | None = None  # What `"auto"` chose, which must not go by the memory that a winner holds.
    start: object = None  # What the first trial's engine had spent when it planned.
    plan: object = None

    def tried(self, train: Callable[[Any, PrivacyEngine], Any], candidate: Any) -> SearchResult:
        engine = _TrialEngine(self)
        ledger = ledger_of(engine)
        model, score = _model_and_score(train(candidate, engine))
        if engine.allowed is None or self.name not in _runs_of(model):
            raise PrivacyError(
                "`train` must train the model that it returns with the engine that it is given, by "
                "engine.make_private_with_epsilon. No other run is counted in the search."
            )
        self.trained.update(_storage(p) for p in model.parameters() if p.requires_grad)
        carried.inherit(ledger, model)
        if without(ledger.history, [engine.allowed]):
            raise PrivacyError(
                "A trial took other steps than it had planned, and the search is accounted by the plan. Keep "
                "the noise multipliers that make_private_with_epsilon has chosen, and use no other engine."
            )
        if not (self.public_score or any(score is estimate for estimate in engine.estimates)):
            raise PrivacyError(
                "`train` returned a score that is not from engine.evaluate. Choosing by a figure of private "
                "records without noise would leak them. Return what engine.evaluate gives. Or, if the score "
                "uses only public records and metrics with noise, pass public_score=True."
            )
        # A trial that stopped early might have gone on, and a loser may have.
        for sigma, rate, count in without(engine.allowed, [ledger.history]):
            for _ in range(count):
                ledger.spend(f"{self.name} unused", sigma, rate)
        carried.remember(ledger, model)
        assert ledger.budget is not None
        epsilon = engine.get_epsilon(ledger.budget.delta)
        value = float(score.mean if isinstance(score, Estimate) else score)
        return SearchResult(candidate, model, value, epsilon, engine.as_plain())

    def require_same(self, start: object, plan: object) -> None:
        if self.plan is None:
            self.start, self.plan = start, plan
        if start != self.start:
            raise PrivacyError(
                "The trials start from weights with different histories, and the search counts only one. "
                "Start each from the same weights, and spend nothing before make_private_with_epsilon."
            )
        if plan != self.plan:
            raise PrivacyError(
                "The candidates plan different steps, and one epsilon is known only for trials that are "
                "accounted alike. Give all the same budget, data, users, batch size, length, kind of noise "
                "and evaluations. To try a shorter run, plan the longest and stop early."
            )


class _TrialEngine(PrivacyEngine):
    """It refuses at once what would spoil the search, so that no training is lost to that."""

    def __init__(self, rule: _Rule) -> None:
        super().__init__(accountant="rdp", secure_mode=rule.secure_mode)
        ledger_of(self).join(Spent([rule.entry], {rule.name: [rule.entry]}))
        self.rule, self.is_planning, self.evaluations = rule, False, 0
        self.allowed: list[HistoryEntry] | None = None  # Its history if it takes all that it has planned.
        self.estimates: list[Estimate] = []

    def make_private(self, **options: Any) -> tuple[Any, ...]:
        if not self.is_planning:
            raise PrivacyError(_ONE_PLAN)
        return super().make_private(**options)

    def make_private_with_epsilon(self, **options: Any) -> tuple[Any, ...]:
        if self.allowed is not None:
            raise PrivacyError(_ONE_PLAN)
        if isinstance(model := options.get("module"), nn.Module):
            self._own_weights(model)
        if is_seeded(options.get("noise_generator")):
            raise PrivacyError("Trials with one seed would share their noise. Leave out noise_generator.")
        if options.get("noise_bands") == "auto" and self.rule.bands is not None:
            options["noise_bands"] = self.rule.bands
        self.is_planning = True
        try:
            made = super().make_private_with_epsilon(**options)
        finally:
            self.is_planning = False
        ledger, self.rule.bands = ledger_of(self), made[1].noise_bands
        assert ledger.setup is not None
        units = ledger.setup.by_users, ledger.setup.sampling
        self.rule.require_same((ledger.history, ledger.runs), (planned_by(self), units))
        self.allowed, self.evaluations = [*ledger.history, *planned_by(self)], options.get("evaluations", 0)
        return made

    def _own_weights(self, model: nn.Module) -> None:
        """A new model may lie over the caller's tensors, as after `load_state_dict(assign=True)`."""
        tensors = [*model.parameters(), *model.buffers()]
        if self.rule.name in _runs_of(model) or any(_storage(t) in self.rule.trained for t in tensors):
            raise PrivacyError(
                "This model, or a weight of it, was trained in an earlier trial, and trials must be "
                "independent. Build it inside `train`, or train a copy.deepcopy of the starting model."
            )
        trained = {_storage(t) for t in tensors if t.requires_grad}
        moved = [t for t in tensors if type(t) in (Tensor, nn.Parameter) and _storage(t) in trained]
        copies = copy.deepcopy([t.data for t in moved])  # Together, so that views stay views.
        for tensor, data in zip(moved, copies, strict=True):
            tensor.data = data
        self.rule.trained.update(_storage(t) for t in tensors if t.requires_grad)

    def evaluate(self, metric_fn: Callable[[Any, Any], Any], *arguments: Any, **options: Any) -> Estimate:
        if len(self.estimates) >= self.evaluations:
            raise PrivacyError(
                f"This trial has planned {self.evaluations} evaluations, and a search is accounted by the "
                "plan. Plan each with make_private_with_epsilon(evaluations=...), before it is made."
            )

        def metric(model: Any, batch: Any) -> Tensor:
            """Otherwise NaN would count as the bounds' middle, and a model that diverged could win."""
            value = torch.as_tensor(metric_fn(model, batch), dtype=torch.float64, device="cpu")
            return value.masked_fill(value.isnan(), -self.rule.sign * math.inf)

        self.estimates.append(super().evaluate(metric, *arguments, **options))
        return self.estimates[-1]

    def as_plain(self) -> PrivacyEngine:
        plain = PrivacyEngine()
        own = ("rule", "is_planning", "allowed", "evaluations", "estimates")
        vars(plain).update({name: value for name, value in vars(self).items() if name not in own})
        return plain


_ONE_PLAN = "A trial of a search is planned for its budget. Call make_private_with_epsilon, and only once."


def _storage(tensor: Tensor) -> torch.UntypedStorage:
    return local_part(tensor.detach()).untyped_storage()


def _runs_of(model: nn.Module) -> set[str]:
    return {
        name
        for spent in (*spending.spent_on(model), *carried.brought_by(model))
        for name in spent.by_optimizer
    }


def _model_and_score(returned: Any) -> tuple[nn.Module, Any]:
    if isinstance(returned, tuple) and len(returned) == 2:
        model, score = returned
        if isinstance(model, nn.Module) and (isinstance(score, Estimate) or hasattr(score, "__float__")):
            return model, score
    parts = returned if isinstance(returned, tuple) else [returned]
    found = ", ".join(type(part).__name__ for part in parts)
    raise TypeError(f"`train` must return the model and its score, but gave: {found}.")
