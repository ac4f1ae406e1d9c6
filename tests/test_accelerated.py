"""Every order of `prepare` and `make_private` is exact, or is refused with the right order named."""

import itertools
import os
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState

import dpgrad
from dpgrad import PrivacyError
from tests.support import reference
from tests.support.frameworks import assert_one_record_is_bounded, expected, loss_of, moved, tagger, texts
from tests.support.ranks import run_on_ranks
from tests.support.runs import flat, spending

PARTS = ("model", "optimizer", "loader")
# When each part is prepared, if at all.
ORDERS = [
    dict(zip(PARTS, when, strict=True)) for when in itertools.product(["before", "after", None], repeat=3)
]
FIRST, LAST = dict.fromkeys(PARTS, "before"), dict.fromkeys(PARTS, "after")
MODEL_FIRST = {**LAST, "model": "before"}
RIGHT_ORDER = r"accelerator\.prepare\(model\)`,? first"


def reset():
    AcceleratorState._reset_state(True)
    GradientState._reset_state()


@pytest.fixture(autouse=True)
def _without_an_earlier_accelerator():
    reset()
    yield
    reset()


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


class Job:
    """`order` says when each part is prepared. The scheduler goes with the optimizer."""

    def __init__(self, order, batch=None, batch_size=None, *, settings=None, loading=None, **options):
        reset()
        loading = DataLoaderConfiguration(**{"split_batches": True, **(loading or {})})
        self.accelerator = Accelerator(cpu=True, dataloader_config=loading, **settings or {})
        self.engine, self.order = dpgrad.PrivacyEngine(accountant="rdp"), order
        self.model = self.plain = options.pop("model", None) or tagger()
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1.0, momentum=0.5)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2, 0.5)
        records = reference.loader_over(batch or texts(), batch_size)
        self.loader = torch.utils.data.DataLoader(records.dataset, records.batch_size, shuffle=True)
        self.prepare("before")
        if "target_epsilon" in options:
            make = self.engine.make_private_with_epsilon
        else:
            make, options = self.engine.make_private, {"noise_multiplier": 0.0, **options}
        self.model, self.optimizer, self.loader = make(
            module=self.model,
            optimizer=self.optimizer,
            data_loader=self.loader,
            **{"max_grad_norm": 1.0, "max_physical_batch_size": 3, **options},
        )
        self.private = self.optimizer
        self.prepare("after")

    def prepare(self, when):
        names = [name for name in PARTS if self.order[name] == when]
        names += ["scheduler"] * ("optimizer" in names)
        made = self.accelerator.prepare(*(getattr(self, name) for name in names), None, None)
        vars(self).update(zip(names, made, strict=False))

    def train(self, steps=1):
        end = self.private.steps + steps
        while self.private.steps < end:
            for batch in self.loader:
                with self.accelerator.accumulate(self.model):
                    self.accelerator.backward(loss_of(self.model, batch))
                    self.optimizer.step()
                    self.optimizer.zero_grad()
                if self.order["optimizer"]:
                    self.scheduler.step()
                if self.private.steps == end:
                    break
        return self


def orders_are_exact_or_refused():
    bound, wanted = expected(texts())
    for order in ORDERS:
        model = tagger()
        local = ranks() > 1 and order["model"] != "before"
        with warnings.catch_warnings(record=True) as told:
            warnings.simplefilter("always")
            if local and any(order.values()):
                with pytest.raises(PrivacyError, match=RIGHT_ORDER):
                    Job(order, model=model).train()
                assert torch.equal(flat(model.parameters()), flat(tagger().parameters())), order
                continue
            job = Job(order, model=model, max_grad_norm=bound).train()
        assert any("not parallel" in str(warning.message) for warning in told) == local, order
        reference.assert_close(moved(model, 8), wanted)
        assert job.engine.accountant.history == [(0.0, 1.0, 1)], order


def one_record_is_bounded():
    def private_sum(batch, bound):
        job = Job(MODEL_FIRST, batch, max_grad_norm=bound, max_physical_batch_size=None).train()
        return moved(job.plain, len(batch["ids"]))

    assert_one_record_is_bounded(private_sum)


def a_resumed_run_accounts_for_every_step(folder):
    def job(order):
        seed = torch.Generator().manual_seed(1)
        budget = {"target_epsilon": 3.0, "target_delta": 1e-5, "steps": 6}
        return Job(order, texts(16), 4, noise_generator=seed, max_physical_batch_size=1, **budget)

    for number, order in enumerate([FIRST, MODEL_FIRST] + [LAST] * (ranks() == 1)):
        path, unbroken = Path(folder, str(number)), job(order).train(6)
        first = job(order).train(3)
        first.accelerator.save_state(path)
        first.accelerator.wait_for_everyone()
        resumed = job(order)
        resumed.accelerator.load_state(path)
        assert len(resumed.engine.accountant) == resumed.private.steps == 3
        resumed.train(3)
        assert spending(resumed.engine.report()) == spending(unbroken.engine.report())
        assert resumed.scheduler.scheduler.last_epoch == 6  # Updates, and not microbatches.
        assert torch.equal(flat(resumed.plain.parameters()), flat(unbroken.plain.parameters()))
        with pytest.raises(PrivacyError, match="budget"):
            resumed.train()

    # With only the model's file to go by, the draws and the noise go on too. The momentum is not saved.
    path, jobs = Path(folder, "unprepared"), [job({**FIRST, "optimizer": None}) for _ in range(3)]
    for one in jobs:
        one.private.param_groups[0]["momentum"] = 0
    unbroken, first, resumed = jobs
    first.train(3).accelerator.save_state(path)
    first.accelerator.wait_for_everyone()
    resumed.accelerator.load_state(path)
    assert spending(resumed.train(3).engine.report()) == spending(unbroken.train(6).engine.report())
    assert torch.equal(flat(resumed.plain.parameters()), flat(unbroken.plain.parameters()))


