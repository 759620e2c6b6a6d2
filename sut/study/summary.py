"""A study's rows as tables and as a plot, with the mean and the range over seeds."""

import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple, get_args

import matplotlib as mpl
import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from sut.report.style import LITERAL, SETTINGS, add_legend, line_style
from sut.study.design import Design, TrainingMeasure
from sut.study.runner import Row
from sut.system.printable import printable, si_count
from sut.tasks import Task

_COUNT = "count"  # With an SI prefix, since models differ in size by many powers of ten.
# Each measure's heading, the factor that it is shown with, and its format.
_MEASURES = {
    "accuracy": ("accuracy, %", 100, ".1f"),
    "macro_f1": ("macro-F1, %", 100, ".1f"),
    "bits_per_byte": ("bits per byte", 1, ".3f"),
    "bits_per_character": ("bits per character", 1, ".3f"),
    "bleu": ("sacreBLEU", 1, ".1f"),
    "perplexity": ("perplexity", 1, ".1f"),
    "longest_prefix": ("longest prefix at 95%", 1, ".3g"),
    "mean_depth": ("mean depth", 1, ".2f"),
    "macs_each": ("MACs for each example", 1, _COUNT),
    "seconds": ("seconds to score", 1, ".2f"),
    "parameters": ("parameters", 1, _COUNT),
    "training_minutes": ("minutes of training", 1, ".1f"),
    "training_macs": ("forward MACs of training", 1, _COUNT),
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
        shown = by_arm.reshape(shape[2], -1, shape[0]) * _style(measure)[1]
        columns = list(design.levels) if len(design.levels) > 1 else splits
        yield Grid(measure, list(design.arms), columns, shown)


def _style(measure: str) -> tuple[str, int, str]:
    return _MEASURES.get(measure, (measure, 1, ".4g"))


def is_known(measure: str, task: Task) -> bool:
    return measure in _MEASURES or measure in task.metrics


def _value(row: Row, split: str, measure: str) -> float | None:
    scores = row["splits"][split] if split else row
    if measure == "macs_each":
        return scores["macs"] / scores["examples"] if scores["examples"] else None
    return scores.get(measure)


def table(grid: Grid) -> str:
    """In Markdown."""
    heading, _, form = _style(grid.measure)

    def shown(number: float) -> str:
        return si_count(number) if form == _COUNT else format(number, form)

    def cell(seeds: Float[np.ndarray, " seeds"]) -> str:
        spread = f" ({shown(seeds.min())} to {shown(seeds.max())})" * (len(seeds) > 1)
        return "-" if np.isnan(seeds).any() else shown(seeds.mean()) + spread

    lines = [[heading, *grid.columns]]
    lines += [[arm, *map(cell, x)] for arm, x in zip(grid.arms, grid.values, strict=True)]
    lines = [[printable(text).replace("|", r"\|") for text in line] for line in lines]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def plot(design: Design, found: Sequence[Grid]) -> bytes:
    """As a PNG file."""
    with mpl.rc_context(SETTINGS):
        columns = min(len(found), 2)
        rows = -(-len(found) // columns)
        figure = Figure(figsize=(1 + 5 * columns, 3.2 * rows), layout="constrained")
        figure.suptitle(design.title, **LITERAL)
        for place, grid in enumerate(found, start=1):
            by_column = design.across == "columns" and len(grid.columns) > 1
            _draw(figure.add_subplot(rows, columns, place), grid, by_column)
        figure.savefig(drawn := io.BytesIO(), format="png", dpi=110)
    return drawn.getvalue()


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
    ax.set(xlim=(-0.5, len(ticks) - 0.5))
    ax.set_title(_style(grid.measure)[0], **LITERAL)
    if _style(grid.measure)[2] == _COUNT:
        ax.yaxis.set_major_formatter(EngFormatter(sep=""))
    ax.grid(axis="y")
    add_legend(ax, dict(entries), loc="upper left", bbox_to_anchor=(1, 1))
