"""The main job, on a tiny Llama: its refusals, its ranks, and kills at any moment."""

import contextlib
import json
import multiprocessing
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import dp_accounting
import peft
import pytest
import tokenizers
import torch
import transformers

import dpgrad
from dpgrad.advice import facts_of
from dpgrad.cli import main
from dpgrad.cli.finetune import models, starting, training
from dpgrad.cli.finetune.job import Job
from dpgrad.cli.finetune.sample import synthetic_notes
from dpgrad.cli.finetune.tuning import microbatch_for
from tests.support.models import DECODER
from tests.support.ranks import ROOT
from tests.support.runs import spending

NOTES = synthetic_notes(48, seed=0)
HELD_OUT = [" ".join(note.split()[1:]) for note in NOTES]
STEPS = 6
forks = pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="forks, reads /proc")


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    words = ["<pad>", "<s>", "</s>", *sorted({word for note in NOTES for word in note.split()})]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")
    tokenizer.save_pretrained(folder / "llama")
    torch.manual_seed(0)
    sizes = {**DECODER, "vocab_size": len(words), "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "llama")
    (folder / "notes.txt").write_text("\n".join(NOTES))
    (folder / "held_out.txt").write_text("\n".join(HELD_OUT))
    (folder / "notes.csv").write_text("id,note\n1,hello\n")
    (folder / "empty.txt").touch()
    return folder


@pytest.fixture
def command(inputs, output):
    def arguments(*more, ranks=1):
        usual = ["--model", inputs / "llama", "--data", inputs / "notes.txt", "--output", output]
        usual += ["--steps", STEPS, "--batch-size", 24, "--micro-batch-size", 8, "--lr", 0.02]
        return ["finetune", *map(str, [*usual, *more, *(["--nproc", ranks] if ranks else [])])]

    return arguments


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def report_in(output):
    return json.loads((output / "privacy.json").read_text())


def assert_finished(output, inputs, steps=STEPS):
    """Returns how far each weight moved."""
    assert {path.name for path in output.iterdir()} == {
        *(path.name for path in (inputs / "llama").iterdir()),
        "privacy.json",
        "finetune.json",
        "training_log.jsonl",
        "README.md",
    }
    report = report_in(output)
    assert report["steps"] == steps and report["sample_rate"] == 0.5 and 7.96 <= report["epsilon"] <= 8
    assert transformers.AutoTokenizer.from_pretrained(output)(NOTES[0]).input_ids
    before, after = (transformers.AutoModelForCausalLM.from_pretrained(f) for f in (inputs / "llama", output))
    moved = {
        name: (p - before.get_parameter(name)).abs().max().item() for name, p in after.named_parameters()
    }
    assert 0 < max(moved.values()) < 2
    return moved


def losses_in(text):
    return [float(line.split()[-1]) for line in text.splitlines() if line.startswith("Loss on")]


def assert_refused(arguments, message, capsys):
    capsys.readouterr()
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def loss_of(folder, tolerance=2e-4):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    rows = transformers.AutoTokenizer.from_pretrained(folder)([f"{note} </s>" for note in HELD_OUT]).input_ids
    with torch.no_grad():
        losses = [model(ids, labels=ids).loss.item() for ids in (torch.tensor([row]) for row in rows)]
    return pytest.approx(sum(losses) / len(losses), abs=tolerance)


def test_evaluating_between_steps(command, inputs, output, capfd):
    assert_refused(command("--eval-every", 2), "--eval-data", capfd)
    assert_refused(command("--eval-every", 0), "--eval-every must be", capfd)
    assert main(command("--eval-data", inputs / "held_out.txt", "--eval-every", 2)) == 0
    printed = capfd.readouterr().out
    losses = losses_in(printed)
    assert len(set(losses)) == 4 and "after step 2:" in printed and "after step 4:" in printed
    assert losses[-1] == loss_of(output) and all(assert_finished(output, inputs).values())


def test_one_rank(command, inputs, output, capsys):
    assert main(command("--eval-data", inputs / "held_out.txt")) == 0
    printed = capsys.readouterr()
    before, after = losses_in(printed.out)
    assert after < before and "epsilon=8.00" in printed.err
    assert (before, after) == (loss_of(inputs / "llama"), loss_of(output))
    assert all(assert_finished(output, inputs).values())
    report = report_in(output)
    step = dp_accounting.GaussianDpEvent(report["noise_multiplier"])
    step = dp_accounting.PoissonSampledDpEvent(report["sample_rate"], step)
    peer = dp_accounting.pld.PLDAccountant(value_discretization_interval=1e-3).compose(step, report["steps"])
    assert report["epsilon"] == pytest.approx(peer.get_epsilon(report["delta"]), rel=2e-3)
    files = contents(output)
    assert_refused(command(), "already in use", capsys)
    assert main(command("--resume")) == 0 and contents(output) == files


@pytest.mark.parametrize(
    "flags", ["--lora 2", "--precision bf16", "--checkpoint-activations", "--compile --max-length 16"]
)
def test_options(command, inputs, output, flags):
    assert main(command(*flags.split())) == 0
    for name, distance in assert_finished(output, inputs).items():
        assert (distance > 0) == ("lora" not in flags or "_proj" in name)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data missing.txt", "missing.txt"),
        ("--eval-data missing.txt", "missing.txt"),
        ("--data notes.csv --text-column wrong", "note"),
        ("--data empty.txt", "no records"),
        ("--epsilon 0", "--epsilon must be"),
        ("--epsilon nan", "--epsilon must be"),
        ("--epsilon 1e-300 --delta 1e-15", "cannot be met"),
        ("--delta 1", "--delta must be"),
        ("--save-every 0", "--save-every must be"),
        ("--batch-size 49", "48 records"),
        ("--output llama", "already in use"),
        ("--output llama --resume", "already in use"),
        ("--output notes.txt", "already in use"),
        ("--output notes.txt/below", "Cannot write"),
    ],
)
def test_one_line_before_the_model_loads(command, inputs, output, flags, message, capsys, monkeypatch):
    monkeypatch.chdir(inputs)
    monkeypatch.setattr(training, "Model", lambda *_: pytest.fail("The model was loaded."))
    files = contents(inputs)
    assert_refused(command(*flags.split()), message, capsys)
    assert not output.exists() and contents(inputs) == files