def a_prepared_loader_keeps_its_batch_over_all_ranks():
    for split, option in itertools.product(
        [False, True],
        [{}, {"dispatch_batches": True}, {"use_seedable_sampler": True}, {"even_batches": False}],
    ):
        job = Job(FIRST, texts(16), 4, loading={"split_batches": split, **option})
        size = 4 if split else 4 * ranks()
        assert job.loader.batch_size == size
        assert job.train().engine.accountant.history == [(0.0, size / 16, 1)]


def the_model_is_unwrapped_and_evaluated():
    job = Job(FIRST).train()
    held_out = job.accelerator.prepare(reference.loader_over(texts(7), 4))
    with torch.no_grad():
        scores = [job.accelerator.gather_for_metrics(job.model(batch["ids"])) for batch in held_out]
        assert torch.allclose(torch.cat(scores), job.plain(texts(7)["ids"]))
    assert job.accelerator.unwrap_model(job.train().model.to_standard_module()) is job.plain
    assert len(job.engine.accountant) == 2


CASES = [
    orders_are_exact_or_refused,
    one_record_is_bounded,
    a_prepared_loader_keeps_its_batch_over_all_ranks,
    the_model_is_unwrapped_and_evaluated,
]


@pytest.mark.parametrize("case", CASES)
def test_on_one_rank(case):
    case()


def test_a_resumed_run_accounts_for_every_step(tmp_path):
    a_resumed_run_accounts_for_every_step(tmp_path)


def all_cases(folder):
    os.environ["MASTER_ADDR"] = "127.0.0.1"  # Accelerate asks for it, though the ranks have met.
    for case in CASES:
        case()
    a_resumed_run_accounts_for_every_step(folder)


def test_on_two_ranks(tmp_path):
    run_on_ranks(all_cases, 2, tmp_path)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize(("name", "value"), [("gradient_accumulation_steps", 2), ("mixed_precision", "fp16")])
def test_what_scales_the_loss_is_refused_whichever_part_is_prepared(name, value, part, when):
    job = Job({**dict.fromkeys(PARTS), part: when}, settings={name: value})
    with pytest.raises(PrivacyError, match=name):
        job.train()
    assert not len(job.engine.accountant)


@pytest.mark.parametrize("order", [FIRST, LAST])
def test_bfloat16_gives_the_sum_of_a_loop_under_autocast(order):
    model = tagger().float()
    job = Job(order, model=model, settings={"mixed_precision": "bf16"}, max_grad_norm=0.5).train()
    with torch.autocast("cpu"):
        plain = Job(dict.fromkeys(PARTS), model=tagger().float(), max_grad_norm=0.5).train()
    reference.assert_close(moved(model, 8), moved(plain.plain, 8), 1e-5)
    assert job.engine.report(1e-5)["loss_checked"]


def test_a_state_that_is_loaded_before_make_private_is_accounted(tmp_path):
    Job(FIRST, noise_multiplier=1.0).train(2).accelerator.save_state(tmp_path)

    class Loaded(Job):
        def prepare(self, when):
            super().prepare(when)
            if when == "before":
                self.accelerator.load_state(tmp_path)

    assert Loaded(FIRST, noise_multiplier=1.0).train().engine.accountant.history == [(1.0, 1.0, 3)]


def test_a_prepared_optimizer_carries_the_state_of_its_latest_run(tmp_path):
    job = Job(FIRST, noise_multiplier=1.0).train(2)
    job.accelerator.save_state(tmp_path)
    engine = dpgrad.PrivacyEngine(accountant="rdp")
    with pytest.warns(UserWarning, match="brings 2 private steps"):
        _, optimizer, _ = engine.make_private(
            module=job.model,
            optimizer=job.optimizer,
            data_loader=job.loader,
            noise_multiplier=2,
            max_grad_norm=1,
        )
    job.accelerator.load_state(tmp_path)
    assert (optimizer.steps, optimizer.noise_multiplier, len(engine.accountant)) == (2, 1.0, 2)


@pytest.mark.parametrize("name", ["noise_multiplier", "max_grad_norm"])
def test_a_setting_on_the_wrapper_of_the_private_optimizer_is_refused(name):
    job = Job(LAST)
    setattr(job.optimizer, name, 5.0)
    with pytest.raises(PrivacyError, match=rf"optimizer\.optimizer\.{name}"):
        job.train()


def test_skipping_the_first_batches_is_refused():
    job = Job(FIRST, texts(16), 4)
    job.loader = job.accelerator.skip_first_batches(job.loader, 1)
    with pytest.raises(PrivacyError, match="private loader did not yield.*without skip_first_batches"):
        job.train()


def test_a_state_is_accounted_though_the_optimizer_was_never_prepared(tmp_path):
    order = {**FIRST, "optimizer": None}
    Job(order, noise_multiplier=1.0).train(2).accelerator.save_state(tmp_path)
    resumed = Job(order, noise_multiplier=1.0)
    resumed.accelerator.load_state(tmp_path)
    assert resumed.train().engine.accountant.history == [(1.0, 1.0, 3)]
    resumed.model.load_state_dict(resumed.model.state_dict())  # Outside Accelerate, these are just weights.
    assert resumed.private.steps == 3
    plain = resumed.model.to_standard_module()
    assert not plain._state_dict_pre_hooks and not plain._load_state_dict_pre_hooks
