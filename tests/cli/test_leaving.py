"""Nothing leaves `dpgrad finetune` without noise or outside its report."""

import json
import shutil

import pytest

from dpgrad.cli import main
from tests.cli import test_finetune
from tests.cli.test_finetune import NOTES, assert_refused, report_in
from tests.support import leaks

inputs, command = test_finetune.inputs, test_finetune.command


def log_in(output):
    return list(map(json.loads, (output / "training_log.jsonl").read_text().splitlines()))


def test_no_entry_of_a_file_or_the_console_shows_a_record(command, output, tmp_path, capfd):
    def run(notes):
        shutil.rmtree(output, ignore_errors=True)
        (tmp_path / "cohort.txt").write_text("\n".join(notes))
        assert main(command("--data", tmp_path / "cohort.txt", "--batch-size", 8, "--steps", 2)) == 0
        return leaks.entries_in(output) | leaks.entries_of(capfd.readouterr().out.split(), "console")

    changed = [*NOTES[:7], " ".join(NOTES[8:])]
    noised = leaks.assert_none_shows_the_record(run(NOTES[:8]), run(NOTES[:8]), run(changed))
    assert ("training_log.jsonl", 1, "loss") in noised
    assert log_in(output)[-1]["epsilon"] == report_in(output)["epsilon"]


def test_the_folder_names_neither_the_data_nor_a_path(command, inputs, output, tmp_path):
    assert main(command("--lora", 2, "--keep-adapter", "--steps", 1)) == 0
    for path in output.iterdir():
        assert b"notes" not in path.read_bytes() and str(inputs).encode() not in path.read_bytes(), path
    assert "## Privacy" in (output / "README.md").read_text()
    assert len({path.stat().st_mode for path in output.iterdir()}) == 1
    flags = ["--count", "1", "--max-new-tokens", "2", "--prompt", NOTES[0]]
    assert main(["generate", "--model", str(output), "--output", str(tmp_path / "made"), *flags]) == 0


def test_held_out_records_that_are_trained_on_need_noise(command, output, tmp_path, capfd):
    (held_out := tmp_path / "held.txt").write_text("\n".join(NOTES[:3]))
    assert_refused(command("--eval-data", held_out), "--private-eval", capfd)
    assert_refused(command("--private-eval"), "--eval-data", capfd)
    assert main(command("--eval-data", held_out, "--private-eval", "--eval-every", 4)) == 0
    report = report_in(output)
    assert [entry["step"] for entry in log_in(output) if "eval_loss" in entry] == [0, 4, 6]
    assert (report["steps"], report["evaluations"]) == (6, 3) and report["epsilon"] == pytest.approx(
        7.98, abs=0.02
    )
    assert capfd.readouterr().out.count(" ± ") == 3