def settings_in(output):
    return json.loads((output / "finetune.json").read_text())["settings"]


@pytest.fixture
def bare(inputs, output):
    def arguments(*more, data=inputs / "notes.txt"):
        usual = ["--model", inputs / "llama", "--data", data, "--output", output, "--nproc", 1]
        return ["finetune", *map(str, [*usual, *more])]

    return arguments


def test_the_defaults_are_the_planners(bare, inputs, output, capsys, monkeypatch):
    rates, step = [], torch.optim.AdamW.step
    monkeypatch.setattr(
        torch.optim.AdamW, "step", lambda self: rates.append(self.param_groups[0]["lr"]) or step(self)
    )
    assert main(bare()) == 0
    facts = facts_of(transformers.AutoModelForCausalLM.from_pretrained(inputs / "llama"))
    plan, report = dpgrad.plan(48, 8, **facts), report_in(output)
    assert (report["steps"], report["sample_rate"]) == (plan.steps, plan.batch_size / 48)
    assert f"learning rate is {plan.lr:g}" in capsys.readouterr().out
    assert plan.warmup_steps == 1 and rates == pytest.approx(
        [plan.lr, *(plan.lr * n / 9 for n in range(9, 0, -1))]
    )


@pytest.mark.parametrize(
    ("flags", "said", "window"),
    [
        ("--epochs 1", "(1.0", True),
        ("--epochs 1 --save-every 5", "(1.0", False),
        ("--epochs 1 --noise-window 1", "(1.0", False),
        ("--epochs 1 --search-lr 0.1 0.2 --eval-data held_out.txt", "searched", False),
        ("--noise-bands 32", "each of 93 ", False),
        ("--epochs 3 --warmup-steps 100 --noise-window 1", "each of 45 ", False),
        ("--batch-size 100", "90, each of 100 ", False),
        (
            "--steps 7 --lr 0.5 --warmup-steps 3 --lr-decay none",
            "0.5, with a warm-up of 3 and no decay",
            False,
        ),
    ],
)
def test_flags_that_are_given_win(bare, inputs, tmp_path, flags, said, window, capsys, monkeypatch):
    monkeypatch.chdir(inputs)
    (tmp_path / "many.txt").write_text("\n".join(synthetic_notes(3000, seed=5)))
    assert main(bare("--dry-run", *flags.split(), data=tmp_path / "many.txt")) == 0
    printed = capsys.readouterr().out
    assert said in printed and ("Noise window" in printed) == window


