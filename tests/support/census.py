"""A run whose every release shows how often it counted each record, and what noise it had."""

import torch
from torch import nn
from torch.utils.data import DataLoader

import dpgrad
from tests.support.runs import flat

SIGMA, SPARE = 0.01, 64


def records(count):
    """Record i is far out on axis i, so its clipped gradient is that axis. The spare axes get only noise."""
    return list(100 * torch.eye(count, count + SPARE, dtype=torch.float64))


def counter(count=20):
    torch.manual_seed(0)
    return nn.Linear(count + SPARE, 1, bias=False).double()


def ids_in(batch):
    return sorted(set(batch.argmax(1).tolist()))


class Census:
    """`counts` and `noise` have an entry for each release."""

    def __init__(self, count=20, batch_size=5, *, model=None, loader=None, engine=None, seed=0, **options):
        self.count, self.counts, self.noise = count, [], []
        self.engine = engine or dpgrad.PrivacyEngine(accountant="rdp")
        model = counter(count) if model is None else model
        self.plain = options.pop("optimizer", None) or torch.optim.SGD(model.parameters(), 0.1)
        self.model, optimizer, self.loader = self.engine.make_private(
            module=model,
            optimizer=self.plain,
            data_loader=DataLoader(records(count), batch_size) if loader is None else loader,
            noise_generator=None if seed is None else torch.Generator().manual_seed(seed),
            **{"noise_multiplier": SIGMA, "max_grad_norm": 1.0, "loss_reduction": "sum", **options},
        )
        self.use(optimizer)

    def use(self, optimizer):
        self.optimizer = optimizer
        optimizer.attach_step_hook(self._note)

    def _note(self, optimizer):
        gradient = flat(p.grad for p in optimizer.params)
        self.counts.append(gradient[: self.count].round().long())
        self.noise.append(gradient[self.count :])

    def backward(self, batch):
        self.model(batch).sum().backward()

    def step(self, batch):
        self.optimizer.zero_grad()
        self.backward(batch)
        self.optimizer.step()

    def train(self, epochs=1, through=lambda loader: loader):
        for _ in range(epochs):
            for batch in through(self.loader):
                self.step(batch)
        return self

    @property
    def members(self):
        """The records of each release, each as often as it was counted."""
        return [torch.arange(self.count).repeat_interleave(counts).tolist() for counts in self.counts]

    @property
    def accounted(self):
        return len(self.engine.accountant)
