"""`engine.evaluate`: a bounded mean with noise, inside the same epsilon."""

import json

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import dpgrad
from dpgrad import PrivacyError
from dpgrad.cli import main
from dpgrad.training.overlap import shared_records
from tests.support import layouts, models, reference
from tests.support.ranks import run_on_ranks
from tests.support.runs import DELTA, Run, dataset

VALUES = torch.tensor([0.0, 0.5, 1.0, 7.0, -3.0, torch.nan])
CLIPPED = np.array([0.0, 0.5, 1.0, 1.0, 0.0, 0.5])


def evaluated(engine, values=VALUES, **options):
    return engine.evaluate(lambda _, batch: batch, DataLoader(values, 4), module=nn.Linear(1, 1), **options)


def test_each_value_is_clipped_and_each_user_counts_once():
    assert evaluated(dpgrad.PrivacyEngine(), noise_multiplier=1e-9).mean == pytest.approx(CLIPPED.mean())
    found = evaluated(dpgrad.PrivacyEngine(), noise_multiplier=1e-9, user_ids=list("aaaabc"))
    assert found.mean == pytest.approx(np.mean([CLIPPED[:4].mean(), *CLIPPED[4:]]))


def test_the_noise_is_the_standard_error_and_is_accounted():
    engine = dpgrad.PrivacyEngine()
    found = [evaluated(engine, VALUES[:2], bounds=(-1, 3), noise_multiplier=5) for _ in range(300)]
    assert {each.standard_error for each in found} == {5 * 2 / 2}
    assert np.std([each.mean for each in found]) == pytest.approx(5, rel=0.15)
    assert engine.accountant.history == [(5, 1, 300)]


def test_no_record_meets_another_or_stays_in_the_model():
    model, sizes = nn.Sequential(nn.BatchNorm1d(1), nn.Dropout().eval()), []

    def metric(model, batch):
        sizes.append(len(batch))
        return model(batch)

    dpgrad.PrivacyEngine().evaluate(metric, DataLoader(torch.randn(5, 1), 5), module=model)
    assert sizes == [1] * 5 and not model[0].running_mean.any()
    assert [module.training for module in model] == [True, False]


def error_of(model, batch):
    return (model(batch[1]) - batch[2]).abs().mean()


def evaluate(run, **options):
    return run.engine.evaluate(error_of, DataLoader(dataset(4)), module=run.model, **options)


@pytest.mark.parametrize("bands", [1, 2])
def test_planned_ones_fit_into_the_budget_also_after_a_resume(bands, tmp_path, capsys):
    def set_up():
        return Run(engine=dpgrad.PrivacyEngine(), target_epsilon=3, steps=4, evaluations=2, noise_bands=bands)

    evaluate(first := set_up())
    run = set_up().load(first.train(2).save(tmp_path / "run.pt")).train(2)
    evaluate(run)
    report = run.engine.report()
    assert 2.95 < report["epsilon"] <= 3 and (report["steps"], report["evaluations"]) == (4 // bands, 2)
    with pytest.raises(PrivacyError, match="evaluations=.*target_epsilon"):
        evaluate(run)
    evaluate(run, target_epsilon=3.2)
    (tmp_path / "privacy.json").write_text(json.dumps(run.engine.report()))
    assert main(["epsilon", str(tmp_path)]) == 0 and "records are 3 of those" in capsys.readouterr().out


def test_one_before_the_training_counts_and_keeps_its_unit():
    evaluated(engine := dpgrad.PrivacyEngine())
    with pytest.raises(PrivacyError, match="protect users"):
        Run(engine=engine, user_ids=list(range(20)), max_records_per_user=1)
    report = Run(engine=engine).train(1).engine.report(DELTA)
    assert report["history"] == [[10, 1, 1], [1, 0.25, 1]] and report["loss_checked"]
    with pytest.raises(PrivacyError, match="protect users"):
        evaluated(engine, user_ids=list("aaaabc"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": (1, 0)}, "bounds"),
        ({"bounds": (0, float("inf"))}, "bounds"),
        ({"noise_multiplier": 0}, "noise_multiplier"),
        ({"values": torch.ones(3, 2)}, "one value"),
        ({"values": []}, "no records"),
        ({"values": Subset(VALUES, [0, 0])}, "several times"),
    ],
)
def test_bad_input_spends_nothing(options, message):
    engine = dpgrad.PrivacyEngine()
    with pytest.raises((ValueError, TypeError), match=message):
        evaluated(engine, **options)
    assert not engine.accountant.history


def check_on_ranks():
    batch, found = models.tokens(3), [None, None]
    alone = [
        models.own_loss(models.one_block(), {k: v[row, None] for k, v in batch.items()}) for row in range(3)
    ]
    for name in ("ddp", "by_block", "tensor"):
        made = reference.made_private(
            layouts.ALL[name](models.one_block()), batch, engine=(engine := dpgrad.PrivacyEngine())
        )
        options = {"module": made[0], "bounds": (0, 20), "noise_multiplier": 1e-6}
        dist.all_gather_object(
            found, engine.evaluate(models.own_loss, reference.loader_over(batch), **options).mean
        )
        assert found[0] == found[1] == pytest.approx(torch.stack(alone).mean().item(), rel=1e-4)
        assert len(list(made[1].updates(models.own_loss))) == 1


def test_on_ranks():
    run_on_ranks(check_on_ranks, 2)


def test_shared_records_are_found_by_place_and_by_value():
    x, texts = torch.randn(6, 2), [{"ids": [row, 1], "text": "a"} for row in range(6)]
    data = TensorDataset(x)
    assert shared_records(Subset(data, [0, 1]), Subset(Subset(data, [1, 2]), [0]))
    assert shared_records(data, TensorDataset(x[4:].clone()))
    assert shared_records(texts, [{"ids": torch.tensor([2, 1]), "text": "a"}])
    assert not shared_records(Subset(data, [0, 1]), Subset(data, [2, 3]))
    assert not shared_records(texts, [{"ids": [2, 1], "text": "b"}])
    equal = TensorDataset(torch.ones(4, 2))
    assert not shared_records(Subset(equal, [0, 1]), Subset(equal, [2, 3]))
