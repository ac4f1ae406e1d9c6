"""Accountants by name."""

import inspect

from dpgrad.accounting.accountants import PLDAccountant, RDPAccountant
from dpgrad.accounting.base import IAccountant
from dpgrad.errors import require_choice

_ACCOUNTANTS: dict[str, type[IAccountant]] = {
    "pld": PLDAccountant,
    "prv": PLDAccountant,
    "rdp": RDPAccountant,
}


def register_accountant(mechanism: str, accountant: type[IAccountant], force: bool = False) -> None:
    """Give a kind of accountant a name, for wherever one is chosen by name.

    Args:
        mechanism: The name.
        accountant: A subclass of `IAccountant`.
        force: Replace the kind that has this name already.
    """
    if not isinstance(mechanism, str) or not mechanism:
        raise ValueError(f"mechanism must be a name, but is {mechanism!r}.")
    if not (isinstance(accountant, type) and issubclass(accountant, IAccountant)) or inspect.isabstract(
        accountant
    ):
        raise TypeError(
            f"accountant must be a subclass of dpgrad.IAccountant with a get_epsilon, but is {accountant!r}."
        )
    if mechanism in _ACCOUNTANTS and not force:
        raise ValueError(f"The name {mechanism!r} is taken. Choose another, or pass force=True.")
    _ACCOUNTANTS[mechanism] = accountant


def create_accountant(mechanism: str) -> IAccountant:
    """A new accountant, with nothing spent.

    Args:
        mechanism: `"pld"`, `"prv"` (the same), `"rdp"`, or a name given to `register_accountant`.
    """
    if mechanism == "gdp" and mechanism not in _ACCOUNTANTS:
        raise ValueError(
            "The 'gdp' accountant is a central-limit approximation that can understate epsilon. "
            "Use 'pld', which is tight and an upper bound."
        )
    require_choice("accountant", mechanism, tuple(_ACCOUNTANTS))
    return _ACCOUNTANTS[mechanism]()


def name_of(accountant: IAccountant) -> str:
    """The name under which `create_accountant` makes this kind, or else its own `mechanism()`."""
    names = (name for name, kind in _ACCOUNTANTS.items() if kind is type(accountant))
    return next(names, accountant.mechanism())
