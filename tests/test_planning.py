"""The planner's settings, its command, and the trainers' line."""

import dataclasses
import json
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import dpgrad
from dpgrad.advice import advice, facts_of
from dpgrad.cli import main
from tests.support import models, reference, trainers

sizes, budgets = st.floats(0, 7).map(lambda power: round(10**power)), st.floats(0.2, 16)


def made_private(size, epsilon, plan, model=None, data=None):
    model, engine = model or nn.Linear(2, 2), dpgrad.PrivacyEngine()
    _, optimizer, _ = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.Adam(model.parameters(), plan.lr),
        data_loader=torch.utils.data.DataLoader(data or range(size), plan.batch_size),
        target_epsilon=epsilon,
        target_delta=plan.delta,
        **{name: getattr(plan, name) for name in ("steps", "max_grad_norm", "noise_bands", "noise_window")},
    )
    return optimizer


@given(sizes, budgets, st.sampled_from(["head", "lora", "all", "scratch"]), st.none() | st.floats(0.5, 20))
def test_the_engine_takes_any_plan_and_finds_its_noise(size, epsilon, trained, epochs):
    plan = dpgrad.plan(size, epsilon, trained, epochs=epochs)
    assert plan.delta < 1 / size and 0 <= plan.warmup_steps < plan.steps and 0 < plan.lr < math.inf
    assert epochs is None or abs(plan.epochs - epochs) * size <= max(plan.batch_size / 2, 1) + 1e-6
    assert made_private(size, epsilon, plan).noise_multiplier == pytest.approx(plan.noise_multiplier)


@settings(max_examples=8)
@given(sizes.filter(lambda size: size > 300), budgets)
def test_more_of_anything_leaves_less_noise(size, epsilon):
    noise = dpgrad.plan(size, epsilon).noise
    assert dpgrad.plan(2 * size, epsilon).noise < 0.65 * noise
    assert dpgrad.plan(size, 2 * epsilon).noise < noise
    assert dpgrad.plan(size, epsilon, epochs=6).noise < 1.01 * noise


def classify(optimizer, steps):
    while optimizer.steps < steps:
        for update in optimizer.updates(lambda model, batch: F.cross_entropy(model(batch[0]), batch[1])):
            if update.step == steps:
                break


def test_a_tiny_network_from_scratch_is_not_saturated():
    points = torch.randn(4000, 10)
    labels = (points.sum(1) > 0).long()
    model = nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 2))
    plan = dpgrad.plan(2000, 3, correlated=False, **facts_of(model))
    data = torch.utils.data.TensorDataset(points[:2000], labels[:2000])
    classify(made_private(2000, 3, plan, model, data), plan.steps)
    with torch.no_grad():
        assert F.cross_entropy(model.eval()(points[2000:]), labels[2000:]) < math.log(2) / 2


def test_a_planned_head_learns_where_usual_settings_do_not():
    centres = F.normalize(torch.randn(40, 64))

    def drawn(count):
        labels = torch.randint(40, (count,))
        return F.normalize(centres[labels] + 0.2 * torch.randn(count, 64)), labels

    def accuracy(plan):
        head = nn.Linear(64, 40, bias=False)
        optimizer = made_private(2000, 3, plan, head, list(zip(*drawn(2000), strict=True)))
        classify(optimizer, plan.steps)
        features, labels = drawn(2000)
        return (F.linear(features, head.weight).argmax(1) == labels).float().mean()

    plan = dpgrad.plan(2000, 3, "head")
    assert accuracy(plan) > 0.85
    assert accuracy(dataclasses.replace(plan, batch_size=64, steps=32, lr=5e-4, max_grad_norm=1.0)) < 0.2


def test_what_is_given_is_kept():
    usual = dpgrad.plan(50_000, 3)
    assert dpgrad.plan(50_000, 3, batch_size=100).steps == 1500
    assert dpgrad.plan(50_000, 3, steps=5).batch_size == usual.batch_size
    assert dpgrad.plan(50_000, 3, steps=5, epochs=1).batch_size == 10_000
    both = dpgrad.plan(50_000, 3, batch_size=100, steps=7, delta=1e-9)
    assert (both.batch_size, both.steps, both.delta) == (100, 7, 1e-9)


def test_the_kinds_of_noise():
    def kind(epsilon=8, **facts):
        plan = dpgrad.plan(2_000_000, epsilon, **facts)
        return plan.noise_bands > 1, plan.noise_window > 1

    assert kind() == kind(parameters=1e9, memory=80e9) == (False, True)
    assert kind(parameters=1e7, memory=80e9) == (True, False)
    assert kind(correlated=False) == kind(epsilon=0.5) == kind(trained="head") == (False, False)


