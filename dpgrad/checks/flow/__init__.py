"""Follows the records through torch's operations, by structure and never by their values.

A followed tensor has a `Trace`, which says for each of its entries whose it is. `owners.py` has that algebra.
`arithmetic.py`, `moves.py` and `collectives.py` apply it to each of torch's operators, which the `Follower`
shows them. When backward starts, `verdict.py` asks whether the loss is still a sum of per-record terms, and
`weights.py` whether each record's weight in it is free of the others.

An operator without a rule loses the records, and nothing is shown of a loss that depends on its result.
`watch.py` shows them the user's code, `recipes.py` has the rule for values that leave torch, and
`by_place.py` that for a row's place.
"""

from dpgrad.checks.flow import watch
from dpgrad.checks.flow.follower import Follower
from dpgrad.checks.flow.scope import Memory, Program, Scope, Verdict
from dpgrad.checks.flow.trace import Trace, set_trace, trace_of

__all__ = [
    "Follower",
    "Memory",
    "Program",
    "Scope",
    "Trace",
    "Verdict",
    "set_trace",
    "trace_of",
    "watch",
]
