"""Drawing logical batches, and splitting them between ranks and into microbatches."""

from dpgrad.sampling.loader import PrivateLoader
from dpgrad.sampling.sampler import Sampler

__all__ = ["PrivateLoader", "Sampler"]
