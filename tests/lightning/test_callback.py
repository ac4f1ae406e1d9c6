"""One callback makes an unmodified LightningModule's run private."""

import argparse
import copy
import csv
import os
import pickle
import subprocess
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch import callbacks, plugins, strategies
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.tuner import Tuner
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, Subset, SubsetRandomSampler, default_collate

import dpgrad
from dpgrad import PrivacyError
from dpgrad.lightning import PrivacyCallback
from tests.support import reference
from tests.support.frameworks import (
    WORDS,
    assert_one_record_is_bounded,
    expected,
    loss_of,
    moved,
    tagger,
    texts,
    token_mean,
)
from tests.support.ranks import ROOT, run_on_ranks
from tests.support.runs import flat, spending

pytestmark = pytest.mark.filterwarnings(
    "ignore::lightning.fabric.utilities.warnings.PossibleUserWarning",
    "ignore:.*LeafSpec",
    "ignore:Checkpoint directory",
    "ignore:.*ckpt_path=",
    "ignore:Be aware that when using `ckpt_path`",
    "ignore:Detected call of `lr_scheduler.step",
)

CALLS = {
    "self": lambda self, ids: self(ids),
    "submodule": lambda self, ids: self.model(ids),
    "layers": lambda self, ids: self.model[2](self.model[0](ids).tanh()),
}


