"""Privacy accounting for the Poisson-subsampled Gaussian mechanism. NumPy and SciPy only."""

from dpgrad.accounting.accountants import PLDAccountant, PRVAccountant, RDPAccountant
from dpgrad.accounting.base import IAccountant
from dpgrad.accounting.calibration import get_noise_multiplier
from dpgrad.accounting.registry import create_accountant, register_accountant

__all__ = [
    "IAccountant",
    "PLDAccountant",
    "PRVAccountant",
    "RDPAccountant",
    "create_accountant",
    "get_noise_multiplier",
    "register_accountant",
]
