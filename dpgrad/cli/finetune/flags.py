"""The flags of `dpgrad finetune`."""

from pathlib import Path
from typing import Any

from dpgrad.cli.finetune.schedule import DECAYS
from dpgrad.cli.formats.flags import add_reading_flags
from dpgrad.cli.problems import bands


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "finetune",
        help="fine-tune a causal language model privately",
        description="Fine-tune a causal language model privately, to protect each record or each user. The "
        "batch size, steps, noise and learning rate that you leave out are those of `dpgrad plan`.",
        allow_abbrev=False,
    )
    parser.set_defaults(run="dpgrad.cli.finetune.command:run")
    add = parser.add_argument
    add(
        "--output",
        type=Path,
        required=True,
        metavar="DIR",
        help="a new folder for the model and privacy.json",
    )
    add("--model", default="HuggingFaceTB/SmolLM2-135M", metavar="ID_OR_DIR", help="default: %(default)s")
    add(
        "--disjoint-data", action="store_true", help="--model was tuned privately, but on other people's data"
    )
    add("--data", type=Path, metavar="FILE", help=".txt, .csv, .json(l), .parquet (default: synthetic notes)")
    add("--eval-data", type=Path, metavar="FILE", help="records on which to print the loss before and after")
    add("--eval-every", type=int, metavar="STEPS", help="also print that loss this often during training")
    add("--private-eval", action="store_true", help="--eval-data is private too: add noise, and count it")
    add("--text-column", metavar="NAME", help="the column or key that holds the text (default: text)")
    add("--prompt-column", metavar="NAME", help="with --response-column: learn to answer these prompts")
    add("--response-column", metavar="NAME", help="the answers. The usual layouts need no flag")
    add("--mixed", action="store_true", help="accept texts, pairs and conversations in one file")
    add_reading_flags(parser, "the data files")
    add("--user-column", metavar="NAME", help="the column or key that says whose a record is: protects users")
    add("--max-records-per-user", type=int, metavar="K", help="that a user brings to a step (default: 4)")
    add(
        "--epsilon",
        type=float,
        default=8.0,
        help="the budget, with what --model has spent (default: %(default)g)",
    )
    add("--delta", type=float, help="default: 1e-5, or a tenth of 1/records (or users) if that is smaller")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--steps", type=int, help="the number of updates")
    length.add_argument("--epochs", type=float, help="expected passes over the data (default: 3)")
    add("--batch-size", type=int, help="expected records (or users) per update, over all ranks")
    add("--micro-batch-size", type=int, help="records that a rank runs at once (default: 16, more on a GPU)")
    add("--max-length", type=int, default=128, help="tokens kept of each record (default: %(default)s)")
    rate = parser.add_mutually_exclusive_group()
    rate.add_argument("--lr", type=float, help="AdamW's highest learning rate")
    rate.add_argument(
        "--search-lr",
        type=float,
        nargs="+",
        metavar="LR",
        help="keep the run with the least loss on --eval-data among these rates, all inside --epsilon",
    )
    add("--trials", type=float, metavar="N", help="the search's mean number of runs (default: 5)")
    add("--warmup-steps", type=int, metavar="N", help="in which the rate rises to --lr (default: a tenth)")
    add("--lr-decay", choices=DECAYS, help="toward 0, after the warm-up (default: linear)")
    add("--max-grad-norm", type=float, default=1.0, help="the bound on a record's gradient (default: 1)")
    add("--noise-bands", type=bands, metavar="N|auto", help="correlate the noise of so many steps")
    add("--noise-window", type=int, metavar="P", help="the same without buffers, as with P = 4")
    add("--nproc", type=int, help="ranks to start here (default: one per GPU, or up to 2 on CPU)")
    add("--precision", choices=["fp32", "bf16"], default="fp32", help="of the arithmetic (default: fp32)")
    add("--lora", type=int, nargs="?", const=16, metavar="RANK", help="train only LoRA adapters (rank 16)")
    add("--keep-adapter", action="store_true", help="save the LoRA adapter in place of a merged model")
    add("--compile", action="store_true", help="compile each block, and pad batches to one shape")
    add("--checkpoint-activations", action="store_true", help="recompute activations, to save memory")
    add("--max-held-bytes", type=float, metavar="N", help="that backward may keep, to spare a second pass")
    add("--save-every", type=int, metavar="STEPS", help="keep a checkpoint in DIR, renewed this often")
    add("--resume", action="store_true", help="go on with the run in DIR, or begin it if there is none")
    add("--audit", type=int, metavar="N", help="plant N canaries, and report a lower bound on epsilon")
    add("--dry-run", action="store_true", help="print the plan, and neither train nor write")
