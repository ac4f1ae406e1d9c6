"""From conversations to a private chat model and synthetic records, on a tiny Llama."""

import contextlib
import functools
import json
import math
import re
import resource
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import peft
import pytest
import torch
import transformers

import dpgrad
from dpgrad.cli import main
from dpgrad.cli.finetune import launch, models, training
from dpgrad.cli.folders import writing
from dpgrad.cli.problems import Problem
from dpgrad.cli.records import Columns, Pair, read
from tests.cli.chat_models import (
    TEMPLATES,
    conversation,
    read_lines,
    save_model,
    tokenizer_of,
    with_tools,
    write_lines,
)
from tests.cli.test_finetune import assert_refused, contents, losses_in, report_in
from tests.support import reference
from tests.support.ranks import ROOT

LENGTH = 40
CHATS = [conversation(f"Where is {n}?", "On Monday. Yes"[: n + 4].strip()) for n in range(9)]
CHATS += [conversation("Where?", "Yes.", "It?", "Monday"), conversation("Where?", "It ships. " * 20)]
CHATS += [conversation("Where? " * 20, "This answer is cut.")]
HELD_OUT = [conversation("Where is it?", "Yes."), conversation("It?", "On Monday.", "Where?", "It ships.")]
HELD_OUT += [conversation("Where? " * 20, "This one is cut too, and does not count.")]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    for name, template in {"chat": TEMPLATES["chatml"][0], "base": None}.items():
        save_model(folder / name, tokenizer_of(template, starts=False))
    write_lines(folder / "chats.jsonl", [{"messages": m, "who": n // 2} for n, m in enumerate(CHATS)])
    write_lines(folder / "held_out.jsonl", [{"messages": m} for m in HELD_OUT])
    write_lines(folder / "pairs.jsonl", [{"q": m[0]["content"], "a": m[1]["content"]} for m in CHATS])
    write_lines(folder / "mixed.jsonl", [{"text": "Yes."}, {"messages": CHATS[0]}])
    (folder / "notes.txt").write_text("\n".join(m[1]["content"] for m in CHATS))
    return folder


def finetune(inputs, output, *more):
    usual = ["--model", inputs / "chat", "--data", inputs / "chats.jsonl", "--output", output, "--nproc", 1]
    return ["finetune", *map(str, [*usual, "--steps", 2, "--lr", 0.02, "--max-length", LENGTH, *more])]


def generate(model, output, *more):
    return ["generate", *map(str, ["--model", model, "--output", output, "--max-new-tokens", 6, *more])]


@pytest.fixture
def command(inputs, output, monkeypatch):
    monkeypatch.chdir(inputs)
    return functools.partial(finetune, inputs, output)


@pytest.fixture(scope="module")
def tuned(inputs):
    assert main(finetune(inputs, inputs / "tuned")) == 0
    return inputs / "tuned"


def watch_updates(monkeypatch, hook, *, noise=True):
    """`hook(optimizer, model)` runs before each update."""
    make = dpgrad.PrivacyEngine.make_private_with_epsilon

    def noiseless(
        engine, target_epsilon, target_delta, steps, noise_bands, noise_window, evaluations, **options
    ):
        engine.report = functools.partial(engine.report, target_delta)
        return engine.make_private(noise_multiplier=0.0, **options)

    def watched(engine, **options):
        model, optimizer, loader = (make if noise else noiseless)(engine, **options)
        optimizer.attach_step_hook(lambda _: hook(optimizer, options["module"]))
        return model, optimizer, loader

    monkeypatch.setattr(dpgrad.PrivacyEngine, "make_private_with_epsilon", watched)


def answers_loss(model, batch):
    losses = torch.nn.functional.cross_entropy(
        model(batch["ids"]).logits[0, :-1], batch["ids"][0, 1:], reduction="none"
    )
    return (losses * batch["learned"][0, 1:]).sum() / batch["learned"].sum().clamp(min=1)


def expected_batch(tokenizer, chats=CHATS):
    """Made without the command's code: an answer follows the generation prompt, and a line break ends it."""
    ids, learned = torch.zeros(2, len(chats), LENGTH, dtype=torch.long)
    for row, messages in enumerate(chats):
        whole = tokenizer.apply_chat_template(messages)["input_ids"][:LENGTH]
        ids[row, : len(whole)] = torch.tensor(whole)
        for turn in range(1, len(messages), 2):
            start = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"]
            end = tokenizer.apply_chat_template(messages[: turn + 1])["input_ids"]
            learned[row, len(start) : len(end) - 1] = 1
    return {"ids": ids, "learned": learned}


def held_out_loss(model, folder):
    batch = expected_batch(transformers.AutoTokenizer.from_pretrained(folder), HELD_OUT)
    each = [answers_loss(model, {k: v[row : row + 1] for k, v in batch.items()}).item() for row in range(2)]
    return pytest.approx(sum(each) / 2, abs=1e-4)


@pytest.mark.parametrize("microbatch", [1, 5])
def test_the_clipped_sum_is_that_of_the_one_record_loop(command, inputs, microbatch, monkeypatch, capsys):
    model = transformers.AutoModelForCausalLM.from_pretrained(inputs / "chat")
    batch = expected_batch(transformers.AutoTokenizer.from_pretrained(inputs / "chat"))
    gradients = reference.record_gradients(model, answers_loss, batch)
    bound, found = reference.norms_of(gradients).median().item(), []
    assert batch["learned"][-1].sum() == 0 and batch["learned"][-2, -1] == 1
    watch_updates(monkeypatch, lambda _, m: found.append(reference.gradients_of(m)), noise=False)
    monkeypatch.setattr(training, "outcome", lambda _: "")
    flags = "--steps", 1, "--batch-size", 12, "--micro-batch-size", microbatch, "--max-grad-norm", bound
    assert main(command(*flags, "--eval-data", "held_out.jsonl")) == 0
    total = {name: gradient * len(CHATS) for name, gradient in found[0].items()}
    reference.assert_close(total, reference.clipped_sum(gradients, bound), 1e-5)
    assert losses_in(capsys.readouterr().out)[0] == held_out_loss(model, inputs / "chat")


def test_a_dry_run_gives_the_real_runs_plan(command, output, tmp_path, monkeypatch, capsys):
    flags = "--user-column", "who", "--batch-size", 3, "--save-every", 1
    with monkeypatch.context() as patch:
        patch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: pytest.fail())
        assert main(command(*flags, "--dry-run")) == 0
    *plan, last = capsys.readouterr().out.splitlines()
    assert not any(tmp_path.iterdir()) and "dry run" in last
    assert main(command(*flags)) == 0
    printed = capsys.readouterr().out
    assert printed.splitlines()[: len(plan) - 1] == plan[:-1] and "2 of 12" not in printed
    report = report_in(output)
    expected = [
        "12 (conv",
        "6, of whom",
        "2, each of 3 users",
        "0.02, with",
        f"{report['noise_multiplier']:.4f}",
    ]
    expected += [f"{report['epsilon']:.3f}", "cuts 2 of 12 records, and leaves 1 with nothing"]
    assert all(part in line for part, line in zip(expected, plan, strict=True))
    assert report["loss_checked"] and not report["warnings"]


def test_the_folder_does_not_tell_of_the_records(command, inputs, output, tuned, tmp_path):
    """Neighbours that differ in what is cut, and in the longest record, differ only in what has noise."""
    other = write_lines(tmp_path / "chats.jsonl", [{"messages": m} for m in [*CHATS[:-1], CHATS[0]]])
    assert main(command("--data", other)) == 0
    varying = rb'"(id|data|date|model.safetensors)": "[-\w]+"|"[0-9a-f]{16}":'  # A run has a random name.
    varying += rb'|"(loss|clipped_share)": [-.\de]+'
    first, second = (
        {path.name: re.sub(varying, b"", data) for path, data in contents(folder).items()}
        for folder in (tuned, output)
    )
    assert first.pop("model.safetensors") != second.pop("model.safetensors") and first == second
    assert report_in(output)["dataset_size"] == len(CHATS)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model base", "Conversations need a chat template"),
        ("--max-length 4", "cuts every record before its answer"),
        ("--data mixed.jsonl", "--mixed"),
        ("--keep-adapter", "Give --lora too"),
        ("--prompt-column q", "Give both"),
        ("--warmup-steps 3", "above the run's 2 steps"),
        ("--warmup-steps -1", "from 0 up"),
    ],
)
def test_refusals(command, output, flags, message, capsys):
    assert main(command(*flags.split())) == 1
    assert message in capsys.readouterr().err.splitlines()[-1] and not output.exists()


