"""A read fails, the user interrupts or looks, or a thread draws. The steps stay what they would have been."""

import contextlib
import itertools
import queue
import threading

import pytest
import torch
from torch.utils.data import DataLoader

import dpgrad
from dpgrad import PrivacyError, generators
from tests.support.census import Census, counter, ids_in, records
from tests.support.ranks import run_on_ranks
from tests.support.runs import Run, dataset

pytestmark = pytest.mark.filterwarnings(
    "ignore:A record could not be read", "ignore:A logical batch was left"
)


class Damaged:
    """The `bad` records cannot be read, or only `times` not."""

    def __init__(self, bad, times=-1, count=20):
        self.records, self.bad, self.times = records(count), bad, times

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        if index in self.bad and self.times:
            self.times -= 1
            raise OSError("The file is damaged.")
        return self.records[index]


class DamagedBatches(Damaged):
    def __getitems__(self, indices):
        return torch.stack([self[index] for index in indices])


def going_on(loader, errors):
    batches = iter(loader)
    while True:
        try:
            yield next(batches)
        except StopIteration:
            return
        except (OSError, TypeError, RuntimeError) as error:
            errors.append(error)


def asking_again(run, errors):
    run.train(1, lambda loader: going_on(loader, errors))


def beginning_again(run, errors, train=Census.train):
    while True:
        try:
            return train(run)
        except OSError as error:
            errors.append(error)


def in_updates(run, errors):
    beginning_again(run, errors, lambda run: list(run.optimizer.updates(lambda m, batch: m(batch).sum())))


def without(members, bad):
    return [[record for record in step if record not in bad] for step in members]


@pytest.mark.parametrize("limit", [None, 2])
@pytest.mark.parametrize("loop", [asking_again, beginning_again, in_updates])
def test_a_record_that_cannot_be_read_changes_no_step_and_no_other_record(loop, limit):
    bad, errors = {0, 3, 4, 11}, []  # The first is also the padding of an empty batch.
    run = Census(loader=DataLoader(Damaged(bad), 3), max_physical_batch_size=limit)
    with pytest.warns(UserWarning, match="could not be read"):
        for _ in range(2):
            loop(run, errors)
    assert run.members == without(Census(batch_size=3).train(2).members, bad)
    assert run.accounted == 14 and errors


@pytest.mark.parametrize(
    "case", ["workers", "whole batches", "None", "padded", "users", "once", "all of a batch"]
)
def test_the_same_iterator_goes_on_after_a_failed_read(case):
    bad, errors, size = set(range(1, 20, 2 if case == "all of a batch" else 6)), [], 5
    data, options, given = Damaged(bad, 1 if case == "once" else -1), {}, {}
    if case == "workers":
        options = {"num_workers": 2}
    elif case == "whole batches":
        data, options = DamagedBatches(bad), {"collate_fn": torch.clone}
    elif case == "None":
        data = [None if index in bad else record for index, record in enumerate(records(20))]
    elif case == "padded":
        given = {"max_physical_batch_size": 3, "pad_batches": True}
    elif case == "users":
        given = {"user_ids": range(20), "max_records_per_user": 1}
    elif case == "all of a batch":
        size = 1
    run = Census(loader=DataLoader(data, size, **options), **given)
    asking_again(run, errors)
    expected = Census(batch_size=size, **given).train().members
    assert run.members == (expected if case == "once" else without(expected, bad)) and errors
    assert case == "None" or all(isinstance(error, OSError) for error in errors)


def test_a_worker_that_times_out_loses_no_batch():
    errors, timed_out = [], torch.multiprocessing.Event()

    class Told(list):
        def append(self, error):
            errors.append(error), timed_out.set()

    loader = DataLoader(
        records(20), 5, num_workers=1, timeout=0.05, worker_init_fn=lambda _: timed_out.wait()
    )
    run = Census(loader=loader)
    asking_again(run, Told())
    assert run.members == Census().train().members and "timed out" in str(errors[0])


@pytest.mark.parametrize("data", [Damaged(range(20)), [torch.ones(1 + index) for index in range(20)]])
def test_a_batch_that_cannot_be_made_at_all_is_not_skipped(data):
    run, errors = Census(loader=DataLoader(data, 20)), []
    for _ in range(2):
        with pytest.raises(PrivacyError, match="could not be made"):
            asking_again(run, errors)
    assert run.accounted == 0 and len(errors) == 1


