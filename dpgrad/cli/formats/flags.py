"""The flags that say how to read a file, which `finetune` and `generate` share."""

import argparse


def add_reading_flags(parser: argparse.ArgumentParser, files: str) -> None:
    add = parser.add_argument
    add("--encoding", metavar="NAME", help=f"of {files}, such as cp1252 (default: found by itself)")
    add(
        "--ignore-column",
        action="append",
        default=[],
        metavar="NAME",
        help="a column or key, such as input or label, that is no part of the record; may be repeated",
    )
    add(
        "--record-per",
        choices=["line", "paragraph", "row"],
        help="where a file can be read in two ways. A table's row may have quoted cells of several lines",
    )
