"""One program in both forms of the loop, and how far one unit moves what it releases."""

import contextlib
import copy
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, default_collate

import dpgrad
from tests.support import reference
from tests.support.runs import flat

PLAIN, UPDATES = "plain", "updates"
in_both_loops = pytest.mark.parametrize("loop", [PLAIN, UPDATES])
ALONE = "one unit at a time"
# Low enough to clip every record of `table`, so that a change of direction shows in full.
BOUND = 0.01


def table(count=32, seed=0, dtype=torch.float64):
    """The last record is far out, and the only one of its class."""
    generator = torch.Generator().manual_seed(seed)
    x, y = (
        torch.randn(count, 5, generator=generator).to(dtype),
        torch.randint(2, [count], generator=generator),
    )
    x[-1], y[-1] = 300 * x[-1].abs(), 2
    return [{"x": values, "y": label} for values, label in zip(x, y, strict=True)]


def classifier(dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Softplus(), nn.Linear(8, 3)).to(dtype)


def cross_entropy(model, batch):
    return nn.functional.cross_entropy(model(batch["x"]), batch["y"])


class Program:
    """By default every record is in every batch, without noise. `sums` has an entry for each update."""

    def __init__(self, loop, records=None, model=None, *, collate=None, batch_size=None, lr=0.0, **options):
        records, model = table() if records is None else records, classifier() if model is None else model
        self.loop, self.sums, self.engine = loop, [], dpgrad.PrivacyEngine(accountant="rdp")
        self.model, self.optimizer, self.loader = self.engine.make_private(
            module=model,
            optimizer=torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr),
            data_loader=DataLoader(records, batch_size or len(records), collate_fn=collate),
            **{"noise_multiplier": 0.0, "max_grad_norm": BOUND, **options},
        )
        scale = self.optimizer.expected_batch_size if options.get("loss_reduction") != "sum" else 1
        self.optimizer.attach_step_hook(
            lambda optimizer: self.sums.append(scale * flat(p.grad for p in optimizer.params).double())
        )

    def train(self, loss_fn=cross_entropy, epochs=1):
        for _ in range(epochs):
            if self.loop == UPDATES:
                list(self.optimizer.updates(loss_fn))
            else:
                reference.run_epoch(self.model, self.optimizer, self.loader, loss_fn)
        return self

    @property
    def epsilon(self):
        return self.engine.get_epsilon(1e-5)


@contextlib.contextmanager
def told():
    """The warnings meanwhile, as a list that is filled at the end."""
    messages = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield messages
    messages += [str(warning.message) for warning in caught]


def as_alone(model, loss_fn, records, collate=None, bound=BOUND):
    """The reference's clipped sum, with each record collated alone."""
    each = [
        reference.record_gradients(model, loss_fn, (collate or default_collate)([one])) for one in records
    ]
    gradients = {name: torch.cat([one[name] for one in each]) for name in each[0]}
    return flat(reference.clipped_sum(gradients, bound).values())


def assert_as_alone(loop, loss_fn, records=None, model=None, *, collate=None, epochs=2, **options):
    """Gives the warnings."""
    records, model = table(12) if records is None else records, classifier() if model is None else model
    expected = as_alone(model, loss_fn, records, collate, options.get("max_grad_norm", BOUND))
    with told() as messages:
        program = Program(loop, records, model, collate=collate, **options).train(loss_fn, epochs)
    assert len(program.sums) == epochs and program.engine.report(1e-5)["loss_checked"]
    for found in program.sums:
        reference.assert_close({"sum": found}, {"sum": expected})
    return messages


def influence(loop, make_loss, records=None, model=None, *, removed=-1, epochs=3, **options):
    """The most, in bounds, that one record moves a sum with a finite epsilon, and any refusal.

    A run that is refused before its update has released nothing there.
    """
    records, model = table(12) if records is None else records, classifier() if model is None else model
    others, sums, refusal = [one for one in records if one is not records[removed]], [], None
    for own in (records, others):
        program = Program(loop, own, copy.deepcopy(model), **options)
        try:
            with told():
                program.train(make_loss(), epochs)
        except dpgrad.PrivacyError as error:
            refusal = str(error)
        sums.append(program.sums if program.engine.report(1e-5)["loss_checked"] else [])
    bound = options.get("max_grad_norm", BOUND)
    return max(((a - b).norm().item() / bound for a, b in zip(*sums, strict=False)), default=0.0), refusal
