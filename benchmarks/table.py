"""The benchmark table, as CSV, Markdown and a chart."""

import csv
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

HEADINGS = ("Work", "Input", "Cold, s", "Warm, s", "Peak, MB", "Growth", "Peer", "Peer, s", "Peer ÷ Lobule")


@dataclass
class BenchmarkRow:
    """One row of the table. `measure` sets the measurements; those set before an exception are retained."""

    work: str
    input: str
    measure: Callable[["BenchmarkRow"], None]
    tenfold: bool = False  # whether the input is ten times that of the row before
    cold_s: float | None = None  # the command, as a new process
    warm_s: float | None = None  # the Python call, in a process that has made it before
    peak_mb: float | None = None
    time_growth: float | None = None
    memory_growth: float | None = None
    peer: str = ""
    peer_s: float | None = None
    problem: str = ""

    def compute_growth(self, smaller: "BenchmarkRow") -> None:
        """Set the growth relative to `smaller`: the larger of cold and warm, as startup masks growth."""
        pairs = (self.cold_s, smaller.cold_s), (self.warm_s, smaller.warm_s)
        self.time_growth = max(
            (value / baseline for value, baseline in pairs if value and baseline), default=None
        )
        self.memory_growth = self.peak_mb and smaller.peak_mb and self.peak_mb / smaller.peak_mb

    def format_cells(self) -> list[str]:
        growth_factors = (self.time_growth, "time"), (self.memory_growth, "memory")
        timings = (self.cold_s, "cold"), (self.warm_s, "warm")
        ratios = [(self.peer_s / value, name) for value, name in timings if value and self.peer_s]
        return [
            self.work,
            self.input,
            _format_number(self.cold_s),
            _format_number(self.warm_s),
            _format_number(self.peak_mb),
            ", ".join(f"{factor:.1f}× {name}" for factor, name in growth_factors if factor),
            self.peer,
            _format_number(self.peer_s),
            self.problem or ", ".join(f"{_format_number(ratio)}× {name}" for ratio, name in ratios),
        ]


def _format_number(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def format_line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


HEADER = f"{format_line(HEADINGS)}\n{'|---' * len(HEADINGS)}|"


def save_table(rows: Sequence[BenchmarkRow], directory: Path, caption: str) -> None:
    names = [field.name for field in fields(BenchmarkRow) if field.name != "measure"]
    with (directory / "table.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([names, *([getattr(row, name) for name in names] for row in rows)])
    lines = [caption, "", HEADER, *(format_line(row.format_cells()) for row in rows), ""]
    (directory / "table.md").write_text("\n".join(lines), "utf-8")


def plot_table(rows: Sequence[BenchmarkRow], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(13, 1.2 + 0.2 * len(rows)), layout="constrained")
    times, memory = figure.subplots(1, 2, sharey=True, width_ratios=(4, 1))
    positions = range(len(rows))
    series = ("cold_s", "Command, cold", "o"), ("warm_s", "Python call, warm", "."), ("peer_s", "Peer", "x")
    for name, label, marker in series:
        times.plot([getattr(row, name) or float("nan") for row in rows], positions, marker, label=label)
    memory.barh(positions, [row.peak_mb or 0 for row in rows])
    times.set_yticks(positions, [f"{row.work}: {row.input}".replace("`", "") for row in rows], fontsize=8)
    times.set(xscale="log", xlabel="seconds", ylim=(len(rows), -1))
    times.grid(alpha=0.3)
    memory.set(xlabel="peak MB")
    figure.legend(loc="outside upper right", ncols=3)
    figure.savefig(path, dpi=110)
