"""What was spent stays with the model that it was spent on, whichever engine or optimizer comes next.

The ledger is an attribute of each module that has a trainable parameter in it, so it also goes with a part
that joins another model. In a copy or a pickle it is the privacy state's text, which loads without dpgrad.
"""

import dataclasses
from typing import Any

from torch import nn

from dpgrad.accounting import PLDAccountant
from dpgrad.mechanism.ledger import Ledger, Spent
from dpgrad.training import privacy_state

_ATTRIBUTE = "_privacy_spent"


class _Link:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (privacy_state.encoded(self.ledger, None),)


def tie(model: nn.Module, ledger: Ledger) -> None:
    """From now on `ledger` answers for the model. It must have inherited from it."""
    link = _Link(ledger)
    for module in model.modules():
        if (
            module is model
            or _ATTRIBUTE in vars(module)
            or any(parameter.requires_grad for parameter in module.parameters())
        ):
            vars(module)[_ATTRIBUTE] = link


def inherit(ledger: Ledger, model: nn.Module) -> int:
    """Add the steps that the model took under other ledgers, and count the new ones. Budgets stay behind."""
    known = ledger.steps
    for spent in _spent_on(model, apart_from=ledger):
        if spent.streams or spent.history:
            ledger.join(dataclasses.replace(spent, budget=None))
    return ledger.steps - known


def is_tied(model: nn.Module) -> bool:
    return bool(_links(model))


def ledger_for(model: nn.Module) -> Ledger:
    """For an optimizer that has no engine: the ledger of the one that the model had, if it had one."""
    links = _links(model)
    if len(links) == 1 and isinstance(link := links[0], _Link) and link.ledger.accountant is not None:
        return link.ledger
    accounted = any(spent.history for spent in _spent_on(model))
    ledger = Ledger(PLDAccountant() if accounted else None)
    inherit(ledger, model)
    return ledger


def _links(model: nn.Module) -> list[_Link | str]:
    return list(dict.fromkeys(vars(m)[_ATTRIBUTE] for m in model.modules() if _ATTRIBUTE in vars(m)))


def _spent_on(model: nn.Module, apart_from: Ledger | None = None) -> list[Spent]:
    return [
        privacy_state.decoded(link if isinstance(link, str) else privacy_state.encoded(link.ledger, None))[0]
        for link in _links(model)
        if isinstance(link, str) or link.ledger is not apart_from
    ]
