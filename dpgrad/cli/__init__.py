"""The `dpgrad` command."""

import argparse
import sys
from collections.abc import Sequence

from dpgrad import __version__
from dpgrad.cli import budget
from dpgrad.cli.finetune import command
from dpgrad.cli.problems import Problem


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="dpgrad", description="Differentially private training for PyTorch."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    command.add_command(commands)
    budget.add_commands(commands)
    options = parser.parse_args(argv)
    try:
        options.run(options)
    except Problem as problem:
        print(f"dpgrad: {problem}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
