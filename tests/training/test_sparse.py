"""Sparse tensors in a batch, which can have no alias to carry a mark."""

import pytest
import torch
from torch import nn

from dpgrad import PrivacyError
from tests.checks.test_lengths import made_private
from tests.support import reference
from tests.support.tiny import Net, squares


def sparse(items):
    return torch.stack(items).to_sparse()


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("options", [{}, {"max_physical_batch_size": 3, "pad_batches": True}], ids=str)
@pytest.mark.parametrize("collate", [torch.stack, sparse, lambda items: sparse(items).to_sparse_csr()])
def test_sparse_inputs_from_the_loop_or_the_collate_function_are_exact(collate, options):
    model, items = (
        Net(lambda s, x: s.last(x.to_dense()), last=nn.Linear(4, 2)).double(),
        torch.randn(5, 4).double(),
    )
    expected = reference.clipped_sum(reference.record_gradients(model, squares, {"x": items}), 1.0)
    made = made_private(model, list(items), collate, **options)
    reference.run_epoch(*made, lambda m, b: squares(m, {"x": b.to_sparse()}))
    reference.assert_close({name: 5 * g for name, g in reference.gradients_of(made[0]).items()}, expected)


def test_scaling_by_the_batchs_maximum_is_refused():
    made = made_private(nn.Linear(4, 2), list(torch.rand(5, 4)), sparse)
    with pytest.raises(PrivacyError, match="depends on other records"):
        reference.run_epoch(*made, lambda m, b: m(b.to_dense() / b.to_dense().max()).mean())
