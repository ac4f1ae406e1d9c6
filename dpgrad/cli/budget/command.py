"""What a run spends, and the noise that a budget needs."""

import argparse
import decimal
import json
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from dpgrad.accounting import IAccountant, create_accountant
from dpgrad.accounting.accountants import group_epsilon
from dpgrad.accounting.base import cycles_of, supposing
from dpgrad.accounting.goal import LONGEST_RUN, USUAL_WINDOW, Goal, bands_that_fit
from dpgrad.accounting.history import (
    HistoryEntry,
    default_delta,
    is_search,
    planned_steps,
    require_delta,
    search_entry,
    steps_per_epoch,
)
from dpgrad.accounting.report import BINS, TOKEN_ROW, json_number, mean_trials, read_report
from dpgrad.checkpoint import weights
from dpgrad.cli.budget.flags import ACCOUNTANTS
from dpgrad.cli.folders import GENERATED
from dpgrad.cli.problems import Problem
from dpgrad.errors import require_count, require_number

_RUN_FLAGS = "noise_multiplier sample_rate batch_size dataset_size steps epochs sampling noise_window trials"
_FALSE_POSITIVE_RATES = (0.001, 0.01, 0.1)
_INDEPENDENT = ("poisson", BINS)  # The samplings that hold for adding or removing a unit.
_AGREEMENT = 1e-3  # Versions and machines may differ by this share of epsilon.


def epsilon(options: argparse.Namespace) -> None:
    _run(_epsilon, options)


def calibrate(options: argparse.Namespace) -> None:
    _run(_calibrate, options)


def _run(action: Callable[[argparse.Namespace], None], options: argparse.Namespace) -> None:
    try:
        action(options)
    except (ValueError, OverflowError) as error:
        raise Problem(str(error)) from None


def _epsilon(options: argparse.Namespace) -> None:
    if options.report is not None:
        _recompute(options)
        return
    if options.noise_multiplier is None:
        raise Problem("Give a privacy.json, or describe a run, starting with --noise-multiplier.")
    sigma = require_number("--noise-multiplier", options.noise_multiplier, zero=True)
    rate, steps, delta = _plan(options)
    window = _window(options, Goal(math.inf, delta, rate, steps))
    run = (sigma, 1.0, math.ceil(steps / window["noise_bins"])) if window else (sigma, rate, steps)
    meter = _accountant(options.accountant, [*_search(options), run])
    result = _result(meter, delta, BINS if window else options.sampling) | window
    _show(options, _for_group(result, options.group_size))


def _search(options: argparse.Namespace) -> list[HistoryEntry]:
    return [] if options.trials is None else [search_entry("--trials", options.trials)]


def _window(options: argparse.Namespace, goal: Goal) -> dict[str, int]:
    """The result's keys for it, if there is one."""
    if options.noise_window is None or require_count("--noise-window", options.noise_window) == 1:
        return {}
    if options.sampling == "fixed":
        raise Problem("--noise-window needs its own sampling. Leave out --sampling.")
    goal.require_window("--noise-window", options.noise_window)
    return {"noise_window": options.noise_window, "noise_bins": steps_per_epoch(goal.rate)}


