"""What the benchmarks count."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.flops import Flops
from tests.support.interpreter import DEVICE


def test_a_product_into_float32_is_counted():
    device = "cuda" if DEVICE.type == "cuda" else "meta"
    first, second = (torch.ones(2, *sizes, dtype=torch.bfloat16, device=device) for sizes in ((3, 8), (8, 5)))
    with Flops() as counter:
        torch.bmm(first, second, out_dtype=torch.float32)
    assert counter.flops == 2 * 2 * 3 * 8 * 5


@pytest.mark.parametrize(
    "backend", [SDPBackend.FLASH_ATTENTION, pytest.param(SDPBackend.CUDNN_ATTENTION, marks=pytest.mark.cuda)]
)
def test_grouped_query_attention_is_counted(backend):
    query, key = (
        torch.randn(1, heads, 64, 64, device=DEVICE).bfloat16().requires_grad_() for heads in (4, 2)
    )
    with Flops() as counter, sdpa_kernel(backend):
        F.scaled_dot_product_attention(query, key, key, enable_gqa=True).sum().backward()
    assert counter.flops == 14 * query.numel() * 64