@pytest.mark.parametrize("fault", ["is an adapter", "has no weights for `lm_head", "do not belong together"])
def test_a_folder_that_is_not_one_whole_model(command, inputs, output, tmp_path, fault, capsys):
    folder = shutil.copytree(inputs / "chat", tmp_path / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    if "adapter" in fault:
        peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).save_pretrained(folder)
    elif "lm_head" in fault:
        model.model.save_pretrained(folder)
    else:
        model.resize_token_embeddings(50, mean_resizing=False)
        model.save_pretrained(folder)
    assert_refused(command("--model", folder), fault, capsys)
    assert not output.exists()


@pytest.mark.parametrize("package", ["peft", "filelock"])
def test_a_missing_extra_is_named(command, package, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, package, None)
    assert_refused(command("--lora"), f"needs {package}. Install dpgrad with its extra `hf`", capsys)


@pytest.mark.parametrize(
    ("flags", "factors"),
    [
        ("", [1, 4 / 5, 3 / 5, 2 / 5, 1 / 5]),
        ("--lr-decay none", [1] * 5),
        ("--warmup-steps 2 --lr-decay linear", [1 / 2, 1, 1, 2 / 3, 1 / 3]),
        ("--warmup-steps 2 --lr-decay cosine", [1 / 2, 1, 1, 3 / 4, 1 / 4]),
    ],
)
def test_the_rate_goes_by_updates_across_a_resume(command, flags, factors, monkeypatch, capsys):
    rates, stops = [], [KeyboardInterrupt]

    def note(optimizer, _):
        if len(rates) == 3 and stops:
            raise stops.pop()
        rates.append(optimizer.original_optimizer.param_groups[0]["lr"])

    watch_updates(monkeypatch, note)
    arguments = command(*flags.split(), "--steps", 5, "--micro-batch-size", 6, "--save-every", 3, "--resume")
    assert main(arguments) == 130
    assert_refused([*arguments, "--warmup-steps", "1"], "--warmup-steps", capsys)
    assert main(arguments) == 0
    assert rates == pytest.approx([0.02 * factor for factor in factors])


