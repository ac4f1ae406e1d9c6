"""One call of one of torch's operators, as a rule sees it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from dpgrad.checks.flow import owners as own
from dpgrad.checks.flow import places
from dpgrad.checks.flow.owners import LOST, NOBODY, TOTAL, Owners
from dpgrad.checks.flow.places import Place
from dpgrad.checks.flow.recipes import Note
from dpgrad.checks.flow.scope import Scope
from dpgrad.checks.flow.trace import Cause, Trace
from dpgrad.checks.flow.weights import UNIT, Terms


@dataclass(slots=True)
class Operation:
    """`arguments` go by their names in the operator's schema. `asked` is the function that was called."""

    name: str
    asked: str
    arguments: dict[str, Any]
    outputs: list[Tensor]
    traces: dict[int, Trace]  # By the id of each followed argument.
    scope: Scope
    literals: Sequence[Any]
    tensors: list[Tensor]  # Those among the arguments,
    notes: dict[int, Note | None]  # and by their ids, how each was made.

    def __getitem__(self, name: Any) -> Any:
        return self.arguments.get(name)

    @property
    def first(self) -> Any:
        return next(iter(self.arguments.values()))

    @property
    def out(self) -> Tensor:
        return self.outputs[0]

    def trace(self, value: Any) -> Trace | None:
        return self.traces.get(id(value))

    def owners(self, value: Any, ndim: int | None = None) -> Owners:
        ndim = value.ndim if ndim is None else ndim
        trace = self.traces.get(id(value))
        return own.everywhere(NOBODY, ndim) if trace is None else own.widened(trace.owners, ndim)

    def place(self) -> Place:
        return places.here(self.asked or self.name)

    def dims(self, given: Any, ndim: int) -> list[int]:
        """All of them, if none is given."""
        if given is None or given in ([], ()):
            return list(range(ndim))
        return [dim % ndim for dim in ([given] if isinstance(given, int) else given)] if ndim else []

    def result(self, owners: Owners, terms: Terms = UNIT, **flags: Any) -> Trace:
        """The trace of an output. It takes its cause from the arguments, unless it is worse than they are."""
        sources, varies = list(self.traces.values()), owners.size != 1
        flags.setdefault("ragged", any(source.ragged for source in sources))
        flags.setdefault("sorted_by", next((s.sorted_by for s in sources if s.sorted_by and varies), None))
        kind = flags.pop("kind", "")
        trace = Trace(self.scope, np.asarray(owners), terms, **flags)
        if not trace.is_clean and trace.cause is None:
            worst = min(
                sources, key=lambda source: (source.worst, not (source.cause and source.cause.is_foreign))
            )
            if worst.worst <= trace.worst and worst.cause is not None:
                trace.cause = worst.cause
            else:
                pools = [s.cause for s in sources[::-1] if s.cause and s.worst == TOTAL]
                pool = max(
                    pools, key=lambda cause: (cause.is_foreign, cause.kind == "parameter"), default=None
                )
                trace.cause = Cause(self.place(), pool and pool.place, kind or (pool.kind if pool else ""))
        return trace

    def moved(self, owners: Owners, source: Any = None, **flags: Any) -> Trace:
        """The trace of an output whose entries are those of `source`, or of the first argument."""
        trace = self.trace(self.first if source is None else source)
        return self.result(owners, UNIT if trace is None else trace.terms, **flags)

    def lost(self, ndim: int) -> Trace:
        self.scope.rearranged = True
        return Trace(self.scope, own.everywhere(LOST, ndim), cause=Cause(self.place()))


Rule = Callable[[Operation], Trace | list[Trace | None] | None]
RULES: dict[str, Rule] = {}  # Filled at import, and constant from then on.
_R = TypeVar("_R", bound=Rule)


def rule_for(*names: str) -> Callable[[_R], _R]:
    """A rule gives one trace for each output, or one for all."""

    def register(rule: _R) -> _R:
        RULES.update(dict.fromkeys(" ".join(names).split(), rule))
        return rule

    return register
