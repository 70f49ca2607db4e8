"""Prints results as they come, and saves them as JSON and as a chart."""

import json
import statistics
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from benchmarks.timing import Timing
from benchmarks.workloads import WORKLOADS

Result = dict[str, Any]


def result(
    group: str,
    workload: str,
    timings: Mapping[str, Timing],
    errors: Mapping[str, float] | None = None,
    **extra: float,
) -> Result:
    """Prints the race as well. Its ratio is the fastest peer's time over ours."""
    ours, *peers = timings.values()
    ratio = min(peer.over(ours) for peer in peers)
    errors = {name: error for name, error in (errors or {}).items() if name in timings}
    times = "  ".join(
        f"{name} {timing.seconds * 1e3:.4g} ms ±{timing.spread:.0%}"
        + (f" (error {errors[name]:.2g})" if name in errors else "")
        for name, timing in timings.items()
    )
    notes = "  ".join(f"{name} {value:.3g}" for name, value in extra.items())
    print(f"{group:26} {workload:16} {ratio:6.2f}x  {times}  {notes}", flush=True)
    named = {name: timing._asdict() for name, timing in timings.items()}
    row = {"group": group, "workload": workload, "ratio": ratio, "timings": named}
    return {**row, "errors": errors, **extra}


def by_group(results: list[Result]) -> dict[str, list[Result]]:
    ordered = sorted(results, key=lambda row: row["group"])
    return {group: list(rows) for group, rows in groupby(ordered, lambda row: row["group"])}


def save(path: Path, machine: Mapping[str, object], results: list[Result], **extra: Any) -> None:
    for group, rows in by_group(results).items():
        ratios = [row["ratio"] for row in rows]
        mean = statistics.geometric_mean(ratios)
        print(f"{group:26} least {min(ratios):5.2f}x  geometric mean {mean:5.2f}x")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps({"machine": machine, "results": results, **extra}, indent=1))
    print(f"wrote {path}")


def draw(path: Path, machine: Mapping[str, object], results: list[Result]) -> None:
    from matplotlib.figure import Figure

    groups = by_group(results)
    panels = {
        "inference": "Inference, against the fastest of\ntorch.nn, ONNX Runtime and OpenVINO",
        "training": "Forward and backward,\nagainst torch.nn",
        "ragged training": "The same on a PackedSequence,\nagainst torch.nn",
        "frozen float32": "Frozen in float32,\nagainst the same three",
        "frozen bfloat16": "Frozen in bfloat16,\nagainst those and their bfloat16",
        "frozen int8": "Frozen in int8,\nagainst those and their int8",
    }
    figure = Figure(figsize=(11, 6), layout="constrained")
    for axes, (work, title) in zip(figure.subplots(2, 3).flat, panels.items(), strict=True):
        for cell, shift in (("GRU", -0.2), ("LSTM", 0.2)):
            rows = [r for r in groups.get(f"{cell} {work}", []) if r["workload"] in WORKLOADS]
            places = [index + shift for index in range(len(rows))]
            bars = axes.bar(places, [row["ratio"] for row in rows], 0.4, label=cell)
            axes.bar_label(bars, fmt="%.1f", fontsize=8)
            axes.set_xticks(range(len(rows)), [row["workload"] for row in rows], fontsize=8)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set_title(title, fontsize=10)
        axes.margins(y=0.1)
    figure.supylabel("their time / ours", fontsize=10)
    figure.axes[2].legend()
    hardware = f"{machine['processor']}, {machine['instruction set']}, {machine['threads']} threads"
    figure.supxlabel(hardware, fontsize=9)
    figure.savefig(path, dpi=100)
    print(f"wrote {path}")