def test_the_adapter_gives_the_trained_model(command, output, capsys):
    assert (
        main(command("--model", "chat", "--lora", 2, "--keep-adapter", "--eval-data", "held_out.jsonl")) == 0
    )
    before, after = losses_in(capsys.readouterr().out)
    base = peft.PeftConfig.from_pretrained(output).base_model_name_or_path
    model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), output)
    assert base == "./chat" and after == held_out_loss(model, output) and after != before
    assert not (output / "model.safetensors").exists()


@contextlib.contextmanager
def room_for(size):
    """The system then refuses a longer file as it would on a full disk, with another error number."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    ("owner", "method", "calls"),
    [
        (dpgrad.PrivacyEngine, "save_checkpoint", 1),
        (models.Model, "save", 0),
        (transformers.PreTrainedTokenizerBase, "save_pretrained", 0),
    ],
)
def test_a_full_disk_is_one_line_and_the_run_resumes(
    command, output, owner, method, calls, monkeypatch, capsys
):
    original, made = getattr(owner, method), []

    def cramped(*arguments, **options):
        made.append(1)
        with room_for(4000) if len(made) > calls else contextlib.nullcontext():
            return original(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(owner, method, cramped)
        assert main(command("--save-every", 1)) == 1
    line = capsys.readouterr().err.splitlines()[-1]
    assert (
        line.startswith(f"dpgrad: Cannot write {output}") and "File too large" in line and "--resume" in line
    )
    assert {path.name for path in contents(output)} == {"finetune.json", "checkpoint", "checkpoint.pt"}
    assert main(command("--resume")) == 0
    assert f"Resuming after step {calls or 2}" in capsys.readouterr().out and report_in(output)["steps"] == 2


def test_ranks_need_room_to_meet_in(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with room_for(0), pytest.raises(Problem, match=f"Cannot write {tmp_path}.*TMPDIR"):
        launch.launch(lambda: "job", print, 2)


def test_a_disk_that_is_full_from_the_start(command, tuned, output, monkeypatch, capsys):
    """Importing torch's compiler would fail for want of a temporary folder."""
    monkeypatch.setattr(tempfile, "tempdir", None)
    for arguments in (command(), generate(tuned, output, "--prompt", "Where?")):
        with room_for(0):
            assert_refused(arguments, "set TMPDIR", capsys)


