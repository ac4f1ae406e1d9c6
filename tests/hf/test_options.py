"""`PrivacyArguments` and `PrivacyCallback` take the engine's options, and the trainers hand them on."""

import dataclasses
import inspect

import pytest
import torch
import transformers

from dpgrad import PrivacyEngine
from dpgrad.hf import PrivacyArguments
from dpgrad.lightning import PrivacyCallback
from dpgrad.mechanism.clipping import AdaptiveBound
from tests.support import models, reference, trainers
from tests.support.runs import flat
from tests.support.trainers import trainer_for

ADAPTIVE = {field.name for field in dataclasses.fields(AdaptiveBound)}
FRAMEWORKS_OWN = {"self", "module", "optimizer", "data_loader", "epochs", "steps"}
PLAIN_LOOPS_OWN = {"criterion", "grad_sample_mode", "wrap_model", "rand_on_empty", "trust_loss"}


def names_of(*functions):
    parameters = (p for function in functions for p in inspect.signature(function).parameters.values())
    return {parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD}


def test_the_trainers_and_the_callback_take_every_option_of_the_engine():
    options = names_of(PrivacyEngine, PrivacyEngine.make_private, PrivacyEngine.make_private_with_epsilon)
    options -= FRAMEWORKS_OWN | PLAIN_LOOPS_OWN
    assert not (options | ADAPTIVE) - names_of(PrivacyArguments)
    assert options - names_of(PrivacyCallback) == {"defer_reduction"}  # For FSDP2, which it refuses.
    PrivacyCallback(noise_multiplier=1.0, clipping="adaptive", **dict.fromkeys(ADAPTIVE, 1.0))


def test_every_option_reaches_the_engine(tmp_path, monkeypatch):
    options = {
        **{"target_epsilon": 3.0, "target_delta": 1e-3, "max_grad_norm": 0.5, "noise_bands": "auto"},
        "noise_window": 1,
        **{"evaluations": 2, "clipping": "adaptive", "strategy": "auto", "max_held_bytes": 1e6},
        **{"max_physical_batch_size": 3, "pad_batches": True, "defer_reduction": True, "batch_first": False},
        **{"poisson_sampling": False, "noise_generator": torch.Generator(), "loss_reduction": "sum"},
        **dict.fromkeys(ADAPTIVE, 0.7),
    }
    elsewhere = {"noise_multiplier", "user_ids", "max_records_per_user", *names_of(PrivacyEngine)}
    assert names_of(PrivacyArguments) - options.keys() == elsewhere | {
        "unit",
        "disjoint_data",
        "private_eval",
    }

    def stop(_, **given):
        raise InterruptedError(given)

    monkeypatch.setattr(PrivacyEngine, "make_private_with_epsilon", stop)
    with pytest.raises(InterruptedError) as stopped:
        trainer_for("plain", tmp_path, models.one_block(), privacy=options).train()
    assert {name: stopped.value.args[0][name] for name in options} == options


@pytest.mark.parametrize(("quantile", "factor"), [(0.0, 0.5), (1.0, 1.0)])
def test_the_bound_follows_target_unclipped_quantile(tmp_path, quantile, factor):
    privacy = {"noise_multiplier": 0.0, "max_grad_norm": 1e3, "clipping": "adaptive", "min_clipbound": 500}
    privacy |= {"target_unclipped_quantile": quantile, "clipbound_learning_rate": 2.0}
    trainer = trainer_for("plain", tmp_path, models.one_block(), privacy=privacy)
    trainer.train()
    assert trainer.optimizer.max_grad_norm == pytest.approx(1e3 * factor)


@pytest.mark.filterwarnings("ignore:With poisson_sampling=False")
def test_fixed_and_padded_batches_are_exact(tmp_path):
    privacy = {"poisson_sampling": False, "pad_batches": True, "max_physical_batch_size": 3}
    trainer = trainers.assert_exact("plain", tmp_path, models.one_block(), privacy=privacy, max_steps=2)
    assert trainer.privacy_engine.report(1e-5)["sampling"] == "fixed"


def test_each_parameter_may_have_its_own_bound(tmp_path):
    gradients = trainers.record_gradients("plain", models.one_block())
    bounds = {name: reference.norms_of({name: values}).median().item() for name, values in gradients.items()}
    privacy = {"noise_multiplier": 0.0, "clipping": "per_layer", "max_grad_norm": list(bounds.values())}
    found = trainers.released_sum(trainer_for("plain", tmp_path, models.one_block(), privacy=privacy))
    wanted = {name: reference.clipped_sum({name: gradients[name]}, bounds[name])[name] for name in bounds}
    reference.assert_close(found, wanted)


def test_a_noise_generator_makes_a_run_repeat(tmp_path):
    def weights(seed):
        privacy = {"noise_multiplier": 1.0, "noise_generator": torch.Generator().manual_seed(seed)}
        trainer = trainer_for("plain", tmp_path, models.one_block(), privacy=privacy, learning_rate=0.1)
        trainer.train()
        return flat(trainer.model.parameters())

    assert torch.equal(first := weights(1), weights(1)) and not torch.equal(first, weights(2))


def test_the_options_can_be_parsed_from_a_command_line():
    line = "--target_epsilon 3 --max_grad_norm 2 --clipping adaptive --target_unclipped_quantile 0.7"
    (found,) = transformers.HfArgumentParser(PrivacyArguments).parse_args_into_dataclasses(line.split())
    options = {"clipping": "adaptive", "target_unclipped_quantile": 0.7}
    assert found == PrivacyArguments(target_epsilon=3, max_grad_norm=2, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"target_unclipped_quantile": 0.7},
        {"target_unclipped_quantile": 2, "clipping": "adaptive"},
        {"max_grad_norm": [1.0, 2.0]},
        {"clipping": "soft"},
        {"poisson_sampling": "no"},
        {"max_physical_batch_size": 0},
    ],
    ids=str,
)
def test_a_wrong_option_shows_at_once(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        PrivacyArguments(noise_multiplier=1.0, **options)
