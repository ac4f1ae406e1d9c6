"""Simulates one rank's step of Llama-3-8B under FSDP2, on fake tensors with a fake process group.

No arithmetic is done and nothing is sent: the operations that a real step would run are counted. The
checks of the first batch need real values, so the plan is made on a narrow twin of the model.
"""

import argparse
import copy
import math
import weakref
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import dpgrad
from benchmarks.flops import Flops
from dpgrad import trees
from dpgrad.cli.finetune.models import checkpoint_activations
from dpgrad.layers import rule_for

FULL = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
NARROW = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
STEPS: list[tuple[str, dict[str, Any] | None, bool]] = [
    ("non-private", None, False),
    ("private", {"strategy": "one_pass"}, False),
    ("non-private, checkpointed", None, True),
    ("private, checkpointed, all held", {"strategy": "one_pass"}, True),
    ("the same, 10 GB held", {"max_held_bytes": 10e9}, True),
    ("the same, two passes", {"strategy": "two_pass"}, True),
    ("the same, per-layer bounds", {"clipping": "per_layer"}, True),
]


class Meter(Flops):
    """Counts FLOPs, the bytes that this rank sends in ring collectives, and the peak of live bytes."""

    def __init__(self, ranks: int) -> None:
        super().__init__()
        self.ranks, self.sent, self.peak = ranks, 0.0, 0
        self.storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def watch(self, tree: Any) -> int:
        largest = 0
        for tensor in trees.tensors(tree):
            storage = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).untyped_storage()
            if storage.nbytes() > 1 << 12 and id(storage) not in self.storages:
                self.storages[id(storage)] = storage
                largest = max(largest, storage.nbytes())
        return largest

    def observe(self, func: Any, args: Any, result: Any) -> None:
        if "c10d" in str(func):
            whole = max(tensor.nbytes for tensor in trees.tensors(args))
            self.sent += whole * (self.ranks - 1) / self.ranks * (2 if "allreduce" in str(func) else 1)
        if self.watch(result) > 1 << 20:
            self.peak = max(self.peak, sum(storage.nbytes() for storage in self.storages.values()))


def llama(sizes: dict[str, int], layers: int, *, checkpointed: bool) -> Any:
    shape = {"num_hidden_layers": layers, "num_attention_heads": 32, "num_key_value_heads": 8}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(use_cache=False, **shape, **sizes))
    if checkpointed:
        checkpoint_activations(model)
    return model.train()


def borrow_plan(private: Any, narrow: Any) -> None:
    """The checks need values, so the plan comes from a narrow twin of the model."""
    twin = dpgrad.GradSampleModule(narrow, grad_sample_mode="ghost")
    ids = torch.randint(64, (2, 4))
    twin(input_ids=ids, labels=ids)
    plan = twin._tracker.plans.newest
    same = dict(zip(twin._module.modules(), private._module.modules(), strict=True))
    plan.sites = {same[module]: copy.copy(site) for module, site in plan.sites.items()}
    for layer, site in plan.sites.items():
        site.rule = site.rule and rule_for(layer)  # A look-alike's rule is for its own width.
        site.covered = [(same[module], name, index) for module, name, index in site.covered]
    plan.held_bytes = math.inf  # The twin's sizes say nothing, so the forms are counted as they come.
    private._tracker.plans.get = lambda *_, **__: (plan, [])


def simulate(
    ranks: int, length: int, layers: int, options: dict[str, Any] | None, *, checkpointed: bool
) -> Meter:
    mesh, fake = init_device_mesh("cpu", (ranks,)), FakeTensorMode(allow_non_fake_inputs=True)
    with fake:
        model = llama(FULL, layers, checkpointed=checkpointed)
        dpgrad.shard(model, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer: Any = torch.optim.AdamW(model.parameters())
    if options is not None:
        model = dpgrad.GradSampleModule(model, grad_sample_mode="ghost")
        borrow_plan(model, llama(NARROW, layers, checkpointed=checkpointed))
        optimizer = dpgrad.DPOptimizer(  # Fake tensors are not followed.
            optimizer,
            noise_multiplier=1.0,
            max_grad_norm=1.0,
            expected_batch_size=ranks,
            trust_loss=True,
            **options,
        )
    with fake:
        ids = torch.zeros(max(4096 // length, 1), length, dtype=torch.long)
        shards = [parameter.to_local() for parameter in model.parameters()]
        # A GPU's kernel adds the noise in place, and so changes none of these figures.
        with Meter(ranks) as meter, mock.patch("dpgrad.mechanism.noise.philox.add_noise"):
            meter.watch(shards)
            moments = [torch.empty_like(shard) for shard in 2 * shards]  # AdamW's, as in a steady step.
            model(input_ids=ids, labels=ids).loss.backward()
            if options is not None:
                optimizer.pre_step()
        del moments
    return meter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 512])
    parser.add_argument("--lengths", type=int, nargs="+", default=[512, 4096])
    parser.add_argument("--layers", type=int, default=32)
    options = parser.parse_args()
    print("| Ranks | Records × length | Step | TFLOPs | GB sent | Peak GB |\n|---|---|---|---|---|---|")
    for ranks in options.ranks:
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
        for length in options.lengths:
            for title, settings, checkpointed in STEPS:
                meter = simulate(ranks, length, options.layers, settings, checkpointed=checkpointed)
                figures = f"{meter.flops / 1e12:.0f} | {meter.sent / 1e9:.1f} | {meter.peak / 1e9:.1f}"
                print(f"| {ranks} | {max(4096 // length, 1)}×{length} | {title} | {figures} |", flush=True)
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
