"""The flags of `dpgrad plan`, `dpgrad epsilon` and `dpgrad calibrate`."""

import argparse
from pathlib import Path
from typing import Any

from dpgrad.cli.problems import bands

ACCOUNTANTS = ("pld", "prv", "rdp")


def add_commands(commands: Any) -> None:
    _add_plan(commands)
    parser = _command(commands, "epsilon", "say what a run spends, or check a privacy.json and its weights")
    parser.add_argument("report", nargs="?", type=Path, help="a privacy.json, or the folder that holds it")
    parser.add_argument(
        "--noise-multiplier", type=float, metavar="SIGMA", help="noise over the clipping bound"
    )
    parser.add_argument(
        "--group-size", type=int, default=1, metavar="K", help="for someone with K records (or users)"
    )
    _add_run_flags(parser)
    parser = _command(commands, "calibrate", "find the least noise that keeps to a budget")
    parser.add_argument("--epsilon", type=float, required=True, help="the budget")
    parser.add_argument("--after", type=Path, metavar="REPORT", help="count what this privacy.json spent too")
    parser.add_argument("--noise-bands", type=bands, default=1, metavar="N|auto", help="for banded noise")
    parser.add_argument("--parameters", type=float, metavar="N", help="trained ones, to offer bands that fit")
    parser.add_argument(
        "--memory", type=float, default=16, metavar="GB", help="beside any frozen weights (default: 16)"
    )
    _add_run_flags(parser)


def _add_plan(commands: Any) -> None:
    parser = _command(commands, "plan", "recommend a run's settings, from public facts alone")
    parser.set_defaults(run="dpgrad.cli.budget.planning:run")
    add = parser.add_argument
    add("--dataset-size", type=int, required=True, metavar="N", help="the number of records, or users")
    add("--epsilon", type=float, required=True, help="the budget")
    add(
        "--trained",
        choices=["head", "lora", "all", "scratch"],
        default="all",
        help="which weights (default: all)",
    )
    add("--delta", type=float, help="default: 1e-5, or a tenth of 1/records if that is smaller")
    add("--epochs", type=float, help="the compute at hand (default: 3, or 30 for head and scratch)")
    add("--parameters", type=float, metavar="N", help="the number that are trained")
    add("--weight-size", type=float, metavar="RMS", help="of the model's weight matrices (default: 0.05)")
    add(
        "--memory",
        type=float,
        metavar="GB",
        help="beside any frozen weights. Without it, no bands are planned",
    )
    add("--independent", action="store_true", help="plan no correlated noise, as for a run that will resume")
    add("--json", action="store_true", help="print one JSON object")


def _command(commands: Any, name: str, summary: str) -> argparse.ArgumentParser:
    description = f"{summary[0].upper()}{summary[1:]}."
    parser = commands.add_parser(name, help=summary, description=description, allow_abbrev=False)
    parser.set_defaults(run=f"dpgrad.cli.budget.command:{name}")
    return parser


def _add_run_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    size, length = parser.add_mutually_exclusive_group(), parser.add_mutually_exclusive_group()
    size.add_argument("--sample-rate", type=float, metavar="RATE", help="a record's chance to be in a step")
    size.add_argument("--batch-size", type=int, metavar="N", help="expected records per step, over all ranks")
    add("--dataset-size", type=int, metavar="N", help="the number of records")
    length.add_argument("--steps", type=int, help="the number of updates")
    length.add_argument("--epochs", type=float, help="passes over the data, each of ceil(1 / rate) steps")
    add("--delta", type=float, help="default: 1e-5, or a tenth of 1/records if that is smaller")
    add("--sampling", choices=["poisson", "fixed"], help="fixed batches count at rate 1 (default: poisson)")
    add("--noise-window", type=int, metavar="P", help="each step takes back noise of the last P")
    add("--trials", type=float, metavar="N", help="the run is the best of a search with about so many")
    add("--accountant", choices=ACCOUNTANTS, help="default: pld")
    add("--json", action="store_true", help="print one JSON object")
