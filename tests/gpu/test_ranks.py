"""Several ranks. Those that must hold equal weights take the same path."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dpgrad
from dpgrad import kernels
from dpgrad.mechanism.noise.philox import NOISE
from tests.gpu.test_steps import exactly_representable, linear_loss, without_allowance
from tests.support import reference
from tests.support.interpreter import gpu_path
from tests.support.ranks import ROOT, run_on_ranks


def replicas_stay_equal():
    with gpu_path() as device:
        before = NOISE.verdicts[device]
        if dist.get_rank() == 1:
            NOISE.verdicts[device] = kernels.KernelChoice(False, "this card is slow")
        model, batch = exactly_representable(4, 40)
        gradients = reference.record_gradients(model, linear_loss, batch)
        parallel = nn.parallel.DistributedDataParallel(model.to(device))
        found = reference.private_sum(
            parallel, linear_loss, batch, 1.0, loss_reduction="sum", noise_multiplier=1e-3
        )
        assert [kernel.name for kernel in kernels.KERNELS if not kernel.verdict(device).kept] == ["noise"]
        NOISE.verdicts[device] = before
    expected = reference.clipped_sum(gradients, 1.0)
    count = sum(values.numel() for values in expected.values())
    assert reference.distance(found, expected) == pytest.approx(1e-3 * count**0.5, rel=0.03)
    everyone = [None, None]
    dist.all_gather_object(everyone, torch.cat([values.flatten().cpu() for values in found.values()]))
    assert torch.equal(*everyone)


def test_a_kernel_that_one_rank_drops_is_dropped_by_all():
    run_on_ranks(replicas_stay_equal, 2)


def shards_equal_the_loop():
    """Each layer is a unit, so it is sharded again by the time that its rule runs."""

    def sharded(model):
        for layer in (model.wide, model.narrow, model.rms, model.ln):
            fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    mesh = init_device_mesh("cpu", (2,))
    for count in (40, 130):  # Factored and dense.
        model, batch = exactly_representable(4, count)
        options = {"loss_reduction": "sum", "max_physical_batch_size": 2 if count == 40 else 1}
        with gpu_path():
            without_allowance(reference.assert_exact)(
                model, linear_loss, batch, 2e-5, parallelise=sharded, **options
            )


@pytest.mark.skipif(torch.cuda.is_available(), reason="two FSDP2 ranks cannot share one GPU")
def test_two_fsdp_ranks_on_the_gpu_path():
    run_on_ranks(shards_equal_the_loop, 2)


@pytest.mark.parametrize(
    ("config", "expected"),
    [("cpu:gloo,cuda:nccl", "cuda"), ("cuda:nccl", "cuda"), ("cpu:gloo,cuda:gloo", "cpu")],
)
def test_shard_builds_the_mesh_for_the_backend_that_torch_chose(config, expected):
    answers = {
        "is_initialized": True,
        "get_backend": "undefined",
        "get_backend_config": config,
        "get_world_size": 2,
    }
    with (
        mock.patch.multiple(dist, **{name: lambda value=value: value for name, value in answers.items()}),
        mock.patch("dpgrad.distributed.sharding.init_device_mesh") as init,
        mock.patch("dpgrad.distributed.sharding.fully_shard"),
    ):
        dpgrad.shard(nn.Linear(2, 2))
    init.assert_called_once_with(expected, (2,))


RECIPE = """
import sys, torch, dpgrad
from tests.gpu.test_steps import exactly_representable, linear_loss, without_allowance
from tests.support import reference

torch.distributed.init_process_group(init_method=sys.argv[1], rank=0, world_size=1)
model, batch = exactly_representable(4, 40)
with without_allowance:
    reference.assert_exact(model, linear_loss, batch, 2e-5, parallelise=dpgrad.shard, loss_reduction="sum")
assert model.wide.weight.is_cuda
torch.distributed.destroy_process_group()
"""


@pytest.mark.cuda
def test_the_manuals_recipe_under_nccl(tmp_path):
    command = [sys.executable, "-c", RECIPE, (tmp_path / "store").as_uri()]
    environment = os.environ | {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-4000:]
