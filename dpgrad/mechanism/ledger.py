"""What an engine has spent, and how that joins with what a saved state had spent.

Each step is filed under the random name of the optimizer that took it. An optimizer's steps only grow
in number, so of two records under one name the larger holds the smaller. Joining therefore loses no
step and counts none twice, however often and in whatever order states are loaded.
"""

import dataclasses
import warnings
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from dpgrad.accounting import IAccountant
from dpgrad.accounting.base import CYCLES, cycles_of, supposing
from dpgrad.accounting.budget import Budget
from dpgrad.accounting.history import append, checked, of_training, without
from dpgrad.errors import PrivacyError

Steps = Counter[tuple[float, float]]  # By noise multiplier and sample rate.
History = list[tuple[float, float, int]]


@dataclass(frozen=True)
class Setup:
    """What a report says about the run, apart from its history."""

    sampling: str
    dataset_size: int
    max_grad_norm: float
    clipping: str
    secure_mode: bool
    loss_checked: bool = False  # In every step. A state that lacks this is from before the check existed.
    max_records_per_user: int | None = None  # If the units are users. `dataset_size` then counts those.
    # `CYCLES`
    noise_bands: int = 1
    noise_window: int = 1
    noise_bins: int = 1

    @property
    def by_users(self) -> bool:
        return self.max_records_per_user is not None

    def after(self, earlier: "Setup | None") -> "Setup":
        """For a history that began under `earlier`, or unknown settings: it claims what holds for both."""
        secure = self.secure_mode and earlier is not None and earlier.secure_mode
        sampling = self.sampling if earlier is None or earlier.sampling == "poisson" else earlier.sampling
        checked = self.loss_checked and earlier is not None and earlier.loss_checked
        most = self.max_records_per_user
        most = most and max(most, (earlier and earlier.max_records_per_user) or 0)
        return dataclasses.replace(
            self,
            sampling=sampling,
            secure_mode=secure,
            loss_checked=checked,
            max_records_per_user=most,
            **dict[str, Any](cycles_of(self, earlier)),
        )


@dataclass(frozen=True)
class Spent:
    """A ledger as it was saved. `history` is None if the optimizer had no engine."""

    history: History | None
    by_optimizer: dict[str, History] = dataclasses.field(default_factory=dict)
    streams: int = 0
    draws: int = 0
    budget: Budget | None = None
    setup: Setup | None = None
    other_data: tuple[dict[str, Any], ...] = ()

    def without(self, names: Collection[str]) -> "Spent":
        """Without the runs of these names."""
        if not (gone := [steps for name, steps in self.by_optimizer.items() if name in names]):
            return self
        kept = {name: steps for name, steps in self.by_optimizer.items() if name not in names}
        return dataclasses.replace(self, history=without(self.history or [], gone), by_optimizer=kept)


