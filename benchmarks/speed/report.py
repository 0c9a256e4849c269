"""Results as a table and as JSON."""

from __future__ import annotations

import json
import os
import platform
import re
import statistics
from pathlib import Path
from typing import Any

from benchmarks.speed.case import KERAS_PEERS, OURS, Result, ratio

_COLUMNS = {
    "device": ("Device", "{}"),
    "images_per_second": ("Images/s", "{:.2f}"),
    "spread": ("Range", "{0[0]:.2f} to {0[1]:.2f}"),
    "latency_ms": ("Batch 1, ms", "{:.0f}"),
    "compile_seconds": ("Compile, s", "{:.1f}"),
    "peak_gb": ("Peak, GB", "{:.2f}"),
    "share_of_peak": ("Of matrix peak", "{:.0%}"),
    "to_best_peer": ("To best peer", "{:.2f}"),
    "single_to_best_peer": ("The same, batch 1", "{:.2f}"),
    "to_transformers": ("To transformers", "{:.2f}"),
    "to_keras_peer": ("To Keras peer", "{:.2f}"),
    "single_to_keras_peer": ("The same, batch 1", "{:.2f}"),
}


def summarize(results: list[Result], facts: dict[str, Any]) -> list[dict[str, Any]]:
    """A row for each case of one model and one kind of work. A CPU is never compared with an accelerator."""
    rows = []
    for result in results:
        case, rates = result.case, result.rates.values()
        alike = [r for r in results if (r.device == "CPU") == (result.device == "CPU")]
        peaks = [statistics.median(r.matrix_flops.values()) for r in alike if r.matrix_flops]
        peers = [r for r in alike if r.case.library != OURS]
        rivals = [r for r in peers if r.case.library in KERAS_PEERS and r.case.backend == case.backend]
        against = {
            "to_best_peer": peers,
            "to_transformers": [r for r in peers if r.case.library == "transformers"],
            "to_keras_peer": rivals if case.library == OURS else [],
        }
        row: dict[str, Any] = {
            "name": case.name,
            "images_per_second": result.rate,
            "spread": [min(rates), max(rates)],
            "compile_seconds": max(0.0, result.first_call - case.batch_size / result.rate),
            "peak_gb": result.peak_bytes / 1e9,
        }
        for key, others in against.items():
            row[key] = min((ratio(result.rates, r.rates) for r in others), default=None)
        if result.single_rates:
            row["latency_ms"] = 1000 / statistics.median(result.single_rates.values())
            for key in ("to_best_peer", "to_keras_peer"):
                singles = (ratio(result.single_rates, r.single_rates) for r in against[key])
                row[f"single_{key}"] = min(singles, default=None)
        if peaks:
            flops = facts["own_flops" if case.library == OURS else "flops"]
            row["share_of_peak"] = flops * (3 if case.work == "train" else 1) * result.rate / max(peaks)
            row["matrix_peak_gflops"] = max(peaks) / 1e9
        rows.append(row | result.to_dict())
    return rows


def print_table(rows: list[dict[str, Any]]) -> None:
    case, peak = rows[0]["case"], rows[0].get("matrix_peak_gflops")
    print(
        f"\n{case['work']}: {case['model']}, {case['size']} px, batch {case['batch_size']}, "
        f"{case['precision']}" + (f"; matrix peak {peak:.0f} GFLOP/s\n" if peak else "\n")
    )
    shown = {key: column for key, column in _COLUMNS.items() if any(row.get(key) is not None for row in rows)}
    lines = [["Case", *(title for title, _ in shown.values())], ["---"] * (len(shown) + 1)]
    for row in rows:
        cells = ("" if row.get(key) is None else form.format(row[key]) for key, (_, form) in shown.items())
        lines.append([row["name"], *cells])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|", flush=True)


def cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.+)", info.read_text()) if info.exists() else None
    return found[1] if found else platform.processor()


def write_json(rows: list[dict[str, Any]], path: Path) -> None:
    machine = {"system": platform.system(), "machine": platform.machine(), "cores": os.cpu_count()}
    machine["cpu"] = cpu_name()
    path.parent.mkdir(parents=True, exist_ok=True)
    (partial := path.with_suffix(".partial")).write_text(
        json.dumps({"host": machine, "rows": rows}, indent=1)
    )
    partial.replace(path)
