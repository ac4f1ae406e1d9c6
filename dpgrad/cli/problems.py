"""What the user can put right, and the checks that the subcommands share."""

import argparse
import importlib.util
import math


class Problem(Exception):
    """Something that the user can put right. It is shown as one line, without a traceback."""


def first_line(error: BaseException) -> str:
    return (str(error).strip() or repr(error)).splitlines()[0]


def require_packages(command: str, *packages: str) -> None:
    for package in packages:
        if importlib.util.find_spec(package) is None:
            raise Problem(f"{command} needs {package}. Install dpgrad with its extra `hf`.")


def bands(text: str) -> int | str:
    """For argparse, which names this function if it fails."""
    if text != "auto" and int(text) < 1:
        raise ValueError(text)
    return text if text == "auto" else int(text)


def require_above(options: argparse.Namespace, names: str, low: float = 0, *, or_equal: bool = False) -> None:
    """Each of these flags that was given must be finite, and above `low`."""
    for name in names.split():
        value = getattr(options, name)
        if value is not None and not (low < value < math.inf or (or_equal and value == low)):
            limit = f"from {low} up" if or_equal else f"above {low}"
            raise Problem(f"--{name.replace('_', '-')} must be a finite number {limit}, but is {value}.")
