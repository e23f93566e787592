"""Plots the results that compare this runtime with another engine."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.rows import Row


def draw(rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(8, 1.2 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    places = range(len(rows))
    axes.barh(places, [row.ratio for row in rows], color="#3b6ea5", height=0.6)
    for place, row in enumerate(rows):
        clear_of_marks = max(row.ratio, row.at_least or 0, 1) + 0.06
        label = f"{row.ours:,.1f} vs {row.theirs:,.1f}"
        axes.text(clear_of_marks, place, label, fontsize=8, va="center")
    axes.scatter([row.at_least for row in rows], places, 300, "#e69f00", "|", label="target")
    axes.axvline(1, color="black", linewidth=0.8, label="level with the peer")
    axes.set_yticks(places, [f"{row.measure}\nvs {row.peer}" for row in rows], fontsize=8)
    axes.set_xlabel("Our speed ÷ the peer's, with both in tokens/s")
    axes.set(xlim=(0, 1.3 * max(row.ratio for row in rows)), ylim=(len(rows), -1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=2, fontsize=8, frameon=False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
