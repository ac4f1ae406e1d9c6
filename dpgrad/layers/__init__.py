"""The registry of per-record gradient rules, and one file of rules per layer family.

To add a rule:

1. Write `f(layer, activations, backprops)`, which gives a form for each trainable parameter. `activations`
   lists the layer's inputs, `backprops` is the gradient at its output, and both have the records first.
   `linear.py` is the model to follow. A `DenseForm` of `[records, *shape]` always serves.
2. Decorate it with `built_in`, whose `input_dims` is the fewest dimensions that its input can have. It serves
   only a layer whose parameters are `weight` and perhaps `bias`. If its file is new, import that below.
3. In tests/layers/test_rules.py, call `assert_rule` under Hypothesis, over the layer's options.
4. List it in docs/layers.md.
"""

from dpgrad.layers import (  # noqa: F401
    convolution,
    embedding,
    experts,
    linear,
    look_alikes,
    normalization,
    rms_norm,
)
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