def test_only_a_failed_write_is_blamed_on_the_disk():
    with pytest.raises(Problem, match="Cannot write here: On another"), writing(Path("here"), "Make room."):
        raise ValueError("On another rank: unexpected pos 64 vs 0")
    with pytest.raises(KeyError), writing(Path("here"), "Make room."):
        raise KeyError("a fault of ours")


def test_weights_that_are_not_finite_are_not_exported(command, output, monkeypatch, capsys):
    def spoil(loaded):
        next(loaded.module.parameters()).data[0, 0] = math.inf

    monkeypatch.setattr(training.Model, "gather", spoil)
    assert main(command("--steps", 1)) == 1
    assert "holds NaN or inf" in capsys.readouterr().err
    assert [path.name for path in output.iterdir()] == ["finetune.json"]


def test_finite_weights_that_give_nan_are_no_success(command, output, tuned, tmp_path, capsys):
    assert main(command("--lr", 1e10)) == 1
    assert "Lower --lr" in capsys.readouterr().err and not (output / "privacy.json").exists()
    folder = shutil.copytree(tuned, tmp_path / "spoilt")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.model.norm.weight.data[0] = math.nan
    model.save_pretrained(folder)
    (folder / "privacy.json").write_text(json.dumps(report_in(folder) | {"weights": None}))
    for temperature in (0, 1):
        arguments = generate(folder, tmp_path / "new", "--prompt", "Where?", "--temperature", temperature)
        assert main(arguments) == 1 and "gives NaN" in capsys.readouterr().err


def test_the_manuals_recipe(inputs, output, tmp_path, monkeypatch, capsys):
    section = (ROOT / "docs" / "finetune.md").read_text(encoding="utf-8").split("## A private chat model")[1]
    data, script = re.findall(r"```\w+\n(.*?)```", section, re.DOTALL)[:2]
    monkeypatch.chdir(tmp_path)
    Path("chats.jsonl").write_text(data * 8)
    Path("questions.txt").write_text("Where is it?\nWhen does it ship?\n")
    script = script.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(inputs / "chat"))
    for line in script.replace("\\\n", "").splitlines():
        _, *arguments = shlex.split(line, comments=True)
        small = "--epochs 1 --warmup-steps 1 --batch-size 4 --nproc 1" if "finetune" in line else "--count 3"
        assert main([*arguments, *small.split()]) == 0
    assert "not covered by the guarantee" in capsys.readouterr().err
    records = [record for record, _ in read(Path("synthetic/synthetic.jsonl"), Columns())]
    assert [record[0].content for record in records] == ["Where is it?", "When does it ship?", "Where is it?"]
    assert Path("synthetic/privacy.json").read_bytes() == Path("tuned/privacy.json").read_bytes()
    assert "not covered" in json.loads(Path("synthetic/generate.json").read_text())["not_covered"]


def test_generated_answers_are_the_models_own(tuned, output):
    prompts = ["Where?", "Where is my parcel? It ships on Monday."]
    flags = [part for prompt in prompts for part in ("--prompt", prompt)]
    assert main(generate(tuned, output, *flags, "--system", "Yes.", "--temperature", 0)) == 0
    model = transformers.AutoModelForCausalLM.from_pretrained(tuned)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned)
    for prompt, record in zip(prompts, read_lines(output / "synthetic.jsonl"), strict=True):
        *asked, answer = record["messages"]
        assert asked == [{"role": "system", "content": "Yes."}, *conversation(prompt)]
        ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_tensors="pt")[
            "input_ids"
        ]
        new = model.generate(ids, min_new_tokens=1, max_new_tokens=6, do_sample=False)[0, ids.shape[1] :]
        assert answer["content"] == tokenizer.decode(new, skip_special_tokens=True).strip()


def test_an_answer_ends_with_its_turn_and_stays_text(tuned, output, monkeypatch):
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(tuned), '=1+1\u2028"}\n\x85{'
    new = torch.tensor([tokenizer(f"{text}<|im_end|>more").input_ids])
    monkeypatch.setattr(
        transformers.LlamaForCausalLM, "generate", lambda _, input_ids, **__: torch.cat([input_ids, new], 1)
    )
    assert main(generate(tuned, output, "--prompt", "Where?")) == 0
    assert read_lines(output / "synthetic.jsonl") == [{"messages": conversation("Where?", text)}]


