"""What was spent stays with the model that it was spent on, whichever engine or optimizer comes next.

The ledger is an attribute of each module that has a trainable parameter in it, so it also goes with a part
that joins another model. In a copy or a pickle it is the privacy state's text, which loads without dpgrad.
"""

from typing import Any

from torch import nn

from dpgrad import marks
from dpgrad.accounting import PLDAccountant
from dpgrad.mechanism.ledger import Ledger, Spent
from dpgrad.training import privacy_state


class _Link:
    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger

    def text(self) -> str:
        return privacy_state.encoded(self.ledger, None)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self.text(),)


def tie(model: nn.Module, ledger: Ledger) -> None:
    """From now on `ledger` answers for the model. It must have inherited from it."""
    link = _Link(ledger)
    for module in model.modules():
        if (
            module is model
            or marks.SPENT in vars(module)
            or any(parameter.requires_grad for parameter in module.parameters())
        ):
            vars(module)[marks.SPENT] = link


def ledger_for(model: nn.Module) -> Ledger:
    """For an optimizer that has no engine: the model's ledger, or a new one."""
    links = marks.spent_on(model)
    if len(links) == 1 and isinstance(link := links[0], _Link):
        return link.ledger
    ledger = Ledger(PLDAccountant())
    ledger.inherit(spent_on(model))
    return ledger


def spent_on(model: nn.Module, apart_from: Ledger | None = None) -> list[Spent]:
    """In its own training. What came with weights that it loaded is `checkpoint/carried.py`'s."""
    links = (link for link in marks.spent_on(model) if isinstance(link, str) or link.ledger is not apart_from)
    return [privacy_state.decoded(text)[0] for text in marks.texts_of(links)]
