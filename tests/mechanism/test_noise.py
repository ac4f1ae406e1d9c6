from unittest import mock

import numpy as np
import pytest
import torch
from scipy import stats

from dpgrad.mechanism.noise import add_noise, host
from dpgrad.mechanism.randomness import Randomness


def drawn(count, name="a", *, dtype=torch.float32, secure=False, key=bytes(32)):
    values = torch.ones(count, dtype=dtype)
    add_noise([(name, values)], 3.0, Randomness(key, secure=secure))
    return ((values - 1) / 3).numpy()


@pytest.mark.parametrize("secure", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_noise_is_standard_normal_and_uncorrelated(dtype, secure):
    values = drawn(1_200_001, dtype=dtype, secure=secure)
    assert stats.kstest(values, "norm").pvalue > 1e-3
    for power in (1, 2):  # Every lag, so also the two halves of a block, and the pieces.
        centred = values.astype(float) ** power - (power - 1)
        products = np.fft.irfft(np.abs(np.fft.rfft(centred)) ** 2)
        assert np.abs(products[1:]).max() < 0.01 * products[0]


def test_the_tails_are_gaussian():
    values = np.abs(drawn(20_000_000))
    for limit in (3, 4, 4.5):
        expected = 2 * stats.norm.sf(limit) * len(values)
        assert abs((values > limit).sum() - expected) < 4 * expected**0.5


@pytest.mark.parametrize("count", [0, 1, 2, 3])
def test_every_value_of_a_tiny_tensor_gets_noise(count):
    assert np.count_nonzero(drawn(count)) == count


def test_the_name_and_the_key_alone_decide_the_noise():
    first = drawn(3_000_000)
    torch.set_num_threads(2)
    try:
        assert np.array_equal(drawn(3_000_000), first)
    finally:
        torch.set_num_threads(1)
    assert abs(np.corrcoef(first[:10_000], drawn(10_000, "b"))[0, 1]) < 0.05
    assert not np.array_equal(drawn(8), drawn(8, key=bytes(31) + b"\1"))


def test_no_word_gives_noise_of_zero():
    def fill(words):
        words[:2], words[2:] = 2**32 - 1, 0

    values, randomness = torch.zeros(4), Randomness(bytes(32), secure=False)
    with mock.patch.object(randomness, "words", return_value=fill):
        host.add_noise([("a", values)], 1.0, randomness)
    assert values.all()


def test_a_rank_of_torchrun_draws_with_its_share_of_the_cores(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    monkeypatch.setattr(host.os, "cpu_count", lambda: 16)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    with mock.patch.object(host, "ThreadPoolExecutor", wraps=host.ThreadPoolExecutor) as pool:
        host.add_noise([("a", torch.zeros(1 << 18))], 1.0, Randomness(bytes(32), secure=True))
    pool.assert_called_once_with(8)
