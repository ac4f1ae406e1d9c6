import dp_accounting
import pytest

import dpgrad


@pytest.mark.parametrize(("sigma", "rate", "steps"), [(0.5, 0.0137, 20), (1.1, 0.01, 1000), (10, 1.0, 5)])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (dpgrad.PLDAccountant, dp_accounting.pld.PLDAccountant),
        (dpgrad.RDPAccountant, dp_accounting.rdp.RdpAccountant),
    ],
)
def test_epsilon_matches(ours, theirs, sigma, rate, steps):
    accountant = ours()
    accountant.history = [(sigma, rate, steps)]
    event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(sigma))
    assert accountant.get_epsilon(1e-5) == pytest.approx(
        theirs().compose(event, steps).get_epsilon(1e-5), rel=2e-3
    )