def _calibrate(options: argparse.Namespace) -> None:
    target = require_number("--epsilon", options.epsilon)
    rate, steps, delta = _plan(options)
    before: dict[str, Any] = (
        read_report(options.after) if options.after else {"history": [], "sampling": "poisson"}
    )
    goal = Goal(target, delta, rate, steps, options.accountant or "pld", before["history"] + _search(options))
    if (window := _window(options, goal)) and options.noise_bands != 1:
        raise Problem("--noise-bands and --noise-window are two ways to correlate the noise. Give one.")
    if options.noise_bands != "auto" and options.noise_bands > goal.most_bands:
        raise Problem(
            f"--noise-bands {options.noise_bands} needs groups that are no smaller than a batch, and Poisson "
            f"sampling. This run allows at most {goal.most_bands}."
        )
    memory, most = 1e9 * require_number("--memory", options.memory), math.inf
    if options.parameters is not None:
        most = bands_that_fit(require_number("--parameters", options.parameters), memory)
    bands = goal.bands_for(options.noise_bands, most)
    run = goal.windowed_run() if window else goal.run(bands)
    meter = _accountant(options.accountant, [*goal.history, run])
    sampling = (BINS if window else options.sampling) if before["sampling"] in _INDEPENDENT else "fixed"
    offers = {
        "banded": _banded(
            goal, goal.bands_for("auto", most) if options.noise_bands == 1 else bands, options.parameters
        ),
        "windowed": None if options.sampling == "fixed" else _windowed(goal, window.get("noise_window")),
    }
    kind = f" with {bands} noise bands" * (bands > 1)
    kind += f" with a noise window of {options.noise_window}" * bool(window)
    opening = f"Use a noise multiplier of {_rounded_up(run[0], 6)} for {_steps(steps)}{kind}."
    result = _result(meter, delta, sampling) | {"target_epsilon": target, "noise_bands": bands}
    _show(options, result | window | offers, opening, target)
    if not options.json:
        room = f"beside the model in {options.memory:g} GB. Give --memory if there is more."
        print(f"No bands fit {room}" if most == bands == 1 else _on_bands(offers["banded"]))
        if bands > most:
            print(f"Only {most} would fit {room}")
        if offer := offers["windowed"]:
            print(f"With --noise-window {offer['noise_window']}, {_on_error(offer)}\nThat takes no memory.")


def _banded(goal: Goal, bands: int, parameters: float | None) -> dict[str, Any] | None:
    """What so many bands gain over independent noise, and cost."""
    if bands == 1:
        return None
    return {
        "noise_bands": bands,
        "error": goal.error(bands),
        "independent_error": goal.error(1),
        "bytes": parameters and round(4 * (bands - 1) * parameters),
    }


def _windowed(goal: Goal, given: int | None) -> dict[str, Any] | None:
    """The same for the window that was given, or else for a usual one if it gains."""
    if given is None and (goal.steps > LONGEST_RUN or goal.is_down_to_reserve):
        return None
    size = given or USUAL_WINDOW
    error, independent = goal.window_error(size), goal.error(1)
    offer = {"noise_window": size, "error": error, "independent_error": independent}
    return offer if given or error < independent else None


def _on_error(offer: dict[str, Any]) -> str:
    error, independent = offer["error"], offer["independent_error"]
    return (
        f"the noise in the summed steps is {error / independent:.0%} of independent noise's ({error:.4g} "
        f"against {independent:.4g})."
    )


def _on_bands(offer: dict[str, Any] | None) -> str:
    if offer is None:
        return f"Banded noise shows no gain. It is tried for Poisson runs of up to {LONGEST_RUN:,} steps."
    bands = offer["noise_bands"]
    if offer["bytes"]:
        memory = f"{offer['bytes'] / 1e9:.3g} GB, which FSDP2 shards"
    else:
        memory = (
            f"{4 * (bands - 1):,} bytes for each parameter. Give --parameters to be offered only what fits"
        )
    return f"With --noise-bands {bands}, {_on_error(offer)}\nThat takes {memory}."


