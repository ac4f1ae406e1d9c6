"""Taps a model's layers, runs one or two passes, and guards the invariants."""

from dpgrad.grad_sample.module import GradSampleModule
from dpgrad.grad_sample.validator import ModuleValidator

__all__ = ["GradSampleModule", "ModuleValidator"]
