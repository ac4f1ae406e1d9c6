"""A parameter that is multiplied by records' tensors stays factored, however the product is written."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from dpgrad.forms import DenseForm, OuterForm, Term, Weights, add_together, grouped, measures_of, sketch_of
from dpgrad.forms.contraction import HeadsForm, contracted
from dpgrad.grad_sample.batch import Batch
from tests.support import reference
from tests.support.tiny import Net, squares

# Of inputs [5, 2, 12]: the product, the shapes of its parameters, and whether they stay factored.
PRODUCTS = {
    "right": (lambda x, w: x @ w, [(12, 9)], True),
    "transposed": (lambda x, w: torch.matmul(x, w.T), [(9, 12)], True),
    "left": (lambda x, w: w @ x.mT, [(9, 12)], True),
    "flat": (lambda x, w: x.flatten(0, 1).mm(w.t()).view(len(x), -1), [(12, 12)], True),
    "time first": (
        lambda x, w: (x.transpose(0, 1).flatten(0, 1) @ w).view(2, -1, 9).transpose(0, 1),
        [(12, 9)],
        True,
    ),
    "cast": (lambda x, w: x @ w.T.contiguous().to(x.dtype), [(9, 12)], True),
    "reshaped": (lambda x, w: F.linear(x, w.view(12, 12)), [(3, 4, 12)], True),
    "reshaped and turned": (
        lambda x, w: torch.einsum("btd,edh->bthe", x, w.view(3, 12, 4).permute(2, 1, 0)),
        [(144,)],
        True,
    ),
    "by head": (lambda x, w: torch.einsum("bhd,hde->bhe", x, w), [(2, 12, 9)], True),
    "heads last": (lambda x, w: torch.einsum("...hd,deh->...he", [x, w]), [(12, 9, 2)], True),
    "stacked": (lambda x, w: torch.bmm(x.transpose(0, 1), w).transpose(0, 1), [(2, 12, 9)], True),
    "broadcast": (lambda x, w: x[:, None] @ w, [(1, 3, 12, 9)], True),
    "tensordot": (lambda x, w: torch.tensordot(x, w, ([2], [0])), [(12, 3, 4)], True),
    "low rank": (lambda x, a, b: torch.einsum("bti,ir,ro->bto", x, a, b), [(12, 8), (8, 12)], True),
    "bilinear": (lambda x, w: torch.einsum("bi,oij,bj->bo", x[:, 0], w, x[:, 1]), [(9, 12, 12)], True),
    "twice": (lambda x, w: (x @ w).tanh() @ w.T, [(12, 40)], True),
    "a vector": (lambda x, w: x @ w, [(12,)], False),
    "elementwise": (lambda x, w: torch.einsum("btd,td->btd", x, w), [(2, 12)], False),
    "a diagonal": (lambda x, w: torch.einsum("btd,dd->bt", x, w), [(12, 12)], False),
    "summed alone": (lambda x, w: torch.einsum("btd,de->bt", x, w), [(12, 9)], False),
    "a slice": (lambda x, w: x @ w[:, :4], [(12, 9)], False),
    "a copy in another order": (lambda x, w: x @ w.T.reshape(12, 9), [(12, 9)], False),
    "written through a view": (lambda x, w: ((c := w.T.contiguous())[0].zero_(), x @ c)[1], [(9, 12)], False),
    "a view, written to later": (
        lambda x, w: (v := (c := w.T.contiguous()).T, c[0].zero_(), F.linear(x, v))[2],
        [(9, 12)],
        False,
    ),
    "also used bare": (lambda x, w: x @ w.T + w.T.sum(0), [(9, 12)], False),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_is_exact_and_not_copied(name):
    product, shapes, factored = PRODUCTS[name]
    torch.manual_seed(0)
    weights = {f"w{place}": nn.Parameter(torch.randn(shape)) for place, shape in enumerate(shapes)}
    model = Net(lambda s, x: product(x, *(getattr(s, name) for name in weights)).sin(), **weights).double()
    with mock.patch.object(Batch, "hold", autospec=True, side_effect=Batch.hold) as held:
        reference.assert_exact(model, squares, {"x": torch.randn(5, 2, 12).double()})
    forms = [call.args[2] for call in held.call_args_list if call.args[0].rows == 5]
    assert forms and factored == all(isinstance(form, OuterForm | HeadsForm) for form in forms)


def test_a_parameter_in_another_precision_is_not_copied_by_its_cast():
    model = Net(lambda s, x: (x @ s.w.double()).sin(), w=nn.Parameter(torch.randn(12, 9)))
    batch = {"x": torch.randn(5, 2, 12).double()}
    with mock.patch.object(Batch, "hold", autospec=True, side_effect=Batch.hold) as held:
        reference.assert_exact(model, squares, batch, 1e-5)
    assert isinstance(held.call_args.args[2], OuterForm)


@pytest.mark.parametrize(("count", "kind"), [(4, HeadsForm), (400, DenseForm)])
def test_long_records_are_contracted_first(count, kind):
    factors = [torch.randn(3, count, 2, 16) for _ in range(2)]
    assert type(contracted(["bthp", "bthd"], factors, "bhpd", (2, 16, 16))) is kind


@given(st.lists(st.sets(st.sampled_from("tuhpqd"), min_size=1), min_size=2, max_size=3), st.randoms())
def test_any_contraction_equals_the_einsum(labels, chance):
    torch.manual_seed(0)
    sizes = dict(zip("btuhpqd", (4, 2, 1, 2, 5, 3, 6), strict=True))
    terms = [
        "b" * (place < 2) + "".join(chance.sample(sorted(own), len(own))) for place, own in enumerate(labels)
    ]
    wanted = sorted(set().union(*labels) - set("tu"))
    result = "b" + "".join(chance.sample(wanted, len(wanted)))
    operands = [torch.randn([sizes[label] for label in term]).double() for term in terms]
    expected = torch.einsum(f"{','.join(terms)}->{result}", *operands)
    form = contracted(terms, operands, result, expected.shape[1:])
    assert torch.allclose(form.dense(), expected)
    assert torch.allclose(measures_of(form)[0], expected.reshape(4, -1).square().sum(1))
    weights, out = torch.rand(4).double(), torch.ones(expected.shape[1:]).double()
    add_together([Term(form, out, Weights(weights), False)])
    assert torch.allclose(out - 1, torch.tensordot(weights, expected, 1))
    pairs = grouped(form, 2)
    assert torch.allclose(pairs.dense(), expected.unflatten(0, (2, 2)).sum(1))
    assert torch.allclose(sketch_of(pairs), sketch_of(form).unflatten(0, (2, 2)).sum(1))
