"""A rank that ends leaves gloo's threads no tensor to free."""

import time
import weakref
from unittest import mock

import torch
import torch.distributed as dist

from dpgrad import torch_private
from dpgrad.distributed.leaving import leave_job
from tests.support.ranks import run_on_ranks


def leaves_during_a_collective(path):
    rank, tensor, store = dist.get_rank(), torch.ones(3), dist.FileStore(path, 2)
    alive, barrier = weakref.ref(tensor), torch_private.gloo_barrier

    def announced(group):
        work = barrier(group)
        store.set("leaving", "")
        return work

    if rank == 1:
        store.wait(["leaving"])  # So rank 0's thread still holds the collective when that rank leaves.
    dist.all_reduce(tensor, async_op=True)
    del tensor
    with mock.patch.object(torch_private, "gloo_barrier", announced):
        leave_job()
    time.sleep(0.2)  # A thread that would free the tensor gets the time to do so.
    assert not dist.is_initialized()
    assert rank == 1 or alive().tolist() == [2, 2, 2]


def test_the_last_collectives_tensors_outlive_the_threads_hold(tmp_path):
    run_on_ranks(leaves_during_a_collective, 2, str(tmp_path / "store"))
