"""The flags of `dpgrad generate`."""

from pathlib import Path
from typing import Any

from dpgrad.cli.formats.flags import add_reading_flags

KINDS = ("texts", "pairs", "conversations")


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "generate",
        help="write synthetic records with a privately tuned model",
        description="Write synthetic records with a privately tuned model. That spends no further privacy. "
        "Prompts are copied into the records, and the guarantee does not cover them.",
        allow_abbrev=False,
    )
    parser.set_defaults(run="dpgrad.cli.generate.command:run")
    add = parser.add_argument
    add("--model", type=Path, required=True, metavar="DIR", help="the --output of dpgrad finetune")
    add("--output", type=Path, required=True, metavar="DIR", help="a new folder for records and report")
    add("--count", type=int, metavar="N", help="records to write (default: one for each prompt, or 100)")
    add("--kind", choices=KINDS, help="what to write (default: the kind that the model was tuned on)")
    prompts = parser.add_mutually_exclusive_group()
    prompts.add_argument(
        "--prompts", type=Path, metavar="FILE", help="public prompts, which are used in turn"
    )
    prompts.add_argument("--prompt", action="append", metavar="TEXT", help="one such prompt; may be repeated")
    add("--prompt-column", metavar="NAME", help="the column or key of --prompts")
    add_reading_flags(parser, "--prompts")
    add("--system", metavar="TEXT", help="a system message to open each pair or conversation")
    add("--max-new-tokens", type=int, default=128, metavar="N", help="for each record (default: 128)")
    add("--temperature", type=float, default=1.0, help="0 takes the likeliest token (default: 1)")
    add("--top-p", type=float, default=0.95, help="sample from this much of the probability (default: 0.95)")
    add("--batch-size", type=int, default=16, help="records that are written at once (default: 16)")
    add("--seed", type=int, help="repeats the sampling. It has no bearing on privacy")