def _recompute(options: argparse.Namespace) -> None:
    for name in _RUN_FLAGS.split():
        if getattr(options, name) is not None:
            raise Problem(f"The report already describes its run. Leave out --{name.replace('_', '-')}.")
    report = read_report(options.report)
    stated, own = report["epsilon"], report["accountant"] if report["accountant"] in ACCOUNTANTS else "pld"
    again = _accountant(own, report["history"]).get_epsilon(report["delta"])
    confirmed = again <= stated * (1 + _AGREEMENT)
    delta = report["delta"] if options.delta is None else require_delta("--delta", options.delta)
    meter = _accountant(options.accountant or own, report["history"])
    result = _result(meter, delta, report["sampling"], report["unit"])
    result = _for_group(result | cycles_of(report), options.group_size)
    result["unit_enforced_by"] = report.get("unit_enforced_by", "data_set_items")
    result |= {"stated_epsilon": json_number(stated), "stated_delta": report["delta"], "confirmed": confirmed}
    result["evaluations"] = report.get("evaluations", 0)
    result["loss_checked"] = report.get("loss_checked") is True
    matching, on_weights = _check_weights(options.report, report)
    result |= {"model": report.get("model"), "date": report.get("date"), "weights_match": matching}
    claim = f"epsilon {_rounded_up(stated)} at delta {report['delta']:g}"
    on_history = f"The report's {claim} is {'' if confirmed else 'NOT '}confirmed by its history."
    _show(options, result, f"{on_history}\n{on_weights}")
    if not (result["loss_checked"] or options.json or math.isinf(again)):
        print(
            "The loss was not checked: the caller vouched for it with trust_loss, or an older dpgrad could "
            "not follow it. Epsilon holds only if each record's gradient depended on that record alone."
        )
    if report.get("other_data") and not options.json:
        print("It leaves out earlier private training, which the caller said was on other people's data.")
    if not confirmed:
        raise Problem(
            f"{options.report} states {claim}, but its history gives {_rounded_up(again)}. "
            "Rely on the larger figure."
        )
    if matching is False:
        raise Problem(
            f"{on_weights} Its epsilon says nothing about other weights. Restore those that were saved "
            f"with it. {weights.UNTIE}"
        )


def _check_weights(path: Path, report: dict[str, Any]) -> tuple[bool | None, str]:
    """Whether the report is about the weights beside it, if that can be told, and the same in words."""
    named, folder = report.get("weights"), path if path.is_dir() else path.parent
    if not named:
        return None, "The report names no weights, so nothing shows which model it is about."
    alone = not path.is_dir() or ((folder / GENERATED).is_file() and not weights.files_in(folder))
    if alone and not any((folder / name).exists() for name in named):
        return None, "Its weights are not beside it, and were not checked."
    if reason := weights.difference(folder, named):
        return False, f"The weights in {folder} are NOT those of the report: {reason}."
    match = f"The weights, tuned from {report.get('model')} on {report.get('date')}, match the report's hash."
    return True, match + " They are an adapter, whose base was not checked." * any(
        "adapter" in n for n in named
    )


def _plan(options: argparse.Namespace) -> tuple[float, int, float]:
    """The accounted rate, the steps and the delta that the flags describe."""
    size = options.dataset_size
    if size is not None:
        require_count("--dataset-size", size)
    if options.sample_rate is not None:
        rate = require_number("--sample-rate", options.sample_rate, at_most=1)
    elif options.batch_size is None or size is None:
        raise Problem("Give --sample-rate, or both --batch-size and --dataset-size.")
    elif require_count("--batch-size", options.batch_size) > size:
        raise Problem(f"--batch-size {options.batch_size} is above --dataset-size {size}. Lower it.")
    else:
        rate = options.batch_size / size
    if options.steps is not None:
        require_count("--steps", options.steps)
    elif options.epochs is not None:
        require_number("--epochs", options.epochs)
    else:
        raise Problem("Give --steps or --epochs.")
    steps = planned_steps(steps_per_epoch(rate), options.steps, options.epochs)
    delta = default_delta(size) if options.delta is None else require_delta("--delta", options.delta)
    if size is not None and delta >= 1 / size:
        print(
            f"dpgrad: warning: --delta {delta:g} is not below 1/{size}, so publishing a random record "
            "outright would also meet it. Lower it.",
            file=sys.stderr,
        )
    return 1.0 if options.sampling == "fixed" else rate, steps, delta


def _accountant(name: str | None, history: list[HistoryEntry]) -> IAccountant:
    return supposing(create_accountant(name or "pld"), history)


