"""A study's rows as tables and as a plot, with the mean and the range over seeds."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

import matplotlib as mpl
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.study.design import Design, TrainingMeasure
from benchmarks.study.running import Row
from sut.report.style import LITERAL, SETTINGS, add_legend, line_style

# Each measure's heading, the factor that it is shown with, and its format.
_MEASURES = {
    "accuracy": ("accuracy, %", 100, ".1f"),
    "bleu": ("sacreBLEU", 1, ".1f"),
    "perplexity": ("perplexity", 1, ".1f"),
    "longest_prefix": ("longest prefix at 95%", 1, ".3g"),
    "mean_depth": ("mean depth", 1, ".2f"),
    "macs_each": ("MACs for each example, millions", 1e-6, ".2f"),
    "seconds": ("seconds to score", 1, ".2f"),
    "parameters": ("parameters, thousands", 1e-3, ".0f"),
    "training_minutes": ("minutes of training", 1, ".1f"),
    "busiest_expert": ("load of the busiest expert, over an even share", 1, ".2f"),
}


class Grid(NamedTuple):
    measure: str
    arms: list[str]
    columns: list[str]  # The levels or else the splits.
    values: Float[np.ndarray, "arms columns seeds"]  # NaN where there is no such number.


def grids(design: Design, rows: Sequence[Row]) -> Iterator[Grid]:
    """`rows` are in the order of the trials."""
    for measure in design.measures:
        splits = [""] if measure in get_args(TrainingMeasure) else design.splits
        values = [_value(row, split, measure) for row in rows for split in splits]
        shape = (len(design.seeds), len(design.levels), len(design.arms), len(splits))
        by_arm = np.array(values, float).reshape(shape).transpose(2, 1, 3, 0)
        shown = by_arm.reshape(shape[2], -1, shape[0]) * _MEASURES[measure][1]
        columns = list(design.levels) if len(design.levels) > 1 else splits
        yield Grid(measure, list(design.arms), columns, shown)


def _value(row: Row, split: str, measure: str) -> float | None:
    scores = row["splits"][split] if split else row
    if measure == "macs_each":
        return scores["macs"] / scores["examples"] if scores["examples"] else None
    return scores.get(measure)


def table(grid: Grid) -> str:
    """In Markdown."""
    heading, _, form = _MEASURES[grid.measure]

    def cell(seeds: Float[np.ndarray, " seeds"]) -> str:
        spread = f" ({seeds.min():{form}} to {seeds.max():{form}})" * (len(seeds) > 1)
        return "-" if np.isnan(seeds).any() else f"{seeds.mean():{form}}{spread}"

    lines = [[heading, *grid.columns]]
    lines += [[arm, *map(cell, x)] for arm, x in zip(grid.arms, grid.values, strict=True)]
    lines = [[text.replace("|", r"\|") for text in line] for line in lines]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def plot(design: Design, found: Sequence[Grid], path: Path) -> None:
    with mpl.rc_context(SETTINGS):
        columns = min(len(found), 2)
        rows = -(-len(found) // columns)
        figure = Figure(figsize=(1 + 5 * columns, 3.2 * rows), layout="constrained")
        figure.suptitle(design.title, **LITERAL)
        for place, grid in enumerate(found, start=1):
            by_column = design.across == "columns" and len(grid.columns) > 1
            _draw(figure.add_subplot(rows, columns, place), grid, by_column)
        figure.savefig(path, dpi=110)


def _draw(ax: Axes, grid: Grid, by_column: bool) -> None:
    lines, ticks = (grid.arms, grid.columns) if by_column else (grid.columns, grid.arms)
    values, entries = grid.values if by_column else grid.values.swapaxes(0, 1), {}
    for number, (name, points) in enumerate(zip(lines, values, strict=True)):
        style = line_style(number)
        style["linestyle"] = "-" if by_column else "none"
        # Marks stand a little apart, or equal ones would hide each other.
        x = np.arange(len(ticks)) + 0.04 * (number - (len(lines) - 1) / 2)
        (entries[name],) = ax.plot(x, points.mean(1), **style)
        ax.vlines(x, points.min(1), points.max(1), color=style["color"], linewidth=1)
    ax.set_xticks(range(len(ticks)), ticks, rotation=30, ha="right", **LITERAL)
    ax.set(title=_MEASURES[grid.measure][0], xlim=(-0.5, len(ticks) - 0.5))
    ax.grid(axis="y")
    add_legend(ax, dict(entries), loc="upper left", bbox_to_anchor=(1, 1))
