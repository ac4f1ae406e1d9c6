"""Whole programs on a card: the engine's options, the frameworks and the command."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import dpgrad
from benchmarks.gpu.job import save_model
from dpgrad.cli import main
from tests.support import frameworks, models, reference
from tests.support.interpreter import DEVICE

pytestmark = pytest.mark.cuda


def by_updates(model, loss_fn, batch, bound, **options):
    private, optimizer, _ = reference.made_private(model.to(DEVICE), batch, bound, **options)
    list(optimizer.updates(loss_fn))
    return {name: g * reference.size_of(batch) for name, g in reference.gradients_of(private).items()}


def assert_exact(model, loss_fn, batch, tolerance, prepare=lambda model: model, **options):
    gradients = reference.record_gradients(model, loss_fn, batch)
    bound = reference.norms_of(gradients).median().item()
    found = by_updates(prepare(model), loss_fn, batch, bound, **options)
    reference.assert_close(found, reference.clipped_sum(gradients, bound), tolerance)


def classified(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"])


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions_under_torchs_default_of_tf32(layout):
    block = nn.Conv2d(3, 32, 3), nn.GroupNorm(4, 32), nn.Tanh(), nn.Conv2d(32, 64, 3, 2), nn.Tanh()
    model = nn.Sequential(*block, nn.Conv2d(64, 64, 3, groups=64), nn.Flatten(), nn.Linear(64 * 25, 3))
    batch = {"x": torch.randn(6, 3, 17, 17), "y": torch.randint(3, (6,))}
    assert_exact(model.to(memory_format=layout), classified, batch, 5e-3, max_physical_batch_size=4)


def test_compiled_blocks():
    def compiled(model):
        for block in model.model.layers:
            block.compile()
        return model

    assert_exact(models.one_block().float(), models.own_loss, models.tokens(), 1e-3, compiled)


def learner(**options):
    x = torch.randn(2000, 16, generator=torch.Generator().manual_seed(0))
    model = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 2)).to(DEVICE)
    engine = dpgrad.PrivacyEngine(secure_mode=options.pop("secure_mode", False))
    made = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.Adam(model.parameters(), 0.02),
        data_loader=reference.loader_over({"x": x, "y": (x[:, 0] > 0).long()}, 125),
        target_epsilon=4,
        target_delta=1e-5,
        epochs=2,
        max_grad_norm=1.0,
        **options,
    )
    return engine, *made


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"noise_window": 4},
        {"noise_bands": 4},
        {"secure_mode": True},
        {"clipping": "adaptive"},
        {"clipping": "per_layer", "max_physical_batch_size": 50},
        {"user_ids": [record // 2 for record in range(2000)], "max_records_per_user": 2},
    ],
    ids=lambda options: "".join(list(options)[:1]),
)
def test_it_learns_across_a_checkpoint(options, tmp_path):
    engine, model, optimizer, _ = learner(**options)
    first = list(optimizer.updates(classified))
    engine.save_checkpoint(path=tmp_path / "half.pt", module=model, optimizer=optimizer)
    engine, model, optimizer, _ = learner(**options)
    engine.load_checkpoint(path=tmp_path / "half.pt", module=model, optimizer=optimizer)
    assert next(iter(optimizer.updates(classified))).step == first[-1].step + 1
    x = torch.randn(1000, 16, device=DEVICE)
    with torch.no_grad():
        assert (model.eval()(x).argmax(1) == (x[:, 0] > 0)).float().mean() > 0.85
    assert 0 < engine.get_epsilon(1e-5) <= 4


def test_a_microbatch_that_does_not_fit_on_the_card_is_halved():
    def greedy(layer, inputs):
        if len(inputs[0]) > 5:
            torch.empty(1 << 40, device=inputs[0].device)

    model = nn.Linear(5, 3)
    model.register_forward_pre_hook(greedy)
    batch = {"x": torch.randn(8, 5), "y": torch.randint(3, (8,))}
    with pytest.warns(UserWarning, match="ran out of memory"):
        assert_exact(model, classified, batch, 1e-5)


def test_check_passes_an_honest_loss():
    batch = {name: values.to(DEVICE) for name, values in models.tokens().items()}
    assert "fallback" not in str(dpgrad.check(models.llama().float().to(DEVICE), models.own_loss, batch))


@pytest.mark.parametrize("bf16", [False, True])
def test_the_trainer(bf16, tmp_path):
    from dpgrad.hf import PrivacyArguments, PrivateTrainer

    model, batch = models.one_block().float(), models.tokens(8)
    before, gradients = copy.deepcopy(model), reference.record_gradients(model, models.own_loss, batch)
    bound = reference.norms_of(gradients).median().item()
    sizes = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_steps": 1}
    descent = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}
    PrivateTrainer(
        model,
        args=transformers.TrainingArguments(str(tmp_path), bf16=bf16, **sizes, **descent),
        train_dataset=reference.loader_over(batch).dataset,
        privacy=PrivacyArguments(noise_multiplier=0.0, max_grad_norm=bound),
    ).train()
    assert model.device == DEVICE
    moved = {name: 8 * (p - model.get_parameter(name).cpu()) for name, p in before.named_parameters()}
    expected = reference.clipped_sum(gradients, bound)
    whole = torch.nn.utils.get_total_norm(expected.values())
    assert reference.distance(moved, expected) < (0.05 if bf16 else 1e-3) * whole


def test_lightning():
    from tests.lightning.test_callback import Tagger, loader, private, trainer_with

    bound, wanted = frameworks.expected(frameworks.texts())
    module = Tagger()
    trainer_with(private(max_grad_norm=bound), accelerator=DEVICE.type, devices=1).fit(module, loader())
    reference.assert_close(frameworks.moved(module.model, 8), wanted)


@pytest.mark.parametrize(
    "flags",
    [
        "--lora 4 --keep-adapter --precision bf16 --noise-window 2",
        "--checkpoint-activations --save-every 2 --noise-bands 2",
        "--precision bf16 --search-lr 0.01 0.02 --trials 3",
    ],
)
def test_the_command_tunes_and_generates(flags, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    output = tmp_path / "out"
    save_model(tmp_path / "start", torch.device("cpu"))
    usual = [
        "--model",
        tmp_path / "start",
        "--output",
        output,
        "--steps",
        4,
        "--batch-size",
        32,
        "--nproc",
        1,
    ]
    assert main(["finetune", *map(str, usual), *flags.split()]) == 0
    assert json.loads((output / "privacy.json").read_text())["epsilon"] <= 8
    sampled = ["--model", output, "--output", tmp_path / "new", "--count", 3, "--prompt", "A"]
    assert main(["generate", *map(str, sampled)]) == 0
    assert len((tmp_path / "new" / "synthetic.jsonl").read_text().splitlines()) == 3
