"""One whole step of each contender, on the same model, data, loss and optimizer.

The data set is one batch, sampled at rate 1, so that every step of every contender has the same size.
"""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import dpgrad
from benchmarks.step.workloads import Workload
from dpgrad.accounting.bands import strategy
from dpgrad.accounting.goal import Goal
from dpgrad.mechanism.sampling import Cyclic
from dpgrad.training.correlation import Correlation
from dpgrad.training.optimizer import run_behind

PLAIN, OURS = "non-private", "dpgrad"
PLAIN_LOOP = "dpgrad in a plain loop"
BANDED = "dpgrad with 8 bands"
PEERS = ("Opacus hooks", "Opacus ghost")


def holding(megabytes: int) -> str:
    """The contender that is dpgrad with this `max_held_bytes`."""
    return f"{OURS} holding {megabytes}"


class _EveryRecord(Cyclic):
    """No private sampling. It keeps the banded step at the size of the others."""

    def sample(self, turn: Any, randomness: Any) -> Any:
        return self.population.records()


def banded_on_every_record(optimizer: Any, bands: int) -> None:
    run = run_behind(optimizer)
    spending = optimizer.noise_multiplier, 1.0, 1024 // bands
    run.correlate(Correlation(Goal(8, 1e-5, 1 / bands, 1024), spending, strategy(bands, 1024)))
    run.source.sampling = _EveryRecord(run.source.sampling.population, optimizer.expected_batch_size, bands)


def stepper(contender: str, workload: Workload, device: torch.device) -> Callable[[], None]:
    contender, _, megabytes = contender.partition(" holding ")
    options = workload.options | ({"max_held_bytes": int(megabytes) * 10**6} if megabytes else {})
    torch.manual_seed(0)
    model, data = workload.model().to(device).train(), workload.data()
    if dist.is_initialized():
        dpgrad.shard(model)
        if contender == PLAIN:
            data = tuple(tensor[dist.get_rank() :: dist.get_world_size()] for tensor in data)
    optimizer: Any = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)
    loader: Any = DataLoader(TensorDataset(*data), batch_size=len(data[0]))
    criterion: Any = nn.CrossEntropyLoss()
    shared = {
        "module": model,
        "optimizer": optimizer,
        "data_loader": loader,
        "noise_multiplier": 1.0,
        "max_grad_norm": 1.0,
    }
    if contender in (OURS, PLAIN_LOOP) and (counts := workload.records_by_user):
        shared["data_loader"] = DataLoader(loader.dataset, batch_size=len(counts))
        shared["user_ids"] = [user for user, count in enumerate(counts) for _ in range(count)]
        shared["max_records_per_user"] = max(counts)
    if contender in (OURS, PLAIN_LOOP, BANDED):
        model, optimizer, loader = dpgrad.PrivacyEngine().make_private(**shared, **options)
        if contender == BANDED:
            banded_on_every_record(optimizer, 8)
    elif contender in PEERS:
        import opacus

        warnings.simplefilter("ignore")
        engine = opacus.PrivacyEngine()
        if workload.options.get("clipping") == "per_layer":
            count = len(optimizer.param_groups[0]["params"])
            shared |= {"clipping": "per_layer", "max_grad_norm": [count**-0.5] * count}
        if contender == "Opacus hooks":
            model, optimizer, loader = engine.make_private(**shared)
        else:
            model, optimizer, criterion, loader = engine.make_private(
                **shared,
                criterion=criterion,
                grad_sample_mode="ghost_fsdp" if dist.is_initialized() else "ghost",
            )

    def loss_of(inputs: torch.Tensor, targets: torch.Tensor) -> Any:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            logits = model(inputs.to(device))
            extra = {"shape": logits.shape} if contender == "Opacus ghost" and logits.ndim == 3 else {}
            return criterion(logits.flatten(0, -2), targets.to(device).flatten(), **extra)

    def step() -> None:
        if contender in (OURS, BANDED):
            for _ in optimizer.updates(lambda _, batch: loss_of(*batch)):
                optimizer.zero_grad(set_to_none=True)
        else:
            for inputs, targets in loader:
                loss_of(inputs, targets).backward()
                optimizer.step()
                optimizer.zero_grad(set_to_none=True)
        if device.type == "cuda":
            torch.cuda.synchronize()

    return step
