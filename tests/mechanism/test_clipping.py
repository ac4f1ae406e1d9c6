import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dpgrad.mechanism.clipping import STYLES, clip_factors

norms = st.one_of(st.floats(0, 1e12), st.sampled_from([torch.nan, torch.inf]))


@pytest.mark.parametrize("style", STYLES)
@given(st.lists(st.tuples(norms, norms), min_size=1, max_size=4), st.floats(1e-6, 1e6))
def test_no_record_exceeds_the_bound(style, records, bound):
    norms_LB = torch.tensor(records, dtype=torch.float64).T
    shares = torch.tensor([0.6, 0.8], dtype=torch.float64) if style == "per_layer" else None
    factors_LB, _ = clip_factors(style, bound, shares, norms_LB**2, norms_LB**2)
    finite_B = norms_LB.isfinite().all(0)
    assert ((factors_LB * norms_LB).norm(dim=0)[finite_B] <= bound * (1 + 1e-12)).all()
    assert (factors_LB[:, ~finite_B] == 0).all()
