"""What the command's report says of its weights, of earlier training, and of an audit."""

import functools
import json
import shutil

import huggingface_hub
import pytest
import transformers

import dpgrad
from dpgrad import marks, searching
from dpgrad.checkpoint import pretrained
from dpgrad.cli import main
from tests.cli.chat_models import TEMPLATES, save_model, tokenizer_of, write_lines
from tests.cli.test_conversations import CHATS, finetune, generate, watch_updates
from tests.cli.test_finetune import assert_refused, report_in


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    save_model(folder / "chat", tokenizer_of(TEMPLATES["chatml"][0], starts=False))
    write_lines(folder / "chats.jsonl", [{"messages": m, "who": n // 2} for n, m in enumerate(CHATS)])
    return folder


@pytest.fixture
def command(inputs, output):
    return functools.partial(finetune, inputs, output)


@pytest.fixture(scope="module")
def tuned(inputs):
    assert main(finetune(inputs, inputs / "tuned")) == 0
    return inputs / "tuned"


def stop_once(monkeypatch, after, *, noise=True):
    stops = [KeyboardInterrupt]

    def stop(optimizer, _):
        if optimizer.steps > after and stops:
            raise stops.pop()

    watch_updates(monkeypatch, stop, noise=noise)


def test_the_weights_are_checked(tuned, tmp_path, capsys):
    assert main(["epsilon", str(tuned)]) == 0 and "tuned from chat on" in capsys.readouterr().out
    assert main(generate(tuned, tmp_path / "text", "--prompt", "Where?", "--count", 8, "--seed", 0)) == 0
    assert main(["epsilon", str(tmp_path / "text")]) == 0 and "were not checked" in capsys.readouterr().out
    changed = shutil.copytree(tuned, tmp_path / "changed")
    shutil.copy(tuned.parent / "chat" / "model.safetensors", changed)
    assert_refused(["epsilon", str(changed)], "model.safetensors has another hash", capsys)
    again = finetune(tuned.parent, tmp_path / "next", "--model", changed, "--epsilon", 12)
    assert_refused(again, "has changed since its report", capsys)
    assert_refused(generate(changed, tmp_path / "more", "--prompt", "Where?"), "another hash", capsys)


def test_training_on_adds_to_the_history_also_across_a_resume(command, output, tuned, monkeypatch, capsys):
    arguments = command("--model", tuned, "--epsilon", 12, "--steps", 3, "--save-every", 1, "--resume")
    stop_once(monkeypatch, 1)
    assert main(arguments) == 130 and "Earlier steps:    2" in capsys.readouterr().out
    assert_refused([*arguments, "--disjoint-data"], "counts 2 private steps", capsys)
    assert main(arguments) == 0 and "Resuming after step 1" in capsys.readouterr().out
    report = report_in(output)
    assert report["history"][0] == report_in(tuned)["history"][0] and report["steps"] == 5
    assert 11.9 <= report["epsilon"] <= 12 and report["loss_checked"]


def test_a_start_that_cannot_be_added_to(command, output, tuned, capsys, monkeypatch):
    monkeypatch.chdir(tuned.parent)  # The adapter names its base by a relative path.
    assert_refused(command("--model", tuned), "Raise --epsilon, which covers both runs", capsys)
    assert_refused(command("--model", tuned, "--user-column", "who"), "protect single records", capsys)
    assert main(command("--model", tuned, "--disjoint-data", "--lora", 2, "--keep-adapter")) == 0
    report = report_in(output)
    assert report["steps"] == 2 and report["other_data"][0]["epsilon"] == report_in(tuned)["epsilon"]
    adapted = transformers.AutoModelForCausalLM.from_pretrained(output)
    assert report in map(json.loads, marks.brought_by(adapted)) and main(["epsilon", str(output)]) == 0


def test_a_report_on_the_hub(command, tuned, monkeypatch, capsys):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name: str(tuned / name))
    assert_refused(command("--model", "someone/tuned"), "has spent epsilon", capsys)

    def unreachable(*_):
        raise OSError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    for listing in (unreachable, lambda _: ["model.safetensors", "privacy.json"]):
        monkeypatch.setattr(huggingface_hub, "list_repo_files", listing)
        with pytest.raises(pretrained.Unreachable, match="no answer"):
            pretrained.report_file("someone/tuned")
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda _: ["model.safetensors"])
    assert pretrained.report_file("someone/plain") is None


@pytest.mark.parametrize(("stop", "cycles"), [(1, 3), (3, 3)])
def test_banded_noise_resumes_within_the_budget(stop, cycles, command, output, monkeypatch, capsys):
    """After step 3, the last cycle is paid for, and the one step that is left gets independent noise."""
    arguments = command("--noise-bands", 2, "--batch-size", 4, "--steps", 4, "--save-every", 1, "--resume")
    stop_once(monkeypatch, stop)
    assert main(arguments) == 130 and "Noise bands:      2" in capsys.readouterr().out
    assert_refused([*arguments, "--noise-bands", "auto"], "--noise-bands 2", capsys)
    assert_refused([*arguments, "--noise-bands", "4"], "at most 3", capsys)
    with pytest.warns(UserWarning, match="starts correlated noise afresh"):
        assert main(arguments) == 0
    report = report_in(output)
    assert (report["steps"], report["noise_bands"]) == (cycles, 2) and 7.97 <= report["epsilon"] <= 8
    assert_refused(["epsilon", str(output), "--group-size", "2"], "no group epsilon", capsys)


def test_a_window_resumes_and_its_report_is_recomputed(command, output, monkeypatch, capsys):
    arguments = command("--noise-window", 3, "--batch-size", 6, "--steps", 4, "--save-every", 1, "--resume")
    stop_once(monkeypatch, 2)
    assert main(arguments) == 130 and "Noise window:     3" in capsys.readouterr().out
    assert_refused([*arguments, "--noise-window", "2"], "--noise-window 3", capsys)
    assert_refused([*arguments, "--noise-bands", "2"], "Give one", capsys)
    assert main(arguments) == 0
    report = report_in(output)
    assert (report["mechanism"], report["sampling"], report["steps"]) == (
        "windowed_gaussian",
        "random_bins",
        2,
    )
    assert 7.97 <= report["epsilon"] <= 8
    assert main(["epsilon", str(output)]) == 0 and "noise window of 3" in capsys.readouterr().out


def without_lr(arguments):
    place = arguments.index("--lr")
    return arguments[:place] + arguments[place + 2 :]


@pytest.mark.parametrize("private", [False, True])
def test_a_search_shows_and_keeps_only_its_winner(private, command, output, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(searching, "_drawn", lambda *_: [1, 0, 1])
    write_lines(
        held_out := tmp_path / "held.jsonl", [{"messages": [*m, *m]} for m in CHATS * (1 + 9 * private)]
    )
    flags = ["--search-lr", 1e-3, 30, "--eval-data", held_out, "--steps", 2, *["--private-eval"] * private]
    assert main(without_lr(command(*flags))) == 0
    said, report = capsys.readouterr(), report_in(output)
    assert said.out.count("a loss of") == 1 and "step" not in said.err and "Loss on" not in said.out
    assert (report["chosen_lr"], report["searches"], report["steps"]) == (1e-3, [5], 2)
    assert 7.97 <= report["epsilon"] <= 8 and report["evaluations"] == private and report["loss_checked"]
    assert len((output / "training_log.jsonl").read_text().splitlines()) == 2 + private
    assert main(["epsilon", str(output)]) == 0 and "about 5 trials" in capsys.readouterr().out
    assert_refused(command("--model", output, "--output", tmp_path / "next"), "has spent epsilon", capsys)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--search-lr 1e-3 1e-2", "--eval-data"),
        ("--search-lr 1e-3", "two or more"),
        ("--search-lr 1e-3 nan", "two or more"),
        ("--search-lr 1e-3 1e-2 --save-every 1", "other trials"),
        ("--search-lr 1e-3 1e-2 --eval-every 1", "other trials"),
        ("--trials 4", "--search-lr"),
    ],
)
def test_a_search_that_cannot_be_counted_is_refused(flags, message, command, capsys):
    assert_refused(without_lr(command(*flags.split())), message, capsys)


