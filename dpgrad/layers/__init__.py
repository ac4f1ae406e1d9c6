"""The registry of per-record gradient rules, and one file of rules per layer family."""

from dpgrad.layers import convolution, embedding, experts, linear, look_alikes, normalization, rms_norm  # noqa: F401
from dpgrad.layers.registry import Rule, rule_for
from dpgrad.layers.samplers import (
    norm_grad_sample,
    register_form_sampler,
    register_grad_sampler,
    register_norm_sampler,
)

__all__ = [
    "Rule",
    "norm_grad_sample",
    "register_form_sampler",
    "register_grad_sampler",
    "register_norm_sampler",
    "rule_for",
]