class Tagger(L.LightningModule):
    def __init__(self, call="self"):
        super().__init__()
        self.model, self.call = tagger(), call

    def forward(self, ids):
        return self.model(ids)

    def scores(self, batch):
        return CALLS[self.call](self, batch["ids"])

    def training_step(self, batch, batch_idx):
        loss = token_mean(self.scores(batch), batch)
        self.log("train_loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", loss_of(self, batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD([p for p in self.parameters() if p.requires_grad], 1.0, momentum=0.5)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def variant(base=Tagger, **members):
    return type("Variant", (base,), members)


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def private(**options):
    noise = {} if "target_epsilon" in options else {"noise_multiplier": 0.0}
    return PrivacyCallback(**{"accountant": "rdp", "max_physical_batch_size": 3, **noise, **options})


def trainer_with(*others, **options):
    if ranks() > 1:
        options = {"strategy": "ddp", "devices": ranks(), **options}
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    quiet["enable_checkpointing"] = any(isinstance(other, callbacks.Checkpoint) for other in others)
    return L.Trainer(**{"accelerator": "cpu", "max_epochs": 1, **quiet, **options}, callbacks=list(others))


def loader(count=8, batch_size=None):
    return reference.loader_over(texts(count), batch_size)


def weights(module):
    return flat(module.parameters())


def seeded():
    return torch.Generator().manual_seed(0)


# On one rank and on two


def the_sum_equals_the_loop():
    bound, wanted = expected(texts())
    for call in CALLS:
        for options in ({}, {"pad_batches": True}, {"max_physical_batch_size": None, "strategy": "two_pass"}):
            module, privacy = Tagger(call), private(max_grad_norm=bound, **options)
            trainer_with(privacy).fit(module, loader())
            reference.assert_close(moved(module.model, 8), wanted)
            assert privacy.engine.accountant.history == [(0.0, 1.0, 1)] and privacy.report()["loss_checked"]


def one_record_is_bounded():
    for call in ("submodule", "layers"):

        def private_sum(batch, bound, call=call):
            module, privacy = Tagger(call), private(max_grad_norm=bound, max_physical_batch_size=None)
            trainer_with(privacy).fit(module, reference.loader_over(batch))
            return moved(module.model, len(batch["ids"]))

        assert_one_record_is_bounded(private_sum)


def lightning_counts_updates():
    """At an expected size of one, a third of the draws are empty."""

    def on_validation_epoch_end(self):
        self.validated.append(self.global_step)

    module = variant(on_validation_epoch_end=on_validation_epoch_end, validated=[])()
    privacy = private(noise_multiplier=1.0, max_physical_batch_size=1, noise_generator=seeded())
    trainer = trainer_with(privacy, max_epochs=2, val_check_interval=4)
    trainer.fit(module, loader(8, 1), loader(4, 2))
    assert privacy.engine.accountant.history == [(1.0, 1 / 8, 16)]
    assert trainer.global_step == trainer.lr_scheduler_configs[0].scheduler.last_epoch == 16
    assert module.validated == [0, 4, 8, 12, 16] and trainer.callback_metrics["train_loss_epoch"].isfinite()


def a_resumed_run_accounts_for_every_step(folder):
    def run(*others, path=None, **budget):
        module, privacy = Tagger(), private(noise_generator=seeded(), max_physical_batch_size=2, **budget)
        trainer = trainer_with(privacy, *others, max_epochs=2)
        trainer.fit(module, loader(12, 4), ckpt_path=path)
        assert trainer.global_step == len(privacy.engine.accountant) == 6
        return module, privacy

    for kind, budget in enumerate(
        [{"noise_multiplier": 1.0, "clipping": "automatic"}, {"target_epsilon": 3.0}]
    ):
        own, keep = Path(folder, str(kind)), {"save_top_k": -1}
        by_step = callbacks.ModelCheckpoint(own, "{step}", every_n_train_steps=1, **keep)
        unbroken, _ = run(by_step, callbacks.ModelCheckpoint(own, "{epoch}", **keep), **budget)
        for name in ["step=2", "step=3", "epoch=0", "step=5", "step=6", "epoch=1"][: 6 // ranks()]:
            module, privacy = run(path=own / f"{name}.ckpt", **budget)
            if "target_epsilon" in budget:
                assert 2.99 < privacy.epsilon <= 3, name
            else:
                assert torch.equal(weights(module), weights(unbroken)), name


CASES = [the_sum_equals_the_loop, one_record_is_bounded, lightning_counts_updates]


@pytest.mark.parametrize("case", CASES)
def test_on_one_rank(case):
    case()


def test_a_resumed_run_accounts_for_every_step(tmp_path):
    a_resumed_run_accounts_for_every_step(tmp_path)


@pytest.mark.filterwarnings("ignore:A resume starts")
@pytest.mark.parametrize(("noise", "whole"), [({"noise_bands": 2}, 3), ({"noise_window": 2}, 2)])
def test_correlated_noise_resumes_within_the_budget(noise, whole, tmp_path):
    by_step = callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    for others, path, cycles in [([by_step], None, whole), ([], tmp_path / "step=1.ckpt", whole + 1)]:
        trainer = trainer_with(privacy := private(target_epsilon=3, **noise), *others, max_epochs=2)
        trainer.fit(Tagger(), loader(12, 4), ckpt_path=path)
        assert (trainer.global_step, len(privacy.engine.accountant)) == (6, cycles)
        assert 2.98 < privacy.epsilon <= 3


def all_cases(folder):
    os.environ["LOCAL_RANK"] = os.environ["RANK"]  # So Lightning starts no processes.
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")  # The ranks have met already.
    for case in CASES:
        case()
    a_resumed_run_accounts_for_every_step(folder)

    def training_step(self, batch):
        scores = self.scores(batch)
        return token_mean(scores - self.all_gather(scores.detach().mean((0, 1))).mean(0), batch)

    for call, cause in (("self", "couples the records"), ("layers", "all_gather")):
        with pytest.raises(PrivacyError, match=cause):
            trainer_with(private()).fit(variant(training_step=training_step)(call), loader())


def test_on_two_ranks(tmp_path):
    run_on_ranks(all_cases, 2, tmp_path)


# What works


class Data(L.LightningDataModule):
    def train_dataloader(self):
        return loader(8, 2)


@pytest.mark.parametrize("source", ["module", "datamodule"])
def test_the_loader_may_come_from_a_hook_and_be_measured_early(source):
    def configure_optimizers(self):
        assert self.trainer.estimated_stepping_batches == 8
        return Tagger.configure_optimizers(self)

    hooks = {"train_dataloader": Data.train_dataloader} if source == "module" else {}
    module, privacy = variant(configure_optimizers=configure_optimizers, **hooks)(), private(target_epsilon=2)
    trainer_with(privacy, max_epochs=2).fit(module, datamodule=None if hooks else Data())
    assert privacy.engine.accountant.history[0][1:] == (0.25, 8) and 1.99 < privacy.epsilon <= 2


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({"max_steps": 6, "max_epochs": None}, 6),
        ({"max_steps": 60}, 4),
        ({"limit_train_batches": 0.5, "max_epochs": 3}, 6),
        ({"fast_dev_run": 2}, 2),
        ({"barebones": True}, 4),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*barebones")
def test_the_target_is_spent_over_the_steps_that_lightning_takes(options, steps):
    trainer = trainer_with(privacy := private(target_epsilon=2), **options)
    trainer.fit(Tagger(), loader(8, 2))
    assert trainer.global_step == len(privacy.engine.accountant) == steps and 1.99 < privacy.epsilon <= 2


def test_gradient_clipping_and_later_hooks_get_the_noised_gradient():
    def on_before_optimizer_step(self, optimizer):
        self.norm = flat(p.grad for p in self.parameters()).norm()

    module = variant(on_before_optimizer_step=on_before_optimizer_step)()
    trainer_with(private(noise_multiplier=100.0), gradient_clip_val=0.25).fit(module, loader())
    assert module.norm > 50
    assert (weights(module) - weights(tagger())).norm().item() == pytest.approx(0.25)


def test_the_batch_hooks_see_every_microbatch():
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return {**batch, "ids": (batch["ids"] + 1) % WORDS}

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {**batch, "ids": (batch["ids"] * 2) % WORDS}

    def on_before_backward(self, loss):
        loss.mul_(0.5)

    hooks = (on_before_batch_transfer, on_after_batch_transfer, on_before_backward)
    module = variant(**{hook.__name__: hook for hook in hooks})()
    bound, wanted = expected({**texts(), "ids": (texts()["ids"] + 1) * 2 % WORDS})
    trainer_with(private(max_grad_norm=bound / 2)).fit(module, loader())
    reference.assert_close(moved(module.model, 16), wanted)


@pytest.mark.parametrize("call", CALLS)
def test_metrics_and_lists_see_each_record_once(call):
    def training_step(self, batch):
        scores = self.scores(batch)
        self.accuracy(scores[:, 0], batch["labels"][:, 0])
        self.seen.append(len(scores))
        self.log_dict({"loss": (loss := token_mean(scores, batch)), "accuracy": self.accuracy})
        self.log("records", float(len(scores)), reduce_fx="sum")
        return {"loss": loss, "scores": scores.detach()}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        assert len(outputs["scores"]) == len(batch["ids"])
        self.counted = (self.accuracy.tp + self.accuracy.fn).item()

    module = variant(training_step=training_step, on_train_batch_end=on_train_batch_end)(call)
    module.accuracy, module.seen = torchmetrics.Accuracy("multiclass", num_classes=WORDS), []
    trainer = trainer_with(private())
    with pytest.warns(UserWarning, match="'(accuracy|records)' is not logged"):
        trainer.fit(module, loader())
    each = [loss_of(tagger(), {key: v[row : row + 1] for key, v in texts().items()}) for row in range(8)]
    assert trainer.callback_metrics["loss"].item() == pytest.approx(sum(each).item() / 8)
    assert module.seen == [2, 3, 3] and module.counted == 8
    assert trainer.callback_metrics.keys() == {"loss", "smoothed_loss", "clipped_share", "epsilon"}


def test_epsilon_is_in_the_logs_and_can_stop_the_run(tmp_path):
    accountant, spent = dpgrad.RDPAccountant(), []
    for _ in range(8):
        accountant.step(noise_multiplier=1.0, sample_rate=0.25)
        spent.append(accountant.get_epsilon(1e-5))
    stop = callbacks.EarlyStopping("epsilon", mode="max", stopping_threshold=spent[5])
    logger = CSVLogger(tmp_path)
    trainer = trainer_with(
        private(noise_multiplier=1.0), stop, max_epochs=9, logger=logger, log_every_n_steps=3
    )
    trainer.fit(Tagger(), loader(8, 2))
    rows = csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
    logged = {int(row["step"]): float(row["epsilon"]) for row in rows if row["epsilon"]}
    assert logged == pytest.approx({step: spent[step] for step in (2, 3, 5, 7)})


def test_a_checkpoint_of_weights_only_carries_what_was_spent(tmp_path):
    trainer = trainer_with(first := private(noise_multiplier=2.0))
    trainer.fit(Tagger(), loader(8, 2))
    trainer.save_checkpoint(path := tmp_path / "weights.ckpt", weights_only=True)
    assert torch.load(path, weights_only=True)["dpgrad_report"]["epsilon"] == first.report()["epsilon"]
    second = private(target_epsilon=4.0)
    second.account_for(path)
    trainer_with(second).fit(Tagger.load_from_checkpoint(path), loader(8, 2))
    assert len(second.engine.accountant) == 8 and 3.99 < second.epsilon <= 4
    trainer_with(third := private()).validate(Tagger(), loader(), ckpt_path=path, verbose=False)
    assert third.epsilon == first.epsilon


def test_a_run_that_failed_inside_a_draw_resumes_with_its_adaptive_bound(tmp_path):
    def training_step(self, batch, batch_idx):
        self.calls += self.global_step == 2
        if self.calls == 2:
            raise OSError("The disk is gone.")
        return Tagger.training_step(self, batch, batch_idx)

    def run(module, *others, path=None):
        options = {"clipping": "adaptive", "unclipped_num_std": 2.0, "max_physical_batch_size": 1}
        privacy = private(noise_multiplier=1.0, noise_generator=seeded(), **options)
        trainer_with(privacy, *others, max_epochs=4).fit(module, loader(), ckpt_path=path)
        return privacy.report()

    with pytest.raises(OSError):
        run(variant(training_step=training_step, calls=0)(), callbacks.OnExceptionCheckpoint(tmp_path))
    resumed = run(Tagger(), path=tmp_path / "on_exception.ckpt")
    assert spending(resumed) == spending(run(Tagger())) and resumed["max_grad_norm"] != 1


@pytest.mark.parametrize("call", CALLS)
def test_fits_add_up_and_leave_an_ordinary_module(call):
    module, trainer = Tagger(call), trainer_with(privacy := private(noise_multiplier=1.0))
    trainer.fit(module, loader(8, 4))
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module, loader(8, 4))
    assert len(privacy.engine.accountant) == 4
    with pytest.warns(UserWarning, match="brings 4 private steps"):
        trainer_with(later := private(target_epsilon=20)).fit(module, loader(8, 4))
    assert len(later.engine.accountant) == 6 and 19.9 < later.epsilon <= 20
    assert not any({"forward", "log"} & vars(part).keys() for part in module.modules())
    assert module.state_dict().keys() == pickle.loads(pickle.dumps(module)).state_dict().keys()
    before = weights(module)
    trainer_with().fit(module, loader())
    assert not torch.equal(weights(module), before) and len(later.engine.accountant) == 6


def test_a_fit_after_the_target_is_spent_says_so():
    trainer_with(privacy := private(target_epsilon=2)).fit(module := Tagger(), loader())
    with pytest.warns(UserWarning, match="Raise target_epsilon"):
        trainer_with(privacy).fit(module, loader())
    assert privacy.epsilon <= 2


def test_a_noise_multiplier_takes_the_place_of_a_checkpoints_target(tmp_path):
    (trainer := trainer_with(private(target_epsilon=2))).fit(Tagger(), loader())
    trainer.save_checkpoint(path := tmp_path / "run.ckpt")
    trainer_with(privacy := private(noise_multiplier=1.0), max_epochs=2).fit(
        Tagger(), loader(), ckpt_path=path
    )
    assert len(privacy.engine.accountant) == 2 and privacy.epsilon > 2


def test_users_are_clipped_as_one():
    gradients = reference.record_gradients(tagger(), loss_of, texts())
    by_user = {name: values.unflatten(0, (4, 2)).mean(1) for name, values in gradients.items()}
    bound = reference.norms_of(by_user).median().item()
    ids = {"user_ids": lambda records: [row // 2 for row in range(len(records))], "max_records_per_user": 2}
    for call in CALLS:
        privacy = private(max_grad_norm=bound, max_physical_batch_size=4, unit="writer", **ids)
        trainer_with(privacy).fit(module := Tagger(call), loader(8, 4))
        reference.assert_close(moved(module.model, 4), reference.clipped_sum(by_user, bound))
        assert "writer" in str(privacy.report())


def test_layers_that_are_unfrozen_later_are_private_too():
    class Thaw(callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.model[0])

        def finetune_function(self, module, epoch, optimizer):
            if epoch == 1:
                module.model.load_state_dict(tagger().state_dict())
                optimizer.state.clear()
                self.unfreeze_and_add_param_group(module.model[0], optimizer, lr=1.0)

    bound, wanted = expected(texts())
    trainer_with(privacy := private(max_grad_norm=bound), Thaw(), max_epochs=2).fit(
        module := Tagger("layers"), loader()
    )
    reference.assert_close(moved(module.model, 8), wanted)
    assert len(privacy.engine.accountant) == 2


@pytest.mark.filterwarnings("ignore:SWA is currently")
def test_callbacks_that_go_by_the_weights_or_by_validation_work(tmp_path):
    others = [
        callbacks.StochasticWeightAveraging(0.1, swa_epoch_start=2),
        callbacks.WeightAveraging(),
        callbacks.LearningRateMonitor(),
        callbacks.EarlyStopping("val_loss", patience=9),
        best := callbacks.ModelCheckpoint(tmp_path, monitor="val_loss"),
    ]
    shown = {"logger": CSVLogger(tmp_path), "enable_progress_bar": True, "enable_model_summary": True}
    trainer = trainer_with(privacy := private(noise_multiplier=0.1), *others, max_epochs=3, **shown)
    trainer.fit(Tagger(), loader(8, 4), loader(4))
    assert len(privacy.engine.accountant) == 6 and "epsilon" in trainer.progress_bar_metrics
    saved = torch.load(best.best_model_path, weights_only=True)
    assert saved["dpgrad_report"]["steps"] == saved["global_step"] and "train_loss" not in str(saved)


@pytest.mark.parametrize("call", ["self", "layers"])
def test_bfloat16_gives_the_sum_of_a_loop_under_autocast(call):
    def under_autocast(model, batch):
        with torch.autocast("cpu"):
            return loss_of(model, batch)

    module, privacy = Tagger(call).float(), private(max_grad_norm=0.5)
    trainer_with(privacy, precision="bf16-mixed").fit(module, loader())
    wanted = reference.private_sum(tagger().float(), under_autocast, texts(), 0.5, max_physical_batch_size=3)
    reference.assert_close(moved(module.model, 8), wanted, 1e-5)


def test_a_parameter_of_the_module_itself_trains_with_the_rest():
    def loss(module, batch):
        return token_mean(module.model(batch["ids"]) / module.temperature, batch)

    module = variant(training_step=loss)()
    module.temperature = nn.Parameter(torch.tensor(1.5, dtype=torch.float64))
    before = copy.deepcopy(module)
    trainer_with(private()).fit(module, loader())
    pairs = zip(before.named_parameters(), module.parameters(), strict=True)
    found = {name: (old - new).detach() * 8 for (name, old), new in pairs}
    reference.assert_close(
        found, reference.clipped_sum(reference.record_gradients(before, loss, texts()), 1.0)
    )


@pytest.mark.parametrize("count", [lambda kept: kept.sum().item(), lambda kept: len(kept[kept])])
def test_a_number_in_a_step_that_calls_its_layers_runs_one_unit_at_a_time(count):
    """The records are equally long, so no value shows that the count is the whole batch's."""

    def training_step(self, batch):
        return token_mean(self.scores(batch), batch) * len(batch["ids"]) / count(batch["labels"] != -100)

    even = reference.loader_over({key: values[:, :2] for key, values in texts().items()})
    module = variant(training_step=training_step)("layers")
    gradients = reference.record_gradients(module, training_step, next(iter(even)))
    with pytest.warns(
        UserWarning, match="at a time.*test_callback.py.* takes a value of the batch out of torch"
    ):
        trainer_with(private(max_grad_norm=5.0)).fit(module, even)
    reference.assert_close(
        {f"model.{k}": v for k, v in moved(module.model, 8).items()}, reference.clipped_sum(gradients, 5.0)
    )


def test_so_does_such_a_step_beside_a_count_from_collate_fn():
    data = DataLoader(loader().dataset, 8, collate_fn=lambda items: {**default_collate(items), "tokens": 21})
    bound, wanted = expected(texts())
    with pytest.warns(UserWarning, match="at a time.*holds text or a single number"):
        trainer_with(private(max_grad_norm=bound)).fit(module := Tagger("layers"), data)
    reference.assert_close(moved(module.model, 8), wanted)


# What is refused


def test_a_compiled_module_is_refused_and_compiled_blocks_work():
    with pytest.raises(PrivacyError, match=r"block\.compile"):
        trainer_with(private()).fit(torch.compile(Tagger(), backend="eager"), loader())
    module, (bound, wanted) = Tagger(), expected(texts())
    module.model[1].compile(backend="eager")
    trainer_with(private(max_grad_norm=bound)).fit(module, loader())
    reference.assert_close(moved(module.model, 8), wanted)


def counting_words(self, batch, batch_idx):
    self.log("words", batch["ids"].double().mean(), on_epoch=True)
    return Tagger.training_step(self, batch, batch_idx)


def assert_refused(cause, module=None, *others, data=None, path=None, **options):
    module = module or Tagger()
    before, privacy = copy.deepcopy(module.state_dict()), options.pop("privacy", None) or private()
    with pytest.raises(PrivacyError, match=cause):
        trainer_with(privacy, *others, **options).fit(module, *data or [loader(), loader(4)], ckpt_path=path)
    assert all(torch.equal(values, module.state_dict()[name]) for name, values in before.items())
    assert not len(privacy.engine.accountant) and not any(
        "forward" in vars(part) for part in module.modules()
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("accumulate_grad_batches", 2),
        ("overfit_batches", 1),
        ("reload_dataloaders_every_n_epochs", 1),
        ("detect_anomaly", True),
    ],
)
def test_an_option_is_refused_by_name(name, value):
    assert_refused(name, **{name: value})


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("16-mixed", {"plugins": plugins.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))}),
        ("plugin Variant", {"plugins": variant(plugins.Precision)()}),
        ("strategy Variant", {"strategy": variant(strategies.SingleDeviceStrategy)()}),
        ("max_epochs or max_steps", {"max_epochs": -1, "privacy": private(target_epsilon=1)}),
    ],
)
def test_a_plugin_or_a_run_without_end_is_refused(cause, options):
    assert_refused(cause, **options)


