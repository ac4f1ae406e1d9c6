"""What backward holds stays within its allowance, and only what was dropped is made again."""

import copy
import itertools
import math
from collections import Counter
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dpgrad import PrivacyError
from dpgrad.forms import OuterForm, grams, tensors_of
from dpgrad.grad_sample.batch import Batch
from dpgrad.training import free_memory, strategy
from tests.support import reference
from tests.support.tiny import Net, squares
from tests.training.test_optimizer import expected_sum

BLOCKS, WIDTH = 6, 64
BLOCK_BYTES = 4 * (5 * 4 * WIDTH * 8)  # The inputs and backprops of two layers, for `records()`.


def deep(reentrant=False, change=lambda h: h):
    def forward(self, x):
        x = self.first(x)
        for number, block in enumerate(self.blocks):

            def run(h, number=number, block=block):
                self._calls[number] += 1
                return h + block(change(h))

            x = checkpoint(run, x, use_reentrant=reentrant)
        return x

    torch.manual_seed(0)
    blocks = (
        [nn.Linear(WIDTH, WIDTH, False), nn.Tanh(), nn.Linear(WIDTH, WIDTH, False)] for _ in range(BLOCKS)
    )
    model = Net(forward, first=nn.Linear(2, WIDTH), blocks=nn.ModuleList(nn.Sequential(*b) for b in blocks))
    model._calls = Counter()
    return model.double()


def records(length=4):
    return {"x": torch.randn(5, length, 2, generator=torch.Generator().manual_seed(0)).double()}


def held_bytes(batch):
    tensors = (tensor for forms in batch.held.values() for form in forms for tensor in tensors_of(form))
    return sum(storage.nbytes() for storage in {tensor.untyped_storage() for tensor in tensors})


class Steady:
    """A private run that is past the checks of its first two steps."""

    def __init__(self, model, bound=0.1, **options):
        self.model, self.made = model, reference.made_private(model, records(), bound, **options)
        self.step()
        self.step()

    def step(self, loss=squares):
        """Notes the blocks that ran a third time, and the most that was held before a form came."""
        self.model._calls.clear()
        self.most = 0

        def add(batch, *arguments, add=Batch.add, **named):
            add(batch, *arguments, **named)
            self.most = max(self.most, held_bytes(batch))

        with mock.patch.object(Batch, "add", add):
            reference.run_epoch(*self.made, loss)
        self.repeated = sorted(number for number, count in self.model._calls.items() if count > 2)
        return {name: 5 * gradient for name, gradient in reference.gradients_of(self.made[0]).items()}


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_second_pass_shortens_as_the_allowance_grows_and_the_sum_is_the_same(reentrant):
    expected = reference.clipped_sum(reference.record_gradients(deep(), squares, records()), 0.1)
    whole = Steady(deep(reentrant), strategy="one_pass").step()
    reference.assert_close(whole, expected)
    for blocks in (0, 2, 5, 6):
        allowance = (blocks + 0.4) * BLOCK_BYTES * (blocks > 0)
        run = Steady(deep(reentrant), max_held_bytes=allowance)
        found = run.step()
        assert all(torch.equal(found[name], whole[name]) for name in whole)
        assert allowance - BLOCK_BYTES < run.most <= allowance
        assert run.repeated == list(range(blocks, BLOCKS))


class Recomputed(torch.autograd.Function):
    """A reentrant checkpoint that is not torch's own."""

    @staticmethod
    def forward(ctx, block, x):
        ctx.block, ctx.x = block, x.detach().requires_grad_()
        return block(x)

    @staticmethod
    def backward(ctx, gradient):
        with torch.enable_grad():
            ctx.block(x := ctx.x.detach().requires_grad_()).backward(gradient)
        return None, x.grad


def test_another_librarys_checkpoint_is_repeated_too():
    def forward(self, x):
        return Recomputed.apply(self.last, Recomputed.apply(self.mid, self.first(x)))

    model = Net(forward, first=nn.Linear(2, WIDTH), mid=nn.Linear(WIDTH, WIDTH), last=nn.Linear(WIDTH, WIDTH))
    reference.assert_exact(model.double(), squares, records(), max_held_bytes=BLOCK_BYTES)


def longer(model, batch):
    return squares(model, {"x": batch["x"].repeat(1, 5, 1)})


@pytest.mark.parametrize("by_default", [False, True])
def test_a_later_longer_batch_stays_within_the_allowance(by_default, monkeypatch):
    allowance = 14 * BLOCK_BYTES
    monkeypatch.setattr(strategy, "_NEGLIGIBLE_BYTES", 0)
    monkeypatch.setattr(strategy, "free_bytes", lambda *_: 3 * allowance)
    run = Steady(deep(), max_held_bytes=None if by_default else allowance)
    run.step()
    assert not run.repeated
    run.step()  # It repeats the checks.
    found = run.step(longer)
    assert 0 < len(run.repeated) < BLOCKS and 0 < run.most <= allowance
    reference.assert_close(
        found, reference.clipped_sum(reference.record_gradients(deep(), longer, records()), 0.1)
    )


