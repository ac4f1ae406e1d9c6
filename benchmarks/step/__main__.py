"""Times whole steps, measures their peak memory and counts their FLOPs. Writes JSON and a plot."""

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.step import report
from benchmarks.step.contenders import OURS, PEERS, PLAIN, PLAIN_LOOP, holding
from benchmarks.step.workloads import TABLE, WORKLOADS


def in_own_process(name: str, environment: dict[str, str], **request: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result.json")
        command = [
            sys.executable,
            "-m",
            "benchmarks.step.measure",
            json.dumps({"workload": name, **request}),
            path,
        ]
        environment = {
            **os.environ,
            "GLOO_SOCKET_IFNAME": "lo",
            "TRANSFORMERS_VERBOSITY": "error",
            **environment,
        }
        ranks = [
            subprocess.Popen(command, env={**environment, "RANK": str(r)})
            for r in range(WORKLOADS[name].ranks)
        ]
        if any([process.wait() for process in ranks]):  # noqa: C419  # Wait for all.
            sys.exit(f"Measuring {name} failed.")
        return json.loads(path.read_text())


def hardware(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    return f"{names[0].split(': ')[1] if names else platform.machine()}, {torch.get_num_threads()} threads"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(TABLE), help=f"from: {', '.join(WORKLOADS)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--rounds", type=int, help="default: 9, or 3 for large workloads")
    parser.add_argument("--only", choices=["time", "memory"])
    parser.add_argument("--plain-loop", action="store_true", help="time that form too, beside `updates`")
    parser.add_argument("--no-opacus", action="store_true")
    parser.add_argument(
        "--output", type=Path, default=Path("out/step.json"), help="other rows in it are kept"
    )
    options = parser.parse_args()
    if unknown := set(options.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workloads: {', '.join(unknown)}")
    results = json.loads(options.output.read_text()) if options.output.exists() else {"workloads": {}}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    for name in options.workloads:
        workload, row = WORKLOADS[name], results["workloads"].setdefault(name, {})
        if options.device == "cuda" and workload.ranks > torch.cuda.device_count():
            continue
        ours = [PLAIN, OURS, *map(holding, workload.allowances)]
        if options.only != "memory":
            rounds = options.rounds or (3 if workload.large else 9)
            peers = () if options.no_opacus or workload.records_by_user else PEERS  # Opacus has no users.
            contenders = [*ours, *[PLAIN_LOOP] * options.plain_loop, *peers]
            turns = [rounds, max(rounds // 3, 1)]
            row |= {"hardware": hardware(options.device), "torch": torch.__version__}
            row["seconds"] = in_own_process(
                name, {}, device=options.device, contenders=contenders, rounds=turns
            )
            options.output.write_text(json.dumps(results, indent=1) + "\n")  # Whatever happens below.
        if options.only != "time":
            # With this threshold glibc returns each freed tensor at once, so resident memory follows use.
            eager_free = {"MALLOC_MMAP_THRESHOLD_": "65536"}
            row["footprint"] = {
                contender: in_own_process(name, eager_free, device=options.device, contender=contender)
                for contender in ours
            }
        options.output.write_text(json.dumps(results, indent=1) + "\n")
        print(report.line(name, row), flush=True)
    print(f"\n{report.table(results)}")
    report.plot(results, options.output.with_suffix(".png"))
    report.plot_allowances(results, options.output.with_name(f"{options.output.stem}-held.png"))


main()