@pytest.mark.parametrize("kind", [str, Pair])
def test_finetune_reads_what_generate_wrote(command, output, tmp_path, kind):
    columns = ["--prompt-column", "q", "--response-column", "a"] if kind is Pair else []
    assert (
        main(command("--model", "base", "--data", "pairs.jsonl" if columns else "notes.txt", *columns)) == 0
    )
    for name in ("first", "again"):
        prompts = ["--prompts", "pairs.jsonl", "--prompt-column", "q"] if columns else []
        assert main(generate(output, tmp_path / name, "--count", 4, "--seed", 1, *prompts)) == 0
    file = tmp_path / "first" / "synthetic.jsonl"
    assert file.read_bytes() == (tmp_path / "again" / "synthetic.jsonl").read_bytes()
    assert [type(record) for record, _ in read(file, Columns(None, *columns[1::2]))] == [kind] * 4


@pytest.mark.parametrize("columns", [Columns("chat"), Columns(None, "q", "a")])
def test_conversations_are_generated_under_the_files_columns(command, output, tmp_path, columns):
    data = write_lines(tmp_path / "own.jsonl", [{"chat": m, "q": m[:-1], "a": m[-1:]} for m in CHATS])
    flags = "--text-column chat" if columns.text else "--prompt-column q --response-column a"
    assert main(command("--data", data, "--steps", 1, *flags.split())) == 0
    assert main(generate(output, tmp_path / "new", "--prompt", "Where?", "--system", "Yes.")) == 0
    ((record, _),) = read(tmp_path / "new" / "synthetic.jsonl", columns)
    assert [message.role for message in record] == ["system", "user", "assistant"]


def test_what_generate_refuses(tuned, output, tmp_path, capsys):
    copy, asked = shutil.copytree(tuned, tmp_path / "copy"), ("--prompt", "Where?")
    assert_refused(generate(tuned, output), "Give prompts", capsys)
    assert_refused(generate(tuned, output, "--prompt", "Where? " * 99), "Prompt 1 has", capsys)
    assert_refused(generate(tuned, output, *asked, "--top-p", 2), "at most 1", capsys)
    assert_refused(generate(tuned, output, *asked, "--temperature", 1e-45), "--temperature must", capsys)
    assert_refused(generate(tuned, copy, *asked), "already in use", capsys)
    assert {*contents(copy).values()} == {*contents(tuned).values()}
    (copy / "finetune.json").unlink()
    assert_refused(generate(copy, output, *asked), "Give --kind", capsys)
    (copy / "privacy.json").write_text("{}")
    assert_refused(generate(copy, output, *asked), "is not a dpgrad privacy report", capsys)
    (copy / "privacy.json").unlink()
    assert_refused(generate(copy, output, *asked), "has no privacy.json", capsys)
    assert not output.exists()
    with room_for(4000):
        assert main(generate(tuned, output, *asked, "--count", 64, "--batch-size", 64)) == 1
    assert f"Cannot write {output}: File too large" in capsys.readouterr().err and not any(output.iterdir())


def test_instruction_data_needs_no_flag_from_training_to_generating(command, output, tmp_path, capsys):
    rows = [{"instruction": "Where?", "input": "It" * (n % 2), "output": "Yes."} for n in range(4)]
    data = write_lines(tmp_path / "alpaca.jsonl", [*rows, rows[1] | {"system": "Yes."}])
    assert main(command("--data", data, "--steps", 1)) == 0
    assert "5 (pairs)" in capsys.readouterr().out
    flags = "--prompts", data, "--ignore-column", "system", "--system", "Yes.", "--count", 2
    assert main(generate(output, tmp_path / "new", *flags)) == 0
    pairs = [pair for pair, _ in read(tmp_path / "new" / "synthetic.jsonl", Columns())]
    assert [[m.content for m in pair.messages[:2]] for pair in pairs] == [
        ["Yes.", "Where?"],
        ["Yes.", "Where?\n\nIt"],
    ]


def test_tools_are_refused_for_a_model_that_takes_none(command, output, tmp_path, capsys):
    data = write_lines(tmp_path / "tools.jsonl", [with_tools()])
    assert_refused(
        command("--data", data), "Record 1: the model's chat template leaves out its 'tools'", capsys
    )
    assert not output.exists()
