"""A user who does things in any order. Any step may be refused, but what is released must be sound."""

import contextlib
import io
import itertools
from unittest import mock

import pytest
import torch
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch.utils.data import DataLoader

import dpgrad
from dpgrad.checks import flow
from dpgrad.mechanism.noise import IndependentNoise
from tests.support.census import SIGMA, SPARE, Census, records

COUNT = 12
OPTIONS = st.fixed_dictionaries(
    {
        "strategy": st.sampled_from(["one_pass", "two_pass"]),
        "grad_sample_mode": st.sampled_from([None, "hooks"]),
        "cut": st.sampled_from([(None, False), (2, False), (3, True), (8, True)]),
    }
)
COPIES = st.sampled_from(
    [lambda x: x, torch.clone, lambda x: x.flip(0), lambda x: torch.tensor(x.tolist()).double()]
)


def stop(*_, **__):
    raise KeyboardInterrupt


class CarelessUser(RuleBasedStateMachine):
    @initialize(options=OPTIONS)
    def begin(self, options):
        self.counts, self.noise, self.draws, self.unreleased = [], [], [], 0
        self.held, self.used, self.saved = [], [], []
        self.wrap(
            options, loader=DataLoader(records(COUNT), 4, collate_fn=lambda rows: torch.stack(rows[::-1]))
        )

    def wrap(self, options, **given):
        """Always with the same seed, so that only the ledger keeps the noise and the draws fresh."""
        (limit, pad), others = options["cut"], {k: v for k, v in options.items() if k != "cut"}
        self.run = Census(COUNT, max_physical_batch_size=limit, pad_batches=pad, **others, **given)
        self.run.counts, self.run.noise = self.counts, self.noise
        self.batches = iter(self.run.loader)

    def attempt(self, batch, draw, work=None):
        """`draw` is the one that the batch is of. The weights change only with a release of all of it."""
        releases, weight = len(self.counts), self.run.model.weight.clone()
        with contextlib.suppress(dpgrad.PrivacyError, KeyboardInterrupt):
            (work or self.run.step)(batch)
        if len(self.counts) == releases:
            assert torch.equal(self.run.model.weight, weight)
            return
        assert self.counts[-1].min() >= 0 and self.counts[-1].max() <= 1
        assert self.counts[-1].nonzero().flatten().tolist() == draw.units.tolist()
        assert draw.index.number not in self.draws
        self.draws.append(draw.index.number)

    def next_batch(self):
        batch = None
        with contextlib.suppress(dpgrad.PrivacyError):  # A pass ends so if a batch was skipped.
            batch = next(self.batches, None)
        if batch is None:
            self.batches = iter(self.run.loader)
            return self.next_batch()
        return batch, flow.trace_of(batch).scope.microbatch.logical_batch

    @rule(copy=COPIES)
    def step(self, copy):
        batch, draw = self.held.pop(0) if self.held else self.next_batch()
        self.used.append((batch, draw))
        self.attempt(copy(batch), draw)

    @rule(copy=COPIES)
    def prefetch(self, copy):
        batch, draw = self.next_batch()
        self.held.append((copy(batch), draw))

    @precondition(lambda self: self.used)
    @rule(age=st.integers(1, 3))
    def repeat(self, age):
        self.attempt(*self.used[-min(age, len(self.used))])

    @rule(count=st.integers(1, 4))
    def take_updates(self, count):
        with contextlib.suppress(dpgrad.PrivacyError):
            list(itertools.islice(self.run.optimizer.updates(lambda model, batch: model(batch).sum()), count))

    @rule()
    def peek(self):
        next(iter(self.run.loader))

    @rule()
    def skip(self):
        self.next_batch()

    @rule()
    def break_out(self):
        self.batches, self.held = iter(self.run.loader), []

    @rule(zero=st.booleans())
    def backward_alone(self, zero):
        self.attempt(*self.next_batch(), self.run.backward)
        if zero:
            self.run.model.zero_grad()

    @rule()
    def step_without_zeroing(self):
        self.attempt(*self.next_batch(), lambda batch: (self.run.backward(batch), self.run.optimizer.step()))

    @rule()
    def evaluate(self):
        with torch.no_grad():
            self.run.model.eval()(next(iter(self.run.loader)))
        vars(self.run.model._module).pop("forward", None)
        self.run.model.train()

    @rule(where=st.sampled_from(["forward", "backward", "noise", "update"]))
    def interrupt(self, where):
        def stop_backward(_, __, output):
            output.register_hook(stop)

        model, accounted, releases = self.run.model._module, self.run.accounted, len(self.counts)
        with {
            "forward": lambda: model.register_forward_hook(stop, prepend=True),
            "backward": lambda: model.register_forward_hook(stop_backward, prepend=True),
            "noise": lambda: mock.patch.object(IndependentNoise, "add", stop),
            "update": lambda: self.run.plain.register_step_pre_hook(stop),
        }[where]():
            self.attempt(*self.next_batch())
        if where == "noise":
            assert len(self.counts) == releases
            self.unreleased += self.run.accounted - accounted

    @rule()
    def save(self):
        self.saved.append(stream := io.BytesIO())
        self.run.engine.save_checkpoint(path=stream, module=self.run.model, optimizer=self.run.optimizer)

    @precondition(lambda self: self.saved)
    @rule(age=st.integers(1, 3))
    def load(self, age):
        stream = io.BytesIO(self.saved[-min(age, len(self.saved))].getvalue())
        self.run.engine.load_checkpoint(path=stream, module=self.run.model, optimizer=self.run.optimizer)

    @rule(options=OPTIONS, same_engine=st.booleans(), unwrap=st.booleans())
    def wrap_again(self, options, same_engine, unwrap):
        run = self.run
        model = run.model.to_standard_module() if unwrap else run.model
        self.wrap(options, model=model, loader=run.loader, engine=run.engine if same_engine else None)

    @rule()
    def new_optimizer(self):
        self.run.plain = torch.optim.SGD(self.run.model.parameters(), 0.1)
        options = {"noise_multiplier": SIGMA, "max_grad_norm": 1, "expected_batch_size": 4}
        generator = torch.Generator().manual_seed(0)
        self.run.use(dpgrad.DPOptimizer(self.run.plain, loss_reduction="sum", generator=generator, **options))

    @rule()
    def come_to_their_senses(self):
        """Whatever went before, a proper loop is refused at most once."""
        self.break_out()
        releases = len(self.counts)
        with contextlib.suppress(dpgrad.PrivacyError):
            self.run.train()
        self.run.train()
        assert len(self.counts) > releases

    @invariant()
    @flow.watch.paused()  # It is no part of the user's loop, and following it would take a third of the time.
    def every_release_is_sound(self):
        assert all(counts.min() >= 0 and counts.max() <= 1 for counts in self.counts)
        assert self.run.engine.accountant.history in ([], [(SIGMA, 4 / COUNT, self.run.accounted)])
        assert self.run.accounted == len(self.counts) + self.unreleased
        if self.noise:
            noise = torch.stack(self.noise) / SIGMA
            assert len(noise.unique()) == len(noise) * SPARE
            assert noise.std(1).min() > 0.6 and noise.std(1).max() < 1.4


def play(**options):
    limits = settings(max_examples=100, stateful_step_count=30, report_multiple_bugs=False, **options)
    run_state_machine_as_test(CarelessUser, settings=limits)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_whatever_is_released_is_sound():
    play(phases=[Phase.generate])  # Shrinking takes minutes.
