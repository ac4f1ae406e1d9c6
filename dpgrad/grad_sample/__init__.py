"""Each record's gradient, from a model's ordinary forward and backward passes. Privacy is not its job."""

from dpgrad.grad_sample.module import GradSampleModule
from dpgrad.grad_sample.validator import ModuleValidator

__all__ = ["GradSampleModule", "ModuleValidator"]