@pytest.mark.parametrize("flags", ["", "--user-column who"])
def test_an_audit_stays_below_the_promise(flags, command, output, capsys):
    assert main(command("--audit", 64, "--epsilon", 1, *flags.split())) == 0
    report = report_in(output)
    units = 64 + (6 if flags else 12)
    assert (report["dataset_size"], report["audit"]["canaries"]) == (units, 64)
    assert report["audit"]["epsilon"] <= report["epsilon"] <= 1 and not report["warnings"]
    said = capsys.readouterr().out
    assert report["audit"]["statement"] in said and "A low bound proves nothing" in said
    assert_refused(command("--audit", 5), "--audit", capsys)


def test_an_audit_sees_missing_noise_also_across_a_resume(command, output, monkeypatch, capsys):
    """The run has no noise, and its report claims epsilon 0.5."""
    stop_once(monkeypatch, 14, noise=False)
    monkeypatch.setattr(dpgrad.PLDAccountant, "get_epsilon", _never_above(0.5))
    flags = ["--audit", 128, "--batch-size", 12, "--micro-batch-size", 64]
    arguments = command(*flags, "--steps", 40, "--save-every", 14, "--resume")
    assert [main(arguments), main(arguments)] == [130, 0]
    report = json.loads((output / "privacy.json").read_text())
    assert report["audit"]["epsilon"] > 0.5 and "above the promise" in report["warnings"][-1]
    assert "above the promise" in capsys.readouterr().out


def _never_above(most, true=dpgrad.PLDAccountant.get_epsilon):
    return lambda self, delta: most if self.history and not self.history[0][0] else true(self, delta)
