"""One private run of a task, with AdamW. A GPU computes in bfloat16."""

import argparse
import itertools
import statistics
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

import dpgrad
from benchmarks.planning.tasks import Task
from dpgrad import trees
from dpgrad.cli.finetune.schedule import learning_rate

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Settings(NamedTuple):
    epsilon: float
    batch_size: int
    steps: int
    lr: float
    warmup_steps: int = 0
    lr_decay: str = "linear"
    max_grad_norm: float = 1.0
    noise_window: int = 1
    noise_bands: int = 1
    seed: int = 0
    sample: int | None = None  # A smaller batch that stands in, with the real one's noise in its mean.


def _autocast() -> Any:
    return torch.autocast(DEVICE.type, torch.bfloat16, enabled=DEVICE.type == "cuda")


@torch.no_grad()
def score_of(task: Task, model: Any) -> float:
    model.to(DEVICE).eval()
    scores = []
    for batch in DataLoader(task.test, 64, collate_fn=task.collate):
        with _autocast():
            scores += task.score(model, trees.with_tensors(lambda tensor: tensor.to(DEVICE), batch)).tolist()
    return statistics.fmean(scores)


def _made_private(task: Task, model: Any, settings: Settings) -> tuple[Any, ...]:
    engine, size = dpgrad.PrivacyEngine(), min(settings.sample or settings.batch_size, settings.batch_size)
    options = {
        "module": model,
        "optimizer": torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True),
        "data_loader": DataLoader(task.train, size, collate_fn=task.collate),
        "max_grad_norm": settings.max_grad_norm,
        "max_physical_batch_size": task.microbatch,
        "noise_generator": torch.Generator().manual_seed(settings.seed),  # Only because the data is public.
    }
    delta = min(1e-5, 0.1 / len(task.train))
    budget = {"target_epsilon": settings.epsilon, "target_delta": delta, "steps": settings.steps}
    if size == settings.batch_size:
        noise = {"noise_window": settings.noise_window, "noise_bands": settings.noise_bands}
        return engine.make_private_with_epsilon(**budget, **noise, **options)
    real = dpgrad.get_noise_multiplier(**budget, sample_rate=settings.batch_size / len(task.train))
    return engine.make_private(noise_multiplier=real * size / settings.batch_size, **options)


def run(task: Task, settings: Settings) -> float:
    """The score on the test records."""
    torch.manual_seed(settings.seed)
    model = task.model().to(DEVICE).train()
    model, optimizer, _ = _made_private(task, model, settings)

    def loss(model: Any, batch: Any) -> torch.Tensor:
        with _autocast():
            return task.loss(model, batch)

    updates = itertools.chain.from_iterable(optimizer.updates(loss) for _ in itertools.count())
    for done in range(settings.steps):
        rate = learning_rate(argparse.Namespace(**settings._asdict()), settings.lr, done, settings.steps)
        optimizer.param_groups[0]["lr"] = rate
        next(updates)
    return score_of(task, model.to_standard_module())