@pytest.mark.parametrize(
    ("flags", "device", "expected"),
    [
        ("", "cuda", 128),
        ("--max-length 2048", "cuda", 16),
        ("--micro-batch-size 4", "cuda", 4),
        ("--compile", "cuda", 16),
        ("", "cpu", 16),
    ],
)
def test_a_gpu_gets_larger_microbatches(bare, flags, device, expected):
    with mock.patch.object(starting, "start") as start:
        assert main(bare(*flags.split())) == 0
    plan = start.call_args.args[0]
    assert microbatch_for(Job(plan, [], [], plan.options.max_length), torch.device(device)) == expected


OLD_DEFAULTS = "--batch-size 48 --epochs 1 --lr 5e-4 --warmup-steps 0 --lr-decay none"


@pytest.mark.parametrize("flags", [OLD_DEFAULTS, ""], ids=["old", "planned"])
def test_a_resume_takes_what_is_left_out_from_its_run(bare, output, flags, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(models.Model, "gather", mock.Mock(side_effect=KeyboardInterrupt))
        assert main(bare("--save-every", 1, *flags.split())) == 130
    begun = settings_in(output)
    assert main(bare("--resume", "--lr", 0.123)) == 1
    assert main(bare("--save-every", 1, "--resume")) == 0
    assert main(bare("--resume", "--lr", json.loads((output / "finetune.json").read_text())["lr"])) == 0
    assert settings_in(output) == begun and report_in(output)["steps"] == (1 if flags else 10)


def test_a_model_that_does_not_load_leaves_no_output(command, inputs, output, capsys):
    assert_refused(command("--model", inputs), "Cannot load", capsys)
    assert not output.exists()


def test_a_resume_must_be_the_same_run(command, inputs, output, tmp_path, capsys, monkeypatch):
    def interrupt(*_):
        assert_refused(command("--resume"), "still going", capsys)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(models.Model, "gather", interrupt)
        assert main(command("--save-every", 4)) == 130
    (tmp_path / "notes.txt").write_text("\n".join(["Patient,", *NOTES[1:]]))
    (tmp_path / "fewer.txt").write_text("\n".join(NOTES[1:]))
    files = contents(output)
    (digest,) = (tmp_path / "state" / "dpgrad").iterdir()
    assert not any(digest.read_bytes() in data for data in files.values() if data)
    assert_refused(command(), "--resume", capsys)
    assert_refused(command("--resume", "--data", tmp_path / "notes.txt"), "other records", capsys)
    assert_refused(command("--resume", "--data", tmp_path / "fewer.txt"), "record count 48", capsys)
    for flag in ("--epsilon", "--steps", "--batch-size", "--max-grad-norm", "--lora"):
        assert_refused(command("--resume", flag, 9), flag, capsys)
    assert contents(output) == files

    checkpoint = output / "checkpoint" / "checkpoint.pt"
    checkpoint.write_bytes(files[checkpoint][:1000])
    assert_refused(command("--resume"), "truncated", capsys)
    checkpoint.write_bytes(files[checkpoint])
    assert main(command("--resume", "--data", shutil.copy(inputs / "notes.txt", tmp_path / "moved.txt"))) == 0
    assert_finished(output, inputs)
    assert not digest.exists()


def forked(function, *arguments):
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments, daemon=True)
    process.start()
    return process


def of_rank(rank, port):
    """What torchrun tells one of two ranks."""
    meeting_point = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    return {"RANK": str(rank), "WORLD_SIZE": "2", **meeting_point}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def run_until_killed(arguments, output, changes, seconds, environment):
    """Dies as it is about to make one more change to the output than allowed, or after so long."""
    left = [changes]
    os.environ.update(environment)

    def watch(event, details):
        writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if (writes or event in ("os.rename", "os.mkdir", "os.rmdir")) and str(output) in str(details[0]):
            left[0] -= 1
            if left[0] < 0:
                die()

    sys.addaudithook(watch)
    timer = threading.Timer(seconds, die)
    timer.daemon = True  # A rank whose peer is gone ends with an error, and must not wait for it.
    timer.start()
    os._exit(main(arguments))


