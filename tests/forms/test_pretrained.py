"""A pretrained Llama on real text, whose tokens are far more alike than random ones."""

import pytest
import torch
import transformers

from dpgrad.forms import OuterForm
from dpgrad.mechanism.clipping import safe_norms
from tests.support.interpreter import gpu_path
from tests.support.ranks import ROOT

NAME = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture(scope="module")
def factors():
    """Each Linear's backprops and inputs for one record of 256 tokens."""
    text, found = (ROOT / "LICENSE").read_text(encoding="utf-8"), []
    ids = transformers.AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids[:, 100:356]
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)

    def keep(layer, inputs, output):
        output.register_hook(lambda backprops: found.append((backprops, inputs[0].detach())))

    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(keep)
    model(ids, labels=ids).loss.backward()
    return found


def assert_allowance_is_small(forms):
    squares, magnitudes = (torch.cat(side) for side in zip(*(f._measures() for f in forms), strict=True))
    safe = safe_norms(squares, magnitudes.square()).square()
    assert (safe >= squares).all() and (safe <= 1.01 * squares).all()


def test_the_rounding_allowance_is_below_a_hundredth_of_each_layers_squared_norm(factors):
    forms = [OuterForm(*pair) for pair in factors]
    assert_allowance_is_small(form for form in forms if form._cheapest() is form)
    pytest.importorskip("triton")
    for use_kernels in (False, True):
        with gpu_path(use_kernels=use_kernels) as device:
            chosen = factors[1::16] if use_kernels else factors  # The interpreter is slow.
            forms = [OuterForm(*(factor.to(device, torch.bfloat16) for factor in pair)) for pair in chosen]
            assert_allowance_is_small(form for form in forms if form._cheapest() is form)
