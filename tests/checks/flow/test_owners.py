"""The traces agree with what torch really does to the entries."""

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from dpgrad.checks import flow
from dpgrad.checks.flow import owners

ROWS = 3


def _written(x, dim):
    x = x.clone()
    x.select(dim, 0).copy_(x.select(dim, -1).clone())
    return x


def _index(x, dim):
    return torch.arange(x.shape[dim]).flip(0)[: max(x.shape[dim] - 1, 1)]


STEPS = {
    "flatten": lambda x, dim: x.flatten(dim),
    "regroup": lambda x, dim: x.reshape(x.shape[dim], -1),
    "unsqueeze": lambda x, dim: x.unsqueeze(dim).expand(*x.shape[:dim], 2, *x.shape[dim:]),
    "transpose": lambda x, dim: x.transpose(0, dim),
    "flip": lambda x, dim: x.flip(dim),
    "roll": lambda x, dim: x.roll(1, dim),
    "slice": lambda x, dim: x.narrow(dim, x.shape[dim] // 2, (x.shape[dim] + 1) // 2),
    "chunk": lambda x, dim: x.chunk(2, dim)[0],
    "cat": lambda x, dim: torch.cat([x, x.flip(dim)], dim),
    "stack": lambda x, dim: torch.stack(x.unbind(dim), -1),
    "repeat": lambda x, dim: x.repeat_interleave(2, dim),
    "pad": lambda x, dim: F.pad(x, (1, 0)),
    "index": lambda x, dim: x[(slice(None),) * dim + (_index(x, dim),)],
    "gather": lambda x, dim: x.gather(dim, torch.zeros(x.shape, dtype=torch.long)),
    "index_add": lambda x, dim: x.index_add(dim, torch.zeros(x.shape[dim], dtype=torch.long), x),
    "write": _written,
    "sum": lambda x, dim: x.sum(dim, keepdim=True),
    "cumsum": lambda x, dim: x.cumsum(dim),
    "softmax": lambda x, dim: x.softmax(dim) + x,
    "shifted sum": lambda x, dim: x + x.roll(1, dim),
    "product": lambda x, dim: x.reshape(-1, x.shape[-1]) @ x.reshape(-1, x.shape[-1]).T,
}


@settings(max_examples=300)
@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 3)), min_size=1, max_size=4))
def test_an_entry_that_a_row_reaches_is_that_rows_or_known_to_be_shared(steps):
    def run(x):
        for name, dim in steps:
            x = STEPS[name](x, dim % x.ndim)
        return x

    start = torch.rand(ROWS, 2, 4)
    trace = flow.Trace(flow.Scope(ROWS), owners.along(range(ROWS), start.shape, 0))
    flow.set_trace(traced := start.clone(), trace)
    with flow.watch.only(trace.scope):
        result = run(traced)
    found = flow.trace_of(result)
    codes = np.broadcast_to(owners.NOBODY if found is None else found.owners, result.shape)
    assert (codes != owners.LOST).all()
    reached = np.stack(
        [run(start.index_fill(0, torch.tensor(row), torch.nan)).isnan() for row in range(ROWS)]
    )
    for row in range(ROWS):
        assert ((codes == 2 * row) | (codes < owners.NOBODY))[reached[row]].all()
    if not {"cumsum", "sum", "softmax", "product", "index_add", "shifted sum"} & {name for name, _ in steps}:
        assert (codes >= owners.NOBODY).all()  # Moving entries mixes none.
