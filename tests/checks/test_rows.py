"""Each release holds the records of one draw once, however the loop collates, copies and reorders them."""

import collections
import contextlib
import copy
import gc
import io
import itertools
import pickle
import weakref

import numpy as np
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from torch import nn
from torch.nn.utils import rnn
from torch.utils.data import DataLoader

from dpgrad import PrivacyError
from tests.support.census import Census, counter, records

PADDED = {"max_physical_batch_size": 6, "pad_batches": True}
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


def drawn(epochs=3, **options):
    """The draws under the same seed, by the plainest loop."""
    return Census(**options).train(epochs).members


def test_the_plainest_loop_releases_what_it_is_given():
    run, given = Census(), []
    run.train(5, lambda loader: (given.append(batch.argmax(1).tolist()) or batch for batch in loader))
    assert len(run.members) == 20 and len({tuple(members) for members in run.members}) > 15
    assert all(
        members == rows or (members, rows) == ([], [0])
        for members, rows in zip(run.members, given, strict=True)
    )


@pytest.mark.parametrize("strategy", ["one_pass", "two_pass"])
@pytest.mark.parametrize("workers", [0, 1])
def test_padding_with_a_collate_function_that_sorts(workers, strategy):
    def by_id(items):
        return torch.stack(sorted(items, key=torch.argmax))

    loader = DataLoader(records(20), 5, collate_fn=by_id, num_workers=workers)
    assert Census(loader=loader, strategy=strategy, **PADDED).train(3).members == drawn()


def test_padding_with_a_collate_function_that_reuses_its_buffer():
    buffer = torch.empty(6, 84, dtype=torch.float64)
    loader = DataLoader(records(20), 5, collate_fn=lambda items: torch.stack(items, out=buffer[: len(items)]))
    assert Census(loader=loader, **PADDED).train(3).members == drawn()


Pair = collections.namedtuple("Pair", "x names")


def test_every_part_of_a_batch_is_padded_along_its_own_rows():
    def collate(items):
        x = torch.stack(items)
        names = [f"record {int(item.argmax())}" for item in items]
        return {"pair": Pair(x, names), "time_first": x[:, :5].T, "array": x.numpy(), "fixed": torch.ones(5)}

    for batch in Census(loader=DataLoader(records(20), 5, collate_fn=collate), **PADDED).loader:
        x, names = batch["pair"]
        assert names == [f"record {i}" for i in x.argmax(1).tolist()] and len(names) == 6
        assert torch.equal(batch["time_first"], x[:, :5].T) and np.array_equal(batch["array"], x.numpy())
        assert batch["fixed"].shape == (5,)


def test_a_packed_sequence_is_padded_too():
    def unpacked(loader):
        for batch in loader:
            assert len(batch.data) == 6
            yield batch.data

    loader = DataLoader(records(20), 5, collate_fn=lambda items: rnn.pack_sequence([i[None] for i in items]))
    assert Census(loader=loader, **PADDED).train(3, unpacked).members == drawn()


def through_numpy(batch):
    return torch.from_numpy(batch.numpy().copy())


def peeking(loader):
    for batch in loader:
        next(iter(loader))
        yield batch


@pytest.mark.parametrize("persistent", [False, True])
def test_a_peek_in_mid_epoch(persistent):
    loader = DataLoader(records(100), 1, num_workers=int(persistent), persistent_workers=persistent)
    run, given = Census(100, loader=loader, **PADDED), []
    for batch in itertools.islice(peeking(run.loader), 12):
        given.append(sorted(set(batch.argmax(1).tolist())))
        run.step(batch)
    assert all(members in (rows, []) for members, rows in zip(run.members, given, strict=True))
    assert sum(0 in members for members in run.members) <= 1 and any(run.members)


def ahead(batches):
    """Each batch is made ready before the one before it is run."""
    waiting = []
    for batch in batches:
        yield from waiting
        waiting = [batch]
    yield from waiting


COPIES = {
    "clone": torch.clone,
    "types": lambda x: x.half().to("cpu", torch.float64, non_blocking=True),
    "arithmetic": lambda x: (2 * x.T.contiguous() - torch.zeros(len(x))).T / 2,
    "staged": lambda x: torch.empty(x.shape, dtype=x.dtype).copy_(x),
    "masked": lambda x: x.index_put_((x == 0,), torch.zeros(int((x == 0).sum())).double()),
    "deep": copy.deepcopy,
    "shallow": copy.copy,
    "columns": lambda x: torch.cat([x[:, :7], x[..., 7:]], 1),
}


@pytest.mark.parametrize(
    "options", [{}, PADDED, {"max_physical_batch_size": 2}], ids=["whole", "padded", "cut"]
)
@pytest.mark.parametrize("how", COPIES)
def test_copying_one_batch_ahead(how, options):
    run = Census(**options).train(3, lambda loader: ahead(map(COPIES[how], loader)))
    assert run.members == drawn()