def _result(meter: IAccountant, delta: float, sampling: str | None, unit: str = "record") -> dict[str, Any]:
    steps, searches = [run for run in meter.history if not is_search(run)], mean_trials(meter.history)
    sigma, rate, _ = steps[-1] if steps else (None, None, 0)
    found = 1 - meter.get_tradeoff_curve(np.array(_FALSE_POSITIVE_RATES))
    return {
        "epsilon": json_number(meter.get_epsilon(delta)),
        "delta": delta,
        "noise_multiplier": sigma,
        "sample_rate": rate,
        "steps": len(meter),
        "unit": unit,
        "sampling": sampling or "poisson",
        "accountant": "rdp" if searches else meter.mechanism(),
        "searches": searches,
        "history": meter.history,
        "best_attack": [
            {"false_positive_rate": false, "true_positive_rate": true}
            for false, true in zip(_FALSE_POSITIVE_RATES, found.tolist(), strict=True)
        ],
    }


def _for_group(result: dict[str, Any], size: int) -> dict[str, Any]:
    """The attack's rates are a single unit's, so a group's result has none."""
    if require_count("--group-size", size) == 1:
        return result
    bands = result.get("noise_bands", 1)
    epsilon = json_number(group_epsilon(result["history"], result["delta"], size, bands))
    return result | {"epsilon": epsilon, "group_size": size, "accountant": "pld", "best_attack": []}


def _show(
    options: argparse.Namespace, result: dict[str, Any], opening: str = "", limit: float = math.inf
) -> None:
    if options.json:
        print(json.dumps(result, indent=2, allow_nan=False))
        return
    if opening:
        print(opening)
    epsilon, run = float(result["epsilon"]), _steps(result["steps"])
    stretches = sum(not is_search(entry) for entry in result["history"])
    if stretches == 1:
        sigma, rate = _rounded_up(result["noise_multiplier"], 6), result["sample_rate"]
        run += f" at noise multiplier {sigma} and sample rate {rate:.6g}"
    elif stretches:
        run += f" in {stretches:,} stretches of different noise or rate"
    if math.isinf(epsilon):
        print(f"Epsilon is infinite after {run}: there is no privacy guarantee.")
        return
    shown = min(float(_rounded_up(epsilon)), limit)
    print(f"Epsilon is at most {shown:.12g} at delta {result['delta']:g}, after {run}.")
    if result.get("evaluations"):
        print(f"Evaluations on private records are {result['evaluations']:,} of those steps.")
    if result.get("noise_bands", 1) > 1:
        print(f"With banded noise, each of those steps stands for up to {result['noise_bands']} updates.")
    if result.get("noise_window", 1) > 1:
        print(
            f"With a noise window of {result['noise_window']}, a step at rate 1 stands for an epoch of up to "
            f"{result['noise_bins']:,} updates."
        )
    for trials in result["searches"]:
        print(f"That covers a search: the choice of the best among about {trials:g} trials.")
    unit, size = result["unit"], result.get("group_size")
    who = f"one {unit}" if size is None else f"a group of {size:,}, each one {unit}"
    if result["sampling"] not in _INDEPENDENT:
        condition = f"blanking {who}. Fixed batches get no credit for sampling"
    else:
        sampling = "random bins" if result["sampling"] == BINS else "Poisson sampling"
        condition = f"adding or removing {who}, with {sampling}"
    print(f"This holds for {condition} ({result['accountant'].upper()} accountant).")
    if unit not in ("record", TOKEN_ROW) and result.get("unit_enforced_by") != "user_ids":
        print(f"That one item of the data set is one {unit} is the caller's own claim.")
    if result["best_attack"]:
        print("The best possible membership attack:")
    for point in result["best_attack"]:
        wrong, found = point["false_positive_rate"], _rounded_up(100 * point["true_positive_rate"], 3)
        print(f"  if it accuses {100 * wrong:g}% of non-members, it finds at most {found}% of members")


def _steps(count: int) -> str:
    return f"{count:,} step{'' if count == 1 else 's'}"


def _rounded_up(value: float, digits: int = 4) -> str:
    """Rounding to the nearest would understate an epsilon, or the noise that is needed, half of the time."""
    rounded = decimal.Context(digits, decimal.ROUND_CEILING).create_decimal(repr(value))
    return f"{float(rounded):.12g}"
