"""Turns the measured rows into a table and a chart."""

from pathlib import Path
from typing import Any

from tools.benchmark.case import OURS, Row

TABLE_HEAD = (
    "| Work | Size | Contender | Median ms | Range | GB/s (of copy) | Peak MB | Speed-up |\n"
    "|---|---|---|--:|--:|--:|--:|---|"
)


def table_lines(row: Row) -> list[str]:
    lines: list[str] = []
    for name, entry in row["contenders"].items():
        cells = ["", "", "", "", entry.get("error", "").replace("\n", " ")[:80]]
        if "median_ms" in entry:
            cells[:2] = (
                _figure(entry["median_ms"]),
                "-".join(_figure(entry[k]) for k in ("min_ms", "max_ms")),
            )
        if "gb_per_s" in entry:
            cells[2] = f"{_figure(entry['gb_per_s'])} ({entry['share_of_copy']:.0%})"
        if "peak_mb" in entry:
            cells[3] = f"{entry['peak_mb']:,.0f}"
        if "whole_peak_mb" in entry:
            cells[3] += f", or {entry['whole_peak_mb']:,.0f} with weights and state"
        if "activations_mb" in entry:
            cells[3] = "; ".join(filter(None, (cells[3], _activations(entry))))
        if "bytes_a_parameter" in entry:
            cells[3] += f", and holds {entry['bytes_a_parameter']:.2f} B a parameter"
        cells[4] += "its results are off" if entry.get("agrees") is False else _ratios(entry)
        work = ("", "") if lines else (row["name"], row["size"])
        lines.append("| " + " | ".join([*work, name, *cells]) + " |")
    return lines


def _activations(entry: dict[str, Any]) -> str:
    share = (
        f" ({entry['share_of_autocast']:.0%} of autocast's)" if "share_of_autocast" in entry else ""
    )
    return f"activations {entry['activations_mb']:,.0f}{share}"


def _ratios(entry: dict[str, Any]) -> str:
    speedups, growth = (
        ", ".join(f"{_figure(ratio)}x {name}" for name, ratio in entry.get(key, {}).items())
        for key in ("speedup", "growth")
    )
    floor = f"takes {entry['over_floor']:.2f}x the floor" if "over_floor" in entry else ""
    return "; ".join(filter(None, (speedups, floor, growth and f"grows by {growth}")))


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def draw_chart(report: dict[str, Any], path: Path) -> None:
    """Bars of our speed over the fastest peer's, for each case that has a peer."""
    from matplotlib.figure import Figure

    rows = [row for row in report["rows"] if row.get("fastest_peer")]
    figure = Figure(figsize=(9, 1.4 + 0.42 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for name, offset, colour in zip(OURS, (-0.2, 0.2), ("#1f6feb", "#9aa4af"), strict=True):
        bars = {
            place + offset: row["contenders"][name]["speedup"][row["fastest_peer"]]
            for place, row in enumerate(rows)
            if name in row["contenders"]
        }
        drawn = axes.barh(list(bars), list(bars.values()), 0.38, color=colour, label=name)
        backing = {"facecolor": "white", "linewidth": 0, "pad": 0.5}  # hides the line at 1x
        axes.bar_label(drawn, fmt="%.2fx", padding=3, fontsize=8, bbox=backing)
    names = [f"{row['name'].removeprefix('step of ')}, {row['size']}" for row in rows]
    axes.set_yticks(range(len(rows)), names, fontsize=9)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(
        f"speed over the fastest peer ({' or '.join(sorted({r['fastest_peer'] for r in rows}))})"
    )
    axes.legend(loc="lower right", frameon=False)
    figure.suptitle(
        f"{report['dtype']} on {report['hardware']}, torch {report['torch']}", fontsize=11
    )
    figure.savefig(path, dpi=110)