@pytest.mark.parametrize("options", [{}, PADDED])
def test_batches_rebuilt_outside_torch_are_refused_unless_vouched_for(options):
    with pytest.raises(PrivacyError, match="cannot be shown to be sound.*trust_loss"):
        Census(**options).train(3, lambda loader: map(through_numpy, loader))
    run = Census(trust_loss=True, **options).train(3, lambda loader: map(through_numpy, loader))
    assert run.members == drawn()


def ends_swapped(x):
    x[0], x[-1] = x[-1].clone(), x[0].clone()
    return x


def jittered(x):
    """The copies that are padding then differ from their records."""
    return x * (1 + torch.rand(len(x), 1))


@pytest.mark.parametrize(
    "reorder",
    [
        lambda x: x[torch.randperm(len(x))],
        lambda x: x[x.argmax(1).argsort(descending=True), :],
        lambda x: x.index_select(0, torch.randperm(len(x))),
        lambda x: x.T[..., torch.randperm(len(x)).tolist()].T,
        lambda x: x.flip(0),
        lambda x: x.roll(2, 0),
        reversed,
        lambda x: x.gather(0, torch.randperm(len(x))[:, None].expand_as(x)),
    ],
)
@pytest.mark.parametrize("mode", [None, "hooks"])
def test_rows_are_followed_when_the_loop_reorders_them(reorder, mode):
    run = Census(grad_sample_mode=mode, **PADDED).train(3, lambda loader: map(jittered, map(reorder, loader)))
    assert run.members == drawn()


@pytest.mark.parametrize(
    "reorder",
    [
        ends_swapped,
        lambda x: x.scatter(0, torch.arange(len(x)).flip(0)[:, None].expand_as(x), x),
        lambda x: rnn.pack_sequence(list(x.flip(0)[:, None])).data,
        lambda x: torch.stack(list(x)[::-1]),
        lambda x: torch.cat([x[3:], x[:3]]),
    ],
)
@pytest.mark.parametrize("options", [{}, PADDED])
def test_rows_are_followed_when_the_loop_takes_them_apart(reorder, options):
    assert Census(**options).train(3, lambda loader: map(reorder, loader)).members == drawn()


def test_padding_is_found_in_a_packed_sequence():
    class Unpacking(nn.Linear):
        def forward(self, packed):
            return super().forward(rnn.pad_packed_sequence(packed, batch_first=True)[0][:, 0])

    def packed(x):
        return rnn.pack_padded_sequence(x[torch.randperm(len(x))][:, None], [1] * len(x), batch_first=True)

    run = Census(model=Unpacking(84, 1, bias=False).double(), **PADDED)
    assert run.train(3, lambda loader: map(packed, loader)).members == drawn()


def test_padding_that_is_moved_and_changed_is_refused():
    run = Census(**PADDED)
    with pytest.raises(PrivacyError, match="several records"):
        run.train(3, lambda loader: (jittered(batch.sort(0).values) for batch in loader))
    assert not run.members


def test_a_dimension_as_long_as_the_batch_is_not_taken_for_its_rows():
    def mirrored_twice_at_random(x):
        square = x.view(6, 14, 6)
        return jittered(torch.where(torch.rand(6, 1, 1) < 0.5, square.flip(-1).flip(2), square).flatten(1))

    assert Census(**PADDED).train(3, lambda loader: map(mirrored_twice_at_random, loader)).members == drawn()


def test_a_buffer_that_is_refilled_forgets_its_batch():
    run = Census(**PADDED)
    buffer = next(iter(Census(**PADDED).loader)).clone()
    assert run.train(3, lambda loader: (batch + 0 * buffer.normal_() for batch in loader)).members == drawn()


class Both(tuple):
    def __new__(cls, x, count):
        return super().__new__(cls, (x, count))

    x = property(lambda self: self[0])


class Attributes(dict):
    def __init__(self, x, count):
        super().__init__(x=x, count=count)
        self.__dict__ = self


class Delegating:
    def __init__(self, x, count):
        self.inner = Attributes(x, count)

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Noted(list):
    def __init__(self, x, count):
        super().__init__([x, count])
        self.note = "kept"

    x = property(lambda self: self.note and self[0])


@pytest.mark.parametrize("options", [{}, PADDED])
@pytest.mark.parametrize("kind", [Both, Attributes, Delegating, Noted])
def test_batches_of_the_users_own_classes(kind, options):
    def inputs(loader):
        for batch in loader:
            assert type(batch) is kind and (not options or len(batch.x) == 6)
            yield batch.x

    loader = DataLoader(records(20), 5, collate_fn=lambda items: kind(torch.stack(items), len(items)))
    assert Census(loader=loader, **options).train(3, inputs).members == drawn()