def test_a_part_that_does_not_repeat_itself_is_refused():
    scales = [itertools.repeat(1)]
    run = Steady(deep(change=lambda h: h * next(scales[0])), max_held_bytes=3 * BLOCK_BYTES)
    scales[0] = itertools.count(1, 0.1)
    with pytest.raises(PrivacyError, match="two runs"):
        run.step()


@pytest.mark.parametrize("options", [{}, {"max_held_bytes": 0}, {"strategy": "two_pass"}], ids=str)
def test_per_layer_bounds_hold_nothing_and_repeat_nothing(options, monkeypatch):
    monkeypatch.setattr(strategy.Strategy, "_is_costly", lambda *_: not options)
    bounds = [0.01 * (1 + place % 3) for place in range(2 + 2 * BLOCKS)]
    run = Steady(deep(), bounds, clipping="per_layer", **options)
    gradients = reference.record_gradients(deep(), squares, records())
    reference.assert_close(run.step(), expected_sum("per_layer", gradients, bounds))
    assert run.most == 0 and not run.repeated
    private, _, loader = run.made
    squares(private, next(iter(loader))).backward()
    assert torch.allclose(private.per_sample_gradient_norms, reference.norms_of(gradients))


def by_layer(model):
    return reference.made_private(model, records(), 0.1, clipping="per_layer", max_held_bytes=0, lr=1.0)


def test_per_layer_bounds_cover_both_uses_of_a_weight_and_both_backward_passes():
    model = deep()
    model.blocks[4][0].weight = model.blocks[0][0].weight
    expected = expected_sum("per_layer", reference.record_gradients(model, squares, records()), 0.1)
    for passes in (1, 2):
        private, optimizer, loader = by_layer(copy.deepcopy(model))
        loss = squares(private, next(iter(loader))) / passes
        for remaining in reversed(range(passes)):
            loss.backward(retain_graph=remaining > 0)
        optimizer.step()
        reference.assert_close({n: 5 * g for n, g in reference.gradients_of(private).items()}, expected)


def test_a_second_gradient_for_a_layer_that_is_clipped_already_is_refused():
    private, optimizer, loader = by_layer(deep())
    batch = next(iter(loader))
    for _ in range(2):
        squares(private, batch).backward()
    with pytest.raises(PrivacyError, match="after its batch was clipped.*one_pass"):
        optimizer.step()
    assert all(map(torch.equal, private.parameters(), deep().parameters()))


@pytest.mark.parametrize(
    "options",
    [{"max_held_bytes": bad} for bad in (-1, math.nan, "2GB")]
    + [{"max_held_bytes": 0, "strategy": "one_pass"}],
    ids=str,
)
def test_a_bad_allowance_is_named(options):
    with pytest.raises((ValueError, TypeError), match="max_held_bytes"):
        reference.made_private(deep(), records(), **options)


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/job/step", {"job/memory.max": 900, "job/memory.current": 500, "job/step/memory.max": "max"}),
        ("4:memory:/hidden", {"memory/memory.limit_in_bytes": 900, "memory/memory.usage_in_bytes": 500}),
    ],
)
def test_a_containers_limit_bounds_the_free_memory(line, files, tmp_path, monkeypatch):
    for name, value in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
        (tmp_path / name).with_name("memory.stat").write_text("inactive_file 200\ntotal_inactive_file 200\n")
    (tmp_path / "own").write_text(f"2:cpu:/\n{line}\n")
    monkeypatch.setattr(free_memory, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(free_memory, "_GROUPS", tmp_path)
    assert free_memory.free_bytes(torch.device("cpu"), 2) == 300


@pytest.mark.cuda
def test_what_a_gpu_holds_is_not_free():
    device = torch.device("cuda", 0)
    before, taken = free_memory.free_bytes(device, 1), torch.empty(1 << 28, dtype=torch.uint8, device=device)
    assert 0 < free_memory.free_bytes(device, 1) <= before - taken.nbytes / 2


@pytest.mark.parametrize("seeded", [False, True])
def test_the_clock_chooses_a_way_to_the_gram_matrices_only_in_a_run_without_a_seed(seeded, monkeypatch):
    now, used = [0.0], []

    def taking(seconds, way):
        def timed(factor):
            now[0] += seconds
            used.append(seconds)
            return way(factor)

        return timed

    monkeypatch.setattr(grams, "WAYS", list(map(taking, (3, 1, 2), grams.WAYS)))
    monkeypatch.setattr(grams, "time", mock.Mock(perf_counter=lambda: now[0]))
    monkeypatch.setattr(grams, "_timings", type(grams._timings)(list))
    run = Steady(
        deep(), noise_multiplier=1.0, noise_generator=torch.Generator().manual_seed(0) if seeded else None
    )
    assert set(used) == ({3} if seeded else {1, 2, 3})
    used.clear()
    run.step()
    assert set(used) == ({3} if seeded else {1})


@pytest.mark.parametrize("way", grams.WAYS)
@pytest.mark.parametrize("count", [2, 70, 150])
def test_each_way_gives_the_same_norms(way, count, monkeypatch):
    monkeypatch.setattr(grams, "WAYS", [way])
    form = OuterForm(torch.randn(3, count, 9).double(), torch.randn(3, 7, count).double().mT)
    assert torch.allclose(form.squared_norms(), form.dense().square().sum((1, 2)))