def test_a_loop_that_counts_a_failed_read_as_a_batch_is_warned():
    run = Census(loader=DataLoader(Damaged(range(20), 1), 5))
    with pytest.warns(UserWarning, match="only 3 of them"):
        batches = iter(run.loader)
        for _ in range(len(run.loader)):
            with contextlib.suppress(OSError):
                run.step(next(batches))
        batches.close()


def test_a_loader_without_an_engine_goes_on_too():
    errors = []
    batches = list(going_on(dpgrad.DPDataLoader(Damaged({2}, count=4), sample_rate=1.0), errors))
    assert [ids_in(batch) for batch in batches] == [[0, 1, 3]] and len(errors) == 1


# Ctrl-C


@pytest.mark.parametrize("held", [False, True], ids=["closed", "held by the traceback"])
@pytest.mark.parametrize("limit", [None, 2])
@pytest.mark.parametrize("after", ["forward", "backward"])
def test_after_ctrl_c_the_loop_begins_with_the_same_batch(after, limit, held):
    run, turns = Census(max_physical_batch_size=limit), itertools.count()

    def interrupt(place):
        if place == after and run.accounted == 1 and next(turns) == bool(limit):
            raise KeyboardInterrupt

    def train():
        kept = [enumerate(run.loader)]
        for _, batch in kept[0] if held else kept.pop():
            loss = run.model(batch).sum()
            interrupt("forward")
            loss.backward()
            interrupt("backward")
            run.optimizer.step()
            run.optimizer.zero_grad()

    with pytest.raises(KeyboardInterrupt) as caught:
        train()
    train()
    assert caught.tb and run.members == Census().train(2).members[:5]


def test_a_look_in_the_middle_of_a_step_disturbs_nothing():
    run, positions = Census(batch_size=10, max_physical_batch_size=2), []
    run.optimizer.attach_step_hook(lambda optimizer: positions.append(optimizer._run.position))
    for batch in run.loader:
        run.backward(batch)
        next(iter(run.loader))
        run.optimizer.step()
    assert run.members == Census(batch_size=10).train().members and positions == [1, 2]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_look_after_a_resume_leaves_the_rest_of_the_epoch(workers, tmp_path):
    budget = {"target_epsilon": 3, "epochs": 2}
    loader = DataLoader(dataset(), 5, num_workers=workers)
    run = Run(loader=loader, **budget).load(Run(**budget).train(3).save(tmp_path / "run.pt"))
    next(iter(run.loader))
    for _ in range(2):
        for batch in run.loader:
            run.backward(batch)
            run.optimizer.step()
    assert run.optimizer.steps == 8


# A thread


def prefetched(loader):
    def fill():
        for batch in loader:
            torch.rand(1)
            waiting.put(batch)
        waiting.put(None)

    waiting = queue.Queue(1)
    threading.Thread(target=fill, daemon=True).start()
    while (batch := waiting.get()) is not None:
        yield batch


def test_a_prefetching_thread_may_draw_during_two_passes():
    def draw(_):
        thread = threading.Thread(target=torch.rand, args=[1])
        thread.start(), thread.join()

    def during_backward(_, __, output):
        if output.requires_grad:
            output.register_hook(draw)

    run = Census(strategy="two_pass")
    run.model._module.register_forward_hook(during_backward, prepend=True)
    assert run.train(2, prefetched).members == Census().train(2).members


def failing_on_one_rank():
    def again(run):
        with contextlib.suppress(OSError, RuntimeError):  # The other rank is told of it.
            return list(run.optimizer.updates(lambda model, batch: model(batch).sum()))
        return again(run)

    bad, expected = {3, 4, 11}, Census().train().members
    for loop in (again, lambda run: asking_again(run, [])):
        model = torch.nn.parallel.DistributedDataParallel(counter())
        run = Census(model=model, loader=DataLoader(Damaged(bad), 5), max_physical_batch_size=2)
        loop(run)
        assert run.members == without(expected, bad) != expected


def test_ranks_stay_in_step_when_a_read_fails_on_one():
    run_on_ranks(failing_on_one_rank, 2)


def test_a_thread_that_ends_its_fetch_gives_no_forward_pass_the_known_seed():
    cpu = torch.device("cpu")
    known = torch.manual_seed(0).get_state()
    fetching, forward = generators.seeded(cpu, [], b"fetch"), generators.seeded(cpu, [], b"model")
    fetching.__enter__()
    with forward:
        fetching.__exit__(None, None, None)
        assert not torch.equal(torch.get_rng_state(), known)
    assert torch.equal(torch.get_rng_state(), known)