def cut_in(x):
    x[:, :10] = x[torch.arange(len(x)).roll(1), :10]
    return x


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x[torch.zeros(len(x), dtype=torch.long)], "some repeat"),
        (lambda x: x.gather(0, torch.zeros_like(x).long()), "some repeat"),
        (lambda x: 0.5 * x + 0.5 * x.flip(0), "several records"),
        (lambda x: torch.lerp(x, x.roll(1, 0), 0.5), "several records"),
        (cut_in, "several records"),
    ],
)
def test_a_record_in_two_rows_is_refused(change, message):
    run = Census(batch_size=10)
    with pytest.raises(PrivacyError, match=message):
        run.train(1, lambda loader: map(change, loader))
    assert not run.members


def test_one_batch_in_two_orders_is_refused():
    run = Census(batch_size=10)
    batch = next(iter(run.loader))
    (run.model(batch) + run.model(batch.flip(0))).sum().backward()
    with pytest.raises(PrivacyError, match="two orders"):
        run.optimizer.step()


def test_a_batch_of_another_loader_is_refused():
    run, other = Census(batch_size=20), Census(batch_size=20)
    next(iter(run.loader))
    with pytest.raises(PrivacyError, match="latest make_private"):
        run.step(next(iter(other.loader)))


@pytest.fixture
def accelerator():
    yield Accelerator
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


@pytest.mark.parametrize("options", [{}, PADDED, {"max_physical_batch_size": 2}])
def test_accelerate_prepares_the_private_loader(accelerator, options):
    run = Census(**options)
    run.model, run.optimizer, run.loader = accelerator(cpu=True).prepare(run.model, run.optimizer, run.loader)
    assert run.train(3).members == drawn() and run.accounted == 12


def test_accelerate_has_the_batches_brought_to_the_models_device(accelerator):
    run = Census(model=nn.Linear(84, 1, device="meta"))
    assert next(iter(run.loader)).is_cpu
    assert next(iter(accelerator(cpu=True).prepare(run.loader))).is_meta


@pytest.mark.parametrize("steps", [2, 4])
@pytest.mark.parametrize("zero_first", [False, True])
def test_accelerates_accumulation_is_refused(accelerator, steps, zero_first):
    run, accelerator = Census(batch_size=2), accelerator(cpu=True, gradient_accumulation_steps=steps)
    model, optimizer, loader = accelerator.prepare(run.model, run.optimizer, run.loader)
    with pytest.raises(PrivacyError, match="max_physical_batch_size"):
        for batch in loader:
            with accelerator.accumulate(model):
                if zero_first:
                    optimizer.zero_grad()
                accelerator.backward(model(batch).sum())
                optimizer.step()
                optimizer.zero_grad()
    assert not run.members and run.accounted == 0


@pytest.mark.parametrize("steps", [1, 2, 4])
def test_accelerates_accumulation_is_refused_if_it_has_prepared_first(accelerator, steps):
    accelerator, model = accelerator(cpu=True, gradient_accumulation_steps=steps), counter()
    prepared = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(records(20), 5)
    )
    run = Census(**dict(zip(["model", "optimizer", "loader"], prepared, strict=True)))
    refusal = pytest.raises(PrivacyError, match="gradient_accumulation_steps")
    with refusal if steps > 1 else contextlib.nullcontext():
        for batch in run.loader:
            with accelerator.accumulate(run.model):
                run.step(batch)
    assert run.members == (drawn(1) if steps == 1 else []) and run.accounted == len(run.members)


def test_a_batch_is_an_ordinary_tensor_to_the_user_and_the_model():
    run, seen = Census(), []
    run.model._module.register_forward_pre_hook(lambda _, args: seen.append(type(args[0])))
    batch = next(iter(run.loader))
    plain = torch.tensor(batch.tolist(), dtype=torch.float64)
    assert repr(batch) == repr(plain) and type(torch.zeros_like(batch)) is torch.Tensor
    stream = io.BytesIO()
    torch.save(batch, stream)
    for loaded in (
        torch.load(io.BytesIO(stream.getvalue()), weights_only=True),
        pickle.loads(pickle.dumps(batch)),
    ):
        assert type(loaded) is torch.Tensor and torch.equal(loaded, plain) and not vars(loaded)
    run.step(batch.requires_grad_())
    assert batch.grad.shape == batch.shape and set(seen) == {torch.Tensor}
    assert batch.detach().unsqueeze_(0).shape == (1, *plain.shape)


def test_compiled_code_takes_the_loaders_batches():
    doubled = torch.compile(lambda x: 2 * x, backend="aot_eager", fullgraph=True)
    run = Census(**PADDED)
    run.model = torch.compile(run.model, backend="aot_eager")
    assert run.train(2).train(1, lambda loader: map(doubled, loader)).members == drawn()


def test_a_compiled_step():
    run = Census(**PADDED)
    run.step = torch.compile(run.step, backend="eager")
    assert run.train(3).members == drawn() and run.accounted == 12


def test_the_loader_does_not_keep_the_model():
    run = Census().train()
    loader, model = run.loader, weakref.ref(run.model._module)
    del run
    gc.collect()
    assert model() is None and len(list(loader)) == 4
