"""A small private run on a linear model, for tests of the step protocol and of saved state."""

import copy

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dpgrad

DELTA = 1e-5


def dataset(records=20):
    """Each item is its own number, an input and a target."""
    generator = torch.Generator().manual_seed(1)
    values = torch.randn(records, 5, generator=generator, dtype=torch.float64)
    return TensorDataset(torch.arange(records), values[:, :3], values[:, 3:])


def network(hidden=4):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, hidden), nn.Tanh(), nn.Linear(hidden, 2)).double()


class Run:
    """`seed` makes it reproducible. `target_epsilon` takes the place of the noise multiplier."""

    def __init__(self, *, seed=None, engine=None, model=None, optimizer=None, loader=None, **options):
        self.engine = engine or dpgrad.PrivacyEngine(accountant="rdp")
        model = model or network()
        if "target_epsilon" in options:
            make, options = self.engine.make_private_with_epsilon, {"target_delta": DELTA, **options}
        else:
            make, options = self.engine.make_private, {"noise_multiplier": 1.0, **options}
        self.model, self.optimizer, self.loader = make(
            module=model,
            optimizer=optimizer or torch.optim.Adam(model.parameters(), 0.01),
            data_loader=DataLoader(dataset(), 5) if loader is None else loader,
            noise_generator=None if seed is None else torch.Generator().manual_seed(seed),
            **{"max_grad_norm": 1.0, **options},
        )
        self.draws, self.gradients = [], []

    def backward(self, batch):
        (self.model(batch[1]) - batch[2]).square().mean().backward()

    def train(self, steps, after_step=lambda: None):
        end = self.optimizer.steps + steps
        while self.optimizer.steps < end:
            for batch in self.loader:
                before = self.optimizer.steps
                self.optimizer.zero_grad()
                self.backward(batch)
                self.optimizer.step()
                self.draws.append(batch[0].tolist())
                if self.optimizer.steps > before:
                    self.gradients.append(flat(p.grad for p in self.model.parameters()))
                    after_step()
                if self.optimizer.steps == end:
                    break
        return self

    @property
    def weights(self):
        return flat(self.model.parameters())

    @property
    def history(self):
        return self.engine.accountant.history

    def state(self):
        return copy.deepcopy(self.optimizer.state_dict())

    def save(self, path, **options):
        self.engine.save_checkpoint(path=path, module=self.model, optimizer=self.optimizer, **options)
        return path

    def load(self, path, **options):
        self.engine.load_checkpoint(path=path, module=self.model, optimizer=self.optimizer, **options)
        return self


def flat(tensors):
    whole = [t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors]
    return torch.cat([tensor.detach().flatten() for tensor in whole])


def spending(report):
    """What a resumed run reports as an unbroken one does. Each start files its steps under a new name."""
    filed = sum(steps for history in report["runs"].values() for *_, steps in history)
    return report | {"runs": filed, "date": None, "weights": sorted(report["weights"] or ())}