@pytest.mark.parametrize(
    ("cause", "strategy"),
    [
        ("ddp_spawn", lambda: "ddp_spawn"),
        ("ddp_comm_hook", lambda: strategies.DDPStrategy(ddp_comm_hook=print)),
        ("ModelParallelStrategy", strategies.ModelParallelStrategy),
    ],
)
def test_a_strategy_is_refused_when_its_processes_set_up(cause, strategy):
    trainer = trainer_with(privacy := private(), strategy=strategy(), devices=2)
    with pytest.raises(PrivacyError, match=cause):
        pickle.loads(pickle.dumps(privacy)).setup(trainer, Tagger(), "fit")


@pytest.mark.parametrize(
    ("cause", "callback"),
    [
        ("GradientAccumulationScheduler", lambda _: callbacks.GradientAccumulationScheduler({1: 2})),
        ("SpikeDetection", lambda _: callbacks.SpikeDetection()),
        ("ModelPruning", lambda _: callbacks.ModelPruning("l1_unstructured")),
        ("several PrivacyCallbacks", lambda _: private()),
        ("EarlyStopping goes by 'words'", lambda _: callbacks.EarlyStopping("words")),
        ("ModelCheckpoint goes by", lambda path: callbacks.ModelCheckpoint(path, monitor="words_epoch")),
        ("filename goes by", lambda path: callbacks.ModelCheckpoint(path, "{epoch}-{words:.2f}")),
    ],
)
def test_a_callback_is_refused_by_name(cause, callback, tmp_path):
    assert_refused(cause, variant(training_step=counting_words)(), callback(tmp_path))


