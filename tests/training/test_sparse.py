"""Sparse tensors in a batch, which can have no alias to carry a mark."""

import pytest
import torch
from torch import nn

from tests.support import reference
from tests.support.tiny import Net, squares
from tests.training.test_lengths import made_private


@pytest.mark.filterwarnings("ignore:The loss could not be checked")
@pytest.mark.parametrize("collate", [torch.stack, lambda items: torch.stack(items).to_sparse()])
def test_sparse_inputs_from_the_loop_or_the_collate_function_are_exact(collate):
    model, items = (
        Net(lambda s, x: s.last(x.to_dense()), last=nn.Linear(4, 2)).double(),
        torch.randn(5, 4).double(),
    )
    expected = reference.clipped_sum(reference.record_gradients(model, squares, {"x": items}), 1.0)
    made = made_private(model, list(items), collate)
    reference.run_epoch(*made, lambda m, b: squares(m, {"x": b.to_sparse()}))
    reference.assert_close({name: 5 * g for name, g in reference.gradients_of(made[0]).items()}, expected)
