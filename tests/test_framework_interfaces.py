"""What dpgrad relies on in the private interfaces of Accelerate and Lightning."""

import lightning as L
import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from dpgrad import torch_private

pytestmark = pytest.mark.filterwarnings("ignore")


def trainer_with(**options):
    quiet = dict.fromkeys(
        ["logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"], False
    )
    return L.Trainer(accelerator="cpu", max_epochs=1, limit_val_batches=1, **quiet, **options)


def test_a_prepared_optimizer_says_that_it_skipped():
    optimizer = Accelerator(cpu=True).prepare(torch.optim.SGD(BoringModel().parameters()))
    AcceleratorState._reset_state(True)
    GradientState._reset_state()
    for skipped in (True, False):
        torch_private.set_step_skipped(optimizer, skipped)
        assert optimizer.step_was_skipped is skipped


def test_lightnings_loader_batches_and_logs():
    class Watched(BoringModel):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch + 1

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch * 3

        def on_train_batch_end(self, outputs, batch, batch_idx):
            assert torch.equal(torch_private.transferred(self.trainer, zeros), batch) and batch.max() == 3
            due.append(torch_private.writes_logs_now(self.trainer))
            self.log("in training", 1.0)

        def on_validation_epoch_end(self):
            self.log("in validation", 1.0)

    trainer, zeros, due, logged = trainer_with(log_every_n_steps=2), torch.zeros(2, 32), [], set()
    undo = torch_private.wrap_training_loader(trainer, lambda loader: DataLoader([zeros] * 3, None))
    vars(torch_private.training_results(trainer))["log"] = lambda hook, name, *_, **__: logged.add(name)
    trainer.fit(module := Watched())
    assert due == [False, True, False] and logged == {"in training"}
    undo()
    trainer.fit(module)
    assert trainer.num_training_batches == len(module.train_dataloader())


def test_lightnings_options():
    assert torch_private.ddp_options(DDPStrategy()) == ("popen", False)
    assert torch_private.ddp_options(DDPStrategy(start_method="fork", ddp_comm_hook=print)) == ("fork", True)
    for detects in (True, False):
        assert torch_private.detects_anomalies(trainer_with(detect_anomaly=detects)) is detects
    module = BoringModel()
    assert not torch_private.has_compiled_steps(module)
    trainer_with(limit_train_batches=0).fit(torch.compile(module, backend="eager"))
    assert torch_private.has_compiled_steps(module)
