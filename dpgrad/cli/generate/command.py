"""`dpgrad generate`. It sees the model and never the private data, so the model's guarantee carries over."""

import argparse
import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dpgrad import files
from dpgrad.cli.folders import (
    GENERATED,
    REPORT,
    locked,
    require_temporary_folder,
    require_unused,
    write_json,
    writing,
)
from dpgrad.cli.generate.tuned import Tuned
from dpgrad.cli.problems import Problem, require_above, require_packages
from dpgrad.cli.records import read_prompts

FORMAT_VERSION = 1
_RECORDS = "synthetic.jsonl"
_COVERED = f"The generated text has the guarantee in {REPORT}, and spent no further privacy."
_NOT_COVERED = (
    "The prompts, and any system message, are copied into the records and are not covered by the guarantee. "
    "If they are private, so are the records."
)


def run(options: argparse.Namespace) -> None:
    require_packages("generate", "transformers", "tqdm", "filelock")
    require_temporary_folder()
    _check_flags(options)
    prompts = options.prompt or []
    if options.prompts is not None:
        prompts = read_prompts(
            options.prompts,
            options.prompt_column,
            options.encoding,
            options.record_per,
            tuple(options.ignore_column),
        )
    tuned = Tuned(options.model, options.kind)
    if tuned.kind != "texts" and not prompts:
        raise Problem(
            f"Of {tuned.kind}, a model learns the answers and not the prompts, so cannot write those. Give "
            "prompts that are not private, as --prompts FILE or --prompt TEXT."
        )
    if options.system is not None and tuned.kind == "texts":
        raise Problem("--system opens a conversation, and the records to write are texts. Leave it out.")
    require_unused(options.output)
    from dpgrad.cli.generate.sampling import Sampler

    count = options.count or len(prompts) or 100
    sampler = Sampler(tuned, options, prompts[:count])
    if prompts:
        print(f"dpgrad: warning: {_NOT_COVERED}", file=sys.stderr)
    names = "max_new_tokens temperature top_p seed"
    settings = {f"--{name.replace('_', '-')}": getattr(options, name) for name in names.split()}
    notes = {"covered": _COVERED, "not_covered": _NOT_COVERED if prompts else None}
    description = {
        "format_version": FORMAT_VERSION,
        "model": options.model.resolve().name,
        "settings": settings,
    }
    written = _write(options.output, tuned, description | notes, sampler.records(count))
    print(f"Wrote {written:,} {tuned.kind} to {options.output / _RECORDS}. {tuned.guarantee}")
    if written < count:
        print(f"Another {count - written:,} came out empty, and were left out.")
    if sampler.unfinished:
        print(f"{sampler.unfinished:,} reached the limit on tokens before their end. See --max-new-tokens.")


def _check_flags(options: argparse.Namespace) -> None:
    require_above(options, "count max_new_tokens top_p batch_size")
    require_above(options, "temperature seed", or_equal=True)
    if options.temperature and not 1e-6 <= options.temperature <= 1e6:
        raise Problem(f"--temperature must be 0, or from 1e-6 to 1e6, but is {options.temperature:g}.")
    if options.top_p > 1:
        raise Problem(f"--top-p must be at most 1, but is {options.top_p:g}.")
    if (options.seed or 0) >= 2**64:
        raise Problem("--seed must be below 2^64.")
    for name in ("prompt_column", "encoding", "ignore_column", "record_per"):
        if options.prompts is None and getattr(options, name):
            raise Problem(f"--{name.replace('_', '-')} describes a file of prompts. Give it as --prompts.")
    for text in [*(options.prompt or []), *([] if options.system is None else [options.system])]:
        if not text.strip() or re.search("[\ud800-\udfff]", text):
            raise Problem("A --prompt or --system is empty, or not valid text. Mend it, or leave it out.")


def _write(folder: Path, tuned: Tuned, description: dict[str, Any], records: Iterable[dict[str, Any]]) -> int:
    """The report is in place before the records are. After a failure the folder is empty again."""
    with locked(folder):
        require_unused(folder)  # Again, because loading the model took time.
        written = 0
        try:
            with writing(folder, "Make room, or give another folder as --output."):
                with files.replacing(folder / REPORT) as stream:
                    stream.write(tuned.report_bytes)
                write_json(folder / GENERATED, description)
                with files.replacing(folder / _RECORDS) as stream:
                    for record in records:
                        stream.write(_line(record))
                        written += 1
                    if not written:
                        raise Problem(
                            "The model wrote only empty records. Try other prompts or --temperature."
                        )
        except BaseException:
            for name in (_RECORDS, GENERATED, REPORT):
                (folder / name).unlink(missing_ok=True)
            raise
    return written


def _line(record: dict[str, Any]) -> bytes:
    """Some readers end a line at Unicode's other line breaks, which JSON may leave unescaped."""
    text = json.dumps(record, ensure_ascii=False)
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", text).encode() + b"\n"
