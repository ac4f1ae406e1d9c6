import json
import math
from pathlib import Path

import pytest
import torch

import dpgrad
from dpgrad.accounting.base import supposing
from dpgrad.accounting.budget import Budget
from dpgrad.accounting.report import privacy_report, read_report

STORED = Path(__file__).parent / "fixtures" / "report_v1.json"


def report_of(history, **changes):
    settings = {
        "unit": "patient",
        "sampling": "poisson",
        "dataset_size": 1000,
        "max_grad_norm": 1.0,
        "clipping": "flat",
        "secure_mode": False,
    }
    return privacy_report(supposing(dpgrad.PLDAccountant(), history), 1e-5, **settings | changes)


def test_a_stored_report_of_version_1_is_reproduced():
    stored = read_report(STORED)
    fresh = report_of(stored["history"], budget=Budget(3, 1e-5))
    assert fresh["epsilon"] == pytest.approx(stored["epsilon"], rel=1e-3)
    for key in stored.keys() - {"epsilon", "format_version", "dpgrad_version", "statement", "not_covered"}:
        assert fresh[key] == stored[key], key


def test_a_stored_report_of_version_2_opens_whole():
    path = STORED.with_name("report_v2.json")
    stored = read_report(path)
    assert stored == json.loads(path.read_text())
    assert all(stored[key] for key in ("weights", "runs", "other_data", "audit"))
    assert report_of(stored["history"])["epsilon"] == pytest.approx(stored["epsilon"], rel=1e-3)


@pytest.mark.parametrize(("history", "epsilon"), [([], 0), ([(0, 0.5, 3)], math.inf)])
def test_the_ends_of_the_range_are_strict_json(history, epsilon, tmp_path):
    report = report_of(history, max_grad_norm=torch.tensor([1.0, 2.0]))
    (tmp_path / "privacy.json").write_text(json.dumps(report, allow_nan=False))
    assert read_report(tmp_path / "privacy.json") == report | {"epsilon": epsilon, "max_grad_norm": [1, 2]}


@pytest.mark.parametrize("sampling", ["fixed", "shuffled"])
def test_fixed_batches_claim_no_amplification(sampling):
    report = report_of([(5, 1, 10)], sampling=sampling)
    assert (report["neighbouring_relation"], report["warnings"]) == ("zero_out", [])
    assert "no amplification" in report["statement"]


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"dataset_size": 10**5}, "Delta is not below"),
        ({"budget": Budget(0.1, 1e-6)}, "more than the budget"),
        ({"sampling": "fixed"}, "needs Poisson sampling"),
    ],
)
def test_warnings(changes, warning):
    (only,) = report_of([(1, 0.1, 10)], **changes)["warnings"]
    assert warning in only


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_report_saved_again_on_windows(encoding, tmp_path):
    text = STORED.read_text().replace("\n", "\r\n").replace(" 100\r", " 100.0\r")
    (tmp_path / "again.json").write_bytes(text.encode(encoding))
    assert read_report(tmp_path / "again.json") == read_report(STORED)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "not JSON"),
        (lambda text: text[:200], "damaged"),
        (lambda text: "[" * 10**5, "damaged"),
        (lambda text: "[1]", "not a dpgrad privacy report"),
        (lambda text: '{"epsilon": 1, "format_version": 1}', "not a dpgrad privacy report"),
        (lambda text: text.replace('"format_version": 1', '"format_version": 4'), "Upgrade dpgrad"),
        (lambda text: text.replace('"history"', '"story"'), "missing required field `history`"),
        (lambda text: text.replace('"steps": 150', '"steps": 15'), "history gives 150"),
        (lambda text: text.replace('"delta": 1e-05', '"delta": NaN', 1), r"at `\$.delta`"),
        (lambda text: text.replace("0.032", "32"), "sample_rate"),
        (lambda text: text.replace("{", '{"epsilon": 0.1,', 1), "two values"),
    ],
)
def test_other_files_are_refused(damage, message, tmp_path):
    (tmp_path / "other.json").write_text(damage(STORED.read_text()))
    with pytest.raises(ValueError, match=f"other.json.*{message}"):
        read_report(tmp_path / "other.json")
