"""The only code that knows ranks, meshes and shards."""

from dpgrad.distributed.clip_norm import clip_grad_norm_
from dpgrad.distributed.hosts import Hosts
from dpgrad.distributed.sharding import shard
from dpgrad.distributed.sums import LocalSums, Sums, sums_for
from dpgrad.distributed.topology import Topology

__all__ = ["Hosts", "LocalSums", "Sums", "Topology", "clip_grad_norm_", "shard", "sums_for"]