@pytest.mark.parametrize(
    ("method", "cause"), [("lr_find", "LearningRate"), ("scale_batch_size", "BatchSize")]
)
def test_the_tuner_is_refused(method, cause, tmp_path):
    module = variant(lr=0.1, batch_size=2, train_dataloader=Data.train_dataloader)()
    with pytest.raises(PrivacyError, match=f"{cause}Finder"):
        getattr(Tuner(trainer_with(private(), default_root_dir=tmp_path)), method)(module)


def on_plateau(self):
    optimizer = torch.optim.SGD(self.parameters(), 1.0)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": "words"}


def over_all_tokens(self, batch):
    labels = batch["labels"]
    losses = nn.functional.cross_entropy(self.scores(batch).transpose(1, 2), labels, reduction="none")
    return losses.sum() / (labels != -100).sum()


def with_running_mean(self, batch):
    scores = self.scores(batch)
    self.centre.data = 0.9 * self.centre + 0.1 * scores.detach().mean()
    return token_mean(scores, batch)


@pytest.mark.parametrize("call", ["self", "layers"])
@pytest.mark.parametrize(
    ("cause", "members"),
    [
        ("automatic_optimization", {"automatic_optimization": False}),
        ("dataloader_iter", {"training_step": lambda self, dataloader_iter: None}),
        ("returned no loss", {"training_step": lambda self, batch: self.scores(batch).sum() and None}),
        ("on_train_batch_start", {"on_train_batch_start": lambda *_: -1}),
        ("ReduceLROnPlateau goes by", {"configure_optimizers": on_plateau, "training_step": counting_words}),
        ("LBFGS", {"configure_optimizers": lambda self: torch.optim.LBFGS(self.parameters())}),
        ("couples the records", {"training_step": over_all_tokens}),
        ("centre` is (changed|updated)", {"training_step": with_running_mean}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_modules_habit_is_refused_by_name(cause, members, call):
    module = variant(**members)(call)
    module.register_buffer("centre", torch.zeros((), dtype=torch.float64))
    assert_refused(cause, module)


@pytest.mark.parametrize(
    ("call", "hook", "backward", "cause"),
    [
        ("layers", "on_after_backward", True, "backward pass outside training_step"),
        ("layers", "on_train_batch_end", True, "backward pass outside training_step"),
        ("self", "on_after_backward", True, "ran again"),
        ("self", "on_before_optimizer_step", False, "ran again"),
    ],
)
def test_a_pass_in_another_hook_that_would_change_the_update_is_refused(call, hook, backward, cause):
    def again(self, *_):
        loss = token_mean(self.scores(texts()), texts())
        return backward and loss.backward()

    module = variant(**{hook: again})(call)
    with pytest.raises(PrivacyError, match=cause):
        trainer_with(private(max_grad_norm=1e-3)).fit(module, loader())
    assert (weights(module) - weights(tagger())).norm() <= 1e-3


@pytest.mark.parametrize("call", ["self", "layers"])
def test_other_passes_in_hooks_leave_the_update_alone(call):
    def validation_step(self, batch, batch_idx):
        with torch.enable_grad():
            token_mean(self.scores(batch), batch).backward()

    def forward_only(self, *_):
        self.scores(texts())

    hooks = {"on_after_backward": torch.no_grad()(forward_only), "on_train_batch_end": forward_only}
    module, (bound, wanted) = variant(validation_step=validation_step, **hooks)(call), expected(texts())
    trainer_with(private(max_grad_norm=bound)).fit(module, loader(), loader(4))
    reference.assert_close(moved(module.model, 8), wanted)


@pytest.mark.parametrize(
    "edit", [lambda batch: batch.update(ids=batch["ids"] // 2), lambda batch: batch["ids"].floor_divide_(2)]
)
def test_a_change_to_the_first_microbatch_alone_is_refused(edit):
    kind = variant(on_train_batch_start=lambda self, batch, batch_idx: [edit(batch)])
    assert_refused("on_train_batch_start changes the batch", kind())
    trainer_with(private(max_physical_batch_size=None)).fit(kind(), loader())


def assigned(self, batch, batch_idx):
    self.centre.data = batch["ids"].double().mean()
    return Tagger.training_step(self, batch, batch_idx)


def added(self, batch):
    self.centre.data.add_(batch["ids"].sum())
    return batch


@pytest.mark.parametrize(
    "members",
    [
        {"training_step": assigned},
        {"on_after_batch_transfer": lambda self, batch, _: added(self, batch)},
        {"on_train_batch_end": lambda self, outputs, batch, _: added(self, batch)},
    ],
    ids=lambda members: next(iter(members)),
)
@pytest.mark.filterwarnings("ignore:The model brings")
def test_records_that_a_hook_stores_are_refused_and_not_saved(members, tmp_path):
    module = variant(**members)("submodule")
    module.centre = nn.Parameter(torch.zeros((), dtype=torch.float64), requires_grad=False)
    for others in ([], [callbacks.OnExceptionCheckpoint(tmp_path)]):
        with pytest.raises(PrivacyError, match="`centre` .* without noise"):
            trainer_with(private(), *others).fit(module, loader())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("records", [texts()["ids"], list("abcdefgh"), Subset([0], [0])], ids=type)
def test_records_among_the_hyperparameters_are_refused(records):
    module, data = Tagger(), DataLoader(Subset(loader().dataset, range(6)), 2)
    module.save_hyperparameters({"widths": [4, 7], "rate": torch.tensor(0.1), "data": records})
    assert_refused("hyperparameter 'data'", module, data=[data])


def scaled(scale):
    def on_train_batch_start(self, batch, batch_idx):
        self.scale = scale(batch)

    def training_step(self, batch):
        return token_mean(self.model[2](self.model[0](batch["ids"] * self.scale).tanh()), batch)

    return variant(on_train_batch_start=on_train_batch_start, training_step=training_step)()


def test_a_step_may_use_what_on_train_batch_start_sets():
    bound, wanted = expected(texts())
    trainer_with(private(max_grad_norm=bound)).fit(module := scaled(lambda _: 1), loader())
    reference.assert_close(moved(module.model, 8), wanted)


def test_a_value_of_the_batch_from_on_train_batch_start_is_refused():
    module = scaled(lambda batch: batch["ids"].max().item() // WORDS + 1)
    with pytest.raises(PrivacyError, match="takes a value of the batch out of torch before training_step"):
        trainer_with(privacy := private(max_physical_batch_size=None)).fit(module, loader())
    assert not len(privacy.engine.accountant)


def test_a_step_that_calls_its_layers_is_checked_in_each_epoch():
    def training_step(self, batch):
        loss = token_mean(self.scores(batch), batch)
        return loss.sqrt() if self.current_epoch == 2 else loss

    module = variant(training_step=training_step)("layers")
    with pytest.raises(PrivacyError, match="couples the records"):
        trainer_with(private(max_physical_batch_size=None), max_epochs=3).fit(module, loader())


def test_validation_is_judged_by_its_records():
    records, stop = loader().dataset, callbacks.EarlyStopping("val_loss")
    data = [DataLoader(records, 2), DataLoader(Subset(records, [3]))]
    assert_refused("also in the training set", None, stop, data=data)
    halves = [DataLoader(records, 4, sampler=SubsetRandomSampler(rows)) for rows in ([0, 1, 2, 3], [4, 5])]
    trainer_with(private(), stop).fit(Tagger(), *halves)


def test_a_look_into_the_trainers_loader_is_refused():
    look = callbacks.LambdaCallback(on_train_start=lambda trainer, _: next(iter(trainer.train_dataloader)))
    assert_refused(r"train_dataloader\.loader", None, look)
    (trainer := trainer_with(private())).fit(Tagger(), loader())
    with pytest.raises(PrivacyError, match=r"train_dataloader\.loader"):
        next(iter(trainer.train_dataloader))


def test_the_trainer_of_another_package_is_named():
    with pytest.raises(PrivacyError, match="pytorch_lightning"):
        private().setup(argparse.Namespace(callbacks=[]), Tagger(), "fit")


def test_a_monitor_of_what_is_logged_at_the_end_of_an_epoch_is_refused(tmp_path):
    module = variant(on_train_epoch_end=lambda self: self.log("mean", 1.0))()
    with pytest.raises(PrivacyError, match="goes by 'mean'"):
        trainer_with(private(), callbacks.ModelCheckpoint(tmp_path, monitor="mean")).fit(module, loader())
    assert not list(tmp_path.iterdir())


def test_a_closure_that_runs_twice_is_refused():
    module = variant(optimizer_step=lambda self, epoch, index, optimizer, closure: (closure(), closure()))()
    with pytest.raises(PrivacyError, match="closure twice"):
        trainer_with(private()).fit(module, loader())


def test_data_that_cannot_be_sampled_or_steers_the_run_is_refused():
    records = loader().dataset
    assert_refused("ConcatDataset", data=[[loader(), loader()]])
    assert_refused(
        "DistributedSampler", data=[DataLoader(records, 2, sampler=DistributedSampler(records, 2, 0))]
    )
    stop = callbacks.EarlyStopping("val_loss")
    assert_refused("also in the training set", None, stop, data=[DataLoader(records, 2)] * 2)
    early = callbacks.LambdaCallback(setup=lambda trainer, *_, **__: trainer.estimated_stepping_batches)
    with pytest.raises(PrivacyError, match="estimated_stepping_batches"):
        trainer_with(early, private()).fit(Tagger(), loader())


def test_a_frozen_batch_norm_beside_the_model_is_refused():
    module = Tagger("submodule")
    module.norm = nn.BatchNorm1d(3).requires_grad_(False)
    assert_refused("`norm` .BatchNorm1d.", module)


def test_a_checkpoint_of_a_plain_run_is_not_resumed(tmp_path):
    (plain := trainer_with()).fit(Tagger(), loader())
    plain.save_checkpoint(path := tmp_path / "plain.ckpt")
    assert_refused("saved without a PrivacyCallback", path=path, max_epochs=2)


@pytest.mark.parametrize(
    "options",
    [{"target_epsilon": 1, "noise_multiplier": 1}, {"target_delta": 1}, {"unit": ""}, {"epochs": 3}],
    ids=str,
)
def test_a_wrong_option_shows_at_once(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        private(**options)


@pytest.mark.filterwarnings("ignore:With poisson_sampling=False")
def test_fixed_batches_count_at_rate_one():
    trainer_with(privacy := private(noise_multiplier=1.0, poisson_sampling=False)).fit(Tagger(), loader(8, 3))
    assert privacy.engine.accountant.history == [(1.0, 1.0, 3)] and privacy.report()["sampling"] == "fixed"


def test_a_missing_extra_is_named():
    program = "import sys; sys.modules['lightning'] = None; import dpgrad.lightning"
    run = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert "with its `lightning` extra" in run.stderr
