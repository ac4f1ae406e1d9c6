import json
import re
from pathlib import Path

import pytest

from dpgrad.cli import main

REPORT = Path(__file__).parents[1] / "accounting" / "fixtures" / "report_v1.json"
RUN = "--batch-size 4096 --dataset-size 50000 --steps 875 --delta 1e-5"


@pytest.fixture
def dpgrad(capsys):
    def run(line, *paths, status=0):
        assert main([*line.split(), *map(str, paths)]) == status
        out, err = capsys.readouterr()
        return err if status else json.loads(out) if "--json" in line else out + err

    return run


def test_epsilon(dpgrad):
    assert "at most 0.9029 at delta 1e-05" in dpgrad(f"epsilon --noise-multiplier 10 {RUN}")
    result = dpgrad(f"epsilon --noise-multiplier 10 {RUN} --accountant rdp --json")
    assert result["epsilon"] == pytest.approx(0.988, abs=1e-3)
    assert all(0 < p["false_positive_rate"] < p["true_positive_rate"] < 1 for p in result["best_attack"])


def test_no_noise(dpgrad):
    assert "no privacy guarantee" in dpgrad(f"epsilon --noise-multiplier 0 {RUN}")
    assert dpgrad(f"epsilon --noise-multiplier 0 {RUN} --json")["epsilon"] == "inf"


def test_epochs_fixed_batches_and_delta(dpgrad):
    line = "epsilon --noise-multiplier 9 --batch-size 6400 --dataset-size 100000 --epochs 2"
    result = dpgrad(f"{line} --sampling fixed --json")
    assert (result["history"], result["delta"]) == ([[9, 1, 32]], 1e-6)
    assert "warning: --delta" in dpgrad(f"{line} --delta 1e-5")


def test_the_printed_noise_keeps_to_the_budget(dpgrad):
    sigma = re.search(r"multiplier of (\S+)", dpgrad(f"calibrate --epsilon 3 {RUN}"))[1]
    assert 2.985 <= dpgrad(f"epsilon --noise-multiplier {sigma} {RUN} --json")["epsilon"] <= 3


def test_calibrating_after_a_report(dpgrad):
    result = dpgrad(f"calibrate --epsilon 3 {RUN} --json --after", REPORT)
    assert result["steps"] == 875 + 150
    assert 2.985 <= result["epsilon"] <= 3
    assert "spent already" in dpgrad(f"calibrate --epsilon 0.5 {RUN} --after", REPORT, status=1)


def test_a_report_is_recomputed(dpgrad, tmp_path):
    stored = json.loads(REPORT.read_text())
    result = dpgrad("epsilon --json", REPORT)
    assert result["confirmed"]
    assert result["epsilon"] == pytest.approx(stored["epsilon"], rel=1e-3)
    other = dpgrad("epsilon --json --delta 1e-8 --accountant rdp", REPORT)
    assert other["confirmed"]
    assert other["epsilon"] > 1.2 * stored["epsilon"]
    (tmp_path / "privacy.json").write_text(json.dumps(stored | {"epsilon": 1.0}))
    assert "states epsilon 1 " in dpgrad("epsilon", tmp_path, status=1)
    assert "Leave out --steps" in dpgrad("epsilon --steps 4", REPORT, status=1)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("epsilon", "--noise-multiplier"),
        ("epsilon missing.json", "Cannot read missing.json"),
        (f"epsilon --noise-multiplier nan {RUN}", "--noise-multiplier must"),
        (f"calibrate --epsilon -1 {RUN}", "--epsilon must"),
        ("calibrate --epsilon 1 --steps 3 --batch-size 4", "--dataset-size"),
        ("calibrate --epsilon 1 --steps 3 --batch-size 4 --dataset-size 3", "is above"),
        ("calibrate --epsilon 1 --steps 3 --sample-rate 2", "--sample-rate must"),
        ("calibrate --epsilon 1 --sample-rate 0.1", "--steps or --epochs"),
        ("calibrate --epsilon 1 --sample-rate 0.1 --steps 0", "--steps must"),
        ("calibrate --epsilon 1 --sample-rate 0.1 --epochs 1 --delta 0", "--delta must"),
    ],
)
def test_bad_input_is_one_line(dpgrad, line, message):
    (only,) = dpgrad(line, status=1).splitlines()
    assert message in only


def test_a_groups_epsilon(dpgrad):
    line = "epsilon --noise-multiplier 2 --sample-rate 0.01 --steps 1000 --delta 1e-5 --group-size"
    text = dpgrad(f"{line} 4")
    assert "at most 2.894 at" in text and "a group of 4" in text and "attack" not in text
    assert "--group-size must be" in dpgrad(f"{line} 0", status=1)
    single, pair = (dpgrad(f"epsilon --json --group-size {size}", REPORT) for size in (1, 2))
    assert pair["epsilon"] > 2 * single["epsilon"] and pair["confirmed"]


def test_a_window_is_offered_calibrated_and_accounted(dpgrad):
    run = "--batch-size 100 --dataset-size 51200 --steps 2048 --delta 1e-6"
    assert "With --noise-window 4, the noise in the summed steps is 40%" in dpgrad(
        f"calibrate --epsilon 8 {run}"
    )
    assert dpgrad(f"calibrate --epsilon 1 {RUN} --json")["windowed"] is None
    found = dpgrad(f"calibrate --epsilon 8 {run} --noise-window 16 --json")
    assert (found["sampling"], found["noise_bins"], found["history"][0][1:]) == ("random_bins", 512, [1, 4])
    again = dpgrad(f"epsilon --noise-multiplier {found['noise_multiplier']} {run} --noise-window 16")
    assert "at most 7.984" in again and "with random bins" in again and "512 updates" in again
    for flags in ("--noise-window 0", "--noise-window 999", "--noise-window 2 --noise-bands 2"):
        assert "--noise-window" in dpgrad(f"calibrate --epsilon 8 {run} {flags}", status=1)


def test_a_search_is_calibrated_and_accounted(dpgrad):
    alone, found = (dpgrad(f"calibrate --epsilon 3 {RUN} {more} --json") for more in ("", "--trials 5"))
    assert found["noise_multiplier"] > 1.4 * alone["noise_multiplier"] and found["steps"] == 875
    again = dpgrad(f"epsilon --noise-multiplier {found['noise_multiplier']} {RUN} --trials 5")
    assert "at most 3 " in again and "about 5 trials" in again and "RDP" in again
    assert "3 or more" in dpgrad(f"calibrate --epsilon 3 {RUN} --trials 1", status=1)
