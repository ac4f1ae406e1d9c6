"""What was spent goes wherever the weights go, and what is saved loads without dpgrad."""

import copy
import io
import json
import os
import stat
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

import dpgrad
from dpgrad import marks, trees
from dpgrad.accounting.report import read_report
from dpgrad.checkpoint import card
from dpgrad.cli import main
from tests.support import models, reference
from tests.support.loops import told
from tests.support.runs import Run, dataset, network
from tests.support.tiny import Net

FOUR, EIGHT = [(1.0, 0.25, 4)], [(1.0, 0.25, 8)]


def stored(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def trained_on(model, **options):
    with told() as messages:
        history = Run(model=model, **options).train(4).history
    assert ("brings" in str(messages)) == (history != FOUR)
    return history


STATES = {
    "as it is": lambda state: state,
    "saved": stored,
    "copied": copy.deepcopy,
    "with other keys and back": lambda state: {
        k[2:]: v for k, v in stored({f"a.{k}": v for k, v in state.items()}).items()
    },
}


@pytest.mark.parametrize("road", STATES)
def test_a_state_dict(road):
    state, model = STATES[road](Run().train(4).model.state_dict()), network()
    assert list(state) == list(model.state_dict())
    model.load_state_dict(state)
    (further := network()).load_state_dict(stored(model.state_dict()))
    assert trained_on(model) == trained_on(further) == EIGHT


def test_one_that_shares_the_memory_of_a_model_that_trains_on():
    run, model = Run().train(1), network()
    state = run.model.state_dict()
    run.train(3)
    model.load_state_dict(state)
    assert trained_on(model) == EIGHT


def test_loading_into_a_private_model_and_loading_its_own_past():
    run = Run().train(2)
    best = copy.deepcopy(run.model.state_dict())
    run.train(2).model.load_state_dict(best)
    assert run.history == FOUR
    run.model.load_state_dict(Run().train(4).model.state_dict())
    assert run.history == EIGHT


def test_a_part_of_a_loaded_model():
    (model := network()).load_state_dict(Run().train(4).model.state_dict())
    assert trained_on(nn.Sequential(model[0], nn.Linear(4, 2).double())) == EIGHT


def test_other_peoples_data_is_listed_and_not_counted():
    (model := network()).load_state_dict(Run().train(4).model.state_dict())
    engine = dpgrad.PrivacyEngine()
    engine.account_for(model, disjoint_data=True)
    assert trained_on(model, engine=engine) == FOUR
    assert [entry["steps"] for entry in engine.report(1e-5)["other_data"]] == [4]
    (later := network()).load_state_dict(model.state_dict())
    assert trained_on(later) == EIGHT


def test_a_bare_optimizer_first():
    model = dpgrad.GradSampleModule(network())
    sgd = torch.optim.SGD(model.parameters(), 0.1)
    optimizer = dpgrad.DPOptimizer(sgd, noise_multiplier=2.0, max_grad_norm=1.0, expected_batch_size=5)
    for _, x, y in DataLoader(dataset(), 10):
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()
    (fresh := network()).load_state_dict(model.state_dict())
    assert trained_on(fresh) == trained_on(model.to_standard_module()) == [(2.0, 1.0, 2), *FOUR]


def steps_after_one_more(model):
    engine = dpgrad.PrivacyEngine(accountant="rdp")
    with told():
        made = reference.made_private(
            model.requires_grad_().train(), models.tokens(2), engine=engine, noise_multiplier=1.0
        )
    list(made[1].updates(models.own_loss))
    made[0].to_standard_module()
    return len(engine.accountant)


def adapted(model):
    return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_save_pretrained(tmp_path):
    model = models.one_block()
    untrained = transformers.LlamaForCausalLM(model.config)
    assert steps_after_one_more(model) == 1
    model.save_pretrained(tmp_path / "first")
    untrained.save_pretrained(tmp_path / "untrained")
    assert main(["epsilon", str(tmp_path / "first")]) == 0
    loaded(tmp_path / "first").save_pretrained(tmp_path / "copy")
    (tmp_path / "first" / "privacy.json").unlink()  # As on the Hub, from which only the config is fetched.
    assert [steps_after_one_more(loaded(tmp_path / name)) for name in ("first", "copy", "untrained")] == [
        2,
        2,
        1,
    ]


def test_a_folder_whose_config_has_no_history(tmp_path):
    model = models.one_block()
    assert steps_after_one_more(model) == 1
    model.save_pretrained(tmp_path)
    model.config.save_pretrained(tmp_path)
    assert (
        "privacy" not in (tmp_path / "config.json").read_text()
        and steps_after_one_more(loaded(tmp_path)) == 2
    )


@pytest.mark.filterwarnings("ignore:Could not find a config")
def test_an_adapter_and_its_merging(tmp_path):
    def with_adapter():
        return peft.PeftModel.from_pretrained(models.one_block(), tmp_path / "adapter")

    model = adapted(models.one_block())
    assert steps_after_one_more(model) == 1
    model.save_pretrained(tmp_path / "adapter")
    with_adapter().merge_and_unload().save_pretrained(tmp_path / "merged")
    roads = (
        with_adapter(),
        with_adapter().merge_and_unload(),
        loaded(tmp_path / "merged"),
        model.merge_and_unload(),
    )
    assert list(map(steps_after_one_more, roads)) == [2] * 4
    text = (tmp_path / "adapter" / "README.md").read_text()
    assert "More Information Needed" not in text and "library_name: peft" in text and "**epsilon " in text


def test_a_report_covers_the_weights_that_stay_in_its_folder(tmp_path):
    def steps_after_saving(model):
        steps_after_one_more(model)
        with told():
            model.save_pretrained(tmp_path)
        return json.loads((tmp_path / "privacy.json").read_text())["steps"]

    assert [steps_after_saving(models.one_block()) for _ in range(2)] == [1, 1]
    assert steps_after_saving(adapted(models.one_block())) == 2


def test_the_weights_have_the_users_umask(tmp_path):
    steps_after_one_more(model := models.one_block())
    before = os.umask(0o027)
    try:
        model.save_pretrained(tmp_path)
    finally:
        os.umask(before)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o640}


