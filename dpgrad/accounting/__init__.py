"""Privacy accounting for the Poisson-subsampled Gaussian mechanism. NumPy and SciPy only."""

from dpgrad.accounting.accountants import IAccountant, PLDAccountant, RDPAccountant, create_accountant
from dpgrad.accounting.calibration import get_noise_multiplier

__all__ = ["IAccountant", "PLDAccountant", "RDPAccountant", "create_accountant", "get_noise_multiplier"]
