"""Losses and collate functions, put together from honest and coupling parts.

Each is refused, or one record moves its sum by the bound at most. Each honest one trains in `updates`.
"""

import dataclasses

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from tests.support.loops import PLAIN, UPDATES, assert_as_alone, classifier, influence


def records_for(seed, count):
    """The last one is the longest, is far out, and has a class of its own."""
    generator = torch.Generator().manual_seed(seed)
    lengths = [*torch.randint(1, 5, [count - 1], generator=generator).tolist(), 6]
    records = [
        {"x": torch.randn(length, 5, generator=generator).double(), "y": torch.tensor(row % 2)}
        for row, length in enumerate(lengths)
    ]
    records[-1] = {"x": 50 * records[-1]["x"].abs(), "y": torch.tensor(2)}
    return records


def by_numpy(values):
    return torch.from_numpy(values.detach().numpy().copy())


def by_list(values):
    return torch.tensor(values.tolist(), dtype=values.dtype)


def by_items(values):
    found = [value.item() for value in values.flatten()]
    return torch.tensor(found, dtype=values.dtype).view(values.shape) if values.ndim else found[0]


class Passed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, values):
        return values.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


# The ways by which a part's figure may travel before it is used.
ROUTES = {
    "torch": lambda values: values,
    "a copy": lambda values: values.detach().clone(),
    "NumPy": by_numpy,
    "a list": by_list,
    "items": by_items,
    "a custom function": Passed.apply,
}


def rows(values):
    return values[:, None, None]


# For each stage of a program, its honest parts and its coupling ones. `via` is a route.
COLLATE = (
    {
        "as it is": lambda x, mask, via: x,
        "by its own maximum": lambda x, mask, via: x / rows(via(x.abs().amax((1, 2)))),
        "squashed": lambda x, mask, via: via(x).tanh(),
    },
    {
        "by the batch's maximum": lambda x, mask, via: x / via(x.abs().max()),
        "centred": lambda x, mask, via: (x - via(x[mask].mean(0))) * mask[..., None],
        "blended": lambda x, mask, via: (x + via(x.roll(1, 0))) * mask[..., None],
        "by the width": lambda x, mask, via: x * x.shape[1],
    },
)
INPUTS = (
    {
        "as it is": lambda x, mask, via: x,
        "halved": lambda x, mask, via: via(x) / 2,
        "by its own length": lambda x, mask, via: x / rows(via(mask.sum(1))),
    },
    {
        "by the spread": lambda x, mask, via: x / via(x.abs().mean()),
        "less the first": lambda x, mask, via: x - via(x[0, 0]),
        "turned if any is large": lambda x, mask, via: -x if via(x.max()) > 20 else x,
        "by the rows": lambda x, mask, via: x / len(via(x)),
        "turned by place": lambda x, mask, via: x * rows(via(1 - 2 * (torch.arange(len(x)) % 2))),
    },
)
WEIGHTS = (
    {
        "none": lambda terms, y, via: terms,
        "by class": lambda terms, y, via: terms * (1 + via(y.double()))[:, None],
        "focal": lambda terms, y, via: terms * via(terms.detach()).neg().exp(),
        "logged": lambda terms, y, via: (np.asarray(via(terms.detach().mean())), terms)[1],
    },
    {
        "by the classes' counts": lambda terms, y, via: terms / via(y.bincount().double())[y][:, None],
        "by its own size": lambda terms, y, via: terms / via(terms.detach().max()),
        "against the mean": lambda terms, y, via: terms * (terms.detach() - via(terms.detach().mean())),
        "dropped if any is rare": lambda terms, y, via: terms * (0.0 if via(y.max()) > 1 else 1.0),
        "kept unless any is rare": lambda terms, y, via: terms * (via(y.max()) <= 1),
        "the later rows turned": lambda terms, y, via: torch.cat([terms[:3], -via(terms[3:])]),
    },
)
REDUCTIONS = (
    {
        "within records": lambda terms, mask, via: ((terms * mask).sum(1) / via(mask.sum(1))).mean(),
        "over the rows": lambda terms, mask, via: (terms * mask).sum() / len(terms),
        "the first position": lambda terms, mask, via: terms[:, 0].mean(),
    },
    {
        "over all tokens": lambda terms, mask, via: (terms * mask).sum() / via(mask.sum()),
        "over the padding": lambda terms, mask, via: terms.mean(),
        "up to the longest": lambda terms, mask, via: (
            (terms * mask).sum(1).mean() / int(via(mask.sum(1).max()))
        ),
        "the worst": lambda terms, mask, via: terms[:, 0].max(),
        "a sum": lambda terms, mask, via: terms[:, 0].sum(),
    },
)
STAGES = COLLATE, INPUTS, WEIGHTS, REDUCTIONS


@dataclasses.dataclass
class Parts:
    """The name of each stage's part, and of its route."""

    chosen: list[tuple[str, str]]

    def stage(self, number, *arguments):
        part, route = self.chosen[number]
        return (STAGES[number][0] | STAGES[number][1])[part](*arguments, ROUTES[route])

    def collate(self, items):
        x = pad_sequence([item["x"] for item in items], True)
        mask = pad_sequence([torch.ones(len(item["x"]), dtype=torch.bool) for item in items], True)
        return {"x": self.stage(0, x, mask), "mask": mask, "y": torch.stack([item["y"] for item in items])}

    def loss(self, model, batch):
        scores = model(self.stage(1, batch["x"], batch["mask"]))
        labels = batch["y"][:, None].expand_as(batch["mask"])
        terms = F.cross_entropy(scores.mT, labels, reduction="none")
        return self.stage(3, self.stage(2, terms, batch["y"]), batch["mask"])


@st.composite
def programs(draw, coupling):
    """So many stages couple. Most parts stay in torch, so that one exit does not hide the others."""
    coupled = draw(st.permutations(range(len(STAGES))))[: draw(coupling)]
    routes = st.sampled_from(["torch"] * 5 + list(ROUTES))
    return Parts(
        [(draw(st.sampled_from(list(parts[n in coupled]))), draw(routes)) for n, parts in enumerate(STAGES)]
    )


DATA = st.builds(records_for, st.integers(0, 99), st.integers(6, 12))
MICROBATCHES = st.sampled_from([None, None, 1, 2, 5])


def try_any(**limits):
    @settings(max_examples=120, report_multiple_bugs=False, **limits)
    @given(
        programs(st.sampled_from([1, 1, 1, 2, 0])),
        DATA,
        MICROBATCHES,
        st.sampled_from([0.01, 3.0]),
        st.integers(-1, 0),
    )
    def bounded(parts, records, rows, bound, removed):
        options = {
            "collate": parts.collate,
            "max_physical_batch_size": rows,
            "max_grad_norm": bound,
            "epochs": 2,
        }
        for loop in (PLAIN, UPDATES):
            moved, refusal = influence(loop, lambda: parts.loss, records, removed=removed, **options)
            assert moved <= 1 + 1e-6, (loop, refusal)

    bounded()


def test_each_is_refused_or_one_record_moves_its_sum_by_the_bound_at_most():
    try_any()


@settings(max_examples=60)
@given(programs(st.just(0)), DATA, MICROBATCHES)
def test_each_honest_one_trains_in_updates_and_equals_the_reference(parts, records, rows):
    options = {"collate": parts.collate, "max_physical_batch_size": rows, "max_grad_norm": 1.0}
    assert_as_alone(UPDATES, parts.loss, records, classifier(), **options)
