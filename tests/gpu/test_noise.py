"""The accelerator's noise, by the kernel and by torch, against its definition in plain Python."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from scipy import stats

from dpgrad.forms import Total, Weights
from dpgrad.mechanism.noise import noised, philox
from dpgrad.mechanism.randomness import Randomness
from tests.support.interpreter import DEVICE, gpu_path

RANDOMNESS, WORD = Randomness(bytes(32), secure=False), 1 << 32


def words(stream, counter):
    keys, state = (
        [stream[0], stream[1]],
        [counter % WORD, counter // WORD, stream[2] % WORD, stream[3] % WORD],
    )
    for _ in range(10):
        first, second = divmod(0xD2511F53 * state[0], WORD), divmod(0xCD9E8D57 * state[2], WORD)
        state = [
            second[0] ^ state[1] ^ keys[0] % WORD,
            second[1],
            first[0] ^ state[3] ^ keys[1] % WORD,
            first[1],
        ]
        keys = [keys[0] + 0x9E3779B9, keys[1] + 0xBB67AE85]
    return state


def normal(stream, index):
    counter, pair = index // 4, slice(index & 2, (index & 2) + 2)
    radius, angle = words(stream, counter)[pair]
    high, low = words(stream, counter | 1 << 63)[pair]
    fraction = (high + (low + 0.5) / WORD) / WORD if radius < 4096 else 0.5
    length = math.sqrt(-2 * math.log((radius + fraction) / WORD))
    return length * (math.sin if index % 2 else math.cos)(2 * math.pi * angle / WORD)


def drawn(device, count, name="a", std=1.0):
    return noised([(name, Total(torch.zeros(count, device=device)), torch.float32)], std, RANDOMNESS)[
        name
    ].cpu()


def test_the_definition_gives_the_published_answers():
    assert words((0, 0, 0, 0), 0) == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]
    assert words((-1, -1, -1, -1), WORD**2 - 1) == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]


@pytest.mark.parametrize("count", [0, 1, 3, 1030, 5001])
def test_a_value_depends_on_the_key_and_its_index_alone(device, count):
    (stream,) = philox.streams_of(RANDOMNESS, ["a"])
    with mock.patch.object(philox, "_CHUNK", 500):
        found = drawn(device, count, std=3.0)
    assert found.tolist() == pytest.approx([3 * normal(stream, index) for index in range(count)], abs=1e-4)


def test_counters_beyond_32_bits():
    stream, counters = (5, -6, 7, -8), [WORD - 1, WORD, 5 * WORD + 3]
    constants = torch.tensor(philox._constants(stream), dtype=torch.int32)[:, None]
    found = philox._normals(constants, torch.tensor(counters))[0].tolist()
    assert found == pytest.approx([normal(stream, 4 * c + i) for c in counters for i in range(4)], abs=1e-4)


def test_the_tails_reach_beyond_what_32_bits_give(device):
    stream, index = (2360573, 0, 0, 0), 2760  # Found by search.
    with mock.patch.object(philox, "streams_of", lambda _, names: [stream] * len(names)):
        found = drawn(device, index + 2)[index:]
    assert words(stream, index // 4)[index & 2] == 0
    assert found.tolist() == pytest.approx([normal(stream, index + i) for i in (0, 1)], abs=1e-4)
    assert found.norm() > 6.9


def test_it_is_standard_normal_and_uncorrelated(device):
    values = drawn(device, 100_000 if device.type == "cpu" else 4_000_000).double().numpy()
    assert stats.kstest(values, "norm").pvalue > 1e-3
    for power in (1, 2):
        products = np.fft.irfft(np.abs(np.fft.rfft(values**power - (power - 1))) ** 2)
        assert np.abs(products[1:]).max() < 6 * len(values) ** -0.5 * products[0]


def test_each_name_has_noise_of_its_own_however_many_are_drawn_together(device):
    named = [(name, Total(torch.zeros(50, device=device)), torch.float32) for name in "abc"]
    together = noised(named, 1.0, RANDOMNESS)
    assert all(torch.equal(together[name].cpu(), drawn(device, 50, name)) for name in "abc")
    assert len(torch.cat(list(together.values())).unique()) == 150


def test_a_window_is_the_weighted_sum_of_its_steps_draws(device):
    window = [(7, 2.5), (6, -1.0), (4, -1.25)]
    named = [(name, Total(torch.ones(777, device=device)), torch.float32) for name in "ab"]
    for name, found in noised(named, 0.5, RANDOMNESS, window).items():
        parts = (0.5 * weight * drawn(device, 777, ("window", step, name)) for step, weight in window)
        torch.testing.assert_close(found.cpu(), 1 + sum(parts))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("started", [False, True])
@pytest.mark.parametrize("std", [0.0, 0.5])
def test_the_last_terms_the_noise_and_one_rounding(device, dtype, started, std):
    so_far, rows, weights = torch.randn(7, 31), torch.randn(3, 7, 31), torch.tensor([0.3, 0.0, 2.0])
    expected = started * so_far + torch.tensordot(weights, rows, 1) + drawn(device, 217, std=std).view(7, 31)
    rows[1] = torch.nan
    total = Total(so_far.to(device) if started else None, (rows.to(device), Weights(weights.to(device))))
    found = noised([("a", total, dtype)], std, RANDOMNESS)["a"].cpu()
    assert found.dtype == dtype
    assert torch.allclose(found.float(), expected, rtol=torch.finfo(dtype).eps / 2, atol=1e-5)


@pytest.mark.parametrize(("dtype", "secure"), [(torch.float32, True), (torch.float64, False)])
def test_secure_and_float64_noise_never_come_from_philox(dtype, secure):
    randomness = Randomness(bytes(32), secure=secure)
    expected = noised([("a", Total(torch.zeros(99, dtype=dtype)), dtype)], 1.0, randomness)["a"]
    with gpu_path():
        found = noised([("a", Total(torch.zeros(99, dtype=dtype, device=DEVICE)), dtype)], 1.0, randomness)
    assert torch.equal(found["a"].cpu(), expected)


@pytest.mark.cuda
def test_the_tails_of_two_billion_values():
    with gpu_path() as device:
        values = torch.zeros(WORD // 2 + 5, device=device)
        noised([("a", Total(values), torch.float32)], 1.0, RANDOMNESS)
    (stream,) = philox.streams_of(RANDOMNESS, ["a"])
    assert values[-9:].tolist() == pytest.approx(
        [normal(stream, WORD // 2 - 4 + i) for i in range(9)], abs=1e-4
    )
    for limit in (4, 5, 5.5):
        found = sum(int((part.abs() > limit).sum()) for part in values.split(1 << 28))
        expected = 2 * stats.norm.sf(limit) * len(values)
        assert abs(found - expected) < 4 * expected**0.5


@pytest.mark.parametrize("angle", [0, 1 << 30, -1 << 31])
def test_the_highest_radius_word_and_a_right_angle_give_noise_too(angle):
    radii, angles = (torch.full((2, 1, 1), word, dtype=torch.int32) for word in (-1, angle))
    with mock.patch.object(
        philox,
        "words",
        lambda _, counters: (
            (radii, angles) if counters.ndim == 2 else (radii[:, 0].expand(2, len(counters)),) * 2
        ),
    ):
        assert philox._normals(torch.zeros(22, 1), torch.arange(1)).all()


def test_so_does_such_a_word_in_the_kernel(device):
    stream, index = (13045, 0, 0, 0), 138  # Found by search.
    assert np.float32(words(stream, index // 4)[index & 2]) == WORD
    with mock.patch.object(philox, "streams_of", lambda _, names: [stream] * len(names)):
        assert drawn(device, index + 2).all()