class Ledger:
    """Also numbers the noise streams and the logical batches, so that no number serves twice.

    A pickled engine holds one, so its attributes are part of a stored format, in which a
    logical batch is called a draw.
    """

    other_data: tuple[dict[str, Any], ...] = ()  # Earlier training that is said to concern other people.
    _suspended: Mapping[str, tuple[float, float]] = MappingProxyType({})  # Each such step's real setting.
    _reinstated: Mapping[str, tuple[float, float]] = MappingProxyType({})
    _own_steps = 0  # Those that `spend` recorded.
    _tally: tuple[object, int] = None, 0  # How the history ended when its steps were last counted, and those.

    def __init__(self, accountant: IAccountant | None = None) -> None:
        self.accountant = accountant
        self.budget: Budget | None = None
        self.setup: Setup | None = None
        self._by_optimizer: dict[str, Steps] = {}
        self._streams = 0
        self._draws_used = 0  # Up to the last one stepped on. Loader workers draw ahead of that.
        self._draws_begun = 0

    def next_batch_number(self) -> int:
        number = max(self._draws_begun, self._draws_used, self._updates)
        self._draws_begun = number + 1
        return number

    @property
    def next_stream(self) -> int:
        return max(self._streams, self._updates)

    @property
    def brought_steps(self) -> int:
        """Those that were taken elsewhere."""
        return self.steps - self._own_steps

    @property
    def _updates(self) -> int:
        """A history may come without its streams' and draws' numbers. They were below this."""
        steps = self._known_steps()
        return steps if steps == self._own_steps else steps + (self.cycle - 1) * (steps - self._own_steps)

    def _known_steps(self, more: int = 0) -> int:
        """`steps`, without a walk through a schedule's long history. `more` were just recorded here."""
        history = [] if self.accountant is None else self.accountant.history
        end, (known, steps) = (id(history), len(history), history[-1:]), self._tally
        self._tally = end, steps + more if more or end == known else self.steps
        return self._tally[1]

    def allows(self, noise_multiplier: float, rate: float) -> bool:
        """Whether one more such step stays within the budget."""
        accountant, budget = self.accountant, self.budget
        for real in self._suspended.values():  # Another run's, such as the other half of a GAN.
            assert accountant is not None
            accountant = supposing(accountant, _with_one_changed(accountant.history, (0.0, real[1]), real))
        return accountant is None or budget is None or budget.allows(accountant, noise_multiplier, rate)

    def require_budget(self, noise_multiplier: float, rate: float) -> None:
        """Refuse a step that would go past the budget."""
        if (budget := self.budget) is not None and not self.allows(noise_multiplier, rate):
            cycles = " (a cycle of correlated noise is one, even if it was cut short)" * (self.cycle > 1)
            raise PrivacyError(
                f"The privacy budget (epsilon {budget.epsilon:g} at delta {budget.delta:g}) is used up after "
                f"{self.steps} steps{cycles}, so this step was not taken. Stop here, or call "
                "make_private_with_epsilon again with a larger target_epsilon, which then covers the steps "
                "so far too."
            )

    def require_unit(self, *, by_users: bool) -> None:
        """Refuse steps that protect another unit than this ledger's. Neither kind bounds the other."""
        if self.setup is not None and self.setup.by_users != by_users:
            ours, theirs = ("single records", "users") if by_users else ("users", "single records")
            raise PrivacyError(
                f"Steps that protect {theirs} cannot be accounted together with steps that protect {ours}: "
                "no epsilon would hold for both. Pass user_ids to every run that shares an engine, a model "
                "or a checkpoint, and to each evaluation, or to none. To start afresh on other people's "
                "records, use a new engine, and call its account_for(model, disjoint_data=True)."
            )

    def require_joinable(self, other: Spent) -> None:
        if other.history:
            self.require_unit(by_users=other.setup is not None and other.setup.by_users)

    def spend(self, name: str, noise_multiplier: float, rate: float) -> None:
        """Record a step, or a whole cycle of correlated noise at its first step."""
        if self.accountant is not None:
            self._known_steps()
            self.accountant.step(noise_multiplier=noise_multiplier, sample_rate=rate)
            self._known_steps(1)
            self._by_optimizer.setdefault(name, Counter())[noise_multiplier, rate] += 1
            self._own_steps += 1

    def take_stream(self, batch_number: int) -> int:
        """The number of the noise stream for a step on this logical batch. Neither is ever used again."""
        stream = self.next_stream
        self._streams, self._draws_used = stream + 1, max(self._draws_used, batch_number + 1)
        return stream

    @property
    def cycles(self) -> dict[str, int]:
        """Also of the steps that were put into the accountant."""
        return cycles_of(self.accountant, self.setup)

    @property
    def cycle(self) -> int:
        """The most updates for which one step of the history stands."""
        cycles = self.cycles
        return max(cycles["noise_bands"], cycles["noise_bins"])

    def note_cycles(self, cycles: Mapping[str, int]) -> None:
        if cycles and self.accountant is not None:
            vars(self.accountant).update(cycles_of(self.accountant, cycles))

    def begin(self, setup: Setup) -> None:
        """The next steps are taken under `setup`."""
        if self.steps:
            self.require_unit(by_users=setup.by_users)
        self.setup = setup.after(self.setup) if self.steps else setup

    @property
    def foreign_steps(self) -> int:
        """Those that were put into the accountant, so that nothing is known of them but their noise."""
        steps = _counted(self.history)
        return (steps - _total(self._by_optimizer.values())).total()

    @property
    def history(self) -> History:
        return [] if self.accountant is None else list(self.accountant.history)

    @property
    def training_history(self) -> History:
        """Without the evaluations."""
        return of_training(self.history, self.runs)

    @property
    def runs(self) -> dict[str, History]:
        return {name: _listed(steps) for name, steps in self._by_optimizer.items()}

    def void(self, name: str) -> bool:
        """The steps under this name have turned out unsound, so they count as without noise. True if any."""
        self.reinstate(name)
        if self.accountant is None or not (own := self._by_optimizer.get(name)):
            return False
        bare = [(0.0, rate, count) for _, rate, count in _listed(own)]
        self.accountant.history = _listed(_counted(self.history) - own) + bare
        self._by_optimizer[name] = _counted(bare)
        self.note_unchecked()
        return True

    def suspend(self, name: str) -> None:
        """A step under this name may be unsound. It counts as without noise, unless `reinstate` follows."""
        if name not in self._suspended and (own := self._by_optimizer.get(name)):
            real = next(reversed(own))
            self._suspended = {**self._suspended, name: real}
            self._relabel(name, real, (0.0, real[1]))

    @property
    def suspended(self) -> Collection[str]:
        return self._suspended.keys()

    def reinstate(self, name: str) -> None:
        if (real := self._suspended.get(name)) is not None:
            self._suspended = {other: step for other, step in self._suspended.items() if other != name}
            self._reinstated = {**self._reinstated, name: real}
            self._relabel(name, (0.0, real[1]), real)

    def _relabel(self, name: str, old: tuple[float, float], new: tuple[float, float]) -> None:
        assert self.accountant is not None
        self.accountant.history = _with_one_changed(self.history, old, new)
        self._by_optimizer[name] = self._by_optimizer[name] - Counter([old]) + Counter([new])

    def note_unchecked(self) -> None:
        """A step was taken whose loss is not shown to be a sum of per-record terms."""
        self.setup = self.setup and dataclasses.replace(self.setup, loss_checked=False)

    def saved(self) -> dict[str, Any]:
        setup = None if self.setup is None else dataclasses.asdict(self.setup)
        most = setup and setup.pop("max_records_per_user")
        setup = setup and {name: value for name, value in setup.items() if name not in CYCLES}
        return {
            "history": None if self.accountant is None else checked(self.accountant.history),
            "by_optimizer": self.runs,
            "streams": self._streams,
            "draws": self._draws_used,
            "budget": self.budget and {"epsilon": self.budget.epsilon, "delta": self.budget.delta},
            "setup": setup,
            # Beside the setup, where an older reader passes them by.
            "loss_checked": bool(setup and setup.pop("loss_checked")),
            **({"max_records_per_user": most} if most else {}),
            **{name: count for name, count in self.cycles.items() if count > 1},
            **({"other_data": list(self.other_data)} if self.other_data else {}),
        }

    def inherit(self, histories: Iterable[Spent]) -> int:
        """Join them, and count the new steps. Budgets stay behind, and so do runs on other people's data."""
        found, known = [spent for spent in histories if spent.streams or spent.history], self.steps
        entries = [*self.other_data, *(entry for spent in found for entry in spent.other_data)]
        others = {name for entry in entries for name in entry.get("runs", ())}
        for spent in found:
            if (rest := spent.without(others)).history or not spent.history:
                self.join(dataclasses.replace(rest, budget=None))
        return self.steps - known

    def join(self, other: Spent) -> None:
        """Add what `other` spent and this ledger has not seen. A budget that was asked for here stays."""
        self.require_joinable(other)
        self.other_data += tuple(entry for entry in other.other_data if entry not in self.other_data)
        self._streams = max(self._streams, other.streams)
        self._draws_used = max(self._draws_used, other.draws)
        if self.accountant is None:
            return
        if other.history is not None:
            history, named = other.history, dict(other.by_optimizer)
            for name, real in self._reinstated.items() if other.setup and other.setup.loss_checked else ():
                bare = 0.0, real[1]  # It may have been saved while that step was suspended.
                if _counted(named.get(name, []))[bare] == 1:
                    history, named[name] = (_with_one_changed(h, bare, real) for h in (history, named[name]))
            self._join_steps(self.accountant, history, named)
        self.budget = self.budget or other.budget
        self.setup = self.setup or other.setup
        if self.setup and other.history:
            self.setup = self.setup.after(other.setup)
            self.note_cycles(cycles_of(self.setup))
        if other.history is None and other.streams:
            warnings.warn(
                f"The loaded state took {other.streams} steps without a PrivacyEngine. Their sampling is "
                "unknown, so this engine's epsilon does not cover them.",
                stacklevel=2,
            )

    def _join_steps(self, accountant: IAccountant, history: History, named: dict[str, History]) -> None:
        """Steps without a name (from Opacus, or put in the accountant by hand) are matched by setting."""
        here, there = _counted(accountant.history), _counted(history)
        theirs = {name: _counted(steps) for name, steps in named.items()}
        unnamed = here - _total(self._by_optimizer.values())
        if unnamed == there:  # The same state went into the accountant already.
            unnamed = Counter()
        unnamed |= there - _total(theirs.values())
        for name, steps in theirs.items():
            self._by_optimizer[name] = self._by_optimizer.get(name, Counter()) | steps
        missing = _total(self._by_optimizer.values()) + unnamed - here
        joined = list(accountant.history)
        for sigma, rate, count in [*history, *_listed(missing)]:
            if taken := min(count, missing[sigma, rate]):
                missing[sigma, rate] -= taken
                before = joined.pop()[2] if joined and tuple(joined[-1][:2]) == (sigma, rate) else 0
                joined.append((sigma, rate, before + taken))
        accountant.history = joined

    @property
    def steps(self) -> int:
        return 0 if self.accountant is None else len(self.accountant)


def _with_one_changed(history: History, old: tuple[float, float], new: tuple[float, float]) -> History:
    """The last step with the `old` noise multiplier and rate has the `new` ones."""
    last = max((place for place, run in enumerate(history) if tuple(run[:2]) == old), default=None)
    changed: History = []
    for place, (sigma, rate, count) in enumerate(history):
        for run in [(sigma, rate, count - 1), (*new, 1)] if place == last else [(sigma, rate, count)]:
            if run[2]:
                append(changed, run)
    return changed


def _counted(history: History) -> Steps:
    steps: Steps = Counter()
    for sigma, rate, count in history:
        steps[sigma, rate] += count
    return +steps


def _listed(steps: Steps) -> History:
    return [(sigma, rate, count) for (sigma, rate), count in steps.items()]


def _total(parts: Iterable[Steps]) -> Steps:
    return sum(parts, Counter())