@settings(max_examples=8)
@given(st.floats(5, 10), st.floats(1, 1000), st.floats(1, 8))
def test_bands_fit_beside_the_training(power, share, epsilon):
    parameters = 10**power
    plan = dpgrad.plan(10**6, epsilon, epochs=3, parameters=parameters, memory=16 * parameters * share)
    assert 4 * (plan.noise_bands - 1) <= 16 * (share - 1) / 4 + 1e-9


def test_the_rate_follows_the_model():
    def rate(trained="all", **facts):
        return dpgrad.plan(5000, 8, trained, **facts).lr

    assert rate(weight_size=0.2) == pytest.approx(10 * rate(weight_size=0.02), rel=0.1)
    assert rate(parameters=1e7) == pytest.approx(10 * rate(parameters=1e10), rel=0.1)
    assert rate("scratch", epochs=3, steps=50) > 10 * rate(epochs=3, steps=50)
    assert rate("lora", weight_size=0.2) == pytest.approx(2 * rate("lora", weight_size=0.05), rel=0.1)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"dataset_size": 0}, "dataset_size must be"),
        ({"epsilon": math.nan}, "epsilon must be"),
        ({"trained": "body"}, "trained must be"),
        ({"delta": 1}, "delta must be"),
        ({"epochs": -1}, "epochs must be"),
        ({"weight_size": 0}, "weight_size must be"),
        ({"batch_size": 101}, "above dataset_size"),
        ({"epochs": 1, "steps": 2, "batch_size": 3}, "Leave one out"),
        ({"memory": 1e9}, "parameters too"),
        ({"memory": 80e9, "parameters": 8e9}, "128 GB .* LoRA"),
    ],
)
def test_bad_facts(given, message):
    with pytest.raises(ValueError, match=message):
        dpgrad.plan(**{"dataset_size": 100, "epsilon": 3} | given)


def test_the_command(capsys):
    flags = ["plan", "--dataset-size", "10003", "--epsilon", "3", "--trained", "head"]
    assert main([*flags, "--json"]) == 0
    found, plan = json.loads(capsys.readouterr().out), dpgrad.plan(10003, 3, "head")
    assert found.items() >= vars(plan).items()
    assert found["with_twice"]["budget"] == vars(dpgrad.plan(10003, 6, "head"))
    assert main(flags) == 0
    said = capsys.readouterr().out
    assert f"{plan.batch_size:,}" in said and said.count("Twice the") == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--dataset-size 0", "--dataset-size must be"),
        ("--epsilon inf", "--epsilon must be"),
        ("--delta 2", "--delta must be"),
        ("--memory 8 --parameters 1e9", "16 GB"),
    ],
)
def test_the_command_refuses_in_one_line(flags, message, capsys):
    assert main(["plan", "--dataset-size", "100", "--epsilon", "3", *flags.split()]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_what_a_model_trains():
    model = models.llama()
    for weight in model.parameters():
        weight.data.normal_(0, 0.3)
    assert facts_of(model)["trained"] == "scratch"
    model.name_or_path = "somewhere"
    facts = facts_of(model)
    assert facts == {
        "trained": "all",
        "parameters": model.num_parameters(),
        "weight_size": facts["weight_size"],
    }
    assert facts["weight_size"] == pytest.approx(0.3, rel=0.1)
    adapted = facts_of(trainers.lora(model))
    assert adapted["trained"] == "lora" and adapted["weight_size"] == facts["weight_size"]
    layers = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    assert facts_of(layers)["trained"] == facts_of(nn.LayerNorm(4))["trained"] == "scratch"
    layers[0].requires_grad_(False)
    assert facts_of(layers)["trained"] == facts_of(layers[1])["trained"] == "head"
    inner = nn.Sequential(nn.Embedding(9, 4), *layers.requires_grad_(False))
    assert facts_of(inner)["trained"] == "all"


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({}, None),
        ({"batch_size": 2000, "steps": 50, "lr": 0.1}, None),
        ({"batch_size": 8, "steps": 3750, "lr": 0.04}, "times the noise"),
        ({"batch_size": 10_000, "steps": 10}, "only 10 steps"),
        ({"lr": 5e-5}, "learning rate of 5e-05"),
    ],
)
@pytest.mark.parametrize("epsilon", [3, None])
def test_only_a_run_that_is_far_off_gets_advice(changes, fault, epsilon):
    best, model = dpgrad.plan(10_000, 3, "head"), nn.Linear(2, 2)
    own = dataclasses.replace(best, **changes)
    found = advice(model, made_private(10_000, 3, own, model), 10_000, own.steps, epsilon, own.delta)
    assert found is None if fault is None else fault in found.opening and found.plan.steps == best.steps
    if found:
        assert "unit length" in found.more
        assert ("Try target_epsilon=2.99 in place" in found.opening) == (not epsilon)