@forks
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(("moments", "ranks"), [("file changes", 1), ("times", 1), ("file changes", 2)])
def test_killed_and_resumed_it_spends_as_an_unbroken_run(command, inputs, output, tmp_path, moments, ranks):
    start = time.monotonic()
    assert main(command("--output", tmp_path / "unbroken")) == 0
    duration, chance, kills = time.monotonic() - start, random.Random(0), 0
    for attempt in range(100):
        if moments == "times":
            limits = 1000, chance.uniform(0, duration * (0.5 + attempt / 4))
        else:
            limits = 1 + attempt if ranks == 1 else chance.randint(8, 16 + attempt), 600
        arguments = command("--save-every", 2, "--resume")
        port = free_port()
        processes = [
            forked(run_until_killed, arguments, output, *limits, of_rank(rank, port) if ranks > 1 else {})
            for rank in range(ranks)
        ]
        for process in processes:
            process.join(120)
        for weights in output.rglob("*.safetensors"):
            assert (weights.parent / "privacy.json").exists() or (output / "privacy.json").exists()
        codes = {process.exitcode for process in processes}
        if codes == {0}:
            break
        assert -signal.SIGKILL in codes and None not in codes
        kills += 1
    assert kills and codes == {0}
    assert spending(report_in(output)) == spending(report_in(tmp_path / "unbroken"))
    assert_finished(output, inputs)


def test_an_export_cut_at_any_file_is_completed(command, inputs, output, monkeypatch):
    rename, moved = Path.rename, []

    def once(path, target):
        if moved:
            raise KeyboardInterrupt
        moved.append(rename(path, target))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", once)
        while main(command("--resume")) == 130:
            assert not (output / "config.json").exists()
            assert (output / "privacy.json").exists() or not (output / "model.safetensors").exists()
            moved.clear()
            patch.setattr(training, "Model", lambda *_: pytest.fail("It trained again."))
    assert_finished(output, inputs)


@contextlib.contextmanager
def started(arguments, log, **environment):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "TMPDIR": str(log.parent), **environment}
    with log.open("w") as file:
        process = subprocess.Popen(
            [sys.executable, "-m", *arguments], cwd=ROOT, env=environment, stdout=file, stderr=file
        )
    try:
        yield process
    finally:
        process.terminate()
        process.wait(60)


def wait_for(condition, log):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.01)


def state_and_parent(pid):
    try:
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
    except OSError:
        return "Z", 0
    return state, int(parent)


def ranks_of(launcher):
    pids = [int(path.name) for path in Path("/proc").glob("[0-9]*")]
    children = [pid for pid in pids if state_and_parent(pid)[1] == launcher.pid]
    return [pid for pid in children if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()]


@forks
@pytest.mark.parametrize("victim", ["rank", "launcher"])
def test_two_ranks_end_together_and_are_resumed(
    command, inputs, output, tmp_path, victim, capsys, monkeypatch
):
    log, flags = tmp_path / "log", ["--steps", 20, "--save-every", 1]
    if victim == "launcher":
        flags += ["--lora", 2, "--keep-adapter", "--precision", "bf16", "--checkpoint-activations"]
        flags += ["--eval-data", inputs / "held_out.txt", "--eval-every", 19]
        flags += ["--epsilon", 500]  # These ranks' keys are the system's. The loss falls by 0.045 under any.
    with started(["dpgrad", *command(*flags, ranks=2)], log) as launcher:
        checkpoint = output / "checkpoint" / "checkpoint.pt"
        wait_for(lambda: checkpoint.exists() or launcher.poll() is not None, log)
        ranks = ranks_of(launcher)
        assert len(ranks) == 2, log.read_text()
        os.kill(ranks[1] if victim == "rank" else launcher.pid, signal.SIGKILL)
        assert launcher.wait(120) != 0
        wait_for(lambda: all(state_and_parent(pid)[0] == "Z" for pid in ranks), log)
    assert not (output / "privacy.json").exists()
    assert victim == "launcher" or "was ended by SIGKILL" in log.read_text().splitlines()[-1]
    flags += ["--resume", "--save-every", 20]
    if victim == "rank":
        assert main(command(*flags)) == 0
        printed = capsys.readouterr().out
    else:
        with started(["dpgrad", *command(*flags, ranks=2)], log) as launcher:
            assert launcher.wait(300) == 0, log.read_text()
        printed = log.read_text()
        assert printed.count("evaluation records after step 19:") == 1
    assert "Resuming after step" in printed
    if victim == "rank":
        assert_finished(output, inputs, steps=20)
    else:
        base = transformers.AutoModelForCausalLM.from_pretrained(inputs / "llama")
        moved = [
            p.any()
            for name, p in peft.PeftModel.from_pretrained(base, output).named_parameters()
            if "lora_B" in name
        ]
        assert len(moved) == 7 and all(moved) and report_in(output)["steps"] == 20
        monkeypatch.chdir(inputs)  # The adapter names its base by a relative path.
        assert (
            loss_of(output, 5e-3) == losses_in(printed)[-1]
            and loss_of(inputs / "llama", 5e-3) != losses_in(printed)[-1]
        )


