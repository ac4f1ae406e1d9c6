"""The table and the plot."""

import statistics
from pathlib import Path
from typing import Any

from benchmarks.step.contenders import OURS, PEERS, PLAIN, PLAIN_LOOP, holding
from benchmarks.step.workloads import WORKLOADS


def ratios(row: dict[str, Any], contender: str) -> list[float]:
    """Each round's time over the non-private step's in the same round."""
    found = row.get("seconds", {}).get(contender)
    return (
        [a / b for a, b in zip(found, row["seconds"][PLAIN], strict=False)] if isinstance(found, list) else []
    )


def _time(row: dict[str, Any], contender: str) -> str:
    values = ratios(row, contender)
    if not values:
        return "fails" if contender in row.get("seconds", {}) else "not run"
    spread = f" ({min(values):.2f}–{max(values):.2f})" if len(values) > 1 else ""
    return f"{statistics.median(values):.2f}{spread}"


def line(name: str, row: dict[str, Any]) -> str:
    workload, sizes = WORKLOADS[name], row.get("footprint")
    cells = [
        workload.title,
        f"{statistics.median(row['seconds'][PLAIN]):.2f} s" if "seconds" in row else "",
        _time(row, OURS) + f", and {_time(row, PLAIN_LOOP)} in a plain loop" * bool(ratios(row, PLAIN_LOOP)),
        *(_time(row, contender) for contender in PEERS),
        *(f"{sizes[OURS][key] / sizes[PLAIN][key]:.2f}" if sizes else "" for key in ("bytes", "flops")),
    ]
    return f"| {' | '.join(cells)} |"


def table(results: dict[str, Any]) -> str:
    heads = ["Workload", "Non-private step", "dpgrad time", *PEERS, "dpgrad memory", "dpgrad FLOPs"]
    rows = [line(name, results["workloads"][name]) for name in WORKLOADS if results["workloads"].get(name)]
    return "\n".join([f"| {' | '.join(heads)} |", "|---" * len(heads) + "|", *rows, ""])


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = {name: row for name in WORKLOADS if "seconds" in (row := results["workloads"].get(name, {}))}
    figure = Figure(figsize=(9, 1.2 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for offset, (contender, colour) in enumerate(
        zip((OURS, *PEERS), ("#1f6fb2", "#a9a9a9", "#dcb46a"), strict=True)
    ):
        found = {
            place: values for place, row in enumerate(rows.values()) if (values := ratios(row, contender))
        }
        medians = [statistics.median(values) for values in found.values()]
        bars = axes.barh(
            [place + 0.27 * (offset - 1) for place in found], medians, 0.27, color=colour, label=contender
        )
        axes.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [WORKLOADS[name].title for name in rows])
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    machines = dict.fromkeys(row["hardware"] for row in rows.values())
    axes.set_xlabel("\n".join(["Step time over the non-private step", *machines]))
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def plot_allowances(results: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    name, workload = next(pair for pair in WORKLOADS.items() if pair[1].allowances)
    row, contenders = results["workloads"].get(name, {}), [*map(holding, workload.allowances), OURS]
    if not all(
        contender in row.get(part, ()) for part in ("seconds", "footprint") for contender in contenders
    ):
        return
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    times, peaks = figure.subplots(1, 2)
    places = [*workload.allowances, 1.4 * workload.allowances[-1]]
    for place, contender in zip(places, contenders, strict=True):
        times.plot([place] * len(found := ratios(row, contender)), found, ".", color="#a9a9a9")
    times.plot(places, [statistics.median(ratios(row, c)) for c in contenders], "o-", color="#1f6fb2")
    times.set_ylabel("Time over the non-private step")
    extra = [(row["footprint"][c]["bytes"] - row["footprint"][PLAIN]["bytes"]) / 1e6 for c in contenders]
    peaks.plot(places, extra, "o-", color="#1f6fb2")
    peaks.set_ylabel("Peak above the non-private step's, MB")
    for axes, floor in ((times, 1), (peaks, 0)):
        axes.axhline(floor, color="black", linewidth=0.8)
        axes.set_xticks(places, [*map(str, workload.allowances), "default"])
        axes.set_xlabel("max_held_bytes, MB")
    figure.suptitle(f"{workload.title} ({row['hardware']})")
    figure.savefig(path, dpi=110)