@pytest.mark.filterwarnings("ignore:With poisson_sampling=False")
@pytest.mark.parametrize(
    "options", [{}, {"poisson_sampling": False}, {"noise_bands": 8}, {"noise_window": 4}, {"spent": True}]
)
def test_a_run_that_the_plan_does_not_describe_gets_none(options):
    model, options, plain = nn.Linear(2, 2), dict(options), not options
    if options.pop("spent", False):
        made = reference.made_private(model, {"x": torch.zeros(8, 2)}, noise_multiplier=20.0)
        reference.run_epoch(*made, lambda model, batch: model(batch["x"]).mean())
        made[0].to_standard_module()
    _, optimizer, _ = dpgrad.PrivacyEngine().make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.Adam(model.parameters()),
        data_loader=torch.utils.data.DataLoader(range(3000), 8),
        **{"target_epsilon": 3, "target_delta": 1e-5, "steps": 8, "max_grad_norm": 1} | options,
    )
    assert bool(advice(model, optimizer, 3000, 8, 3, 1e-5)) == plain


def test_a_run_without_noise_gets_none():
    model = nn.Linear(2, 2)
    optimizer = reference.made_private(model, {"x": torch.zeros(8, 2)})[1]
    assert advice(model, optimizer, 8, 1, None, 1e-5) is None


def test_weights_that_cannot_be_read_stop_nothing():
    model, plan = nn.Linear(2, 2), dpgrad.plan(100, 3)
    optimizer = made_private(100, 3, plan, model)
    model.odd = nn.Parameter(torch.zeros(2, 2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2), False)
    assert advice(model, optimizer, 100, 1, 3, 1e-5) is None


def line_in(capsys):
    lines = [line for line in capsys.readouterr().out.splitlines() if "dpgrad.plan" in line]
    assert len(lines) <= 1
    return "".join(lines)


def settings_in(line):
    words = line.replace(",", "").replace(". ", " ").split()
    return {name: json.loads(value) for name, _, value in (w.partition("=") for w in words) if value}


def test_the_trainer_says_what_to_set_and_then_nothing(tmp_path, capsys):
    def trained(**arguments):
        options = {"privacy": {"target_epsilon": 8.0}, "optim": "adamw_torch", **arguments}
        trainers.trainer_for("plain", tmp_path / str(len(arguments)), models.one_block(), **options).train()
        return line_in(capsys)

    wanted = settings_in(trained(learning_rate=1e-6))
    assert wanted.keys() == {"gradient_accumulation_steps", "max_steps", "warmup_steps", "learning_rate"}
    assert not trained(**wanted)


@pytest.mark.parametrize("records", [6, 7])
def test_the_trainers_advice_stays_within_the_data_and_the_epsilon(tmp_path, capsys, records):
    def trained(privacy, **arguments):
        options = {"privacy": privacy | {"accountant": "pld"}, "optim": "adamw_torch", **arguments}
        options["per_device_train_batch_size"] = 4
        folder, data = tmp_path / str(len(arguments)), trainers.records()[:records]
        trainer = trainers.trainer_for("plain", folder, models.one_block(), data, **options)
        trainer.train()
        return trainer.privacy_engine.get_epsilon(1e-5)

    before = trained({"noise_multiplier": 2.0}, learning_rate=1e-6, gradient_accumulation_steps=1)
    wanted = settings_in(line_in(capsys))
    assert next(iter(wanted)) == "target_epsilon"
    assert 0.98 * before < trained({"target_epsilon": wanted.pop("target_epsilon")}, **wanted) <= before


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
def test_lightning_says_it_too(capsys):
    from tests.lightning.test_callback import Tagger, loader, private, trainer_with

    trainer_with(private(target_epsilon=8)).fit(Tagger(), loader())
    plan = dpgrad.plan(8, 8, correlated=False, **facts_of(Tagger()))
    assert f"batch_size={plan.batch_size} in the loader, max_steps={plan.steps} " in line_in(capsys)
