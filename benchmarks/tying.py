"""Gather the stored studies of tying into one table and one plot: `python -m benchmarks.tying`."""

import json
from pathlib import Path
from typing import NamedTuple

import matplotlib as mpl
import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from sut.report.style import COLOURS, SETTINGS
from sut.study.design import STUDIES
from sut.study.summary import Grid, table

PICTURE = Path(__file__).parents[1] / "docs/pictures/tying.png"
ARMS = ["SUT", "UT", "untied, equal MACs", "untied, equal parameters"]


class Column(NamedTuple):
    heading: str
    study: str
    split: str

    def accuracies(self) -> Float[np.ndarray, "arms seeds"]:
        rows = json.loads((STUDIES / f"{self.study}.json").read_text(encoding="utf-8"))
        by_arm = [[row["splits"][self.split] for row in rows if row["arm"] == arm] for arm in ARMS]
        return 100 * np.array([[scores["accuracy"] for scores in seeds] for seeds in by_arm])


COLUMNS = [
    Column("logic, 7 operators", "tying-logic", "test7"),
    Column("lookup, 10 functions", "tying", "test10"),
    Column("CFQ, MCD1", "cfq-models", "test"),
    Column("Sudoku, whole grids", "tying-sudoku", "test"),
]


def markdown() -> str:
    """Columns differ in their number of seeds, so each is laid out by itself."""
    grids = (Grid("accuracy", ARMS, [x.heading], x.accuracies()[:, None]) for x in COLUMNS)
    first, *others = (table(grid).splitlines() for grid in grids)
    cells = ([line.split("|", 2)[2] for line in lines] for lines in others)
    return "\n".join(map("".join, zip(first, *cells, strict=True)))


def plot(path: Path) -> None:
    with mpl.rc_context(SETTINGS):
        figure = Figure(figsize=(9, 2.3), layout="constrained")
        axes = figure.subplots(1, len(COLUMNS), sharex=True, sharey=True)
        for ax, column in zip(axes, COLUMNS, strict=True):
            for place, seeds in enumerate(column.accuracies()):
                colour = COLOURS[not ARMS[place].endswith("UT")]
                ax.barh(place, seeds.mean(), height=0.7, color=colour, alpha=0.3)
                heights = place + np.linspace(-0.22, 0.22, len(seeds))
                ax.plot(seeds, heights, "o", color=colour, markersize=3, clip_on=False)
            ax.set(title=column.heading, xlim=(0, 100))
            ax.grid(axis="x")
        axes[0].set_yticks(range(len(ARMS)), ARMS)
        axes[0].invert_yaxis()
        figure.supxlabel("test accuracy, %. A dot is a seed, and a bar the mean.", fontsize=9)
        figure.savefig(path, dpi=130)


if __name__ == "__main__":
    print(markdown())
    plot(PICTURE)