def test_a_file_loads_without_dpgrad_and_with_one_that_is_imported_before_torch(tmp_path):
    torch.save(Run().train(4).model.state_dict(), tmp_path / "weights.pt")
    assert b"dpgrad." not in (tmp_path / "weights.pt").read_bytes()  # No class or function of ours.
    program = """
import sys, dpgrad
assert "torch" not in sys.modules
import torch
model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 2))
model.load_state_dict(torch.load(sys.argv[1]))
engine = dpgrad.PrivacyEngine()
engine.account_for(model)
assert len(engine.accountant) == 4
"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "weights.pt"], check=True)


def keeping(s, x):
    s.features = x.detach()
    s.seen[:] = [{"hidden": s.inner[0](x).detach()}]
    return s.inner(x)


def test_records_that_a_model_keeps_stay_out_of_its_pickles():
    run = Run(model=Net(keeping, inner=network(), seen=[], table=torch.ones(2))).train(2)
    assert len(run.model.features) and run.model.seen
    for model in (
        stored(run.model, weights_only=False),
        copy.deepcopy(run.model),
        run.model.to_standard_module(),
    ):
        assert model.features is None and not trees.tensors(model.seen) and model.table.sum() == 2


def slots(s, x):
    s.slots[0] = s.info["features"] = x.detach()
    return s.inner(x) / s.info["temperature"] * s.info["scale"]


def test_what_lies_beside_kept_records_stays():
    info = {"temperature": 10.0, "scale": torch.tensor(2.0)}
    run = Run(model=Net(slots, inner=network(), slots=[None, 3], info=dict(info))).train(2)
    for model in (copy.deepcopy(run.model), run.model.to_standard_module()):
        assert model.slots == [None, 3] and model.info == info | {"features": None}


def test_a_model_with_an_attribute_named_modules():
    (model := network()).modules = []
    model.load_state_dict(model.state_dict())
    assert len(model.state_dict()) == 4


def test_loading_at_every_step_keeps_one_history():
    run, target = Run(), network()
    for _ in range(4):
        target.load_state_dict(run.train(1).model.state_dict())
    assert len(marks.brought_by(target)) == 1 and trained_on(target) == EIGHT


def test_a_copy_counts_the_steps_that_it_may_have_followed():
    run = Run().train(1)
    average = copy.deepcopy(run.model.to_standard_module())
    Run(model=run.model._module, engine=run.engine).train(3)
    assert trained_on(average) == EIGHT


def test_only_weights_as_they_were_trained_are_vouched_for(tmp_path):
    def is_named(model, name):
        model.save_pretrained(tmp_path / name)
        card, report = (tmp_path / name / "README.md").read_text(), read_report(tmp_path / name)
        assert report["steps"] == 1 and ("An earlier state" in card) != bool(report["weights"])
        return bool(report["weights"])

    private, optimizer, _ = reference.made_private(models.one_block(), models.tokens(), noise_multiplier=1.0)
    list(optimizer.updates(models.own_loss))
    assert is_named(private, "private")
    model = private.to_standard_module()
    assert is_named(model, "unwrapped") and not is_named(copy.deepcopy(model), "copy")
    model.lm_head.weight.data += 1e-3
    assert not is_named(model, "changed")


def test_a_state_dict_that_another_model_saves(tmp_path):
    model = models.one_block()
    steps_after_one_more(model)
    models.one_block().save_pretrained(tmp_path, state_dict=model.state_dict(destination={}))
    assert steps_after_one_more(loaded(tmp_path)) == 2


@pytest.mark.filterwarnings("ignore:Could not find a config")
def test_loading_into_an_adapter_that_is_there(tmp_path):
    model, other = adapted(models.one_block()), adapted(models.one_block())
    steps_after_one_more(model)
    model.save_pretrained(tmp_path)
    other.load_adapter(tmp_path, "default", is_trainable=True)
    assert steps_after_one_more(other) == 2


def test_an_evaluation_of_loaded_weights_stays_with_them():
    (model := network()).load_state_dict(Run().train(4).model.state_dict())
    dpgrad.PrivacyEngine().evaluate(lambda *_: 1.0, torch.utils.data.DataLoader(dataset()), module=model)
    assert trained_on(model) == [*FOUR, (10.0, 1.0, 1), *FOUR]


def test_the_statement_keeps_the_rest_of_the_card_and_users_text_stays_text(tmp_path):
    unit = "<img src=x>\n# *patient* [a](http://b.c) www.d.e <!-- dpgrad: end of the privacy statement -->"
    own, run = "\ufeff---\r\nlicense: mit\r\n---\r\nMine é\r\n".encode() + b"\xff\r\n", Run()
    (tmp_path / "README.md").write_bytes(own)
    for _ in range(2):
        card.write(tmp_path, report := run.train(1).engine.report(1e-5, unit=unit))
    data = (tmp_path / "README.md").read_bytes()
    text = data.removeprefix(own).decode()
    assert data.startswith(own) and text.count("## Privacy") == 1 and text.count("<") == 2
    assert not any(part in text for part in ("\n# ", " *patient* ", "[a](", "http://", "www.d"))
    assert all(
        part in text
        for part in ("delta 1e-05", "Each step draws", "Covered:", "Not covered:", "dpgrad epsilon .")
    )
    assert 0 <= float(text.split("**epsilon ")[1].split("*")[0]) - report["epsilon"] < 1e-3
