"""What was spent stays with the model that it was spent on, whichever engine or optimizer comes next.

The ledger is an attribute of each module that has a trainable parameter in it, so it also goes with a part
that joins another model. A copy goes on reading it, as an average of the weights may go on following them. In
a pickle it is the privacy state's text, which loads without dpgrad.
"""

from typing import Any

from torch import Tensor, nn

from dpgrad import marks
from dpgrad.accounting import PLDAccountant
from dpgrad.checks.tracker import first_tracker
from dpgrad.distributed.topology import local_part
from dpgrad.forms import wide
from dpgrad.mechanism.ledger import Ledger, Spent
from dpgrad.training import privacy_state


class _Link:
    def __init__(self, ledger: Ledger, *, is_copy: bool = False) -> None:
        self.ledger, self.is_copy = ledger, is_copy
        self.sums: dict[int, Tensor] = {}  # Of each parameter, by its id, when the private run ended.

    def __deepcopy__(self, _: Any) -> "_Link":
        return _Link(self.ledger, is_copy=True)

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


def own_links(model: nn.Module) -> list[_Link]:
    """To the ledgers that answer for this very model."""
    return [link for link in marks.spent_on(model) if isinstance(link, _Link) and not link.is_copy]


def seal(model: nn.Module) -> None:
    """Its private run has ended."""
    sums = _sums_of(model) if (links := own_links(model)) else {}
    for link in links:
        link.sums |= sums


def is_as_trained(model: nn.Module) -> bool:
    """Whether the weights are those of their last private step, as far as their sums show."""
    if not (links := own_links(model)) or first_tracker(model.parameters()) is not None:
        return bool(links)
    sealed = {key: total for link in links for key, total in link.sums.items()}
    return all(key in sealed and float(sealed[key]) == float(now) for key, now in _sums_of(model).items())


def _sums_of(model: nn.Module) -> dict[int, Tensor]:
    plain = ((id(p), local_part(p.detach())) for p in model.parameters())
    return {
        key: part.sum(dtype=wide(part.dtype)).nan_to_num()
        for key, part in plain
        if type(part) is Tensor and part.is_floating_point() and part.element_size() > 1 and not part.is_meta
    }


def ledger_for(model: nn.Module) -> Ledger:
    """For an optimizer that has no engine: the model's ledger, or a new one."""
    if len(marks.spent_on(model)) == 1 and (links := own_links(model)):
        return links[0].ledger
    ledger = Ledger(PLDAccountant())
    ledger.inherit(spent_on(model))
    return ledger


def spent_on(model: nn.Module, apart_from: Ledger | None = None) -> list[Spent]:
    """In its own training. What came with weights that it loaded is `checkpoint/carried.py`'s."""
    links = (link for link in marks.spent_on(model) if isinstance(link, str) or link.ledger is not apart_from)
    return [privacy_state.decoded(text)[0] for text in marks.texts_of(links)]