def free_port():
    """One below those that the system hands out, which another test's ranks could get in the meantime."""
    for port in random.SystemRandom().sample(range(20_000, 30_000), 100):
        with socket.socket() as listener, contextlib.suppress(OSError):
            listener.bind(("127.0.0.1", port))
            return port
    pytest.fail("No port is free.")


@forks
def test_torchrun_resumes_what_one_rank_began(command, inputs, output, tmp_path, monkeypatch, capsys):
    flags, save = ["--save-every", 2, "--eval-data", inputs / "held_out.txt"], torch.save

    def save_once(*arguments):
        if (output / "checkpoint" / "checkpoint.pt").exists():
            raise KeyboardInterrupt
        save(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", save_once)
        assert main(command(*flags)) == 130
    torchrun = f"torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()}"
    arguments, log = (
        [*torchrun.split(), "-m", "dpgrad", *command(*flags, "--resume", ranks=None)],
        tmp_path / "log",
    )
    with started(arguments, log, GLOO_SOCKET_IFNAME="lo") as launcher:
        assert launcher.wait(300) == 0, log.read_text()
    assert log.read_text().count("Resuming after step 2 of 6.") == 1
    assert losses_in(log.read_text())[1] == loss_of(output)
    assert all(assert_finished(output, inputs).values())


def as_machine(rank, port, arguments, log):
    os.environ.update(of_rank(rank, port))
    with log.open("w", buffering=1) as file, contextlib.redirect_stderr(file):
        os._exit(main(arguments))


@forks
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", None),
        ("--output elsewhere", None),
        ("--output elsewhere --save-every 2", "every machine sees"),
        ("--data missing.txt", "missing.txt"),
        ("--data other.txt", "differ in their data"),
    ],
)
def test_a_second_machine_that_is_late_or_different(command, inputs, output, flags, message, monkeypatch):
    monkeypatch.chdir(output.parent)
    Path("other.txt").write_text("\n".join(["Patient,", *NOTES[1:]]))
    port, logs = free_port(), [Path("0.log"), Path("1.log")]
    commands = [command(*flags.split()[2:]), command(*flags.split())]
    machines = [forked(as_machine, 0, port, commands[0], logs[0])]
    time.sleep(0.3)
    machines.append(forked(as_machine, 1, port, commands[1], logs[1]))
    for machine, log in zip(machines, logs, strict=True):
        machine.join(120)
        assert machine.exitcode == (1 if message else 0), log.read_text()
        assert (message or "") in log.read_text()
    if not message:
        assert_finished(output, inputs)


@forks
def test_users_are_the_units_and_leave_no_trace(command, inputs, output, tmp_path, capsys):
    data = tmp_path / "owned.jsonl"
    users = ["client-x"] * 37 + [f"client-{row}" for row in range(11)]
    data.write_text("\n".join(json.dumps({"text": t, "who": u}) for t, u in zip(NOTES, users, strict=True)))
    flags = "--data", data, "--user-column", "who"
    assert_refused(command(*flags), "--batch-size 24 is above the 12 users", capsys)
    assert_refused(command(*flags, "--max-records-per-user", 9), "above --micro-batch-size 8", capsys)
    assert_refused(command("--max-records-per-user", 2), "Give --user-column too", capsys)
    assert main(command(*flags, "--batch-size", 6, ranks=2)) == 0
    assert_finished(output, inputs)
    report, settings = report_in(output), json.loads((output / "finetune.json").read_text())["settings"]
    assert (report["unit"], report["dataset_size"], report["max_records_per_user"]) == ("user", 12, 4)
    assert not {37, 48} & set(settings.values())
    assert not any(b"client-" in content for content in contents(output).values())
    assert_refused(command("--data", data, "--batch-size", 6, "--resume"), "has --user-column who", capsys)
