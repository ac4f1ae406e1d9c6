"""Runs the CUDA tests, each kernel against the torch path, the main job, and the table of step times.

Each step has a process and a time limit of its own, so a failure costs only that step. Results are
appended to results.jsonl as they come, and each step's output is in a log beside it.
"""

import argparse
import functools
import importlib
import json
import os
import signal
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path
from typing import Any

STEPS = ["paths", "tests", "table", "job", "updates", "head", "profiles"]
# The seconds for all steps, the most for one, and the least that is kept for each later one.
TOTAL, MOST, LEAST = 530, 200, 40
TESTS = ["tests/gpu", "tests/test_devices.py", "tests/test_torch_private.py"]


def record(folder: Path, name: str, value: Any) -> None:
    line = json.dumps({name: value}, ensure_ascii=False)
    with (folder / "results.jsonl").open("a", encoding="utf-8") as file:
        print(line, file=file)
    print(line, flush=True)


def run_here(step: str, options: argparse.Namespace) -> None:
    import torch

    if not (options.rehearse or torch.cuda.is_available()):
        sys.exit("Torch finds no CUDA device. Install a CUDA build of torch, or pass --rehearse.")
    device = torch.device("cpu") if options.rehearse else torch.device("cuda", 0)
    note = functools.partial(record, options.output)
    note("device", "cpu" if options.rehearse else torch.cuda.get_device_name())
    if step != "tests":
        importlib.import_module(f"benchmarks.gpu.{step}").run(device, note)
        return
    import pytest

    # In a rehearsal, a few of the tests that also run without a GPU stand for all.
    chosen = ["-k", "llama"] if options.rehearse else ["--numprocesses", "auto", "--maxprocesses", "8"]
    sys.exit(pytest.main(["--quiet", *TESTS, *chosen]))


def run_apart(step: str, options: argparse.Namespace, seconds: float) -> bool:
    command = [sys.executable, "-m", "benchmarks.gpu", "--here", step, "--output", str(options.output)]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    if options.rehearse:
        command.append("--rehearse")
        environment |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}
    log, start = options.output / f"{step}.log", time.monotonic()
    with log.open("w") as file:
        process = subprocess.Popen(command, env=environment, stdout=file, stderr=file, start_new_session=True)
    try:
        outcome = "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        outcome = "ran out of time"
    finally:
        if process.poll() is None:  # Torchrun ends its own ranks on this signal.
            os.killpg(process.pid, signal.SIGTERM)
    print(log.read_text(encoding="utf-8", errors="replace"), end="")
    record(options.output, step, {"outcome": outcome, "seconds": round(time.monotonic() - start)})
    return outcome == "passed"


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu", description=__doc__)
    parser.add_argument("steps", nargs="*", default=STEPS, help=f"default: {' '.join(STEPS)}")
    parser.add_argument("--rehearse", action="store_true", help="run the same steps small, on the CPU")
    parser.add_argument("--output", type=Path, default=Path("out/gpu"), help="default: %(default)s")
    parser.add_argument("--here", action="store_true", help="run one step in this process, with no limit")
    options = parser.parse_args()
    if unknown := set(options.steps) - set(STEPS):
        parser.error(f"unknown steps: {', '.join(unknown)}. Choose from {', '.join(STEPS)}")
    options.output.mkdir(parents=True, exist_ok=True)
    if options.here:
        run_here(options.steps[0], options)
        return
    record(options.output, "versions", {n: metadata.version(n) for n in ("torch", "triton", "transformers")})
    failed, end = [], time.monotonic() + TOTAL
    for later, step in zip(reversed(range(len(options.steps))), options.steps, strict=True):
        if not run_apart(step, options, min(end - time.monotonic() - later * LEAST, MOST)):
            failed.append(step)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}. The logs are in {options.output}.")


if __name__ == "__main__":
    main()
